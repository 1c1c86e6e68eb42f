"""The book's tables and plots of the recorded runs."""

import numpy as np
import pytest

import capnb
from capnb.book import charts, recorded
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


def test_each_bar_gets_its_verdict_and_overlapping_runs_are_marked(monkeypatch):
    some = {name: recorded.claims()[name] for name in ("mesh", "nodes-8", "teacher", "clip")}
    drawn = {}
    monkeypatch.setattr(recorded, "claims", lambda: some)
    monkeypatch.setattr(
        charts,
        "intervals",
        lambda found, reported, *rest, verdicts: drawn.update(paper=reported, verdicts=verdicts),
    )
    recorded.all_differences("")
    assert drawn["verdicts"] == {
        "The mesh helps (3 and 3)": "not distinguishable here",
        "6 nodes beat 8 (3 and 3) *": "reversed",
        "A mean teacher beats a plain model (3 and 3)": "held",
    }
    assert list(drawn["paper"].values()) == pytest.approx([1.7, 0.9, 4.7])


def test_a_table_names_the_data_of_each_row(monkeypatch):
    shown = []
    monkeypatch.setattr(recorded, "table", lambda rows, text, source: shown.append((rows, text)))
    recorded.verdicts("mesh", "clip")
    recorded.verdicts("clip")
    (rows, both), (_, one) = shown
    assert [row["Here"].rpartition(" ")[2] for row in rows] == ["(flickr8k)", "(coco6k)"]
    assert "Flickr8k" in both and "coco6k" in both and "Flickr8k" not in one


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([5, 6, 7], [1, 2, 4], "held"),
        ([3, 6, 7], [1, 2, 4], "held, but the runs overlap"),
        ([5, 6, 7], [1], "held, on one run"),
        ([1, 2, 4], [3, 6, 7], "reversed, but the runs overlap"),
        ([1, 2, 4], [5, 6, 7], "reversed"),
        ([1, 2, 3], [0, 2, 4], "not distinguishable here"),
    ],
)
def test_a_verdict_says_when_the_seeds_leave_it_in_doubt(ours, theirs, expected, monkeypatch):
    monkeypatch.setattr(recorded, "per_image", lambda scores: np.outer(scores, np.ones(4)))
    found = recorded.weigh({"with": ours, "without": theirs})
    assert found["verdict"] + found["doubt"] == expected


def test_a_studys_packed_captions_are_compared_by_name():
    references = {id: [text] for id, text in recorded.load_predictions("teacher-0-seed0").items()}
    found = capnb.compare("teacher-0-seed0", "teacher-0-seed1", references, java=False, draws=1)
    assert found["BLEU-1"]["a"] == pytest.approx(100) and found["BLEU-1"]["b"] < 99


def test_a_studys_name_is_not_taken_for_one_of_its_runs():
    for load in (recorded.load_record, recorded.load_predictions):
        with pytest.raises(capnb.CapnbError, match="teacher-0"):
            load("teacher-0")
