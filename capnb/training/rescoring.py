"""Scoring a model's own captions again, this time with a gradient."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from capnb.data.vocabulary import NEVER_WRITTEN
from capnb.models import CaptionModel, State
from capnb.models.interface import real_tokens, shift_right


@dataclass(frozen=True)
class Rescored:
    captions: Tensor  # (B, K, T)
    logits: Tensor  # (distinct prefixes, V)
    rows: Tensor  # (B, K, T): the row of `logits` that predicts each token

    def as_sampled(self) -> "Rescored":
        """Sampling never draws the unknown token. If the loss counted it as possible, every
        negative advantage would push probability into it, and nothing would push it back."""
        unwritten = torch.arange(NEVER_WRITTEN, device=self.logits.device)
        return replace(self, logits=self.logits.index_fill(1, unwritten, -torch.inf))


def rescore(model: CaptionModel, state: State, captions: Tensor) -> Rescored:
    """Beams mostly begin alike, and equal prefixes have equal logits. So the output layer, which
    is most of the decoder's cost, runs once for each distinct prefix."""
    inputs, real = shift_right(captions), real_tokens(captions)
    alike = (inputs[:, :, None] == inputs[:, None]).cumprod(dim=-1)  # (B, K, K, T)
    first = alike.argmax(dim=2)  # (B, K, T): the first caption with this prefix
    is_first = real & (alike.cumsum(dim=2).diagonal(dim1=1, dim2=2).mT == 1)
    rows = (is_first.flatten().cumsum(0).view_as(captions) - 1).gather(1, first)
    return Rescored(captions, model.logits(state, captions, only=is_first).float(), rows)
