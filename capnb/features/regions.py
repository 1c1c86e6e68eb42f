"""Reading the region features that bottom-up attention (Anderson et al. 2018) distributes."""

import base64
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from capnb.data.images import visible_files
from capnb.errors import CapnbError

_ARRAY_NAMES = ("feat", "features", "x")


def region_key(name: str) -> str:
    """42, 42.npz and COCO_val2014_000000000042.jpg all name one image."""
    stem = re.sub(r"\.[A-Za-z]\w{1,3}$", "", Path(name).name)
    number = re.fullmatch(r"(?:COCO_[a-z]+\d{4}_)?0*(\d+)", stem)
    return number[1] if number else stem


def read_regions(source: Path) -> Iterator[tuple[str, np.ndarray]]:
    """(key, (regions, width) array) for each image of a TSV or npz file, or a folder of them."""
    if not source.exists():
        raise CapnbError(f"The region features {source} do not exist.")
    for path in visible_files(source) if source.is_dir() else [source]:
        if path.suffix == ".npz":
            yield region_key(path.name), _read_npz(path)
        elif ".tsv" in path.suffixes:  # the published files end in .tsv.0, .tsv.1 and so on
            yield from _read_tsv(path)


def _read_npz(path: Path) -> np.ndarray:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            array = next((arrays[name] for name in _ARRAY_NAMES if name in arrays), None)
    except (ValueError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise CapnbError(f"{path} is not a readable npz file: {error}") from None
    if array is None or array.ndim != 2 or not array.size:
        raise CapnbError(
            f"{path} needs a (regions, width) array named {' or '.join(_ARRAY_NAMES)}."
        )
    return array


def _read_tsv(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    with open(path, "rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.strip() or line.startswith(b"image_id"):
                continue
            try:
                name, _width, _height, count, _boxes, encoded = line.strip().split(b"\t")
                values = np.frombuffer(base64.b64decode(encoded, validate=True), "<f4")
                yield region_key(name.decode()), values.reshape(int(count), -1)
            except ValueError as error:
                raise CapnbError(
                    f"{path}, line {number}: expected image_id, image_w, image_h, num_boxes, boxes "
                    f"and base64 features, separated by tabs ({error})."
                ) from None
