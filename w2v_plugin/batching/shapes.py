"""Chooses the few batch shapes in which a corpus costs least to train on.

Candidates are tried by packing a sample of the corpus and pricing the batches in multiply-adds.
Long rows waste less on padding and more on attention; each slot widens the positional convolution.
"""

from __future__ import annotations

import numpy as np

from w2v_plugin.batching.packing import Packing, Shape, pack
from w2v_plugin.encoders.spec import EncoderSpec

_SAMPLE = 800  # clips
_MOST_SLOTS = 64
_ALIGN = 8  # frames and labels; matrix units work in tiles
_BATCH_OVERHEAD = 100  # frames' worth of work that a batch costs whatever it holds
_SMALLEST_GAIN = 0.003  # of the cost, for which another shape is worth having
MOST_SHAPES = 64


def _align(value: float) -> int:
    return -(-int(value) // _ALIGN) * _ALIGN


class _Planner:
    def __init__(
        self,
        frames: np.ndarray,
        labels: np.ndarray,
        budget: int,
        encoder: EncoderSpec,
        max_clips: int | None,
    ) -> None:
        self.budget, self.encoder, self.max_clips = budget, encoder, max_clips
        self.longest = int(frames.max()) + encoder.gap
        self.corpus = frames, labels
        self.sampled = len(frames) > _SAMPLE
        chosen = np.arange(len(frames))
        if self.sampled:
            chosen = np.random.default_rng(0).choice(len(frames), _SAMPLE, replace=False)
        self.frames, self.labels = frames[chosen], labels[chosen]
        self.sizes = self.frames + encoder.gap

    def _pack(self, shapes: list[Shape]) -> Packing:
        return pack(self.frames, self.labels, shapes, self.encoder.gap, 0, self.max_clips)

    def cost(self, shapes: list[Shape]) -> float:
        packing = self._pack(shapes)
        total = 0.0
        for kind, shape in enumerate(packing.shapes):
            rows = np.diff(packing.batch_bounds)[packing.batch_shapes == kind]
            batches = float(len(rows))
            if self.sampled and batches:  # the whole corpus would fill the sample's last batch
                batches -= 1 - rows[-1] / shape.rows
            total += batches * (shape.rows * self.encoder.row_cost(*shape[1:3]) + _BATCH_OVERHEAD)
        return total

    def shape(self, width: int) -> Shape:
        """As many rows of this width as fit, with slots for a typical row and no label limit."""
        width = min(_align(width), self.budget // (self.budget // width))
        fitting = self.sizes[self.sizes <= width]
        rows = min(self.budget // width, self.max_clips or self.budget, len(self.corpus[0]))
        slots = int(np.ceil(1.25 * width / fitting.mean()))
        return Shape(rows, width, min(slots, _MOST_SLOTS, len(fitting)), 2**31)

    def widths(self, low: int, high: int, count: int) -> list[int]:
        """Widths between the two: some that use the whole budget, and some evenly spaced."""
        spaced = np.geomspace(low, high, count).round().astype(int)
        return sorted({*spaced.tolist(), *(self.budget // (self.budget // spaced)).tolist()})

    def trim(self, shapes: list[Shape], index: int, cost: float) -> float:
        """Vary the slots and rows of one shape, in place, while that pays."""
        for field, step in (("slots", -1), ("slots", 1), ("rows", -1)):
            while True:
                size = getattr(shapes[index], field)
                size += step * max(1, size // 8)
                if size < 1 or (field == "slots" and size > _MOST_SLOTS):
                    break
                trial = [*shapes]
                trial[index] = shapes[index]._replace(**{field: size})
                trial_cost = self.cost(trial)
                if trial_cost >= cost:
                    break
                shapes[index], cost = trial[index], trial_cost
        return cost

    def with_label_room(self, shapes: list[Shape]) -> list[Shape]:
        packing = self._pack(shapes)
        per_row = np.add.reduceat(self.labels[packing.clips], packing.row_bounds[:-1])
        kind_of_row = np.repeat(packing.batch_shapes, np.diff(packing.batch_bounds))
        frames, labels = self.corpus
        sized = []
        for kind, shape in enumerate(packing.shapes):
            single = labels.max(where=frames + self.encoder.gap <= shape.frames, initial=1)
            seen = per_row.max(where=kind_of_row == kind, initial=0)
            sized.append(shape._replace(labels=_align(max(single, 1.05 * seen))))
        return sized


def plan_shapes(
    frames: np.ndarray,
    labels: np.ndarray,
    budget: int,
    encoder: EncoderSpec,
    max_shapes: int = 1,
    max_clips: int | None = None,
) -> list[Shape]:
    """At most `max_shapes` shapes of at most `budget` frames that between them hold every clip."""
    planner = _Planner(frames, labels, budget, encoder, max_clips)
    if planner.longest > budget:
        raise ValueError(f"a clip takes {planner.longest} frames, over the budget of {budget}")
    widest = min(budget, 4 * planner.longest)
    plans = [[planner.shape(width)] for width in planner.widths(planner.longest, widest, 20)]
    plans = sorted(plans, key=planner.cost)[:3]
    cost, shapes = min((planner.trim(plan, 0, planner.cost(plan)), plan) for plan in plans)
    if max_shapes > 1:
        cost, shapes = min((cost, shapes), _grow(planner, min(max_shapes, MOST_SHAPES)))
    return planner.with_label_room(shapes)


def _grow(planner: _Planner, max_shapes: int) -> tuple[float, list[Shape]]:
    """Start from the shortest shape that holds every clip, and add the best other in turn."""
    shapes = [planner.shape(planner.longest)]
    cost = planner.cost(shapes)
    typical = int(np.quantile(planner.sizes, 0.1, method="higher"))
    widths = planner.widths(typical, planner.longest, 12)
    candidates = {planner.shape(width) for width in widths if width < planner.longest}
    while len(shapes) < max_shapes:
        used = {shape.frames for shape in shapes}
        trials = [(planner.cost([*shapes, c]), c) for c in candidates if c.frames not in used]
        if not trials or min(trials)[0] > cost * (1 - _SMALLEST_GAIN):
            break
        cost, best = min(trials)
        shapes.append(best)
    for index in range(len(shapes)):
        cost = planner.trim(shapes, index, cost)
    return cost, shapes
