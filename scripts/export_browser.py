"""Write the files that caption in the book's pages: the model as ONNX, and a runtime for it."""

import argparse
import functools
import gzip
import hashlib
import inspect
import io
import json
import logging
import shutil
import subprocess
import sys
import tarfile
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from export_graphs import Graph, graphs, to_onnx

from capnb import Captioner
from capnb.book import photos
from capnb.captioner import DEFAULT_MODEL, NO_SCENE_CHANCE, NO_SCENE_WARNING
from capnb.errors import CAUTION, CapnbError
from capnb.features.names import no_scene_tokens
from capnb.files import write_bytes
from capnb.models.open_vocabulary import FLOOR
from capnb.runs.model_files import load_model
from capnb.settings.environment import cache_folder

RUNTIME = "onnxruntime-web@1.31.1"
RUNTIME_SHA256 = "bdccdb9fbb9ab537247c0c734e9b1d2b1b338b4f2a09faa58f0dc1cfa27c312c"
RUNTIME_FILES = {  # a reader fetches one pair: the second is twice the size
    "wasm": {"script": "ort.wasm.bundle.min.mjs", "binary": "ort-wasm-simd-threaded.wasm"},
    "webgpu": {
        "script": "ort.webgpu.bundle.min.mjs",
        "binary": "ort-wasm-simd-threaded.asyncify.wasm",
    },
}
EXAMPLES = ("cat", "coffee", "rocket")


def cached(name: str, digest: str, make: Callable[[], bytes]) -> Path:
    """A gzip file, named for what it was made from, so that a browser can keep it for good."""
    # Not ".gz": some servers would tell the browser to unpack it, and the page does that itself.
    path = cache_folder() / "browser" / f"{name}.{digest[:16]}.gzip"
    if not path.is_file():
        write_bytes(path, gzip.compress(make(), compresslevel=1, mtime=0))
    return path


def digest_of(graph: Graph) -> str:
    """Of its weights, its settings and the files of its code."""
    digest = hashlib.sha256()
    # The names' tables are buffers that `state_dict` leaves out.
    for tensor in [*graph.parameters(), *graph.buffers()]:
        digest.update(tensor.detach().contiguous().numpy())
    for module in graph.modules():
        settings = {k: v for k, v in vars(module).items() if isinstance(v, int | float | str)}
        digest.update(repr(settings | {"training": None}).encode())
    digest.update(repr([example.shape for example in graph.inputs.values()]).encode())
    for file in sorted({inspect.getfile(type(module)) for module in graph.modules()}):
        digest.update(Path(file).read_bytes())
    return digest.hexdigest()


@functools.cache
def runtime_archive() -> bytes:
    if not (npm := shutil.which("npm")):
        raise CapnbError(f"npm, which fetches {RUNTIME}, is not installed. It comes with Node.js.")
    with tempfile.TemporaryDirectory() as folder:
        command = [npm, "pack", RUNTIME, "--fetch-retries=0", "--loglevel=error"]
        if subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL).returncode:
            raise CapnbError(f"npm could not fetch {RUNTIME}.")
        archive = next(Path(folder).glob("*.tgz")).read_bytes()
    if hashlib.sha256(archive).hexdigest() != RUNTIME_SHA256:
        raise CapnbError(f"What npm gave for {RUNTIME} has the wrong checksum.")
    return archive


def runtime_file(name: str) -> bytes:
    with tarfile.open(fileobj=io.BytesIO(runtime_archive())) as archive:
        return archive.extractfile(f"package/dist/{name}").read()


def rules_of(captioner: Captioner) -> dict[str, Any]:
    """What turns the graphs' numbers into sentences."""
    return {
        "tokens": captioner.vocabulary.tokens,
        "after_an": sorted(captioner.vocabulary.after_an),
        "no_scene": {  # see `Captioner.has_no_scene`
            "tokens": no_scene_tokens(captioner.vocabulary),
            "chance": NO_SCENE_CHANCE,
            "floor": FLOOR,
            "message": f"This picture {NO_SCENE_WARNING}",
        },
        "steps": captioner.recipe.text.max_length + 1,  # the end token takes one
    } | captioner.recipe.decode.model_dump(mode="json")


def export(folder: Path, source: str = DEFAULT_MODEL) -> None:
    saved = load_model(source)
    recipe, captioner = saved.recipe, Captioner(saved, "cpu", "float32")
    kind = recipe.model.family, recipe.text.tokens, recipe.backbone.resize
    if kind != ("camel", "words", "squash") or not recipe.backbone.grid:
        raise CapnbError("The page runs only a CaMEL that reads a squashed grid and writes words.")

    def publish(name: str, digest: str, make: Callable[[], bytes]) -> dict[str, Any]:
        path = cached(name, digest, make)
        shutil.copyfile(path, folder / path.name)
        return {"path": path.name, "bytes": path.stat().st_size}

    folder.mkdir(parents=True, exist_ok=True)
    runtimes = {
        engine: {
            role: publish(name, RUNTIME_SHA256, functools.partial(runtime_file, name))
            for role, name in files.items()
        }
        for engine, files in RUNTIME_FILES.items()
    }
    rules = json.dumps(rules_of(captioner)).encode()
    model = {"rules": publish("rules.json", hashlib.sha256(rules).hexdigest(), lambda: rules)}
    for name, graph in graphs(captioner, saved.feature_width).items():
        model[name] = publish(f"{name}.onnx", digest_of(graph), functools.partial(to_onnx, graph))
    for name, photo in photos().items():
        if name in EXAMPLES:
            photo.save(folder / f"{name}.jpg", quality=92)
    manifest = {
        "runtimes": runtimes,
        "model": model,
        "examples": EXAMPLES,
        "image_size": recipe.backbone.image_size,
        "beam_size": recipe.decode.beam_size,
        "guidance": recipe.naming.guidance if recipe.naming else None,
        "caution": CAUTION,
    }
    # Last, because the page takes it to mean that everything is here.
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the site's _static/captioner/files")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a shipped model, or a folder")
    options = parser.parse_args(arguments)
    for exporter in ("torch.onnx", "onnxscript"):
        logging.getLogger(exporter).setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)  # the exporter's, about its own insides
    try:
        export(options.folder, options.model)
    except (CapnbError, ModuleNotFoundError, OSError) as error:
        sys.exit(f"The book's pages will not caption a reader's photograph. {error}")


if __name__ == "__main__":
    main()
