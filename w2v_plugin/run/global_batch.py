"""Divides a recipe's global batch, the audio of one update, among the devices that a run has.

A recipe states it as `distributed_world_size` x `update_freq` batches of `max_tokens`. A run makes
other batches of it: smaller ones to keep every device busy, or larger ones where a GPU has room.
`max_tokens` itself never changes, so the same clips have a batch of their own on any machine.

`useful_devices` says how many ranks are worth starting, and `divide` sizes the batches once the
model and the corpus are loaded. Every rank computes the same sizes from the same inputs, none of
which changes between two runs on one machine.
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from w2v_plugin.batching.packed_split import Batching, PackedSplit
from w2v_plugin.corpus.split import AnySplit
from w2v_plugin.errors import counted
from w2v_plugin.run.published import WORLD_SIZE
from w2v_plugin.train.memory import MemoryModel
from w2v_plugin.train.parallel import Parallelism

logger = logging.getLogger("w2v_plugin")

_TOLERANCE = 0.1  # of the recipe's audio an update
_CLOSE = 0.03  # enough to stop looking for a better size
_TRIES = 6  # sizes to pack, for one number of batches
_SAMPLE = 4096  # clips that are packed to measure a size
_MEMORY_SHARE = 0.6  # of a GPU, that merged batches may need by the estimate
# A larger batch is no faster, and its first convolution would have over 2**31 outputs.
_MOST_SAMPLES = 16_000_000

Fits = Callable[[PackedSplit, float], bool]  # whether its batches would fit, so many times as large


class GlobalBatch(NamedTuple):
    """The global batch as it was configured."""

    devices: int
    update_freq: list[int]  # for each epoch, and the last for all later ones
    may_merge: bool = False  # unless the user has chosen the batches' size or number
    unused_gpus: Sequence[int] = ()  # for which no rank was started
    why_unused: str = ""

    @property
    def batches(self) -> int:
        """The most batches of which every epoch's update is a multiple."""
        return self.devices * math.gcd(*self.update_freq)

    def update_freq_for(self, steps: int) -> list[int]:
        """Returns the new `update_freq`, if each device takes so many steps for `batches`."""
        return [steps * self.devices * each // self.batches for each in self.update_freq]

    def accumulates_on(self, devices: int) -> bool:
        """Returns whether `divide` may give one of so many devices several batches an update."""
        return max(self.update_freq_for(_even_share(self, devices)[0])) > 1


def useful_devices(
    recipe: GlobalBatch,
    gpus: int,
    capped: bool,
    max_tokens: int | None,
    max_clips: int | None,
    longest_clip: Callable[[], tuple[int, float]],
) -> tuple[int, GlobalBatch]:
    """Returns how many of a node's GPUs get a rank, and the recipe with a note of the others.

    `capped` says that the user set their number. `longest_clip` reads the samples and the seconds
    of the longest training clip that shares batches with others.
    """
    allowed = count = min(gpus, recipe.devices) if capped else gpus
    why = f"{WORLD_SIZE}={recipe.devices} is set"
    if allowed > 1 and recipe.batches % allowed:
        samples, seconds = longest_clip()
        count = next(_busy_counts(recipe, allowed, max_tokens, max_clips, samples))
        if count < allowed:
            why = _why_idle(max_tokens, max_clips, seconds)
    return count, recipe._replace(unused_gpus=list(range(count, gpus)), why_unused=why)


def _even_share(recipe: GlobalBatch, busy: int) -> tuple[int, float]:
    """Returns the fewest steps in which no batch outgrows the recipe's, and a batch's share."""
    steps = math.ceil(recipe.batches / busy)
    return steps, recipe.batches / (busy * steps)


def _busy_counts(
    recipe: GlobalBatch, devices: int, max_tokens: int | None, max_clips: int | None, longest: int
) -> Iterator[int]:
    """Yields the numbers of devices whose shares hold the longest clip, from the largest to 1."""
    for busy in range(devices, 0, -1):
        _, share = _even_share(recipe, busy)
        holds_longest = not max_tokens or share * max_tokens * (1 + _TOLERANCE) >= longest
        clips = share * max_clips if max_clips else 1
        if holds_longest and abs(max(1, round(clips)) / clips - 1) <= _TOLERANCE:
            yield busy


def _why_idle(max_tokens: int | None, max_clips: int | None, seconds: float) -> str:
    ways = [f"clips of up to {seconds:.1f} s"] * bool(max_tokens)
    ways += [f"dataset.batch_size={max_clips}"] * bool(max_clips)
    return (
        f"with {' and '.join(ways)}, more devices would change an update's audio by over "
        f"{_TOLERANCE:.0%}. A higher optimization.update_freq makes work for more"
    )


def divide(
    recipe: GlobalBatch, split: AnySplit, batching: Batching, parallel: Parallelism, may_merge: bool
) -> tuple[PackedSplit, list[int]]:
    """Returns the training split in this run's batches, and `update_freq`. All ranks call it."""
    backend, fits = parallel.settings.backend, None
    # A wrong estimate must show at once, in the rehearsal, and the ranks must be able to try again.
    recoverable = backend.reports_full_memory and not parallel.settings.sharded
    if may_merge and recipe.may_merge and recoverable:
        limit = _MEMORY_SHARE * min(parallel.gather(backend.memory()))
        fits = functools.partial(_fits, MemoryModel(parallel.network, parallel.settings), limit)
    data, update_freq = pack_for_devices(recipe, split, batching, fits)
    if parallel.settings.rank == 0:
        _show(recipe, data, update_freq, batching)
    return data, update_freq


def _fits(model: MemoryModel, limit: float, data: PackedSplit, times: float) -> bool:
    shapes = (shape._replace(rows=math.ceil(shape.rows * times)) for shape in data.shared_shapes)
    return max(model.estimate(shape).total for shape in shapes) + data.bytes_loaded() <= limit


def pack_for_devices(
    recipe: GlobalBatch, split: AnySplit, batching: Batching, fits: Fits | None
) -> tuple[PackedSplit, list[int]]:
    """Returns the split packed for as many devices as the batch allows, and its `update_freq`.

    `batching` has the recipe's limits and the run's devices. Batches are merged only with `fits`.
    """
    sizer, counts = _Sizer(recipe, split, batching), [batching.devices]
    if split.samples.max() > batching.longest_shared and not _is_resizable(sizer.reference):
        counts, fits = [x for x in range(batching.devices, 0, -1) if not recipe.batches % x], None
    elif recipe.batches % batching.devices:
        limits = batching.max_tokens, batching.max_clips, _longest_packed(sizer.reference)
        counts = list(_busy_counts(recipe, batching.devices, *limits))
    for busy in counts:
        steps, share = _even_share(recipe, busy)
        if fits and (merged := _merged(sizer, busy, fits)):
            return merged
        if share == 1:
            return sizer.packed(busy, steps, 1), recipe.update_freq_for(steps)
        # Other step counts have other shapes. A run that does not accumulate keeps one step.
        for count in range(steps, 2 * steps + 1) if steps > 1 else [1]:
            if data := sizer.closest(busy, count, most=1):
                return data, recipe.update_freq_for(count)
    raise AssertionError("one device can always take the recipe's own batches")


def _merged(sizer: _Sizer, busy: int, fits: Fits) -> tuple[PackedSplit, list[int]] | None:
    """Returns the packing with the fewest steps whose batches fit, if any beats the recipe's."""
    recipe, max_tokens = sizer.recipe, sizer.batching.max_tokens
    most = _MOST_SAMPLES / max_tokens if max_tokens else 0
    for steps in range(1, _even_share(recipe, busy)[0]):
        share = recipe.batches / (busy * steps)
        if share <= most and fits(sizer.reference, share):
            data = sizer.closest(busy, steps, most)
            if data and fits(data, 1):
                return data, recipe.update_freq_for(steps)
    return None


def _is_resizable(data: PackedSplit) -> bool:
    """Returns whether lone clips, whose batches keep their size, hold too little to matter."""
    samples = data.split.samples * data.mixer.counts(seed=0, epoch=1)
    return bool(samples[data.is_lone].sum() <= _TOLERANCE * samples.sum())


def _longest_packed(data: PackedSplit) -> int:
    """Returns the samples of the longest clip that a resized batch must hold."""
    return int(data.split.samples[data.packed & ~data.is_lone].max())


class _Sizer:
    """Finds the batch size at which an update holds as much real audio as the recipe's does.

    The product of the settings does not tell: small batches pad more, and rows come in tiles.
    """

    def __init__(self, recipe: GlobalBatch, split: AnySplit, batching: Batching) -> None:
        self.recipe, self.split, self.batching = recipe, split, batching

    @functools.cached_property
    def reference(self) -> PackedSplit:
        """The split as the recipe's own devices would pack it."""
        own = replace(self.batching, devices=self.recipe.devices)
        return PackedSplit(self.split.name, self.split, own, training=True)

    @functools.cached_property
    def _wanted(self) -> tuple[float, int]:
        return audio_an_update(self.reference, self.recipe.batches)

    def packed(self, busy: int, steps: int, share: float) -> PackedSplit:
        """Packs the split in batches of this share of the recipe's."""
        tokens, clips = self.batching.max_tokens, self.batching.max_clips
        if tokens and share != 1:
            tokens = max(round(share * tokens), _longest_packed(self.reference))
        batching = replace(
            self.batching,
            share_tokens=tokens,
            max_clips=clips and max(1, round(share * clips)),
            idle_devices=self.batching.devices - busy,
            update_steps=max(self.recipe.update_freq_for(steps)),
        )
        return PackedSplit(self.split.name, self.split, batching, training=True)

    def closest(self, busy: int, steps: int, most: float) -> PackedSplit | None:
        """Returns the best packing with a share of up to `most`, if it is within the tolerance."""
        share, low, high = self.recipe.batches / (busy * steps), 0.0, math.inf
        best, least = None, _TOLERANCE
        for _ in range(_TRIES):
            data = self.packed(busy, steps, share)
            ratio = self._ratio(data, busy * steps)
            if abs(ratio - 1) <= least:
                best, least = data, abs(ratio - 1)
            smallest = data.batching.share_tokens == _longest_packed(data)
            if least <= _CLOSE or (share == most if ratio < 1 else smallest):
                break
            low, high = (share, high) if ratio < 1 else (low, share)
            share = min(most, (low + high) / 2 if low and high < math.inf else share / ratio)
        return best

    def _ratio(self, data: PackedSplit, batches: int) -> float:
        (audio, updates), (wanted, wanted_updates) = audio_an_update(data, batches), self._wanted
        return 1 / updates if wanted_updates == 1 else audio / wanted


def audio_an_update(data: PackedSplit, batches: int) -> tuple[float, int]:
    """Returns the real frames in an update of so many shared batches, and an epoch's updates."""
    counts = data.mixer.counts(seed=0, epoch=1) * ~data.is_lone
    total = int(counts.sum())
    if total > _SAMPLE:
        counts = np.random.default_rng(0).multivariate_hypergeometric(counts, _SAMPLE)
    steps = data.steps(0, False, counts)
    packing = steps.packing
    firsts = packing.row_bounds[packing.batch_bounds[:-1]]
    frames = np.add.reduceat(steps.frames[packing.clips], firsts)
    full = frames[:-1] if len(frames) > 1 else frames  # the last batch has what is left
    updates = math.ceil(len(frames) * total / len(steps.clips) / batches)
    return float(full.mean() * batches), updates


def _show(
    recipe: GlobalBatch, data: PackedSplit, update_freq: list[int], configured: Batching
) -> None:
    batching, busy = data.batching, data.batching.busy_devices
    resized = (batching.share_tokens, batching.max_clips) != (
        configured.max_tokens,
        configured.max_clips,
    )
    if resized or update_freq != recipe.update_freq:
        logger.info(
            f"plan: batch: the recipe has {recipe.devices} x {recipe.update_freq[-1]} batches of "
            f"{_size(configured.max_tokens, configured.max_clips)} an update, and this run has "
            f"{busy} x {update_freq[-1]} of {_size(batching.share_tokens, batching.max_clips)}: "
            f"update_freq {recipe.update_freq} becomes {update_freq}"
        )
    if recipe.unused_gpus:
        _warn_of_idle("GPU", recipe.unused_gpus, recipe.why_unused)
    if batching.idle_devices:
        resizable = _is_resizable(data)
        longest = _longest_packed(data) if resizable else data.split.samples[data.packed].max()
        seconds = longest / data.split.sample_rate
        why = _why_idle(configured.max_tokens, configured.max_clips, seconds)
        _warn_of_idle("device", range(busy, batching.devices), why)


def _size(samples: int | None, clips: int | None) -> str:
    limits = (samples, "sample"), (clips, "clip")
    return " and ".join(counted(count, unit) for count, unit in limits if count)


def _warn_of_idle(kind: str, numbers: Sequence[int], why: str) -> None:
    names = ", ".join(f"{kind} {number}" for number in numbers)
    logger.warning(f"plan: idle in training: {names}, because {why}")
