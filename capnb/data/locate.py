"""Finding the file that a caption's image name means."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from capnb.data.entries import Entry
from capnb.data.images import IMAGE_SUFFIXES
from capnb.errors import CapnbError


def _parts(name: str) -> list[str]:
    # macOS stores an accent apart from its letter, and Windows ignores case.
    return unicodedata.normalize("NFC", name).casefold().replace("\\", "/").split("/")


class ImageIndex:
    def __init__(self, root: Path, files: Iterable[Path]) -> None:
        self.root = root
        self._files: dict[str, list[tuple[list[str], Path]]] = defaultdict(list)
        for file in files:
            parts = _parts(str(file)[len(str(root).rstrip(os.sep)) + 1 :])
            self._files[parts[-1]].append((parts, file))
            stem, suffix = os.path.splitext(parts[-1])
            if suffix in IMAGE_SUFFIXES:  # so that the id 007 finds 007.jpg
                self._files[stem].append(([*parts[:-1], stem], file))

    def find(self, entry: Entry) -> Path | None:
        """The path as written if it exists; otherwise the one file whose path ends the same way."""
        for folder in (entry.file.parent, self.root):
            if os.path.isfile(folder / entry.image):
                return Path(os.path.normpath(folder / entry.image))
        wanted = _parts(entry.image)
        found = [
            file
            for parts, file in self._files.get(wanted[-1], ())
            if all(a == b for a, b in zip(reversed(parts), reversed(wanted), strict=False))
        ]
        if len(found) > 1:
            found = [file for file in found if file.is_relative_to(entry.file.parent)] or found
        if len(found) > 1:
            raise CapnbError(
                f"{entry.file}, {entry.place}: {entry.image} could be {found[0]} or {found[1]}. "
                "Write more of its path, or name the images' folder with --images."
            )
        return found[0] if found else None
