"""One call that loads any data set: which files hold the captions, and whose captions they are."""

import itertools
import json
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from capnb.data.archives import is_archive
from capnb.data.dataset import SPLITS, Dataset, Example
from capnb.data.fields import (
    CAPTION,
    OWN_CODE,
    Entry,
    Reading,
    Record,
    as_text,
    base_name,
    entries,
    flatten,
)
from capnb.data.locate import Folder, name_parts, same_ending
from capnb.data.named import check_flickr8k, fetch_flickr8k, folder_for, load_coco6k
from capnb.data.records import parse_json, read_records, read_text
from capnb.data.scenes import make_scenes
from capnb.data.splits import (
    SHARED,
    SPLIT_NAMES,
    folder_split,
    split_in,
    split_of_the_whole,
    with_splits,
)
from capnb.errors import CapnbError, CapnbWarning
from capnb.files import PathLike
from capnb.progress import note

_TABLE = r"\.(csv|tsv|jsonl?|xlsx?|ods)"
_OTHER_TEXT = r"\.(txt|token|parquet|arrow|feather|cap|captions?|text|tags)"
# In a folder, the first of these to give any captions is read. A tuple lists the extensions of a
# file beside each picture, the preferred one first.
_SOURCES = (
    r"dataset_(coco|flickr\w+)\.json",
    r"captions_(train|val|test)\d*\.json",
    r"metadata\.(jsonl|csv|parquet)",
    r"(?!.*lemma).*\.token(\.txt)?",
    rf"captions?({_TABLE}|\.txt)",
    (".txt",),
    r".*\.(parquet|arrow|feather)",
    rf"[^~].*{_TABLE}",
    (".caption", ".captions", ".cap", ".text", ".json", ".tags", ".wd14"),
    r"(?!readme|licen[sc]e).*\.txt",
)


def load_dataset(
    source: PathLike | list[Mapping[str, Any]],
    *,
    images: PathLike | None = None,
    encoding: str | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    warn: bool = True,
) -> Dataset:
    """Load "scenes", "flickr8k", "coco6k", a caption file, a folder, or a tar or zip archive.

    `images` is the pictures' folder or archive, if they are not near the captions. Whatever is odd
    in the data is listed in the result's `problems`, and in one warning unless `warn` is false.
    """
    pictures = _absolute(images) if images else None
    if pictures and not (pictures.is_dir() or is_archive(pictures)):
        raise CapnbError(f"{pictures} is neither a folder nor an archive of images.")
    options = {"encoding": encoding, "image_column": image_column, "caption_column": caption_column}
    path = Path() if isinstance(source, list) else _absolute(source)
    name = None if path.exists() else source  # what is on disk wins over a data set's name
    if name == "flickr8k":
        path = _absolute(folder_for("flickr8k") or fetch_flickr8k())
    if isinstance(source, list):
        dataset = _read_rows(source, pictures)
    elif name == "scenes":
        dataset = make_scenes()
    elif name == "coco6k":
        dataset = load_coco6k(folder_for("coco6k"))
    elif path.exists():
        dataset = _read(path, pictures, options)
    else:
        raise CapnbError(
            f"{path} does not exist. Give scenes, flickr8k, coco6k, a caption file, a folder or "
            "an archive."
        )
    if name == "flickr8k" and folder_for("flickr8k"):
        check_flickr8k(dataset, path)
    if warn and dataset.problems:
        message = f"{dataset.name}: {'; '.join(dataset.problem_lines())}"
        warnings.warn(message, CapnbWarning, stacklevel=2)
    if isinstance(source, list):  # Rows cannot be read again from anywhere.
        return dataset
    again = {"source": name or path, "images": pictures} | options
    return replace(dataset, source={key: str(value) for key, value in again.items() if value})


def _absolute(path: PathLike) -> Path:
    return Path(os.path.abspath(Path(path).expanduser()))


def _read_rows(rows: list[Mapping[str, Any]], images: Path | None) -> Dataset:
    """The rows go by way of JSON, so that they are read by the same rules as a file is."""
    reading = Reading(Folder(images) if images else Folder(Path.cwd(), depth=0))
    try:
        text = json.dumps(
            [dict(row) for row in rows],
            default=lambda value: value.tolist() if hasattr(value, "tolist") else os.fspath(value),
        )
    except (TypeError, ValueError) as error:
        raise CapnbError(f"Each row must be a dict of texts, paths and lists ({error}).") from None
    if not rows:
        raise CapnbError(f"There are no rows. {OWN_CODE}")
    numbered = enumerate(json.loads(text), start=1)
    records = [Record(f"row {n}", flatten(row), as_text(row.get("id"))) for n, row in numbered]
    source = reading.pictures.root / "records"  # as if they were a file among the pictures
    found = list(entries(records, source, reading))
    return _dataset(source, "records", found, reading, look_beside=True)


