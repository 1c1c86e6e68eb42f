"""The book's plots, all with one look and a legend that says what to see."""

import math
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from cycler import cycler
from IPython.display import DisplayHandle, display
from matplotlib.figure import Figure
from PIL import Image

from capnb.book.display import LIVE, Row, show_captions, show_html
from capnb.data.images import ImageLike, load_image
from capnb.errors import CapnbError
from capnb.files import PathLike
from capnb.progress import is_quiet
from capnb.runs.figures import Series, curves_figure, draw_lines, encoded
from capnb.runs.figures import series as series
from capnb.training import History

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, BLACK = PALETTE
GREY = "#777777"
CURVES = "Two line plots over training: the objective, and validation CIDEr."
VERDICTS = {"held": GREEN, "reversed": VERMILION}
# In inches and points. Shrunk to a phone's width, such a figure's text is still 11 pixels high.
WIDTH, FONT_SIZE = 5.0, 10.5
_last: dict[str, Figure] = {}

mpl.rcParams.update({
    "axes.prop_cycle": cycler(color=PALETTE), "axes.spines.top": False,
    "axes.spines.right": False, "axes.titlesize": 11, "font.size": FONT_SIZE,
    "legend.frameon": False, "lines.linewidth": 1.8, "image.cmap": "cividis",
    "legend.columnspacing": 1.0, "legend.handlelength": 1.6, "legend.handletextpad": 0.5,
})  # fmt: skip


