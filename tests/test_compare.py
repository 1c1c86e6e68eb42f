import json
import random
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import capnb
from capnb import CapnbError, CapnbWarning
from capnb.book.recorded import load_predictions, record_names, results_folder
from capnb.cli import main
from capnb.metrics import compare, gap_interval, score_each, score_intervals
from capnb.metrics.comparison import find_runs
from capnb.metrics.results import write_results


def sentence(generator, words="a red kite goat wall over on the beach"):
    return " ".join(generator.choices(words.split(), k=generator.randint(3, 9)))


@pytest.fixture
def systems():
    """A copies the start of a reference, B writes at random, and the references."""
    generator = random.Random(0)
    references = {str(id): [sentence(generator) for _ in range(3)] for id in range(10, 40)}
    a = {id: " ".join(texts[0].split()[:5]) for id, texts in references.items()}
    return a, {id: sentence(generator) for id in references}, references


@pytest.fixture
def files(systems, tmp_path):
    """A names its images by id, in a run's folder. B names them by file, in another order."""
    a, b, references = systems
    images = [{"id": int(id), "file_name": f"photo-{id}.jpg"} for id in references]
    rows = [{"image_id": int(id), "caption": c} for id, texts in references.items() for c in texts]
    (tmp_path / "captions.json").write_text(json.dumps({"images": images, "annotations": rows}))
    write_results(tmp_path / "run" / "predictions.json", a)
    write_results(tmp_path / "b.json", {f"photo-{id}.jpg": b[id] for id in reversed(b)})
    return [str(tmp_path / name) for name in ("run", "b.json", "captions.json")]


def test_the_difference_is_that_of_the_two_scores(systems):
    a, b, references = systems
    of_a, of_b = (capnb.score(one, references, java=False) for one in (a, b))
    found = compare(a, b, references, java=False, draws=500)
    assert found.keys() == {name for name, value in of_a.items() if value is not None}
    for name, row in found.items():
        expected = (of_a[name], of_b[name], of_a[name] - of_b[name])
        assert (row["a"], row["b"], row["difference"]) == pytest.approx(expected)
        assert 0 < row["low"] < row["difference"] < row["high"]


def test_one_systems_interval_is_that_of_its_mean(systems):
    a, _, references = systems
    each = score_each(a, references)["CIDEr"]
    row, margin = score_intervals(a, references, False)["CIDEr"], 1.96 * each.std() / 30**0.5
    assert row["score"] == pytest.approx(each.mean())
    assert row["high"] - row["low"] == pytest.approx(2 * margin, rel=0.1)


def test_bleu_is_redrawn_as_a_corpus(systems):
    a, b, references = systems
    ids, generator, gaps = sorted(a), np.random.default_rng(3), []
    for _ in range(20):
        drawn = dict(enumerate(ids[i] for i in generator.integers(len(ids), size=len(ids))))
        redrawn = [{i: one[id] for i, id in drawn.items()} for one in systems]
        of_a, of_b = (capnb.score(one, redrawn[2], java=False)["BLEU-4"] for one in redrawn[:2])
        gaps.append(of_a - of_b)
    row = compare(a, b, references, java=False, draws=20, seed=3)["BLEU-4"]
    assert [row["low"], row["high"]] == pytest.approx(np.percentile(gaps, [2.5, 97.5]))


def test_a_system_is_level_with_itself_in_every_draw(systems):
    _, b, references = systems
    for row in compare(b, dict(reversed(b.items())), references, java=False, draws=50).values():
        assert row["low"] == row["difference"] == row["high"] == 0


def test_one_system_without_spaces_has_both_scored_by_characters():
    references = {1: ["黑 山羊 站 在 墙 上"], 2: ["红 风筝 在 海边 飞"]}
    spaced = {id: texts[0] for id, texts in references.items()}
    unspaced = {id: text.replace(" ", "") for id, text in spaced.items()}
    with pytest.warns(CapnbWarning, match="by characters"):
        row = compare(spaced, unspaced, references, java=False, draws=5)["CIDEr"]
    assert row["a"] == row["b"] == pytest.approx(1000)


