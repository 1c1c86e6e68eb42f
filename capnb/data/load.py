"""One call that loads any data set: which files hold the captions, and whose captions they are."""

import itertools
import os
import re
import warnings
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from capnb.data.archives import is_archive, unpacked
from capnb.data.dataset import Dataset, Example
from capnb.data.fields import CAPTION, TEXT, Entry, Reading, Record, entries, is_named, plain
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
from capnb.data.tables import flatten
from capnb.errors import CapnbError, CapnbWarning
from capnb.files import PathLike
from capnb.progress import note

_TABLE = r"\.(csv|tsv|jsonl?|xlsx?|ods)"
# In a folder, the first of these to give any captions is read. A tuple lists the extensions of a
# file beside each picture, the preferred one first.
_SOURCES = (
    r"dataset_(coco|flickr\w+)\.json",
    r"captions_(train|val|test)\d*\.json",
    r"metadata\.(jsonl|csv|parquet)",
    r"(?!.*lemma).*\.token(\.txt)?",
    rf"captions?({_TABLE}|\.txt)",
    (".txt",),
    r".*\.(parquet|arrow)",
    rf"[^~].*{_TABLE}",
    (".caption", ".captions", ".cap", ".text", ".json", ".tags", ".wd14"),
    r"(?!readme|licen[sc]e).*\.txt",
)
BESIDE = "text beside each image"


