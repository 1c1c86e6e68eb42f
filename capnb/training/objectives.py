"""What training minimises: cross-entropy, or the self-critical loss. Either takes a teacher."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from capnb.decoding import beam_search, greedy, sample
from capnb.metrics.reward import Reward
from capnb.models import CaptionModel, State
from capnb.models.interface import real_tokens
from capnb.models.recurrent import RecurrentModel
from capnb.settings import ScstSettings, TrainSettings
from capnb.training.batches import Batch, Split, drop_regions
from capnb.training.distillation import BeamDistillation
from capnb.training.rescoring import Rescored, rescore
from capnb.training.teacher import MeanTeacher


@dataclass(frozen=True)
class Loss:
    total: Tensor
    parts: dict[str, Tensor]  # what is logged


class Objective(ABC):
    @abstractmethod
    def __call__(self, model: CaptionModel, batch: Batch, teacher: MeanTeacher | None) -> Loss: ...

    def size(self, split: Split, images: Sequence[int]) -> int:
        """How many things the loss of these images is a mean over, to weigh a batch's pieces."""
        return len(images)

    def prepare(self, model: CaptionModel, epoch: int, step: int) -> None:  # noqa: B027
        """Called before each update."""


class CrossEntropy(Objective):
    def __init__(self, settings: TrainSettings) -> None:
        self.settings = settings

    def __call__(self, model: CaptionModel, batch: Batch, teacher: MeanTeacher | None) -> Loss:
        regions = drop_regions(batch.regions, self.settings.region_dropout)
        logits = model.logits(model.encode(regions), batch.captions).float()  # (tokens, V)
        targets = batch.captions[real_tokens(batch.captions)]  # (tokens,)
        xe = F.cross_entropy(logits, targets, label_smoothing=self.settings.label_smoothing)
        if teacher is None or not teacher.settings.weight:
            return Loss(xe, {"cross_entropy": xe})
        distillation = F.mse_loss(logits, teacher.logits(regions, batch.captions).float())
        total = xe + teacher.settings.weight * distillation
        return Loss(total, {"cross_entropy": xe, "distillation": distillation})

    def size(self, split: Split, images: Sequence[int]) -> int:
        return sum(len(caption) for image in images for caption in split.tokens[image])

    def prepare(self, model: CaptionModel, epoch: int, step: int) -> None:
        s = self.settings
        if s.sampling_start is not None and isinstance(model, RecurrentModel):
            rises = max(0, epoch - s.sampling_start) // s.sampling_every
            model.sampling_rate = min(s.sampling_max, rises * s.sampling_step)


def policy_loss(ours: Rescored, advantage: Tensor, per_token: bool) -> Tensor:
    """−mean(advantage · log p(caption)), for (B, K) advantages."""
    real = real_tokens(ours.captions)  # up to and including the end token
    each_token = ours.logits.log_softmax(dim=-1)[ours.rows, ours.captions]  # (B, K, T)
    log_probs = each_token.masked_fill(~real, 0).sum(dim=-1)
    if per_token:
        log_probs = log_probs / real.sum(dim=-1).clamp(min=1)
    return -(advantage * log_probs).mean()


class SelfCritical(Objective):
    def __init__(
        self,
        settings: ScstSettings,
        reward: Reward,
        max_length: int,
        distillation: BeamDistillation | None = None,
    ) -> None:
        self.settings, self.reward, self.max_length = settings, reward, max_length
        self.distillation = distillation

    def propose(self, model: CaptionModel, state: State) -> Tensor:
        """(B, K, T) captions to learn from."""
        decode = beam_search if self.settings.method == "beam" else sample
        return decode(model, state, self.settings.captions, self.max_length).tokens

    @torch.no_grad()
    def judge(self, model: CaptionModel, state: State, images: list[int]) -> tuple[Tensor, ...]:
        """The model's own captions, their (B, K) rewards, and each image's (B, 1) baseline."""
        captions = self.propose(model.eval(), state)
        rewards = self.reward(images, captions)
        if self.settings.method == "beam":
            baseline = rewards.mean(dim=1, keepdim=True)
        else:
            baseline = self.reward(images, greedy(model, state, self.max_length).tokens)
        return captions, rewards.float().to(state.device), baseline.float().to(state.device)

    def __call__(self, model: CaptionModel, batch: Batch, teacher: MeanTeacher | None) -> Loss:
        state = model.encode(batch.regions)  # once, for the search and for the gradient
        captions, rewards, baseline = self.judge(model, state, batch.images)
        advantage = rewards - baseline
        # The search kept no gradient. One teacher-forced pass scores the chosen captions again.
        ours = rescore(model.train(), state, captions)
        policy = ours.as_sampled() if self.settings.method == "sample" else ours
        total = policy_loss(policy, advantage, self.settings.per_token)
        parts = {"policy": total, "reward": rewards.mean(), "baseline": baseline.mean()}
        parts["advantage"] = advantage.abs().mean()
        if teacher and self.distillation:
            with torch.no_grad():
                state = teacher.target.eval().encode(batch.regions)
                theirs = self.propose(teacher.target, state)
            parts["distillation"] = self.distillation(ours, teacher, state, theirs)
            total = total + teacher.settings.weight * parts["distillation"]
        return Loss(total, parts)
