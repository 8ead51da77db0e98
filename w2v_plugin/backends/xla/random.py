"""Random numbers as a hash of a key, the draw's number and the element's place.

XLA's own generator is not partitioned, so each device would draw the whole batch's bits, and its
seed is hidden state that a replay cannot set. A hash is split like any other elementwise
operation, gives the same numbers on any number of devices, and can be worked out again at will.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_xla.core import xla_builder as xb
from torch_xla.core import xla_op_registry

Op = Any
_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio


class Position(NamedTuple):
    """A place in the stream of random numbers."""

    key: Tensor  # (1,) int32
    draws: int = 0
    skipped: Tensor | None = None  # (1,) int32: further draws, those of a loop's earlier rounds


_current: Position | None = None  # not for each thread: autograd runs in one of its own


def position(device: torch.device) -> Position:
    """Returns where the stream stands. Outside `starting_at`, XLA's generator starts a new one."""
    return _current or Position(torch.randint(2**31 - 1, (1,), dtype=torch.int32, device=device))


@contextlib.contextmanager
def starting_at(start: Position, continued: bool = False) -> Iterator[None]:
    """Makes the block draw from `start`. If `continued`, the outer stream goes on from its end."""
    global _current
    outside, _current = _current, start
    try:
        yield
    finally:
        if not (continued and outside):
            _current = outside


def skip(draws: int) -> None:
    """Moves the stream on by so many draws."""
    global _current
    if _current:
        _current = _current._replace(draws=_current.draws + draws)


def uniform(shape: Sequence[int], device: torch.device) -> Tensor:
    """Draws multiples of 2**-24 in [0, 1)."""
    key, draws, skipped = position(device)
    skip(1)
    inputs = [key] if skipped is None else [key, skipped]
    return _UNIFORM(*inputs, sizes=tuple(shape) or (1,), draw=draws).view(tuple(shape))


def kept(like: Tensor, p: float) -> Tensor:
    """Draws False with probability `p`. Compared with `p` itself, all would become float64."""
    return uniform(like.shape, like.device) - p >= 0


def _number(like: Op, value: int) -> Op:
    return like.scalar_like((value + 2**31) % 2**32 - 2**31)


def _shifted(x: Op, bits: int) -> Op:
    """Shifts right logically. torch-xla has only an arithmetic shift, and `>>` misspells it."""
    return xb.mkop("ShifRight", (x.op, _number(x, bits).op)) & _number(x, 2 ** (32 - bits) - 1)


def _mix(x: Op) -> Op:
    """Scrambles the bits with MurmurHash3's finaliser."""
    x = (x ^ _shifted(x, 16)) * _number(x, 0x85EBCA6B)
    x = (x ^ _shifted(x, 13)) * _number(x, 0xC2B2AE35)
    return x ^ _shifted(x, 16)


def _uniform(key: Op, skipped: Op | None = None, *, sizes: tuple[int, ...], draw: int) -> Op:
    def count(sizes: Sequence[int], axis: int) -> Op:
        return xb.Op.iota(key.builder(), xb.Shape.create(xb.Type.S32, list(sizes)), axis)

    # Each row has two keys of its own, so a place need only be unique within its row.
    key = key.reshape([])
    number = _number(key, draw) if skipped is None else _number(key, draw) + skipped.reshape([])
    stream = _mix(_mix(key) + number * _number(key, _GOLDEN))
    offset = _mix(count(sizes[:1], 0) * _number(key, _GOLDEN) + stream)
    offset, flip = (x.broadcast_in_dim(sizes, [0]) for x in (offset, _mix(offset ^ stream)))
    for axis in range(1, len(sizes)):
        offset = offset + count(sizes, axis) * _number(key, math.prod(sizes[axis + 1 :]) * _GOLDEN)
    fractions = _shifted(_mix(offset ^ flip), 8).cast(xb.Type.F32)
    return fractions * fractions.scalar_like(2.0**-24)


_UNIFORM = xla_op_registry.register("hashed_uniform", _uniform)
