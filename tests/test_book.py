"""The chapters' helpers: widgets, explorers and profiles."""

import base64
import html
import json
import os
import re

import torch
from chapters import cells
from toys import write_tiny_clip

import capnb
from capnb import book
from capnb.book import explorers
from capnb.book.display import html_table
from capnb.errors import CapnbError
from capnb.features import Backbone, extract_features
from capnb.metrics import Rarity, Reward


def test_the_clip_cells_run_on_a_local_checkpoint(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CAPNB_CLIP", str(write_tiny_clip(tmp_path, image_size=224)))
    names = {"book": book}
    for cell in cells(3, "clip"):
        exec(cell.source, names)
    assert isinstance(names["clip"], Backbone)
    assert capsys.readouterr().out == "CLIP gives 196 regions of 16 numbers.\n"


def test_a_panel_takes_a_file_in_pieces_and_names_one_that_it_cannot_read(capsys):
    def answer(content):
        if content == b"ab":
            raise CapnbError("Cannot read it.")
        return f"I got {content}"

    panel = explorers.Panel(menus={"Photo": (["cat"], "cat")})
    panel.show(answer)
    for start, piece in [(0, b"old and longer"), (0, b"ab"), (2, b"c")]:
        piece = {"name": "<b>.png", "start": start, "piece": base64.b64encode(piece)}
        for message in (piece, {"chosen": ["<b>.png"]}):
            panel._handle_custom_msg(message, [])
    said = capsys.readouterr().out
    assert "&lt;b&gt;.png: Cannot read it." in said and "I got bytearray(b" in said.splitlines()[-1]
    assert "abc" in said.splitlines()[-1]


def test_the_gallerys_first_caption_is_the_one_that_caption_gives(trained, toy_data, capsys):
    captioner, image = capnb.load_captioner(trained), book.photos()["cat"]
    one = toy_data.examples[:1]
    captioner.backbone = lambda _: extract_features(one, captioner.recipe.backbone).load(one)
    explorers.gallery({"toy": captioner}, {"one": image}, "")
    data = json.loads(html.unescape(re.search('data-explorer="(.*?)"', capsys.readouterr().out)[1]))
    (beams,) = data["beams"]["toy"]
    assert beams[:1] == captioner.caption([image])
    assert len(beams) == captioner.recipe.decode.beam_size


def test_without_scripts_an_explorer_is_a_picture_and_a_note(trained, toy_data, capsys):
    captioner, one = capnb.load_captioner(trained), toy_data.examples[:1]
    (features,) = extract_features(one, captioner.recipe.backbone).load(one)
    captioner.backbone = lambda _: [features[[0, 1, 2, 0]]]  # a grid of 2 × 2
    photo, references = book.photos()["cat"], [["a dog"], ["two cats"]]
    reward = Reward(references, captioner.vocabulary)
    rarity = Rarity([[["a", "dog"]], [["two", "cats"]]])
    shows = {
        "Where each word looked: ": lambda: explorers.attention(captioner, [photo], ""),
        "The tree of a search with 3 beams": lambda: explorers.beam_tree(captioner, photo, ""),
        "Bar chart of reward: ": lambda: explorers.rewards(captioner, [photo], [0], reward, ""),
        "Bar chart of CIDEr: a dog 500": lambda: explorers.cider(["a dog"], ["a dog"], rarity, ""),
        'Bar chart of points of CIDEr: "': lambda: explorers.score_your_own("", references, ""),
        "Bar chart of points of CIDEr: a dog 250, a 125": lambda: explorers.score_your_own(
            "a dog", references, ""
        ),
    }
    for alt, show in shows.items():
        show()
        still = re.search('data-explorer=".*?">(.*?)<style>', capsys.readouterr().out)[1]
        assert f'alt="{alt}' in still and "This is a still view." in still


def test_a_coco_id_links_to_its_photograph():
    found = html_table([{"COCO id": 5617, "caption": "<b>"}, {"COCO id": '"><b>'}])
    assert 'href="https://cocodataset.org/#explore?id=5617"' in found and "<b>" not in found


def test_an_explorer_makes_no_float64_on_the_device():
    class OnMps(torch.Tensor):
        def double(self):
            raise TypeError("MPS has no float64")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    assert explorers._rounded(torch.tensor([0.1234]).as_subclass(OnMps)) == [0.123]


def test_any_backbone_can_be_set_in_any_profile(monkeypatch):
    monkeypatch.setitem(os.environ, "CAPNB_SET", "backbone.library=timm search.nodes=8")
    for profile in ("quick", "flickr8k", "coco"):
        lab = book.begin(profile, "somewhere")
        assert {lab.recipe(part).backbone.library for part in ("camel", "search", "xlan")} == {
            "timm"
        }
        assert lab.recipe("search").search.nodes == 8
