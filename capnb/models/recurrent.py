"""What Show-and-Tell and X-LAN share: embeddings, the loop over time and scheduled sampling."""

from abc import abstractmethod

import torch
from torch import Tensor, nn

from capnb.data.vocabulary import NEVER_WRITTEN
from capnb.models.cells import Recurrence, RecurrentCell
from capnb.models.interface import CaptionModel, State, Step, Tensors, real_tokens, shift_right
from capnb.models.layers import Linear
from capnb.settings import RecurrentSettings


class RecurrentModel(CaptionModel):
    cell: RecurrentCell

    def __init__(self, settings: RecurrentSettings, vocabulary_size: int) -> None:
        super().__init__()
        s = settings
        self.embedding = nn.Embedding(vocabulary_size, s.embedding)
        nn.init.normal_(self.embedding.weight, std=s.embedding**-0.5)
        self.dropout = nn.Dropout(s.dropout)
        bridged = s.tie_embeddings and s.embedding != s.width
        self.bridge = Linear(s.width, s.embedding, bias=False) if bridged else nn.Identity()
        self.output = Linear(s.embedding if bridged else s.width, vocabulary_size)
        if s.tie_embeddings:
            self.output.weight = self.embedding.weight
        self.sampling_rate = 0.0  # the chance, in training, of reading its own last word

    @abstractmethod
    def begin(self, state: State) -> Tensors:
        """What each image's captions carry into their first step, (B, ...)."""

    @abstractmethod
    def advance(self, recur: Recurrence, state: State, word: Tensor) -> tuple[State, Tensors]:
        """One time step, and its attention maps. The state's "output" predicts the next word."""

    def read_words(self, tokens: Tensor) -> Tensor:
        """The words' part of the cell's first product."""
        scale = self.embedding.embedding_dim**0.5
        return self.cell.read(self.dropout(self.embedding(tokens) * scale))

    def predict(self, outputs: Tensor) -> Tensor:
        return self.output(self.bridge(self.dropout(outputs)))

    def unroll(self, state: State, captions: Tensor) -> tuple[Tensor, State]:
        """Teacher forcing: the (B, K, T, D) outputs and the last state."""
        recur, outputs = self.cell.recurrence(), list[Tensor]()
        state = self._started(state, captions.shape[1])
        for word in self.read_words(shift_right(captions)).unbind(dim=2):
            if outputs and self.training and self.sampling_rate:
                word = self._sometimes_own(word, outputs[-1])
            state, _ = self.advance(recur, state, word)
            outputs.append(state.per_caption["output"])
        return torch.stack(outputs, dim=2), state

    def logits(self, state: State, captions: Tensor, only: Tensor | None = None) -> Tensor:
        outputs, _ = self.unroll(state, captions)
        return self.predict(outputs[real_tokens(captions) if only is None else only])

    def step(self, state: State, tokens: Tensor, maps: bool = False) -> Step:
        state = state if state.per_caption else self._started(state, tokens.shape[1])
        state, seen = self.advance(self.cell.recurrence(), state, self.read_words(tokens))
        return Step(self.predict(state.per_caption["output"]), state, seen if maps else {})

    def _started(self, state: State, captions: int) -> State:
        first = {k: v[:, None].expand(-1, captions, -1) for k, v in self.begin(state).items()}
        return State(state.per_image, first)

    def _sometimes_own(self, word: Tensor, last_output: Tensor) -> Tensor:
        """Scheduled sampling: swap some reference words for a sample of the model's own."""
        swapped = torch.rand(word.shape[:2], device=word.device) < self.sampling_rate
        with torch.no_grad():
            logits = self.predict(last_output[swapped]).float()
            logits[:, :NEVER_WRITTEN] = -torch.inf
            own = torch.multinomial(logits.softmax(dim=-1), 1).squeeze(1)
        return word.index_put((swapped,), self.read_words(own))
