"""One call that loads any data set."""

import os
import warnings
from pathlib import Path

from capnb.data.dataset import Dataset
from capnb.data.download import fetch_flickr8k
from capnb.data.entries import Reading
from capnb.data.folders import read_dataset
from capnb.data.scenes import make_scenes
from capnb.errors import CapnbError, CapnbWarning
from capnb.files import PathLike


def load_dataset(
    source: PathLike,
    *,
    images: PathLike | None = None,
    encoding: str | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    warn: bool = True,
) -> Dataset:
    """Load "scenes", "flickr8k", a caption file or a folder.

    `images` is the pictures' folder, if they are not near the captions. Whatever is odd in the data
    is listed in the result's `problems`, and in one warning unless `warn` is false.
    """
    path = Path(source).expanduser()
    if source == "scenes" and not path.exists():
        return make_scenes()
    if source == "flickr8k" and not path.exists():
        in_profile = os.environ.get("CAPNB_PROFILE", "flickr8k") == "flickr8k"
        given = os.environ.get("CAPNB_DATA") if in_profile else None
        path = Path(given).expanduser() if given else fetch_flickr8k()
    if not path.exists():
        raise CapnbError(
            f"{path} does not exist. Give scenes, flickr8k, a caption file or a folder."
        )
    folder = None if images is None else Path(os.path.abspath(Path(images).expanduser()))
    reading = Reading(encoding, image_column, caption_column)
    dataset = read_dataset(Path(os.path.abspath(path)), folder, reading)
    if warn and dataset.problems:
        warnings.warn(
            f"{dataset.name}: {'; '.join(dataset.problem_lines())}", CapnbWarning, stacklevel=2
        )
    return dataset
