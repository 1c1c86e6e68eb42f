"""Which of a file's fields hold its pictures, its captions and its splits, and what they say.

A field is taken if an option names it, if it has a standard name, or if it is the only one of its
type. Where that leaves none or several, the file is refused. Other text is reported as unused.
"""

import ast
import contextlib
import functools
import json
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from capnb.data.locate import Folder, is_file_name, name_parts
from capnb.data.splits import SPLIT_NAMES
from capnb.errors import CapnbError

# The standard names, as `base_name` spells them.
FILE = {"image", "img", "photo", "picture", "file", "filename", "filepath", "path"}
FILE |= {"imagename", "imagefile", "imagefilename", "imagepath", "imgname", "imgpath"}
IMAGE_ID, ID = {"imageid", "imgid", "photoid"}, {"id", "key"}
IMAGE = FILE | IMAGE_ID | ID
REFERENCE = {"reference", "ref", "referencecaption", "groundtruth", "gt", "gtcaption"}
CAPTION = {"caption", "text", "txt", "comment", "description", "sentence", "raw", "alt", "alttext"}
CAPTION |= {"gpt", "assistant"} | REFERENCE
PREDICTION = {"prediction", "pred", "predictedcaption", "generatedcaption", "generatedtext"}
FLAG = {"precanned", "rejected", "spam", "flagged"}
FLAG |= {f"is{flag}" for flag in FLAG} | {"wascancelled"}  # The last is Label Studio's.
NOT_A_RESULT = REFERENCE | {"prompt", "candidate", "sample"}
OWN_CODE = """Any other form can be read with your own code:
    table = pandas.read_csv(path)
    rows = [{"image": row.photo, "captions": [row.title]} for row in table.itertuples()]
    dataset = capnb.Dataset.from_records(rows)"""

MAX_CAPTION_CHARACTERS = 10_000
FLAGGED = "captions flagged as stock answers or spam"
_YES = {"true", "t", "yes", "y", "1", "1.0", "x", "wahr", "vrai", "verdadero"}
_MARK = r"[<\[][|/]?(start|end|[bes]os|s|pad|cls|sep)(_?of_?text)?\|?[>\]]|\b(start|end)seq\b"
_MARKS = re.compile(rf"^(({_MARK}) ?)+|( ?({_MARK}))+$", re.IGNORECASE)
_PLURAL = "(caption|sentence|text|description)s$|reference|^refs?$|truth|^gts?$"
_STRING = r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_UNREAD_LIST = re.compile(
    r"""(c\(|(np\.)?array\(\[|[\[{][\s\[{]*)(b|np\.str_\()?['"](?![^,]*\] \w)"""  # c("A dog")
    r"""|\(['"].*['"],|[\[{][^\]]*([,;|]|\. )[^\]]*[\]}]$"""  # ('A dog',) or [A dog, a cat]
)


class Record(NamedTuple):
    place: str  # such as "line 7"
    fields: dict[str, list[Any]]  # "a.b" → the texts under that nested key, or a picture's Path
    id: str | None = None  # where the format has ids of its own

    def values(self, names: Sequence[str], empty: bool = False) -> list[Any]:
        return [value for name in names for value in self.fields.get(name, ()) if value or empty]


class Entry(NamedTuple):
    """What one record says of one picture."""

    id: str
    image: str  # its name, as written
    file: Path | None  # if the record came with its picture
    captions: list[str]
    split: str | None
    other_id: str | None
    study: str | None  # a name for the views that share a record
    source: Path
    place: str


