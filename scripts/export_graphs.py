"""A captioner as ONNX graphs. Each is a small module around the package's own networks.

Shapes: N regions of F features, K captions of t tokens so far, D model width, V vocabulary size.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from capnb import Captioner
from capnb.features.names import SCALE, SEEN
from capnb.models import Regions, State

BLOCK = 64  # how many 8-bit weights share a scale


class Graph(nn.Module):
    inputs: dict[str, Tensor]  # an example of each argument of `forward`
    outputs: tuple[str, ...]
    varying: dict[str, tuple[int, ...]] = {}  # the inputs' axes whose length changes between calls
    bits = 16  # for each weight. The captioner's are saved with 16, so they lose nothing


class Backbone(Graph):
    outputs, bits = ("features",), 8

    def __init__(self, captioner: Captioner) -> None:
        super().__init__()
        settings, prepare = captioner.recipe.backbone, captioner.backbone.prepare
        self.network, self.grid = captioner.backbone.network, settings.grid
        self.mean, self.std = (nn.Buffer(torch.tensor(x)) for x in (prepare.mean, prepare.std))
        self.inputs = {"pixels": torch.zeros(settings.image_size, settings.image_size, 4)}

    def forward(self, pixels: Tensor) -> Tensor:
        """(S, S, 4) pixels from 0 to 255, as a canvas holds them → (N, F)"""
        scaled = (pixels[..., :3] / 255 - self.mean) / self.std
        found = self.network(scaled.permute(2, 0, 1)[None])  # (1, F, h, w)
        return F.adaptive_avg_pool2d(found, self.grid)[0].flatten(1).T


class Namer(Graph):
    outputs, bits = ("asking", "number", "is_new", "seen"), 8

    def __init__(self, captioner: Captioner, features: Tensor) -> None:
        super().__init__()
        names, self.confidence = captioner.names, captioner.recipe.naming.confidence
        new = [name.singular not in captioner.familiar for name in names.names]
        self.embeddings = nn.Buffer(torch.from_numpy(names.embeddings))
        self.frequencies = nn.Buffer(torch.tensor([name.frequency for name in names.names]))
        self.new, self.scale = nn.Buffer(torch.tensor(new).float()), SCALE
        self.inputs = {"features": features}

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        """`Names.best_new`, `ask` and `in_picture`, which are NumPy's and cannot be exported."""
        width = self.embeddings.shape[1]
        cosines = F.linear(features[:1, -width:], self.embeddings)[0]  # (names,)
        chances = (self.scale * cosines + self.frequencies).softmax(dim=0)
        number = chances.argmax(dim=0, keepdim=True)
        is_new = self.new[number] * (chances * self.new).sum() > self.confidence
        request = F.pad(self.embeddings[number], (features.shape[1] - width, 0))
        return features + request, number.int(), is_new, chances.topk(SEEN).indices.int()


class Encoder(Graph):
    outputs = ("image",)

    def __init__(self, captioner: Captioner, features: Tensor) -> None:
        super().__init__()
        self.model, self.inputs = captioner.model, {"features": features}

    def forward(self, features: Tensor) -> Tensor:
        """(N, F) → (decoder layers, encoder levels, N, 2 D): the keys and values that words read"""
        return torch.cat([*self.model.encode(Regions(features[None])).per_image.values()])


class Decoder(Graph):
    outputs = ("log_probs", "attention", "next_cache")
    varying = {"tokens": (0,), "cache": (0, 1)}

    def __init__(self, captioner: Captioner, image: Tensor) -> None:
        super().__init__()
        self.model = captioner.model
        cache = torch.zeros(3, 5, len(image), image.shape[-1])
        self.inputs = {"image": image, "tokens": torch.zeros(3, dtype=torch.int32), "cache": cache}

    def forward(self, image: Tensor, tokens: Tensor, cache: Tensor) -> tuple[Tensor, ...]:
        """(K,) tokens and their (K, t, layers, 2 D) past → (K, V), (K, N), (K, t + 1, ...)"""
        state = State(
            {f"image{i}": layer[None] for i, layer in enumerate(image)},
            {f"words{i}": layer[None] for i, layer in enumerate(cache.unbind(dim=2))},
        )
        step = self.model.step(state, tokens[None], maps=True)
        attention = step.maps["attention"][0].mean(dim=(1, 2))  # over layers and levels
        cache = torch.stack([*step.state.per_caption.values()], dim=3)[0]
        return step.logits[0].log_softmax(dim=-1), attention, cache


@torch.no_grad()
def graphs(captioner: Captioner, feature_width: int) -> dict[str, Graph]:
    features = torch.zeros(captioner.recipe.backbone.grid**2, feature_width)
    encoder = Encoder(captioner, features).eval()
    namer = {"namer": Namer(captioner, features)} if captioner.names else {}
    decoder = Decoder(captioner, encoder(features))
    return {"backbone": Backbone(captioner), **namer, "encoder": encoder, "decoder": decoder}


def to_onnx(graph: Graph) -> bytes:
    any_length = torch.export.Dim.DYNAMIC
    shapes = [dict.fromkeys(graph.varying.get(name, ()), any_length) for name in graph.inputs]
    model = torch.onnx.export(
        graph.eval(),
        tuple(graph.inputs.values()),
        input_names=[*graph.inputs],
        output_names=graph.outputs,
        dynamic_shapes=shapes,
        opset_version=21,
        verbose=False,
    ).model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # tracebacks, with the paths of the machine that exported it
    shrink(model.graph, graph.bits)
    return model.SerializeToString()


def shrink(graph: Any, bits: int) -> None:
    """Store each large matrix in fewer bits, behind a node that turns it back into float32."""
    from onnx import TensorProto, helper, numpy_helper

    multiplied = {node.input[1] for node in graph.node if node.op_type == "MatMul"}
    for tensor in [t for t in graph.initializer if np.prod(t.dims) > 4096 and len(t.dims) > 1]:
        name, weights = tensor.name, numpy_helper.to_array(tensor)
        axis = 0 if name in multiplied else 1  # the one that runs over the layer's inputs
        # Small matrices would save little, and the first layer's errors would pass through all.
        if bits == 8 and weights.size > 2**18 and weights.shape[axis] % BLOCK == 0:
            small, scales = quantize(weights, axis)
            graph.initializer.append(numpy_helper.from_array(scales, f"{name}.scales"))
            inputs = [f"{name}.small", f"{name}.scales"]
            node = helper.make_node("DequantizeLinear", inputs, [name], axis=axis, block_size=BLOCK)
        else:
            small = weights.astype(np.float16)
            node = helper.make_node("Cast", [f"{name}.small"], [name], to=TensorProto.FLOAT)
        tensor.CopyFrom(numpy_helper.from_array(small, f"{name}.small"))
        graph.node.insert(0, node)


def quantize(weights: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers from −127 to 127, and a scale for each block of them along `axis`."""
    blocks = torch.tensor(weights).unflatten(axis, (-1, BLOCK))
    scales = blocks.abs().amax(dim=axis + 1, keepdim=True).clamp(min=1e-12) / 127
    scales = scales.bfloat16().float()  # half of each scale's bytes are now zeros, for gzip to drop
    small = (blocks / scales).round().clamp(-127, 127).to(torch.int8)
    return small.flatten(axis, axis + 1).numpy(), scales.squeeze(axis + 1).numpy()
