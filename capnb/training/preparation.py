"""From a recipe and a data set to what a run needs: features, a vocabulary and tokenized splits."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch

from capnb.data.dataset import Dataset, Example
from capnb.data.vocabulary import SPECIAL_TOKENS, Vocabulary
from capnb.errors import CapnbError, CapnbWarning
from capnb.features import Features, extract_features
from capnb.files import file_digest, json_digest
from capnb.model_files import SavedModel, find_model, load_model
from capnb.models import CaptionModel, build_model
from capnb.recipe import Recipe, differences
from capnb.runtime import Runtime
from capnb.training.batches import Split

# A starting model's weights still fit when these change.
_FREE = {"dropout", "min_count", "max_length", "weights"}


@dataclass(frozen=True)
class Prepared:
    vocabulary: Vocabulary
    train: Split
    val: Split
    feature_width: int
    inputs: dict[str, Any]


def resolve(recipe: Recipe) -> tuple[Recipe, SavedModel | None]:
    """Fill in what a starting model decides, and refuse a recipe that contradicts it."""
    if not recipe.start_from:
        return recipe, None
    start, sections = load_model(recipe.start_from), {}
    for name in ("backbone", "text", "model"):
        theirs = getattr(start.recipe, name).model_dump()
        asked = getattr(recipe, name).model_dump(exclude_unset=True)
        if asked.get("family") == "camel" and not asked.keys() - _FREE - {"family"}:
            del asked["family"]  # only the default, which a recipe gets without naming it
        if clash := differences(theirs, theirs | {k: asked[k] for k in asked.keys() - _FREE}):
            raise CapnbError(
                f"{recipe.start_from} brings its own {name}, which the recipe contradicts "
                f"({'; '.join(clash)}). Remove that setting, or unset start_from."
            )
        sections[name] = theirs | asked
    return recipe.replace(**sections), start


def usable(features: Features, examples: list[Example], what: str) -> list[Example]:
    readable = {example.id for example in features.examples}
    kept = [example for example in examples if example.id in readable and example.captions]
    if not kept:
        raise CapnbError(
            f"The {what} split has no readable image with a caption. See `capnb data`."
        )
    return kept


def prepare(
    recipe: Recipe, dataset: Dataset, start: SavedModel | None, runtime: Runtime
) -> Prepared:
    train = dataset.split("train", recipe.data.train_images)
    val = dataset.split("val", recipe.data.val_images)
    features = extract_features(train + val, recipe.backbone, None, runtime, recipe.data.on_the_fly)
    train, val = usable(features, train, "train"), usable(features, val, "val")
    if len(val) == 1:
        message = "One validation image always has a CIDEr of 0, so the first checkpoint will win."
        warnings.warn(message, CapnbWarning, stacklevel=3)
    captions = [caption for example in train for caption in example.captions]
    if start is None:
        vocabulary = Vocabulary.build(captions, recipe.text)
    elif recipe.train.objective == "xe":  # only cross-entropy can teach a new word
        vocabulary = start.vocabulary.extended(captions, recipe.text.min_count)
    else:
        vocabulary = start.vocabulary
    if len(vocabulary) == len(SPECIAL_TOKENS):
        raise CapnbError(f"No word occurs {recipe.text.min_count} times. Lower text.min_count.")
    inputs = {
        "captions": json_digest([[(e.id, e.captions) for e in split] for split in (train, val)]),
        "images": json_digest([features.keys[example.id] for example in train + val]),
    }
    if recipe.start_from:
        inputs["starting model"] = file_digest(
            find_model(recipe.start_from) / "weights.safetensors"
        )
    splits = (Split(some, features, vocabulary, recipe.text.max_length) for some in (train, val))
    return Prepared(
        vocabulary, next(splits), next(splits), features.read(val[:1])[0].shape[1], inputs
    )


def first_model(recipe: Recipe, data: Prepared, start: SavedModel | None) -> SavedModel:
    torch.manual_seed(recipe.seed)
    model = build_model(recipe.model, data.feature_width, len(data.vocabulary))
    if start is None:
        return SavedModel(model, recipe, data.vocabulary, data.feature_width)
    _inherit(model, start.model)
    return replace(start, model=model, recipe=recipe, vocabulary=data.vocabulary)


@torch.no_grad()
def _inherit(model: CaptionModel, trained: CaptionModel) -> None:
    """Copy every weight. A new word starts near the mean word, and so disturbs nothing."""
    old = trained.state_dict()
    for name, weight in model.state_dict().items():
        known = len(old[name])
        weight[:known] = old[name]
        weight[known:] = old[name].mean(dim=0) + 0.01 * torch.randn_like(weight[known:])
