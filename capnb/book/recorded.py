"""Tables and plots of the recorded runs, and verdicts on the claims in `claims.toml`."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from capnb.book import charts
from capnb.book.display import COCO6K, FLICKR8K, RECORDED, table
from capnb.errors import CapnbError
from capnb.files import read_json, read_stamped, shipped_folder
from capnb.metrics import gap_interval
from capnb.metrics.results import read_results
from capnb.metrics.scores import habits as habits_of
from capnb.runs.evaluation import RECORD_VERSION

Row = dict[str, Any]
SIDES = ("with", "without")
TOO_SMALL = "too small to tell"
# A narrow column must not wrap in the middle of a figure.
UNBROKEN = str.maketrans(" -", "\N{NO-BREAK SPACE}\N{MINUS SIGN}")


def results_folder() -> Path:
    return shipped_folder("data") / "results"


def record_names() -> list[str]:
    return sorted(path.parent.name for path in results_folder().glob("*/run.json"))


def load_record(name: str) -> Row:
    if name not in record_names():
        raise CapnbError(f"There is no record {name!r}. `make results` runs the missing ones.")
    return read_stamped(results_folder() / name / "run.json", "record", RECORD_VERSION)


def load_predictions(name: str, online: bool = False) -> dict[str, str]:
    file = results_folder() / name / ("predictions-online.json" if online else "predictions.json")
    packed = file.with_suffix(".json.gz")
    return read_results(packed if packed.exists() else file)


def load_measurement(name: str) -> Row:
    """A record that is not of one run: `data/results/NAME.json`."""
    return read_json(results_folder() / f"{name}.json")


def claims() -> dict[str, Row]:
    return tomllib.loads((results_folder() / "claims.toml").read_text(encoding="utf-8"))


def runs_of(name: str) -> list[str]:
    """The record of that name, or all those that add only a seed to it."""
    pattern = re.escape(name.removesuffix(":online")) + r"(-seed\d+)?"
    if found := [run for run in record_names() if re.fullmatch(pattern, run)]:
        return found
    raise CapnbError(f"There is no record {name!r}. `make results` runs the missing ones.")


def per_image(name: str) -> np.ndarray:
    """(runs, images) CIDEr of an experiment, or of its online network as `name:online`."""
    key = "online_cider_per_image" if name.endswith(":online") else "cider_per_image"
    return np.array([load_record(run)[key] for run in runs_of(name)])


def mean_cider(name: str) -> str:
    """The runs' mean test CIDEr, with the standard deviation over them if there are several."""
    scores = per_image(name).mean(axis=1)
    spread = f" ± {scores.std(ddof=1):.1f}" if len(scores) > 1 else ""
    return f"{scores.mean():.1f}{spread}".translate(UNBROKEN)


def data_of(name: str) -> str:
    return load_record(runs_of(name)[0])["data"]["name"]


def _tested_on(names: Iterable[str]) -> str:
    splits = {"flickr8k": FLICKR8K, "coco6k": COCO6K}
    return ", or the ".join(dict.fromkeys(splits[data_of(name)] for name in names))


def score_rows(*names: str) -> list[Row]:
    rows = []
    for name in names:
        record = load_record(name)
        scores = {key: record["scores"][key] for key in ("BLEU-4", "METEOR", "ROUGE-L", "CIDEr")}
        size = {"Parameters (M)": record["parameters"] / 1e6, "Minutes": minutes(name)}
        rows.append({"Run": name} | scores | size)
    return rows


def minutes(name: str) -> float:
    """The time to train a recorded model, with the run that it continues, or all its members."""
    record = load_record(name)
    if "members" in record:
        return sum(map(minutes, record["members"]))
    start = record["recipe"]["start_from"]
    return record["wall_seconds"] / 60 + (minutes(Path(start).name) if start else 0)


def scores(*names: str, text: str) -> None:
    rough = "Minutes count every stage of training, and are rough: runs shared their two cores."
    table(score_rows(*names), f"{_tested_on(names)}. {text} {rough}", RECORDED)


