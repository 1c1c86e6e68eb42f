"""Where the work runs: the device, its precision, and the other processes if there are any."""

import contextlib
import os
import platform
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from capnb.errors import CapnbError

T = TypeVar("T")


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or `CAPNB_DEVICE`, or the best that is there: CUDA, MPS, then CPU."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    name = name or os.environ.get("CAPNB_DEVICE")
    if not name:
        return torch.device(next((kind for kind, there in available.items() if there), "cpu"))
    try:
        device = torch.device(name)
    except RuntimeError:
        raise CapnbError(f"{name!r} is not a device. Use cpu, cuda, cuda:1 or mps.") from None
    if device.type != "cpu" and not available.get(device.type):
        raise CapnbError(f"PyTorch finds no {device.type} device here. Use cpu.")
    return device


def autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """bfloat16 on the GPUs that have it. It has float32's range, so the loss needs no scaling."""
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.autocast("cuda", torch.bfloat16)
    return contextlib.nullcontext()


class Runtime:
    """One process, or this one's part in a job started by `torchrun` or `accelerate launch`."""

    def __init__(self, device: str | torch.device | None = None) -> None:
        self.device, self.rank = choose_device(device), 0
        self.processes = int(os.environ.get("WORLD_SIZE", "1"))
        if self.processes > 1:
            from accelerate import PartialState

            # Without cpu=True, CPU processes would each train a copy of their own, silently.
            state = PartialState(cpu=self.device.type == "cpu")
            if state.num_processes != self.processes:
                raise CapnbError(f"{state.num_processes} of {self.processes} processes joined.")
            self.rank = state.process_index
            self.device = self.device if self.device.type == "cpu" else state.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, items: list[T]) -> list[T]:
        """This process's items. None is repeated to even out the shares."""
        return items[self.rank :: self.processes]

    def gather(self, items: list[T]) -> list[T]:
        """Every process's items. It also makes all of them wait for the slowest."""
        if self.processes == 1:
            return items
        from accelerate.utils import gather_object

        return list(gather_object(items))

    def sum_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        if self.processes == 1:
            return
        from accelerate.utils import reduce

        parameters = list(parameters)
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        total = reduce(torch.cat([part.flatten() for part in parts]), "sum")
        for parameter, part in zip(
            parameters, total.split([p.numel() for p in parts]), strict=True
        ):
            parameter.grad = part.view_as(parameter)

    def hardware(self) -> dict[str, Any]:
        gpu = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else None
        return {
            "device": gpu or self.device.type,
            "processor": _processor_name(),
            "cores": os.cpu_count(),
            "threads": torch.get_num_threads(),
            "processes": self.processes,
            "torch": torch.__version__,
        }


def _processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
