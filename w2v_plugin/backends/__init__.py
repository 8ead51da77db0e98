"""The kinds of device. Only this package and `ctc` ask what a device is.

A `Backend` opens a device, moves data to it and runs steps on it, and its `Kernels` do the
network's operations there. A new kind is a subclass of each, and an entry in `_EAGER`.
"""

from __future__ import annotations

import functools
import importlib.util
import os
from pathlib import Path

import torch
from torch import Tensor

from w2v_plugin.backends.base import Backend
from w2v_plugin.backends.cpu import Cpu
from w2v_plugin.backends.cuda import Cuda
from w2v_plugin.backends.kernel_checks import warn_of_fallback
from w2v_plugin.backends.kernels import Kernels
from w2v_plugin.backends.mps import Mps
from w2v_plugin.errors import InputError
from w2v_plugin.host import torch_name

_EAGER: dict[str, type[Backend]] = {"cpu": Cpu, "cuda": Cuda, "mps": Mps}

_PCI_DEVICES = Path("/sys/bus/pci/devices")
# The ids that torch-xla 2.9 counts as TPU chips. Google's disks and network cards have others.
_GOOGLE = "0x1ae0"
_TPUS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def open_backend(name: str = "auto", for_training: bool = False) -> Backend:
    """Opens a device by torch's or a recipe's name. `auto` is a GPU if there is one.

    `for_training` changes settings of the whole process, and must come before any seeding.
    """
    kind, name = _resolve(name)
    return kind.open(name, for_training)


def open_backends(name: str = "auto") -> list[Backend]:
    """Opens every device of this name, for recognition. A number, as in `cuda:1`, picks one."""
    kind, name = _resolve(name)
    return kind.open_all(name)


def backend_of(device: torch.device) -> Backend:
    """Returns the back end of a device that is in use already."""
    return _class_of(device.type)(device)


def kernels_for(x: Tensor) -> Kernels:
    """Returns the kernels of the device that `x` is on."""
    return _class_of(x.device.type).kernels


def best_present() -> str:
    """Returns `xla` on a TPU machine, `cuda` or `mps` if a GPU works, and else `cpu`."""
    return "xla" if has_tpu() else _best_eager()


def has_tpu() -> bool:
    """Returns whether torch-xla would run on a TPU, without importing it or using the network.

    It needs a chip, libtpu and no other PJRT_DEVICE.
    """
    if not (os.environ.get("PJRT_DEVICE") or "TPU").startswith("TPU"):
        return False
    return bool(importlib.util.find_spec("libtpu")) and any(map(_is_tpu, _PCI_DEVICES.glob("*")))


def _is_tpu(folder: Path) -> bool:
    try:
        vendor, device = ((folder / name).read_text().strip() for name in ("vendor", "device"))
    except OSError:
        return False
    return vendor == _GOOGLE and device in _TPUS


def _resolve(name: str) -> tuple[type[Backend], str]:
    """Returns the class and torch's name for a device. On a Mac, `gpu` is Apple's."""
    kind, colon, number = torch_name(name).partition(":")
    if kind == "auto":
        kind = _best_eager()
    elif kind == "cuda" and Mps.present():
        kind = "mps"
    return _class_of(kind), kind + colon + number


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


def _class_of(kind: str) -> type[Backend]:
    return _import_xla() if kind == "xla" else _EAGER.get(kind, Backend)


def _import_xla() -> type[Backend]:
    try:
        from w2v_plugin.backends.xla import Xla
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
