"""Running the experiments in `experiments.toml` and writing their records."""

import gzip
import math
import re
import shutil
from pathlib import Path
from typing import Any

from capnb.book.recorded import results_folder
from capnb.data.dataset import Dataset
from capnb.files import read_json, shipped_folder, write_bytes, write_json
from capnb.runs.evaluation import evaluate
from capnb.runs.search import SearchResult, search_cell
from capnb.runs.train import train
from experiments.plan import RUNS, Experiment, experiments, random_cell

RANDOM_CELLS = 6
CURVE_POINTS = 30


def run_experiment(experiment: Experiment, dataset: Dataset) -> None:
    """The record appears whole or not at all, so an experiment that was stopped is run again."""
    staging, extra = RUNS / ".records" / experiment.name, dict[str, Any]()
    model: Path | list[str] = experiment.out
    if experiment.members:
        model = experiment.members
        validation = evaluate(model, dataset, split="val", meteor=False)
        extra["validation_cider"] = validation["scores"]["CIDEr"]
    elif experiment.load().search:
        found = search_cell(experiment.load(), dataset, experiment.out)
        found.cell.save(staging / "cell.json")
        model, extra = experiment.out / "retrained", _search_facts(found, experiment)
    else:
        train_in_turn(experiment, dataset)
    meteor = "seed" not in experiment.set  # it is slow, and a study is read by its CIDEr
    record = evaluate(model, dataset, staging, meteor=meteor, command=experiment.command()) | extra
    write_json(staging / "run.json", record, indent=None)
    pack(staging)
    if experiment.ship:
        (shipped := shipped_folder("data") / "models" / experiment.name).mkdir(
            parents=True, exist_ok=True
        )
        for file in ("weights.safetensors", "model.json"):
            shutil.copyfile(experiment.out / file, shipped / file)
    results_folder().mkdir(parents=True, exist_ok=True)
    shutil.rmtree(results_folder() / experiment.name, ignore_errors=True)
    shutil.move(staging, results_folder() / experiment.name)


def train_in_turn(experiment: Experiment, dataset: Dataset) -> None:
    """Its earlier stages first. A finished one is not trained again."""
    if experiment.after:
        train_in_turn(experiments()[experiment.after], dataset)
    train(experiment.load(), dataset, experiment.out)


def pack(folder: Path) -> None:
    """Keep a record small. One run of many in a study is there for its scores, and not its logs.

    Captions that are seldom read take a sixth of the room with gzip.
    """
    one_of_many = re.search(r"-(seed)?\d+$", folder.name)
    headline = re.fullmatch(r"(camel|autocaption|ensemble)-\w+(-xe)?", folder.name)
    for plain in folder.glob("predictions-online.json" if headline else "predictions*.json"):
        write_bytes(plain.with_suffix(".json.gz"), gzip.compress(plain.read_bytes(), mtime=0))
        plain.unlink()
    if one_of_many or folder.name == "search-coco6k":  # no page draws that search's trace
        record = read_json(folder / "run.json")
        curve = record["curves"]["train"]
        record["curves"]["train"] = curve[:: math.ceil(len(curve) / CURVE_POINTS)]
        for log in ("trace", "shared_weights_curve"):
            record.get("search", {}).pop(log, None)
        write_json(folder / "run.json", record, indent=None)


def _search_facts(found: SearchResult, experiment: Experiment) -> dict[str, Any]:
    """A search's scores and curves are its retrained cell's. These are the search's own facts."""
    assert found.retrained
    stored, nodes = read_json(experiment.out / "search.json"), found.cell.nodes
    seconds = found.history.seconds + stored["derive_seconds"]
    search = {
        "seconds": round(seconds, 1),
        "cell": found.cell.model_dump(mode="json"),
        "trace": found.trace,
        "candidates": stored["candidates"],
        "shared_weights_curve": found.history.train,
        # To set beside the same cells' scores after retraining.
        "random_cell_rewards": found.evaluator(
            [random_cell(i, nodes) for i in range(RANDOM_CELLS)]
        ),
    }
    recipe = experiment.load().model_dump(mode="json")
    return {
        "recipe": recipe,
        "search": search,
        "wall_seconds": round(seconds + found.retrained.seconds, 1),
    }
