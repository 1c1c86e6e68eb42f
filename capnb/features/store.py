"""Features on disk: half precision, memory-mapped, and only ever appended to.

A store is named after its backbone and preprocessing, and an entry after its image's bytes. So a
changed setting opens another store and a changed image is a missing entry: nothing can go stale.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from capnb.errors import CapnbError
from capnb.files import exclusive, json_digest, read_stamped, stamp, write_json

VERSION = 1
Append = Callable[[Sequence[str], Sequence[np.ndarray]], None]


class FeatureStore:
    """Maps a key to a (regions, width) array. The number of regions may vary."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.identity = read_stamped(folder / "store.json", "features", VERSION)["identity"]
        self.refresh()

    @classmethod
    def open(cls, root: Path, identity: dict[str, Any]) -> "FeatureStore":
        """The store for this backbone and preprocessing under `root`, made if it is new."""
        label = re.sub(r"[^A-Za-z0-9]+", "-", Path(identity["name"]).name).strip("-")
        folder = root / f"{label}-{json_digest(identity)}"
        if not (folder / "store.json").exists():
            write_json(folder / "store.json", stamp("features", VERSION) | {"identity": identity})
        store = cls(folder)
        if store.identity != identity:
            raise CapnbError(f"{folder} holds features of {store.identity}, not of {identity}.")
        return store

    def refresh(self) -> None:
        """Read the index of every shard: each extracting process writes its own."""
        self._entries: dict[str, np.ndarray] = {}
        for index in sorted(self.folder.glob("shard-*.jsonl")):
            entries, _ = _whole_entries(index)
            if entries:
                size = entries[-1]["offset"] + entries[-1]["regions"] * entries[-1]["width"]
                values = np.asarray(np.memmap(index.with_suffix(".f16"), "<f2", "r", shape=size))
                for entry in entries:
                    shape, start = (entry["regions"], entry["width"]), entry["offset"]
                    block = values[start : start + shape[0] * shape[1]]
                    self._entries[entry["key"]] = block.reshape(shape)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def __getitem__(self, key: str) -> np.ndarray:
        return self._entries[key]

    def require_space(self, needed: int) -> None:
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            raise CapnbError(
                f"These features need {needed / 1e9:.1f} GB and {self.folder} has {free / 1e9:.1f} "
                "GB free. Point CAPNB_CACHE at a larger disk, pool the grid with "
                "--set backbone.grid=7, or store nothing with --set data.on_the_fly=true."
            )

    @contextlib.contextmanager
    def appending(self, shard: int = 0) -> Iterator[Append]:
        """Yield a function that adds entries. Values reach the disk before their index lines."""
        index = self.folder / f"shard-{shard}.jsonl"
        with exclusive(self.folder, f".lock-{shard}"):
            entries, index_bytes = _whole_entries(index)
            end = sum(entry["regions"] * entry["width"] for entry in entries)

            def append(keys: Sequence[str], arrays: Sequence[np.ndarray]) -> None:
                nonlocal end
                lines = []
                for key, array in zip(keys, arrays, strict=True):
                    values_file.write(_half_precision(array, key).tobytes())
                    entry = {"key": key, "offset": end, "regions": len(array)}
                    lines.append(json.dumps(entry | {"width": array.shape[1]}) + "\n")
                    end += array.size
                values_file.flush()
                os.fsync(values_file.fileno())
                index_file.write("".join(lines).encode())
                index_file.flush()

            try:
                with (
                    open(index.with_suffix(".f16"), "ab") as values_file,
                    open(index, "ab") as index_file,
                ):
                    for file, size in ((index_file, index_bytes), (values_file, 2 * end)):
                        if file.tell() > size:  # what a killed process left half written
                            file.truncate(size)
                    yield append
            except OSError as error:
                raise CapnbError(
                    f"Could not write to {self.folder}: {error.strerror}. The features stored so "
                    "far are kept; free some space and run again."
                ) from error
            finally:
                self.refresh()


def _half_precision(array: np.ndarray, key: str) -> np.ndarray:
    if not (np.abs(array) <= np.finfo(np.float16).max).all():
        raise CapnbError(f"The features of {key} are not finite in half precision.")
    return array.astype("<f2")


def _whole_entries(index: Path) -> tuple[list[dict[str, Any]], int]:
    """The entries whose line and values are complete, and the bytes that their lines take."""
    values = index.with_suffix(".f16")
    if not (index.exists() and values.exists()):
        return [], 0
    lines = index.read_bytes().split(b"\n")[:-1]
    stored, entries, size = values.stat().st_size // 2, [], 0
    for line in lines:
        try:
            entry = json.loads(line)
        except ValueError:
            break
        if entry["offset"] + entry["regions"] * entry["width"] > stored:
            break
        entries.append(entry)
        size += len(line) + 1
    return entries, size
