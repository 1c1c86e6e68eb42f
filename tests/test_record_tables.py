"""The book's tables and plots of the recorded runs."""

from pathlib import Path

import numpy as np
import pytest

import capnb
from capnb.book import recorded
from capnb.book.recorded import load_record


def test_a_models_minutes_count_every_stage_and_every_member(monkeypatch):
    names = (
        "camel-flickr8k-xe",
        "camel-flickr8k",
        "autocaption-flickr8k-xe",
        "autocaption-flickr8k",
    )
    stages = [load_record(name)["wall_seconds"] / 60 for name in names]
    rows = []
    monkeypatch.setattr(recorded, "table", lambda found, *rest: rows.extend(found))
    recorded.scores(*names[:2], "ensemble-flickr8k", text="")
    expected = [stages[0], sum(stages[:2]), sum(stages)]
    assert [row["Minutes"] for row in rows] == pytest.approx(expected)


def test_a_table_names_the_data_of_each_row(monkeypatch):
    shown = []
    monkeypatch.setattr(recorded, "table", lambda rows, text, source: shown.append((rows, text)))
    recorded.verdicts("xlan", "cell")
    recorded.verdicts("clip")
    (rows, both), (_, one) = shown
    assert [row["Here"].rpartition(" ")[2] for row in rows] == ["(flickr8k)", "(coco6k)"]
    assert "Flickr8k" in both and "coco6k" in both and "Flickr8k" not in one


@pytest.mark.parametrize(
    ("ours", "theirs", "paper", "expected"),
    [
        ([15, 16, 17], [1, 2, 4], 1, "held"),
        ([1, 2, 4], [15, 16, 17], 1, "reversed"),
        ([5], [1], 1, "held, on one run"),
        # Three runs a side with a deviation of 1: the gap's is √(2/3), and t is 2.78 + 0.94.
        ([2, 3, 4], [1, 2, 3], 1, "too small to tell (we could have seen 3)"),
        ([2, 3, 4], [1, 2, 3], 4, "less than the paper's"),
    ],
)
def test_a_verdict_counts_the_luck_of_the_seeds(ours, theirs, paper, expected, monkeypatch):
    tables = {"ours": np.outer(ours, np.ones(4)), "theirs": np.outer(theirs, np.ones(4))}
    monkeypatch.setattr(recorded, "per_image", tables.get)
    found = recorded.weigh({"with": "ours", "without": "theirs", "paper": [paper, 0]})
    assert recorded.in_words(found) == expected


def test_paired_runs_are_compared_within_each_pair(monkeypatch):
    start = np.outer([0, 10, 20], np.ones(4))
    monkeypatch.setattr(recorded, "per_image", {"a": start + [[1], [1.1], [0.9]], "b": start}.get)
    assert recorded.weigh({"with": "a", "without": "b", "paired": True})["verdict"] == "held"
    assert recorded.weigh({"with": "a", "without": "b"})["verdict"] == recorded.TOO_SMALL


def test_a_claim_is_paired_just_when_its_sides_share_their_first_stage():
    def first_stage(side):
        run = recorded.runs_of(side)[0]
        return Path(recorded.load_record(run).get("recipe", {}).get("start_from") or run).name

    for claim in recorded.claims().values():
        if len(recorded.runs_of(claim["with"])) > 1:
            shared = first_stage(claim["with"]) == first_stage(claim["without"])
            assert claim.get("paired", False) == shared, claim


def test_a_studys_packed_captions_are_compared_by_name():
    references = {
        id: [text] for id, text in recorded.load_predictions("mesh-distilling-seed0").items()
    }
    found = capnb.compare(
        "mesh-distilling-seed0", "mesh-distilling-seed1", references, java=False, draws=1
    )
    assert found["BLEU-1"]["a"] == pytest.approx(100) and found["BLEU-1"]["b"] < 99


def test_a_studys_name_is_not_taken_for_one_of_its_runs():
    for load in (recorded.load_record, recorded.load_predictions):
        with pytest.raises(capnb.CapnbError, match="mesh-distilling"):
            load("mesh-distilling")
