"""The kinds of device. Only this package, and the loss's own table, ask what a device is.

A new kind is a subclass of `Backend`, with its `Kernels`, and a line in `_class_of`.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from w2v_plugin.backends.base import Backend
from w2v_plugin.backends.cpu import Cpu
from w2v_plugin.backends.cuda.backend import Cuda
from w2v_plugin.backends.kernels import Kernels
from w2v_plugin.backends.mps import Mps
from w2v_plugin.backends.tuning import warn_of_fallback
from w2v_plugin.backends.xla.chips import has_tpu
from w2v_plugin.device_names import torch_name
from w2v_plugin.errors import InputError

__all__ = [
    "Backend",
    "backend_of",
    "best_present",
    "has_tpu",
    "kernels_for",
    "open_backend",
    "open_backends",
]


def _class_of(kind: str) -> type[Backend]:
    if kind == "xla":
        return _import_xla()
    return Cpu if kind == "cpu" else Cuda if kind == "cuda" else Mps if kind == "mps" else Backend


def _import_xla() -> type[Backend]:
    try:
        from w2v_plugin.backends.xla.backend import Xla
    except ImportError as error:
        if error.name == "torch_xla":
            raise InputError(
                "torch-xla is not installed. Install w2v_plugin with its `tpu` extra on a TPU, "
                "or with its `xla` extra to run XLA on the CPU."
            ) from None
        if "libpython" in str(error):
            raise InputError(
                f"torch-xla cannot load Python's shared library ({error}). Add the folder that "
                "holds it to LD_LIBRARY_PATH: with conda that is $CONDA_PREFIX/lib. A Python that "
                "you built yourself needs --enable-shared."
            ) from None
        raise
    return Xla


def best_present() -> str:
    """`xla` on a TPU machine, `cuda` or `mps` if there is a GPU that works, and else `cpu`."""
    return "xla" if has_tpu() else _best_eager()


def _best_eager() -> str:
    if torch.cuda.is_available():
        return "cuda"
    # A Mac's ranks stay on its CPU: gloo cannot sum tensors on its one GPU.
    in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return "mps" if Mps.present() and not in_group and _mps_works() else "cpu"


@functools.cache
def _mps_works() -> bool:
    if fault := Mps.fault():
        warn_of_fallback(fault, "with the CPU")
    return fault is None


def _resolve(name: str) -> tuple[type[Backend], str]:
    """The class and torch's name for a device. On a Mac, `gpu` is Apple's."""
    kind, colon, number = torch_name(name).partition(":")
    if kind == "auto":
        kind = _best_eager()
    elif kind == "cuda" and Mps.present():
        kind = "mps"
    return _class_of(kind), kind + colon + number


def open_backend(name: str = "auto", for_training: bool = False) -> Backend:
    """The device of this name, which is torch's or a recipe's; `auto` is a GPU if there is one.

    `for_training` changes settings of the whole process, and must come before any seeding.
    """
    kind, name = _resolve(name)
    return kind.open(name, for_training)


def open_backends(name: str = "auto") -> list[Backend]:
    """Every device of this name, for recognition. A name with a number, as `cuda:1`, gives one."""
    kind, name = _resolve(name)
    return kind.open_all(name)


def backend_of(device: torch.device) -> Backend:
    return _class_of(device.type)(device)


def kernels_for(x: Tensor) -> Kernels:
    return _class_of(x.device.type).kernels
