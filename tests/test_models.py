import math

import pytest
import torch
import torch.nn.functional as F
from toys import EVERY_MODEL, MODELS, make_model, make_regions

from capnb.data.vocabulary import END, PAD, START
from capnb.models import Camel, Regions, count_parameters
from capnb.models.interface import shift_right
from capnb.models.layers import Linear, sinusoids
from capnb.models.xlan import XLinear
from capnb.settings import CamelSettings

close = torch.testing.assert_close
CAPTIONS = torch.tensor(
    [
        [[5, 6, 7, END], [8, END, PAD, PAD]],
        [[9, 4, END, PAD], [PAD] * 4],
        [[END, PAD, PAD, PAD], [4, 4, 5, 6]],
    ]
)


@pytest.mark.parametrize(("mesh", "expected"), [(False, 74_360_320), (True, 79_083_520)])
def test_camel_has_the_released_parameter_count(mesh, expected):
    with torch.device("meta"):
        assert count_parameters(Camel(CamelSettings(mesh=mesh), 3072, 49408)) == expected


@pytest.mark.parametrize("name", EVERY_MODEL)
@torch.no_grad()
def test_steps_equal_the_full_pass_after_beams_are_reordered(name):
    model = make_model(name)
    state = encoded = model.encode(make_regions())
    prefixes, logits = torch.full((3, 1, 1), START), torch.zeros(3, 1, 0, 11)
    for _ in range(5):
        step = model.step(state, prefixes[..., -1])
        parents = torch.randint(prefixes.shape[1], (3, 4))
        logits = torch.cat([logits, step.logits[:, :, None]], 2).take_along_dim(
            parents[..., None, None], 1
        )
        prefixes = torch.cat(
            [prefixes.take_along_dim(parents[..., None], 1), torch.randint(4, 11, (3, 4, 1))], 2
        )
        state = step.state.follow(parents)
    close(logits.flatten(0, 2), model.logits(encoded, prefixes[..., 1:]))


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_a_padded_batch_equals_each_caption_alone(name):
    model, regions = make_model(name), make_regions()
    regions.features[~regions.mask] = 99.0
    alone = [
        model.logits(
            model.encode(Regions(features[mask][None])), caption[caption != PAD][None, None]
        )
        for features, mask, captions in zip(regions.features, regions.mask, CAPTIONS, strict=True)
        for caption in captions
        if caption.any()
    ]
    close(model.logits(model.encode(regions), F.pad(CAPTIONS, (0, 3))), torch.cat(alone))


@pytest.mark.parametrize("name", MODELS)
def test_every_parameter_gets_a_gradient(name):
    model = make_model(name)
    model.logits(model.encode(make_regions()), CAPTIONS).square().sum().backward()
    assert [n for n, p in model.named_parameters() if p.grad is None or not p.grad.any()] == []


def plain_attention(q, k, v, heads, causal=False):
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(0, 1) for x in (q, k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        scores = scores + torch.full(scores.shape[1:], -torch.inf).triu(1)
    return (scores.softmax(-1) @ v).transpose(0, 1).flatten(1)


def test_camel_equals_its_equations_written_plainly():
    model, regions, caption = make_model("camel-mesh"), make_regions([5]), CAPTIONS[:1, :1]
    x, levels = model.read(regions.features[0]), []
    for layer in model.encoder:
        a = layer.attention
        q, k, v = a.project(x).chunk(3, -1)
        seen = plain_attention(q, torch.cat([k, a.memory_keys]), torch.cat([v, a.memory_values]), 2)
        levels.append(x := layer.feed_forward(a.add_norm(x, a.mix(seen))))
    y = model.embedding(shift_right(caption)[0, 0]) * 4 + sinusoids(torch.arange(4), 16)
    for layer in model.decoder:
        w, m = layer.words, layer.image
        y = w.add_norm(y, w.mix(plain_attention(*w.project(y).chunk(3, -1), 2, causal=True)))
        total = 0
        for level, gate in zip(levels, m.gates, strict=True):
            c = m.add_norm(
                y, m.mix(plain_attention(m.query(y), *m.key_value(level).chunk(2, -1), 2))
            )
            total = total + gate(torch.cat([y, c], -1)).sigmoid() * c
        y = layer.feed_forward(total / math.sqrt(2))
    close(model.logits(model.encode(regions), caption), model.output(y))


def test_x_linear_equals_its_equations_written_plainly():
    torch.manual_seed(0)
    block, query, regions = XLinear(16, 2, 4), torch.randn(2, 3, 16), torch.randn(2, 5, 16)
    keys, values = block.embed_regions(regions)
    for_keys, for_values = block.embed_query(query)
    joint = block.joint(keys[:, :, None] * for_keys[:, :, :, None]).relu()  # (B, H, K, N, J)
    beta, gamma = block.spatial(joint)[..., 0].softmax(-1), block.channel(joint.mean(3)).sigmoid()
    expected = (gamma * for_values * (beta @ values)).transpose(1, 2).flatten(2)
    close(block(query, keys, values, None), (expected, beta))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(1, 1), (8, 5), (3, 5), (50, 5)])
@torch.no_grad()
def test_the_decoding_linear_equals_the_plain_one(bias, shape):
    layer, x = Linear(64, 5000, bias), torch.randn(*shape, 128)[..., ::2]
    close(layer(x), F.linear(x, layer.weight, layer.bias))


def test_an_ensemble_averages_probabilities():
    ensemble, regions = make_model("ensemble"), make_regions()
    each = [m.logits(m.encode(regions), CAPTIONS).softmax(-1) for m in ensemble.members]
    close(ensemble.logits(ensemble.encode(regions), CAPTIONS).exp(), (each[0] + each[1]) / 2)


def test_scheduled_sampling_replaces_later_inputs_in_training_only():
    model = make_model("xlan-cell")
    state, captions = model.encode(make_regions([4])), torch.randint(4, 11, (1, 1, 9))
    forced, model.sampling_rate = model.logits(state, captions), 1.0
    close(model.logits(state, captions), forced)
    sampled = model.train().logits(state, captions)
    close(sampled[0], forced[0])
    assert not torch.allclose(sampled[1:], forced[1:])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("name", EVERY_MODEL)
def test_cuda_agrees_with_the_cpu(name):
    model, cuda = make_model(name), torch.device("cuda")
    expected = model.logits(model.encode(make_regions()), CAPTIONS)
    found = model.to(cuda).logits(model.encode(make_regions().to(cuda)), CAPTIONS.to(cuda))
    close(found.cpu(), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_models_run_under_mixed_precision(name):
    model = make_model(name).train()
    expected = model.logits(model.encode(make_regions()), CAPTIONS)
    with torch.autocast("cpu", torch.bfloat16):
        found = model.logits(model.encode(make_regions()), CAPTIONS)
    found.sum().backward()
    close(found.float(), expected, atol=0.25, rtol=0.1)
