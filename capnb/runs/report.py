"""One self-contained page about a run: its curves, its scores, and captions beside pictures."""

import contextlib
import html
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from capnb.captioner import load_captioner
from capnb.data import Dataset, Example, split_words
from capnb.data.images import data_uri
from capnb.errors import CAUTION, CapnbError
from capnb.files import MARK, PathLike, check_ours, file_digest, write_bytes
from capnb.metrics import compare, score_images, score_intervals
from capnb.metrics.scores import habits
from capnb.models import ModelClass
from capnb.runs.evaluation import caption_split
from capnb.runs.figures import curves_figure, encoded
from capnb.runs.folder import RunFolder
from capnb.runs.model_files import fetched, find_model

SHOWN = 6  # the most pictures in each gallery


@dataclass(frozen=True)
class Report:
    path: Path
    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        """A frame keeps the page's style apart from the notebook's."""
        style = "width: 100%; height: 720px; border: 1px solid #8888"
        page = html.escape(self.html)
        return f'<iframe sandbox title="Report" style="{style}" srcdoc="{page}"></iframe>'


def report(
    run: PathLike,
    dataset: Dataset | None = None,
    out: PathLike | None = None,
    split: str = "test",
    *,
    model_class: ModelClass | None = None,
) -> Report:
    """Caption a split of the run's data, or `dataset`, and write the page to `out` or the run."""
    folder = RunFolder(Path(run, "retrained") if Path(run, "retrained").is_dir() else run)
    if folder.state != "finished":
        raise CapnbError(f"{run} holds no finished run. Train there, or resume, and ask again.")
    path = Path(out or Path(run, "report.html" if split == "test" else f"report-{split}.html"))
    check_ours(path)
    dataset = dataset or folder.dataset()
    examples = {example.id: example for example in dataset.examples if example.captions}
    captioner = load_captioner(folder.path, model=model_class)
    written = {"after": caption_split(captioner, dataset, split)}
    if start := _starting_model(folder):
        before = caption_split(load_captioner(start, model=model_class), dataset, split)
        written = {"before": before} | written
    ids = [id for id in examples if all(id in captions for captions in written.values())]
    if len(ids) < 2:
        raise CapnbError(f"A report needs two {split} pictures with captions, and has {len(ids)}.")
    written = {when: {id: captions[id] for id in ids} for when, captions in written.items()}
    references = {id: examples[id].captions for id in ids}

    cider = score_images(written["after"], references, meteor=False).per_image["CIDEr"]
    history, _ = folder.load_history()
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        mark=MARK,
        name=Path(run).resolve().name,
        data=dataset.name,
        split=split,
        pictures=len(ids),
        caution=CAUTION,
        started_from=Path(captioner.recipe.start_from or "").name,
        start=bool(start),
        curves=encoded(curves_figure(history.train, history.validation, width=8)),
        scores={when: score_intervals(one, references) for when, one in written.items()},
        change=start and compare(written["after"], written["before"], references),
        habits={when: habits(list(one.values())) for when, one in written.items()},
        galleries={
            title: [_card(examples[id], written, cider[id]) for id in chosen]
            for title, chosen in _galleries(cider).items()
        },
    )
    write_bytes(path, page.encode(errors="replace"))
    return Report(path, page)


def _starting_model(run: RunFolder) -> Path | None:
    """Its folder, if the run had one and it still holds the same weights."""
    began = run.start()
    with contextlib.suppress(CapnbError, KeyError):
        folder = find_model(fetched(began["recipe"]["start_from"] or ""))
        if file_digest(folder / "weights.safetensors") == began["inputs"]["starting model"]:
            return folder
    return None


def _galleries(cider: dict[str, float]) -> dict[str, list[str]]:
    ranked, count = sorted(cider, key=cider.__getitem__), max(1, min(SHOWN, len(cider) // 3))
    rest = ranked[count:-count]
    chosen = random.Random(0).sample(rest, min(count, len(rest)))
    return {"The worst": ranked[:count], "At random": chosen, "The best": ranked[::-1][:count]}


def _card(example: Example, written: dict[str, dict[str, str]], cider: float) -> dict[str, Any]:
    known = {word for reference in example.captions for word in split_words(reference)}
    words = written["after"][example.id].split()
    card = {"example": example, "cider": cider, "before": written.get("before", {}).get(example.id)}
    card["words"] = [(word, known.issuperset(split_words(word))) for word in words]
    if example.image and example.image.exists():  # imported features need no pictures
        card["picture"] = data_uri(example.image)
    return card
