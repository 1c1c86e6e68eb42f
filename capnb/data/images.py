"""Turning whatever picture a reader has into upright 8-bit RGB."""

import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageOps, UnidentifiedImageError

from capnb.errors import CapnbError
from capnb.files import PathLike

pillow_heif.register_heif_opener()

ImageLike = PathLike | bytes | Image.Image | np.ndarray

MAX_PIXELS = 150_000_000
MAX_IMAGE_BYTES = 500 * 2**20
IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".heic", ".heif", ".avif", ".bmp", ".gif",
    ".tif", ".tiff", ".ppm", ".pgm",
}  # fmt: skip
# Left open, Pillow would also hand PostScript files to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "BMP", "GIF", "TIFF", "PPM")


def load_image(source: ImageLike) -> Image.Image:
    """A path, a file's bytes, a PIL image or an (H, W[, C]) uint8 array, as upright RGB."""
    if isinstance(source, np.ndarray):
        return _to_rgb(_from_array(source))
    if isinstance(source, Image.Image):
        return _to_rgb(source)
    if not isinstance(source, str | os.PathLike | bytes):
        raise CapnbError(f"Expected a path, a PIL image or an array, not {type(source).__name__}.")
    name = "the file" if isinstance(source, bytes) else os.fspath(source)
    too_large = f"Cannot read {name}: it has over {MAX_PIXELS:,} pixels. Scale it down."
    try:
        size = len(source) if isinstance(source, bytes) else os.path.getsize(source)
        if size > MAX_IMAGE_BYTES:
            raise CapnbError(f"Cannot read {name}: it is over {MAX_IMAGE_BYTES >> 20} MB.")
        Image.init()
        formats = [known for known in _FORMATS if known in Image.OPEN]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we have our own limit
            file = io.BytesIO(source) if isinstance(source, bytes) else source
            with Image.open(file, formats=formats) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise CapnbError(too_large)
                return _to_rgb(image)
    except Image.DecompressionBombError:
        raise CapnbError(too_large) from None
    except UnidentifiedImageError:
        raise CapnbError(f"Cannot read {name}: it is not an image in a known format.") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise CapnbError(f"Cannot read {name}: {getattr(error, 'strerror', 0) or error}.") from None


def _from_array(array: np.ndarray) -> Image.Image:
    # A float array may run from 0 to 1 or to 255. A wrong guess gives every picture one caption.
    if array.dtype != np.uint8:
        raise CapnbError(f"An image array must be uint8, from 0 to 255; this one is {array.dtype}.")
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise CapnbError(f"An image array must be (height, width[, 3 or 4]), not {array.shape}.")
    return Image.fromarray(array)


def _to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        raise CapnbError(
            "Cannot read a floating-point image: its scale is unknown. Save it with 8 or 16 bits."
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def visible_files(folder: Path, depth: int | None = None) -> Iterator[Path]:
    """Every file below `folder` in a fixed order, less hidden files and `__MACOSX`."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # a link back to a folder already read
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(f for f in folders if not f.startswith(".") and f != "__MACOSX")
        if depth is not None and len(Path(parent).relative_to(folder).parts) >= depth:
            folders.clear()
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def find_images(folder: Path) -> list[Path]:
    return [path for path in visible_files(folder) if path.suffix.lower() in IMAGE_SUFFIXES]
