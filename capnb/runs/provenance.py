"""Knowing again what decided a model: the pictures that it trained on, and its reward.

A picture has two marks, each a short hash. That of its bytes survives a new name, and that of its
name survives a new size. Many data sets have a 1.jpg, so such a name counts only with its captions.
"""

import base64
import contextlib
import dis
import functools
import hashlib
import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from capnb.data import Dataset, Example
from capnb.data.splits import released_splits
from capnb.errors import CapnbError, warn
from capnb.files import file_digest, json_digest
from capnb.runs.folder import RunFolder
from capnb.runs.model_files import SavedModel, load_model, shipped_models

# COCO's and Flickr's names mean one photograph, whatever data set they turn up in.
_PUBLIC_NAME = re.compile(r"(?:COCO_\w+_)?(0{6}\d{6})|(\d+)_[0-9a-f]{10}")


def marks_of(examples: Sequence[Example]) -> frozenset[str]:
    """What a model keeps of its training pictures."""
    uses = Counter(map(_wording, examples))
    # Captions that several pictures share, such as a class's name, identify none of them.
    return frozenset(mark for e in examples for mark in _marks(e, uses[_wording(e)] == 1))


def seen_by(saved: SavedModel, dataset: Dataset) -> frozenset[str]:
    """A model from before these records is taken to have trained on this data, as it was split."""
    if saved.trained_on is not None:
        return saved.trained_on
    warn(f"{saved.folder} is too old to list its pictures. They are taken to be this data's.")
    as_it_was = split_as_begun(dataset, saved.folder) or released_splits(dataset)[0]
    parent = saved.recipe.start_from or ""
    inherited = seen_by(load_model(parent), dataset) if parent in shipped_models() else ()
    return marks_of(as_it_was.split("train")).union(inherited)


def split_as_begun(dataset: Dataset, folder: Path | None) -> Dataset | None:
    """If an earlier release began the run in `folder` on this data, the split that it made."""
    if folder is None or not (run := RunFolder(folder)).began_before(3):
        return None
    recipe, inputs = run.start()["recipe"], run.start()["inputs"]
    imported = recipe["backbone"]["library"] == "imported"
    for candidate in released_splits(dataset):
        splits = [candidate.split(s, recipe["data"][f"{s}_images"]) for s in ("train", "val")]
        used = [[e for e in split if e.captions and (e.image or imported)] for split in splits]
        if captions_digest(*used) == inputs["captions"]:
            return candidate
    return None


def captions_digest(train: list[Example], val: list[Example]) -> str:
    return json_digest([[(e.id, e.captions) for e in split] for split in (train, val)])


def unseen(examples: list[Example], trained_on: frozenset[str], split: str) -> list[Example]:
    """The examples on which a model may fairly be scored."""
    kept = [
        e
        for e in examples  # Flickr30k's names are Flickr's numbers alone
        if trained_on.isdisjoint({*_marks(e, with_captions=True), _mark(Path(e.name).stem)})
    ]
    if not kept:
        raise CapnbError(
            f"The model trained on all {len(examples):,} pictures of the {split} split, such as "
            f"{examples[0].name}, so a score on them would mislead. Hold out other pictures."
        )
    if seen := len(examples) - len(kept):
        warn(f"Left out {seen:,} of {len(examples):,} {split} pictures: the model trained on them.")
    return kept


def _marks(example: Example, with_captions: bool) -> Iterator[str]:
    name = Path(example.name).stem
    if public := _PUBLIC_NAME.fullmatch(name):
        yield _mark(public[1] or public[2])
    elif with_captions or not example.image:
        yield _mark(f"{name}/{_wording(example)}")
    if example.image:
        with contextlib.suppress(OSError):  # extraction names the files that cannot be read
            yield _mark(file_digest(example.image))


def _wording(example: Example) -> str:
    return "/".join(sorted({re.sub(r"\W", "", caption).lower() for caption in example.captions}))


def _mark(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode(errors="replace")).digest()[:6]).decode()


_as_it_began: dict[str, str] = {}


@contextlib.contextmanager
def reward_digest(reward: object) -> Iterator[str]:
    """A digest of a reward's code and of the values that it reads, for as long as it is in use.

    A reward that keeps a log or a cache changes those values itself, and is still the same one.
    """
    now = json_digest(_contents(reward, set()))
    digest = _as_it_began.get(now, now)
    try:
        yield digest
    finally:
        _as_it_began[json_digest(_contents(reward, set()))] = digest


def _contents(value: Any, visited: set[int]) -> Any:
    """`value` as JSON. The reader's own code is looked into, and a library's is only named."""
    inside = functools.partial(_contents, visited=visited | {id(value)})
    if id(value) in visited or inspect.ismodule(value):
        return None
    if isinstance(value, list | tuple | dict | set | frozenset):
        items = [*map(inside, value.items() if isinstance(value, dict) else value)]
        return items if isinstance(value, list | tuple) else sorted(items, key=str)
    if inspect.iscode(value):
        return [value.co_code.hex(), value.co_names, inside(value.co_consts)]
    if inspect.ismethod(value):
        return inside([value.__func__, value.__self__])
    if isinstance(value, functools.partial):
        return inside([value.func, value.args, value.keywords])
    value = inspect.unwrap(value)
    if _is_a_librarys(
        value if inspect.isfunction(value) or inspect.isclass(value) else type(value)
    ):
        return re.sub(r" at 0x\w+", "", f"{value!r} {getattr(value, 'name', '')}")
    if inspect.isfunction(value):
        read = {name: value.__globals__.get(name) for name in _globals_of(value.__code__)}
        read |= inspect.getclosurevars(value).nonlocals
        return inside([value.__code__, value.__defaults__, value.__kwdefaults__, read])
    members = getattr(value, "__dict__", {}).items()  # of a class, or of one of its objects
    return inside([type(value), {k: v for k, v in members if k == "__call__" or k[:2] != "__"}])


def _is_a_librarys(thing: Any) -> bool:
    package = str(thing.__module__).partition(".")[0]
    installed = "-packages" in (getattr(sys.modules.get(package), "__file__", None) or "")
    return installed or package == "capnb" or package in sys.stdlib_module_names


def _globals_of(code: CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return names.union(*map(_globals_of, filter(inspect.iscode, code.co_consts)))
