"""A whole search, from a recipe to a cell file, and a sweep over several searches."""

import itertools
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from capnb.cell import Cell
from capnb.data.dataset import Dataset
from capnb.errors import CapnbError
from capnb.files import PathLike, read_stamped, stamp, write_json
from capnb.models import ShowTell
from capnb.models.cells import Supernet
from capnb.recipe import Recipe, load_recipe
from capnb.runtime import Runtime
from capnb.search.controller import Controller
from capnb.search.phases import CellJudge, ControllerPhase, SharedWeights
from capnb.settings import ShowTellSettings
from capnb.training.checkpoint import check_folder, claim
from capnb.training.loop import History, Loop, Row, seed_torch
from capnb.training.preparation import prepare
from capnb.training.run import save_history, train
from capnb.training.trainer import Trainer

VERSION = 1


@dataclass(frozen=True)
class SearchResult:
    cell: Cell
    candidates: list[tuple[Cell, float]]  # best first, with their rewards on the shared weights
    trace: list[Row]  # one row for each controller update
    history: History  # of the shared weights
    retrained: History | None
    judge: CellJudge  # scores any other cell on the shared weights


def search_cell(
    recipe: Recipe | PathLike,
    dataset: Dataset,
    out: PathLike,
    device: str | None = None,
    watch: Callable[[History], None] | None = None,
) -> SearchResult:
    """Search, or go on searching, in the folder `out`. The best cell is `out/cell.json`."""
    recipe, folder, runtime = load_recipe(recipe), Path(out), Runtime(device)
    if not recipe.search or not isinstance(recipe.model, ShowTellSettings):
        raise CapnbError("This recipe has no [search] section. Try search-flickr8k.")
    if runtime.processes > 1:
        raise CapnbError("A search runs in one process. Start it without torchrun or accelerate.")
    check_folder(folder, recipe)
    data, s = prepare(recipe, dataset, None, runtime), recipe.search
    with claim(folder, recipe, data.inputs, runtime):
        seed_torch(recipe.seed)
        supernet = Supernet(s.nodes, s.gated, recipe.model.embedding, recipe.model.width)
        model = ShowTell(recipe.model, data.feature_width, len(data.vocabulary), supernet)
        controller, model = Controller(s), model.to(runtime.device)
        phase = ControllerPhase(controller, CellJudge(model, data.val, data.vocabulary, recipe))
        objective = SharedWeights(recipe.train, supernet, controller)
        trainer = Trainer(model, objective, recipe.train, runtime)
        history = Loop(trainer, data.train, phase, recipe.seed, folder).run(watch)
        if not (folder / "history.json").exists():
            save_history(folder, history, data, runtime, penalties={})
        if not (folder / "search.json").exists():
            _derive(phase, recipe.seed, folder)
        rows = read_stamped(folder / "search.json", "search", VERSION)["candidates"]
        candidates = [(Cell(**row["cell"]), row["reward"]) for row in rows]
        cell, retrained = candidates[0][0], None
        cell.save(folder / "cell.json")
        if s.retrain:  # a score on shared weights is only a hint of what a cell can do
            retrained = train(with_cell(recipe, cell), dataset, folder / "retrained", device)
    return SearchResult(cell, candidates, phase.trace, history, retrained, phase.judge)


def with_cell(recipe: Recipe, cell: Cell | str) -> Recipe:
    """A search's recipe, changed to train one cell from scratch."""
    return recipe.replace(search=None, model=recipe.model.replace(cell=cell))


def _derive(phase: ControllerPhase, seed: int, folder: Path) -> None:
    started = time.monotonic()
    seed_torch(seed, 2**31)
    cells = phase.candidates()
    ranked = sorted(zip(cells, phase.judge(cells), strict=True), key=lambda pair: -pair[1])
    rows = [{"cell": cell.model_dump(mode="json"), "reward": round(r, 4)} for cell, r in ranked]
    found = {"candidates": rows, "trace": phase.trace, "derive_seconds": time.monotonic() - started}
    write_json(folder / "search.json", stamp("search", VERSION) | found, indent=None)


def sweep(
    recipe: Recipe | PathLike,
    dataset: Dataset,
    out: PathLike,
    values: Mapping[str, Sequence[Any]],
    device: str | None = None,
) -> list[Row]:
    """A search and a retraining for each combination of `values`, best on validation first.

    These settings change the supernet itself, so the controller cannot sample them.
    """
    arms = [
        dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())
    ]
    recipes = [load_recipe(recipe, arm | {"search.retrain": True}) for arm in arms]  # fail early
    rows: list[Row] = []
    for arm, arm_recipe in zip(arms, recipes, strict=True):
        name = re.sub(r"[^\w.,=-]+", "_", ",".join(f"{key}={value}" for key, value in arm.items()))
        found = search_cell(arm_recipe, dataset, Path(out) / name, device)
        assert found.retrained
        best = found.retrained.best()
        rows.append({"settings": arm, "folder": name, "cell": str(found.cell), "CIDEr": best})
    return sorted(rows, key=lambda row: -row["CIDEr"])