def test_a_run_by_id_is_paired_with_a_file_by_name(systems, files, capsys):
    command = ["compare", *files[:2], "--references", files[2], "--no-java"]
    assert main([*command, "--json"]) == 0
    printed, expected = json.loads(capsys.readouterr().out), compare(*systems, java=False)
    assert {row.pop("signature") for row in printed.values()} == {expected.signature}
    assert printed == expected
    assert main(["score", files[0], *command[3:], "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["signature"] == expected.signature
    assert main(command) == 0
    table = capsys.readouterr().out
    assert table.count("A is ahead") == 6 and "cover the images only" in table
    assert not any(row["covers_seeds"] for row in printed.values())


def rewritten(system, share, seed):
    """Another run of a system, in which about that share of the captions is written at random."""
    generator = random.Random(seed)
    return {k: sentence(generator) if generator.random() < share else v for k, v in system.items()}


def test_several_runs_give_the_interval_of_their_scores(systems):
    a, b, references = systems
    sides = [[rewritten(a, 0.3, seed) for seed in range(3)], [b, rewritten(b, 1, 3)]]
    found = compare(*sides, references, java=False)
    for name in ("ROUGE-L", "CIDEr"):
        each = [[score_each(run, references)[name] for run in side] for side in sides]
        means = {"a": np.mean(each[0]), "b": np.mean(each[1])}
        assert found[name] == pytest.approx(means | asdict(gap_interval(*each)))
    bleu = np.mean([capnb.score(run, references, java=False)["BLEU-4"] for run in sides[0]])
    assert found["BLEU-4"]["a"] == pytest.approx(bleu)


def test_bleu_varies_over_images_alike_when_they_are_left_out_and_when_redrawn(systems):
    a, b, references = systems
    redrawn = compare(a, b, references, java=False, draws=2000)
    with pytest.warns(CapnbWarning, match="run 2 of A repeat"):  # and so the seeds add nothing
        left_out = compare([a, a], b, references, java=False)
    for name in ("BLEU-1", "BLEU-4"):
        widths = [row["high"] - row["low"] for row in (left_out[name], redrawn[name])]
        assert widths[0] == pytest.approx(widths[1], rel=0.15)


def test_the_command_takes_several_runs_by_commas_or_by_their_shared_name(
    systems, files, tmp_path, monkeypatch, capsys
):
    a, b, references = systems
    runs = [rewritten(a, share, 1) for share in (0, 0.5, 1)]
    monkeypatch.chdir(tmp_path)
    for folder, run in zip(("x[1]-seed0", "x[1]-seed1", "x[1]-seed10"), runs, strict=True):
        write_results(tmp_path / folder / "predictions.json", run)
    write_results(tmp_path / "x[1]-seed0-long" / "predictions.json", b)  # another experiment
    write_results(tmp_path / "nodes=6,width=8" / "predictions.json", b)
    options = ["nodes=6,width=8", "--references", files[2], "--no-java"]
    expected = compare(runs, b, references, java=False)["CIDEr"]
    for side in ("x[1]", "x[1]-seed0,x[1]-seed1,x[1]-seed10"):
        assert main(["compare", side, *options, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["CIDEr"].items() >= expected.items()
    # The luckiest run alone is ahead of B, and the three together are not.
    assert main(["compare", "x[1]-seed0", *options]) == 0
    assert "A is ahead" in capsys.readouterr().out
    assert main(["compare", "x[1]", *options]) == 0
    table = capsys.readouterr().out
    assert "A is ahead" not in table and "3 of A and 1 of B" in table and "single run" in table


@pytest.mark.filterwarnings("default")
def test_the_command_warns_once_of_a_problem_in_the_references(files, capsys):
    content = json.loads(Path(files[2]).read_text())
    content["annotations"].append(content["annotations"][0])
    Path(files[2]).write_text(json.dumps(content))
    assert main(["compare", *files[:2], "--references", files[2], "--no-java"]) == 0
    assert capsys.readouterr().err.count("duplicate captions") == 1


def test_a_recorded_experiments_name_stands_for_its_seeds():
    name = next(name for name in record_names() if name.endswith("-seed2")).removesuffix("-seed2")
    folders = [results_folder() / f"{name}-seed{seed}" for seed in range(3)]
    assert [file.parent for file in find_runs(name)][:3] == folders
    assert [file.parent for file in find_runs(f"{name}-seed1")] == folders[1:2]


def test_a_recorded_run_is_found_by_its_name():
    name = record_names()[0]
    references = {id: [caption] for id, caption in load_predictions(name).items()}
    assert compare(name, name, references, java=False, draws=1)["BLEU-1"]["a"] == pytest.approx(100)


def test_what_cannot_be_paired_is_named(systems, files, tmp_path):
    a, b, references = systems
    without_10 = {id: caption for id, caption in b.items() if id != "10"}
    for first, second, message in [
        (a, without_10, "share 29, with 1 only in A, such as '10'"),
        (a, [b, without_10], "A and run 2 of B .* 1 only in A"),
        ([], b, "A has no runs"),
        (a | {"photo-10.jpg": "a kite"}, b, "one image"),
        ({"10": "a kite"}, {"10": "a goat"}, "two images"),
        (a, tmp_path, "capnb evaluate"),
        (a, "no-such-run", "not a results file"),
    ]:
        with pytest.raises(CapnbError, match=message):
            compare(first, second, files[2], java=False)


def test_two_published_systems_differ_as_their_scores_do(real_data, java):
    if not (folder := real_data / "coco-6k").exists():
        pytest.skip("needs coco-6k")
    zhou, vinyals = (folder / "published" / f"{n}-et-al-2017.json" for n in ("zhou", "vinyals"))
    row = compare(zhou, vinyals, folder / "dataset_coco.json", draws=1000)["CIDEr"]
    assert (row["a"], row["b"]) == pytest.approx((119.7, 90.6), abs=0.05)
    assert 20 < row["low"] < 29.1 < row["high"] < 40
