"""Small features for the long studies: SigLIP's, pooled to 4 × 4 cells of 384 principal components.

They keep 89% of the pooled features' variance. Stored in 8 bits, all of coco6k takes 32 MB, so
`runs/compact-features.npz` can be made on one machine and copied to another that has no pictures.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from capnb import Dataset, load_recipe
from capnb.features import extract_features
from capnb.files import exclusive
from capnb.settings import BackboneSettings
from experiments.plan import RUNS

FOLDER, PACKED = RUNS / "compact-features", RUNS / "compact-features.npz"
RECIPES = ("camel-study-xe", "camel-study", "show-tell-study", "search-study")  # that read them
GRID, COMPONENTS = 4, 384
SIGLIP_GRID, SIGLIP_WIDTH = 7, 768  # as the default model's features are stored
RANGE = 5  # the 8 bits of a component span this many standard deviations on each side of 0


def make(dataset: Dataset) -> None:
    """Write the folder that the studies' recipes import, unless it is there."""
    RUNS.mkdir(exist_ok=True)
    with exclusive(RUNS, ".compact-lock", on_wait=lambda _: None):
        if not PACKED.exists():
            compress(dataset)
        if not FOLDER.exists():
            unpack()
        # Importing them now spares the runs that start together from each doing it.
        imported = BackboneSettings(library="imported", name="compact-siglip", weights=str(FOLDER))
        extract_features(dataset.examples, imported)


def compress(dataset: Dataset) -> None:
    examples = dataset.examples
    features = extract_features(examples, load_recipe("camel-coco6k-xe").backbone)
    cells = torch.stack([pooled(array) for array in features.load(examples)])  # (images, 16, 768)
    training = cells[[example.split == "train" for example in examples]].flatten(0, 1)
    variances, directions = torch.linalg.eigh(training.T.cov())  # the largest come last
    components = (cells - training.mean(dim=0)) @ directions[:, -COMPONENTS:]
    step = variances[-COMPONENTS:].sqrt() * RANGE / 127
    rounded = (components / step).round().clamp(-127, 127).to(torch.int8)
    ids = [example.id for example in examples]
    np.savez_compressed(PACKED, ids=ids, rounded=rounded.numpy(), step=step.numpy())


def pooled(features: np.ndarray) -> Tensor:
    """(49, 768 and the picture's summary) → (16, 768)"""
    grid = torch.tensor(features[:, :SIGLIP_WIDTH]).float().T.unflatten(1, (SIGLIP_GRID, -1))
    return F.adaptive_avg_pool2d(grid, GRID).flatten(1).T


def unpack() -> None:
    partial = FOLDER.with_suffix(".partial")
    partial.mkdir(exist_ok=True)
    with np.load(PACKED) as packed:
        for id, regions in zip(packed["ids"], packed["rounded"] * packed["step"], strict=True):
            np.savez(partial / f"{id}.npz", feat=regions)
    partial.rename(FOLDER)