def weigh(claim: Row) -> Row:
    """What the claim's side gains here and in the paper, and the verdict."""
    a, b = (per_image(claim[side]) for side in SIDES)
    # Runs that began as one share its luck, so we take the difference within each such pair.
    gap = gap_interval(a - b, np.zeros_like(b)) if claim.get("paired") else gap_interval(a, b)
    paper = claim["paper"][0] - claim["paper"][1] if "paper" in claim else None
    if gap.low > 0 or gap.high < 0:
        verdict = "held" if gap.low > 0 else "reversed"
    elif paper is not None and paper > gap.high:
        verdict = "less than the paper's"
    else:
        verdict = TOO_SMALL
    return {"gap": gap, "paper": paper, "verdict": verdict}


def in_words(found: Row) -> str:
    """The verdict, with what a reader must know in order to trust it."""
    words, gap = found["verdict"], found["gap"]
    if words == TOO_SMALL:
        words += f" (we could have seen {gap.detectable:.0f})"
    return words if gap.covers_seeds else f"{words}, on one run"


def verdicts(*names: str) -> None:
    chosen, rows = [claims()[name] for name in names], []
    for claim in chosen:
        found, paper = weigh(claim), claim.get("paper")
        here = " against ".join(mean_cider(claim[side]) for side in SIDES)
        runs = " and ".join(str(len(runs_of(claim[side]))) for side in SIDES)
        gap = found["gap"]
        interval = f"[{gap.low:+.1f}, {gap.high:+.1f}]".translate(UNBROKEN)
        rows.append(
            {
                "Claim": claim["claim"],
                "Paper": paper and f"{paper[0]:.1f} against {paper[1]:.1f} ({claim['source']})",
                "Here": f"{here} ({data_of(claim['with'])})",
                "Runs": runs.translate(UNBROKEN),
                "Difference": f"{gap.difference:+.1f}".translate(UNBROKEN) + f" {interval}",
                "Verdict": in_words(found),
            }
        )
    split = _tested_on(claim["with"] for claim in chosen)
    text = (
        f"“Paper” is CIDEr on COCO, as reported by the paper. “Here” is CIDEr on the {split}; "
        "± is the standard deviation over runs. Brackets hold a 95% interval over test images "
        "and, if either side has several runs, over seeds."
    )
    table(rows, text, RECORDED)


def differences(*names: str) -> None:
    """These claims in one plot: our gain with its interval, and the paper's."""
    chosen = [claims()[name] for name in names]
    rows = {claim["claim"]: weigh(claim) for claim in chosen}
    charts.gains(
        {name: found | {"words": in_words(found)} for name, found in rows.items()},
        f"Ours are on the {_tested_on(claim['with'] for claim in chosen)}, and the papers' on all "
        "of COCO. A bar is a 95% interval: it holds the gains that our test cannot rule out.",
        RECORDED,
    )


def networks(named: dict[str, str], text: str) -> None:
    """The online and the target network of each experiment."""
    rows = [
        {"runs": label, "online": mean_cider(f"{name}:online"), "target": mean_cider(name)}
        for label, name in named.items()
    ]
    split = _tested_on(named.values())
    table(rows, f"CIDEr on the {split}; ± is the deviation over seeds. {text}", RECORDED)


def habits(named: dict[str, str], text: str) -> None:
    rows = []
    for label, name in named.items():
        runs = [habits_of([*load_predictions(run).values()]) for run in runs_of(name)]
        means = {key: fmean(run[key] for run in runs) for key in runs[0]}
        rows.append({"run": label, "CIDEr": mean_cider(name)} | means)
    table(rows, f"{_tested_on(named.values())}. {text}", RECORDED)


def each_run(named: dict[str, str], text: str) -> None:
    found = {label: per_image(name).mean(axis=1).tolist() for label, name in named.items()}
    charts.dots(found, "test CIDEr", f"{_tested_on(named.values())}. {text}", RECORDED)
