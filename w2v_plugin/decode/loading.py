"""Reads recordings ahead of the network, in bounded memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice
from typing import NamedTuple, TypeVar

import numpy as np

from w2v_plugin.decode.windows import Window, cut
from w2v_plugin.encoders.spec import EncoderSpec
from w2v_plugin.errors import InputError
from w2v_plugin.threads import map_ahead

T = TypeVar("T")
Source = Callable[[], Iterable[np.ndarray]]  # opens a recording as blocks at the model's rate

_READERS = 4  # threads, for each device


class End(NamedTuple):
    """Follows the last window of a recording."""

    samples: int
    error: InputError | None = None


Piece = Window | End


def read_pools(
    sources: Iterable[Source], architecture: EncoderSpec, frames: int, devices: int = 1
) -> Iterator[list[Piece]]:
    """The pieces of all recordings in order, in pools of about so many frames."""
    pool: list[Piece] = []
    held = 0
    for piece in _read_ahead(sources, architecture, devices):
        if isinstance(piece, Window) and held >= frames:
            yield pool
            pool, held = [], 0
        pool.append(piece)
        held += 1 if isinstance(piece, End) else len(piece.audio) // architecture.hop
    if pool:
        yield pool


def prefetched(items: Iterator[T]) -> Iterator[T]:
    """Makes the next item in another thread while the caller works on this one."""
    for ready in map_ahead(lambda _: list(islice(items, 1)), count(), threads=1):
        if not ready:
            return
        yield ready.pop()


def _read_ahead(
    sources: Iterable[Source], architecture: EncoderSpec, devices: int
) -> Iterator[Piece]:
    """Decodes several recordings at once, but of a long one only its start."""

    def begin(source: Source) -> Iterator[Piece]:
        pieces = _pieces(source, architecture)
        return chain([next(pieces)], pieces)

    readers = max(_READERS, min(_READERS * devices, os.cpu_count() or 1))
    return chain.from_iterable(map_ahead(begin, sources, readers, 2 * readers))


def _pieces(source: Source, architecture: EncoderSpec) -> Iterator[Piece]:
    samples = 0
    try:
        for window in cut(source(), architecture):
            samples = window.start * architecture.hop + len(window.audio)
            if architecture.frames(len(window.audio)):
                yield window
    except InputError as error:
        yield End(samples, error)
    else:
        yield End(samples)
