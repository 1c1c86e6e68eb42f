"""The book's charts and diagrams: text stays text, and can be read on a phone."""

import itertools
import tomllib
from pathlib import Path

import numpy as np
import pytest
from matplotlib.colors import to_hex
from matplotlib.text import Text

from capnb.book import charts, diagrams
from capnb.metrics.intervals import Gap
from capnb.settings.cell import Cell


def claim(verdict, paper=None):
    return {"gap": Gap(1, 0, 2, True, 3), "paper": paper, "verdict": verdict, "words": verdict}


DIAGRAMS = tomllib.loads(Path(diagrams.__file__).with_suffix(".toml").read_text("utf-8"))
PRICES = r"$5 or \x $6"  # as mathematics, this is an error
PICTURE = np.zeros((8, 8, 3), np.uint8)
CELL = Cell(activations=("tanh",) * 6, parents=(0, 1, 1, 1, 1, 1))
CHARTS = {
    "lines": lambda t: charts.lines({t: ([1, 2], [1, 500]), "b": ([1], [2])}, t, t, "", log=True),
    "bars": lambda t: charts.bars({t: 1, "b": 2}, t, ""),
    "histogram": lambda t: charts.histogram([1, 2, 2], t, "", 1),
    "gains": lambda t: charts.gains({t: claim("held", 1)}, "", ""),
    "dots": lambda t: charts.dots({t: [1, 2]}, t, "", ""),
    "spreads": lambda t: charts.spreads({t: [[1, 2, 3, 4, 5]], "b": [[1, 2, 3, 4, 5]]}, "", ""),
    "cells": lambda t: diagrams.draw_cells({t: CELL, "b": CELL}, ""),
}


@pytest.fixture
def drawn(monkeypatch):
    figures, encoded = [], charts.encoded
    monkeypatch.setattr(charts, "encoded", lambda f, kind: figures.append(f) or encoded(f, kind))
    return figures


@pytest.mark.parametrize("kind", CHARTS)
def test_a_charts_text_is_literal_and_large_enough(kind, drawn, capsys):
    CHARTS[kind](PRICES)
    assert "image/png" in capsys.readouterr().out  # with no kernel, what is displayed is printed
    (figure,) = drawn
    texts = [text for text in figure.findobj(Text) if text.get_text()]
    assert {text.get_text() for text in texts if "$" in text.get_text()} == {PRICES}
    assert not any(text.get_parse_math() for text in texts)
    pixels_to_the_point = 382 / figure.get_figwidth() / 72  # on a phone
    assert min(text.get_fontsize() for text in texts) * pixels_to_the_point >= 11


@pytest.mark.parametrize("name", DIAGRAMS)
def test_a_diagrams_boxes_do_not_touch(name, monkeypatch):
    figures = []
    monkeypatch.setattr(diagrams, "show", lambda figure, *_: figures.append(figure))
    diagrams.diagram(name)
    (figure,) = figures
    texts = [text for text in figure.axes[0].texts if text.get_text()]
    for a, b in itertools.combinations(texts, 2):
        assert not a.get_window_extent().padded(8).overlaps(b.get_window_extent()), (a, b)


def test_a_bar_takes_its_verdicts_colour(drawn):
    charts.gains({v: claim(v) for v in ("held", "reversed", "too small to tell")}, "", "")
    colours = [to_hex(bar.get_color()).upper() for bar in drawn[0].axes[0].lines[1::2]]
    assert colours == [charts.GREEN, charts.VERMILION, charts.GREY]


def test_a_planted_hot_cell_is_drawn_at_its_row_and_column(monkeypatch):
    pictures = []
    monkeypatch.setattr(charts, "show_captions", lambda images, *_: pictures.extend(images))
    colours = np.zeros((16, 3))
    colours[1 * 4 + 3] = 1
    charts.overlays([PICTURE] * 2, [colours[:, 0], colours], ["values", "colours"], "")
    for picture in pictures:
        assert np.asarray(picture)[24::49, 24::49, 0].argmax() == 1 * 4 + 3
    assert len(pictures) == 2


def test_a_cells_leaves_stand_side_by_side_under_their_parents():
    cell = Cell(activations=("tanh",) * 5, parents=(0, 1, 1, 2, 2))
    assert diagrams.cell_layout(cell) == {
        4: (0, 3),
        5: (1, 3),
        2: (0.5, 2),
        3: (2, 2),
        1: (1.25, 1),
    }


def test_the_last_figure_can_be_saved(tmp_path):
    charts.bars({"first": 1}, "", "")
    charts.bars({"second": 1}, "", "")
    charts.save(tmp_path / "figure.svg")
    assert "second" in (tmp_path / "figure.svg").read_text("utf-8")


def test_an_axis_of_whole_numbers_has_no_fractional_ticks(drawn):
    for across in ([1.0, 2.0, 3.0], [0.0, 1.5, 3.0]):
        charts.lines({"a": (across, [5, 6, 7])}, "epoch", "CIDEr", "")
    whole, fractional = (figure.axes[0].get_xticks() for figure in drawn)
    assert not (whole % 1).any() and (fractional % 1).any()


def test_the_still_beam_tree_greys_out_the_beams_that_lead_nowhere():
    steps = [[("a", 0), ("two", 0)], [("dog", 0), ("cats", 1)], [("<end>", 1), ("sit", 1)]]
    steps = [[{"word": word, "parent": parent} for word, parent in step] for step in steps]
    texts = charts.beams_figure(steps).axes[0].texts
    assert sorted(t.get_text() for t in texts if t.get_color() == charts.GREY) == ["a", "dog"]