@dataclass(frozen=True)
class Reading:
    """The user's choices, the pictures at hand, and what has been met so far."""

    pictures: Folder
    encoding: str | None = None
    image_column: str | None = None
    text_column: str | None = None
    results: bool = False  # whether the text is a system's captions, and not the references
    problems: dict[str, list[str]] = field(default_factory=dict)  # kind → where
    choices: dict[str, str] = field(default_factory=dict)  # a file's name → the fields chosen
    used: set[Path] = field(default_factory=set)  # the files that gave captions or splits

    def report(self, kind: str, where: str) -> None:
        self.problems.setdefault(kind, []).append(where)

    def encodings(self) -> list[str]:
        """The option may be meant for the references alone, so results in UTF-8 are read so."""
        chosen = (self.encoding or "utf-8").lower()
        return ["utf-8", chosen] if self.results else [chosen, "utf-8"]

    def summary(self) -> str:
        files = ", ".join(list(self.choices)[:3]) + ", …" * (len(self.choices) > 3)
        return f"{' or '.join(dict.fromkeys(self.choices.values()))} of {files}"

    def type_of(self, value: str | Path) -> str:
        if isinstance(value, Path):
            return "held"  # The record holds the picture itself.
        if is_file_name(value) and "://" not in value:
            return "file"
        if value.lower() in SPLIT_NAMES:
            return "split"
        if re.fullmatch(r"(?a)(?=\D*\d)[\w./\\#-]*\w|\w+://\S+", value) or self.pictures.has(value):
            return "id"
        is_text = any(map(str.isalpha, value)) and value.lower() not in ("true", "false")
        return "text" if is_text else "other"

    def is_other_side(self, name: str) -> bool:
        """Whether a field is named as references when results are wanted, or the reverse."""
        unwanted = NOT_A_RESULT if self.results else PREDICTION
        is_asking = re.search(r"\.(user|human|system)(\.|$)", name)  # in a conversation
        return bool(is_asking) or any(base_name(key) in unwanted for key in name.split("."))


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


@functools.lru_cache(1024)
def base_name(name: str) -> str:
    """A field's last nested key, without case, punctuation, a final number or a plural's s."""
    return plain(name.rpartition(".")[2]).rstrip("0123456789").removesuffix("s")


def flatten(value: Any, name: str = "") -> dict[str, list[Any]]:
    """{"a": [{"b": 1}, {"b": 2}]} → {"a.b": ["1", "2"]}. A printed list counts as a list."""
    if isinstance(value, str) and value.startswith("["):
        value = _printed_list(value)
    if isinstance(value, list):
        # Arrow gives a map as a list of (key, value) pairs.
        items = [flatten(dict([i]) if isinstance(i, tuple) else i, name) for i in value]
        keys = dict.fromkeys(key for item in items for key in item) or [name]
        return {key: [v for item in items for v in item.get(key, [""])] for key in keys}
    if not isinstance(value, dict):
        return {name: [value if isinstance(value, Path) else as_text(value)]}
    speaker = value.get("from") or value.get("role")
    if name and isinstance(speaker, str) and (said := value.get("value") or value.get("content")):
        value = {speaker: said}  # a turn of a conversation is filed under who speaks
    found: dict[str, list[Any]] = {}
    for key, item in value.items():
        found |= flatten(item, f"{name}.{key}" if name else str(key))
    return found


def as_text(value: Any) -> str:
    """pandas writes a missing value as NaN, and the other ids of that column as 42.0."""
    if isinstance(value, float):
        return str(value).removesuffix(".0").replace("nan", "")
    return "" if value is None else str(value)


def _printed_list(cell: str) -> Any:
    """The list that JSON, Python or NumPy printed into a cell; or else the cell as it is."""
    with contextlib.suppress(ValueError):
        return json.loads(cell)
    # NumPy prints no commas, and Python would join the strings.
    source = re.sub(rf"""{_STRING}(\s+(?=['"]))?""", lambda m: m[1] + "," * bool(m[2]), cell)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        with warnings.catch_warnings(action="ignore"):  # about a backslash that escapes nothing
            value = ast.literal_eval(source)
        return json.loads(json.dumps(value))  # This fails for bytes, and for a shortening "...".
    return cell


