"""A captioner as ONNX graphs. Each is a small module around the package's own networks.

Shapes: N regions of F features, K captions of t tokens so far, D model width, V vocabulary size.
An open vocabulary adds a shortlist of S names, and embeddings of width E, compressed to width C.
"""

import copy
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from capnb import Captioner
from capnb.models import CaptionModel, OpenVocabulary, Regions, State
from capnb.models.interface import Step, Tensors

BLOCK = 64  # how many 8-bit weights share a scale


class Graph(nn.Module):
    inputs: dict[str, Tensor]  # an example of each argument of `forward`
    outputs: tuple[str, ...]
    varying: dict[str, tuple[int, ...]] = {}  # the inputs' axes whose length changes between calls
    bits = 16  # for each weight. The captioner's are saved with 16, so they lose nothing
    name_embeddings: np.ndarray | None = None  # (V, E), if the graph holds them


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


class Encoder(Graph):
    outputs: tuple[str, ...] = ("image",)

    def __init__(self, model: CaptionModel, features: Tensor) -> None:
        super().__init__()
        self.model, self.inputs = model, {"features": features}

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        return (self.image_of(self.model.encode(Regions(features[None]))),)

    def image_of(self, state: State) -> Tensor:
        """(decoder layers, encoder levels, N, 2 D): the keys and values that words attend to."""
        layers = [layer for name, layer in state.per_image.items() if name.startswith("image")]
        return torch.cat(layers)


class NamingEncoder(Encoder):
    """The encoder of an open vocabulary, which also gives what its output layer needs."""

    outputs = ("image", "shortlist", "evidence", "picture")

    def __init__(self, model: OpenVocabulary, features: Tensor) -> None:
        super().__init__(model, features)
        self.name_embeddings = model.embeddings.numpy()

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        """(N, F) → the image, (1, S) tokens, likeliest first, their (1, S) evidence, and (1, C)"""
        state = self.model.encode(Regions(features[None]))
        seen = state.per_image
        return self.image_of(state), seen["shortlist"].int(), seen["evidence"], seen["picture"]


class Decoder(Graph):
    outputs: tuple[str, ...] = ("log_probs", "attention", "next_cache")
    varying = {"tokens": (0,), "cache": (0, 1)}

    def __init__(self, model: CaptionModel, encoded: Tensors) -> None:
        super().__init__()
        self.model, image = model, encoded["image"]
        tokens = torch.zeros(3, dtype=torch.int32)
        cache = torch.zeros(3, 5, len(image), image.shape[-1])
        self.inputs = {"tokens": tokens, "cache": cache} | encoded

    def forward(self, tokens: Tensor, cache: Tensor, image: Tensor) -> tuple[Tensor, ...]:
        """(K,) tokens and their (K, t, layers, 2 D) past → (K, V), (K, N), (K, t + 1, ...)"""
        step = self.model.step(self.state_of(cache, image), tokens[None], maps=True)
        return self.outputs_of(step)

    def state_of(self, cache: Tensor, image: Tensor) -> State:
        return State(
            {f"image{i}": layer[None] for i, layer in enumerate(image)},
            {f"words{i}": layer[None] for i, layer in enumerate(cache.unbind(dim=2))},
        )

    def outputs_of(self, step: Step) -> tuple[Tensor, ...]:
        attention = step.maps["attention"][0].mean(dim=(1, 2))  # over layers and levels
        past = step.state.per_caption
        layers = [layer for name, layer in past.items() if name.startswith("words")]
        return step.logits[0].log_softmax(dim=-1), attention, torch.stack(layers, dim=3)[0]


