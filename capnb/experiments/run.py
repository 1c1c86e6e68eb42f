"""Running the experiments in `experiments.toml` and writing their records."""

import json
import random
import shutil
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from capnb.cell import Cell
from capnb.data.dataset import Dataset
from capnb.errors import CapnbError
from capnb.evaluation import evaluate
from capnb.files import read_json, shipped_folder, stamp, write_json
from capnb.metrics.java import java_version
from capnb.metrics.statistics import expert_agreement
from capnb.recipe import Recipe, load_recipe
from capnb.records import results_folder
from capnb.search import SearchResult, search_cell
from capnb.training import train

RUNS = Path("runs")
RANDOM_CELLS = 6


@dataclass(frozen=True)
class Experiment:
    name: str
    recipe: str = ""
    set: dict[str, Any] = field(default_factory=dict)
    random_cell: int | None = None
    members: list[str] = field(default_factory=list)
    after: str | None = None
    folder: str | None = None
    ship: bool = False

    @property
    def out(self) -> Path:
        return RUNS / (self.folder or self.name)

    def changes(self) -> dict[str, Any]:
        if self.random_cell is None:
            return self.set
        return self.set | {"model.cell": random_cell(self.random_cell).model_dump(mode="json")}

    def load(self) -> Recipe:
        return load_recipe(self.recipe, self.changes())

    def command(self) -> list[str]:
        """The `capnb` command that does the same work."""
        job = "evaluate" if self.members else "search" if self.load().search else "train"
        words = ["capnb", job, self.recipe or self.members[0], "--data", "flickr8k"]
        words += ["--out", self.out.as_posix()]
        for key, value in self.changes().items():
            words += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
        return words + [word for member in self.members for word in ("--model", member)]


def random_cell(number: int, nodes: int = 6) -> Cell:
    return Cell.random(nodes, random.Random(number))


def experiments() -> dict[str, Experiment]:
    listed = tomllib.loads(Path(__file__).with_name("experiments.toml").read_text(encoding="utf-8"))
    return {name: Experiment(name, **fields) for name, fields in listed.items()}


def run_experiment(experiment: Experiment, dataset: Dataset) -> None:
    """The record appears whole or not at all, so an experiment that was stopped is run again."""
    staging, extra = RUNS / ".records" / experiment.name, dict[str, Any]()
    model: Path | list[str] = experiment.out
    if experiment.after:
        before = experiments()[experiment.after]
        train(before.load(), dataset, before.out)
    if experiment.members:
        model = experiment.members
        extra["validation_cider"] = evaluate(model, dataset, None, "val", meteor=False)["scores"][
            "CIDEr"
        ]
    elif experiment.load().search:
        found = search_cell(experiment.load(), dataset, experiment.out)
        found.cell.save(staging / "cell.json")
        model, extra = experiment.out / "retrained", _search_facts(found, experiment)
    else:
        train(experiment.load(), dataset, experiment.out)
    record = evaluate(model, dataset, staging, command=experiment.command())
    write_json(staging / "run.json", record | extra, indent=None)
    if experiment.ship:
        (shipped := shipped_folder("data") / "models" / experiment.name).mkdir(
            parents=True, exist_ok=True
        )
        for file in ("weights.safetensors", "model.json"):
            shutil.copyfile(experiment.out / file, shipped / file)
    results_folder().mkdir(parents=True, exist_ok=True)
    shutil.rmtree(results_folder() / experiment.name, ignore_errors=True)
    shutil.move(staging, results_folder() / experiment.name)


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
        "random_cell_rewards": found.judge([random_cell(i, nodes) for i in range(RANDOM_CELLS)]),
    }
    recipe = experiment.load().model_dump(mode="json")
    return {
        "recipe": recipe,
        "search": search,
        "wall_seconds": round(seconds + found.retrained.seconds, 1),
    }


def record_expert_agreement(dataset: Dataset, folder: Path) -> None:
    ratings = next(folder.rglob("ExpertAnnotations.txt"), None)
    if ratings is None:
        raise CapnbError(
            f"{folder} has no ExpertAnnotations.txt, which comes with Flickr8k's text."
        )
    java = java_version() is not None
    found = expert_agreement(ratings, dataset.references(), java) | {
        "tokenizer": "PTB" if java else "ours"
    }
    write_json(
        results_folder() / "expert-agreement.json", stamp("agreement", 1) | found, indent=None
    )
