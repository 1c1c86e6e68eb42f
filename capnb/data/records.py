"""Any file of captions as records. Libraries do the parsing; `fields` then says what is what."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet

from capnb.data.archives import unpacked_root
from capnb.data.fields import (
    CAPTION,
    NAMES_A_TEXT,
    NAMES_AN_IMAGE,
    PREDICTION,
    REFERENCE,
    Reading,
    Record,
    has_letters,
    is_file_name,
    is_named,
)
from capnb.data.splits import SPLIT_NAMES
from capnb.data.tables import flatten, joined, read_table, read_workbook
from capnb.errors import CapnbError
from capnb.files import write_bytes

MAX_FILE_BYTES = 2**30
# Offered more code pages than this, a detector takes the one accent of "café" for Greek.
ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252".split()
WRAPPERS = ("results", "predictions", "references", "captions", "data")  # keys above the captions


def read_text(path: Path, encoding: str | None = None, unless_unicode: bool = False) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise CapnbError(f"{path} is over {MAX_FILE_BYTES >> 20:,} MB. Split it into parts.")
        content = path.read_bytes()
        guess = chardet.detect(
            content, max_bytes=MAX_FILE_BYTES, include_encodings=ENCODINGS, compat_names=False
        )
        found = guess["encoding"] or "utf-8"
        used = found if unless_unicode and found.startswith("utf") else encoding or found
        text = content.decode(used)
    except OSError as error:
        raise CapnbError(f"Could not read {path}: {error.strerror}.") from None
    except LookupError:
        raise CapnbError(f"There is no encoding called {encoding!r}.") from None
    except UnicodeDecodeError as error:
        where = f"{path}, line {len(content[: error.start + 1].splitlines())}"
        advice = "Save it so, or use --encoding."
        raise CapnbError(f"{where}: this is not {used} text. {advice}") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_records(path: Path, reading: Reading) -> tuple[str, list[Record]]:
    """The format's name, and the records. A file of settings or of prose has none."""
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".arrow"):
        return suffix[1:].title(), list(_arrow(path))
    if suffix in (".xlsx", ".xls", ".ods"):
        return "workbook", read_workbook(path, reading)
    text = read_text(path, reading.encoding, reading.results)  # it may be for the references alone
    if suffix not in (".json", ".jsonl") and not re.match(r'\s*(\{\s*["}]|\[\s*[\[\]{])', text):
        return "table", read_table(text, path, reading)
    content = parse_json(text, path)
    try:
        if _begins_with(content, "images", "sentences"):
            return "Karpathy", list(_karpathy(content["images"]))
        if _begins_with(content, "annotations", "image_id") or (
            _begins_with(content, "images", "file_name")
            and not any(is_named(key, NAMES_A_TEXT) for key in content["images"][0])
        ):
            return "COCO", list(_coco(content, path))
        return "JSON", _json(content, "entry 1", path, reading)
    except RecursionError:
        raise CapnbError(f"{path}: the JSON is nested too deeply.") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise CapnbError(f"{path} is not a COCO or Karpathy caption file ({error!r}).") from None