def canvas(columns: int = 1, rows: int = 1, height: float = 2.7, **more: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    return figure, figure.subplots(rows, columns, **more)


def _display(figure: Figure, alt: str, send: Callable[..., Any] = display) -> None:
    """The site's dark theme inverts all of a figure but the boxes of its `pictures`."""
    _last["figure"] = figure
    pictures = [axes for axes in figure.axes if axes.images or axes.get_label() == "<colorbar>"]
    kind = "jpeg" if pictures else "png"  # photographs are several times smaller as JPEG
    data = {f"image/{kind}": encoded(figure, kind), "text/plain": alt}
    boxes = [np.round(axes.get_position().extents, 4).tolist() for axes in pictures]
    about = {"alt": alt, "width": round(105 * WIDTH), "pictures": boxes}
    send(data, metadata={f"image/{kind}": about}, raw=True)


def show(figure: Figure, alt: str, source: str | None, text: str) -> None:
    _display(figure, alt)
    show_html("", source, text)


def save(path: PathLike) -> None:
    """Write the last figure to a file. Its name gives the format: .pdf, .svg or .png."""
    if not _last:
        raise CapnbError("There is no figure to save. Run a cell that draws one first.")
    _last["figure"].savefig(path, dpi=300)


def show_figure(figure: Figure, alt: str, text: str) -> None:
    """A figure that was drawn elsewhere, brought to the book's width and given a legend."""
    figure.set_size_inches(figure.get_size_inches() * WIDTH / figure.get_figwidth())
    for title in figure.texts:
        title.set_wrap(True)
    show(figure, alt, LIVE, text)


def _legend_above(figure: Figure, names: Sequence[str], handles: Sequence[Any]) -> None:
    columns = max(1, 56 // (max(map(len, names)) + 6))  # as many as fit
    wrapped = [textwrap.fill(name, 48) for name in names]
    figure.legend(handles, wrapped, loc="outside upper center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + 0.22 * ((len(names) - 1) // columns))


def lines(
    named: Series, across: str, up: str, text: str, source: str | None = LIVE, log: bool = False
) -> None:
    figure, axes = canvas(subplot_kw={"yscale": "log" if log else "linear"})
    draw_lines(axes, named, across, up)
    if len(named) > 1:
        _legend_above(figure, list(named), axes.lines)
    show(figure, f"Line plot of {up} against {across}, for {', '.join(named)}.", source, text)


def curves(recorded: Mapping[str, Sequence[Row]], text: str, source: str) -> None:
    show(curves_figure(recorded["train"], recorded["validation"], WIDTH), CURVES, source, text)


class LiveCurves:
    """Redraws one plot in place while a model trains."""

    def __init__(self) -> None:
        handle = DisplayHandle()
        self._send, self._update, self._drawn_at = handle.display, handle.update, time.time()

    def __call__(self, history: History, last: bool = False) -> None:
        if last or (not is_quiet() and time.time() - self._drawn_at > 5):
            _display(curves_figure(history.train, history.validation, WIDTH), CURVES, self._send)
            self._send, self._drawn_at = self._update, time.time()

    def finish(self, history: History) -> None:
        self(history, last=True)
        best = f"The saved model's validation CIDEr is {history.best():.1f}."
        show_html("", LIVE, f"Training took {history.seconds:.0f} s. {best}")


def bars_figure(values: Mapping[str, float], label: str) -> tuple[Figure, str]:
    """The chart, and the words that describe it."""
    names = [textwrap.fill(name, 26) for name in values]
    thickness = 0.3 + 0.15 * max((name.count("\n") for name in names), default=0)
    figure, axes = canvas(height=0.8 + thickness * len(values))
    axes.bar_label(axes.barh(names, list(values.values())), fmt="%.3g", padding=3)
    axes.set(xlabel=label, xmargin=0.16, ylim=(max(len(values), 1) - 0.5, -0.5))
    listed = ", ".join(f"{name} {value:.3g}" for name, value in values.items())
    return figure, f"Bar chart of {label}: {listed}"


def bars(values: Mapping[str, float], label: str, text: str, source: str | None = LIVE) -> None:
    show(*bars_figure(values, label), source, text)


def beams_figure(steps: Sequence[Sequence[Row]]) -> Figure:
    """A beam search as a tree, from each step's `word`s and `parent`s. Pruned beams are grey."""
    figure, axes = canvas(height=0.45 * len(steps))
    kept = set(range(len(steps[-1])))  # going backwards, the ancestors of the last step's beams
    for step, beams in reversed([*enumerate(steps)]):
        for place, beam in enumerate(beams):
            word = beam["word"] or "(ended)"  # an ended beam is carried along with no word
            colour = GREY if place not in kept else GREEN if word in ("<end>", "(ended)") else BLUE
            box = {"fc": "white", "ec": colour, "ls": "-" if place in kept else ":"}
            axes.text(place, -step, word, ha="center", va="center", color=colour, bbox=box)
            if step:
                axes.plot([int(beam["parent"]), place], [1 - step, -step], color=GREY)
        kept = {int(beams[place]["parent"]) for place in kept}
    axes.set(xlim=(-0.5, len(steps[0]) - 0.5))
    axes.set_axis_off()
    return figure


def histogram(values: Sequence[int], label: str, text: str, mark: float) -> None:
    figure, axes = canvas(height=2.2, subplot_kw={"xlabel": label, "ylabel": "captions"})
    axes.hist(values, np.arange(min(values), max(values) + 2) - 0.5, rwidth=0.9)
    axes.axvline(mark + 0.5, color=VERMILION, linestyle="--")
    show(figure, f"Histogram of {label}.", LIVE, text)


def gains(claims: Mapping[str, Row], text: str, source: str) -> None:
    """A forest plot that says in words, above each bar, what the bar shows.

    A claim has our `gap`, the `paper`'s gain or None, a `verdict`, and that verdict in `words`.
    """
    figure, axes = canvas(height=0.6 + 0.92 * len(claims))
    axes.axvline(0, color=GREY, linewidth=1)
    # Above its bar, a long claim takes no width from the plot, and so stays legible on a phone.
    label = {"transform": axes.get_yaxis_transform(), "bbox": {"color": "white", "pad": 0.5}}
    for row, (claim, found) in enumerate(claims.items()):
        gap, colour = found["gap"], VERDICTS.get(found["verdict"], GREY)
        axes.text(0, row - 0.37, claim, weight="bold", **label)
        axes.text(0, row - 0.17, f"Ours {gap.difference:+.1f}: {found['words']}", c=colour, **label)
        axes.plot([gap.low, gap.high], [row, row], color=colour)
        axes.plot(gap.difference, row, "o", color=colour)
        if (paper := found["paper"]) is not None:
            axes.plot(paper, row, "x", color=BLACK)
            axes.text(paper, row + 0.23, f"paper {paper:+.1f}", ha="center", bbox=label["bbox"])
    axes.set(xlabel="gain in CIDEr", ylim=(len(claims) - 0.6, -0.7), yticks=[])
    axes.spines.left.set_visible(False)
    axes.margins(x=0.13)
    show(figure, "Each claim's gain in CIDEr with its interval, around a line at 0.", source, text)


def dots(groups: Mapping[str, Sequence[float]], label: str, text: str, source: str) -> None:
    """A row for each group: a dot for each of its values, and a stroke at their mean."""
    figure, axes = canvas(height=1.1 + 0.32 * len(groups))
    for name, values in groups.items():
        axes.plot(values, [name] * len(values), "o", color=BLUE, alpha=0.7)
        axes.plot([np.mean(values)], [name], "|", color=VERMILION, ms=16, mew=2)
    axes.set(xlabel=label, ylim=(len(groups) - 0.5, -0.5))
    _legend_above(figure, ["one run", "mean"], axes.lines[:2])
    listed = "; ".join(f"{name} {np.mean(values):.1f}" for name, values in groups.items())
    show(figure, f"Dot plot of {label}. The means are: {listed}.", source, text)


def overlays(images: Sequence[ImageLike], maps: Sequence[Any], titles: list, text: str) -> None:
    """Pictures with a value, (N,), or a colour, (N, 3), painted over each region."""
    pictures = [load_image(image).resize((196, 196)) for image in images]
    for i, values in enumerate(maps):
        if values is not None:
            side = math.isqrt(len(values))  # regions are stored row by row
            grid = np.asarray(values).reshape(side, side, -1).squeeze()
            paint = Image.fromarray(mpl.cm.ScalarMappable().to_rgba(grid, bytes=True)[..., :3])
            paint = paint.resize((196, 196), Image.Resampling.NEAREST)
            pictures[i] = Image.blend(pictures[i], paint, 0.75)
    show_captions(pictures, titles, text)


def spreads(percentiles: Mapping[str, Sequence[Sequence[float]]], text: str, source: str) -> None:
    """For each metric, its 5th, 25th, 50th, 75th and 95th percentile at each human rating."""
    figure, panels = canvas(len(percentiles))
    for axes, (name, rows) in zip(panels, percentiles.items(), strict=True):
        # Five values are their own whiskers, quartiles and median.
        axes.boxplot(np.transpose(rows), whis=(0, 100), medianprops={"color": VERMILION, "lw": 2})
        axes.set(xlabel="experts' rating", title=name)
    show(figure, "Box plots of each metric at the ratings 1 to 4.", source, text)


def search_progress(trace: Sequence[Row], text: str, source: str = LIVE) -> None:
    figure, panels = canvas(2, height=2.5, subplot_kw={"xlabel": "controller update"})
    for axes, key in zip(panels, ("reward", "entropy"), strict=True):
        axes.plot([row[key] for row in trace])
        axes.set_ylabel(key)
    for update in np.flatnonzero(np.diff([row.get("step", 0) for row in trace])):
        panels[0].axvline(update + 0.5, color=GREY, linewidth=0.7, linestyle=":")
    show(figure, "The controller's mean reward and its entropy at each update.", source, text)
