"""The export for the book's pages, and their server. test_page_captioner.py runs the result."""

import gzip
import socket
import subprocess
from pathlib import Path

import export_browser
import numpy as np
import pytest
import serve
import torch
from export_graphs import BLOCK, Encoder, NamingEncoder, encoder_and_decoder, quantize
from toys import FEATURE_WIDTH, make_model

import capnb
from capnb.models import Regions
from capnb.settings import START


def test_a_camel_without_names_has_graphs_that_step_as_it_does():
    model, features = make_model("camel-mesh"), torch.randn(4, FEATURE_WIDTH)
    graphs = encoder_and_decoder(model, features)
    assert [*graphs["decoder"].inputs] == ["tokens", "cache", "image"]
    (image,) = graphs["encoder"](features)
    state = model.encode(Regions(features[None]))
    cache = torch.zeros(2, 0, len(image), image.shape[-1])
    for tokens in torch.tensor([[START, START], [5, 6], [7, 4]]):
        step = model.step(state, tokens[None])
        state = step.state
        log_probs, _, cache = graphs["decoder"](tokens, cache, image)
        torch.testing.assert_close(log_probs, step.logits[0].log_softmax(dim=-1))


def test_the_encoder_is_exported_again_when_only_its_names_change():
    model = capnb.load_captioner().model
    encoder = NamingEncoder(model, torch.zeros(4, FEATURE_WIDTH))
    before = export_browser.digest_of(encoder)
    model.frequency[-1] += 1
    assert export_browser.digest_of(encoder) != before


@pytest.mark.parametrize("axis", [0, 1])
def test_a_large_weight_coarsens_only_its_own_block(axis):
    weights = np.random.default_rng(0).uniform(-1, 1, (128, 128)).astype("f4")
    weights[0, 0], weights[-64:, -64:] = 1000, 0
    small, scales = quantize(weights, axis)
    errors = np.abs(small * scales.repeat(BLOCK, axis) - weights).swapaxes(axis, 1)
    assert errors[0, :BLOCK].max() > 0.5
    assert max(errors[0, BLOCK:].max(), errors[1:].max()) < 0.005


def test_a_graph_is_exported_again_only_when_it_changes():
    def file(seed=0, **settings):
        model = make_model("camel", seed=seed, **settings)
        digest = export_browser.digest_of(Encoder(model, torch.zeros(4, FEATURE_WIDTH)))
        path = export_browser.cached("encoder", digest, lambda: next(exports))
        return gzip.decompress(path.read_bytes())

    exports = iter([b"first", b"second", b"third"])
    assert [file(), file(), file(seed=1), file(heads=4)] == [b"first"] * 2 + [b"second", b"third"]


@pytest.mark.parametrize(
    ("npm", "status", "message"),
    [(None, 0, "Node.js"), ("npm", 1, "could not fetch"), ("npm", 0, "wrong checksum")],
)
def test_without_its_runtime_the_export_says_what_is_missing(
    tmp_path, monkeypatch, npm, status, message
):
    def pack(command, cwd, **_):
        Path(cwd, "runtime.tgz").write_text("something else")
        return subprocess.CompletedProcess(command, status)

    monkeypatch.setattr(export_browser.shutil, "which", lambda _: npm)
    monkeypatch.setattr(export_browser.subprocess, "run", pack)
    with pytest.raises(SystemExit, match=f"will not caption.*{message}"):
        export_browser.main([str(tmp_path)])
    assert list(tmp_path.iterdir()) == []


def test_a_model_that_the_page_cannot_run_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="only a CaMEL"):
        export_browser.main([str(tmp_path), "--model", "autocaption-coco6k"])


def test_serving_names_a_missing_book_and_a_taken_port(tmp_path):
    with pytest.raises(SystemExit, match="make book"):
        serve.main([str(tmp_path)])
    (tmp_path / "index.html").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="PORT="):
        serve.main([str(tmp_path), "--port", str(taken.getsockname()[1])])
