"""A run's folder: what it was started with, and the checkpoint to go on from."""

import contextlib
import pickle
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from capnb.errors import CapnbError
from capnb.files import atomic_writer, check_stamp, exclusive, read_stamped, stamp, write_json
from capnb.recipe import Recipe, differences
from capnb.runtime import Runtime

VERSION = 1


def read_start(folder: Path) -> dict[str, Any]:
    return read_stamped(folder / "recipe.json", "run", VERSION)


def check_same_recipe(folder: Path, recipe: Recipe) -> None:
    before = Recipe.model_validate(read_start(folder)["recipe"])
    # A starting model may move: `claim` knows it by its weights.
    old, new = (r.model_dump(mode="json", exclude={"start_from"}) for r in (before, recipe))
    if changes := differences(old, new):
        raise CapnbError(
            f"{folder} holds a run with another recipe ({'; '.join(changes[:5])}). "
            "Choose another folder, or use that run's recipe.json as the recipe."
        )


def check_folder(folder: Path, recipe: Recipe) -> None:
    """Refuse a folder that holds anything but this recipe's run."""
    if (folder / "recipe.json").exists():
        check_same_recipe(folder, recipe)
    elif any((folder / name).exists() for name in ("model.json", "checkpoint.pt", "cell.json")):
        raise CapnbError(f"{folder} already holds a model or a cell. Choose another folder.")


@contextlib.contextmanager
def claim(folder: Path, recipe: Recipe, inputs: dict[str, Any], runtime: Runtime) -> Iterator[None]:
    """Hold `folder` for this run. `inputs` are digests of what the recipe only names."""
    if not runtime.is_main:
        yield
        return
    with exclusive(folder):
        check_folder(folder, recipe)
        if not (folder / "recipe.json").exists():
            start = {"recipe": recipe.model_dump(mode="json"), "inputs": inputs}
            write_json(folder / "recipe.json", stamp("run", VERSION) | start)
        elif changed := _changed(read_start(folder)["inputs"], inputs):
            raise CapnbError(
                f"The {' and the '.join(changed)} changed since the run in {folder} began. "
                "Choose another folder."
            )
        for leftover in folder.glob("**/.*.partial"):  # from a process killed while writing
            leftover.unlink()
        yield


def _changed(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [name for name in before | now if before.get(name) != now.get(name)]


def save_checkpoint(folder: Path, state: dict[str, Any]) -> None:
    with atomic_writer(folder / "checkpoint.pt") as file:
        try:
            torch.save(stamp("checkpoint", VERSION) | state, file)
        except RuntimeError as error:  # how torch reports a failed write
            raise OSError(0, "the disk is full or failing") from error


def load_checkpoint(folder: Path) -> dict[str, Any] | None:
    path = folder / "checkpoint.pt"
    if not path.exists():
        return None
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError):
        raise CapnbError(f"{path} is damaged. Delete it to start this run again.") from None
    return check_stamp(state, "checkpoint", VERSION, path)


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Turn a first Ctrl-C or SIGTERM into a flag, so that the update under way can finish."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return

    def handle(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