def parse_json(text: str, path: Path) -> Any:
    """One value, or the list of several in a row. Numbers stay as written, since they are ids."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise CapnbError(f"{path} has the key {key!r} twice. Give it once, with a list.")
        return found

    decode = json.JSONDecoder(
        parse_int=str,
        parse_float=lambda text: text.removesuffix(".0"),
        strict=False,
        object_pairs_hook=unique,
    ).raw_decode
    values, end = [], 0
    try:
        while start := re.compile(r"\S").search(text, end):
            value, end = decode(text, start.start())
            values.append(value)
    except json.JSONDecodeError as error:
        raise CapnbError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except RecursionError:
        raise CapnbError(f"{path}: the JSON is nested too deeply.") from None
    return values[0] if len(values) == 1 else values


def _begins_with(content: Any, key: str, inner_key: str) -> bool:
    items = content.get(key) if isinstance(content, dict) else None
    first = items[0] if isinstance(items, list) and items else None
    return isinstance(first, dict) and inner_key in first


def _coco(content: dict[str, Any], path: Path) -> Iterator[Record]:
    files: dict[str, str] = {}
    for image in content.get("images") or ():
        name = image.get("file_name") or image["id"]
        if files.setdefault(image["id"], name) != name:
            raise CapnbError(f"{path}: the image id {image['id']} stands for two files.")
    notes = content.get("annotations") or []
    captioned = {note["image_id"] for note in notes}
    bare = [{"image_id": id, "caption": []} for id in files if id not in captioned]
    for number, note in enumerate(notes + bare, start=1):
        id, _ = note.pop("image_id"), note.pop("id", None)  # the second numbers the captions
        fields = flatten(note | {"file_name": files.get(id, id)})
        yield Record(f"annotation {number}", fields, str(id))


def _karpathy(images: list[Any]) -> Iterator[Record]:
    for number, image in enumerate(images, start=1):
        sentences = [s if isinstance(s, dict) else {"raw": s} for s in image["sentences"]]
        for sentence in sentences:
            tokens = sentence.pop("tokens", ())
            sentence.setdefault("raw", " ".join(tokens))
        name = "/".join(filter(None, [image.get("filepath"), image["filename"]]))
        record = {"file_name": name, "split": image.get("split"), "sentences": sentences}
        # COCO's imgid is a running number, and would be mistaken for another image's cocoid.
        record["id"] = None if "cocoid" in image else image.get("imgid")
        id = str(image.get("cocoid") or image["filename"])
        yield Record(f"image {number}", flatten(record), id)


def _json(value: Any, place: str, path: Path, reading: Reading) -> list[Record]:
    """Records in a list or under a key, [image, captions] pairs, or captions under each image."""
    if isinstance(value, list) and value and isinstance(value[0], str):
        return [Record(place, flatten({"image": value[0], "caption": value[1:]}))]
    records = []
    for number, item in enumerate(value if isinstance(value, list) else (), start=1):
        is_record = isinstance(item, dict) and not all(map(reading.names_a_picture, item))
        inner = [] if is_record else _json(item, f"entry {number}", path, reading)
        records += inner or [Record(f"entry {number}", flatten(item))]
    if not isinstance(value, dict):
        return records
    if 2 * sum(map(is_file_name, value)) <= len(value):
        parts = {k: _json(v, place, path, reading) for k, v in value.items() if _wraps(k, v)}
        unwanted = REFERENCE if reading.results else f"{PREDICTION}|result"
        if any(parts.values()):
            wanted = {k: v for k, v in parts.items() if not re.search(unwanted, k.lower())}
            return joined(wanted or parts, path)
        has_text = any(is_named(k, NAMES_A_TEXT) or is_file_name(str(v)) for k, v in value.items())
        if len(value) > 1 and has_text and _is_record(value):
            return [Record(place, flatten(value))]
        fit = sum(_could_be_captions(key, item, reading) for key, item in value.items())
        if 2 * fit <= len(value) or any(is_named(key, CAPTION) for key in value):
            return []  # settings, statistics, or one picture's own file
    for number, (key, item) in enumerate(value.items(), start=1):
        row = {name or "caption": texts for name, texts in flatten(item).items()}
        records.append(Record(f"entry {number}", {"image_id": [key]} | row))
    return records


def _could_be_captions(key: str, value: Any, reading: Reading) -> bool:
    text = "".join(str(text) for texts in flatten(value).values() for text in texts)
    is_prose = text.count(" ") >= 2 or not text.isascii()
    return has_letters(text) and (reading.results or reading.names_a_picture(key) or is_prose)


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and any(
        is_named(key, NAMES_AN_IMAGE) or is_file_name(str(item)) for key, item in value.items()
    )


def _wraps(key: str, value: Any) -> bool:
    """Whether a key holds records, or captions by image, and is not an image's own id."""
    if isinstance(value, dict) or key.lower() in SPLIT_NAMES:
        is_known = key.lower() in (*SPLIT_NAMES, *WRAPPERS)
        return is_known or all(map(is_file_name, value or [""]))
    first = value[0] if isinstance(value, list) and value else {}
    return _is_record(first) and not key.isdigit() and key not in first.values()


def _arrow(path: Path) -> Iterator[Record]:
    """Hugging Face keeps a picture as {"bytes", "path"}. The bytes become a file in the cache."""
    import pyarrow  # slow to import, and few data sets need it
    import pyarrow.parquet

    def stored(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(stored, value))
        value = {"bytes": value} if isinstance(value, bytes) else value
        if not (isinstance(value, dict) and (content := value.get("bytes"))):
            return value
        digest = hashlib.sha256(content).hexdigest()[:24]
        name = re.sub(r".*[/\\:]", "", value.get("path") or "").strip(".") or digest
        if not (file := unpacked_root() / "pictures" / digest / name).exists():
            write_bytes(file, content)
        return file

    try:
        if path.suffix.lower() == ".parquet":
            batches = pyarrow.parquet.ParquetFile(path).iter_batches(256)
        else:
            batches = pyarrow.ipc.open_stream(pyarrow.memory_map(str(path)))
        for number, row in enumerate((row for b in batches for row in b.to_pylist()), start=1):
            yield Record(f"row {number}", flatten({key: stored(v) for key, v in row.items()}))
    except (pyarrow.ArrowException, OSError) as error:
        raise CapnbError(f"Could not read {path}: {error}") from None
