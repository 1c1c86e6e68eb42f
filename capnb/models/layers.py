"""Building blocks of the Transformer."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")


class Linear(nn.Linear):
    """`nn.Linear`, quicker for the few rows of a decoding step on a CPU.

    The default BLAS library first copies the whole weight matrix into its own layout, which a few
    rows never repay. oneDNN, which PyTorch also carries, reads it where it lies.
    """

    def forward(self, x: Tensor) -> Tensor:
        worth_it = 4 < x.numel() // self.in_features <= 64 and self.weight.numel() >= 2**18
        plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if _HAS_ONEDNN and worth_it and plain and not torch.is_grad_enabled():
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return F.linear(x, self.weight, self.bias)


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
