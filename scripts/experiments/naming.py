"""What naming gains and costs: the default model without it, with a word swapped, and as is."""

import re
from collections.abc import Sequence

import numpy as np

import capnb
from capnb.features import extract_features
from capnb.features.names import ONE
from capnb.metrics import cider_each
from experiments.audit import header
from experiments.captioners import names_its_subject
from experiments.plan import Job, Row

CONFIDENCES = (0.0, 0.5, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98)
Written = dict[str, list[str]]  # for each way, a caption of each photograph


def swap(caption: str, chances: np.ndarray, captioner: capnb.Captioner) -> str:
    """Put the best name in place of the caption's noun that SigLIP finds likeliest."""
    assert captioner.names
    names = captioner.names.names
    best = names[chances.argmax()]
    if best.kind == "role":
        return " ".join(best.fill(caption.split()))
    for name in (names[number] for number in np.argsort(-chances)):
        if name.singular in caption and ONE in (hidden := name.hide(caption)):
            return " ".join(filter(None, best.fill(hidden.split())))
    return caption


def three_ways(captioner: capnb.Captioner, features: Sequence[np.ndarray]) -> tuple[Written, Row]:
    """Each way's captions if it were always used, and what SigLIP says of each photograph."""
    assert captioner.names and captioner.recipe.naming
    names, recipe = captioner.names, captioner.recipe
    chances = names.probabilities(features)
    written = {}
    for way, confidence in (("none", 1.0), ("placeholder", 0.0)):
        captioner.recipe = recipe.replace(naming=recipe.naming.replace(confidence=confidence))
        batches = (features[i : i + 50] for i in range(0, len(features), 50))
        written[way] = [text for batch in batches for text in captioner.caption_features(batch)]
    captioner.recipe = recipe
    written["swap"] = [
        swap(*pair, captioner) for pair in zip(written["none"], chances, strict=True)
    ]
    best, novelty = names.best_new(features, captioner.familiar)
    return written, {"names": [names.names[n].singular for n in best], "novelty": novelty}


def gains_and_costs(job: Job) -> Row:
    captioner = capnb.load_captioner()
    assert captioner.recipe.naming
    shipped, record = captioner.recipe.naming.confidence, header(job)
    groups = {split: job.coco6k.split(split) for split in ("val", "test")}
    for group, examples in (groups | {"unfamiliar": job.unfamiliar}).items():
        features = extract_features(examples, captioner.recipe.backbone).load(examples)
        written, said = three_ways(captioner, features)
        rows = []
        for way in ("none", "swap", "placeholder"):
            for confidence in (
                CONFIDENCES if way == "placeholder" and group != "test" else [shipped]
            ):
                captions = np.where(said["novelty"] > confidence, written[way], written["none"])
                row = measure(captions.tolist(), written["none"], said["names"], examples, group)
                rows.append({"way": way, "confidence": confidence} | row)
        asked = said["novelty"] > shipped
        each = []
        for i in (i for i in range(len(examples)) if asked[i] or group == "unfamiliar"):
            row = {way: written[way if asked[i] else "none"][i] for way in written}
            row |= {"id": examples[i].id, "name": said["names"][i], "asked": bool(asked[i])}
            each.append(
                row | {"subject": examples[i].captions[0]} if group == "unfamiliar" else row
            )
        record[group] = {"photographs": len(examples), "rows": rows, "captions": each}
        if group == "unfamiliar":
            subjects = (example.captions for example in examples)
            record[group]["zero_shot"] = sum(map(names_its_subject, said["names"], subjects))
    return record


def measure(
    captions: list[str],
    plain: list[str],
    names: list[str],
    examples: list[capnb.Example],
    group: str,
) -> Row:
    references = [example.captions for example in examples]
    if group == "unfamiliar":
        return {"named": sum(map(names_its_subject, captions, references))}
    changed = [
        i for i, caption in enumerate(captions) if caption != plain[i] and names[i] in caption
    ]
    said = [re.search(rf"\b{names[i]}", " ".join(references[i]), re.I) for i in changed]
    return {
        "CIDEr": round(float(cider_each(captions, references).mean()), 2),
        "new_names": len(changed),
        "in_no_reference": said.count(None),
    }
