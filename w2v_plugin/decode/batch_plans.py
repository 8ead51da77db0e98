"""Arranges clips into the batches that suit a device, for recognition.

A plan is a batch's shape and the clips of each row. A CPU takes any shape at no cost, an eager
accelerator is fastest with a few, and XLA compiles each one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from w2v_plugin.backends import Backend
from w2v_plugin.batching.packing import Shape, pack
from w2v_plugin.batching.shapes import round_up
from w2v_plugin.decode.windows import LONGEST_WHOLE, WINDOW
from w2v_plugin.encoders.architecture import BaseArchitecture

Plan = tuple[Shape, list[list[int]]]

_CPU_BATCH, DEVICE_BATCH = 1000, 8192  # frames. A CPU gains nothing beyond its caches.
_SMALL_MEMORY = 8e9  # bytes, below which a device gets half a batch

# A batch ends before a clip that would be more than this share of padding, and these few frames.
_PADDING_SHARE = 0.05
_PADDING_FRAMES = 2

# An accelerator's rows, in the layers' frames. A window and the longest whole
# recording nearly fill a row.
_WIDTHS = (128, 256, 512, 640, 768, 1024, 1536, 2048, 3072)
_ATTENTION_WIDTH = 5000  # of a row whose attention is reckoned to cost as much as all the rest
_SHAPE_PRICE = 1000  # frames, for choosing kernels and allocating memory for one more shape


def plan_batches(frames: np.ndarray, sizes: BaseArchitecture, backend: Backend) -> Iterable[Plan]:
    """Returns the batches for clips of these lengths."""
    gap, stride, steps = sizes.gap, sizes.stride, sizes.steps
    if backend.compiles_shapes:
        devices = backend.device_count()
        return static_batches(frames, gap, backend.frame_multiple, stride, devices, steps)
    if backend.is_host and steps > stride:
        return filled_batches(frames, gap, _CPU_BATCH, steps)
    if backend.is_host:
        return fitted_batches(frames, gap, _CPU_BATCH // stride)
    small = (backend.memory() or _SMALL_MEMORY) < _SMALL_MEMORY
    # Beneath layers with fewer frames a second, the first stages are as large as ever.
    budget = DEVICE_BATCH * stride // steps // (2 if small else 1)
    return fixed_batches(frames, gap, budget, stride, steps)


def fitted_batches(frames: np.ndarray, gap: int, budget: int) -> Iterator[Plan]:
    """Yields batches of clips of nearly equal length, one a row, each in a shape of its own.

    Where a new shape costs nothing, this spends least on padding and on attention.
    """
    waiting = np.argsort(frames, kind="stable").tolist()
    while waiting:
        clips = [waiting.pop()]
        longest = int(frames[clips[0]])
        shortest = longest * (1 - _PADDING_SHARE) - _PADDING_FRAMES
        while waiting and frames[waiting[-1]] >= shortest and (len(clips) + 1) * longest <= budget:
            clips.append(waiting.pop())
        yield Shape(len(clips), longest + gap, 1, 1), [[clip] for clip in clips]


def filled_batches(frames: np.ndarray, gap: int, budget: int, steps: int) -> Iterator[Plan]:
    """Packs clips end to end, and cuts each batch's shape down to what it holds.

    At 12.5 frames a second, clips of equal length are too few for a product to run at full speed.
    """
    widths = (n // steps + gap for n in (WINDOW, LONGEST_WHOLE))
    shapes = [Shape(max(1, (budget + n // 2) // n), n, n, 0) for n in widths]
    for _, rows in _packed(frames, shapes, gap):
        width = max(int(frames[row].sum()) + gap * len(row) for row in rows)
        yield Shape(len(rows), width, max(map(len, rows)), 1), rows


def fixed_batches(
    frames: np.ndarray, gap: int, budget: int, stride: int = 1, steps: int = 1
) -> list[Plan]:
    """Packs clips end to end into a few of a fixed set of shapes, for an eager accelerator.

    Narrow rows cost padding and wide ones attention, so each width is priced as the narrowest.
    `budget` is the most of the layers' frames in a batch.
    """
    slower = max(steps // stride, 1)  # than 50 of the layers' frames a second
    sizes = [n for n in _WIDTHS if n <= max(_WIDTHS[0], _WIDTHS[-1] // slower)]
    shapes = [Shape(budget // n, n // stride, max(4, n * slower // 128), 0) for n in sizes]
    widths = [shape.frames for shape in shapes]
    narrowest = int(np.searchsorted(widths, frames.min() + gap)) if len(frames) else 0

    def price(batches: list[Plan]) -> float:
        used = [shape for shape, _ in batches]
        sizes = ((shape.rows, shape.frames * stride) for shape in used)
        work = (rows * width * (1 + width / _ATTENTION_WIDTH) for rows, width in sizes)
        return sum(work) + _SHAPE_PRICE * len(set(used))

    plans = (_packed(frames, shapes[first:], gap) for first in range(narrowest, len(shapes)))
    return min((list(map(_trimmed, plan)) for plan in plans), key=price)


def _trimmed(batch: Plan) -> Plan:
    """Returns the batch with one row, or a quarter of its rows, if that holds its clips."""
    shape, rows = batch
    count = min(n for n in (1, -(-shape.rows // 4), shape.rows) if n >= len(rows))
    return shape._replace(rows=count), rows


def _packed(frames: np.ndarray, shapes: list[Shape], gap: int) -> list[Plan]:
    packing = pack(frames, np.zeros_like(frames), shapes, gap, 0)
    return [packing[index] for index in range(len(packing))]


def static_batches(
    frames: np.ndarray, gap: int, multiple: int, stride: int, devices: int, steps: int
) -> Iterator[Plan]:
    """Packs clips end to end into two shapes, as XLA compiles each. The devices share the rows."""
    window, longest = WINDOW // steps, LONGEST_WHOLE // steps
    rows = devices * steps // stride  # so that a batch holds as many frames at any rate
    short = frames <= window
    for shape, chosen in (
        (Shape(4 * rows, round_up(window + gap, multiple), 16, 128), np.flatnonzero(short)),
        (Shape(rows, round_up(longest + gap, multiple), 2, 128), np.flatnonzero(~short)),
    ):
        for _, packed in _packed(frames[chosen], [shape], gap):
            yield shape, [chosen[row].tolist() for row in packed]
