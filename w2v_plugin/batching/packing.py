"""Deals clips into batches of given shapes, so that little of each row is padding."""

from __future__ import annotations

import random
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_POOL = 4096  # clips sorted together: enough to find close fits, and few enough to stay linear


class Shape(NamedTuple):
    """The sizes of a batch's tensors."""

    rows: int
    frames: int  # a row, the unused frames after each clip included
    slots: int  # clips a row
    labels: int  # a row


@dataclass(frozen=True)
class Packing:
    """Batches as flat arrays: a batch is a run of rows, and a row a run of clips."""

    shapes: Sequence[Shape]
    clips: np.ndarray
    row_bounds: np.ndarray
    batch_bounds: np.ndarray
    batch_shapes: np.ndarray  # index into `shapes`

    def __len__(self) -> int:
        return len(self.batch_shapes)

    def __getitem__(self, batch: int) -> tuple[Shape, list[list[int]]]:
        shape = self.shapes[self.batch_shapes[batch]]
        bounds = self.row_bounds[self.batch_bounds[batch] : self.batch_bounds[batch + 1] + 1]
        return shape, [self.clips[a:b].tolist() for a, b in pairwise(bounds)]

    @property
    def row_shapes(self) -> np.ndarray:
        """For each row, its index into `shapes`."""
        return np.repeat(self.batch_shapes, np.diff(self.batch_bounds))

    def clips_of(self, batch: int) -> np.ndarray:
        first, last = self.row_bounds[self.batch_bounds[batch : batch + 2]]
        return self.clips[first:last]


class _Pool:
    """Clips waiting for a row, in order of the frames that they take."""

    def __init__(self, clips: np.ndarray, sizes: np.ndarray, labels: np.ndarray) -> None:
        clips = clips[np.argsort(sizes[clips], kind="stable")]
        self.sizes: list[int] = sizes[clips].tolist()
        self.clips = list(zip(clips.tolist(), labels[clips].tolist(), strict=True))

    def fill_row(self, shape: Shape, slots: int, long: int, draw: random.Random) -> list[int]:
        """Removes at most `slots` clips that fit one row of `shape`, and returns them.

        The row starts with the longest clip if that takes over `long` frames, as such clips fit
        badly later. The next are drawn at random from those that fit, so that rows differ between
        epochs, but long enough to fill the row in the slots left. The last is drawn from those
        within 1% of the best fit. A clip with too many labels ends the row.
        """
        sizes, clips, uniform = self.sizes, self.clips, draw.random
        space, label_space = shape.frames, shape.labels
        row: list[int] = []
        while slots and sizes and sizes[0] <= space:
            if not row and sizes[-1] > long:
                pick = len(sizes) - 1
            else:
                fits = bisect_right(sizes, space)
                pick = int(uniform() * fits)
                if sizes[pick] * slots < space:  # too short to fill the row in the slots left
                    enough = min(bisect_left(sizes, space // slots), fits - 1)
                    pick = max(pick, enough + int(uniform() * (fits - enough)))
                if slots == 1 or space - sizes[pick] < sizes[0]:
                    close = bisect_left(sizes, sizes[fits - 1] - shape.frames // 100)
                    pick = close + int(uniform() * (fits - close))
            clip, labels = clips[pick]
            if labels > label_space:
                break
            space -= sizes.pop(pick)
            del clips[pick]
            label_space -= labels
            slots -= 1
            row.append(clip)
        return row


def pack(
    frames: np.ndarray,
    labels: np.ndarray,
    shapes: Sequence[Shape],
    gap: int,
    seed: int,
    max_clips: int | None = None,
) -> Packing:
    """Puts every clip into exactly one batch. Clips take their frames plus `gap` in a row.

    A batch gets the shortest shape that holds the longest clip waiting, and `max_clips` at most.
    """
    sizes = frames + gap
    shapes = sorted(shapes, key=lambda shape: shape.frames)
    widths = [shape.frames for shape in shapes]
    if len(sizes) and sizes.max() > widths[-1]:
        raise ValueError(f"a clip of {sizes.max()} frames fits none of {shapes}")
    order, draw = np.random.default_rng(seed).permutation(len(sizes)), random.Random(seed)
    clips, kinds = array("i"), array("b")
    row_bounds, batch_bounds = array("i", [0]), array("i", [0])
    left: list[int] = []
    for first in range(0, len(order), _POOL):
        pool = _Pool(np.append(order[first : first + _POOL], left).astype(np.int64), sizes, labels)
        # The last clips of a pool would fill their rows badly, so they join the next pool.
        reserve = _POOL // 16 if first + _POOL < len(order) else 0
        while len(pool.sizes) > reserve:
            kind = bisect_left(widths, pool.sizes[-1])
            shape = shapes[kind]
            long = min(widths[kind - 1], shape.frames // 3) if kind else shape.frames // 3
            room = max_clips or shape.rows * shape.slots
            for rows_left in range(shape.rows, 0, -1):
                if not (room and pool.sizes):
                    break
                row = pool.fill_row(shape, min(shape.slots, -(-room // rows_left)), long, draw)
                if not row:
                    raise ValueError(f"a clip has more labels than {shape} holds")
                clips.extend(row)
                row_bounds.append(len(clips))
                room -= len(row)
            batch_bounds.append(len(row_bounds) - 1)
            kinds.append(kind)
        left = [clip for clip, _ in pool.clips]
    return Packing(shapes, *map(np.asarray, (clips, row_bounds, batch_bounds, kinds)))


def pack_alone(frames: np.ndarray, shapes: Sequence[Shape], gap: int) -> Packing:
    """Gives each clip a batch of its own, in the first of the ascending shapes that holds it."""
    bounds = np.arange(len(frames) + 1)
    kinds = np.searchsorted([shape.frames for shape in shapes], frames + gap)
    return Packing(shapes, bounds[:-1], bounds, bounds, kinds)


def concatenate(shapes: Sequence[Shape], packings: Sequence[tuple[Packing, np.ndarray]]) -> Packing:
    """Joins the batches of several packings, each given with the numbers that its clips get."""

    def bounds(runs: Iterable[np.ndarray]) -> np.ndarray:
        return np.cumsum(np.concatenate([[0], *map(np.diff, runs)]), dtype=np.int32)

    kinds = (np.array([*map(shapes.index, x.shapes)], int)[x.batch_shapes] for x, _ in packings)
    return Packing(
        shapes,
        np.concatenate([numbers[x.clips] for x, numbers in packings], dtype=np.int32),
        bounds(x.row_bounds for x, _ in packings),
        bounds(x.batch_bounds for x, _ in packings),
        np.concatenate(list(kinds)),
    )
