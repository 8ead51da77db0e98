"""A switch that replaces a step's random numbers by a fixed pattern.

The compiler draws in its own way and order, so a compiled step and a plain one never share their
masks. With the pattern they do, and their gradients can be compared. Compiled code reads the
switch from the device, so the code that is checked is the code that trains.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

_PERIOD, _STRIDE = 1021, 631  # a prime, and about that over the golden ratio


class Draws:
    def __init__(self) -> None:
        self._switch: Tensor | None = None
        self._is_fixed = False

    def add_switch(self, device: torch.device) -> None:
        """Call before compiling."""
        if self._switch is None or self._switch.device != device:
            self._switch = torch.zeros((), dtype=torch.bool, device=device)

    def switched(self) -> bool:
        """Whether the code that is running has to heed the switch."""
        return self._switch is not None and (torch.compiler.is_compiling() or self._is_fixed)

    @contextlib.contextmanager
    def fixed(self) -> Iterator[None]:
        assert self._switch is not None
        self._is_fixed = bool(self._switch.fill_(True))
        try:
            yield
        finally:
            self._is_fixed = bool(self._switch.fill_(False))

    def uniform(self, drawn: Tensor) -> Tensor:
        """`drawn`, or the pattern. That starts near 1, so LayerDrop drops no layer."""
        if self._switch is None or not self.switched():
            return drawn
        places = torch.arange(drawn.numel(), dtype=torch.int32, device=drawn.device) % _PERIOD
        pattern = 1 - (places * _STRIDE % _PERIOD + 0.5) / _PERIOD
        return torch.where(self._switch, pattern.view(drawn.shape), drawn)

    def seed(self, drawn: Tensor) -> Tensor:
        """`drawn`, or 0."""
        return drawn if self._switch is None or not self.switched() else drawn * ~self._switch
