"""Downloads, against a server of our own on loopback."""

import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import capnb
from capnb import CapnbError
from capnb.data import download


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


PICTURES = ("Flicker8k_Dataset/a.jpg", "Flicker8k_Dataset/b.jpg", "__MACOSX/._a.jpg")
ARCHIVES = {
    "Flickr8k_text.zip": zipped({
        "Flickr8k.token.txt": "a.jpg#0\tA dog .\nb.jpg#0\tA cat .\n",
        "Flickr8k.lemma.token.txt": "a.jpg#0\tlemma\n",
        "Flickr_8k.trainImages.txt": "a.jpg\n",
        "Flickr_8k.devImages.txt": "b.jpg\n",
    }),
    "Flickr8k_Dataset.zip": zipped({f: f for f in PICTURES}),
}  # fmt: skip


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        fault, content = self.server.fault, ARCHIVES[self.path[1:]]
        content = {"HTML page": b"<!DOCTYPE html>Sign in", "checksum": content[::-1]}.get(
            fault, content
        )
        self.send_response(404 if fault == "404" else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[:50] if fault == "cut off" else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("CAPNB_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(download, "FLICKR8K_URL", f"http://127.0.0.1:{server.server_port}/")
        sums = {name: hashlib.md5(content).hexdigest() for name, content in ARCHIVES.items()}
        monkeypatch.setattr(download, "FLICKR8K_ARCHIVES", sums)
        yield server
        server.shutdown()


@pytest.mark.parametrize("fault", ["cut off", "HTML page", "checksum", "404"])
def test_a_bad_download_leaves_nothing_and_a_retry_works(server, fault, tmp_path):
    server.fault = fault
    with pytest.raises(CapnbError, match=fault):
        capnb.load_dataset("flickr8k")
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.name != ".lock"]
    for server.fault in (None, "404"):  # the second load comes from the cache
        found = [
            (e.image.name, e.split, *e.captions) for e in capnb.load_dataset("flickr8k").examples
        ]
        assert found == [("a.jpg", "train", "A dog ."), ("b.jpg", "val", "A cat .")]


@pytest.mark.parametrize("name", ["../out.txt", "a/../../out.txt", "..\\out.txt", "{}/out.txt"])
def test_an_archive_cannot_write_outside_its_folder(name, tmp_path):
    (tmp_path / "a.zip").write_bytes(zipped({"fine.txt": "", name.format(tmp_path): ""}))
    with pytest.raises(CapnbError, match="outside its folder"):
        download.unpack(tmp_path / "a.zip", tmp_path / "unpacked")
    assert [path.name for path in tmp_path.iterdir()] == ["a.zip"]
