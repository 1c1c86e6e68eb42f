"""Run mutmut over one folder of the package, in a scratch copy, and show the mutants that survive.

A mutant is the code with one small change, such as a `+` turned into a `-`. If the tests still
pass, either the change makes no difference or a test is missing.
"""

import argparse
import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TESTS = {
    "training": ["loop", "objectives", "optimizers", "self_critical", "teacher"],
    "search": ["controller"],
    "decoding": ["decoding"],
    "models": ["models", "cells", "open_vocabulary"],
}
SETTINGS = """
[tool.mutmut]
source_paths = ["capnb"]
only_mutate = ["capnb/{folder}/*"]
pytest_add_cli_args_test_selection = {tests}
pytest_add_cli_args = {options}
# Nearly every mutant of these kinds only crashes, and they are most of the mutants.
disable_mutation_types = ["string.lower", "string.upper", "argument.removal"]
"""
# pytest starts afresh for each mutant, and that takes longer than the tests do.
UNUSED_PLUGINS = "cacheprovider doctest junitxml logging pastebin unraisableexception warnings"
OPTIONS = ["-m", "not slow", "--noconftest", "--assert=plain", "--tb=no"]
OPTIONS += [f"-pno:{plugin}" for plugin in UNUSED_PLUGINS.split()]
VARIABLES = {
    "CAPNB_DEVICE": "cpu",
    "CAPNB_PRECISION": "float32",
    "OMP_NUM_THREADS": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}


class Undecorate(ast.NodeTransformer):
    """mutmut passes over a decorated function, so `f` is written out as `f = decorator(f)`."""

    def visit_FunctionDef(self, function: ast.FunctionDef) -> list[ast.stmt]:
        decorators = [ast.unparse(decorator) for decorator in function.decorator_list]
        if decorators == ["classmethod"]:  # which mutmut does handle
            return [function]
        function.decorator_list, name = [], function.name
        return [function, *(ast.parse(f"{name} = {d}({name})").body[0] for d in decorators[::-1])]


def copy_project(folder: str, scratch: Path) -> None:
    for part in ("capnb", "tests"):
        shutil.copytree(ROOT / part, scratch / part, dirs_exist_ok=True)
    for path in (scratch / "capnb" / folder).glob("*.py"):
        tree = Undecorate().visit(ast.parse(path.read_text("utf-8")))
        path.write_text(ast.unparse(tree), "utf-8")
    tests = [f"tests/test_{name}.py" for name in TESTS[folder]]
    settings = SETTINGS.format(folder=folder, tests=tests, options=OPTIONS)
    project = (ROOT / "pyproject.toml").read_text("utf-8")
    (scratch / "pyproject.toml").write_text(project + settings, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", choices=TESTS)
    parser.add_argument("mutants", nargs="*", help="only these, by name or by pattern")
    options = parser.parse_args()
    copy_project(options.folder, scratch := ROOT / "build" / "mutants" / options.folder)
    for command in (["run", "--max-children=1", *options.mutants], ["results"]):
        mutmut = [sys.executable, "-m", "mutmut", *command]
        subprocess.run(mutmut, cwd=scratch, env=os.environ | VARIABLES, check=True)
    print(f"To see a mutant, run `mutmut show NAME` in {scratch}.")


if __name__ == "__main__":
    main()
