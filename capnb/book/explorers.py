"""Interactive figures. The models run here, and the scripts in `static/` only draw.

Each starts as a still picture or a table, which is what GitHub and an untrusted notebook show.
"""

import base64
import itertools
import json
import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import anywidget
import torch
import traitlets
from IPython.display import DisplayHandle, display
from matplotlib.figure import Figure

from capnb.book.charts import bars_figure, beams_figure, canvas
from capnb.book.diagrams import cell_layout, cells_figure
from capnb.book.display import LIVE, Row, html_cards, html_table, photos, show_html
from capnb.captioner import Captioner
from capnb.data import END, PAD, split_words
from capnb.data.images import MAX_IMAGE_BYTES, ImageLike, data_uri, load_image
from capnb.decoding import attention_maps, beam_search, greedy
from capnb.errors import CAUTION, CapnbError, CapnbWarning
from capnb.metrics import Rarity, earnings
from capnb.models import Regions
from capnb.runs.figures import attention_figure, draw_lines, encoded, series
from capnb.settings.cell import ACTIVATIONS, Cell

Images = Sequence[ImageLike]


def _static(*names: str) -> str:
    return "".join((Path(__file__).parent / "static" / name).read_text("utf-8") for name in names)


def _show(kind: str, data: Any, fallback: str, text: str, source: str = LIVE) -> None:
    """The data goes into an escaped attribute, so that no caption can be taken for HTML."""
    payload = escape(json.dumps(data, separators=(",", ":"), allow_nan=False, default=_rounded))
    html = f'<div class="capnb-explorer" data-kind="{kind}" data-explorer="{payload}">{fallback}'
    html += f"{_static('still.html')}</div><style>{_static('explorers.css')}</style>"
    script = _static("keys.js", "common.js", f"{kind}.js")
    show_html(f"{html}<script>{{\n{script}}}</script>", source, text)


def _still(figure: Figure, alt: str) -> str:
    source = data_uri(base64.b64decode(encoded(figure)), 750)
    return f'<img class="capnb-figure" width="525" src="{source}" alt="{escape(alt)}">'


def _rounded(values: torch.Tensor) -> Any:
    return values.cpu().double().round(decimals=3).tolist()  # MPS has no float64


def _words(captioner: Captioner, tokens: torch.Tensor) -> list[str]:
    return ["<end>" if t == END else captioner.vocabulary.decode([t]) for t in tokens.tolist()]


def _caption_words(captioner: Captioner, tokens: torch.Tensor) -> list[str]:
    """Like `_words`, but for a whole caption, where the next word can turn "a" into "an"."""
    return captioner.vocabulary.words(tokens.tolist()) + ["<end>"] * (END in tokens)


def gallery(captioners: Mapping[str, Captioner], photos: Row, text: str) -> None:
    """Each model's finished beams for each photograph. The first is its caption."""
    images, beams = list(photos.values()), {}
    for name, captioner in captioners.items():
        found = captioner.candidates(images, captioner.recipe.decode.beam_size)
        beams[name] = [[candidate.text for candidate in best] for best in found]
    tiles = {name: data_uri(image, 280, square=True) for name, image in photos.items()}
    firsts = {name: [best[0] for best in found] for name, found in beams.items()}
    still = html_cards(images, firsts)
    _show("gallery", {"photos": tiles, "beams": beams}, still, f"{text} {CAUTION}")


@torch.no_grad()
def attention(captioner: Captioner, images: Images, text: str) -> None:
    model, pictures = captioner.model, list[dict[str, Any]]()
    for image, features in zip(images, captioner.backbone(images), strict=True):
        tokens = captioner.beams([features], captioner.recipe.decode.beam_size).tokens[0, 0]
        tokens = tokens[tokens != PAD]
        maps = attention_maps(model, captioner.encode([features]), tokens[None, None])
        shares = model.memory_share(Regions.stack([features]).to(captioner.device))
        words = _caption_words(captioner, tokens)
        picture = {"image": data_uri(image, 280, square=True), "words": words}
        memory = {} if shares is None else {"memory": shares[0].mean(dim=-1)}
        pictures.append({**picture, **memory, **{name: each[0, 0] for name, each in maps.items()}})
    words, weights = pictures[0]["words"], pictures[0]["attention"].float().mean(dim=(1, 2)).cpu()
    still = html_cards(images[:1], {"": [" ".join(words)]})
    if math.sqrt(weights.shape[1]).is_integer():  # a detector's regions form no grid
        figure = attention_figure(load_image(images[0]), "", words, weights.numpy(), cropped=False)
        still = _still(figure, f"Where each word looked: {' '.join(words)}")
    _show("attention", pictures, still, f"{text} {CAUTION}")


