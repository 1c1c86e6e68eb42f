"""The rule that chooses a file's picture and text among its fields, and what the text may hold.

A field is chosen by its option, or else by the first test of a short list that any field passes.
If two pass the same test, the file is refused.
"""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from capnb.data.locate import Folder, name_parts
from capnb.data.splits import SPLIT_NAMES
from capnb.errors import CapnbError

MAX_CAPTION_CHARACTERS = 10_000
FLAGGED = "captions flagged as stock answers or spam"
# Patterns for a field's name, in lower case and without punctuation.
_PICTURE = "(image|img|photo|picture)"
FILE = rf"{_PICTURE}?(file(name|path)?|path)s?|{_PICTURE}(name|s)?"
IMAGE_ID, ID = rf"{_PICTURE}id", r"id|name|(coco|flickr|file|sample|u|uu)id|key|stem"
CAPTION = r"(image)?captions?(text)?\d*"
TEXT = r"(te?xt|comment|description|sentence|alttext|alt|raw)s?\d*"
ANSWER = "label|answer|response|output|target|report|gpt|assistant"
REFERENCE = "reference|^refs?|truth|^gts?|gold|^(true|actual|real|original|human|target)"
PREDICTED = "pred(iction)?s?|(pred(icted)?|generated)(caption|text)"
PREDICTION = "^pred|predict|generated|^gen(caption|text)|hypothes"
NOT_A_RESULT = f"{REFERENCE}|prompt|instruction|question|query|^(candidates|samples)"
SPLIT = "(data)?split|subset|partition|set"
FLAG = "(is|was)?((pre)?canned|rejected|spam|flagged|cancelled)"
NAMES_AN_IMAGE = f"{FILE}|{IMAGE_ID}|{ID}"
NAMES_A_TEXT = f"{TEXT}|.*(caption|{ANSWER}|{REFERENCE}|{PREDICTION}|prompt).*"

_ASKING = r"\.(user|human|system)\."  # the other side of a conversation
_NUMBERED = re.compile(r"#\d+$")  # a token file numbers each image's captions: a.jpg#0
_YES = {"true", "t", "yes", "y", "1", "1.0", "x", "wahr", "vrai", "verdadero"}
_MARK = r"<[|/]?(start|end|[bes]os|s|pad)(_?of_?text)?\|?>|\[(cls|sep|pad)\]|\b(start|end)seq\b"
_MARKS = re.compile(rf"^(({_MARK}) ?)+|( ?({_MARK}))+$", re.IGNORECASE)
_MARK_IN = re.compile(r"[<\[]|seq")  # much quicker to look for
_BROKEN_LIST = re.compile(
    r"""\[\s*[\[{]?\s*['"][^\]]*(['"][\s,]*['"].*)?$"""  # ['A dog', 'A c
    r"|[\[{][^\]]*([,;|]|\. )[^\]]*[\]}]$"  # [A dog, a cat]
)


class Record(NamedTuple):
    place: str  # such as "line 7"
    fields: dict[str, list[Any]]  # "a.b" → the texts under that nested key, or a picture's Path
    id: str | None = None  # where the format has ids of its own
    spilled: str | None = None  # the last column, if it took in cells past the table's width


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

    def report(self, kind: str, where: str) -> None:
        self.problems.setdefault(kind, []).append(where)

    def summary(self) -> str:
        files = ", ".join(list(self.choices)[:3]) + ", …" * (len(self.choices) > 3)
        return f"{' or '.join(dict.fromkeys(self.choices.values()))} of {files}"

    def names_a_picture(self, text: str) -> bool:
        """A file name, a picture at hand less its extension, or an id with a digit in it."""
        is_id = re.fullmatch(r"(?=\D*\d)[\w./\\#-]*[^\W_]", text, re.ASCII)
        return bool(is_id or is_file_name(text) or self.pictures.has(text))


def is_file_name(text: str) -> bool:
    return bool(name_parts(re.sub(r"(\.\d+)?(#\d+)?$", "", text[-300:]))[1])


@functools.lru_cache(1024)
def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def is_named(name: str, pattern: str) -> bool:
    """Whether a field's whole name, or its last nested key, fits the pattern."""
    return any(re.fullmatch(pattern, plain(form)) for form in (name, name.rpartition(".")[2]))


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


