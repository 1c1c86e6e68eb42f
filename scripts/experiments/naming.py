"""What the default model's open vocabulary gains and costs, and which nouns it says of people."""

import runpy
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import capnb
from capnb.captioner import DEFAULT_MODEL
from capnb.features import Features, extract_features
from capnb.files import read_json
from capnb.metrics.objects import objects_in
from capnb.runs.evaluation import caption_all
from capnb.runtime import Runtime
from experiments.audit import header, measure
from experiments.captioners import names_its_subject
from experiments.plan import Job, Row, experiments

GUIDANCES = (0.0, 0.25, 0.5, 0.75, 1.0, 1.5)
PEOPLE = 1000


def captions_of(captioner: capnb.Captioner, features: Features) -> dict[str, str]:
    return caption_all(captioner, features.examples, features, Runtime())


def added_nouns(caption: str, captioner: capnb.Captioner) -> list[str]:
    """Its words that have no learned vector, since the training captions hardly use them."""
    vocabulary = captioner.vocabulary
    return [vocabulary.tokens[i] for i in vocabulary.encode(caption) if i >= vocabulary.learned]


def gains_and_costs(job: Job) -> Row:
    """Both stages at each guidance. The test split is read only at the shipped setting."""
    shipped, everyday = capnb.load_captioner(), job.beside_coco("everyday")
    assert shipped.recipe.naming
    guidance, faults = (
        shipped.recipe.naming.guidance,
        runpy.run_path(everyday / "check.py")["faults"],
    )
    labels = read_json(everyday / "labels.json")
    groups = {
        "everyday": [capnb.Example(file, everyday / file, (), None) for file in labels],
        "unfamiliar": job.unfamiliar,
        "val": job.coco6k.split("val"),
    }
    features = {g: extract_features(some, shipped.recipe.backbone) for g, some in groups.items()}
    stage = experiments()[f"{DEFAULT_MODEL}-xe"]
    capnb.train(stage.load(), job.coco6k, stage.out)  # at once, if it is there
    rows, shown = [], {}
    for name, captioner in {
        stage.name: capnb.load_captioner(stage.out),
        DEFAULT_MODEL: shipped,
    }.items():
        for captioner.model.guidance in sorted({*GUIDANCES, guidance}):
            written = {group: captions_of(captioner, features[group]) for group in groups}
            true = {id: not faults(text, labels[id]) for id, text in written["everyday"].items()}
            named = {
                e.id: names_its_subject(written["unfamiliar"][e.id], e.captions)
                for e in job.unfamiliar
            }
            val = measure(written["val"], job.coco6k.references("val"))
            rows.append(
                {"model": name, "guidance": captioner.model.guidance}
                | {"true": sum(true.values()), "named": sum(named.values())}
                | {"words": round(fmean(len(t.split()) for t in written["everyday"].values()), 2)}
                | {"val_CIDEr": val["CIDEr"], "val_inventing": val["inventing"]}
            )
            if captioner is shipped and captioner.model.guidance == guidance:
                subjects = {id: label["subject"][0] for id, label in labels.items()}
                shown["everyday"] = _listed(written["everyday"], subjects, true)
                subjects = {example.id: example.captions[0] for example in job.unfamiliar}
                shown["unfamiliar"] = _listed(written["unfamiliar"], subjects, named)
    sizes = {group: len(examples) for group, examples in groups.items()}
    return header(job) | {"guidance": guidance, "photographs": sizes, "rows": rows} | shown


def _listed(captions: dict[str, str], subjects: dict[str, str], passed: dict[str, bool]) -> list:
    return [
        {"id": id, "subject": subjects[id], "caption": text, "passed": passed[id]}
        for id, text in captions.items()
    ]


def is_of_people(references: Sequence[str]) -> bool:
    return sum("person" in objects_in(text) for text in references) >= 3


def nouns_for_people(job: Job) -> Row:
    """Every added noun in the captions of Flickr8k's first photographs of people, to be read."""
    captioner = capnb.load_captioner()
    examples = [e for e in job.flickr8k.split("train") if is_of_people(e.captions)][:PEOPLE]
    captions = captions_of(captioner, extract_features(examples, captioner.recipe.backbone))
    added = {id: added_nouns(text, captioner) for id, text in captions.items()}
    return header(job) | {
        "photographs": len(captions),
        "nouns": dict(Counter(noun for nouns in added.values() for noun in nouns).most_common()),
        "captions": {id: captions[id] for id, nouns in added.items() if nouns},
    }
