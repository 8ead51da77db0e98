"""XLA's devices, a TPU's or a CPU's, all driven from one process. Importing this needs torch-xla.

SPMD lays the devices out along one axis, `data`, over which a batch's rows are split. `replay` runs
a compiled update without tracing it again, `loop` rolls the layers into one loop, and `random`
draws numbers that can be split and replayed.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch_xla
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch_xla import runtime
from torch_xla.debug import metrics, profiler
from torch_xla.distributed import spmd

from w2v_plugin.backends.base import Backend, Program, Tree
from w2v_plugin.backends.xla.kernels import XlaKernels, mesh_size
from w2v_plugin.backends.xla.random import Position, starting_at
from w2v_plugin.backends.xla.replay import Replay, fallbacks, traced
from w2v_plugin.errors import InputError

_C = torch_xla._XLAC
_SEVERAL_HOSTS = (
    "This TPU has several hosts. One process drives all the devices and reads all the data, "
    "so use a single host, such as a v4-8 or a v5e-8."
)


class Xla(Backend):
    kernels = XlaKernels()
    compiles_shapes = drives_all_devices = True
    emulates_types = False
    compile_gain = 0.15  # of unrolled layers, as on a CPU
    frame_multiple = 128  # a TPU pads to that anyway

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        if runtime.device_type() != "CPU":
            self.log_error = 5e-4  # a TPU's is off by thousands of units in the last place

    @classmethod
    def open(cls, name: str, for_training: bool) -> Backend:
        if for_training and "," in os.environ.get("TPU_WORKER_HOSTNAMES", ""):
            raise InputError(_SEVERAL_HOSTS)
        _prepare_runtime()
        if not for_training:
            return cls(torch_xla.device())
        runtime.use_spmd()  # before anything, seeding included, starts the runtime
        device, count = torch_xla.device(), runtime.global_runtime_device_count()
        if count != runtime.addressable_runtime_device_count():
            raise InputError(_SEVERAL_HOSTS)
        _start_mesh(count)
        return cls(device)

    @classmethod
    def open_all(cls, name: str) -> list[Backend]:
        """Opens one back end, which splits rows over the devices if SPMD can still be started.

        It cannot once the process has used XLA without it.
        """
        if ":" in name:
            return [cls._open_one(name)]
        if not _C._xla_get_spmd_config_is_locked():
            _prepare_runtime()
            count = runtime.addressable_runtime_device_count()
            if 1 < count == runtime.global_runtime_device_count():
                runtime.use_spmd()
                _start_mesh(count)
        return super().open_all(name)

    @classmethod
    def _open_one(cls, name: str) -> Backend:
        _prepare_runtime()
        index, count = torch.device(name).index, runtime.addressable_runtime_device_count()
        if index >= count:
            raise InputError(f"There is no XLA device {index}: there are {count}, from 0 on.")
        if runtime.is_spmd():
            raise InputError("This process drives all XLA devices as one. Leave the number out.")
        return cls(torch_xla.device(index))

    def describe(self) -> str:
        return f"XLA on {runtime.device_type()}"

    def device_count(self) -> int:
        return mesh_size()

    def memory(self) -> int:
        """Returns the smallest TPU cores' memory: under SPMD torch-xla cannot ask for it."""
        return 16 * 10**9

    def peak_memory(self) -> int | None:
        """Returns None on a TPU, which torch-xla cannot ask under SPMD (pytorch/xla issue 9022)."""
        return super().peak_memory() if runtime.device_type() == "CPU" else None

    def counters(self) -> dict[str, int]:
        compiled = metrics.metric_data("CompileTime")
        return {"compilations": compiled[0] if compiled else 0, "fallbacks": fallbacks()}

    def native_types(self) -> list[torch.dtype]:
        return [torch.bfloat16]

    def upload(self, tensor: Tensor) -> Tensor:
        return _C._xla_tensors_from_aten([tensor], [str(self.device)])[0]

    def upload_rows(self, tensors: Tree) -> Tree:
        def send(tensor: Tensor) -> Tensor:
            tensor = tensor.int() if tensor.dtype == torch.int64 else tensor  # a TPU emulates those
            if mesh_size() == 1:
                return self.upload(tensor)
            rows = spmd.ShardingSpec(*_sharding(tensor, 0)).xla_spec(tensor)
            return _C._xla_tensors_from_aten([tensor], [str(self.device)], [rows])[0]

        return tree_map_only(Tensor, send, tensors)

    def place(self, tensor: Tensor, split_axis: int | None = None) -> Tensor:
        """Marks the sharding, of a whole tensor too, or the compiler could return that split."""
        if isinstance(tensor, torch.nn.Parameter):
            # A parameter is a view. A replay replaces its value and not its base, from which a
            # later trace would take any view of it.
            tensor.data = tensor.detach().clone()
        if spmd.get_global_mesh() is not None:
            spmd.mark_sharding(tensor, *_sharding(tensor, split_axis))
        return tensor

    def keep_rows_split(self, x: Tensor) -> Tensor:
        return spmd.mark_sharding_with_gradients(x, *_sharding(x, 0))

    def to_host(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copies finished tensors without compiling. For a split one, `.cpu()` always compiles."""
        split = ["devices=" in spec for spec in _C._get_xla_sharding_specs(list(tensors))]
        if any(split):
            torch_xla.core.xla_model.wait_device_ops()
        whole = [x for x, is_split in zip(tensors, split, strict=True) if not is_split]
        copies = iter(_C._xla_get_cpu_tensors(whole))
        return [
            _join_shards(x) if is_split else next(copies).detach()
            for x, is_split in zip(tensors, split, strict=True)
        ]

    def seed(self, number: int) -> Tensor:
        return self.upload(torch.tensor([number % 2**31], dtype=torch.int32))

    def seeded(self, seed: Tensor) -> contextlib.AbstractContextManager[None]:
        return starting_at(Position(seed))

    def capture(self, function: Program, state: Sequence[Tensor], fixed: bool = True) -> Program:
        return Replay(function, state) if fixed and _replays() else traced(function)

    def plan(self, replayable: bool, optimizer: str) -> list[str]:
        if not _replays():
            return ["the update is traced anew each time, as W2V_XLA_REPLAY=0 asks"]
        if replayable:
            return ["the update is captured once and replayed"]
        return [
            f"the gradients are replayed, but the optimizer {optimizer} is traced anew each "
            "update, which costs host time: only adam can be replayed"
        ]

    def finish_step(self) -> None:
        torch_xla.sync()

    def wait(self) -> None:
        """Waits, but on a CPU can return early: to time XLA there, read a result as well."""
        torch_xla.sync(wait=True)

    @contextlib.contextmanager
    def trace(self, folder: Path) -> Iterator[None]:
        """Profiles the block with XLA's profiler, as torch's does not see the device."""
        profiler.start_trace(folder)
        try:
            yield
        finally:
            profiler.stop_trace()


def _replays() -> bool:
    return os.environ.get("W2V_XLA_REPLAY") != "0"


def _prepare_runtime() -> None:
    """Keeps a CPU from AVX512-BF16, with which XLA gives XNNPACK products that it fails on."""
    flags = os.environ.get("XLA_FLAGS", "")
    if runtime.device_type() == "CPU" and "--xla_cpu_max_isa" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_max_isa=AVX512"


def _join_shards(tensor: Tensor) -> Tensor:
    whole = torch.empty(tensor.shape, dtype=tensor.dtype)
    shards = _C._get_local_shards([tensor])
    places = _C._get_local_shard_replica_and_indices([tensor])
    for (shard, _), (_, slices) in zip(shards[0], places[0], strict=True):
        part = whole[tuple(slices)]
        part.copy_(shard[tuple(map(slice, part.shape))])  # an uneven split pads its last shards
    return whole


def _start_mesh(count: int) -> None:
    spmd.set_global_mesh(spmd.Mesh(list(range(count)), (count,), ("data",)))


def _sharding(tensor: Tensor, axis: int | None) -> tuple[spmd.Mesh, tuple[str | None, ...]]:
    """Returns the arguments that split a tensor along `axis`, or keep it whole."""
    return spmd.get_global_mesh(), tuple("data" if n == axis else None for n in range(tensor.dim()))
