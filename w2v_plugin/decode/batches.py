"""Groups clips into batches for recognition."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from w2v_plugin.batching.packing import Shape, pack
from w2v_plugin.batching.shapes import round_up
from w2v_plugin.decode.windows import LONGEST_WHOLE, WINDOW

Batch = tuple[Shape, list[list[int]]]  # the clips of each row

# A batch ends before a clip that would be more than this share of padding, and these few frames.
_PADDING_SHARE = 0.05
_PADDING_FRAMES = 2

# An accelerator's rows, in the layers' frames. A window and the longest whole
# recording nearly fill a row.
_WIDTHS = (128, 256, 512, 640, 768, 1024, 1536, 2048, 3072)
_ATTENTION_WIDTH = 5000  # of a row whose attention is reckoned to cost as much as all the rest
_SHAPE_PRICE = 1000  # frames, for choosing kernels and allocating memory for one more shape


def fitted_batches(frames: np.ndarray, gap: int, budget: int) -> Iterator[Batch]:
    """Clips of nearly equal length, one a row, each batch in a shape of its own.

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


def fixed_batches(frames: np.ndarray, gap: int, budget: int, stride: int = 1) -> list[Batch]:
    """Clips packed end to end into a few of a fixed set of shapes, for an eager accelerator.

    Narrow rows cost padding and wide ones attention, so each width is priced as the narrowest.
    `budget` is the most of the layers' frames in a batch.
    """
    widths = [width // stride for width in _WIDTHS]
    shapes = [Shape(budget // n, n // stride, max(4, n // 128), 0) for n in _WIDTHS]
    narrowest = int(np.searchsorted(widths, frames.min() + gap)) if len(frames) else 0

    def price(batches: list[Batch]) -> float:
        used = [shape for shape, _ in batches]
        work = (
            x.rows * x.frames * stride * (1 + x.frames * stride / _ATTENTION_WIDTH) for x in used
        )
        return sum(work) + _SHAPE_PRICE * len(set(used))

    plans = (_packed(frames, shapes[first:], gap) for first in range(narrowest, len(shapes)))
    return min((list(map(_trimmed, plan)) for plan in plans), key=price)


def _trimmed(batch: Batch) -> Batch:
    """The batch with one row, or a quarter of its rows, if that holds its clips."""
    shape, rows = batch
    count = min(n for n in (1, -(-shape.rows // 4), shape.rows) if n >= len(rows))
    return shape._replace(rows=count), rows


def _packed(frames: np.ndarray, shapes: list[Shape], gap: int) -> list[Batch]:
    packing = pack(frames, np.zeros_like(frames), shapes, gap, 0)
    return [packing[index] for index in range(len(packing))]


def static_batches(
    frames: np.ndarray, gap: int, multiple: int, stride: int = 1, devices: int = 1
) -> Iterator[Batch]:
    """Clips packed end to end into two shapes, as XLA compiles each. The devices share the rows."""
    window, longest = WINDOW // stride, LONGEST_WHOLE // stride
    short = frames <= window
    for shape, chosen in (
        (Shape(4 * devices, round_up(window + gap, multiple), 16, 128), np.flatnonzero(short)),
        (Shape(devices, round_up(longest + gap, multiple), 2, 128), np.flatnonzero(~short)),
    ):
        for _, rows in _packed(frames[chosen], [shape], gap):
            yield shape, [chosen[row].tolist() for row in rows]
