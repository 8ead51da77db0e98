"""What training and decoding ask of a device. The defaults suit any eager accelerator."""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from w2v_plugin.backends.kernel_checks import wanted_kernels
from w2v_plugin.backends.kernels import Kernels
from w2v_plugin.errors import InputError

Tree = TypeVar("Tree")  # tensors, or tuples of them
Parts = Sequence[tuple[tuple[int, slice], Tensor]]
Program = Callable[..., list[Tensor]]

_TYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def type_name(dtype: torch.dtype) -> str:
    return _TYPE_NAMES[dtype]


def tensors_of(arguments: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if leaf is not None]


def shapes_of(arguments: Any) -> tuple[Any, ...]:
    """What calls of a `Program` must share for one recording to serve them."""
    return tuple(x if x is None else (x.shape, x.dtype) for x in tree_leaves(arguments))


class NotBuilt(RuntimeError):
    """A captured function could not be compiled. Unlike after a failed run, its state is whole."""


class Graphs:
    """A function whose kernels are recorded, and launched as one. See `Backend.record`."""

    fault: str | None = None  # why the function runs as it is instead

    def __call__(self, *arguments: Any) -> list[Tensor]:
        raise NotImplementedError

    def release(self) -> None:
        """Frees the recordings' memory. The next call records again."""
        raise NotImplementedError

    def mark(self, number: int, final: Tensor) -> None:
        """Call from within the function, at a point after which it leaves `final` alone."""
        raise NotImplementedError

    def after(self, number: int) -> contextlib.AbstractContextManager[None]:
        """Work queued in the block waits for this mark of the last call, but not for its end."""
        raise NotImplementedError


class Backend:
    kernels = Kernels()
    is_host = False  # reading a result costs nothing, and a large batch gains nothing
    compiles_shapes = False  # each new shape is compiled
    drives_all_devices = False  # from one process, with a batch's rows split over them
    records_graphs = False  # see `record`
    reports_full_memory = False  # with an error that a process survives, so a step can be rehearsed
    runs_from_any_thread = False  # and beside the host, so a thread of its own keeps it busy
    holds_features = False  # the feature cache may lie on the device, and is assembled there
    emulates_types = True  # so that W2V_FORCE_PRECISION can keep one that it lacks
    compile_gain = 0.0  # the share of a step's time that compiling, or unrolling, may save
    has_ctc = True  # torch's own kernel; without it the loss runs on the host
    fuses_adam = True  # torch's fused kernel unscales the gradients and skips an overflow
    frame_multiple = 8  # that a row's width should have
    log_error = 1e-7  # of its `log`, relative

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @classmethod
    def open(cls, name: str, for_training: bool) -> Backend:
        return cls(torch.device(name))

    @classmethod
    def open_all(cls, name: str) -> list[Backend]:
        """The devices of this name that recognition may share its batches among."""
        return [cls.open(name, for_training=False)]

    def describe(self) -> str:
        return str(self.device)

    def device_count(self) -> int:
        """The devices that this process drives."""
        return 1

    def memory(self) -> int | None:
        """The bytes on one device that shapes are planned for."""
        return None

    def peak_memory(self) -> int | None:
        """In bytes, if the device tells. Here, the process's own."""
        unit = 1 if sys.platform == "darwin" else 1024
        return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def usable_memory(self) -> int:
        """With `holds_features`, the device's bytes that this process has taken or could take."""
        raise NotImplementedError

    def forget_peak(self) -> None:
        """Where it can be, the peak is counted anew from here."""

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

    def exact_fp32(self) -> contextlib.AbstractContextManager[None]:
        """Within this block, settings of torch's that would round fp32 products are off."""
        return contextlib.nullcontext()

    # Kernels

    def why_plain(self, products: bool = False) -> str | None:
        """Why a tuned kernel is not even tried. `products` says that it multiplies matrices."""
        if wanted_kernels() == "plain":
            return "W2V_KERNELS=plain asks"
        return self._lacks_for_triton(products)

    def _lacks_for_triton(self, products: bool) -> str | None:
        if wanted_kernels() == "triton":
            raise InputError(f"Triton does not run on {self.describe()}: unset W2V_KERNELS.")
        return "the tuned one is for GPUs"

    def tune(self, dtype: torch.dtype) -> list[str]:
        """Sets the process up for training in `dtype`, and returns the plan's lines."""
        return []

    # Moving data

    def upload(self, tensor: Tensor) -> Tensor:
        """A small host tensor, whole on the device."""
        return tensor.to(self.device, non_blocking=True)

    def upload_rows(self, tensors: Tree) -> Tree:
        """A batch, from any thread. Here the network moves what it reads."""
        return tensors

    def host_buffer(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocates host memory of the kind that the device reads fastest."""
        return torch.empty(size, dtype=dtype)

    def assemble(self, size: Sequence[int], dtype: torch.dtype, parts: Parts) -> Tensor:
        """Returns zeros with each part copied to its index, from any thread. Here, on the host."""
        whole = torch.zeros(size, dtype=dtype)
        for index, part in parts:
            whole[index].copy_(part)
        return whole

    def place(self, tensor: Tensor, split_axis: int | None = None) -> Tensor:
        """Lays out a tensor that is on the device already, where one process drives several."""
        return tensor

    def keep_rows_split(self, x: Tensor) -> Tensor:
        """`x`, held to a split by rows in the forward and the backward pass."""
        return x

    def to_host(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.detach().cpu() for tensor in tensors]

    def start_download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """`to_host` in two halves, between which more work can be queued."""
        return functools.partial(self.to_host, tensors)

    # Running

    def begin_steps(self) -> None:
        """Called once a run's lasting tensors are made, before its steps."""

    def seed(self, number: int) -> Tensor | None:
        """Call just before the work whose random numbers are to follow from `number` alone.

        Where the seed has to enter a captured function, this returns it for `seeded`.
        """
        torch.default_generator.manual_seed(number)
        return None

    def seeded(self, seed: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def capture(self, function: Program, state: Sequence[Tensor], fixed: bool = True) -> Program:
        """`function`, in the form in which this device runs it fastest, again and again.

        It takes tensors and tuples of them, may edit the tensors of `state` in place, and returns
        a list of new tensors. Unless `fixed` is false, what it does must depend on nothing else
        that changes, as a back end may run its Python only once for each shape.
        """
        return function

    def record(self, function: Program, state: Sequence[Tensor]) -> Graphs:
        """As `capture`, for a function that talks to no other rank and whose state never moves."""
        raise NotImplementedError

    def plan(self, replayable: bool, optimizer: str) -> list[str]:
        """Lines for the user on how `capture` will run the update."""
        return []

    def finish_step(self) -> None:
        """Start what has been queued, on a device that waits to be told."""

    def wait(self) -> None:
        """Until the device has finished."""

    @contextlib.contextmanager
    def trace(self, folder: Path) -> Iterator[None]:
        """Profiles the block."""
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        profiler.export_chrome_trace(str(folder / "trace.json"))
