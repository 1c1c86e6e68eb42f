"""What every captioner offers, so that there is one beam search and one training loop.

Shapes: B images, K captions of each, N regions, T tokens, D model width, V vocabulary size.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from capnb.data.vocabulary import PAD, START

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Regions:
    """A batch of images, each as a set of feature vectors."""

    features: Tensor  # (B, N, feature width)
    mask: Tensor | None = None  # (B, N), False at padding; None when every region is real

    @classmethod
    def stack(cls, images: Sequence[np.ndarray]) -> "Regions":
        """From a (regions, width) array for each image."""
        counts = torch.tensor([len(image) for image in images])
        padded = np.zeros((len(images), int(counts.max()), images[0].shape[1]), images[0].dtype)
        for row, image in zip(padded, images, strict=True):
            row[: len(image)] = image
        mask = torch.arange(padded.shape[1]) < counts[:, None]
        return cls(torch.from_numpy(padded), None if mask.all() else mask)

    def to(self, device: torch.device) -> "Regions":
        mask = None if self.mask is None else self.mask.to(device, non_blocking=True)
        return Regions(self.features.to(device, non_blocking=True).float(), mask)


@dataclass(frozen=True)
class State:
    """All that a model needs in order to write the next token. Models keep nothing themselves."""

    per_image: Tensors  # (B, ...): computed once, shared by all of an image's captions
    per_caption: Tensors = field(default_factory=dict)  # (B, K, ...): empty before the first step

    @property
    def images(self) -> int:
        return len(next(iter(self.per_image.values())))

    @property
    def device(self) -> torch.device:
        return next(iter(self.per_image.values())).device

    def follow(self, parents: Tensor) -> "State":
        """Caption k of image b now continues that image's caption `parents[b, k]`."""
        images = torch.arange(len(parents), device=parents.device)[:, None]
        return State(self.per_image, {k: v[images, parents] for k, v in self.per_caption.items()})

    def keep(self, images: Tensor) -> "State":
        """The state of some of the images."""
        return State(
            {name: value[images] for name, value in self.per_image.items()},
            {name: value[images] for name, value in self.per_caption.items()},
        )


@dataclass(frozen=True)
class Step:
    logits: Tensor  # (B, K, V)
    state: State
    maps: Tensors = field(default_factory=dict)  # (B, K, ...): attention, when it was asked for


class CaptionModel(nn.Module, ABC):
    @abstractmethod
    def encode(self, regions: Regions) -> State:
        """Read each image once, however many captions will be written or scored for it."""

    @abstractmethod
    def logits(self, state: State, captions: Tensor, only: Tensor | None = None) -> Tensor:
        """Teacher forcing: (B, K, T) captions → (tokens, V), a row for each of
        `captions[captions != PAD]`, predicted from the tokens before it.

        `only`, a (B, K, T) mask, asks for just some of those rows.
        """

    @abstractmethod
    def step(self, state: State, tokens: Tensor, maps: bool = False) -> Step:
        """Read one more token of each caption, (B, K), and predict the one after it."""


def shift_right(captions: Tensor) -> Tensor:
    """The inputs that predict `captions`: START, then each token but the last."""
    return torch.cat([torch.full_like(captions[..., :1], START), captions[..., :-1]], dim=-1)


def real_tokens(captions: Tensor) -> Tensor:
    return captions != PAD


def masked_mean(x: Tensor, mask: Tensor | None) -> Tensor:
    """(B, N, D) → (B, D), over the real regions."""
    if mask is None:
        return x.mean(dim=1)
    return (x * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)
