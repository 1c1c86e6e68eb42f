import base64
import os
import shutil
import socket
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from toys import run_capnb

import capnb
from capnb import CapnbError, CapnbWarning, Example
from capnb.features import Backbone, FeatureStore, extract_features
from capnb.settings import BackboneSettings

PIXELS = np.random.default_rng(0).integers(0, 256, (50, 70, 3), dtype=np.uint8)


def same(ours, theirs):
    np.testing.assert_allclose(np.stack(ours), theirs.detach().numpy(), atol=2e-3, rtol=2e-3)


def test_our_dinov2_equals_transformers(tiny_dinov2):
    from transformers import Dinov2Model

    backbone = Backbone(tiny_dinov2)
    pixels = backbone.prepare(PIXELS)[None]
    tokens = (
        Dinov2Model.from_pretrained(tiny_dinov2.weights).eval()(pixels).last_hidden_state[:, 1:]
    )
    same(backbone.run(pixels), tokens)
    same(Backbone(tiny_dinov2.replace(grid=1)).run(pixels), tokens.mean(1, keepdim=True))


@pytest.mark.parametrize("tower", ["vit", "resnet"])
def test_the_clip_grid_equals_open_clips_own_tokens(tiny_clip, tower):
    import open_clip

    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{tiny_clip[tower]}")
    square = Image.fromarray(PIXELS[:, :50])
    if tower == "vit":
        model.visual.output_tokens = True
        tokens = model.eval().visual(transform(square)[None])[1]
    else:
        model.visual.attnpool = torch.nn.Identity()
        tokens = model.eval().visual(transform(square)[None]).flatten(2).mT
    settings = BackboneSettings(
        library="open_clip", name=tower, weights=str(tiny_clip[tower]), image_size=64
    )
    same(Backbone(settings)([square]), tokens)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "RN50"}, "needs backbone.pretrained"),
        ({"name": "RN50", "pretrained": "openai"}, "RN50-quickgelu"),
    ],
)
def test_clip_never_runs_on_random_or_mismatched_weights(fields, message):
    with pytest.raises(CapnbError, match=message):
        Backbone(BackboneSettings(library="open_clip", **fields))


def test_a_clip_folder_without_weights_is_refused(tiny_clip, tmp_path):
    shutil.copy(tiny_clip["vit"] / "open_clip_config.json", tmp_path)
    with pytest.raises(CapnbError, match="could not load"):
        Backbone(BackboneSettings(library="open_clip", weights=str(tmp_path), image_size=64))


def test_a_timm_backbone_by_name():
    import timm

    backbone = Backbone(BackboneSettings(library="timm", name="resnet18.a1_in1k", image_size=64))
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    same(backbone([PIXELS]), network.forward_features(backbone.prepare(PIXELS)[None]).flatten(2).mT)


def test_a_hugging_face_backbone_by_name():
    settings = BackboneSettings(image_size=56)
    same(
        Backbone(settings.replace(library="transformers"))([PIXELS]),
        torch.tensor(np.stack(Backbone(settings)([PIXELS]))),
    )


def test_detr_finds_regions():
    import skimage.data

    backbone = Backbone(
        BackboneSettings(library="detr", name="facebook/detr-resnet-50", image_size=256)
    )
    cat, coffee = backbone([skimage.data.chelsea(), skimage.data.coffee()])
    assert cat.shape[1] == 256 and 10 <= len(cat) <= 100 and np.abs(cat[0] - coffee[0]).max() > 0.1


