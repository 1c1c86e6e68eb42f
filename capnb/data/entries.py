"""What every reader of caption files produces, and the names that people give their columns."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from capnb.errors import CapnbError

MAX_CAPTION_CHARACTERS = 10_000
SPLIT_NAMES = {
    "train": "train", "training": "train", "restval": "train",
    "val": "val", "valid": "val", "validation": "val", "dev": "val", "eval": "val",
    "test": "test", "testing": "test",
}  # fmt: skip

# Patterns for a column's name in lower case without punctuation, the surest first.
_IMAGE = (
    r"(image|img|photo|picture)?(file(name|path)?|path)|(image|img|photo|picture)(name)?",
    r"(image|img|photo|picture)id",
    r"id|name",
)
_CAPTION = (
    r"(image)?captions?(text)?\d*",
    r"(text|comment|description|sentence|alttext|alt|prompt|raw)s?\d*",
)
_SPLIT = (r"(data)?split|subset|partition", r"set")


@dataclass(frozen=True)
class Entry:
    """One caption of one image, as a file gives it."""

    id: str
    image: str
    caption: str
    split: str | None
    file: Path
    place: str  # such as "line 7"

    @property
    def where(self) -> str:
        return f"{self.file.name} {self.place}"


@dataclass(frozen=True)
class Reading:
    """The reader's choices for files that are ambiguous, and the oddities met so far."""

    encoding: str | None = None
    image_column: str | None = None
    caption_column: str | None = None
    problems: dict[str, list[str]] = field(default_factory=dict)

    def report(self, kind: str, where: str) -> None:
        self.problems.setdefault(kind, []).append(where)


@dataclass(frozen=True)
class Columns:
    image: int
    captions: tuple[int, ...]  # caption_1, caption_2, … all count
    split: int | None = None


def make_entry(
    image: str, caption: str, split: str, file: Path, place: str, id: str | None = None
) -> Entry:
    image = unicodedata.normalize("NFC", image.strip()).replace("\\", "/").removeprefix("./")
    image = re.sub(r"(\.\w+)#\d+$", r"\1", image)  # token files number each image's captions
    if not image:
        raise CapnbError(f"{file}, {place}: this caption names no image.")
    if len(caption) > MAX_CAPTION_CHARACTERS:
        raise CapnbError(
            f"{file}, {place}: a caption has {len(caption):,} characters; the limit is "
            f"{MAX_CAPTION_CHARACTERS:,}. Is a closing quote missing?"
        )
    split = split.strip().lower()
    if split and split not in SPLIT_NAMES:
        raise CapnbError(f"{file}, {place}: the split {split!r} is not train, val or test.")
    caption = " ".join(unicodedata.normalize("NFC", caption).split())
    return Entry(id or image, image, caption, SPLIT_NAMES.get(split), file, place)


def split_in(name: str) -> str | None:
    """The one split that a file's or a folder's name mentions, as captions_val2017.json does."""
    found = {SPLIT_NAMES[w] for w in re.findall("[a-z]+", name.lower()) if w in SPLIT_NAMES}
    return found.pop() if len(found) == 1 else None


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def named_columns(names: Sequence[str], reading: Reading, where: str) -> Columns | None:
    """The columns of a header, or None if these names are not one."""
    plain = [plain_name(name) for name in names]

    def find(patterns: Sequence[str], chosen: str | None) -> list[int]:
        for pattern in [re.escape(plain_name(chosen))] if chosen else patterns:
            if found := [i for i, name in enumerate(plain) if re.fullmatch(pattern, name)]:
                return found
        return []

    images, captions = find(_IMAGE, reading.image_column), find(_CAPTION, reading.caption_column)
    if not images or not captions:
        return None
    if len(images) > 1:
        raise ambiguous([names[i] for i in images], "image", where)
    if len({re.sub(r"s?\d*$", "", plain[i]) for i in captions}) > 1:
        raise ambiguous([names[i] for i in captions], "caption", where)
    return Columns(images[0], tuple(captions), next(iter(find(_SPLIT, None)), None))


def ambiguous(names: Sequence[str], role: str, where: str) -> CapnbError:
    return CapnbError(
        f"{where}: {' and '.join(map(repr, names))} could each be the {role} column. "
        f"Choose one with --{role}-column, or rename the other."
    )
