"""Rehearse COCO: its recipes and the `coco` profile's chapters, for three updates at full size.

The pictures are drawn scenes in COCO's layout, CLIP has untrained weights, and the detector's
features are noise. So this shows that everything runs, and nothing about how well it learns.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import open_clip
import torch
from PIL import Image
from safetensors.torch import save_file

import capnb
from capnb.data.scenes import make_scenes

ROOT = Path(__file__).resolve().parents[1]
SPLITS = ["train"] * 8 + ["restval"] * 2 + ["val"] * 4 + ["test"] * 2
SHORT = ["train.max_steps=3", "train.validations_per_epoch=1"]
SHORT_SEARCH = ["search.updates=3", "search.candidates=2"]


def write_coco(folder: Path, regions: Path) -> None:
    """The Karpathy split's file, COCO's two folders of pictures, and bottom-up npz files."""
    generator, images = np.random.default_rng(0), []
    scenes = make_scenes({"train": len(SPLITS)}).examples
    regions.mkdir()
    for number, (scene, split) in enumerate(zip(scenes, SPLITS, strict=True), start=1):
        part = "train2014" if split == "train" else "val2014"
        name = f"COCO_{part}_{number:012}.jpg"
        (folder / part).mkdir(parents=True, exist_ok=True)
        picture = Image.open(scene.image).resize((640, 480) if number % 2 else (427, 640))
        picture.convert("L" if number == 1 else "RGB").save(folder / part / name)  # some are grey
        sentences = [{"raw": c, "tokens": c.lower().rstrip(".").split()} for c in scene.captions]
        place = {"filepath": part, "filename": name, "imgid": number - 1, "cocoid": number}
        images.append(place | {"split": split, "sentences": sentences})
        boxes = generator.integers(10, 101)
        np.savez(regions / f"{number}.npz", feat=generator.random((boxes, 2048), np.float32))
    (folder / "dataset_coco.json").write_text(json.dumps({"images": images, "dataset": "coco"}))


def write_untrained_clip(path: Path) -> None:
    torch.manual_seed(0)
    name = capnb.load_recipe("camel-coco-xe").backbone.name
    save_file(open_clip.create_model(name).state_dict(), path)


def run(*arguments: object, folder: Path, **variables: str) -> None:
    print(*arguments, flush=True)
    # The chapters' kernel must be this environment's Python.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    own = {"CAPNB_CACHE": str(folder / "cache"), "CAPNB_RUNS": str(folder / "runs"), "PATH": path}
    command = [sys.executable, "-m", *map(str, arguments)]
    subprocess.run(command, cwd=folder, env=os.environ | own | variables, check=True)


def check_recipes(folder: Path, clip: str) -> None:
    detector = "backbone.weights=bottom-up"
    jobs = [
        ("train", "camel-coco-xe", [clip]),
        ("train", "camel-coco-mesh-xe", [clip]),
        ("train", "camel-coco", []),
        ("train", "show-tell-coco", [detector]),
        ("search", "search-coco", [detector, *SHORT_SEARCH]),
        ("train", "autocaption-coco-xe", [detector, "model.cell=runs/search-coco/cell.json"]),
        ("train", "autocaption-coco", []),
    ]
    for job, recipe, changes in jobs:
        common = [recipe, "--data", "coco", "--out", f"runs/{recipe}"]
        common += [word for change in SHORT + changes for word in ("--set", change)]
        run("capnb", job, *common, folder=folder)
        if recipe in ("camel-coco", "autocaption-coco"):
            run("capnb", "evaluate", *common, folder=folder)
    shutil.rmtree(folder / "runs")  # a checkpoint takes over a gigabyte


def check_chapters(folder: Path, clip: str, pattern: str) -> None:
    shutil.copytree(ROOT / "book", folder / "book")
    chapters = sorted((folder / "book").glob(f"{pattern}.ipynb"))
    options = ["-q", "--nbmake", "--nbmake-timeout=3600", "--durations=0"]
    changes = shlex.join([clip, *SHORT, *SHORT_SEARCH])
    profile = {"CAPNB_PROFILE": "coco", "CAPNB_DATA": str(folder / "coco"), "CAPNB_SET": changes}
    run("pytest", *options, *chapters, folder=folder, **profile)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chapters", default="*", help="a pattern for the chapters to run")
    parser.add_argument("--only", choices=("recipes", "chapters"), help="check just one of the two")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_coco(folder / "coco", folder / "bottom-up")
        write_untrained_clip(weights := folder / "untrained-clip.safetensors")
        if options.only != "chapters":
            check_recipes(folder, f"backbone.weights={weights}")
        if options.only != "recipes":
            check_chapters(folder, f"backbone.weights={weights}", options.chapters)
    print("Everything ran, on stand-in pictures and untrained backbones.")


if __name__ == "__main__":
    main()
