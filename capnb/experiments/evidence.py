"""Verdicts on the claims in `claims.toml`, computed from the records."""

import tomllib
from pathlib import Path
from typing import Any

import numpy as np

from capnb.metrics.statistics import paired_bootstrap
from capnb.records import load_record, record_names


def claims() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_name("claims.toml").read_text(encoding="utf-8"))


def per_image(arms: list[str]) -> np.ndarray:
    """(records, images) CIDEr."""
    parts = (arm.partition(":") for arm in arms)
    return np.array(
        [
            load_record(name)["online_" * bool(online) + "cider_per_image"]
            for name, online, _ in parts
        ]
    )


def verdict(low: float, high: float) -> str:
    return "held" if low > 0 else "reversed" if high < 0 else "not distinguishable here"


def weigh(claim: dict[str, Any]) -> dict[str, str | None]:
    """One row of the table of claims."""
    paper = "{:.1f} against {:.1f}".format(*claim["paper"]) if "paper" in claim else None
    row = {
        "Claim": claim["claim"],
        "Paper": paper and f"{paper} ({claim['source']})",
        "Here": None,
        "Difference": None,
    }
    if "needs" in claim:
        return row | {"Verdict": f"not run: it needs {claim['needs']}"}
    if {arm.partition(":")[0] for arm in claim["with"] + claim["without"]} - set(record_names()):
        return row | {"Verdict": "not run: no record yet"}
    sides = per_image(claim["with"]), per_image(claim["without"])
    gap, low, high = paired_bootstrap(sides[0].mean(axis=0), sides[1].mean(axis=0))
    here = " against ".join(_with_spread(side.mean(axis=1)) for side in sides)
    return row | {
        "Here": here,
        "Difference": f"{gap:+.1f} [{low:+.1f}, {high:+.1f}]",
        "Verdict": verdict(low, high),
    }


def _with_spread(scores: np.ndarray) -> str:
    return f"{scores.mean():.1f}" + (f" ± {scores.std(ddof=1):.1f}" if len(scores) > 1 else "")


def score_rows(*names: str) -> list[dict[str, Any]]:
    """The test scores of those records that exist."""
    rows = []
    for name in (name for name in names if name in record_names()):
        record = load_record(name)
        scores = {key: record["scores"][key] for key in ("BLEU-4", "METEOR", "ROUGE-L", "CIDEr")}
        minutes = record["wall_seconds"] / 60 if "wall_seconds" in record else None
        rows.append(
            {
                "Run": name,
                **scores,
                "Parameters (M)": record["parameters"] / 1e6,
                "Minutes": minutes,
            }
        )
    return rows