def _read(given: Path, images: Path | None, options: dict[str, str | None]) -> Dataset:
    if whole_folder := given.is_dir() or is_archive(given):
        here = Folder(given)
    else:  # it may lie in a home folder, so the search is shallow
        beside = given.parent.name.lower() in ("annotations", "flickr8k_text")
        here = Folder(given.parent.parent if beside else given.parent, depth=0 if images else 2)
    pictures = Folder(images) if images else here
    reading = Reading(
        pictures, options["encoding"], options["image_column"], options["caption_column"]
    )
    kind, found = _search(here, reading) if whole_folder else _read_files([given], here, reading)
    if not found:
        raise CapnbError(
            f"{given} has no captions: no table or JSON that names pictures, and no text beside "
            "them. Give a table the header image,caption, or use --image-column, --caption-column "
            f"and --encoding. {OWN_CODE}"
        )
    # An archive beside the pictures is usually the one that they came from, and is left alone.
    if pictures.archives and not any(e.file or pictures.has(e.image) for e in found):
        if images or whole_folder:
            pictures.open_archives()
        for archive in pictures.archives:
            reading.report("archives not opened", archive.name)
    dataset = _dataset(given, kind, found, reading, look_beside=not images)
    used = reading.used | {example.image for example in dataset.examples}
    for picture in here.pictures if whole_folder and not images else ():
        if picture not in used:
            reading.report("images with no caption", picture.name)
    for file in (file for file in here.files if file not in used):
        is_text = re.fullmatch(rf"(?i)(?!readme|licen[sc]e).*({_TABLE}|{_OTHER_TEXT})", file.name)
        # Around a file that is given by itself, only what seems to hold a split is worth naming.
        is_split = file.parent == given.parent and (split_in(file.stem) or "split" in file.stem)
        if is_text and (whole_folder or is_split):
            reading.report("files not used", here.full_name(file))
    note(f"Read {len(dataset):,} images from {given}: {kind}, {reading.summary()}.")
    return dataset


def _search(here: Folder, reading: Reading) -> tuple[str, list[Entry]]:
    """The format and entries of the first of `_SOURCES` that gives any."""
    if not reading.pictures.pictures:  # Archives are opened only if they are needed.
        here.open_archives()
    stems = {picture.with_suffix("") for picture in here.pictures}
    sidecars = {f for f in here.files if f.suffix.lower() == ".json" and f.with_suffix("") in stems}
    # One picture named like a table, as data.png is like data.json, does not make it a sidecar.
    tables = [file for file in here.files if file not in sidecars or len(sidecars) == 1]
    for source in _SOURCES:
        if isinstance(source, tuple):
            kind, found = "text beside each image", _read_beside(source, here, reading)
        else:
            files = [file for file in tables if re.fullmatch(source, file.name.lower())]
            loose = [file for file in files if file not in here.archive_of]
            kind, found = _read_files(loose or files, here, reading)
        if found:
            return kind, found
    if not here.archives:
        return "", []
    here.open_archives()
    return _search(here, reading)


def _read_files(files: list[Path], here: Folder, reading: Reading) -> tuple[str, list[Entry]]:
    """Several files make one data set if each is a split, a shard or a folder's metadata."""
    kind, read = "", {}
    for file in files:
        file_kind, records = read_records(file, reading)
        if records:
            kind, read[file] = file_kind, records
    named = {file: split_in(file.stem) or here.split_of(file) for file in read}
    shards = {here.archive_of.get(file) for file in read} - {None}
    parts = all(
        re.search(r"^metadata\.|\d\.(parquet|arrow|feather)$", f.name.lower()) for f in read
    )
    by_split = all(named.values()) and len({file.suffix for file in read}) == 1
    if len(read) > 1 and not (by_split or parts or len(shards) == len(read)):
        names = ", ".join(map(here.full_name, list(read)[:6]))
        raise CapnbError(f"{here.root} has several caption files ({names}). Give the path of one.")
    found = []
    for file, records in read.items():
        reading.used.add(file)
        listed = _listed_splits(file.parent, reading) if kind == "table" and not named[file] else {}
        for entry in entries(records, file, reading):
            split = entry.split or named[file] or listed.get(str(name_parts(entry.image)[0]))
            found.append(entry._replace(split=split))
    return kind, found


def _listed_splits(folder: Path, reading: Reading) -> dict[str, str]:
    """Splits may be lists of names beside the captions. Test comes last, and so wins."""
    listed: dict[str, str] = {}
    for word, split in sorted(SPLIT_NAMES.items(), key=lambda pair: SPLITS.index(pair[1])):
        for file in folder.glob("*.[tT][xX][tT]"):
            if file.stem.lower() in (word, f"flickr_8k.{word}images"):
                reading.used.add(file)
                text = read_text(file, reading)
                names = [*map(str.strip, text.splitlines()), *re.findall(r"(?m)^\s*(\S+)", text)]
                listed |= {str(name_parts(name)[0]): split for name in names}
    return listed


