"""`capnb score` and `capnb compare`. Only the picture score needs PyTorch."""

import json
import os
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from capnb.cli.commands import dataset_of, print_result, print_scores
from capnb.data import Dataset
from capnb.errors import CapnbError
from capnb.metrics import comparison, objects, scores
from capnb.metrics.results import captions_by_id, check_for_marks, read_results, without_marks
from capnb.progress import note


def score(options: Namespace) -> None:
    wants_picture = options.picture_score or options.ref_picture_score or options.picture_model
    wants_objects = options.invented_objects or options.instances
    if not options.data and (wants_objects or options.ref_picture_score or not wants_picture):
        raise CapnbError("Give --references PATH. Only --picture-score can do without them.")
    captions = _results(options, comparison.find_results(options.results))
    found: dict[str, Any] = dict.fromkeys(scores.METRICS)
    dataset = dataset_of(options, warn=False) if options.data else None
    if dataset is not None:
        dataset, (captions,) = _paired(options, dataset, [captions])
        note(f"Scoring {len(captions):,} of the {len(dataset):,} images in {dataset.name}.")
        found = signed = scores.score_images(
            captions,
            dataset.references(),
            meteor=not options.no_meteor,
            spice=options.spice,
            java=not options.no_java,
        ).overall
        found |= _invented_objects(options, captions, dataset) if wants_objects else {}
    found |= _picture_scores(options, captions, dataset) if wants_picture else {}
    found |= {"signature": signed.signature} if dataset is not None else {}
    print_scores(found, options.json)


def _results(options: Namespace, file: Path) -> dict[str, str]:
    return read_results(file, options.result_column, options.encoding, options.image_column)


def _paired(
    options: Namespace, dataset: Dataset, systems: list[dict[str, str]]
) -> tuple[Dataset, list[dict[str, str]]]:
    """Match each system's captions to the references' ids, and drop the words of --marks."""
    systems = [captions_by_id(captions, dataset) for captions in systems]
    if options.marks is None:
        references = dataset.references()
        for captions in systems:
            check_for_marks(captions.values(), [text for id in captions for text in references[id]])
        return dataset, systems
    marks = options.marks.split(",")
    examples = tuple(
        replace(example, captions=tuple(without_marks(text, marks) for text in example.captions))
        for example in dataset.examples
    )
    bare = [{id: without_marks(text, marks) for id, text in some.items()} for some in systems]
    return replace(dataset, examples=examples), bare


def _invented_objects(
    options: Namespace, captions: dict[str, str], dataset: Dataset
) -> dict[str, Any]:
    instances = options.instances or objects.find_instances(options.data)
    found = objects.invented_objects(captions, dataset, instances)
    note(f"Objects are checked against {objects.TRUTHS[found.truth]}.")
    return {
        "invented-by-caption": found.by_caption,
        "invented-by-mention": found.by_mention,
        "invented-against": found.truth,
    }


def _picture_scores(
    options: Namespace, captions: dict[str, str], dataset: Dataset | None
) -> dict[str, float]:
    from capnb.metrics.picture import SIGLIP, PictureScore, picture_of

    if dataset is None:  # the results' ids are then the pictures' paths
        images, references = [Path(options.images or "", name) for name in captions], None
    else:
        examples = {example.id: example for example in dataset.examples}
        images = [picture_of(examples[id]) for id in captions]
        references = [examples[id].captions for id in captions]
    metric = PictureScore(options.picture_model or SIGLIP, options.device)
    each = metric.score_each(
        images, list(captions.values()), references if options.ref_picture_score else None
    )
    return {name: float(values.mean()) for name, values in each.items()}


def compare(options: Namespace) -> None:
    dataset = dataset_of(options, warn=False)
    a, b = _runs(options, options.a), _runs(options, options.b)
    dataset, runs = _paired(options, dataset, a + b)
    a, b = runs[: len(a)], runs[len(a) :]
    found = comparison.compare(a, b, dataset.references(), java=not options.no_java)
    if options.json:
        signed = {metric: row | {"signature": found.signature} for metric, row in found.items()}
        print_result(json.dumps(signed))
        return
    print_result(f"{'':8} {'A':>7} {'B':>7} {'A - B':>8}   {'95% interval':18} detectable")
    for metric, row in found.items():
        verdict = "A is ahead" if row["low"] > 0 else "B is ahead" if row["high"] < 0 else "unclear"
        interval = f"{row['low']:+.2f} to {row['high']:+.2f}"
        numbers = f"{row['a']:7.2f} {row['b']:7.2f} {row['difference']:+8.2f}"
        print_result(f"{metric:8} {numbers}   {interval:18} {row['detectable']:10.2f}   {verdict}")
    print_result(_coverage(len(a), len(b)))
    print_result(found.signature)


def _runs(options: Namespace, side: str) -> list[dict[str, str]]:
    # Commas separate runs, except in the name of an existing path, such as a sweep's folder.
    sources = [side] if os.path.exists(side) else filter(None, side.split(","))
    return [_results(options, file) for source in sources for file in comparison.find_runs(source)]


def _coverage(a: int, b: int) -> str:
    if a == b == 1:
        return (
            "With one run a side, the intervals cover the images only: the gap may be the luck of "
            "a seed.\nTo cover the seeds too, give several runs a side, as in A0,A1,A2 B0,B1,B2."
        )
    single = (
        "\nThe single run is assumed to vary with its seed as much as the other side's runs do."
    )
    covered = f"Runs: {a} of A and {b} of B. The intervals cover the images and the seeds."
    return covered + single if 1 in (a, b) else covered
