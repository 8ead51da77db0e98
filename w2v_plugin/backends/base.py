"""What training and decoding ask of a device. The defaults suit any eager accelerator."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from w2v_plugin.backends.kernels import Kernels

Tree = TypeVar("Tree")  # tensors, or tuples of them
Program = Callable[..., list[Tensor]]

_TYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def type_name(dtype: torch.dtype) -> str:
    return _TYPE_NAMES[dtype]


class Backend:
    kernels = Kernels()
    is_host = False  # reading a result costs nothing, and a large batch gains nothing
    compiles_shapes = False  # each new shape is compiled
    drives_all_devices = False  # from one process, with a batch's rows split over them
    emulates_types = True  # so that W2V_FORCE_PRECISION can keep one that it lacks
    frame_multiple = 8  # that a row's width should have
    log_error = 1e-7  # of its `log`, relative

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @classmethod
    def open(cls, name: str, for_training: bool) -> Backend:
        return cls(torch.device(name))

    def describe(self) -> str:
        return str(self.device)

    def device_count(self) -> int:
        """The devices that this process drives."""
        return 1

    def memory(self) -> int | None:
        """The bytes on one device that shapes are planned for."""
        return None

    def counters(self) -> dict[str, int]:
        """Running totals for the log."""
        return {}

    # Precision

    def native_types(self) -> list[torch.dtype]:
        """The half-precision types that the device computes in at full speed."""
        return []

    def choose_precision(self, wanted: torch.dtype) -> tuple[torch.dtype, str | None]:
        """The type to compute in, and a line for the user if it is not the one that they asked for.

        W2V_FORCE_PRECISION=1 keeps the wanted type on a CPU or GPU that can only emulate it.
        """
        native = self.native_types()
        forced = os.environ.get("W2V_FORCE_PRECISION") == "1" and self.emulates_types
        if wanted == torch.float32 or wanted in native or forced:
            return wanted, None
        used = native[0] if native else torch.float32
        return used, f"{self.describe()} lacks fast {type_name(wanted)}: using {type_name(used)}"

    def autocast(self, dtype: torch.dtype) -> torch.autocast:
        """Mixed precision in `dtype`; with fp32, plain arithmetic."""
        if dtype == torch.float32:
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, dtype)

    # Moving data

    def upload(self, tensor: Tensor) -> Tensor:
        """A small host tensor, whole on the device."""
        return tensor.to(self.device, non_blocking=True)

    def upload_rows(self, tensors: Tree) -> Tree:
        """A batch. Here the network moves what it reads: torch's CTC wants lengths on the host."""
        return tensors

    def place(self, tensor: Tensor, split_axis: int | None = None) -> Tensor:
        """Lays out a tensor that is on the device already, where one process drives several."""
        return tensor

    def keep_rows_split(self, x: Tensor) -> Tensor:
        """`x`, held to a split by rows in the forward and the backward pass."""
        return x

    def to_host(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.detach().cpu() for tensor in tensors]

    # Running

    def begin_steps(self) -> None:
        """Called once a run's lasting tensors are made, before its steps."""

    def seed(self, number: int) -> Tensor:
        """What `seeded` takes."""
        return torch.tensor([number])

    def seeded(self, seed: Tensor) -> contextlib.AbstractContextManager[None]:
        """The block's random numbers follow from `seed` alone."""
        torch.default_generator.manual_seed(int(seed))
        return contextlib.nullcontext()

    def capture(self, function: Program, state: Sequence[Tensor], fixed: bool = True) -> Program:
        """`function`, in the form in which this device runs it fastest, again and again.

        It takes tensors and tuples of them, may edit the tensors of `state` in place, and returns
        a list of new tensors. Unless `fixed` is false, what it does must depend on nothing else
        that changes, as a back end may run its Python only once for each shape.
        """
        return function

    def plan(self, replayable: bool, optimizer: str) -> list[str]:
        """Lines for the user on how `capture` will run the update."""
        return []

    def finish_step(self) -> None:
        """Start what has been queued, on a device that waits to be told."""

    def wait(self) -> None:
        """Until the device has finished."""
