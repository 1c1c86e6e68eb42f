"""Recurrent cells as modules: an LSTM, a cell built from a graph, and the supernet of all graphs.

Each splits its first product W [x; h] in two. `read` is the half that needs only the input, so a
model can apply it to a whole caption before the loop over time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from capnb.cell import ACTIVATIONS, Cell

# (the input after `read`, state) → (output, next state)
Recurrence = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "elu": F.elu,
    "celu": lambda x: F.celu(x, alpha=1.3),  # with α = 1 it would be the same function as elu
    "gelu": F.gelu,
    "leaky_relu": F.leaky_relu,
    "silu": F.silu,
}


class RecurrentCell(nn.Module, ABC):
    read: nn.Linear
    state_width: int

    @abstractmethod
    def recurrence(self) -> Recurrence:
        """The function to call at each time step, with what does not change prepared once."""

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.recurrence()(self.read(x), state)


class LstmCell(RecurrentCell):
    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.read = nn.Linear(input_width, 4 * width)
        self.recur = nn.Linear(width, 4 * width, bias=False)
        self.state_width = 2 * width  # the hidden state and the memory, side by side
        # The forget gate starts nearly open: the same head start that a GraphCell's gates get.
        nn.init.constant_(self.read.bias[width : 2 * width], 2.0)

    def recurrence(self) -> Recurrence:
        def step(x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
            h, memory = state.chunk(2, dim=-1)
            write, keep, candidate, show = (x + self.recur(h)).chunk(4, dim=-1)
            memory = keep.sigmoid() * memory + write.sigmoid() * candidate.tanh()
            h = show.sigmoid() * memory.tanh()
            return h, torch.cat([h, memory], dim=-1)

        return step


def node_value(product: Tensor, source: Tensor, activation: str, gated: bool) -> Tensor:
    """One node, from `product` = [W source; W_c source]."""
    if not gated:
        return FUNCTIONS[activation](product)
    candidate, gate = product.chunk(2, dim=-1)
    # c ⊙ f(W h) + (1 − c) ⊙ h
    return torch.addcmul(source, gate.sigmoid(), FUNCTIONS[activation](candidate) - source)


def bounded(h: Tensor) -> Tensor:
    """Shrink a state whose root mean square is over 1, so that no cell can blow up."""
    return h * h.square().mean(dim=-1, keepdim=True).clamp(min=1).rsqrt()


class GraphCell(RecurrentCell):
    """The module that a `Cell` describes."""

    def __init__(self, cell: Cell, input_width: int, width: int) -> None:
        super().__init__()
        self.cell, self.state_width = cell, width
        products = width * (2 if cell.gated else 1)
        self.read = nn.Linear(input_width, products)
        self.recur = nn.Linear(width, products, bias=False)
        self.edges = nn.ModuleDict(
            {f"{i}-{j}": nn.Linear(width, products) for i, j in self._edges_to_own()}
        )
        # Half-open gates would halve the state at every node, and the image would be forgotten
        # within a word or two. So the later nodes' gates start nearly shut.
        for edge in self.edges.values():
            nn.init.constant_(edge.get_parameter("bias")[width:], -2.0)

    def _edges_to_own(self) -> Iterable[tuple[int, int]]:
        return zip(self.cell.parents[1:], range(2, self.cell.nodes + 1), strict=True)

    def recurrence(self) -> Recurrence:
        cell, leaves, families = self.cell, self.cell.leaves, []
        for parent in sorted(set(cell.parents[1:])):  # siblings share an input, so one product
            children = cell.children(parent)
            edges = [self.edges[f"{parent}-{child}"] for child in children]
            weight = _joined([edge.get_parameter("weight") for edge in edges])
            bias = _joined([edge.get_parameter("bias") for edge in edges])
            families.append((parent, children, weight, bias))

        def step(x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
            nodes = {1: node_value(x + self.recur(h), h, cell.activations[0], cell.gated)}
            for parent, children, weight, bias in families:
                products = F.linear(nodes[parent], weight, bias).chunk(len(children), dim=-1)
                for child, product in zip(children, products, strict=True):
                    activation = cell.activations[child - 1]
                    nodes[child] = node_value(product, nodes[parent], activation, cell.gated)
            h = bounded(torch.stack([nodes[leaf] for leaf in leaves]).mean(dim=0))
            return h, h

        return step


def _joined(parts: list[nn.Parameter]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


class Supernet(GraphCell):
    """Weights for every possible edge. Assign a graph to `cell` to choose which ones run.

    An edge that does not run gets no gradient at all, not a zero one. So Adam skips it, and neither
    momentum nor weight decay moves it.
    """

    def __init__(self, nodes: int, gated: bool, input_width: int, width: int) -> None:
        chain = Cell(activations=ACTIVATIONS[:1] * nodes, parents=tuple(range(nodes)), gated=gated)
        super().__init__(chain, input_width, width)

    def _edges_to_own(self) -> Iterable[tuple[int, int]]:
        return ((i, j) for j in range(2, self.cell.nodes + 1) for i in range(1, j))

    def extract(self, cell: Cell) -> GraphCell:
        """A standalone cell with a copy of the weights that it would use here."""
        standalone = GraphCell(cell, self.read.in_features, self.state_width)
        shared = self.state_dict()
        standalone.load_state_dict({name: shared[name] for name in standalone.state_dict()})
        return standalone.to(self.read.weight.device)


def build_cell(cell: Cell | str, input_width: int, width: int) -> RecurrentCell:
    if isinstance(cell, Cell):
        return GraphCell(cell, input_width, width)
    return LstmCell(input_width, width)
