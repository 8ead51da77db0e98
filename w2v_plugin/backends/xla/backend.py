"""XLA's devices, all driven from one process through SPMD."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch_xla
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch_xla import runtime
from torch_xla.debug import metrics
from torch_xla.distributed import spmd

from w2v_plugin.backends.base import Backend, Program, Tree
from w2v_plugin.backends.xla.kernels import XlaKernels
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

    @classmethod
    def open(cls, name: str, for_training: bool) -> Backend:
        if not for_training:
            return cls(torch_xla.device())
        if "," in os.environ.get("TPU_WORKER_HOSTNAMES", ""):
            raise InputError(_SEVERAL_HOSTS)
        runtime.use_spmd()  # before anything, seeding included, starts the runtime
        device, count = torch_xla.device(), runtime.global_runtime_device_count()
        if count != runtime.addressable_runtime_device_count():
            raise InputError(_SEVERAL_HOSTS)
        spmd.set_global_mesh(spmd.Mesh(list(range(count)), (count,), ("data",)))
        return cls(device)

    def describe(self) -> str:
        return f"XLA on {runtime.device_type()}"

    def device_count(self) -> int:
        mesh = spmd.get_global_mesh()
        return 1 if mesh is None else int(mesh.size())

    def counters(self) -> dict[str, int]:
        compiled = metrics.metric_data("CompileTime")
        on_host = (name for name in metrics.counter_names() if name.startswith("aten::"))
        return {
            "compilations": compiled[0] if compiled else 0,
            "fallbacks": sum(map(metrics.counter_value, on_host)),
        }

    def native_types(self) -> list[torch.dtype]:
        return [torch.bfloat16]

    def upload(self, tensor: Tensor) -> Tensor:
        return _C._xla_tensors_from_aten([tensor], [str(self.device)])[0]

    def upload_rows(self, tensors: Tree) -> Tree:
        def send(tensor: Tensor) -> Tensor:
            if self.device_count() == 1:
                return self.upload(tensor)
            rows = spmd.ShardingSpec(spmd.get_global_mesh(), _axes(tensor, 0)).xla_spec(tensor)
            return _C._xla_tensors_from_aten([tensor], [str(self.device)], [rows])[0]

        return tree_map_only(Tensor, send, tensors)

    def place(self, tensor: Tensor, split_axis: int | None = None) -> Tensor:
        """A whole tensor is marked too, or the first step would compile a graph of its own."""
        spmd.mark_sharding(tensor, spmd.get_global_mesh(), _axes(tensor, split_axis))
        return tensor

    def keep_rows_split(self, x: Tensor) -> Tensor:
        return spmd.mark_sharding_with_gradients(x, spmd.get_global_mesh(), _axes(x, 0))

    def to_host(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Compiles nothing for finished tensors, as `.cpu()` would at each call for a split one."""
        split = ["devices=" in spec for spec in _C._get_xla_sharding_specs(list(tensors))]
        whole = [x for x, is_split in zip(tensors, split, strict=True) if not is_split]
        copies = iter(_C._xla_get_cpu_tensors(whole))
        return [
            _join_shards(x) if is_split else next(copies).detach()
            for x, is_split in zip(tensors, split, strict=True)
        ]

    @contextlib.contextmanager
    def seeded(self, seed: Tensor) -> Iterator[None]:
        torch_xla.manual_seed(int(seed))
        yield

    def capture(self, function: Program, state: Sequence[Tensor], fixed: bool = True) -> Program:
        def trace(*arguments: Any) -> list[Tensor]:
            results = function(*arguments)
            torch_xla.sync()
            return results

        return trace

    def finish_step(self) -> None:
        torch_xla.sync()

    def wait(self) -> None:
        """On a CPU this can return early: to time XLA there, read a result as well."""
        torch_xla.sync(wait=True)


def _axes(tensor: Tensor, split: int | None) -> tuple[str | None, ...]:
    return tuple("data" if axis == split else None for axis in range(tensor.dim()))


def _join_shards(tensor: Tensor) -> Tensor:
    torch_xla.core.xla_model.wait_device_ops()
    whole = torch.empty(tensor.shape, dtype=tensor.dtype)
    shards, places = (
        _C._get_local_shards([tensor]),
        _C._get_local_shard_replica_and_indices([tensor]),
    )
    for (shard, _), (_, slices) in zip(shards[0], places[0], strict=True):
        part = whole[tuple(slices)]
        part.copy_(shard[tuple(map(slice, part.shape))])  # an uneven split pads its last shards
    return whole
