"""Tables and plots of the recorded Flickr8k runs."""

import numpy as np
from scipy.stats import spearmanr

from capnb.book import charts
from capnb.book.display import FLICKR8K, RECORDED, table
from capnb.experiments.evidence import (
    claims,
    difference,
    mean_cider,
    score_rows,
    weigh,
    why_not_run,
)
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


def networks(runs: dict[str, list[str]], text: str) -> None:
    """The online and the target network of each group of seeds."""
    rows = [
        {
            "runs": label,
            "seeds": len(names),
            "online": mean_cider([f"{name}:online" for name in names]),
            "target": mean_cider(names),
        }
        for label, names in runs.items()
    ]
    table(rows, f"CIDEr on the {FLICKR8K}; ± is the deviation over seeds. {text}", RECORDED)


def habits(runs: dict[str, str], text: str) -> None:
    """What a score leaves out: how long the captions are, how varied, and how they end."""
    rows = []
    for label, name in runs.items():
        record, captions = load_record(name), list(load_predictions(name).values())
        rows.append(
            {
                "run": label,
                "CIDEr": record["scores"]["CIDEr"],
                "words": sum(len(caption.split()) for caption in captions) / len(captions),
                "% different": 100 * len(set(captions)) / len(captions),
                "% broken off": float(record["broken_endings"]),
            }
        )
    table(rows, f"{FLICKR8K}. {text}", RECORDED)


def ranking(runs: dict[str, str], text: str) -> None:
    found = {label: load_record(name)["scores"]["CIDEr"] for label, name in runs.items()}
    best_first = dict(sorted(found.items(), key=lambda item: -item[1]))
    charts.bars(best_first, "test CIDEr", f"{FLICKR8K}. {text}", RECORDED)


def shared_against_retrained() -> None:
    """The random cells on the six-node searches' supernets, and after their own training."""
    records = (load_record(name) for name in claims()["chance"]["with"])
    shared = 100 * np.array([record["search"]["random_cell_rewards"] for record in records])
    retrained = [load_record(name)["validation_cider"] for name in claims()["chance"]["without"]]
    pairs = zip(shared.mean(axis=0), retrained, strict=True)  # shared is (supernets, cells)
    correlations = ", ".join(f"{spearmanr(one, retrained).statistic:.2f}" for one in shared)
    text = (
        f"Flickr8k's validation split, averaged over {len(shared)} supernets that differ only in "
        f"their seed. Their separate rank correlations with retraining are {correlations}."
    )
    points = {f"random cell {i}": pair for i, pair in enumerate(pairs)}
    charts.scatter(points, "CIDEr on shared weights", "CIDEr after retraining", text, RECORDED)
