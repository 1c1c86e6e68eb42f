import itertools

import pytest
import torch
from toys import EVERY_MODEL, make_model, make_regions

from capnb import CapnbError
from capnb.data.vocabulary import END, PAD, START, UNKNOWN
from capnb.decoding import attention_maps, beam, beam_search, greedy, sample
from capnb.models import State

close = torch.testing.assert_close
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def log_prob(model, state, caption):
    tokens = torch.tensor(caption)
    return model.logits(state, tokens[None, None]).log_softmax(-1).gather(1, tokens[:, None]).sum()


def unpadded(tokens):
    return [[[t for t in caption if t != PAD] for caption in image] for image in tokens.tolist()]


@pytest.mark.parametrize("name", ["camel-mesh", "xlan-cell", "ensemble"])
@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_a_wide_beam_finds_the_exhaustive_optimum(name, penalty):
    model = make_model(name, words=7)
    state = model.encode(make_regions([4]))
    every = [[*words, END] for n in range(3) for words in itertools.product([4, 5, 6], repeat=n)]
    every += map(list, itertools.product([4, 5, 6], repeat=3))
    every.sort(key=lambda caption: -log_prob(model, state, caption) / len(caption) ** penalty)
    found = beam_search(model, state, 64, 3, penalty)
    assert unpadded(found.tokens)[0][:5] == every[:5]
    assert found.log_probs.isfinite().sum() == len(every)
    close(found.log_probs[0, 0], log_prob(model, state, every[0]))


@pytest.mark.parametrize("n", [1, 2, 3])
def test_a_wide_beam_finds_exactly_the_captions_that_repeat_no_ngram(n):
    model = make_model("camel", words=6)
    state = model.encode(make_regions([4]))
    every = [[*words, END] for k in range(5) for words in itertools.product([4, 5], repeat=k)]
    every += map(list, itertools.product([4, 5], repeat=5))

    def repeats(caption):
        ngrams = [tuple(caption[i : i + n]) for i in range(len(caption) - n + 1)]
        return len(set(ngrams)) < len(ngrams)

    allowed = sorted((c for c in every if not repeats(c)), key=lambda c: -log_prob(model, state, c))
    found = beam_search(model, state, 64, 5, no_repeat_ngram=n)
    assert len(allowed) < len(every) and found.log_probs.isfinite().sum() == len(allowed)
    assert unpadded(found.tokens)[0][: len(allowed)] == allowed
    close(found.log_probs[0, 0], log_prob(model, state, allowed[0]))


def plain_beam_search(model, state, width, steps):
    beams = [[]]
    for _ in range(steps):
        grown = [b for b in beams if END in b] + [
            [*b, t] for b in beams if END not in b for t in range(END, 11)
        ]
        beams = sorted(grown, key=lambda caption: -log_prob(model, state, caption))[:width]
    return beams


@pytest.mark.parametrize("name", ["camel", "gru", "xlan-cell"])
@pytest.mark.parametrize("checks_often", [True, False])
def test_batched_search_equals_a_plain_search_of_each_image(name, checks_often, monkeypatch):
    if not checks_often:  # as on a GPU
        monkeypatch.setattr(beam, "worth_checking", lambda t, device: t % 16 == 15)
    model = make_model(name, seed=1)
    state = model.encode(make_regions([5, 3, 4, 2]))
    each = [State({k: v[i : i + 1] for k, v in state.per_image.items()}) for i in range(4)]
    expected = [plain_beam_search(model, one, 3, 6) for one in each]
    assert unpadded(beam_search(model, state, 3, 6).tokens) == expected


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_one_beam_is_greedy(name):
    model = make_model(name)
    state = model.encode(make_regions())
    one, first = beam_search(model, state, 1, 7), greedy(model, state, 7)
    assert unpadded(one.tokens) == unpadded(first.tokens)
    close(one.log_probs, first.log_probs)


@pytest.mark.parametrize(("bias", "length"), [(-1e4, 6), (1e4, 1)])
def test_models_that_never_end_or_end_at_once(bias, length):
    model = make_model("show-tell-lstm")
    model.lm_head.bias[END] = bias
    model.lm_head.bias[[PAD, START, UNKNOWN]] = 20  # tempting, and never to be written
    state = model.encode(make_regions())
    for found in (
        beam_search(model, state, 3, 6),
        greedy(model, state, 6),
        sample(model, state, 2, 6),
    ):
        assert {len(image[0]) for image in unpadded(found.tokens)} == {length}
        assert not torch.isin(found.tokens, torch.tensor([START, UNKNOWN])).any()


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (1, 0.6), (1e-300, 1)])
def test_samples_follow_the_distribution(temperature, top_p):
    model = make_model("camel")
    state = model.encode(make_regions([3]))
    logits = model.step(state, torch.tensor([[START]])).logits[0, 0, END:].double()
    probs, expected = (logits / temperature).softmax(-1), torch.zeros(11 - END)
    for token in probs.argsort(descending=True):
        if expected.sum() < top_p:
            expected[token] = probs[token]
    drawn = sample(model, state, 8000, 1, temperature, top_p).tokens.flatten()
    shares = drawn.bincount(minlength=11)[END:] / 8000
    close(shares, expected / expected.sum(), atol=0.02, rtol=0)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize(("name", "layers", "levels"), [("camel-mesh", 2, 2), ("xlan-lstm", 1, 1)])
def test_attention_maps_are_distributions_over_the_real_regions(name, layers, levels):
    model = make_model(name)
    maps = attention_maps(model, model.encode(make_regions()), torch.randint(4, 11, (3, 2, 6)))
    assert maps["attention"].shape == (3, 2, 6, layers, levels, 5)
    close(maps["attention"][1, ..., :3].sum(-1), torch.ones(2, 6, layers, levels))


def test_a_beam_size_of_zero_is_refused():
    model = make_model("camel")
    with pytest.raises(CapnbError, match="Beam size"):
        beam_search(model, model.encode(make_regions()), 0, 5)
