"""Whether this machine has a TPU, found without importing torch-xla or using the network."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path

_PCI_DEVICES = Path("/sys/bus/pci/devices")
# The ids that torch-xla 2.9 counts as TPU chips. Google's disks and network cards have others.
_GOOGLE = "0x1ae0"
_TPUS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def has_tpu() -> bool:
    """Whether torch-xla would run on a TPU: it needs a chip, libtpu and no other PJRT_DEVICE."""
    if not (os.environ.get("PJRT_DEVICE") or "TPU").startswith("TPU"):
        return False
    return bool(importlib.util.find_spec("libtpu")) and any(map(_is_tpu, _PCI_DEVICES.glob("*")))


def _is_tpu(folder: Path) -> bool:
    try:
        vendor, device = ((folder / name).read_text().strip() for name in ("vendor", "device"))
    except OSError:
        return False
    return vendor == _GOOGLE and device in _TPUS
