"""Write one of the whole systems yourself, from its signatures, with a check for each part.

    python capstone.py camel my_camel.py

The first call writes the outline: the script with the bodies of its functions taken out. Each
later call checks what you have filled in. A check in `NAME_checks.py` runs a part on a few small
inputs, once from your file and once from ours, and the two results must agree.

The checks run in the order of the file. Once one of your parts is found wrong or unwritten, the
later checks use our version of it, so that a mistake is reported only in the part that has it.
"""

import argparse
import ast
import runpy
import sys
import textwrap
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from capnb import book

HERE = Path(__file__).parent


def outline(source: str, given: Collection[str]) -> str:
    """Constructors stay, so that the reader's layers start from the same weights as ours."""
    functions = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name not in given:
            functions += node.body if isinstance(node, ast.ClassDef) else [node]
    lines = source.splitlines()
    for function in reversed(functions):
        if isinstance(function, ast.FunctionDef) and function.name != "__init__":
            first = function.body[0]
            start = first.end_lineno if ast.get_docstring(function) else first.lineno - 1
            blank = " " * first.col_offset + "raise NotImplementedError  # your code here"
            lines[start : function.end_lineno] = [blank]
    return "\n".join(lines) + "\n"


def load(path: Path, stand_ins: dict[str, Any]) -> ModuleType:
    """Run a script, but with `stand_ins` in place of its functions and classes of those names."""
    tree = ast.parse(path.read_bytes(), path)
    for i, node in enumerate(tree.body):
        # Replacing the definition itself also reaches its subclasses, and default arguments.
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in stand_ins:
            tree.body[i] = ast.parse(f"{node.name} = _stand_ins[{node.name!r}]").body[0]
    module = sys.modules["capstone_script"] = ModuleType("capstone_script")  # dataclasses look here
    vars(module).update(__file__=str(path), _stand_ins=stand_ins)
    exec(compile(tree, path, "exec"), vars(module))
    return module


def fixed_dropout(
    x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Always drops every third column, so a check sees where dropout acts, whatever is drawn."""
    if not training or p == 0:
        return x
    return x * (torch.arange(x.shape[-1]) % 3 > 0) / (1 - p)


def verdict(probe: Callable[[Any], Any], ours: Any, yours: Any) -> str:
    def result(script: Any) -> Any:
        dropout = mock.patch("torch.nn.functional.dropout", fixed_dropout)
        with torch.random.fork_rng(devices=[]), dropout:
            torch.default_generator.manual_seed(0)
            return probe(script)

    expected = result(ours)
    try:
        hint = " ".join((probe.__doc__ or "").split())
        book.expect(result(yours), expected, "what the check got", hint, tolerance=1e-3)
    except NotImplementedError as error:
        return f"write {traceback.extract_tb(error.__traceback__)[-1].name} next"
    except Exception as error:  # a fault in one part must not hide the verdicts on the others
        place = traceback.extract_tb(error.__traceback__)
        own = [frame.lineno for frame in place if frame.filename == yours.__file__]
        said = f"{type(error).__name__} at line {own[-1]}: {error}" if own else str(error)
        return "not yet\n" + textwrap.indent(said, "    ")
    return "correct"


def definition_of(part: str, ours: ModuleType, checks: dict[str, Any]) -> str:
    """A check is named after its function or its class, unless `CLASS_OF` gives the class."""
    named = part if hasattr(ours, part) else part.title().replace("_", "")
    return checks["CLASS_OF"].get(part, named)


def check(name: str, path: str | Path) -> dict[str, str]:
    """Prints and returns the verdict on each part of the file, which is started if it is new."""
    path, script = Path(path), HERE / f"{name}.py"
    checks = runpy.run_path(str(HERE / f"{name}_checks.py"))
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(outline(script.read_text("utf-8"), checks["GIVEN"]), "utf-8")
        print(f"Wrote the outline to {path}.")
    ours, verdicts, faulty = load(script, {}), {}, set()
    yours, replaced = load(path, {}), set()
    for part in (key.removeprefix("check_") for key in checks if key.startswith("check_")):
        definition = definition_of(part, ours, checks)
        if replaced != faulty - {definition}:  # a class may have two checks
            replaced = faulty - {definition}
            yours = load(path, {each: getattr(ours, each) for each in replaced})
        verdicts[part] = verdict(checks[f"check_{part}"], ours, yours)
        if verdicts[part] != "correct":
            faulty.add(definition)
    waiting = [part for part, said in verdicts.items() if said.startswith("write")]
    for part, said in verdicts.items():
        if part not in waiting[1:]:
            print(f"{part}: {said}")
    if waiting[1:]:
        print(textwrap.fill(f"After that: {', '.join(waiting[1:])}.", 80))
    print(f"{[*verdicts.values()].count('correct')} of {len(verdicts)} parts are correct.")
    return verdicts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Start your own copy of a system, or check it.")
    parser.add_argument("name", choices=[f.stem.split("_")[0] for f in HERE.glob("*_checks.py")])
    parser.add_argument("path", help="your file")
    found = check(**vars(parser.parse_args()))
    raise SystemExit(set(found.values()) != {"correct"})
