"""Frozen sentence embedders, for the pairings that compare captions by meaning."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from capnb.data.vocabulary import END, SPECIAL_TOKENS, Vocabulary, clip_tokenizer
from capnb.errors import CapnbError
from capnb.features.clip import load_clip
from capnb.features.hub import MODEL_FILES, model_folder
from capnb.models.interface import masked_mean


class ClipText:
    def __init__(self, name: str, device: torch.device) -> None:
        if not name.startswith("clip:"):
            raise CapnbError(f"This pairing needs CLIP's text tower (clip:…), not {name!r}.")
        name, self.device = name.removeprefix("clip:"), device
        architecture, _, tag = name.partition("/")
        is_folder = Path(name).is_dir()
        self.model = (
            load_clip(name, None, name) if is_folder else load_clip(architecture, tag, None)
        )
        del self.model.visual
        self.model.requires_grad_(False).to(device)
        self.table: Tensor = self.model.token_embedding.weight

    def __call__(self, texts: list[str]) -> Tensor:
        ids = clip_tokenizer()(texts, context_length=self.model.context_length)
        return self.model.encode_text(ids.to(self.device))

    def ids_of(self, vocabulary: Vocabulary) -> Tensor:
        """CLIP's id for each of ours. All our special tokens end the text."""
        if not vocabulary.is_bpe:
            raise CapnbError("embedding-best feeds tokens to CLIP: train with text.tokens=bpe.")
        tokenizer, specials = clip_tokenizer(), len(SPECIAL_TOKENS)
        ids = [tokenizer.encoder[token] for token in vocabulary.tokens[specials:]]
        return torch.tensor([tokenizer.eot_token_id] * specials + ids, device=self.device)

    def encode(self, captions: Tensor, clip_ids: Tensor, nudge: Tensor | None = None) -> Tensor:
        """Embed (B, T) captions of our ids, adding `nudge` to their token embeddings."""
        tokenizer, room = clip_tokenizer(), self.model.context_length - 2
        ids = clip_ids[F.pad(captions[:, :room], (0, room + 1), value=END)[:, : room + 1]]
        ids = F.pad(ids, (1, 0), value=tokenizer.sot_token_id)
        if nudge is None:
            return self.model.encode_text(ids)
        nudge = F.pad(nudge[:, :room], (0, 0, 1, room + 1))[:, : room + 2]
        with self.model.token_embedding.register_forward_hook(lambda _, __, out: out + nudge):
            return self.model.encode_text(ids)


def load_text_model(name: str, device: torch.device) -> Callable[[list[str]], Tensor]:
    if name.startswith("clip:"):
        return ClipText(name, device)
    from transformers import AutoModel, AutoTokenizer

    folder = model_folder(name, files=(*MODEL_FILES, "tokenizer.json", "tokenizer_config.json"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModel.from_pretrained(folder).eval().to(device)

    def embed(texts: list[str]) -> Tensor:
        inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(device)
        return masked_mean(model(**inputs).last_hidden_state, inputs["attention_mask"])

    return embed
