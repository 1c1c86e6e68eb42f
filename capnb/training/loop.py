"""The one training loop. What happens between passes is left to a `Reviewer`."""

import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from capnb.features.extract import ahead
from capnb.progress import progress_bar
from capnb.training.batches import Batch, Split
from capnb.training.checkpoint import deferred_interrupt, load_checkpoint, save_checkpoint
from capnb.training.trainer import Trainer, learning_rate

Row = dict[str, Any]
CURVE_POINTS = 200


@dataclass
class History:
    train: list[Row] = field(default_factory=list)  # means over a few updates
    validation: list[Row] = field(default_factory=list)  # one row for each review
    seconds: float = 0.0
    finished: bool = False

    def best(self) -> float:
        """The validation CIDEr of the saved model: the target network, where there is one."""
        return max(row["target" if "target" in row else "online"] for row in self.validation)


class Reviewer(Protocol):
    def review(self, trainer: Trainer, history: History) -> Row:
        """Look at the model, perhaps save it, and say what was seen. "stop" ends the run."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def seed_torch(*numbers: int) -> None:
    """Each update draws from a seed of its own, so a checkpoint needs no random state."""
    torch.manual_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))


class Loop:
    def __init__(
        self, trainer: Trainer, split: Split, reviewer: Reviewer, seed: int, folder: Path
    ) -> None:
        self.trainer, self.split, self.reviewer = trainer, split, reviewer
        self.seed, self.folder, s = seed, folder, trainer.settings
        self.per_epoch = math.ceil(len(split) / s.batch_size)
        self.total = min(s.epochs * self.per_epoch, s.max_steps or 2**62)
        self.history, self.recent = History(), list[Row]()
        if state := load_checkpoint(folder):
            trainer.load_state_dict(state["trainer"])
            reviewer.load_state_dict(state["reviewer"])
            self.history, self.recent = History(**state["history"]), state["recent"]
        self.saved_at = time.monotonic()

    def run(self, watch: Callable[[History], None] | None = None) -> History:
        trainer, history = self.trainer, self.history
        interval = float(os.environ.get("CAPNB_CHECKPOINT_SECONDS", "120"))
        bar = progress_bar(self.folder.name, self.total, trainer.steps, unit="step")
        with bar, deferred_interrupt() as interrupted:
            for pieces in () if history.finished else self._batches():
                step = trainer.steps + 1
                seed_torch(self.seed, step, trainer.runtime.rank)
                trainer.objective.prepare(trainer.model, (step - 1) // self.per_epoch, step)
                rate = learning_rate(trainer.settings, step, self.total)
                self.recent.append(trainer.step(pieces, rate))
                reviewed = self._review_is_due(step)
                if reviewed or step % math.ceil(self.total / CURVE_POINTS) == 0:
                    history.train.append(self._place(step) | {"rate": rate} | self._means())
                    bar.set_postfix(loss=f"{history.train[-1]['loss']:.3f}", refresh=False)
                if reviewed:
                    seen = self.reviewer.review(trainer, history)
                    history.finished = seen.pop("stop", False) or step == self.total
                    history.validation.append(self._place(step) | seen)
                if watch and not self.recent:
                    watch(history)
                stop = interrupted.is_set()
                if reviewed or stop or time.monotonic() - self.saved_at > interval:
                    self._save()
                bar.update()
                if stop:
                    raise KeyboardInterrupt
                if history.finished:
                    break
        return history

    def _review_is_due(self, step: int) -> bool:
        reviews = self.trainer.settings.validations_per_epoch
        crossed = step * reviews // self.per_epoch > (step - 1) * reviews // self.per_epoch
        return crossed or step == self.total

    def _place(self, step: int) -> Row:
        return {"step": step, "epoch": round(step / self.per_epoch, 3)}

    def _means(self) -> Row:
        rows, count, means = self.trainer.runtime.gather(self._plain()), len(self.recent), Row()
        for row in rows:  # the processes' rows for one update add up to the whole batch
            for name, value in row.items():
                means[name] = means.get(name, 0.0) + value / count
        self.recent = []
        return {name: round(value, 5) for name, value in means.items()}

    def _plain(self) -> list[Row]:
        return [{name: float(value) for name, value in row.items()} for row in self.recent]

    def _batches(self) -> Iterator[list[tuple[Batch, float]]]:
        """This process's pieces of each remaining batch. A GPU's are read while it computes."""
        trainer, device = self.trainer, self.trainer.runtime.device
        count = trainer.settings.accumulate * trainer.runtime.processes

        def read(images: list[int]) -> list[tuple[Batch, float]]:
            whole = trainer.objective.size(self.split, images)
            return [
                (self.split.batch(piece), trainer.objective.size(self.split, piece) / whole)
                for piece in trainer.runtime.share([images[i::count] for i in range(count)])
                if piece
            ]

        for pieces in (map if device.type == "cpu" else ahead)(read, self._images()):
            yield [(batch.to(device), share) for batch, share in pieces]

    def _images(self) -> Iterator[list[int]]:
        size, order = self.trainer.settings.batch_size, list[int]()
        for step in range(self.trainer.steps, self.total):
            epoch, place = divmod(step, self.per_epoch)
            if place == 0 or not order:
                order = self.split.order(self.seed, epoch)
            yield order[place * size : (place + 1) * size]

    def _save(self) -> None:
        now = time.monotonic()
        self.history.seconds += now - self.saved_at
        self.saved_at = now
        if self.trainer.runtime.is_main:
            state = {"trainer": self.trainer.state_dict(), "reviewer": self.reviewer.state_dict()}
            curves = {"history": asdict(self.history), "recent": self._plain()}
            save_checkpoint(self.folder, state | curves)
