"""CaMEL's network: a Transformer with memory slots in its encoder and a mesh in its decoder.

Shapes are those of `interface`, with H heads of width d, M memory slots and L encoder layers.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from capnb.models.interface import (
    CaptionModel,
    Regions,
    State,
    Step,
    Tensors,
    real_tokens,
    shift_right,
)
from capnb.models.layers import (
    AddNorm,
    FeedForward,
    Linear,
    Packing,
    attention_weights,
    merge_heads,
    sinusoids,
    split_heads,
)
from capnb.settings import CamelSettings


class MemoryAttention(nn.Module):
    """Self-attention among regions, with M learned keys and values beside the image's own."""

    def __init__(self, width: int, heads: int, slots: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.slots = heads, slots
        self.project, self.mix = Linear(width, 3 * width), Linear(width, width)
        self.memory_keys = nn.Parameter(torch.randn(slots, width) * (heads / width) ** 0.5)
        self.memory_values = nn.Parameter(torch.randn(slots, width) * max(slots, 1) ** -0.5)
        self.add_norm = AddNorm(width, dropout)

    def heads_of(
        self, x: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        q, k, v = self.project(x).chunk(3, dim=-1)  # each (B, N, D)
        k = torch.cat([k, self.memory_keys.expand(len(x), -1, -1)], dim=1)  # (B, N + M, D)
        v = torch.cat([v, self.memory_values.expand(len(x), -1, -1)], dim=1)
        if mask is not None:  # memory is never padding
            mask = F.pad(mask, (0, self.slots), value=True)[:, None, None]
        q, k, v = (split_heads(part, self.heads) for part in (q, k, v))
        return q, k, v, mask

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        attended = F.scaled_dot_product_attention(*self.heads_of(x, mask))  # (B, H, N, d)
        return self.add_norm(x, self.mix(merge_heads(attended)))

    def memory_share(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """(B, N): the part of each region's attention that goes to memory."""
        q, k, _, mask = self.heads_of(x, mask)
        return attention_weights(q, k, mask)[..., x.shape[1] :].sum(dim=-1).mean(dim=1)


class EncoderLayer(nn.Module):
    def __init__(self, s: CamelSettings) -> None:
        super().__init__()
        self.attention = MemoryAttention(s.width, s.heads, s.memory_slots, s.dropout)
        self.feed_forward = FeedForward(s.width, s.feed_forward, s.dropout)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self.feed_forward(self.attention(x, mask))


class CausalAttention(nn.Module):
    """Self-attention in which each token sees itself and the tokens before it."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.project, self.mix = Linear(width, 3 * width), Linear(width, width)
        self.add_norm = AddNorm(width, dropout)

    def forward(self, y: Tensor, by_caption: Packing) -> Tensor:
        """All positions at once. y is (tokens, D)."""
        q, k, v = split_heads(by_caption.pad(self.project(y)), 3 * self.heads).chunk(3, dim=1)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)  # (B·K, H, T, d)
        return self.add_norm(y, self.mix(by_caption.pack(merge_heads(attended))))

    def step(self, y: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor]:
        """One new position. y is (B, K, D); `past`, (B, K, t, 2 D), is the key-value cache."""
        q, new = self.project(y)[:, :, None].tensor_split([y.shape[-1]], dim=-1)
        cache = new if past is None else torch.cat([past, new], dim=2)
        k, v = split_heads(cache.flatten(0, 1), 2 * self.heads).chunk(2, dim=1)
        attended = F.scaled_dot_product_attention(split_heads(q.flatten(0, 1), self.heads), k, v)
        return self.add_norm(y, self.mix(attended.reshape(y.shape))), cache


class MeshedAttention(nn.Module):
    """Cross-attention from words to each encoder level, mixed by learned gates.

    Without the mesh there is one level, the encoder's last, and no gate.
    """

    def __init__(self, width: int, heads: int, gates: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key_value = Linear(width, width), Linear(width, 2 * width)
        self.mix, self.add_norm = Linear(width, width), AddNorm(width, dropout)
        self.gates = nn.ModuleList(Linear(2 * width, width) for _ in range(gates))

    def remember(self, levels: Tensor) -> Tensor:
        """(B, L, N, D) → (B, L, 2 H, N, d): an image's keys and values, for all its captions."""
        return split_heads(self.key_value(levels), 2 * self.heads).contiguous()

    def forward(
        self, y: Tensor, image: Tensor, mask: Tensor | None, by_image: Packing
    ) -> tuple[Tensor, list[Tensor]]:
        """y is (tokens, D). All the tokens of one image's captions are queries of that image."""
        q = split_heads(by_image.pad(self.query(y)), self.heads)  # (B, H, tokens per image, d)
        contexts = []
        for level in image.unbind(dim=1):
            k, v = level.chunk(2, dim=1)
            attended = F.scaled_dot_product_attention(q, k, v, mask)
            contexts.append(self.add_norm(y, self.mix(by_image.pack(merge_heads(attended)))))  # Cᵢ
        if not self.gates:
            return contexts[0], []
        alphas = [  # αᵢ = σ(Wᵢ [Y; Cᵢ] + bᵢ)
            gate(torch.cat([y, c], dim=-1)).sigmoid()
            for gate, c in zip(self.gates, contexts, strict=True)
        ]
        mixed = torch.stack([alpha * c for alpha, c in zip(alphas, contexts, strict=True)]).sum(0)
        return mixed / math.sqrt(len(contexts)), alphas

    def weights(self, y: Tensor, image: Tensor, mask: Tensor | None) -> Tensor:
        """(B, K, D) → (B, K, L, N): attention over regions, averaged over heads."""
        q = split_heads(self.query(y), self.heads)[:, None]
        mask = None if mask is None else mask[:, None]
        return attention_weights(q, image[:, :, : self.heads], mask).mean(dim=2).transpose(1, 2)


class DecoderLayer(nn.Module):
    def __init__(self, s: CamelSettings) -> None:
        super().__init__()
        self.words = CausalAttention(s.width, s.heads, s.dropout)
        self.image = MeshedAttention(s.width, s.heads, s.encoder_layers * s.mesh, s.dropout)
        self.feed_forward = FeedForward(s.width, s.feed_forward, s.dropout)


class Camel(CaptionModel):
    def __init__(self, settings: CamelSettings, feature_width: int, vocabulary_size: int) -> None:
        super().__init__()
        self.settings = s = settings
        self.read = nn.Sequential(
            Linear(feature_width, s.width), nn.ReLU(), nn.Dropout(s.dropout), nn.LayerNorm(s.width)
        )
        self.encoder = nn.ModuleList(EncoderLayer(s) for _ in range(s.encoder_layers))
        self.decoder = nn.ModuleList(DecoderLayer(s) for _ in range(s.decoder_layers))
        self.embedding = nn.Embedding(vocabulary_size, s.width)
        self.output = Linear(s.width, vocabulary_size, bias=False)
        self.dropout = nn.Dropout(s.dropout)
        nn.init.normal_(self.embedding.weight, std=s.width**-0.5)
        if s.tie_embeddings:
            self.output.weight = self.embedding.weight

    def encode(self, regions: Regions) -> State:
        x, levels = self.read(regions.features), []
        for layer in self.encoder:
            x = layer(x, regions.mask)
            levels.append(x)
        visible = torch.stack(levels if self.settings.mesh else levels[-1:], dim=1)  # (B, L, N, D)
        state = {f"image{i}": layer.image.remember(visible) for i, layer in self._layers()}
        if regions.mask is not None:
            state["mask"] = regions.mask[:, None, None]
        return State(state)

    def logits(self, state: State, captions: Tensor, only: Tensor | None = None) -> Tensor:
        real = real_tokens(captions)  # (B, K, T)
        counts = real.sum(dim=(1, 2))
        by_caption = Packing.of(real.flatten(0, 1))
        by_image = Packing.of(torch.arange(int(counts.max()), device=real.device) < counts[:, None])
        positions = torch.arange(real.shape[-1], device=real.device).expand_as(real)
        y = self._embed(shift_right(captions)[real], positions[real])  # (tokens, D)
        for i, layer in self._layers():
            y = layer.words(y, by_caption)
            y, _ = layer.image(
                y, state.per_image[f"image{i}"], state.per_image.get("mask"), by_image
            )
            y = layer.feed_forward(y)
        return self.output(y if only is None else y[only[real]])

    def step(self, state: State, tokens: Tensor, maps: bool = False) -> Step:
        past, mask = state.per_caption, state.per_image.get("mask")
        position = past["words0"].shape[2] if past else 0
        y = self._embed(tokens, torch.full_like(tokens[:1, :1], position))  # (B, K, D)
        by_image = Packing(tokens.shape)
        caches: Tensors = {}
        weights, gates = [], []
        for i, layer in self._layers():
            image = state.per_image[f"image{i}"]
            y, caches[f"words{i}"] = layer.words.step(y, past.get(f"words{i}"))
            mixed, alphas = layer.image(y.flatten(0, 1), image, mask, by_image)
            if maps:
                weights.append(layer.image.weights(y, image, mask))
                alphas = alphas or [torch.ones_like(mixed)]
                gates.append(torch.stack(alphas, dim=1).mean(dim=-1).unflatten(0, tokens.shape))
            y = layer.feed_forward(mixed.view_as(y))
        seen = (
            {"attention": torch.stack(weights, 2), "gates": torch.stack(gates, 2)} if maps else {}
        )
        return Step(self.output(y), State(state.per_image, caches), seen)

    def memory_share(self, regions: Regions) -> Tensor:
        """(B, L, N): the part of each region's attention that goes to each layer's memory."""
        x, shares = self.read(regions.features), []
        for layer in self.encoder:
            assert isinstance(layer, EncoderLayer)
            shares.append(layer.attention.memory_share(x, regions.mask))
            x = layer(x, regions.mask)
        return torch.stack(shares, dim=1)

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        width = self.settings.width
        return self.dropout(self.embedding(tokens) * math.sqrt(width) + sinusoids(positions, width))

    def _layers(self) -> list[tuple[int, DecoderLayer]]:
        return list(enumerate(self.decoder))  # type: ignore[arg-type]
