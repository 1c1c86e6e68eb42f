"""The files in a data set's folder and archives, and which of them a picture's name means."""

import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import Generic, TypeVar

from capnb.data.archives import ARCHIVE_SUFFIX, is_archive, unpacked, unpacked_root
from capnb.data.images import IMAGE_SUFFIXES, visible_files
from capnb.data.splits import folder_split, split_in
from capnb.errors import CapnbError

Item = TypeVar("Item")
_LABEL_STUDIO = re.compile(r".*upload/\d+/[0-9a-f]{8}-|.*/local-files/\?d=")  # its added prefixes


def name_parts(name: str) -> tuple[list[str], str]:
    """a/B.jpg → (["a", "b"], ".jpg"). Windows ignores case, and macOS stores accents apart."""
    name = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
    stem, suffix = os.path.splitext(name)
    stem, suffix = (stem, suffix) if suffix in IMAGE_SUFFIXES else (name, "")
    return [part for part in stem.split("/") if part not in (".", "..")] or [""], suffix


def is_file_name(text: str) -> bool:
    return bool(name_parts(re.sub(r"(\.\d+)?(#\d+)?$", "", text[-300:]))[1])


def same_ending(a: str, b: str) -> bool:
    """Whether two names agree as far as both go: 1 and cats/1.jpg do, but not dogs/1.jpg."""
    (parts, suffix), (others, other_suffix) = name_parts(a), name_parts(b)
    shared = min(len(parts), len(others))
    return parts[-shared:] == others[-shared:] and len({suffix, other_suffix} - {""}) < 2


def number_of(name: str) -> str | None:
    """42 for 0042.jpg, for COCO_val2014_000000000042.jpg, and for a spreadsheet's 42.0."""
    found = re.fullmatch(r"(?:coco_[a-z]+\d{4}_)?0*([0-9]+)(?:\.0)?", name_parts(name)[0][-1])
    return found[1] if found else None


class Names(Generic[Item]):
    """Things that are filed under paths, and found by any name with the same ending."""

    def __init__(self) -> None:
        self._by_stem: dict[str, list[tuple[str, Item]]] = defaultdict(list)

    def add(self, name: str, item: Item) -> None:
        self._by_stem[name_parts(name)[0][-1]].append((name, item))

    def find(self, name: str) -> list[Item]:
        filed = self._by_stem.get(name_parts(name)[0][-1], ())
        return list(dict.fromkeys(item for other, item in filed if same_ending(name, other)))


class Folder:
    def __init__(self, root: Path, depth: int | None = None) -> None:
        self.root = unpacked(root) if is_archive(root) else root
        self.files: dict[Path, str] = {}  # → its path within the folder, or within its archive
        self.archive_of: dict[Path, str] = {}
        self.pictures: list[Path] = []
        self._names = Names[Path]()
        self._by_number: dict[str | None, list[Path]] = defaultdict(list)
        self._add(self.root, depth)
        self.archives = [file for file in self.files if is_archive(file)]  # not yet opened

    def _add(self, folder: Path, depth: int | None = None, archive: str = "") -> None:
        start, copies = len(str(folder).rstrip(os.sep)) + 1, f"{unpacked_root()}{os.sep}"
        for file in visible_files(folder, depth):
            if str(file).startswith(copies) and not str(folder).startswith(copies):
                continue  # the cache may be inside the data's folder
            self.files[file] = name = str(file)[start:].replace(os.sep, "/")
            if archive:
                self.archive_of[file] = archive
            if file.suffix.lower() in IMAGE_SUFFIXES:
                self.pictures.append(file)
                self._names.add(name, file)
                # A camera's IMG_0042 is too short a number to be taken for the id 42.
                if padded := re.search(r"^[0-9]+$|[0-9]{6,}$", file.stem):
                    self._by_number[number_of(padded[0])].append(file)

    def open_archives(self) -> None:
        while self.archives:
            archive = self.archives.pop(0)
            self._add(unpacked(archive), archive=self.files[archive])

    def full_name(self, file: Path) -> str:
        """A file's path from the root, by way of its archive."""
        if file in self.archive_of:
            return f"{self.archive_of[file]}/{self.files[file]}"
        return (file.relative_to(self.root) if file.is_relative_to(self.root) else file).as_posix()

    def split_of(self, file: Path) -> str | None:
        """The split that a file's folder is named after, or else its archive."""
        archive = self.archive_of.get(file, "")
        named = folder_split(self.files.get(file, ""))
        return named or split_in(archive.rpartition("/")[2]) or folder_split(archive)

    def has(self, name: str) -> bool:
        return bool(self._names.find(name))

    def find(self, name: str, near: Path | None = None) -> Path | None:
        """The path as written, from `near` or the root; or else the one picture that ends so."""
        for folder in filter(None, (near, self.root)):
            if os.path.isfile(folder / name) and (near or not os.path.isabs(name)):
                return Path(os.path.normpath(folder / name))
        found = self._names.find(name) or self._names.find(_LABEL_STUDIO.sub("", name))
        for preferred in (
            lambda file: near and file.is_relative_to(near),
            lambda file: file not in self.archive_of,  # the picture, rather than its packed copy
            lambda file: same_ending(name, re.sub(f"{ARCHIVE_SUFFIX}/", "/", self.full_name(file))),
        ):
            if len(found) > 1:
                found = list(filter(preferred, found)) or found
        if len(found) > 1:
            raise CapnbError(
                f"{name} could be {found[0]} or {found[1]}. Write more of its path in the "
                "captions, or name the pictures' folder with --images."
            )
        return found[0] if found else None

    def find_by_number(self, name: str) -> Path | None:
        """The id 42 means 042.jpg or val_000042.jpg, if only one such is here."""
        found = self._by_number.get(number_of(name), []) if re.fullmatch(r"[\d.]+", name) else []
        return found[0] if len(found) == 1 else None
