"""A saved model: a folder with `model.json` and `weights.safetensors`. Loading runs no pickle."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import ValidationError

from capnb.cell import explain
from capnb.data.vocabulary import Vocabulary
from capnb.errors import CapnbError
from capnb.files import (
    PathLike,
    json_digest,
    read_stamped,
    shipped_folder,
    stamp,
    write_bytes,
    write_json,
)
from capnb.models import CaptionModel, build_model
from capnb.recipe import Recipe

VERSION = 1


@dataclass(frozen=True)
class SavedModel:
    model: CaptionModel
    recipe: Recipe
    vocabulary: Vocabulary
    feature_width: int


def shipped_models() -> list[str]:
    return sorted(p.parent.name for p in shipped_folder("data").glob("models/*/model.json"))


def find_model(source: PathLike) -> Path:
    for folder in (Path(source), shipped_folder("data") / "models" / source):
        if (folder / "model.json").is_file():
            return folder
    raise CapnbError(
        f"{source} is neither a folder with a model.json nor a shipped model "
        f"({', '.join(shipped_models())})."
    )


def save_model(saved: SavedModel, folder: Path, half: bool = False) -> None:
    description = stamp("model", VERSION) | {
        "recipe": saved.recipe.model_dump(mode="json"),
        "feature_width": saved.feature_width,
        "vocabulary": saved.vocabulary.to_json(),
    }
    dtype = torch.float16 if half else torch.float32
    weights = {
        k: v.detach().to("cpu", dtype).contiguous() for k, v in _tensors(saved.model).items()
    }
    content = safetensors.torch.save(weights, {"belongs_to": _shape_digest(description)})
    write_bytes(folder / "weights.safetensors", content)
    write_json(folder / "model.json", description)  # last, since it marks the folder as a model


def load_model(source: PathLike) -> SavedModel:
    folder = find_model(source)
    path, weights_path = folder / "model.json", folder / "weights.safetensors"
    description = read_stamped(path, "model", VERSION)
    try:
        recipe = Recipe.model_validate(description["recipe"])
        vocabulary, width = Vocabulary(**description["vocabulary"]), description["feature_width"]
    except (ValidationError, KeyError, TypeError) as error:
        reason = explain(error) if isinstance(error, ValidationError) else f"Check {error}."
        raise CapnbError(f"{path} is damaged. {reason}") from None
    try:
        with safetensors.safe_open(weights_path, "pt") as file:
            belongs_to = (file.metadata() or {}).get("belongs_to")
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise CapnbError(f"{weights_path} is missing, damaged or cut short: {error}") from None
    mismatch = CapnbError(f"{weights_path} does not belong to the model that {path} describes.")
    if belongs_to != _shape_digest(description):
        raise mismatch
    with torch.random.fork_rng(devices=[]):  # loading must not disturb the caller's random numbers
        model = build_model(recipe.model, width, len(vocabulary))
    if {k: v.shape for k, v in _tensors(model).items()} != {k: v.shape for k, v in weights.items()}:
        raise mismatch
    model.load_state_dict(weights, strict=False)  # a tied matrix is stored under one of its names
    return SavedModel(model.eval(), recipe, vocabulary, width)


def _tensors(model: CaptionModel) -> dict[str, torch.Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _shape_digest(description: dict[str, Any]) -> str:
    """Ties weights to their vocabulary and architecture: equal shapes would not show a mix-up."""
    return json_digest([description["recipe"]["model"], description["vocabulary"]])
