"""The export for the book's pages, and their server. test_page_captioner.py runs the result."""

import gzip
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import export_browser
import numpy as np
import pytest
import serve
import torch
from export_graphs import BLOCK, Encoder, Namer, quantize
from toys import FEATURE_WIDTH, make_model

from capnb.features.names import shipped_names
from capnb.settings import NamingSettings


def test_the_namer_graph_chooses_and_asks_as_the_package_does():
    names, naming, generator = shipped_names(), NamingSettings(), np.random.default_rng(0)
    familiar = {name.singular for name in names.names[::3]}
    captioner = SimpleNamespace(
        names=names, familiar=familiar, recipe=SimpleNamespace(naming=naming)
    )
    namer, answers = Namer(captioner, None), set()
    for near in generator.choice(len(names.names), 60):
        features = generator.normal(0, 0.03, (4, 20 + names.embeddings.shape[1])).astype("f4")
        features[:, 20:] = generator.uniform(0.1, 1) * names.embeddings[near]
        asking, number, is_new, seen = namer(torch.from_numpy(features))
        (best,), (novelty,) = names.best_new([features], familiar)
        assert (int(number), bool(is_new)) == (best, novelty > naming.confidence)
        np.testing.assert_allclose(asking, names.ask(features, int(number)), atol=1e-6)
        chances = names.probabilities([features])[0]
        assert chances[seen].min() == pytest.approx(np.sort(chances)[-100], rel=1e-2)
        answers.add(bool(is_new))
    assert answers == {True, False}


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
        captioner = SimpleNamespace(model=make_model("camel", seed=seed, **settings))
        digest = export_browser.digest_of(Encoder(captioner, torch.zeros(4, FEATURE_WIDTH)))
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