class Fields:
    """A file's fields, and a sample of each one's values."""

    def __init__(self, records: Sequence[Record], path: Path, reading: Reading) -> None:
        self.path, self.reading = path, reading
        self.values: dict[str, list[Any]] = {}
        for record in records:
            for name, values in record.fields.items():
                if len(sample := self.values.setdefault(name, [])) < 200:
                    sample += filter(None, values)

    def named(self, pattern: str) -> list[str]:
        return [name for name in self.values if is_named(name, pattern)]

    def mostly(self, name: str, test: Callable[[str], object]) -> bool:
        return 2 * sum(bool(test(str(v))) for v in self.values[name]) > len(self.values[name])

    def splits(self) -> list[str]:
        others = [name for name in self.values if not is_named(name, NAMES_A_TEXT)]
        return self.named(SPLIT) or [name for name in others if self.mostly(name, SPLIT_NAMES.get)]

    def image(self) -> str:
        names = [name for name in self.values if self.values[name]]
        held = [name for name in names if isinstance(self.values[name][0], Path)]
        option = self.reading.image_column
        # The option may be meant for the references alone, and a file beside a picture needs none.
        if option and (self._chosen(option) or not (held or self.reading.results)):
            return self._only(self._chosen(option), "image")[0]
        files = [n for n in names if self.mostly(n, lambda v: is_file_name(v) and "://" not in v)]
        found = (
            held
            or [name for name in names if is_named(name, FILE)]
            or [name for name in files if is_named(name, IMAGE_ID)]
            or files
            or [name for name in names if is_named(name, IMAGE_ID)]
            or [name for name in names if self.mostly(name, self.reading.pictures.has)]
            or [name for name in names if is_named(name, "id|name")]
            or [name for name in names if is_named(name, ID)]
            or [name for name in names if self.mostly(name, self.reading.names_a_picture)]
        )
        # A file's name beside its path is one reading, and the path says more.
        stems = {tuple(name_parts(str(value))[0][-1] for value in self.values[n]) for n in found}
        if len(stems) == 1:
            return max(found, key=lambda name: len(str(self.values[name][0])))
        return self._only(found, "image")[0]

    def texts(self, image: str) -> list[str]:
        """One field, or several that differ only by a number, as caption_1 and caption_2 do."""
        role = "result" if self.reading.results else "caption"
        if option := self.reading.text_column:
            return self._only([name for name in self._chosen(option) if name != image], role)
        others = {image, *self.splits(), *self.named(f"{FILE}|{IMAGE_ID}|{FLAG}")}
        unwanted = NOT_A_RESULT if self.reading.results else PREDICTION
        names = [n for n in self.values if n not in others and not re.search(_ASKING, n)]
        names = [name for name in names if not re.search(unwanted, plain(name))]
        prose = [name for name in names if self.mostly(name, _is_sentence)]

        def called(pattern: str) -> list[str]:
            return [name for name in names if is_named(name, pattern)]

        def sentences(pattern: str) -> list[str]:
            return [name for name in prose if re.search(pattern, plain(name))]

        if self.reading.results:
            # Any other words may be a model's, beside a reference that is called the caption.
            phrases = [
                n for n in names if len(set(self.values[n])) > 1 and self.mostly(n, _is_phrase)
            ]
            found = called(PREDICTED) + sentences(PREDICTION)
            found = found or called(CAPTION) + prose + phrases or called(TEXT)
        else:
            found = called(CAPTION) + sentences(f"caption|{REFERENCE}") or called(TEXT)
            found += sentences(ANSWER)
        found = found or [n for n in names if self.mostly(n, has_letters) and not is_named(n, ID)]
        # An instruction is the same in every row, and a class is no sentence, whatever their names.
        varied = [name for name in prose if len(set(self.values[name])) > 1]
        found += [] if set(found) & set(varied) else varied
        return self._only(list(dict.fromkeys(found)), role)

    def _chosen(self, option: str) -> list[str]:
        """The field of this name; or else those that have it among their nested keys."""
        exact = [name for name in self.values if plain(name) == plain(option)]
        within = [name for name in self.values if f".{option}.".lower() in f".{name}.".lower()]
        return exact or [name for name in within if is_named(name, f"{CAPTION}|{TEXT}")] or within

    def _only(self, names: list[str], role: str) -> list[str]:
        if not names:
            raise CapnbError(
                f"{self.path} has no {role} column among {', '.join(map(repr, self.values))}. "
                f"Name one of them with --{role}-column."
            )
        kinds = {plain(name).rstrip("0123456789") for name in names}
        numbered = len(kinds) == 1 and is_named(names[0], NAMES_A_TEXT)
        if len(names) > 1 and not (role == "caption" and numbered):
            raise CapnbError(
                f"{self.path}: {' and '.join(map(repr, names))} could each be the {role} column. "
                f"Choose one with --{role}-column."
            )
        return names


def _is_phrase(text: str) -> bool:
    return _is_sentence(text, words=2)


def _is_sentence(text: str, words: int = 3) -> bool:
    """That many words, or a few letters of a script without spaces. A date is no sentence."""
    is_long = sum(map(has_letters, text.split())) >= words or sum(c > "\u0e00" for c in text) >= 3
    return is_long and 4 * sum(map(str.isdigit, text)) < len(text)


