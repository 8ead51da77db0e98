"""`Backend`: what training and decoding ask of a device."""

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
    """Returns what calls of a `Program` must share for one recording to serve them."""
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
        """Marks, from within the function, a point after which it leaves `final` alone."""
        raise NotImplementedError

    def after(self, number: int) -> contextlib.AbstractContextManager[None]:
        """Makes work queued in the block wait for this mark of the last call, not for its end."""
        raise NotImplementedError


class Backend:
    """One device, or all that a process drives as one. The defaults suit any eager accelerator."""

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
        """Opens the devices of this name that recognition may share its batches among."""
        return [cls.open(name, for_training=False)]

    def describe(self) -> str:
        return str(self.device)

    def device_count(self) -> int:
        """Returns the number of devices that this process drives."""
        return 1

    def memory(self) -> int | None:
        """Returns the bytes on one device that shapes are planned for."""
        return None

    def peak_memory(self) -> int | None:
        """Returns the peak in bytes, if the device tells. The default is the process's own."""
        unit = 1 if sys.platform == "darwin" else 1024
        return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def usable_memory(self) -> int:
        """Returns the bytes that this process has taken or could take. Needs `holds_features`."""
        raise NotImplementedError

    def forget_peak(self) -> None:
        """Counts the peak memory anew from here, where the device can."""

    def counters(self) -> dict[str, int]:
        """Returns running totals for the log."""
        return {}

    # Precision

    def native_types(self) -> list[torch.dtype]:
        """Returns the half-precision types that the device computes in at full speed."""
        return []

    def choose_precision(self, wanted: torch.dtype) -> tuple[torch.dtype, str | None]:
        """Returns the type to compute in, and a line for the user if it is not the wanted one.

        W2V_FORCE_PRECISION=1 keeps the wanted type on a CPU or GPU that can only emulate it.
        """
        native = self.native_types()
        forced = os.environ.get("W2V_FORCE_PRECISION") == "1" and self.emulates_types
        if wanted == torch.float32 or wanted in native or forced:
            return wanted, None
        used = native[0] if native else torch.float32
        return used, f"{self.describe()} lacks fast {type_name(wanted)}: using {type_name(used)}"

    def autocast(self, dtype: torch.dtype) -> torch.autocast:
        """Returns a context of mixed precision in `dtype`, or of plain arithmetic for fp32."""
        if dtype == torch.float32:
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, dtype)

    def exact_fp32(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that turns off torch's settings that would round fp32 products."""
        return contextlib.nullcontext()

    # Kernels

    def why_plain(self, products: bool = False) -> str | None:
        """Returns any reason not to try a tuned kernel. `products`: it multiplies matrices."""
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
        """Copies a small host tensor to the device, whole."""
        return tensor.to(self.device, non_blocking=True)

    def upload_rows(self, tensors: Tree) -> Tree:
        """Copies a batch to the device, from any thread. By default the network moves it later."""
        return tensors

    def host_buffer(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocates host memory of the kind that the device reads fastest."""
        return torch.empty(size, dtype=dtype)

    def assemble(self, size: Sequence[int], dtype: torch.dtype, parts: Parts) -> Tensor:
        """Copies each part to its index in new zeros, from any thread. By default on the host."""
        whole = torch.zeros(size, dtype=dtype)
        for index, part in parts:
            whole[index].copy_(part)
        return whole

    def place(self, tensor: Tensor, split_axis: int | None = None) -> Tensor:
        """Lays out a tensor that is on the device already, where one process drives several."""
        return tensor

    def keep_rows_split(self, x: Tensor) -> Tensor:
        """Returns `x`, held to a split by rows in the forward and the backward pass."""
        return x

    def to_host(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.detach().cpu() for tensor in tensors]

    def start_download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Starts `to_host`, and returns the call that ends it. More work can be queued between."""
        return functools.partial(self.to_host, tensors)

    # Running

    def begin_steps(self) -> None:
        """Prepares for a run's steps, once its lasting tensors are made."""

    def seed(self, number: int) -> Tensor | None:
        """Makes the random numbers of the work that comes next follow from `number` alone.

        Where the seed has to enter a captured function, this returns it for `seeded`.
        """
        torch.default_generator.manual_seed(number)
        return None

    def seeded(self, seed: Any) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which a captured function draws from the result of `seed`."""
        return contextlib.nullcontext()

    def capture(self, function: Program, state: Sequence[Tensor], fixed: bool = True) -> Program:
        """Returns `function` in the form in which this device runs it fastest, again and again.

        It takes tensors and tuples of them, may edit the tensors of `state` in place, and returns
        a list of new tensors. Unless `fixed` is false, what it does must depend on nothing else
        that changes, as a back end may run its Python only once for each shape.
        """
        return function

    def record(self, function: Program, state: Sequence[Tensor]) -> Graphs:
        """Captures as graphs a function that talks to no other rank and whose state stays put."""
        raise NotImplementedError

    def plan(self, replayable: bool, optimizer: str) -> list[str]:
        """Returns lines for the user on how `capture` will run the update."""
        return []

    def finish_step(self) -> None:
        """Starts what has been queued, on a device that waits to be told."""

    def wait(self) -> None:
        """Waits until the device has finished."""

    @contextlib.contextmanager
    def trace(self, folder: Path) -> Iterator[None]:
        """Profiles the block."""
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        profiler.export_chrome_trace(str(folder / "trace.json"))