def test_a_path_a_pil_image_and_an_array_give_the_same_features(tiny_dinov2, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    found = Backbone(tiny_dinov2)([tmp_path / "a.png", Image.fromarray(PIXELS), PIXELS])
    np.testing.assert_allclose(found, [found[0]] * 3, atol=2e-3)
    with pytest.raises(CapnbError, match="uint8"):
        Backbone(tiny_dinov2)([PIXELS / 255])


def test_nothing_stale_is_ever_read(tiny_dinov2, photos, tmp_path):
    examples, root = capnb.load_dataset(photos).examples, tmp_path / "store"

    def check(settings):
        stored = extract_features(examples, settings, root).read(examples)
        fresh = extract_features(examples, settings, root, on_the_fly=True).read(examples)
        np.testing.assert_allclose(stored, fresh, atol=4e-3)

    check(tiny_dinov2)
    Image.fromarray(PIXELS).save(examples[0].image)
    check(tiny_dinov2)
    assert len(FeatureStore(next(root.iterdir()))) == 13  # only the changed image was run again
    check(tiny_dinov2.replace(resize="crop"))
    assert len(list(root.iterdir())) == 2


def test_one_unreadable_image_is_named_and_the_rest_are_done(tiny_dinov2, photos):
    (photos / "3.png").write_text("<html>")
    with pytest.warns(CapnbWarning, match=r"1 of 12 .*3\.png"):
        assert (
            len(extract_features(capnb.load_dataset(photos).examples, tiny_dinov2).examples) == 11
        )


def test_disk_space_is_checked_first(tiny_dinov2, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(CapnbError, match="on_the_fly"):
        extract_features(capnb.load_dataset(photos).examples, tiny_dinov2, tmp_path / "store")


@pytest.mark.parametrize("torn", ["shard-0.f16", "shard-0.jsonl"])
def test_a_torn_store_keeps_its_whole_entries(tmp_path, torn):
    store, a, b = FeatureStore.open(tmp_path, {"name": "x"}), np.ones((2, 3)), np.full((4, 3), 2.0)
    with store.appending() as append:
        append(["a", "b"], [a, b])
        with (
            pytest.raises(CapnbError, match="Another process"),
            FeatureStore(store.folder).appending(),
        ):
            pass
    folder = store.folder
    del store, append
    os.truncate(folder / torn, (folder / torn).stat().st_size - 3)
    store = FeatureStore(folder)
    assert "a" in store and "b" not in store
    with store.appending() as append:
        append(["c"], [3 * b])
    assert store["a"].tolist() == a.tolist() and store["c"].tolist() == (3 * b).tolist()


def test_bottom_up_tsv_files_import(tmp_path):
    arrays = {42: np.arange(12, dtype="f4").reshape(3, 4), 7: np.ones((5, 4), "f4")}
    lines = [
        f"{id}\t640\t480\t{len(a)}\tAAAA\t{base64.b64encode(a).decode()}\n"
        for id, a in arrays.items()
    ]
    (path := tmp_path / "features.tsv.0").write_text("".join(lines))
    examples = [Example(id, None, (), "train") for id in ("COCO_val2014_000000000042.jpg", "7")]
    settings = BackboneSettings(library="imported", name="bottom-up", weights=str(path))
    found = extract_features(examples, settings, tmp_path / "store").read(examples)
    assert [a.tolist() for a in found] == [a.tolist() for a in arrays.values()]
    path.write_text(lines[0] + lines[1][:-9])
    with pytest.raises(CapnbError, match="line 2"):
        extract_features(examples, settings, tmp_path / "store")


def test_with_the_hub_unreachable(photos, tmp_path):
    expected = capnb.load_captioner().caption([photos / "0.png"])[
        0
    ]  # and the weights are now cached
    with socket.socket() as closed:  # ours, and not listening
        closed.bind(("127.0.0.1", 0))
        offline = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        assert run_capnb("caption", photos / "0.png", env=offline).stdout.endswith(
            f"\t{expected}\n"
        )
        missing = run_capnb(
            "caption", photos, env=offline | {"HF_HUB_CACHE": str(tmp_path / "empty")}
        )
    assert (
        missing.returncode == 1
        and "CAPNB_WEIGHTS" in missing.stderr
        and "Traceback" not in missing.stderr
    )
