"""The kinds of device. Only this package, and the loss's own table, ask what a device is.

A new kind is a subclass of `Backend`, with its `Kernels`, and a line in `_class_of`.
"""

from __future__ import annotations

import importlib.util

import torch
from torch import Tensor

from w2v_plugin.backends.base import Backend
from w2v_plugin.backends.cpu import Cpu
from w2v_plugin.backends.cuda.backend import Cuda
from w2v_plugin.backends.kernels import Kernels
from w2v_plugin.device_names import torch_name
from w2v_plugin.errors import InputError

__all__ = ["Backend", "backend_of", "best_present", "kernels_for", "open_backend"]


def _class_of(kind: str) -> type[Backend]:
    if kind == "xla":
        return _import_xla()
    return Cpu if kind == "cpu" else Cuda if kind == "cuda" else Backend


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
    """`xla` on a TPU machine, `cuda` if there is a GPU, and else `cpu`."""
    if importlib.util.find_spec("libtpu"):
        return "xla"
    return "cuda" if torch.cuda.is_available() else "cpu"


def open_backend(name: str = "auto", for_training: bool = False) -> Backend:
    """The device of this name, which is torch's or a recipe's; `auto` is a GPU if there is one.

    `for_training` changes settings of the whole process, and must come before any seeding.
    """
    name = torch_name(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    return _class_of(name.partition(":")[0]).open(name, for_training)


def backend_of(device: torch.device) -> Backend:
    return _class_of(device.type)(device)


def kernels_for(x: Tensor) -> Kernels:
    return _class_of(x.device.type).kernels