class Fields:
    """A file's fields. Each has the type that most of its first 200 values have."""

    def __init__(self, records: Sequence[Record], path: Path, reading: Reading) -> None:
        self.path, self.reading = path, reading
        self.values: dict[str, list[Any]] = defaultdict(list)
        for record in records:
            for name, values in record.fields.items():
                if len(self.values[name]) < 200:
                    self.values[name] += filter(None, values)
        counts = {name: Counter(map(reading.type_of, some)) for name, some in self.values.items()}
        self.types = {name: count.most_common(1)[0][0] for name, count in counts.items() if count}

    def named(self, names: set[str]) -> list[str]:
        return [name for name in self.values if base_name(name) in names]

    def typed(self, *types: str) -> list[str]:
        return [name for name in self.types if self.types[name] in types]

    def chosen(self, option: str | None) -> list[str]:
        """The field that an option names; or else those that have it among their nested keys."""
        exact = [name for name in self.values if option and plain(name) == plain(option)]
        within = [n for n in self.values if option and f".{option}.".lower() in f".{n}.".lower()]
        return exact or [name for name in within if base_name(name) in CAPTION] or within

    def image(self, option: str | None) -> str:
        if option:
            return self._only(self.chosen(option), "image")
        files = [n for n in self.named(FILE) if n in self.types] or self.typed("file", "held")
        held = [name for name in files if self.types[name] == "held"]
        # A file's name beside its path is one reading, and the path says more.
        stems = {tuple(name_parts(str(value))[0][-1] for value in self.values[n]) for n in files}
        if len(stems) == 1 and not held:
            return max(files, key=lambda name: len(self.values[name][0]))
        ids = self.named(IMAGE_ID) or self.named(ID) or self.typed("id")
        return self._only(held or files or ids, "image")

    def texts(self, image: str) -> list[str]:
        """One field, or several that the option lists or that are numbered, as caption_1 is."""
        role = "result" if self.reading.results else "caption"
        if option := self.reading.text_column:
            parts = [option] if self.chosen(option) else option.split(",")
            return [self._only(self.chosen(part.strip()), role) for part in parts]
        names = [n for n in self.values if n != image and not self.reading.is_other_side(n)]
        standard = [name for name in names if base_name(name) in CAPTION]
        standard = [name for name in standard if name in self.types] or standard
        others = [name for name in names if name in self.typed("text") and name not in standard]
        if self.reading.results:  # Here `caption` may be the reference, so it has no precedence.
            return [self._only(self.named(PREDICTION) or standard + others, role)]
        # A column with no header may belong to its neighbour, as under a merged cell.
        unnamed = [name for name in others if base_name(name) == "column"]
        found = standard + unnamed if standard else others
        if standard and len({plain(name).rstrip("0123456789") for name in found}) == 1:
            return found
        return [self._only(found, role)]

    def splits(self, taken: list[str]) -> list[str]:
        found = self.named({"split"}) or [n for n in self.typed("split") if n not in taken]
        if len(found) > 1:
            raise CapnbError(
                f"{self.path}: {' and '.join(map(repr, found))} could each give the splits. Call "
                "the right one, and no other, 'split'."
            )
        return found

    def _only(self, names: list[str], role: str) -> str:
        if len(names) == 1:
            return names[0]
        cause = f"no {role} column was found among {', '.join(map(repr, list(self.values)[:30]))}"
        if names:
            cause = f"{' and '.join(map(repr, names))} could each be the {role} column"
        several = ", or several with commas between them" if role == "caption" else ""
        raise CapnbError(f"{self.path}: {cause}. Name it with --{role}-column{several}. {OWN_CODE}")