def _read_beside(suffixes: tuple[str, ...], here: Folder, reading: Reading) -> list[Entry]:
    """a.txt or a.jpg.txt has a caption of a.jpg on each line, and a.json has its record."""
    texts = {here.full_name(f).lower(): f for f in here.files if f.suffix.lower() in suffixes}
    records = []
    for picture in reading.pictures.pictures if texts else ():
        name = reading.pictures.full_name(picture).lower()
        names = (stem + end for end in suffixes for stem in (name, os.path.splitext(name)[0]))
        for file in filter(None, map(texts.get, names)):
            if row := _sidecar(file, reading):
                row = {"split": [reading.pictures.split_of(picture)]} | row | {"picture": [picture]}
                records.append(Record(here.full_name(file), row, reading.pictures.files[picture]))
                reading.used.add(file)
                break
    return list(entries(records, here.root, reading)) if records else []


def _sidecar(file: Path, reading: Reading) -> dict[str, list[Any]] | None:
    text, option = read_text(file, reading), reading.text_column
    if file.suffix.lower() != ".json":
        return flatten(list(filter(str.strip, text.split("\n"))), option or "caption")
    row = {name or option or "captions": v for name, v in flatten(parse_json(text, file)).items()}
    return row if CAPTION & set(map(base_name, row)) or option else None


def _dataset(
    given: Path, kind: str, found: list[Entry], reading: Reading, look_beside: bool
) -> Dataset:
    """One example for each picture, with all that the entries say of it."""
    whole_split, test_exists = (None, False) if kind == "records" else split_of_the_whole(given)
    groups = _by_picture(found, reading.pictures, look_beside)
    uses, examples = Counter(group[0].id for group in groups.values()), []
    for file, group in groups.items():
        # train/1.jpg and test/1.jpg are two images, though their files give both one id.
        id = group[0].id if uses[group[0].id] == 1 else reading.pictures.full_name(file)
        examples.append(_example(id, group, reading, whole_split))
    declared = {example.id: example.split for example in examples if example.split}
    examples = with_splits(examples, test_exists, reading.report)
    return Dataset(given.name, kind, tuple(examples), reading.problems, declared=declared)


def _by_picture(found: list[Entry], pictures: Folder, look_beside: bool) -> dict[Path, list[Entry]]:
    """The entries with their files, under each picture's path or the one that it would have."""
    names = dict.fromkeys((entry.source.parent, entry.image) for entry in found if not entry.file)
    files = {(near, n): pictures.find(n, near if look_beside else None) for near, n in names}
    taken = set(files.values())  # 7 and 007 are two images, even if only 007.jpg is there
    groups = defaultdict(list)
    for entry in found:
        file = entry.file or files[entry.source.parent, entry.image]
        if not file and (numbered := pictures.find_by_number(entry.image)) not in taken:
            file = numbered
        groups[file or entry.source.parent / entry.image].append(entry._replace(file=file))
    return groups


def _example(id: str, group: list[Entry], reading: Reading, whole_split: str | None) -> Example:
    name, file, captions = group[0].image, group[0].file, list[str]()
    for a, b in itertools.combinations(dict.fromkeys(entry.image for entry in group), 2):
        if file and not same_ending(a, b):
            raise CapnbError(
                f"{group[0].source}: {a} and {b} would both be {file}. Keep the pictures in their "
                "folders, or write the names that they have now."
            )
    for entry in group:
        for caption in entry.captions:
            if not caption or caption in captions:  # kept: two people can write one sentence
                kind = "duplicate captions" if caption else "empty captions"
                reading.report(kind, f"{entry.source.name} {entry.place}")
            captions += [caption] if caption else []
    if not file:
        reading.report("missing images", name)
    # Held out if it is listed twice, so that it cannot be both trained on and scored.
    listed = [s for s in ("test", "val", "train") if any(e.split == s for e in group)]
    if len(listed) > 1:
        reading.report(SHARED, f"{id}, kept in {listed[0]}")
    place = reading.pictures.files.get(file, "") if file else ""
    # The folders above the data say nothing of splits, though one may be called dev or test.
    written = "" if place and os.path.isabs(name) else "/".join(name.split("/")[-3:])
    split = listed[0] if listed else folder_split(written) or folder_split(place) or whole_split
    others = {entry.other_id for entry in group}  # if they differ, they number the captions
    other_id = others.pop() if len(others) == 1 else None
    return Example(id, file, tuple(captions), split, name, other_id, group[0].study)
