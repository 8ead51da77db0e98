"""Chooses the few batch shapes in which a corpus costs least to train on.

Candidates are tried by packing a sample of the corpus and pricing the batches in multiply-adds.
Long rows waste less on padding and more on attention; each slot widens the positional convolution.
Where attention skips the blocks between clips, only the blocks that it computes are priced.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from w2v_plugin.batching.packing import Packing, Shape, pack
from w2v_plugin.encoders.architecture import BaseArchitecture

_SAMPLE = 800  # clips
_ALIGN = 8  # frames and labels; matrix units work in tiles
_FEWEST_TILES = 4  # in a batch, for rounding to the hardware's multiple to be worth its padding
_BATCH_OVERHEAD = 100  # frames' worth of work that a batch costs whatever it holds
_MORE_BATCHES = 1.05  # at most, for the sake of the hardware's multiple or memory
_SMALLEST_GAIN = 0.003  # of the cost, for which another shape is worth having
_OUTLIER_GAIN = 0.15  # the same, for a shape that may have to be compiled
_OUTLIER_RATIO = 1.5  # of the longest clip to the longest that is no outlier, at least
_NEVER_SKIPPED = 0.1  # of attention's cost: the masks and the loss grow with a row's square too
MOST_SHAPES = 64


@dataclass(frozen=True)
class Hardware:
    """What a device asks of its shapes."""

    multiple: int = _ALIGN  # of a row's frames
    common_shapes: int = MOST_SHAPES  # the most shapes for the clips that are not outliers
    in_step: int = 1  # devices that must have the same shape at the same time
    fits: Callable[[Shape], bool] = lambda _: True  # in the device's memory
    attention_price: float = 1.0  # of a multiply-add, over one in a linear layer
    fills_batches: bool = False  # at some more padding, so that updates have the recipe's audio
    block: int = 0  # frames, if attention skips the blocks of pairs that no clip needs

    def multiple_within(self, budget: int) -> int:
        return self.multiple if budget >= _FEWEST_TILES * self.multiple else _ALIGN


def plan_shapes(
    frames: np.ndarray,
    labels: np.ndarray,
    budget: int,
    encoder: BaseArchitecture,
    max_shapes: int = 1,
    max_clips: int | None = None,
    hardware: Hardware | None = None,
    typical: np.ndarray | None = None,
) -> list[Shape]:
    """Returns up to `max_shapes` shapes of at most `budget` frames that hold every clip.

    Where clips do not come equally often, `typical` lists those of an epoch, with their repeats.
    The shapes are priced on these.
    """
    sizes = frames + encoder.gap
    if sizes.max() > budget:
        raise ValueError(f"a clip takes {sizes.max()} frames, over the budget of {budget}")
    hardware = hardware or Hardware()

    def plan(frames: np.ndarray, labels: np.ndarray, most: int) -> tuple[float, list[Shape]]:
        """Returns the cost and the shapes, with one apart for the outliers if that pays."""
        planner = _Planner(frames, labels, budget, encoder, max_clips, hardware)
        shapes = planner.plan(min(most, hardware.common_shapes))
        # Only the choice of outliers counts idle devices, so other shapes are alike on any number.
        cost, shapes = planner.cost(shapes, hardware.in_step), planner.with_labels(shapes)
        if most > 1 and (long := _outliers(frames, encoder, hardware)).any():
            long_cost, [wide] = plan(frames[long], labels[long], 1)
            rest_cost, rest = plan(frames[~long], labels[~long], most - 1)
            # The packer gives a clip the narrowest shape that holds it.
            widths = [shape.frames for shape in rest]
            apart = max(widths) < frames[long].max() and wide.frames not in widths
            if apart and long_cost + rest_cost < cost * (1 - _OUTLIER_GAIN):
                return long_cost + rest_cost, [*rest, wide]
        return cost, shapes

    def with_room_for_any_clip(shape: Shape) -> Shape:
        single = labels.max(where=sizes <= shape.frames, initial=1)
        return shape._replace(labels=round_up(max(single, shape.labels), _ALIGN))

    priced = slice(None) if typical is None else np.append(typical, frames.argmax())
    _, shapes = plan(frames[priced], labels[priced], min(max_shapes, MOST_SHAPES))
    return sorted(map(with_room_for_any_clip, shapes), key=lambda shape: shape.frames)


def plan_lone_shapes(
    frames: np.ndarray,
    labels: np.ndarray,
    encoder: BaseArchitecture,
    max_shapes: int,
    hardware: Hardware,
) -> list[Shape]:
    """Returns up to `max_shapes` ascending shapes of one clip, which hold each of these clips.

    It starts from the widest, and adds the width that saves most while that is worth a shape.
    """
    needed = -(-(frames + encoder.gap) // hardware.multiple) * hardware.multiple
    widths, counts = np.unique(needed, return_counts=True)
    prices = encoder.row_cost(widths.astype(float), 1, hardware.attention_price)
    gain = _OUTLIER_GAIN if hardware.common_shapes == 1 else _SMALLEST_GAIN

    def cost(chosen: list[int]) -> float:
        rising = np.sort(chosen)
        return float(counts @ prices[rising[np.searchsorted(rising, np.arange(len(widths)))]])

    chosen = [len(widths) - 1]
    while len(chosen) < max_shapes:
        trial = min(([*chosen, x] for x in range(len(widths))), key=cost)
        if cost(trial) > (1 - gain) * cost(chosen):
            break
        chosen = trial
    return [
        Shape(1, width, 1, round_up(labels.max(where=needed <= width, initial=1), _ALIGN))
        for width in sorted(widths[chosen].tolist())
    ]


def _outliers(frames: np.ndarray, encoder: BaseArchitecture, hardware: Hardware) -> np.ndarray:
    """Returns a mask of the longest clips, cut where rows of two widths would cost least.

    It may be empty. They are looked for among all the clips, as a sample would miss them.
    """
    lengths, counts = np.unique(frames, return_counts=True)
    widths, longest = lengths + encoder.gap, lengths[-1] + encoder.gap
    below = np.cumsum(widths * counts)
    above = np.maximum(below[-1] - below, longest * hardware.in_step)
    a_frame = encoder.row_cost(widths.astype(float), 1, hardware.attention_price) / widths
    costs = (below * a_frame + above * a_frame[-1])[widths * _OUTLIER_RATIO <= longest]
    return frames > lengths[costs.argmin() if len(costs) else -1]


def outlier_cost(frames: np.ndarray, encoder: BaseArchitecture) -> tuple[np.ndarray, float]:
    """Returns a mask of the outliers, and the factor on the work if all rows have their width."""
    long = _outliers(frames, encoder, Hardware())
    widths = np.array([frames.max(), frames[~long].max()], float) + encoder.gap
    wide, narrow = encoder.row_cost(widths, 1) / widths
    weights = frames[long].sum(), frames[~long].sum()
    return long, wide / np.average([wide, narrow], weights=weights)


class _Planner:
    """Chooses shapes for some clips. A cost is that of all of them, from a sample."""

    def __init__(
        self,
        frames: np.ndarray,
        labels: np.ndarray,
        budget: int,
        encoder: BaseArchitecture,
        max_clips: int | None,
        hardware: Hardware,
    ) -> None:
        self.budget, self.max_clips, self.hardware = budget, max_clips, hardware
        self.row_cost, self.gap = encoder.row_cost, encoder.gap
        self.multiple = hardware.multiple_within(budget)
        self.longest, self.count = int(frames.max()) + self.gap, len(frames)
        chosen = np.arange(self.count)
        if self.count > _SAMPLE:
            chosen = np.random.default_rng(0).choice(self.count, _SAMPLE, replace=False)
        self.frames, self.labels = frames[chosen], labels[chosen]
        self.sizes = self.frames + self.gap
        self.scale = (frames.sum() + self.count * self.gap) / self.sizes.sum()

    def _pack(self, shapes: list[Shape]) -> Packing:
        return pack(self.frames, self.labels, shapes, self.gap, 0, self.max_clips)

    def _batches(self, packing: Packing, in_step: int = 1) -> dict[Shape, float]:
        """Returns how many batches of each shape an epoch has."""
        counts = {}
        for kind, shape in enumerate(packing.shapes):
            rows = np.diff(packing.batch_bounds)[packing.batch_shapes == kind]
            counts[shape] = float(round_up(len(rows), in_step))
            if self.count > _SAMPLE and len(rows):  # the whole corpus would fill the last batch
                counts[shape] = self.scale * (len(rows) - 1 + rows[-1] / shape.rows)
        return counts

    def _attended(self, packing: Packing) -> dict[Shape, float]:
        """Returns by shape what attention costs over its multiply-adds on all pairs of frames."""
        hardware, count = self.hardware, len(packing.shapes)
        shares = np.ones(count)
        if hardware.block:
            kinds = packing.row_shapes
            computed = computed_blocks(packing, self.frames, self.gap, hardware.block)
            rows = np.bincount(kinds, minlength=count).clip(min=1)
            shares = np.bincount(kinds, computed, count) / rows + _NEVER_SKIPPED
        return dict(zip(packing.shapes, (hardware.attention_price * shares).tolist(), strict=True))

    def cost(self, shapes: list[Shape], in_step: int = 1) -> float:
        packing = self._pack(shapes)
        attended = self._attended(packing)
        overhead = self.budget if self.hardware.fills_batches else _BATCH_OVERHEAD
        return sum(
            count * (x.rows * self.row_cost(x.frames, x.slots, attended[x]) + overhead)
            for x, count in self._batches(packing, in_step).items()
        )

    def _shape(self, width: int) -> Shape:
        """Returns as many rows of this width as fit, with typical slots and no label limit."""
        fitting = self.sizes[self.sizes <= width]
        rows = min(self.budget // width, self.max_clips or self.budget, self.count)
        slots = min(int(np.ceil(1.25 * width / fitting.mean())), len(fitting))
        return Shape(rows, width, slots, 2**31)

    def _widths(self, low: int, high: int, count: int, liked: int) -> list[int]:
        """Returns widths from `low` to about `high`: evenly spaced, or that fill the budget."""
        spaced = np.geomspace(low, high, count).round().astype(int)
        filling = self.budget // (self.budget // spaced)
        # A clip that nearly fills the budget may leave no room to round up.
        for multiple in (liked, _ALIGN, 1):
            rounded = {round_up(x, multiple) for x in spaced} | {*(filling // multiple * multiple)}
            if widths := sorted(int(x) for x in rounded if low <= x <= self.budget):
                break
        return widths

    def _fits(self, shape: Shape) -> bool:
        labels = shape.frames * self.labels.sum() // self.sizes.sum()
        return self.hardware.fits(shape._replace(labels=int(labels)))

    def _trim(self, shapes: list[Shape], index: int, cost: float) -> float:
        """Varies the slots and rows of one shape, in place, while that pays."""
        for field, step in (("slots", -1), ("slots", 1), ("rows", -1)):
            while True:
                size = getattr(shapes[index], field)
                size += step * max(1, size // 8)
                if size < 1:
                    break
                trial = [*shapes]
                trial[index] = shapes[index]._replace(**{field: size})
                trial_cost = self.cost(trial)
                if trial_cost >= cost or self._fits(trial[index]) < self._fits(shapes[index]):
                    break
                shapes[index], cost = trial[index], trial_cost
        return cost

    def _candidates(self, multiple: int) -> list[Shape]:
        widths = self._widths(self.longest, min(self.budget, 4 * self.longest), 20, multiple)
        return [self._shape(width) for width in widths]

    def plan(self, max_shapes: int) -> list[Shape]:
        shapes = self._candidates(self.multiple)
        if self.multiple > _ALIGN or not all(map(self._fits, shapes)):
            # Neither the multiple nor the memory may take audio out of an update.
            usual = min(([shape] for shape in self._candidates(_ALIGN)), key=self.cost)
            counts = {shape: self._batches(self._pack([shape]))[shape] for shape in shapes}
            (fewest,) = self._batches(self._pack(usual)).values()
            most = max(_MORE_BATCHES * fewest, min(counts.values()))
            shapes = [shape for shape in shapes if counts[shape] <= most]
            shapes = list(filter(self._fits, shapes)) or shapes
        plans = sorted(([shape] for shape in shapes), key=self.cost)[:3]
        best = min((self._trim(plan, 0, self.cost(plan)), plan) for plan in plans)
        return (best if max_shapes == 1 else min(best, self._grow(shapes[0], max_shapes)))[1]

    def _grow(self, widest: Shape, max_shapes: int) -> tuple[float, list[Shape]]:
        """Starts from a shape that holds every clip, and adds the best narrower one in turn."""
        shapes, cost = [widest], self.cost([widest])
        typical = int(np.quantile(self.sizes, 0.1, method="higher"))
        widths = self._widths(typical, self.longest, 12, self.multiple)
        candidates = {self._shape(width) for width in widths if width < self.longest}
        candidates = set(filter(self._fits, candidates)) if self._fits(widest) else candidates
        while len(shapes) < max_shapes:
            trials = [(self.cost([*shapes, c]), c) for c in candidates]
            if not trials or min(trials)[0] > cost * (1 - _SMALLEST_GAIN):
                break
            cost, best = min(trials)
            shapes.append(best)
            candidates.remove(best)
        for index in range(len(shapes)):
            cost = self._trim(shapes, index, cost)
        return cost, shapes

    def with_labels(self, shapes: list[Shape]) -> list[Shape]:
        """Gives each shape room for a few more labels than its fullest row of the sample has."""
        packing = self._pack(shapes)
        per_row = np.add.reduceat(self.labels[packing.clips], packing.row_bounds[:-1])
        most = {
            shape.frames: per_row.max(where=packing.row_shapes == kind, initial=0)
            for kind, shape in enumerate(packing.shapes)
        }
        return [shape._replace(labels=int(1.05 * most[shape.frames])) for shape in shapes]


def computed_blocks(packing: Packing, frames: np.ndarray, gap: int, block: int) -> np.ndarray:
    """Returns for each row of a packing the share of its blocks of pairs that attention computes.

    A clip that touches n blocks of frames needs their n * n pairs, and so does a row's unused end.
    Neighbours share none of those but the diagonal's.
    """
    sizes, firsts = frames[packing.clips] + gap, packing.row_bounds[:-1]
    widths = np.array([shape.frames for shape in packing.shapes])[packing.row_shapes]
    starts = np.cumsum(sizes) - sizes
    starts -= np.repeat(starts[firsts], np.diff(packing.row_bounds))

    def off_diagonal(start: np.ndarray, end: np.ndarray) -> np.ndarray:
        touched = (end - 1) // block - start // block + 1
        return touched * (touched - 1)

    in_clips = np.add.reduceat(off_diagonal(starts, starts + sizes - gap), firsts)
    in_ends = off_diagonal(np.add.reduceat(sizes, firsts) - gap, widths)
    side = -(-widths // block)
    return (side + in_clips + in_ends) / side**2


def round_up(value: float, multiple: int) -> int:
    return -(-int(value) // multiple) * multiple
