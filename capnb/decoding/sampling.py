"""Writing captions one token at a time with no search: greedily, or at random."""

from collections.abc import Callable

import torch
from torch import Tensor

from capnb.data.vocabulary import END, NEVER_WRITTEN, PAD, START
from capnb.decoding.beam import Captions, worth_checking
from capnb.errors import CapnbError
from capnb.models import CaptionModel, State


@torch.no_grad()
def write(
    model: CaptionModel,
    state: State,
    count: int,
    max_length: int,
    choose: Callable[[Tensor], Tensor],
) -> Captions:
    """`count` captions of each image. `choose` turns (B, K, V) log-probabilities into tokens."""
    tokens = torch.full((state.images, count), START, device=state.device)
    totals = torch.zeros(tokens.shape, device=state.device)
    ended, written = torch.zeros_like(tokens, dtype=torch.bool), []
    for t in range(max_length):
        step = model.step(state, tokens)
        state, log_probs = step.state, step.logits.float().log_softmax(dim=-1)
        log_probs[..., :NEVER_WRITTEN] = -torch.inf
        tokens = choose(log_probs).masked_fill(ended, PAD)
        totals += log_probs.gather(-1, tokens[..., None]).squeeze(-1).masked_fill(ended, 0)
        written.append(tokens)
        ended = ended | (tokens == END)
        if worth_checking(t, state.device) and ended.all():
            break
    return Captions(torch.stack(written, dim=-1), totals)


def greedy(model: CaptionModel, state: State, max_length: int) -> Captions:
    """Always the likeliest next token."""
    return write(model, state, 1, max_length, lambda log_probs: log_probs.max(dim=-1).indices)


def sample(
    model: CaptionModel, state: State, count: int, max_length: int, temperature: float = 1.0
) -> Captions:
    """Draws from the model's distribution, sharpened by a temperature below 1."""
    if not temperature > 0:
        raise CapnbError(f"The temperature must be above 0, not {temperature}.")

    def draw(log_probs: Tensor) -> Tensor:
        # One random number a caption, where `multinomial` would draw one for every word.
        cumulative = (log_probs / temperature).softmax(dim=-1).cumsum(dim=-1)
        point = torch.rand_like(cumulative[..., -1:]) * cumulative[..., -1:]
        drawn = torch.searchsorted(cumulative, point, right=True).squeeze(-1)
        return drawn.clamp(max=log_probs.shape[-1] - 1)

    return write(model, state, count, max_length, draw)
