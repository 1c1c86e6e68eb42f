"""Scoring a saved model on a split, and writing the record of its run."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from capnb.captioner import Captioner, load_captioner
from capnb.data.dataset import Dataset, Example
from capnb.data.images import load_image
from capnb.errors import CapnbError
from capnb.features import extract_features
from capnb.files import PathLike, read_stamped, stamp, write_json
from capnb.metrics import score
from capnb.metrics.endings import broken_ending_rate
from capnb.metrics.results import write_results
from capnb.metrics.scores import cider_each
from capnb.model_files import find_model
from capnb.models import count_parameters
from capnb.records import RECORD_VERSION
from capnb.runtime import Runtime
from capnb.training.loop import History
from capnb.training.run import HISTORY_VERSION
from capnb.training.selection import caption_all


def evaluate(
    model: PathLike | Sequence[PathLike],
    dataset: Dataset,
    out: PathLike | None = None,
    split: str = "test",
    device: str | None = None,
    meteor: bool = True,
    command: Sequence[str] = (),
) -> dict[str, Any]:
    """Caption and score a split. With `out`, write `run.json` and `predictions.json` there.

    A list of models is an ensemble. A split with no references gets predictions and no scores.
    """
    runtime = Runtime(device)
    captioner = load_captioner(model, runtime.device)
    recipe = captioner.recipe
    features = extract_features(
        dataset.split(split), recipe.backbone, None, runtime, recipe.data.on_the_fly
    )
    if not (examples := features.examples):
        raise CapnbError(f"The {split} split of {dataset.name} has no readable image.")
    captions = caption_all(captioner, examples, features, runtime)
    record = _describe(captioner, dataset, split, examples) | {"command": shlex.join(command)}
    record |= {
        "hardware": runtime.hardware(),
        "broken_endings": broken_ending_rate(captions.values()),
    }
    predictions = {"predictions.json": captions}
    if isinstance(model, Sequence) and not isinstance(model, str):
        record["members"] = [Path(member).name for member in model]
    else:
        folder = find_model(model)
        record |= _training_facts(folder)
        if (folder / "online" / "model.json").exists():  # a mean teacher: report both networks
            online = load_captioner(folder / "online", runtime.device)
            predictions["predictions-online.json"] = caption_all(
                online, examples, features, runtime
            )
    references = dataset.references(split)
    for key, written in zip(("scores", "online_scores"), predictions.values(), strict=False):
        scored = {id: caption for id, caption in written.items() if id in references}
        with_meteor = meteor and key == "scores" and runtime.is_main
        record[key] = score(scored, references, meteor=with_meteor) if scored else None
        if scored:  # enough to compare two records without the references
            each = cider_each(list(scored.values()), [references[id] for id in scored])
            record[key.replace("scores", "cider_per_image")] = each.round(1).tolist()
    if out is not None and runtime.is_main:
        for name, written in predictions.items():
            write_results(Path(out) / name, written)
        write_json(Path(out) / "run.json", record)
    return record


def _describe(
    captioner: Captioner, dataset: Dataset, split: str, examples: list[Example]
) -> dict[str, Any]:
    recipe = captioner.recipe
    sizes = {load_image(e.image).size for e in examples[:20] if e.image}
    return stamp("record", RECORD_VERSION) | {
        "recipe": recipe.model_dump(mode="json"),
        "seed": recipe.seed,
        "backbone": recipe.backbone.name,
        "parameters": count_parameters(captioner.model),
        "data": {
            "name": dataset.name,
            "digest": dataset.digest(),
            "split": split,
            "images": len(examples),
            "image_size": list(sizes.pop()) if len(sizes) == 1 else None,  # of the first twenty
        },
    }


def _training_facts(folder: Path) -> dict[str, Any]:
    if not (folder / "history.json").exists():
        return {}
    history = read_stamped(folder / "history.json", "history", HISTORY_VERSION)
    penalties = history.get("length_penalties", {})
    return {
        "hardware": history["hardware"],
        "wall_seconds": round(history["seconds"], 1),
        "training_images": history["images"]["train"],
        "validation_cider": max(
            penalties.values(), default=History([], history["validation"]).best()
        ),
        "length_penalties": penalties,
        "curves": {"train": history["train"], "validation": history["validation"]},
    }
