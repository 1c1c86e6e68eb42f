"""The mean teacher: a copy of the model whose weights are a moving average of the model's."""

import copy

import torch
from torch import Tensor

from capnb.models import CaptionModel, Regions
from capnb.models.recurrent import RecurrentModel
from capnb.settings import TeacherSettings


class MeanTeacher:
    def __init__(self, online: CaptionModel, settings: TeacherSettings) -> None:
        self.settings = settings
        self.target = copy.deepcopy(online).requires_grad_(False)
        if isinstance(self.target, RecurrentModel):
            self.target.sampling_rate = 0.0

    @torch.no_grad()
    def update(self, online: CaptionModel, step: int) -> None:
        """θ_target ← decay · θ_target + (1 − decay) · θ_online, every tensor in one call."""
        decay = self.settings.decay
        if self.settings.warmup:
            decay = min(decay, (1 + step) / (10 + step))
        ours, theirs = ([*model.parameters(), *model.buffers()] for model in (self.target, online))
        torch._foreach_lerp_(ours, theirs, 1 - decay)

    @torch.no_grad()
    def logits(self, regions: Regions, captions: Tensor) -> Tensor:
        self.target.train(self.settings.dropout)
        return self.target.logits(self.target.encode(regions), captions)
