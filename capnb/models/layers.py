"""Building blocks of the Transformer."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Linear(nn.Linear):
    """`nn.Linear`, quicker for the few rows of a decoding step on a CPU.

    The BLAS library copies one operand of a product into its own layout. Computing (W xᵀ)ᵀ makes
    that the small `x` and not the large `W`.
    """

    def forward(self, x: Tensor) -> Tensor:
        rows = x.numel() // self.in_features
        if not (x.is_cpu and 4 < rows <= 64) or torch.is_grad_enabled():
            return F.linear(x, self.weight, self.bias)
        y = torch.mm(self.weight, x.reshape(rows, -1).t()).t().contiguous()
        return (y if self.bias is None else y.add_(self.bias)).view(*x.shape[:-1], -1)


class Packing:
    """Moves tokens between a padded (rows, length) layout and a flat list without padding.

    About half of a padded batch of captions is padding. Only attention needs the padded layout;
    every linear layer runs on the flat list.
    """

    def __init__(self, shape: torch.Size, places: Tensor | None = None) -> None:
        self.shape, self.places = shape, places  # no places: there is no padding

    def pad(self, x: Tensor) -> Tensor:
        if self.places is not None:
            x = x.new_zeros(self.shape.numel(), x.shape[-1]).index_copy_(0, self.places, x)
        return x.unflatten(0, self.shape)

    def pack(self, x: Tensor) -> Tensor:
        x = x.flatten(0, 1)
        return x if self.places is None else x.index_select(0, self.places)

    @classmethod
    def of(cls, real: Tensor) -> "Packing":
        return cls(real.shape, real.flatten().nonzero().squeeze(1))


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(..., length, D) → (..., heads, length, D / heads)"""
    return x.unflatten(-1, (heads, -1)).transpose(-2, -3)


def merge_heads(x: Tensor) -> Tensor:
    """(..., heads, length, D / heads) → (..., length, D)"""
    return x.transpose(-2, -3).flatten(-2)


def attention_weights(queries: Tensor, keys: Tensor, mask: Tensor | None = None) -> Tensor:
    """softmax(Q Kᵀ / √d): the weights that the fused kernel uses and never returns."""
    scores = queries @ keys.transpose(-1, -2) / math.sqrt(queries.shape[-1])
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)
    return scores.softmax(dim=-1)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """(...) positions → (..., width): sines and cosines of geometrically spaced frequencies."""
    frequencies = 10_000 ** (-torch.arange(0, width, 2, device=positions.device) / width)
    angles = positions[..., None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)[..., :width]


class AddNorm(nn.Module):
    """The end of every sub-layer: LayerNorm(x + dropout(update))."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout, self.norm = nn.Dropout(dropout), nn.LayerNorm(width)

    def forward(self, x: Tensor, update: Tensor) -> Tensor:
        return self.norm(x + self.dropout(update))


class FeedForward(nn.Module):
    def __init__(self, width: int, inner: int, dropout: float) -> None:
        super().__init__()
        self.expand, self.contract = Linear(width, inner), Linear(inner, width)
        self.add_norm = AddNorm(width, dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.add_norm(x, self.contract(self.expand(x).relu_()))
