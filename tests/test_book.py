"""The chapters as files, and their helpers. `scripts/book.py` runs them whole."""

import os
from pathlib import Path

import nbformat
import numpy as np
import pytest
from toys import write_tiny_clip

from capnb import book
from capnb.book import charts, widgets
from capnb.book.canvas import as_png
from capnb.data.images import load_image
from capnb.features import Backbone
from capnb.metrics.cider_plain import Rarity

CHAPTERS = sorted((Path(__file__).parents[1] / "book").glob("*.ipynb"))


def tagged(path, tag):
    return [cell for cell in nbformat.read(path, 4).cells if tag in cell.metadata.get("tags", ())]


@pytest.mark.parametrize("path", CHAPTERS, ids=lambda path: path.stem)
def test_a_chapter_is_saved_small_with_its_quick_outputs(path):
    code = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert path.stat().st_size <= 2**20
    assert all(cell.execution_count for cell in code)
    assert code[0].outputs[-1].text.startswith("Profile quick")
    assert not any(output.get("name") == "stderr" for cell in code for output in cell.outputs)


@pytest.mark.parametrize("path", CHAPTERS[1:], ids=lambda path: path.stem)
def test_a_teaching_chapter_has_three_solved_exercises(path):
    text = "\n".join(cell.source for cell in nbformat.read(path, 4).cells)
    assert len(tagged(path, "solution")) == text.count("book.check_answer(") >= 1
    assert len(tagged(path, "solution")) + text.count("<summary>Solution") >= 3


def test_the_clip_cells_run_on_a_local_checkpoint(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CAPNB_CLIP", str(write_tiny_clip(tmp_path, image_size=224)))
    names = {"book": book}
    for cell in tagged(CHAPTERS[3], "clip"):
        exec(cell.source, names)
    assert isinstance(names["clip"], Backbone)
    assert capsys.readouterr().out == "CLIP gives 196 regions of 16 numbers.\n"


def test_a_planted_hot_cell_is_drawn_at_its_row_and_column():
    weights = np.zeros(16)
    weights[1 * 4 + 3] = 1
    figure = charts.overlay_figure([np.zeros((8, 8, 3), np.uint8)], [weights], [""])
    pixels = np.asarray(load_image(as_png(figure)), dtype=int)
    rows, columns = np.nonzero(pixels[..., 0] - pixels[..., 2] > 100)  # yellow
    box = figure.axes[0].get_position()
    x, y = columns.mean() / pixels.shape[1], 1 - rows.mean() / pixels.shape[0]
    assert (int(4 * (box.y1 - y) / box.height), int(4 * (x - box.x0) / box.width)) == (1, 3)


def test_an_exercises_check_can_fail(capsys):
    def check(answer):
        assert answer(2) == 4

    book.check_answer(check, lambda x: None)
    book.check_answer(check, lambda x: x * x)
    assert capsys.readouterr().out.splitlines() == [
        "Write <lambda>, then run this cell again.",
        "Correct.",
    ]
    with pytest.raises(AssertionError):
        book.check_answer(check, lambda x: x)


def test_typed_text_stays_text_in_a_widget():
    panel = widgets.score_demo(
        "a dog", ["a dog runs"], Rarity([[["a", "dog", "runs"]], [["a", "cat"]]])
    )
    before, panel.controls[0].value = panel.shown.value, "</script><b>runs"
    assert "&lt;/script&gt;&lt;b&gt;runs" in panel.shown.value and panel.shown.value != before


def test_any_backbone_can_be_set_in_any_profile(monkeypatch):
    monkeypatch.setitem(os.environ, "CAPNB_SET", "backbone.library=timm search.nodes=8")
    for profile in ("quick", "flickr8k", "coco"):
        lab = book.begin(profile, "somewhere")
        assert {lab.recipe(part).backbone.library for part in ("camel", "search", "xlan")} == {
            "timm"
        }
        assert lab.recipe("search").search.nodes == 8
