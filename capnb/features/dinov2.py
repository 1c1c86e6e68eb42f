"""DINOv2's forward pass, on the published weights.

Importing `transformers` takes longer than everything else in `capnb caption` together, so the
default backbone runs without it. A test holds the result equal to `transformers.Dinov2Model`.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from capnb.files import read_json


class Dinov2(nn.Module):
    def __init__(self, folder: Path, image_size: int) -> None:
        super().__init__()
        config = read_json(folder / "config.json")
        self.width, self.patch = config["hidden_size"], config["patch_size"]
        self.layers, self.heads = config["num_hidden_layers"], config["num_attention_heads"]
        self.epsilon = config["layer_norm_eps"]
        self.side = image_size // self.patch
        weights = load_file(folder / "model.safetensors")
        weights["positions"] = self._resized(weights.pop("embeddings.position_embeddings"))
        for name, weight in weights.items():
            self.register_buffer(name.replace(".", "_"), weight.float())

    def _resized(self, positions: Tensor) -> Tensor:
        """The position table was trained for one grid; stretch it to ours."""
        trained = round((positions.shape[1] - 1) ** 0.5)
        grid = positions[:, 1:].float().unflatten(1, (trained, trained)).permute(0, 3, 1, 2)
        grid = F.interpolate(grid, size=self.side, mode="bicubic")
        return torch.cat([positions[:, :1], grid.flatten(2).transpose(1, 2)], dim=1)

    def _pair(self, name: str) -> tuple[Tensor, Tensor]:
        return self.get_buffer(f"{name}_weight"), self.get_buffer(f"{name}_bias")

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, (self.width,), *self._pair(name), self.epsilon)

    def _block(self, x: Tensor, layer: str) -> Tensor:
        y = self._norm(x, f"{layer}_norm1")
        q, k, v = (
            F.linear(y, *self._pair(f"{layer}_attention_attention_{part}"))
            .unflatten(-1, (self.heads, -1))
            .transpose(1, 2)
            for part in ("query", "key", "value")
        )
        y = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        y = F.linear(y, *self._pair(f"{layer}_attention_output_dense"))
        x = x.addcmul(y, self.get_buffer(f"{layer}_layer_scale1_lambda1"))
        y = F.gelu(F.linear(self._norm(x, f"{layer}_norm2"), *self._pair(f"{layer}_mlp_fc1")))
        y = F.linear(y, *self._pair(f"{layer}_mlp_fc2"))
        return x.addcmul(y, self.get_buffer(f"{layer}_layer_scale2_lambda1"))

    def forward(self, pixels: Tensor) -> Tensor:
        """(B, 3, S, S) → (B, width, S / patch, S / patch): the last tokens, without CLS."""
        x = F.conv2d(pixels, *self._pair("embeddings_patch_embeddings_projection"), self.patch)
        summary = self.get_buffer("embeddings_cls_token").expand(len(x), -1, -1)
        x = torch.cat([summary, x.flatten(2).transpose(1, 2)], dim=1) + self.get_buffer("positions")
        for layer in range(self.layers):
            x = self._block(x, f"encoder_layer_{layer}")
        patches = self._norm(x, "layernorm")[:, 1:]
        return patches.transpose(1, 2).unflatten(2, (self.side, self.side))
