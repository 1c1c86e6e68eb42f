"""X-LAN (Pan et al. 2020): X-Linear attention around a recurrent cell.

Shapes are those of `interface`, with H heads of width d and a joint embedding of width J.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from capnb.models.cells import Recurrence, build_cell
from capnb.models.interface import Regions, State, Tensors, masked_mean
from capnb.models.layers import merge_heads, split_heads
from capnb.models.recurrent import RecurrentModel
from capnb.settings import XlanSettings


class Embed(nn.Module):
    """Two of the paper's φ side by side: a linear layer, CELU, then a norm in each head."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.linear, self.norm = nn.Linear(width, 2 * width), nn.GroupNorm(2 * heads, 2 * width)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """(B, length, D) → two of (B, H, length, d)"""
        y = self.norm(F.celu(self.linear(x.flatten(0, 1)), alpha=1.3)).unflatten(0, x.shape[:2])
        return split_heads(y, 2 * self.heads).chunk(2, dim=1)


class XLinear(nn.Module):
    def __init__(self, width: int, heads: int, joint: int) -> None:
        super().__init__()
        self.embed_query, self.embed_regions = Embed(width, heads), Embed(width, heads)
        self.joint = nn.Linear(width // heads, joint)  # W_B
        self.spatial = nn.Linear(joint, 1, bias=False)  # w
        self.channel = nn.Linear(joint, width // heads)  # W_e

    def forward(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """(B, K, D) queries → (B, K, D), and the (B, H, K, N) spatial attention."""
        for_keys, for_values = self.embed_query(query)  # (B, H, K, d)
        # W_B (kᵢ ⊙ q) = (W_B ⊙ q) kᵢ, so the (K, N, d) products never have to be stored.
        folded = (for_keys[..., None, :] * self.joint.weight).flatten(2, 3)  # (B, H, K·J, d)
        joint = (folded @ keys.mT).unflatten(2, (query.shape[1], -1))  # (B, H, K, J, N)
        joint = (joint + self.joint.bias[:, None]).relu_()  # Bᵢ
        scores = (joint * self.spatial.weight.mT).sum(dim=-2)  # w · Bᵢ
        if mask is None:
            pooled = joint.mean(dim=-1)
        else:
            real = mask[:, None, None]  # (B, 1, 1, N)
            scores = scores.masked_fill(~real, -torch.inf)
            pooled = (joint * real[..., None, :]).sum(dim=-1) / real.sum(dim=-1, keepdim=True)
        beta, gamma = scores.softmax(dim=-1), self.channel(pooled).sigmoid()  # where, and what
        return merge_heads(gamma * for_values * (beta @ values)), beta


class EncoderBlock(nn.Module):
    def __init__(self, s: XlanSettings) -> None:
        super().__init__()
        self.attention = XLinear(s.width, s.heads, s.bilinear)
        self.from_query = nn.Linear(s.width, s.width, bias=False)  # the two halves of W [q; vᵢ]
        self.from_region = nn.Linear(s.width, s.width)
        self.dropout, self.norm = nn.Dropout(s.dropout), nn.LayerNorm(s.width)

    def forward(self, query: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        query, _ = self.attention(query, *self.attention.embed_regions(v), mask)  # (B, 1, D)
        update = (self.from_query(query) + self.from_region(v)).relu_()
        return query, self.norm(v + self.dropout(update))


class Xlan(RecurrentModel):
    def __init__(self, settings: XlanSettings, feature_width: int, vocabulary_size: int) -> None:
        super().__init__(settings, vocabulary_size)
        self.settings = s = settings
        self.read = nn.Sequential(
            nn.Linear(feature_width, s.width), nn.CELU(1.3), nn.Dropout(s.dropout)
        )
        self.encoder = nn.ModuleList(EncoderBlock(s) for _ in range(s.encoder_layers))
        self.summarise = _linear_norm((s.encoder_layers + 1) * s.width, s.width)
        self.cell = build_cell(s.cell, s.embedding, s.width)
        # The cell's input is [word; g + c]. This is the second half of its input weights.
        self.read_context = nn.Linear(s.width, self.cell.read.out_features, bias=False)
        self.attention = XLinear(s.width, s.heads, s.bilinear)
        self.merge = _linear_norm(2 * s.width, s.width)
        self.gate = nn.Linear(2 * s.width, 2 * s.width)

    def encode(self, regions: Regions) -> State:
        v = self.read(regions.features)  # (B, N, D)
        queries = [masked_mean(v, regions.mask)[:, None]]  # q₀
        for block in self.encoder:
            query, v = block(queries[-1], v, regions.mask)
            queries.append(query)
        keys, values = self.attention.embed_regions(v)
        state = {"keys": keys.contiguous(), "values": values.contiguous()}
        state["global"] = self.summarise(torch.cat(queries, dim=-1))  # g, (B, 1, D)
        return State(state if regions.mask is None else state | {"mask": regions.mask})

    def begin(self, state: State) -> Tensors:
        g = state.per_image["global"][:, 0]
        return {"hidden": g.new_zeros(len(g), self.cell.state_width), "output": torch.zeros_like(g)}

    def advance(self, recur: Recurrence, state: State, word: Tensor) -> tuple[State, Tensors]:
        image, last = state.per_image, state.per_caption
        context = self.read_context(image["global"] + self.dropout(last["output"]))
        h, hidden = recur(word + context, last["hidden"])  # hₜ = cell([wₜ; g + cₜ₋₁], hₜ₋₁)
        seen, beta = self.attention(h, image["keys"], image["values"], image.get("mask"))
        a = self.merge(torch.cat([h, seen], dim=-1))  # aₜ
        c = F.glu(self.gate(torch.cat([a, h], dim=-1)))  # cₜ
        maps = {"attention": beta.detach().mean(dim=1)[:, :, None, None]}  # one layer, one level
        return State(image, {"hidden": hidden, "output": c}), maps


def _linear_norm(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs))
