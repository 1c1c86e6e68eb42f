"""A training run, from a recipe to a saved model."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from capnb.data.dataset import Dataset
from capnb.errors import CapnbError
from capnb.files import PathLike, stamp, write_json
from capnb.metrics.reward import Reward
from capnb.recipe import Recipe, load_recipe
from capnb.runtime import Runtime
from capnb.training.checkpoint import check_folder, claim
from capnb.training.distillation import BeamDistillation
from capnb.training.loop import History, Loop
from capnb.training.objectives import CrossEntropy, Objective, SelfCritical
from capnb.training.preparation import Prepared, first_model, prepare, resolve
from capnb.training.selection import Selection
from capnb.training.teacher import MeanTeacher
from capnb.training.trainer import Trainer

HISTORY_VERSION = 1


def train(
    recipe: Recipe | PathLike,
    dataset: Dataset,
    out: PathLike,
    device: str | None = None,
    watch: Callable[[History], None] | None = None,
) -> History:
    """Train, or go on training, in the folder `out`, which then holds the best model."""
    recipe, start = resolve(load_recipe(recipe))
    if recipe.search:
        raise CapnbError("This recipe describes a search. Run it with `capnb search`.")
    folder, runtime = Path(out), Runtime(device)
    check_folder(folder, recipe)  # before the slow part
    data = prepare(recipe, dataset, start, runtime)
    with claim(folder, recipe, data.inputs, runtime):
        saved = first_model(recipe, data, start)
        model = saved.model.to(runtime.device)
        teacher = MeanTeacher(model, recipe.teacher) if recipe.teacher else None
        trainer = Trainer(model, _objective(recipe, data, runtime), recipe.train, runtime, teacher)
        selection = Selection(saved, data.val.examples, data.val.features, folder)
        history = Loop(trainer, data.train, selection, recipe.seed, folder).run(watch)
        if not (folder / "history.json").exists():
            save_history(folder, history, data, runtime, selection.choose_length_penalty(trainer))
    return history


def save_history(
    folder: Path, history: History, data: Prepared, runtime: Runtime, penalties: dict[float, float]
) -> None:
    """The last file of a run, and so the sign that it is complete."""
    runtime.gather([])  # every process has seen that it is missing
    if runtime.is_main:
        facts = {
            "hardware": runtime.hardware(),
            "images": {"train": len(data.train), "val": len(data.val)},
            "length_penalties": penalties,
        }
        content = stamp("history", HISTORY_VERSION) | facts | asdict(history)
        write_json(folder / "history.json", content, indent=None)
    runtime.gather([])  # no process may read the folder before it is complete


def _objective(recipe: Recipe, data: Prepared, runtime: Runtime) -> Objective:
    if recipe.train.objective == "xe":
        return CrossEntropy(recipe.train)
    reward = Reward(data.train.references(), data.vocabulary, recipe.scst.reward_end)
    distillation = None
    if recipe.teacher and recipe.teacher.weight:
        distillation = BeamDistillation(recipe.teacher, data.vocabulary, runtime.device)
    return SelfCritical(recipe.scst, reward, recipe.text.max_length + 1, distillation)
