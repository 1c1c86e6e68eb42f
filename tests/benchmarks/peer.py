"""The usual way: a `transformers` BART of CaMEL's size, and pycocoevalcap for the reward.

It has its key-value cache, fused attention, and the same fused Adam and moving average as ours.
"""

import copy

import torch
import torch.nn.functional as F
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer
from torch import nn
from transformers import BartConfig, BartForConditionalGeneration

from capnb.data.vocabulary import END, PAD, START
from capnb.models.interface import shift_right
from capnb.runtime import autocast


class Bart(nn.Module):
    def __init__(self, s, feature_width, vocabulary_size):
        super().__init__()
        self.read = nn.Sequential(
            nn.Linear(feature_width, s.width),
            nn.ReLU(),
            nn.Dropout(s.dropout),
            nn.LayerNorm(s.width),
        )
        config = BartConfig(
            vocab_size=vocabulary_size, d_model=s.width, max_position_embeddings=160,
            encoder_layers=s.encoder_layers, decoder_layers=s.decoder_layers,
            encoder_attention_heads=s.heads, decoder_attention_heads=s.heads,
            encoder_ffn_dim=s.feed_forward, decoder_ffn_dim=s.feed_forward,
            dropout=s.dropout, activation_function="relu", tie_word_embeddings=False,
            pad_token_id=PAD, bos_token_id=START, decoder_start_token_id=START, eos_token_id=END,
            forced_eos_token_id=None, attn_implementation="sdpa",
        )  # fmt: skip
        self.bart = BartForConditionalGeneration(config)
        # Untied, BART has two more embedding tables that captioning never reads.
        self.bart.model.shared = self.bart.model.decoder.embed_tokens
        self.bart.model.encoder.embed_tokens = self.bart.model.decoder.embed_tokens

    def forward(self, features, captions):
        inputs = {"inputs_embeds": self.read(features), "decoder_input_ids": shift_right(captions)}
        return self.bart(**inputs, use_cache=False).logits

    @torch.no_grad()
    def generate(self, features, beams, length, returned=1):
        return self.eval().bart.generate(
            inputs_embeds=self.read(features), num_beams=beams, num_return_sequences=returned,
            min_new_tokens=length, max_new_tokens=length, do_sample=False, use_cache=True,
        )[:, 1:]  # fmt: skip


def reward(vocabulary, captions, references):
    """`captions` is (B · K, T), and `references` has a list for each of the B images."""
    each = len(captions) // len(references)
    texts = {("ours", i): [vocabulary.decode(ids)] for i, ids in enumerate(captions.tolist())}
    texts |= {("theirs", i): image for i, image in enumerate(references)}
    tokens = PTBTokenizer().tokenize({k: [{"caption": c} for c in v] for k, v in texts.items()})
    ours = {i: tokens["ours", i] for i in range(len(captions))}
    return Cider().compute_score({i: tokens["theirs", i // each] for i in ours}, ours)[1]


class Training:
    def __init__(self, model, device):
        self.model, self.device = model, device
        self.teacher = copy.deepcopy(model).requires_grad_(False).eval()
        self.optimizer = torch.optim.Adam(model.parameters(), 1e-6, (0.9, 0.98), fused=True)

    def xe_step(self, features, captions):
        features = features.repeat_interleave(captions.shape[1], dim=0)  # one image per caption
        captions = captions.flatten(0, 1)
        real = captions != PAD
        with autocast(self.device):
            logits = self.model.train()(features, captions)[real].float()
            with torch.no_grad():
                target = self.teacher(features, captions)[real].float()
        self._update(F.cross_entropy(logits, captions[real]) + 0.1 * F.mse_loss(logits, target))

    def scst_step(self, features, references, vocabulary, beams, length):
        with autocast(self.device):
            captions = self.model.generate(features, beams, length, returned=beams)
            rewards = torch.tensor(reward(vocabulary, captions, references)).float().view(-1, beams)
            advantage = (rewards - rewards.mean(dim=1, keepdim=True)).flatten().to(self.device)
            logits = self.model.train()(features.repeat_interleave(beams, dim=0), captions).float()
            with torch.no_grad():
                target = self.teacher(features, self.teacher.generate(features, beams, length))
        surprise = F.cross_entropy(logits.flatten(0, 1), captions.flatten(), reduction="none")
        policy = (surprise.view_as(captions).mean(dim=1) * advantage).mean()
        self._update(policy + 0.005 * F.mse_loss(logits[::beams], target.float()))

    def _update(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_([*self.teacher.parameters()], [*self.model.parameters()], 0.001)
