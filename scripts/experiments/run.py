"""Running the experiments in `experiments.toml` and writing their records."""

import gzip
import math
import re
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from capnb.book.recorded import results_folder
from capnb.data.dataset import Dataset
from capnb.files import read_json, shipped_folder, write_bytes, write_json
from capnb.runs.evaluation import evaluate
from capnb.runs.model_files import load_model
from capnb.runs.preparation import prepare
from capnb.runs.search import SearchResult, search_cell
from capnb.runs.train import train
from capnb.runtime import Runtime
from experiments import compact
from experiments.plan import RUNS, Experiment, experiments

CURVE_POINTS = 30


def run_experiment(experiment: Experiment, dataset: Dataset) -> None:
    """The record appears whole or not at all, so an experiment that was stopped is run again."""
    staging, extra = RUNS / ".records" / experiment.name, dict[str, Any]()
    model: Path | list[str] = experiment.out
    if experiment.recipe in compact.RECIPES:
        compact.make(dataset)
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
    if experiment.recipe in ("show-tell-study", "search-study"):
        extra["validation_loss"] = validation_loss(model, dataset)
    meteor = "-study" not in experiment.recipe  # it is slow, and a study is read by its CIDEr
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


@torch.no_grad()
def validation_loss(folder: Path, dataset: Dataset) -> float:
    """Cross-entropy per token. It varies far less from seed to seed than CIDEr does."""
    saved = load_model(folder)
    val = prepare(saved.recipe, dataset, saved, Runtime()).val
    batch = val.batch(range(len(val))).to(torch.device("cpu"))
    logits = saved.model.eval().packed_logits(saved.model.encode(batch.regions), batch.captions)
    return round(float(F.cross_entropy(logits, batch.captions.labels)), 4)


def pack(folder: Path) -> None:
    """Keep a record small. One run of many in a study is there for its scores, and not its logs.

    Captions that are seldom read take a sixth of the room with gzip.
    """
    one_of_many = re.search(r"-seed\d+$", folder.name)
    headline = re.fullmatch(r"(camel|autocaption|ensemble)-\w+(-xe)?", folder.name)
    for plain in folder.glob("predictions-online.json" if headline else "predictions*.json"):
        write_bytes(plain.with_suffix(".json.gz"), gzip.compress(plain.read_bytes(), mtime=0))
        plain.unlink()
    if one_of_many:
        record = read_json(folder / "run.json")
        record["curves"]["train"] = _thinned(record["curves"]["train"])
        for row in record["curves"]["validation"]:
            for network in ("online", "target"):
                row.pop(f"{network}_captions", None)
        if search := record.get("search"):
            search["trace"] = _thinned(search["trace"])
            del search["shared_weights_curve"]
        write_json(folder / "run.json", record, indent=None)


def _thinned(rows: list[Any]) -> list[Any]:
    """About `CURVE_POINTS` evenly spaced rows, ending with the last."""
    return rows[:: -math.ceil(len(rows) / CURVE_POINTS)][::-1]


def _search_facts(found: SearchResult, experiment: Experiment) -> dict[str, Any]:
    """A search's scores and curves are its retrained cell's. These are the search's own facts."""
    assert found.retrained
    stored = read_json(experiment.out / "search.json")
    seconds = found.history.seconds + stored["derive_seconds"]
    search = {
        "seconds": round(seconds, 1),
        "cell": found.cell.model_dump(mode="json"),
        "updates": len(found.trace),
        "trace": [{"update": i} | row for i, row in enumerate(found.trace, start=1)],
        "phases": found.history.validation,  # the mean reward of each phase of updates
        "candidates": stored["candidates"],
        "shared_weights_curve": found.history.train,
    }
    recipe = experiment.load().model_dump(mode="json")
    return {
        "recipe": recipe,
        "search": search,
        "wall_seconds": round(seconds + found.retrained.seconds, 1),
    }
