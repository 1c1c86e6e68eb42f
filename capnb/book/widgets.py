"""Controls for a running notebook. Whatever goes wrong is said inside the widget."""

import base64
import itertools
from collections.abc import Callable, Mapping, Sequence
from html import escape

import ipywidgets as ui
from IPython.display import display

from capnb.book.canvas import as_png
from capnb.book.diagrams import cells_figure
from capnb.book.display import html_cards, html_table, legend
from capnb.book.photos import photos
from capnb.captioner import Captioner
from capnb.cell import ACTIVATIONS, Cell
from capnb.data.images import load_image
from capnb.data.words import split_words
from capnb.errors import CapnbError
from capnb.metrics.cider_plain import Rarity, earnings
from capnb.search.phases import CellJudge


class Panel(ui.VBox):
    """Controls above an answer. A page with no kernel shows the first answer and a note."""

    def __init__(self, controls: Sequence[ui.Widget], answer: Callable[[], str]) -> None:
        self.controls, self.answer, self.shown = controls, answer, ui.HTML()
        self.shown.add_class("mathjax_ignore")
        super().__init__([ui.HBox(controls, layout={"flex_flow": "row wrap"}), self.shown])
        self.refresh()

    def follow(self) -> "Panel":
        for control in self.controls:
            control.observe(self.refresh, "value")
        return self

    def refresh(self, _: object = None) -> None:
        try:
            self.shown.value = self.answer()
        except CapnbError as error:
            self.shown.value = f'<p role="alert">{escape(str(error))}</p>'

    def _ipython_display_(self) -> None:
        note = legend(
            "Run just now", "Open this chapter in JupyterLab or Colab to use the controls."
        )
        static = f'<div class="capnb mathjax_ignore">{self.shown.value}{note}</div>'
        display(
            self._repr_mimebundle_() | {"text/html": static, "text/plain": "A widget."}, raw=True
        )


def caption_demo(captioners: Mapping[str, Captioner]) -> Panel:
    """Pick or upload a photograph, and read each model's caption."""
    pictures: dict[str, object] = dict(photos())
    numbers = itertools.count(1)
    choice = ui.Dropdown(options=list(pictures), description="Photo")
    upload = ui.FileUpload(description="Upload a photo", layout={"width": "auto"})
    beams = ui.IntSlider(3, 1, 10, description="Beam size", continuous_update=False)

    def answer() -> str:
        image = load_image(pictures[choice.value])  # type: ignore[arg-type]
        return html_cards(
            [image], {k: c.caption([image], beams.value) for k, c in captioners.items()}
        )

    def uploaded(_: object) -> None:
        files = upload.value  # a dictionary in ipywidgets 7, which Colab has
        for file in files.values() if isinstance(files, dict) else files:
            pictures[name := f"upload {next(numbers)}"] = bytes(file["content"])
            choice.options = list(pictures)
            choice.value = name

    panel = Panel([choice, upload, beams], answer)
    upload.observe(uploaded, "value")
    for control in (choice, beams):
        control.observe(panel.refresh, "value")
    return panel


def score_demo(first: str, references: Sequence[str], rarity: Rarity) -> Panel:
    """Type a caption, and see what it earns."""
    typed = ui.Text(first, description="Caption", layout={"width": "95%"})
    theirs = [split_words(reference) for reference in references]

    def answer() -> str:
        earned = earnings(split_words(typed.value), theirs, rarity)
        best = sorted(earned.items(), key=lambda item: -item[1])[:5]
        rows = [{"phrase": " ".join(gram), "points": 100 * value} for gram, value in best if value]
        total = f"<b>{100 * sum(earned.values()):.1f}</b>"
        return f"<p>“{escape(typed.value)}” has a CIDEr of {total}.</p>{html_table(rows)}"

    return Panel([typed], answer).follow()


def cell_builder(first: Cell, judge: CellJudge) -> Panel:
    """Change a cell, see it drawn, and score it with the supernet's weights."""
    narrow = {"layout": {"width": "220px"}}
    activations = [
        ui.Dropdown(options=ACTIVATIONS, value=name, description=f"Node {i + 1}", **narrow)
        for i, name in enumerate(first.activations)
    ]
    parents = [
        ui.Dropdown(options=range(1, i + 1), value=parent, description=f"{i + 1} reads", **narrow)
        for i, parent in enumerate(first.parents)
        if i
    ]

    def answer() -> str:
        chosen = {
            "activations": [a.value for a in activations],
            "parents": [0, *(p.value for p in parents)],
        }
        cell = Cell.model_validate(chosen | {"gated": first.gated})
        drawing = base64.b64encode(as_png(cells_figure({"": cell}))).decode()
        return (
            f"<p>Reward on the shared weights: <b>{judge([cell])[0]:.3f}</b></p>"
            f'<img src="data:image/png;base64,{drawing}" alt="{cell}" style="max-width:100%">'
        )

    return Panel([*activations, *parents], answer).follow()
