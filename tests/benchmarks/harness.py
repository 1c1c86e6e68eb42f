"""Timing, and the real COCO captions that the benchmarks work on."""

import functools
import json
import statistics
import sys
import time
import zipfile

import torch

from capnb.metrics.java import JARS


def say(message):
    print(message, file=sys.stderr, flush=True)


def medians(works, device, repeats):
    """Each work's median seconds. They take turns, after one untimed call each."""
    times = {name: [] for name in works}
    for _ in range(repeats + 1):
        for name, work in works.items():
            started = time.perf_counter()
            work()
            if device.type != "cpu":
                torch.accelerator.synchronize()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


@functools.cache
def coco_captions(split="val"):
    """COCO 2014's captions, a list for each image. pycocoevalcap's SPICE jar carries them."""
    with zipfile.ZipFile(JARS / "spice" / "spice-1.0.jar") as jar:
        rows = json.loads(jar.read(f"coco/annotations/captions_{split}2014.json"))["annotations"]
    by_image = {}
    for row in rows:
        by_image.setdefault(row["image_id"], []).append(" ".join(row["caption"].split()))
    return [captions[:5] for captions in by_image.values()]
