"""Reading a caption file, or recognising which files in a folder hold the captions."""

import re
from dataclasses import replace
from pathlib import Path

from capnb.data.assemble import SHARED, assemble
from capnb.data.dataset import Dataset
from capnb.data.entries import SPLIT_NAMES, Entry, Reading, make_entry, split_in
from capnb.data.images import IMAGE_SUFFIXES, visible_files
from capnb.data.json_files import read_json_captions
from capnb.data.locate import ImageIndex
from capnb.data.tables import read_table
from capnb.data.text import read_text
from capnb.errors import CapnbError

# The first of these that any file's name matches decides. Several files may make up one data set.
_KNOWN_NAMES = (
    r"dataset_(coco|flickr\w+)\.json",
    r"captions_(train|val|test)\d*\.json",
    r"metadata\.(jsonl|csv)",
    r"(?!.*lemma).*\.token(\.txt)?",
    r"(captions?|results)\.(csv|tsv|txt|jsonl?)",
)
_ANY_TABLE = r".*\.(csv|tsv|jsonl?)"
_SPLIT_LIST = r"(?:flickr_8k\.)?(train|dev|val|test)(?:images)?\.txt"
_BESIDE_THE_IMAGES = ("annotations", "flickr8k_text")


def read_dataset(path: Path, images: Path | None, reading: Reading) -> Dataset:
    if images and not images.is_dir():
        raise CapnbError(f"The images' folder {images} does not exist.")
    if path.is_dir():
        root, files = path, list(visible_files(path))
        kind, entries = _read_folder(path, files, reading)
    else:
        beside = path.parent.name.lower() in _BESIDE_THE_IMAGES
        root = path.parent.parent if beside else path.parent
        files = [] if images else list(visible_files(root, depth=2))  # it may be a home folder
        kind, entries = _read_file(path, reading)
        entries = (
            _with_listed_splits(entries, path.parent, reading) if kind == "tokens" else entries
        )
    if not entries:
        raise CapnbError(f"{path} holds no captions.")
    index = ImageIndex(images, visible_files(images)) if images else ImageIndex(root, files)
    examples = assemble(entries, index, reading)
    if path.is_dir():
        used = {example.image for example in examples}
        for file in files:
            if file.suffix.lower() in IMAGE_SUFFIXES and file not in used:
                reading.report("images with no caption", file.name)
    return Dataset(path.name, kind, tuple(examples), reading.problems)


def _read_file(path: Path, reading: Reading) -> tuple[str, list[Entry]]:
    if path.suffix.lower() in {*IMAGE_SUFFIXES, ".xlsx", ".xls", ".parquet", ".zip"}:
        raise CapnbError(
            f"{path} is not a text file. Give a CSV, a JSON file or an unpacked folder."
        )
    text = read_text(path, reading.encoding)
    if path.suffix.lower() in (".json", ".jsonl") or re.match(r'\s*(\{\s*"|\[\s*\{)', text):
        kind, entries = read_json_captions(text, path, reading)
    else:
        kind = "tokens" if re.search(r"\.\w+#\d+\"?\s*[\t,;|]", text[:5000]) else "table"
        entries = list(read_table(text, path, reading))
    if kind == "COCO" and (split := split_in(path.name)):
        entries = [replace(entry, split=split) for entry in entries]
    return kind, entries


def _read_folder(folder: Path, files: list[Path], reading: Reading) -> tuple[str, list[Entry]]:
    def matching(pattern: str) -> list[Path]:
        return [file for file in files if re.fullmatch(pattern, file.name.lower())]

    sources = next(filter(None, map(matching, _KNOWN_NAMES)), None)
    if not sources and (entries := _read_sidecars(folder, files, reading)):
        return "text beside each image", entries
    sources = sources or matching(_ANY_TABLE) or matching(r"(?!readme|licen[sc]e).*\.txt")
    if not sources:
        raise CapnbError(
            f"{folder} has no captions: no table, JSON or token file, and no .txt by an image."
        )
    splits = {source: _split_of(source.relative_to(folder)) for source in sources}
    one_each = all(source.stem.lower() == "metadata" for source in sources)
    if len(sources) > 1 and not all(splits.values()) and not one_each:
        names = ", ".join(source.relative_to(folder).as_posix() for source in sources[:6])
        raise CapnbError(f"{folder} has several caption files ({names}). Give the path of one.")
    entries = []
    for source in sources:
        kind, found = _read_file(source, reading)
        found = _with_listed_splits(found, source.parent, reading) if kind == "tokens" else found
        for entry in found:
            split = entry.split or splits[source] or _folder_split(Path(entry.image))
            entries.append(entry if split == entry.split else replace(entry, split=split))
    return kind, entries


def _split_of(relative: Path) -> str | None:
    return split_in(relative.stem) or _folder_split(relative)


def _folder_split(relative: Path) -> str | None:
    return next(
        (SPLIT_NAMES[p.lower()] for p in relative.parts[:-1] if p.lower() in SPLIT_NAMES), None
    )


def _read_sidecars(folder: Path, files: list[Path], reading: Reading) -> list[Entry]:
    """a.txt or a.jpg.txt beside a.jpg, with one caption on each line."""
    texts = {file.with_suffix(""): file for file in files if file.suffix.lower() == ".txt"}
    entries, used = [], set()
    for image in (file for file in files if file.suffix.lower() in IMAGE_SUFFIXES):
        if text := texts.get(image) or texts.get(image.with_suffix("")):
            used.add(text)
            relative, lines = (
                image.relative_to(folder),
                read_text(text, reading.encoding).split("\n"),
            )
            for number, line in [(n, s) for n, s in enumerate(lines, 1) if s.strip()] or [(1, "")]:
                entry = make_entry(
                    image.name, line, _folder_split(relative) or "", text, f"line {number}"
                )
                entries.append(replace(entry, id=relative.as_posix()))
    for text in texts.values() if entries else ():
        if text not in used:
            reading.report("text files with no image", text.name)
    return entries


def _with_listed_splits(entries: list[Entry], folder: Path, reading: Reading) -> list[Entry]:
    """Flickr's splits are lists of image names, beside the token file."""
    listed: dict[str, list[str]] = {}
    for file in sorted(folder.iterdir()):
        if found := re.fullmatch(_SPLIT_LIST, file.name.lower()):
            for name in read_text(file, reading.encoding).split():
                listed.setdefault(name.lower().removesuffix(".jpg"), []).append(
                    SPLIT_NAMES[found[1]]
                )
    placed: list[Entry] = []
    for entry in entries:
        splits = set(listed.get(entry.image.lower().removesuffix(".jpg"), ()))
        split = next((name for name in ("test", "val", "train") if name in splits), entry.split)
        if len(splits) > 1 and (not placed or placed[-1].id != entry.id):
            reading.report(SHARED, f"{entry.id}, kept in {split}")
        placed.append(replace(entry, split=split))
    return placed