def beam_tree(captioner: Captioner, image: ImageLike, text: str, sizes: Any = (3, 1, 2, 4)) -> None:
    model, state = captioner.model, captioner.encode(captioner.backbone([image]))
    limit, rows, searches = captioner.recipe.text.max_length + 1, [], dict[int, list]()

    def watch(scores: torch.Tensor, parents: torch.Tensor, tokens: torch.Tensor) -> None:
        beams = zip(scores[0], parents[0], _words(captioner, tokens[0]), strict=True)
        searches[size].append([{"score": s, "parent": p, "word": w} for s, p, w in beams])

    for size in sizes:
        searches[size] = []
        found = beam_search(model, state, size, limit, watch=watch)
        caption = captioner.vocabulary.decode(found.tokens[0, 0].tolist())
        rows.append({"beams": size, "best caption": caption, "log p": float(found.log_probs[0, 0])})
    plain = greedy(model, state, limit)
    words = _caption_words(captioner, plain.tokens[plain.tokens != PAD])
    data = {"image": data_uri(image), "searches": searches, "first": sizes[0]}
    data["greedy"] = {"words": words, "score": plain.log_probs[0, 0]}
    tree = _still(beams_figure(searches[sizes[0]]), f"The tree of a search with {sizes[0]} beams")
    _show("beam", data, html_cards([image], {}) + tree + html_table(rows, 2), text)


def teacher(validation: Sequence[Row], images: Images, text: str) -> None:
    """`images` must be the first validation images, since the history keeps their captions."""
    last = {name: validation[-1][f"{name}_captions"] for name in ("online", "target")}
    data = {"rows": list(validation), "images": [data_uri(image, 160) for image in images]}
    figure, axes = canvas()
    draw_lines(axes, {n: series(validation, n) for n in last}, "update", "validation CIDEr")
    axes.legend()
    still = _still(figure, "Validation CIDEr of both networks over training")
    _show("teacher", data, still + html_cards(images, last), text)


def rewards(captioner: Captioner, images: Images, numbers: Any, reward: Any, text: str) -> None:
    """`numbers` are the images' indices in the references that `reward` was built from."""
    model, state = captioner.model, captioner.encode(captioner.backbone(images))
    limit = captioner.recipe.text.max_length + 1
    beams, first = beam_search(model, state, 5, limit), greedy(model, state, limit)
    captions = [list(map(captioner.vocabulary.decode, each)) for each in beams.tokens.tolist()]
    earned = reward(numbers, beams.tokens)
    data = {"images": [data_uri(image, 160) for image in images], "captions": captions}
    values = {"rewards": earned, "logp": beams.log_probs, "greedy": reward(numbers, first.tokens)}
    chart = bars_figure(dict(zip(captions[0], earned[0].tolist(), strict=True)), "reward")
    _show("rewards", data | values, html_cards(images[:1], {}) + _still(*chart), text)


def cider(candidates: Sequence[str], references: Sequence[str], rarity: Rarity, text: str) -> None:
    theirs, scored, totals = [split_words(reference) for reference in references], [], {}
    for caption in candidates:
        earned = earnings(split_words(caption), theirs, rarity)
        grams = [{"words": g, "points": 100 * v, "rarity": rarity(g)} for g, v in earned.items()]
        scored.append({"caption": caption, "grams": grams})
        totals[caption] = 100 * sum(earned.values())
    still = _still(*bars_figure(totals, "CIDEr"))
    _show("cider", {"candidates": scored, "references": theirs}, still, text)


def score_your_own(first: str, images: Sequence[Sequence[str]], text: str) -> None:
    """Score a typed caption against the first image's references. All images set the rarity."""
    words = [[split_words(reference) for reference in references] for references in images]
    earned = Counter(earnings(split_words(first), words[0], Rarity(words)))
    most = {" ".join(gram): 100 * points for gram, points in earned.most_common(6)}
    still = html_table([{"caption": first}]) + _still(*bars_figure(most, "points of CIDEr"))
    _show("typed", {"first": first, "images": words}, still, text)


