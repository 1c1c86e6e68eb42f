"""Results files in COCO's format: a JSON list of {"image_id", "caption"}."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from capnb.data.dataset import Dataset
from capnb.data.text import read_text
from capnb.errors import CapnbError
from capnb.files import write_bytes


def write_results(path: Path, captions: Mapping[str, str]) -> None:
    """The COCO server wants integer ids. They are written so only if all are plain numbers."""
    numbers = all(re.fullmatch(r"0|[1-9][0-9]*", name) for name in captions)
    rows = [{"image_id": int(k) if numbers else k, "caption": v} for k, v in captions.items()]
    write_bytes(path, ("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n").encode())


def read_results(path: Path) -> dict[str, str]:
    """A COCO results file, an {id: caption} object, or the lines of `capnb caption --json`."""
    text = read_text(path)
    try:
        rows = json.loads(text)
    except ValueError as error:
        try:
            rows = [json.loads(line) for line in text.split("\n") if line.strip()]
        except ValueError:
            raise CapnbError(f"{path} is not valid JSON: {error}.") from None
    if isinstance(rows, dict):
        rows = (
            [rows] if "caption" in rows else [{"image": k, "caption": v} for k, v in rows.items()]
        )
    captions: dict[str, str] = {}
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], start=1):
        name = row.get("image_id", row.get("image")) if isinstance(row, dict) else None
        if name is None or not isinstance(row.get("caption"), str):
            raise CapnbError(f'{path}, entry {number}: expected "image_id" and one "caption".')
        if str(name) in captions:
            raise CapnbError(f"{path}, entry {number}: {name} has a caption already; give it one.")
        captions[str(name)] = row["caption"]
    return captions


def references_for(captions: Mapping[str, str], dataset: Dataset) -> dict[str, list[str]]:
    """Each result's references, found by id or else by the image's file name."""
    by_id, by_name = dataset.references(), dict[str, set[str]]()
    for example in dataset.examples:
        for path in {Path(example.id), example.image or Path(example.id)}:
            for name in (path.name, path.stem):
                by_name.setdefault(name, set()).add(example.id)
    found = {}
    for name in captions:
        ids = {name} if name in by_id else by_name.get(Path(name).name, set()) & by_id.keys()
        if len(ids) != 1:
            raise CapnbError(
                f"{name!r} matches {len(ids)} captioned images of {dataset.name}, whose ids look "
                f"like {dataset.examples[0].id!r}. Are these the right references?"
            )
        found[name] = by_id[ids.pop()]
    return found
