"""The runs that `experiments.toml` asks for, and their names."""

import json
import re
import tomllib
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from capnb import Dataset, Example, load_dataset
from capnb.data.named import fetch_flickr8k, load_coco6k
from capnb.errors import CapnbError
from capnb.files import read_json
from capnb.recipe import Recipe, load_recipe

RUNS = Path("runs")
Row = dict[str, Any]


@dataclass
class Job:
    """What the command line gave. A data set is read, or downloaded, only when it is needed."""

    flickr8k_folder: Path | None = None
    coco_folder: Path | None = None
    longer: int = 1

    @cached_property
    def flickr8k_files(self) -> Path:
        return self.flickr8k_folder or fetch_flickr8k()

    @cached_property
    def flickr8k(self) -> Dataset:
        return load_dataset(self.flickr8k_files, warn=False)

    @cached_property
    def coco6k(self) -> Dataset:
        return load_coco6k(self.coco_folder)

    def beside_coco(self, name: str) -> Path:
        return (self.coco_folder or Path()).resolve().parent / name

    @cached_property
    def unfamiliar(self) -> list[Example]:
        """Photographs of things that coco6k's captions seldom or never name, from the folder
        `unfamiliar` beside COCO's. An example's captions are the words that count as its name."""
        folder = self.beside_coco("unfamiliar")
        subjects = read_json(folder / "subjects.json")  # {file name: [word, ...]}
        return [
            Example(file, folder / file, tuple(names), None) for file, names in subjects.items()
        ]


@dataclass(frozen=True)
class Experiment:
    name: str
    recipe: str = ""
    data: str = "flickr8k"
    set: dict[str, Any] = field(default_factory=dict)
    members: list[str] = field(default_factory=list)
    after: str | None = None
    folder: str | None = None
    ship: bool = False

    @property
    def out(self) -> Path:
        return RUNS / (self.folder or self.name)

    def with_seed(self, seed: int) -> "Experiment":
        """A second stage continues the first stage of its own seed."""
        after = self.after and f"{self.after}-seed{seed}"
        return replace(
            self, name=f"{self.name}-seed{seed}", set=self.set | {"seed": seed}, after=after
        )

    def changes(self) -> dict[str, Any]:
        return self.set | ({"start_from": (RUNS / self.after).as_posix()} if self.after else {})

    def load(self) -> Recipe:
        return load_recipe(self.recipe, self.changes())

    def command(self) -> list[str]:
        """The command that does the same work."""
        job = "evaluate" if self.members else "search" if self.load().search else "train"
        words = ["capnb", job, self.recipe or self.members[0], "--data", self.data]
        words += ["--out", self.out.as_posix()]
        for key, value in self.changes().items():
            words += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
        return words + [word for member in self.members for word in ("--model", member)]


def experiments() -> dict[str, Experiment]:
    listed = tomllib.loads(Path(__file__).with_name("experiments.toml").read_text(encoding="utf-8"))
    runs = []
    for name, fields in listed.items():
        seeds = fields.pop("seeds", 0)
        experiment = Experiment(name, **fields)
        runs += [experiment.with_seed(seed) for seed in range(seeds)] or [experiment]
    return {run.name: run for run in runs}


def runs_of(name: str) -> list[str]:
    """The run of that name, or all those that add only a seed to it."""
    known = experiments()
    if found := [run for run in known if re.fullmatch(rf"{re.escape(name)}(-seed\d+)?", run)]:
        return found
    raise CapnbError(f"There is no experiment {name}. They are: {', '.join(known)}.")
