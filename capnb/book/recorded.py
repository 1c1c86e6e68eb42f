"""Tables and plots of the recorded Flickr8k runs."""

from statistics import fmean

import numpy as np
from scipy.stats import spearmanr

from capnb.book import charts
from capnb.book.display import FLICKR8K, RECORDED, table
from capnb.experiments.evidence import (
    claims,
    difference,
    mean_cider,
    per_image,
    score_rows,
    weigh,
    why_not_run,
)
from capnb.experiments.plan import runs_of
from capnb.records import load_predictions, load_record


def scores(*names: str, text: str) -> None:
    rough = "Minutes are rough, since runs shared their two cores."
    table(score_rows(*names), f"{FLICKR8K}. {text} {rough}", RECORDED)


def verdicts(*names: str) -> None:
    known = claims()
    text = (
        f"“Paper” is CIDEr on COCO, as reported by the paper. “Here” is CIDEr on the {FLICKR8K}; "
        "± is the standard deviation over runs. Brackets hold a 95% interval over test images."
    )
    table([weigh(known[name]) for name in names], text, RECORDED)


def all_differences(text: str) -> None:
    run = [claim for claim in claims().values() if not why_not_run(claim)]
    reported = {c["claim"]: c["paper"][0] - c["paper"][1] for c in run if "paper" in c}
    found = {claim["claim"]: difference(claim) for claim in run}
    charts.intervals(
        found, reported, f"{FLICKR8K}; the papers' gains are on COCO. {text}", RECORDED
    )


def networks(named: dict[str, str], text: str) -> None:
    """The online and the target network of each experiment."""
    rows = [
        {"runs": label, "online": mean_cider(f"{name}:online"), "target": mean_cider(name)}
        for label, name in named.items()
    ]
    table(rows, f"CIDEr on the {FLICKR8K}; ± is the deviation over seeds. {text}", RECORDED)


def habits(named: dict[str, str], text: str) -> None:
    """What a score leaves out: how long the captions are, how varied, and how they end."""
    rows = []
    for label, name in named.items():
        runs = [_habits_of(run) for run in runs_of(name)]
        means = {key: fmean(run[key] for run in runs) for key in runs[0]}
        rows.append({"run": label, "CIDEr": mean_cider(name)} | means)
    table(rows, f"{FLICKR8K}. {text}", RECORDED)


def _habits_of(run: str) -> dict[str, float]:
    captions = list(load_predictions(run).values())
    return {
        "words": fmean(len(caption.split()) for caption in captions),
        "% different": 100 * len(set(captions)) / len(captions),
        "% broken off": load_record(run)["broken_endings"],
    }


def each_run(named: dict[str, str], text: str) -> None:
    found = {label: per_image(name).mean(axis=1).tolist() for label, name in named.items()}
    charts.dots(found, "test CIDEr", f"{FLICKR8K}. {text}", RECORDED)


def shared_against_retrained() -> None:
    """The random cells on the six-node searches' supernets, and after their own training."""
    records = map(load_record, runs_of("search-6-nodes"))
    shared = 100 * np.array([record["search"]["random_cell_rewards"] for record in records])
    retrained = [load_record(name)["validation_cider"] for name in runs_of("random-cell")]
    pairs = zip(shared.mean(axis=0), retrained, strict=True)  # shared is (supernets, cells)
    correlations = ", ".join(f"{spearmanr(one, retrained).statistic:.2f}" for one in shared)
    text = (
        f"Flickr8k's validation split, averaged over {len(shared)} supernets that differ only in "
        f"their seed. Their separate rank correlations with retraining are {correlations}."
    )
    points = {f"random cell {i}": pair for i, pair in enumerate(pairs)}
    charts.scatter(points, "CIDEr on shared weights", "CIDEr after retraining", text, RECORDED)