class NamingDecoder(Decoder):
    """The decoder of an open vocabulary, with its guidance as an input for the page's slider."""

    outputs = (*Decoder.outputs, "next_said")
    varying = Decoder.varying | {"said": (0,)}

    def __init__(self, model: OpenVocabulary, encoded: Tensors) -> None:
        super().__init__(model, encoded)
        said = torch.zeros(len(self.inputs["tokens"]), encoded["shortlist"].shape[1])
        self.inputs |= {"said": said, "guidance": torch.zeros(1)}
        # Only training hides names, so the encoder need not send its mask of them.
        self.hidden = nn.Buffer(torch.zeros(1, model.words.num_embeddings, dtype=torch.bool))

    def forward(
        self,
        tokens: Tensor,
        cache: Tensor,
        image: Tensor,
        shortlist: Tensor,
        evidence: Tensor,
        picture: Tensor,
        said: Tensor,
        guidance: Tensor,
    ) -> tuple[Tensor, ...]:
        """`said`, (K, S), starts as zeros, and goes from step to step as the cache does."""
        plain = self.state_of(cache, image)
        seen = {
            "shortlist": shortlist.long(),
            "evidence": evidence,
            "picture": picture,
            "hidden": self.hidden,
        }
        state = State(plain.per_image | seen, plain.per_caption | {"said": said[None]})
        # A shallow copy shares the weights, and leaves the captioner's own guidance as it was.
        model = copy.copy(self.model)
        model.guidance = guidance
        # The output layer indexes its tables by the tokens, which in ONNX takes 64 bits.
        step = model.step(state, tokens[None].long(), maps=True)
        return *self.outputs_of(step), step.state.per_caption["said"][0]


@torch.no_grad()
def encoder_and_decoder(model: CaptionModel, features: Tensor) -> dict[str, Graph]:
    """`features`, (N, F), are an example of a picture's."""
    has_names = isinstance(model, OpenVocabulary)
    encoder = (NamingEncoder if has_names else Encoder)(model, features).eval()
    encoded = dict(zip(encoder.outputs, encoder(features), strict=True))
    decoder = (NamingDecoder if has_names else Decoder)(model, encoded)
    return {"encoder": encoder, "decoder": decoder}


def graphs(captioner: Captioner, feature_width: int) -> dict[str, Graph]:
    features = torch.zeros(captioner.recipe.backbone.grid**2, feature_width)
    return {"backbone": Backbone(captioner)} | encoder_and_decoder(captioner.model, features)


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
    if graph.name_embeddings is not None:
        store_names_once(model.graph, graph.name_embeddings)
    shrink(model.graph, graph.bits)
    return model.SerializeToString()


def store_names_once(graph: Any, embeddings: np.ndarray) -> None:
    """Replace the (V, E) embeddings by their distinct rows, and nodes that rebuild the whole.

    A name's singular and plural share a row, and every other word's is zeros. The package ships
    each row as 8-bit numbers with one scale, so the same form here loses nothing. That matters,
    since SigLIP's scale multiplies any error in a cosine by more than a hundred.
    """
    from onnx import TensorProto, helper, numpy_helper

    # The graph multiplies by the transpose, which the exporter has already taken.
    (whole,) = [t for t in graph.initializer if tuple(t.dims) == embeddings.T.shape]
    graph.initializer.remove(whole)
    rows, row_of_token = np.unique(embeddings, axis=0, return_inverse=True)
    scales = np.abs(rows).max(axis=1, keepdims=True).clip(min=1e-12) / 127
    stored = {
        "names.small": (rows / scales).round().astype(np.int8),
        "names.scales": scales,
        "names.row_of_token": row_of_token.flatten().astype(np.int32),
    }
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in stored.items())
    nodes = [
        helper.make_node("Cast", ["names.small"], ["names.unscaled"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["names.unscaled", "names.scales"], ["names.rows"]),
        helper.make_node("Gather", ["names.rows", "names.row_of_token"], ["names.embeddings"]),
        helper.make_node("Transpose", ["names.embeddings"], [whole.name]),
    ]
    for place, node in enumerate(nodes):
        graph.node.insert(place, node)


def shrink(graph: Any, bits: int) -> None:
    """Store each large matrix in fewer bits, behind a node that turns it back into float32."""
    from onnx import TensorProto, helper, numpy_helper

    multiplied = {node.input[1] for node in graph.node if node.op_type == "MatMul"}
    floats = [t for t in graph.initializer if t.data_type == TensorProto.FLOAT]
    for tensor in [t for t in floats if np.prod(t.dims) > 4096 and len(t.dims) > 1]:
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
