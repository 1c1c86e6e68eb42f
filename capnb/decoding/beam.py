"""Beam search, for any captioner and a whole batch of images at once."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from capnb.data.vocabulary import END, NEVER_WRITTEN, PAD, START
from capnb.errors import CapnbError
from capnb.models import CaptionModel, State


@dataclass(frozen=True)
class Captions:
    tokens: Tensor  # (B, K, T): words, END if the caption ended, then PAD
    log_probs: Tensor  # (B, K); −∞ where the vocabulary allows fewer than K captions


def largest(logits: Tensor, k: int, block: int = 128) -> tuple[Tensor, Tensor]:
    """`logits.topk(k)`, quicker on a large vocabulary.

    The k largest entries lie in the k blocks with the largest maxima, and a maximum costs much
    less than a selection.
    """
    size = logits.shape[-1]
    if size < 4 * k * block:
        return logits.topk(min(k, size))
    if size % block:
        logits = F.pad(logits, (0, -size % block), value=-torch.inf)
    blocks = logits.unflatten(-1, (-1, block)).amax(dim=-1).topk(k).indices
    places = (blocks[..., None] * block + torch.arange(block, device=logits.device)).flatten(-2)
    values, best = logits.gather(-1, places).topk(k)
    return values, places.gather(-1, best)


def extend(
    logits: Tensor, scores: Tensor, ended: Tensor, width: int, may_end: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """The best `width` one-token extensions of each image's beams: scores, parents and tokens."""
    log_probs = logits.float().log_softmax(dim=-1)  # (B, K, V)
    log_probs[..., : NEVER_WRITTEN if may_end else END + 1] = -torch.inf
    gains, tokens = largest(log_probs, width)  # no beam can place more than `width` children
    # A beam that has ended has one child: itself, padded, at no cost.
    gains = gains.masked_fill(ended[..., None], -torch.inf)
    gains[..., 0].masked_fill_(ended, 0)
    totals = (scores[..., None] + gains).flatten(1)  # (B, K · width)
    scores, best = totals.topk(min(width, totals.shape[1]))
    parents = best // gains.shape[-1]
    stopped = ended.gather(1, parents) | scores.isinf()
    return scores, parents, tokens.flatten(1).gather(1, best).masked_fill(stopped, PAD)


@torch.no_grad()
def beam_search(
    model: CaptionModel,
    state: State,
    beam_size: int,
    max_length: int,
    length_penalty: float = 0.0,
    min_length: int = 0,
    watch: Callable[[Tensor, Tensor, Tensor], None] | None = None,
) -> Captions:
    """The `beam_size` best captions found for each image, best first, in `max_length` steps."""
    if beam_size < 1 or max_length < 1:
        raise CapnbError(f"Beam size and length start at 1; got {beam_size} and {max_length}.")
    images, device = state.images, state.device
    found = Captions(
        torch.full((images, beam_size, max_length), PAD, device=device),
        torch.full((images, beam_size), -torch.inf, device=device),
    )
    open_images = torch.arange(images, device=device)
    beams = torch.full((images, 1, 1), START, device=device)  # one empty beam each, to begin
    scores = torch.zeros(images, 1, device=device)
    ended = torch.zeros(images, 1, dtype=torch.bool, device=device)
    for t in range(max_length):
        step = model.step(state, beams[..., -1])
        scores, parents, tokens = extend(step.logits, scores, ended, beam_size, t >= min_length)
        state = step.state.follow(parents)
        beams = torch.cat([beams.take_along_dim(parents[..., None], 1), tokens[..., None]], dim=2)
        ended = (tokens == END) | (tokens == PAD)
        found.tokens[open_images, : tokens.shape[1], : t + 1] = beams[..., 1:]
        found.log_probs[open_images, : tokens.shape[1]] = scores
        if watch:
            watch(scores, parents, tokens)
        if worth_checking(t, device) and (done := ended.all(dim=1)).any():
            if done.all():
                break
            keep = (~done).nonzero().squeeze(1)  # finished images leave the batch
            state, open_images = state.keep(keep), open_images[keep]
            beams, scores, ended = beams[keep], scores[keep], ended[keep]
    return ranked(found.tokens[..., : t + 1], found.log_probs, length_penalty)


def worth_checking(t: int, device: torch.device) -> bool:
    """Asking a GPU whether captions have ended stalls it, so ask only at every fourth token."""
    return device.type == "cpu" or t % 4 == 3


def ranked(tokens: Tensor, log_probs: Tensor, length_penalty: float) -> Captions:
    lengths = (tokens != PAD).sum(dim=-1).clamp(min=1)
    merit = log_probs / lengths**length_penalty
    order = merit.argsort(dim=1, descending=True, stable=True)
    return Captions(tokens.take_along_dim(order[..., None], dim=1), log_probs.gather(1, order))
