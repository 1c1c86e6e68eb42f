"""Captions in JSON: COCO's annotations, Karpathy's splits, and lists or lines of records."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from capnb.data.entries import Entry, Reading, make_entry, named_columns
from capnb.errors import CapnbError


def read_json_captions(text: str, path: Path, reading: Reading) -> tuple[str, list[Entry]]:
    """The format's name, and the entries."""
    documents = list(_documents(text, path))
    content = documents[0][1] if len(documents) == 1 else None
    try:
        if isinstance(content, dict) and isinstance(content.get("annotations"), list):
            return "COCO", list(_coco(content, path))
        if isinstance(content, dict) and isinstance(content.get("images"), list):
            if any("sentences" in image for image in content["images"]):
                return "Karpathy", list(_karpathy(content, path))
            return "COCO", list(_coco(content | {"annotations": []}, path))
    except (KeyError, TypeError, AttributeError) as error:
        reason = f"an entry has no {error}" if isinstance(error, KeyError) else str(error)
        raise CapnbError(f"{path} is not a COCO or Karpathy caption file: {reason}.") from None
    if isinstance(content, dict) and all("." in name for name in content):  # {"a.jpg": [...]}
        content = [{"image": name, "caption": captions} for name, captions in content.items()]
    if isinstance(content, list):
        documents = [(f"entry {number}", record) for number, record in enumerate(content, start=1)]
    return "JSON records", [e for place, r in documents for e in _record(r, path, place, reading)]


def _documents(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """One JSON value, or several in a row. Numbers stay as they were written: they are ids."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
    position, line = 0, 1
    while position < len(text):
        end = position + 1
        if not text[position].isspace():
            try:
                value, end = decoder.raw_decode(text, position)
            except json.JSONDecodeError as error:
                raise CapnbError(
                    f"{path}, line {error.lineno}: not valid JSON ({error.msg})."
                ) from None
            except RecursionError:
                raise CapnbError(f"{path}, line {line}: the JSON is nested too deeply.") from None
            yield f"line {line}", value
        line += text.count("\n", position, end)
        position = end


def _text(value: Any, path: Path, place: str) -> str:
    if value is not None and not isinstance(value, str):
        raise CapnbError(f"{path}, {place}: expected text, not {str(value)[:60]}.")
    return value or ""


def _coco(content: dict[str, Any], path: Path) -> Iterator[Entry]:
    files: dict[str, str] = {}
    for image in content.get("images") or ():
        name = image.get("file_name") or image["id"]
        if files.setdefault(image["id"], name) != name:
            raise CapnbError(f"{path}: the image id {image['id']} stands for two files.")
    captioned = set()
    for number, row in enumerate(content["annotations"], start=1):
        id, place = row["image_id"], f"annotation {number}"
        captioned.add(id)
        yield make_entry(files.get(id, id), _text(row["caption"], path, place), "", path, place, id)
    for id in (id for id in files if id not in captioned):  # as all of the test server's are
        yield make_entry(files[id], "", "", path, f"image {id}", id)


def _karpathy(content: dict[str, Any], path: Path) -> Iterator[Entry]:
    for number, image in enumerate(content["images"], start=1):
        name = "/".join(filter(None, [image.get("filepath"), image["filename"]]))
        place, split = f"image {number}", image.get("split") or ""
        captions = [s["raw"] if "raw" in s else " ".join(s["tokens"]) for s in image["sentences"]]
        for caption in captions or [""]:
            id = image.get("cocoid") or image["filename"]
            yield make_entry(name, _text(caption, path, place), split, path, place, id)


def _record(record: Any, path: Path, place: str, reading: Reading) -> Iterator[Entry]:
    columns = isinstance(record, dict) and named_columns(list(record), reading, f"{path}, {place}")
    if not columns:
        raise CapnbError(
            f'{path}, {place}: expected an object with "file_name" and "text", not '
            f"{str(record)[:80]}. For other keys, use --image-column and --caption-column."
        )
    values = list(record.values())
    split = "" if columns.split is None else _text(values[columns.split], path, place)
    image = _text(values[columns.image], path, place)
    for value in (values[i] for i in columns.captions):
        for caption in (value or [""]) if isinstance(value, list) else [value]:
            yield make_entry(image, _text(caption, path, place), split, path, place)
