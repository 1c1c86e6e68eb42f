"""What each trick that costs clarity saves of a whole update, at the default model's size.

`python tests/benchmarks/tricks.py [RECORD]`. The model is a trained one, since an untrained one's
beams share no prefixes and its samples never end.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
from harness import coco_captions, medians

import capnb
from capnb.book import photos
from capnb.files import stamp, write_json
from capnb.metrics import Reward
from capnb.models import Camel, pack
from capnb.runtime import Runtime
from capnb.settings import ScstSettings, TrainSettings
from capnb.training import CrossEntropy, SelfCritical, Split, Trainer, objectives, rescoring

IMAGES, MAX_LENGTH = 15, 20


def padded_logits(model, state, captions):
    positions = torch.arange(captions.inputs.shape[-1], device=state.device)
    causal = positions[:, None] >= positions
    y = model.decode(state, model.embed(captions.inputs, positions), causal)
    return model.lm_head(y.flatten(0, 2).index_select(0, captions.places))


def multinomial(weights):
    return torch.multinomial(weights.flatten(0, 1), 1).view(weights.shape[:2])


def measure(runtime):
    captioner, references = capnb.load_captioner(device=runtime.device), coco_captions()[:IMAGES]
    features = captioner.backbone(list(photos().values()))
    tokens = [[captioner.vocabulary.encode(c, MAX_LENGTH) for c in some] for some in references]
    split = Split(tokens, lambda images: [features[i % len(features)] for i in images])
    batch = split.batch(range(IMAGES)).to(runtime.device)
    settings, reward = TrainSettings(), Reward(references, captioner.vocabulary)
    tricks = {
        "packing": (CrossEntropy(settings), (Camel, "packed_logits", padded_logits)),
        "prefixes": (
            SelfCritical(ScstSettings(method="beam"), reward, MAX_LENGTH),
            (rescoring, "pack", lambda captions, share_prefixes: pack(captions)),
        ),
        "draw": (
            SelfCritical(ScstSettings(method="sample", temperature=0.6), reward, MAX_LENGTH),
            (objectives, "draw", multinomial),
        ),
    }
    found = {}
    for name, (objective, plain_form) in tricks.items():
        trainer = Trainer(captioner.model, objective, settings, runtime)

        def update(trainer=trainer):
            torch.manual_seed(0)
            trainer.step([(batch, 1.0)], rate=0.0)

        works = {"with": update, "without": mock.patch.object(*plain_form)(update)}
        found[name] = medians(works, runtime.device, repeats=5)
    return found


if __name__ == "__main__":
    runtime = Runtime()
    figures = {"hardware": runtime.hardware(), "seconds": measure(runtime)}
    if sys.argv[1:]:
        write_json(Path(sys.argv[1]), stamp("benchmark", 1) | figures)
    print(json.dumps(figures))
