"""From a recipe and a data set to what a run needs: features, a vocabulary and tokenized splits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from capnb.data import Dataset, Example
from capnb.data.splits import released_splits
from capnb.data.vocabulary import END, SPECIAL_TOKENS, Vocabulary
from capnb.errors import CapnbError, warn
from capnb.features import Features, check_weights, extract_features, weights_digest
from capnb.features.names import ONE, PLACEHOLDERS, teach_placeholders
from capnb.files import PathLike, file_digest, json_digest
from capnb.models import CaptionModel, ModelClass, Standardize, build_model
from capnb.models.interface import check_forward, name_of
from capnb.progress import note
from capnb.recipe import Recipe, differences
from capnb.runs.folder import RunFolder
from capnb.runs.model_files import SavedModel, load_model, shipped_models
from capnb.runs.provenance import captions_digest, marks_of, seen_by, split_as_begun, unseen
from capnb.runtime import Runtime
from capnb.settings import CustomSettings
from capnb.training import Split

# A starting model's weights still fit when these change.
_FREE = {"dropout", "min_count", "max_length", "weights"}


@dataclass(frozen=True)
class ExampleSplit(Split):
    """What the training loop is handed, and the examples that it was made from."""

    examples: list[Example]
    features: Features

    @classmethod
    def of(
        cls, examples: list[Example], features: Features, vocabulary: Vocabulary, max_length: int
    ) -> "ExampleSplit":
        tokens = [[vocabulary.encode(c, max_length) for c in e.captions] for e in examples]
        return cls(
            tokens, lambda some: features.load([examples[i] for i in some]), examples, features
        )

    def references(self) -> list[tuple[str, ...]]:
        return [example.captions for example in self.examples]


@dataclass(frozen=True)
class Prepared:
    vocabulary: Vocabulary
    train: ExampleSplit
    val: ExampleSplit
    feature_width: int
    inputs: dict[str, Any]
    familiar: frozenset[str]
    trained_on: frozenset[str]

    def facts(self) -> dict[str, Any]:
        pictures = {example.id.removesuffix(ONE) for example in self.train.examples}
        return {"images": {"train": len(pictures), "val": len(self.val)}}


def resolve(
    recipe: Recipe, model_class: ModelClass | None = None, run: RunFolder | None = None
) -> tuple[Recipe, SavedModel | None]:
    """Fill in what a model's class or a starting model decides, and refuse a contradiction."""
    if model_class is not None:
        recipe = recipe.model_copy(update={"model": CustomSettings(name=name_of(model_class))})
    if not recipe.start_from:
        return recipe, None
    start, sections = load_model(_starting_model(recipe.start_from, run), model_class), {}
    if model_class is not None and start.recipe.model.family != "custom":
        raise CapnbError(
            f"{recipe.start_from} is a {start.recipe.model.family} model, not a "
            f"{name_of(model_class)}. Set start_from to a run of your class, or unset it."
        )
    for name in ("backbone", "text", "model"):
        inherited = getattr(start.recipe, name).model_dump()
        asked = getattr(recipe, name).model_dump(exclude_unset=True)
        if asked.get("family") == "camel" and not asked.keys() - _FREE - {"family"}:
            del asked["family"]  # only the default, which a recipe gets without naming it
        fixed = {key: asked[key] for key in asked.keys() - _FREE}
        if clash := differences(inherited, inherited | fixed):
            raise CapnbError(
                f"{recipe.start_from} brings its own {name}, which the recipe contradicts "
                f"({'; '.join(clash)}). Remove that setting, or unset start_from."
            )
        sections[name] = inherited | asked
    if not (run and run.is_of_an_earlier_release):  # which dropped the rules of decoding
        rules = start.recipe.decode.model_dump(exclude={"try_penalties"})
        sections["decode"] = rules | recipe.decode.model_dump(exclude_unset=True)
    return recipe.replace(**sections, naming=recipe.naming or start.recipe.naming), start


def _starting_model(name: str, run: RunFolder | None) -> PathLike:
    """A shipped model may have been retrained since an earlier release began a run from it. That
    run's checkpoint has every weight, and its own saved model the vocabulary and the sizes."""
    if run and run.is_of_an_earlier_release and name in shipped_models():
        resumes = run.has("model.json") and run.has("checkpoint.pt", "history.json")
        if resumes and run.start()["recipe"]["start_from"] == name:
            return run.path.absolute()
    return name


def usable(features: Features, examples: list[Example], what: str) -> list[Example]:
    readable = {example.id for example in features.examples}
    kept = [example for example in examples if example.id in readable and example.captions]
    if not kept:
        raise CapnbError(f"No image of the {what} split is readable and has a caption.")
    return kept


