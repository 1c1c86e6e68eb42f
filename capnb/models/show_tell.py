"""Show and Tell (Vinyals et al. 2015): the pooled image is the decoder's first input."""

import torch
from torch import Tensor, nn

from capnb.models.cells import Recurrence, RecurrentCell, build_cell
from capnb.models.interface import Regions, State, Tensors, masked_mean
from capnb.models.recurrent import RecurrentModel
from capnb.settings import ShowTellSettings


class ShowTell(RecurrentModel):
    first_state: Tensor

    def __init__(
        self,
        settings: ShowTellSettings,
        feature_width: int,
        vocabulary_size: int,
        cell: RecurrentCell | None = None,
    ) -> None:
        super().__init__(settings, vocabulary_size)
        self.settings = s = settings
        self.cell = cell or build_cell(s.cell, s.embedding, s.width)
        self.read = nn.Sequential(nn.Linear(feature_width, s.embedding), nn.LayerNorm(s.embedding))
        self.register_buffer("first_state", torch.zeros(self.cell.state_width))

    def encode(self, regions: Regions) -> State:
        pooled = masked_mean(regions.features, regions.mask)  # (B, feature width)
        return State({"image": self.dropout(self.read(pooled))})

    def begin(self, state: State) -> Tensors:
        image = state.per_image["image"]
        _, hidden = self.cell(image, self.first_state.clone().expand(len(image), -1))
        return {"hidden": hidden}

    def advance(self, recur: Recurrence, state: State, word: Tensor) -> tuple[State, Tensors]:
        output, hidden = recur(word, state.per_caption["hidden"])
        return State(state.per_image, {"hidden": hidden, "output": output}), {}

    def unroll(self, state: State, captions: Tensor) -> tuple[Tensor, State]:
        outputs, last = super().unroll(state, captions)
        if self.training and not self.settings.reset_state:
            final = last.per_caption["hidden"].detach().mean(dim=(0, 1))
            self.first_state.lerp_(final.float(), 0.1)
        return outputs, last