def load_dataset(
    source: PathLike,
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
    path, pictures = _absolute(source), _absolute(images) if images else None
    name = None if path.exists() else source  # what is on disk wins over a data set's name
    if name == "flickr8k":
        path = _absolute(folder_for("flickr8k") or fetch_flickr8k())
    if name == "scenes":
        dataset = make_scenes()
    elif name == "coco6k":
        dataset = load_coco6k(folder_for("coco6k"))
    elif path.exists():
        dataset = _read(path, pictures, encoding, image_column, caption_column)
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
    again = {"source": name or path, "images": pictures, "encoding": encoding}
    again |= {"image_column": image_column, "caption_column": caption_column}
    return replace(dataset, source={key: str(value) for key, value in again.items() if value})


def _absolute(path: PathLike) -> Path:
    return Path(os.path.abspath(Path(path).expanduser()))


def _read(
    given: Path,
    images: Path | None,
    encoding: str | None,
    image_column: str | None,
    caption_column: str | None,
) -> Dataset:
    if images and not (images.is_dir() or is_archive(images)):
        raise CapnbError(f"{images} is neither a folder nor an archive of images.")
    path = unpacked(given) if is_archive(given) else given
    if whole_folder := path.is_dir():
        here = Folder(path)
    else:  # it may lie in a home folder, so the search is shallow
        beside = path.parent.name.lower() in ("annotations", "flickr8k_text")
        here = Folder(path.parent.parent if beside else path.parent, depth=0 if images else 2)
    pictures = Folder(unpacked(images) if is_archive(images) else images) if images else here
    reading = Reading(pictures, encoding, image_column, caption_column)
    kind, found = _search(here, reading) if whole_folder else _read_files([path], here, reading)
    if not found:
        raise CapnbError(
            f"{given} has no captions: no table or JSON that names pictures, and no text beside "
            "them. Give a table the header image,caption, or name its columns with --image-column "
            "and --caption-column."
        )
    # An archive beside the pictures is usually the one that they came from, and is left alone.
    if pictures.archives and not any(e.file or pictures.has(e.image) for e in found):
        if images or whole_folder:
            pictures.open_archives()
        for archive in pictures.archives:
            reading.report("archives not opened", archive.name)
    whole_split, test_exists = split_of_the_whole(given)
    groups = _by_picture(found, pictures, look_beside=not images)
    uses = Counter(group[0].id for group in groups.values())
    examples, studies = [], {}
    for file, group in groups.items():
        # train/1.jpg and test/1.jpg are two images, though their files give both one id.
        id = group[0].id if uses[group[0].id] == 1 else pictures.full_name(file)
        examples.append(_example(id, group, reading, whole_split))
        studies[id] = group[0].study
    used = {example.image for example in examples}
    for picture in here.pictures if whole_folder and not images else ():
        if picture not in used:
            reading.report("images with no caption", picture.name)
    declared = {example.id: example.split for example in examples if example.split}
    examples = with_splits(examples, studies, test_exists, reading.report)
    note(f"Read {len(examples):,} images from {given}: {kind}, {reading.summary()}.")
    return Dataset(given.name, kind, tuple(examples), reading.problems, declared=declared)


def _search(here: Folder, reading: Reading) -> tuple[str, list[Entry]]:
    """The format and entries of the first of `_SOURCES`. Archives are opened only if needed."""
    if not reading.pictures.pictures:
        here.open_archives()
    stems = {picture.with_suffix("") for picture in here.pictures}
    sidecars = {f for f in here.files if f.suffix.lower() == ".json" and f.with_suffix("") in stems}
    # One picture named like a table, as data.png is like data.json, does not make it a sidecar.
    tables = [file for file in here.files if file not in sidecars or len(sidecars) == 1]
    for source in _SOURCES:
        if isinstance(source, tuple):
            kind, found = BESIDE, _read_beside(source, here, reading)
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
    splits = {file: split_in(file.stem) or here.split_of(file) for file in read}
    shards = {here.archive_of.get(file) for file in read} - {None}
    parts = all(re.search(r"^metadata\.|\d\.(parquet|arrow)$", f.name.lower()) for f in read)
    by_split = all(splits.values()) and len({file.suffix for file in read}) == 1
    if len(read) > 1 and not (by_split or parts or len(shards) == len(read)):
        names = ", ".join(map(here.full_name, list(read)[:6]))
        raise CapnbError(f"{here.root} has several caption files ({names}). Give the path of one.")
    found = []
    for file, records in read.items():
        listed = _listed_splits(file.parent, reading) if kind == "table" else {}
        for entry in entries(records, file, reading):
            split = entry.split or splits[file] or listed.get(str(name_parts(entry.image)[0]))
            found.append(entry._replace(split=split))
    return kind, found


def _listed_splits(folder: Path, reading: Reading) -> dict[str, str]:
    """Flickr's splits are lists of names beside the captions. Test comes last, and so wins."""
    return {
        str(name_parts(name)[0]): SPLIT_NAMES[split]
        for split in ("train", "dev", "val", "test")
        for file in (folder / f"{split}.txt", folder / f"Flickr_8k.{split}Images.txt")
        if file.is_file()
        for name in read_text(file, reading.encoding).split()
    }


def _read_beside(suffixes: tuple[str, ...], here: Folder, reading: Reading) -> list[Entry]:
    """a.txt or a.jpg.txt has a caption of a.jpg on each line."""
    texts = {here.full_name(f).lower(): f for f in here.files if f.suffix.lower() in suffixes}
    records, used = [], set()
    for picture in reading.pictures.pictures if texts else ():
        name = reading.pictures.full_name(picture).lower()
        names = (stem + end for end in suffixes for stem in (name, os.path.splitext(name)[0]))
        for file in filter(None, map(texts.get, names)):
            if row := _sidecar(file, reading):
                row = {"split": [reading.pictures.split_of(picture)]} | row | {"": [picture]}
                records.append(Record(here.full_name(file), row, reading.pictures.files[picture]))
                used.add(file)
                break
    for file in texts.values() if records else ():
        if file not in used and file.suffix.lower() != ".json":  # usually a picture's metadata
            reading.report("text files not used", file.name)
    return list(entries(records, here.root, reading)) if records else []


def _sidecar(file: Path, reading: Reading) -> dict[str, list[Any]] | None:
    text, option = read_text(file, reading.encoding), reading.text_column
    if file.suffix.lower() != ".json":
        return flatten(list(filter(str.strip, text.split("\n"))), option or "caption")
    row = {name or option or "captions": v for name, v in flatten(parse_json(text, file)).items()}
    wanted = plain(option) if option else f"{CAPTION}|{TEXT}"
    return row if any(is_named(name, wanted) for name in row) else None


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
    splits = [s for s in ("test", "val", "train") if any(e.split == s for e in group)]
    if len(splits) > 1:
        reading.report(SHARED, f"{id}, kept in {splits[0]}")
    place = reading.pictures.files.get(file, "") if file else ""
    # The folders above the data say nothing of splits, though one may be called dev or test.
    written = "" if place and os.path.isabs(name) else "/".join(name.split("/")[-3:])
    split = splits[0] if splits else folder_split(written) or folder_split(place) or whole_split
    others = {entry.other_id for entry in group}  # if they differ, they number the captions
    other_id = others.pop() if len(others) == 1 else None
    return Example(id, file, tuple(captions), split, name, other_id)
