"""Training on captions whose photographs we do not have."""

import numpy as np
import torch
from experiments import unpaired
from experiments.one_command import milestones

import capnb
from capnb import Example
from capnb.features.names import shipped_names
from capnb.runs.provenance import marks_of

THINGS = ["dog", "bus", "pizza", "kite"]


def example(id, *captions):
    return Example(str(id), None, captions, "train")


def test_imagined_features_show_their_captions_thing_and_vary_as_real_ones_do():
    real = [example(i, f"A {THINGS[i % 4]} outside.") for i in range(200)]
    noise = 0.1 * torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    features = torch.eye(4).repeat(50, 1) + noise
    others = [example(i, f"The {THINGS[i % 4]} is here.") for i in range(200, 400)]
    imagined = unpaired.imagine(real, features, others, seed=0)
    assert imagined.argmax(dim=1).tolist() == [0, 1, 2, 3] * 50
    assert 0.07 < imagined.view(50, 4, 4).std(dim=0).mean() < 0.13


def test_a_placeholder_stands_for_a_new_subject_that_two_captions_agree_on():
    new = {"otter": [name.singular for name in shipped_names().names].index("otter")}
    agreed = example(1, "An otter swims.", "A wet otter on a rock.", "An otter pup.", "A river.")
    extra, number = unpaired.with_a_new_subject(agreed, new)
    assert (extra.captions, number) == (("a #name swims.", "a wet #name on a rock."), new["otter"])
    assert unpaired.with_a_new_subject(example(2, "An otter swims.", "A river."), new) is None


def test_the_default_model_knows_whose_captions_it_read_and_none_is_held_out(real_data):
    (saved,) = capnb.load_captioner().members
    read = unpaired.train2014()[5000:45000]
    assert marks_of(read[::500]) <= saved.trained_on
    coco6k = capnb.load_dataset(real_data / "coco-6k", warn=False)
    held_out = [e for e in coco6k.examples if e.split != "train"]
    assert len(held_out) == 1228 and saved.trained_on.isdisjoint(marks_of(held_out))
    assert not np.isin([e.id for e in held_out], [e.id for e in read]).any()


def test_the_timed_command_is_read_from_its_log():
    log = [
        (3.0, "Extracting features with a backbone, in float32."),
        (60.2, "Training on cpu in float32."),
        (90.7, "Step 214: validation CIDEr online 90.3, target 99.6"),
    ]
    found = milestones(log)
    assert (found["training_began"], found["validations"]) == (60, [[91, 99.6]])