def prepare(
    recipe: Recipe,
    dataset: Dataset,
    start: SavedModel | None,
    runtime: Runtime,
    run: RunFolder | None = None,
) -> Prepared:
    keeps_its_split = run is not None and run.is_of_an_earlier_release
    if run and keeps_its_split:
        dataset = split_as_begun(dataset, run.path) or released_splits(dataset)[0]
    train = dataset.required_split("train", recipe.data.train_images)
    val = dataset.required_split("val", recipe.data.val_images)
    check_weights(recipe.backbone, start.backbone_digest if start else None)
    # Stored features serve many runs, so one run's precision does not decide theirs.
    extractor = runtime if recipe.data.on_the_fly else Runtime(runtime.device)
    features = extract_features(
        train + val, recipe.backbone, None, extractor, recipe.data.on_the_fly
    )
    train, val = usable(features, train, "train"), usable(features, val, "val")
    inputs = {
        "captions": captions_digest(train, val),
        "images": json_digest([features.keys[example.id] for example in train + val]),
        "backbone": weights_digest(recipe.backbone),
    }
    trained_on = marks_of(train)
    if start and start.folder:
        inputs["starting model"] = file_digest(start.folder / "weights.safetensors")
        if run and start.folder == run.path.absolute() and keeps_its_split:  # see _starting_model
            inputs["starting model"] = run.start()["inputs"]["starting model"]
        trained_on |= seen_by(start, dataset)
    val = val if keeps_its_split else unseen(val, trained_on, "val")
    captions = [caption for example in train for caption in example.captions]
    if start is None:
        vocabulary = Vocabulary.build(captions, recipe.text)
    elif recipe.train.objective == "xe":  # only cross-entropy can teach a new word
        vocabulary = start.vocabulary.extended(captions, recipe.text.min_count)
    else:
        vocabulary = start.vocabulary
    if len(vocabulary) == len(SPECIAL_TOKENS):
        raise CapnbError(f"No word occurs {recipe.text.min_count} times. Lower text.min_count.")
    familiar = start.familiar if start else frozenset()
    if recipe.naming:
        extra, features, met = teach_placeholders(train, features, recipe.naming)
        train, familiar = train + extra, familiar | met
        vocabulary = vocabulary.extended(PLACEHOLDERS, min_count=1)
    length = recipe.text.max_length
    train_split, val_split = (
        ExampleSplit.of(some, features, vocabulary, length) for some in (train, val)
    )
    _report_cut_captions(train_split, length)
    width = val_split.load([0])[0].shape[1]
    return Prepared(vocabulary, train_split, val_split, width, inputs, familiar, trained_on)


def _report_cut_captions(split: Split, max_length: int) -> None:
    ended = [caption[-1] == END for image in split.tokens for caption in image]
    if cut := ended.count(False):
        say = warn if cut > 0.1 * len(ended) else note
        say(f"text.max_length={max_length} cuts {cut:,} of {len(ended):,} training captions.")


def first_model(
    recipe: Recipe, data: Prepared, start: SavedModel | None, model_class: ModelClass | None = None
) -> SavedModel:
    torch.manual_seed(recipe.seed)
    model = build_model(recipe.model, data.feature_width, len(data.vocabulary), model_class)
    if start is not None:
        _inherit(model, start.model)
    else:
        fit_statistics(model, data.train)
    if model_class is not None:
        device = next(model.parameters()).device
        check_forward(
            model, torch.tensor(data.val.load([0])[0]).float().to(device), len(data.vocabulary)
        )
    known = data.familiar, data.trained_on, data.inputs["backbone"]
    return SavedModel(model, recipe, data.vocabulary, data.feature_width, *known)


def fit_statistics(model: CaptionModel, train: Split) -> None:
    """A model that standardizes its features measures them on up to 500 training pictures."""
    for layer in (layer for layer in model.modules() if isinstance(layer, Standardize)):
        features = np.concatenate(train.load(train.order(seed=0, epoch=0)[:500].tolist()))
        layer.fit(torch.from_numpy(features).float())


@torch.no_grad()
def _inherit(model: CaptionModel, trained: CaptionModel) -> None:
    """Copy every weight. A new word starts near the mean word, and so disturbs nothing."""
    old = trained.state_dict()
    for name, weight in model.state_dict().items():
        if weight.shape == old[name].shape:
            weight.copy_(old[name])
        else:
            known = len(old[name])
            weight[:known] = old[name]
            weight[known:] = old[name].mean(dim=0) + 0.01 * torch.randn_like(weight[known:])
