"""The one axis, `data`, along which training lays out XLA's devices."""

from __future__ import annotations

from torch import Tensor
from torch_xla.distributed import spmd


def start(count: int) -> None:
    spmd.set_global_mesh(spmd.Mesh(list(range(count)), (count,), ("data",)))


def size() -> int:
    """1 outside training."""
    mesh = spmd.get_global_mesh()
    return 1 if mesh is None else int(mesh.size())


def split(tensor: Tensor, axis: int | None) -> tuple[spmd.Mesh, tuple[str | None, ...]]:
    """The arguments that tell torch-xla to split a tensor along `axis`, or to keep it whole."""
    return spmd.get_global_mesh(), tuple("data" if n == axis else None for n in range(tensor.dim()))
