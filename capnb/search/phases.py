"""The two phases of a search: train the shared weights, then train the controller."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from capnb.cell import Cell
from capnb.data.vocabulary import Vocabulary
from capnb.decoding import greedy
from capnb.errors import CapnbError
from capnb.features.extract import chunks
from capnb.metrics.reward import Reward
from capnb.models import CaptionModel, ShowTell
from capnb.models.cells import Supernet
from capnb.models.interface import real_tokens
from capnb.progress import note, progress_bar
from capnb.recipe import Recipe
from capnb.search.controller import Controller, Reinforce
from capnb.settings import TrainSettings
from capnb.training.batches import Split
from capnb.training.loop import History, Row
from capnb.training.objectives import CrossEntropy
from capnb.training.trainer import Trainer


class SharedWeights(CrossEntropy):
    """Cross-entropy, with a newly sampled cell for each batch."""

    def __init__(self, settings: TrainSettings, supernet: Supernet, controller: Controller) -> None:
        super().__init__(settings)
        self.supernet, self.controller = supernet, controller

    @torch.no_grad()
    def prepare(self, model: CaptionModel, epoch: int, step: int) -> None:
        super().prepare(model, epoch, step)
        self.supernet.cell = self.controller(1).cells[0]


class CellJudge:
    """Scores cells on validation images with the shared weights, and so without training them."""

    def __init__(self, model: ShowTell, val: Split, vocabulary: Vocabulary, recipe: Recipe) -> None:
        assert isinstance(model.cell, Supernet) and recipe.search
        self.model, self.supernet, self.val = model, model.cell, val
        self.settings, self.steps = recipe.search, recipe.text.max_length + 1
        self.reward = Reward(val.references(), vocabulary, count_end=False)

    @torch.no_grad()
    def __call__(self, cells: Sequence[Cell], images: Sequence[int] | None = None) -> list[float]:
        """Each cell's reward on the same images: by default, all of validation."""
        for cell in cells:
            if cell.nodes > self.settings.nodes or cell.gated != self.settings.gated:
                raise CapnbError(f"This supernet has no weights for the cell {cell}.")
        images = range(len(self.val)) if images is None else images
        totals = torch.zeros(len(cells), dtype=torch.float64)
        for some in chunks(images, 250):
            batch = self.val.batch(some).to(self.model.first_state.device)
            state = self.model.eval().encode(batch.regions)  # the same for every cell
            for i, cell in enumerate(cells):
                self.supernet.cell = cell
                if self.settings.reward == "cider":
                    totals[i] += self.reward(
                        some, greedy(self.model, state, self.steps).tokens
                    ).sum()
                else:
                    targets = batch.captions[real_tokens(batch.captions)]
                    loss = F.cross_entropy(self.model.logits(state, batch.captions), targets)
                    totals[i] -= float(loss) * len(some)
        return (totals / len(images)).tolist()


class ControllerPhase:
    """The loop's reviewer: after each pass over the training split, the controller has its turn."""

    def __init__(self, controller: Controller, judge: CellJudge) -> None:
        self.controller, self.judge, self.settings = controller, judge, controller.settings
        self.reinforce = Reinforce(controller)
        self.trace: list[Row] = []
        self.tried: list[tuple[float, Row]] = []  # (lead over the rest of its draw, cell)

    def review(self, trainer: Trainer, history: History) -> Row:
        s = self.settings
        if len(history.validation) < s.warmup_epochs * trainer.settings.validations_per_epoch:
            return {}
        with progress_bar("Controller", s.updates, leave=False) as bar:
            for _ in range(s.updates):
                images = torch.randperm(len(self.judge.val))[: s.reward_images].tolist()
                draw = self.controller(s.cells_per_update)
                rewards = self.judge(draw.cells, images)
                self.trace.append({"step": trainer.steps} | self.reinforce.update(draw, rewards))
                for reward, cell in zip(rewards, draw.cells, strict=True):
                    self.tried.append((reward - self.trace[-1]["reward"], cell.model_dump()))
                bar.update()
        reward = sum(row["reward"] for row in self.trace[-s.updates :]) / s.updates
        note(f"Step {trainer.steps}: reward {reward:.3f}, entropy {self.trace[-1]['entropy']:.2f}")
        return {"reward": round(reward, 4), "entropy": self.trace[-1]["entropy"]}

    @torch.no_grad()
    def candidates(self) -> list[Cell]:
        """The controller's samples. Random search has no policy to show for its budget, so it
        offers the cells that did best when they were tried."""
        if self.settings.method == "random" and self.tried:
            best = sorted(self.tried, key=lambda entry: -entry[0])[: self.settings.candidates]
            return list(dict.fromkeys(Cell(**cell) for _, cell in best))
        return list(dict.fromkeys(self.controller(self.settings.candidates).cells))

    def state_dict(self) -> dict[str, Any]:
        return {"reinforce": self.reinforce.state_dict(), "trace": self.trace, "tried": self.tried}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reinforce.load_state_dict(state["reinforce"])
        self.trace, self.tried = state["trace"], state["tried"]
