"""The shipped records: complete, reproducible, and the source of the documents' figures."""

import html
import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from chapters import BOOK, cells
from experiments.plan import experiments, runs_of

import capnb
from capnb.book import recorded
from capnb.book.recorded import load_predictions, load_record, record_names, results_folder
from capnb.data.named import load_coco6k
from capnb.files import shipped_folder
from capnb.recipe import differences
from capnb.runs.model_files import shipped_models


@pytest.fixture(scope="module")
def datasets(real_data):
    return {
        "flickr8k": capnb.load_dataset(real_data / "flickr8k", warn=False),
        "coco6k": load_coco6k(real_data / "coco-6k"),
    }


def test_every_record_has_a_caption_and_a_score_for_each_test_image():
    for name in experiments():
        record = load_record(name)
        assert len(load_predictions(name)) == len(record["cider_per_image"]), name
        mean = np.mean(record["cider_per_image"])
        assert mean == pytest.approx(record["scores"]["CIDEr"], abs=0.05), name


@pytest.mark.parametrize("name", ["camel-coco6k", "autocaption-coco6k", "search-6-nodes-seed1"])
def test_a_records_predictions_rescore_to_its_scores(name, datasets, java):
    record, references = load_record(name), datasets[experiments()[name].data].references("test")
    found = capnb.score(load_predictions(name), references, meteor=False)
    assert found == pytest.approx(record["scores"] | {"METEOR": None})


@pytest.mark.parametrize("name", [n for n, e in experiments().items() if e.recipe])
def test_a_record_was_made_with_todays_recipe(name):
    recipes = experiments()[name].load(), capnb.load_recipe(results_folder() / name / "run.json")
    wanted, used = (recipe.model_dump(mode="json") for recipe in recipes)
    decided_later = {"decode"} | (
        {"backbone", "text", "model", "naming"} if used["start_from"] else set()
    )
    assert differences(*({k: r[k] for k in r.keys() - decided_later} for r in (wanted, used))) == []


@pytest.mark.parametrize("name", shipped_models())
def test_a_shipped_model_writes_its_recorded_captions_from_the_photographs(name, datasets):
    expected = dict(list(load_predictions(name).items())[:8])
    paths = [example.image for example in datasets[experiments()[name].data].split("test")[:8]]
    written = capnb.load_captioner(name).caption(paths)
    # Another processor rounds differently, which can tip a close choice.
    assert sum(a == b for a, b in zip(written, expected.values(), strict=True)) >= 7


def test_every_experiment_has_a_recipe_and_a_record_and_every_claim_its_experiments():
    known = experiments()
    assert all(e.command()[0] == "capnb" for e in known.values())
    assert set(record_names()) == known.keys()
    for claim in recorded.claims().values():
        runs = recorded.runs_of(claim["with"]) + recorded.runs_of(claim["without"])
        assert len({tuple(load_predictions(run)) for run in runs}) == 1, claim


def test_an_experiments_name_stands_for_its_seeds_and_no_others():
    assert runs_of("mesh-distilling") == [
        "mesh-distilling-seed0",
        "mesh-distilling-seed1",
        "mesh-distilling-seed2",
    ]
    assert runs_of("mesh-distilling-seed1") == ["mesh-distilling-seed1"]
    assert runs_of("camel-flickr8k") == ["camel-flickr8k"]
    assert recorded.runs_of("mesh-distilling:online") == runs_of("mesh-distilling")
    with pytest.raises(capnb.CapnbError, match="no experiment teacher[.]"):
        runs_of("teacher")


def test_a_second_stage_continues_its_own_seed():
    for seed, name in enumerate(runs_of("scst")):
        second = experiments()[name]
        first = experiments()[second.after]
        assert second.load().seed == first.load().seed == seed
        assert Path(second.load().start_from) == first.out


def test_the_small_table_one_trained_until_validation_stopped_rising():
    """The control with a falling rate is left out, since its length is fixed in advance."""
    names = [name for name in experiments() if re.match("(no-)?mesh-|scst-", name)]
    assert len(names) == 42
    for name in names:
        scores = [row["target"] for row in load_record(name)["curves"]["validation"]]
        assert max(scores[-4:]) <= max(scores[:-4]), name


def test_the_shipped_data_fits_its_budget():
    """The repository is to stay within 60 MB, and the book and the code take 7 of them."""
    assert sum(f.stat().st_size for f in shipped_folder("data").rglob("*") if f.is_file()) < 52e6


def test_the_generated_parts_of_the_documents_are_current():
    script = Path(__file__).parents[1] / "scripts" / "reference.py"
    done = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_readme_shows_the_captions_that_the_default_model_wrote_in_chapter_1():
    (cell,) = (cell for cell in cells(1) if "explorers.gallery(" in cell.source)
    saved = re.search('data-explorer="(.*?)"', cell.outputs[-1].data["text/html"])[1]
    gallery = json.loads(html.unescape(saved))
    beams = dict(zip(gallery["photos"], gallery["beams"]["camel-coco6k"], strict=True))
    written = [beams[name][0] for name in ("camera", "coffee", "cat")]

    readme = (BOOK.parent / "README.md").read_text("utf-8")
    alt, path = re.search(r"!\[(.+?)\]\((.+?)\)", readme).groups()
    assert re.findall("“(.+?)”", alt) == written
    lines = ElementTree.parse(BOOK.parent / path).iterfind("{*}text")
    assert " ".join(line.text for line in lines) == " ".join(written)
    assert (BOOK.parent / path).stat().st_size < 150_000