def search(trace: Sequence[Row], text: str, source: str = LIVE) -> None:
    # A row has the probabilities from before its update and the favourite from after it.
    trace = [{**b, "favourite": a["favourite"]} for a, b in itertools.pairwise(trace)] or trace
    cells = [Cell(**row["favourite"]) for row in trace]
    data = {"trace": trace, "layouts": list(map(cell_layout, cells)), "activations": ACTIVATIONS}
    figure = cells_figure({"First favourite": cells[0], "Last favourite": cells[-1]})
    _show("search", data, _still(figure, f"First {cells[0]}, and last {cells[-1]}"), text, source)


def lookup(rewards: Row, gains: torch.Tensor, found: Sequence[Row], text: str) -> None:
    """Run the searches of a table of cells in the page. `found` is what Python's searches gave."""
    data = {"rewards": rewards, "gains": gains, "budgets": sorted({r["budget"] for r in found})}
    _show("lookup", data, html_table(found), text)


class Panel(anywidget.AnyWidget):
    """Menus that need a kernel. The answer is also an ordinary output, which a notebook saves."""

    _esm = _static("keys.js", "panel.js")
    menus = traitlets.Dict().tag(sync=True)  # label → (options, the one chosen at first)
    upload_limit = traitlets.Int(0).tag(sync=True)  # uploads join the first menu
    shown = traitlets.Dict().tag(sync=True)  # the last answer, to redraw after a page reload

    def __repr__(self) -> str:
        return ""  # what a notebook shows of a widget that it cannot draw

    def show(self, answer: Callable[..., str]) -> None:
        """`answer` takes a value for each menu, or an upload's bytes, and returns HTML."""
        self._answer, self._uploads, self._output = answer, dict[str, bytearray](), DisplayHandle()
        display(self)
        self._draw([chosen for _, chosen in self.menus.values()], self._output.display)
        self.on_msg(self._receive)

    def _draw(self, chosen: list[Any], send: Callable[..., Any]) -> None:
        try:
            html = self._answer(*(self._uploads.get(value, value) for value in chosen))
        except CapnbError as error:
            html = f'<p role="alert">{escape(f"{chosen[0]}: {error}")}</p>'
        finally:
            self.send("answered")
        self.shown = {"chosen": chosen, "html": html}
        show_html(html + _static("resting.html"), LIVE, "", send=send)

    def _receive(self, _: object, message: dict[str, Any], buffers: object) -> None:
        if "piece" in message:
            upload = self._uploads.setdefault(message["name"], bytearray())
            upload[message["start"] :] = base64.b64decode(message["piece"])
        else:
            self._draw(message["chosen"], self._output.update)


def caption_demo(captioners: Mapping[str, Captioner]) -> None:
    """Pick or upload a photograph, and read each model's caption."""

    def answer(photo: str | bytearray, beam_size: int) -> str:
        shown = [photos()[photo] if isinstance(photo, str) else load_image(bytes(photo))]
        with warnings.catch_warnings(record=True) as raised:  # a widget has nowhere to print them
            warnings.simplefilter("always", CapnbWarning)
            captions = {name: one.caption(shown, beam_size) for name, one in captioners.items()}
        notes = [str(one.message) for one in raised if one.category is CapnbWarning]
        return html_cards(shown, captions) + f"<p>{escape(' '.join([*{*notes}, CAUTION]))}</p>"

    menus = {"Photo": (list(photos()), "camera"), "Beam size": (list(range(1, 11)), 3)}
    Panel(menus=menus, upload_limit=MAX_IMAGE_BYTES).show(answer)


def cell_builder(first: Cell, evaluator: Callable[[list[Cell]], Any]) -> None:
    """Change a cell, see it drawn, and score it with the supernet's weights."""

    def answer(*chosen: Any) -> str:
        activations, parents = chosen[: len(first.parents)], (0, *chosen[len(first.parents) :])
        cell = Cell(activations=activations, parents=parents, gated=first.gated)
        drawing = _still(cells_figure({"": cell}), str(cell))
        return f"<p>Reward on the shared weights: <b>{evaluator([cell])[0]:.3f}</b></p>{drawing}"

    nodes = {f"Node {n}": (ACTIVATIONS, a) for n, a in enumerate(first.activations, start=1)}
    reads = {f"{n + 1} reads": ([*range(1, n + 1)], p) for n, p in enumerate(first.parents) if n}
    Panel(menus=nodes | reads).show(answer)
