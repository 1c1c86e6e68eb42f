"""One look for every figure: the palette, the sizes, and a legend that says what to see."""

import base64
import io
from typing import Any

import matplotlib as mpl
from cycler import cycler
from IPython.display import display
from matplotlib.figure import Figure

from capnb.book.display import legend, show_html

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")
BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, BLACK, YELLOW = PALETTE
GREY = "#777777"

mpl.rcParams.update({
    "axes.prop_cycle": cycler(color=PALETTE), "axes.spines.top": False,
    "axes.spines.right": False, "axes.titlesize": 11, "font.size": 10.5, "legend.frameon": False,
    "lines.linewidth": 1.8, "image.cmap": "cividis",
})  # fmt: skip


def canvas(
    columns: int = 1, rows: int = 1, height: float = 2.7, width: float = 6.2, **options: Any
) -> tuple[Figure, Any]:
    """Narrow enough that its text can still be read on a phone."""
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(rows, columns, **options)


def as_png(figure: Figure) -> bytes:
    figure.savefig(content := io.BytesIO(), format="png", dpi=120, metadata={"Software": None})
    return content.getvalue()


def bundle(figure: Figure, alt: str) -> dict[str, Any]:
    """The arguments of `display` for a figure with alternative text."""
    data = {"image/png": base64.b64encode(as_png(figure)).decode(), "text/plain": alt}
    return {"obj": data, "metadata": {"image/png": {"alt": alt}}, "raw": True}


def show(figure: Figure, alt: str, source: str | None, text: str) -> None:
    shown = bundle(figure, alt)
    display(shown.pop("obj"), **shown)
    show_html(legend(source, text), text)