def entries(records: Sequence[Record], path: Path, reading: Reading) -> Iterator[Entry]:
    fields = Fields(records, path, reading)
    # The option may be meant for the references alone, and a format with its own ids needs none.
    option = reading.image_column if records[0].id is None else None
    image = fields.image(option if fields.chosen(option) or not reading.results else None)
    texts, flags = fields.texts(image), fields.named(FLAG)
    splits = fields.splits([image, *texts])
    ids = [name for name in fields.named(IMAGE_ID) + fields.named(ID) if name != image]
    for name in fields.typed("text", "split", "held"):
        if name not in (image, *texts, *splits, *flags, *ids):
            reading.report("fields not used", f"{name!r} in {path.name}")
    chosen = ", ".join(map(repr, texts))
    reading.choices[path.name] = f"images in {image!r} and captions in {chosen}"
    if set(texts) & set(fields.typed("held")):
        raise CapnbError(f"{path}: {texts[0]!r} holds bytes, and not text. {OWN_CODE}")
    joined = _holds_joined_captions(fields, texts[0], records)
    file_name = path.name if path.is_dir() else reading.pictures.full_name(path)
    for record in records:
        where = f"{file_name} {record.place}"
        pictures, cells = record.values([image]), record.values(texts, empty=True)
        if not pictures:
            raise CapnbError(f"{where}: this caption names no image.")
        if not any(cells) and (fields.types[image], reading.type_of(pictures[0])) == (
            "file",
            "text",
        ):
            reading.report("lines that are not rows", where)  # such as a spreadsheet's total
            continue
        if len(pictures) == len(cells) - cells.count("") > 1:
            raise CapnbError(
                f"{where}: the captions could be one for each image, or all for each. Write a "
                "record for each image."
            )
        for name in flags:  # one mark for them all, or a list with one for each
            marks = [mark.lower() in _YES for mark in record.values([name], empty=True)]
            marks = marks if len(marks) == len(cells) else [any(marks)] * len(cells)
            cells = [None if mark else cell for cell, mark in zip(cells, marks, strict=True)]
        if joined and len(cells) == 1 and cells[0]:
            cells = re.split(r"\|+|<sep>", cells[0])
        for _ in range(cells.count(None)):
            reading.report(FLAGGED, where)
        captions = [_clean_caption(cell, where, reading) for cell in cells if cell]
        if not captions and None not in cells and (cells or not reading.results):
            captions = [""]
        split = next(iter(record.values(splits)), "").lower()
        if split and split not in SPLIT_NAMES:
            raise CapnbError(f"{where}: the split {split!r} is not train, val or test.")
        names = [_clean_name(picture, where, reading) for picture in pictures]
        study = "/".join(min(names).split("/")[-2:]) if len(names) > 1 else None
        other_id = None if reading.image_column else next(iter(record.values(ids)), None)
        for name, picture in zip(names, pictures, strict=True):
            file = picture if isinstance(picture, Path) else None
            said = (captions, SPLIT_NAMES.get(split), other_id, study)
            yield Entry(record.id or name, name, file, *said, path, record.place)


def _holds_joined_captions(fields: Fields, name: str, records: Sequence[Record]) -> bool:
    """A field with a plural name is split at bars. Other signs of several captions are refused."""
    sample, is_plural = fields.values[name], bool(re.search(_PLURAL, plain(name)))
    most = max((len(record.fields.get(name, ())) for record in records), default=0)
    joins = r"\S\s*([;\n\t]|\.,)\s*\S" if is_plural else r"\w.*\|.*\w+ \w+ \w"
    if most > 2 and all(text.isascii() and " " not in text for text in sample):
        raise CapnbError(f"{fields.path}: {name!r} holds lists of words. Join each caption's.")
    if most == 1 and 2 * sum(bool(re.search(joins, text)) for text in sample) > len(sample) > 1:
        raise CapnbError(
            f"{fields.path}: a cell of {name!r}, such as {sample[0]!r}, could be one caption or "
            f"several. Only a column called 'captions' is split, and only at bars. {OWN_CODE}"
        )
    return is_plural and not fields.reading.results


def _clean_caption(text: str, where: str, reading: Reading) -> str:
    if len(text) > MAX_CAPTION_CHARACTERS:
        raise CapnbError(
            f"{where}: a caption has {len(text):,} characters; the limit is "
            f"{MAX_CAPTION_CHARACTERS:,}. Shorten it."
        )
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if _UNREAD_LIST.match(text):
        raise CapnbError(
            f"{where}: {text[:40]!r} is a list that is cut short, has no quotes, or is not written "
            f"like ['A dog.', 'A pet.']. {OWN_CODE}"
        )
    # Few captions have a mark, and the first search is much the quicker.
    if (bare := _MARKS.sub("", text) if re.search(r"[<\[]|seq", text) else text) != text:
        reading.report("start and end marks, dropped", where)
    return bare


def _clean_name(picture: str | Path, where: str, reading: Reading) -> str:
    name = picture.name if isinstance(picture, Path) else picture.strip()
    if re.fullmatch(r"\d([.,]\d+)?[eE]\+\d\d", name):
        raise CapnbError(f"{where}: a spreadsheet rounds ids like {name}. Store them as text.")
    name = unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")
    # A token file numbers each image's captions, as in a.jpg#0.
    return name if "#" not in name or reading.pictures.has(name) else re.sub(r"#\d+$", "", name)
