"""Fetching and unpacking a data set, so that nothing bad or partial stays in the cache."""

import hashlib
import http.client
import shutil
import urllib.request
import zipfile
from pathlib import Path, PureWindowsPath

from capnb.errors import CapnbError
from capnb.files import atomic_writer, cache_folder, exclusive
from capnb.progress import note, progress_bar

FLICKR8K_URL = "https://github.com/jbrownlee/Datasets/releases/download/Flickr8k/"
FLICKR8K_ARCHIVES = {
    "Flickr8k_text.zip": "bf6c1abcb8e4a833b7f922104de18627",
    "Flickr8k_Dataset.zip": "f18a1e2920de5bd84dae7cf08ec78978",
}


def download(url: str, path: Path, md5: str) -> None:
    advice = "Run again to retry, or fetch it yourself and give its unpacked folder as the data."
    with atomic_writer(path) as file:
        digest, start, received = hashlib.md5(usedforsecurity=False), b"", 0
        try:
            response = urllib.request.urlopen(url, timeout=30)
        except (OSError, http.client.HTTPException) as error:
            raise CapnbError(f"Could not download {url}: {error}. {advice}") from None
        size = int(response.headers.get("Content-Length", 0))
        with response, progress_bar(path.name, size, unit="B", unit_scale=True) as bar:
            while True:
                try:
                    block = response.read(2**20)
                except (OSError, http.client.HTTPException) as error:
                    raise CapnbError(f"{url} was cut off: {error}. {advice}") from None
                if not block:
                    break
                file.write(block)
                digest.update(block)
                start, received = start or block[:200], received + len(block)
                bar.update(len(block))
        if received < size:
            raise CapnbError(f"{url} was cut off at {received:,} of {size:,} bytes. {advice}")
        if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise CapnbError(f"{url} gave an HTML page, perhaps a proxy's or a login. {advice}")
        if digest.hexdigest() != md5:
            raise CapnbError(f"{url} has the checksum {digest.hexdigest()}, not {md5}. {advice}")


def unpack(archive: Path, folder: Path) -> None:
    """`folder` appears only when it is complete."""
    partial = folder.with_name(f".{folder.name}.unpacking")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with zipfile.ZipFile(archive) as zipped:
            for name in zipped.namelist():
                path = PureWindowsPath(name)  # knows both slashes, and drive letters
                if path.anchor or ".." in path.parts:
                    raise CapnbError(f"{archive} would write outside its folder: {name}.")
            zipped.extractall(partial)
        partial.rename(folder)
    except (zipfile.BadZipFile, OSError) as error:
        raise CapnbError(f"Could not unpack {archive}: {error}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def fetch_flickr8k() -> Path:
    folder = cache_folder() / "data" / "flickr8k"
    for name, md5 in FLICKR8K_ARCHIVES.items():
        archive = folder / name
        if not archive.with_suffix("").is_dir():
            with exclusive(folder):
                if not archive.exists():
                    note(f"Downloading {name}, for non-commercial research and education only.")
                    download(FLICKR8K_URL + name, archive, md5)
                unpack(archive, archive.with_suffix(""))
                archive.unlink()
    return folder
