"""The figures of a run and of a caption, which the report and the book share."""

import base64
import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image, ImageOps

from capnb.errors import CAUTION

Rows = Sequence[Mapping[str, Any]]
Series = Mapping[str, tuple[Sequence[float], Sequence[float]]]
COLUMNS, PANEL_INCHES, PANEL_PIXELS = 4, 1.8, 320
DASHES = ("-", "--", "-.", ":")  # so that colour is never the only cue


class NotebookFigure(Figure):
    """A figure that a notebook can display although pyplot did not make it."""

    def _repr_png_(self) -> bytes:
        self.savefig(content := io.BytesIO(), format="png")
        return content.getvalue()


def encoded(figure: Figure, kind: str = "png") -> str:
    """The figure in base 64. Text is drawn literally, so a dollar sign starts no mathematics."""
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if axis.get_scale() == "log":  # its default labels are written as mathematics
            low, high = sorted(axis.get_view_interval())
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("{x:g}" if high < 10 * low else "")
    with mpl.rc_context({"text.parse_math": False}):  # for labels that are made while drawing
        for text in figure.findobj(Text):
            text.set_parse_math(False)
        figure.savefig(content := io.BytesIO(), format=kind, dpi=150)
    return base64.b64encode(content.getvalue()).decode()


def series(rows: Rows, key: str, across: str = "step") -> tuple[list[float], list[float]]:
    return [row[across] for row in rows], [row[key] for row in rows]


def draw_lines(axes: Any, lines: Series, across: str, up: str) -> None:
    for i, (name, (x, y)) in enumerate(lines.items()):
        axes.plot(x, y, DASHES[i % 4], marker="o" if len(x) < 20 else None, ms=3, label=name)
    axes.set(xlabel=across, ylabel=up)
    # Epochs and updates are whole numbers, so their axis gets no tick at 1.5.
    axes.locator_params("x", integer=all(value % 1 == 0 for x, _ in lines.values() for value in x))
    axes.spines[["top", "right"]].set_visible(False)


def curves_figure(
    train: Rows, validation: Rows, width: float, saved_step: int | None = None
) -> Figure:
    """The objective, and each network's validation CIDEr, with a line at `saved_step`."""
    figure = Figure(figsize=(width, 2.7), layout="constrained")
    left, right = figure.subplots(1, 2)
    key = "reward" if "reward" in train[0] else "cross_entropy"
    draw_lines(left, {key: series(train, key)}, "update", f"training {key.replace('_', '-')}")
    networks = [n for n in ("online", "target") if validation and n in validation[0]]
    draw_lines(right, {n: series(validation, n) for n in networks}, "update", "validation CIDEr")
    if len(networks) > 1:
        figure.legend(handles=right.lines, loc="outside upper center", ncols=2, frameon=False)
    if saved_step is not None:
        right.axvline(saved_step, color="gray", linestyle=":")
        above = right.get_xaxis_transform()  # x is an update, and y a share of the panel's height
        right.text(saved_step, 1.02, "saved", transform=above, ha="center")
    return figure


def attention_figure(
    picture: Image.Image, caption: str, words: Sequence[str], weights: np.ndarray, cropped: bool
) -> Figure:
    """The picture, and a copy for each word that is coloured by where that word's attention went.

    `weights` is (words, N), over a square grid read row by row.
    """
    frame = (PANEL_PIXELS, PANEL_PIXELS)
    picture = ImageOps.fit(picture, frame) if cropped else ImageOps.contain(picture, frame)
    side, rows = math.isqrt(weights.shape[1]), math.ceil((len(words) + 1) / COLUMNS)
    height = PANEL_INCHES * picture.height / max(picture.size) + 0.35  # with room for the word
    figure = NotebookFigure((COLUMNS * PANEL_INCHES, rows * height + 0.75), layout="constrained")
    figure.suptitle(textwrap.fill(caption, 70), parse_math=False)
    figure.supxlabel(CAUTION, fontsize="small", color="dimgray")
    panels = figure.subplots(rows, COLUMNS, squeeze=False).ravel()
    for panel in panels:
        panel.set_axis_off()
    panels[0].imshow(picture)
    for panel, word, grid in zip(panels[1:], words, weights, strict=False):
        coarse = Image.fromarray(grid.reshape(side, side).astype(np.float32))
        heat = np.asarray(coarse.resize(picture.size, Image.Resampling.BICUBIC))
        # Each word's colours span its own range of weights, and are laid over a grey picture.
        colours = ScalarMappable(cmap="viridis").to_rgba(heat)[..., :3]
        panel.imshow(0.6 * colours + 0.4 * np.asarray(picture.convert("L"))[..., None] / 255)
        panel.set_title(word, parse_math=False)
    return figure