def entries(records: Sequence[Record], path: Path, reading: Reading) -> Iterator[Entry]:
    fields = Fields(records, path, reading)
    image = fields.image()
    texts, splits, flags = fields.texts(image), fields.splits(), fields.named(FLAG)
    _check_column(fields, texts[0], records)
    separator = _separator(fields, texts[0])
    ids = [n for n in fields.named(IMAGE_ID) + fields.named(NAMES_AN_IMAGE) if n != image]
    numbered = fields.mostly(image, lambda v: _NUMBERED.search(v) and not reading.pictures.has(v))
    chosen = f"captions in {', '.join(map(repr, texts))}"
    reading.choices[path.name] = f"images in {image!r} and {chosen}" if image else chosen
    for record in records:
        values, where = record.fields, f"{path}, {record.place}"
        if record.spilled and [record.spilled] != texts:
            raise CapnbError(f"{where}: the row has more cells than columns. Quote its caption.")
        if record.spilled:
            reading.report("captions with an unquoted separator", f"{path.name} {record.place}")
        pictures = [value for value in values.get(image, ()) if value]
        cells = [cell for name in texts for cell in values.get(name, ())]
        if not pictures:
            raise CapnbError(f"{where}: this caption names no image.")
        if len(pictures) == len(cells) - cells.count("") > 1:
            raise CapnbError(
                f"{where}: the captions could be one for each image, or all for each. Write a "
                "record for each image."
            )
        for name in flags:  # one mark for them all, or a list with one for each
            marks = [mark.lower() in _YES for mark in values.get(name, ())]
            marks = marks if len(marks) == len(cells) else [any(marks)] * len(cells)
            cells = [None if mark else cell for cell, mark in zip(cells, marks, strict=True)]
        if separator and len(cells) == 1 and cells[0]:
            cells = re.split(separator, cells[0])
        for _ in range(cells.count(None)):
            reading.report(FLAGGED, f"{path.name} {record.place}")
        captions = [clean_caption(cell, path, record.place, reading) for cell in cells if cell]
        split, other_id = _first(values, splits).lower(), _first(values, ids) or None
        if split and split not in SPLIT_NAMES:
            raise CapnbError(f"{where}: the split {split!r} is not train, val or test.")
        if not captions and None not in cells and (cells or not reading.results):
            captions = [""]
        names = [_clean_name(picture, numbered) for picture in pictures]
        study = "/".join(min(names).split("/")[-2:]) if len(names) > 1 else None
        for name, picture in zip(names, pictures, strict=True):
            file = picture if isinstance(picture, Path) else None
            said = (captions, SPLIT_NAMES.get(split), other_id, study)
            yield Entry(record.id or name, name, file, *said, path, record.place)


def _first(values: dict[str, list[Any]], names: list[str]) -> str:
    return next((value for name in names for value in values.get(name, ()) if value), "")


def _check_column(fields: Fields, name: str, records: Sequence[Record]) -> None:
    """Refuse text that is not captions as it stands: a caption's tokens, or garbled letters."""
    words = all(text.isascii() and " " not in text for text in fields.values[name])
    if words and any(len(record.fields.get(name, ())) > 2 for record in records):
        raise CapnbError(f"{fields.path}: {name!r} holds lists of words. Join each caption's.")

    def is_garbled(text: str) -> bool:  # no language is written mostly in accents
        accents = sum(byte > 127 for byte in text.encode("cp1252", "ignore"))
        return accents > max(3, len(text.replace(" ", "")) / 2)

    if fields.mostly(name, is_garbled):
        example = fields.values[name][0][:20]
        raise CapnbError(f"{fields.path}: the captions read like {example!r}. Give its --encoding.")


def _separator(fields: Fields, name: str) -> str | None:
    """What joins several references in one cell, in a column whose name says that it has them."""
    if fields.reading.results:
        return None
    if re.search(f"(caption|sentence|text|description)s$|{REFERENCE}", plain(name)):
        joins = (r"\|+|<sep>", r"\n+", r"\t", ";", r"(?<=\.),")
        usual = (j for j in joins if fields.mostly(name, re.compile(j).search))
        return next(usual, joins[0])
    has_bars = fields.mostly(name, re.compile(r"\w.*\|.*\w+ \w+ \w").search)
    if has_bars and len(fields.values[name]) > 1:
        raise CapnbError(
            f"{fields.path}: the bars in {name!r} could join several captions, or be part of one. "
            "Call the column 'captions' to split at them, or take them out."
        )
    return None


def clean_caption(text: str, path: Path, place: str, reading: Reading) -> str:
    if len(text) > MAX_CAPTION_CHARACTERS:
        raise CapnbError(
            f"{path}, {place}: a caption has {len(text):,} characters; the limit is "
            f"{MAX_CAPTION_CHARACTERS:,}. Shorten it."
        )
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if _BROKEN_LIST.match(text):
        raise CapnbError(
            f"{path}, {place}: {text[:40]!r} is a list that is cut short or has no quotes. "
            "Write ['A dog.', 'A pet.'], or one caption without the brackets."
        )
    if (bare := _MARKS.sub("", text) if _MARK_IN.search(text) else text) != text:
        reading.report("start and end marks, dropped", f"{path.name} {place}")
    return bare


def _clean_name(picture: str | Path, numbered: bool) -> str:
    name = picture.name if isinstance(picture, Path) else picture.strip()
    name = unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")
    return _NUMBERED.sub("", name) if numbered else name
