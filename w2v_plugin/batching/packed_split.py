"""A split as steps: the batches that all devices work on at the same time.

Clips share batches of up to `max_tokens`. A longer one is "lone": it has a batch of its own, in
shapes that are planned apart, so the others' batches are what they would be without it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from w2v_plugin.batching.augmentation import Augmentation, Take, samples_at
from w2v_plugin.batching.batch import (
    Batch,
    FeatureCache,
    Key,
    Place,
    Uncached,
    collate_audio,
    collate_targets,
    lay_out,
    seconds_of,
    starts_of,
)
from w2v_plugin.batching.packing import Packing, Shape, concatenate, pack, pack_alone
from w2v_plugin.batching.shapes import Hardware, plan_lone_shapes, plan_shapes, round_up
from w2v_plugin.corpus.selection import (
    Mix,
    Mixer,
    Reason,
    ScoredSplit,
    left_out,
    select_for_scoring,
    select_for_training,
)
from w2v_plugin.corpus.split import AnySplit, source_of
from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.host import load_ahead
from w2v_plugin.nn.layout import PackedAudio

_SPARE_STEPS = 4  # that are loaded beyond the next update
_MOST_AHEAD = 2 * 10**9  # bytes of them all, for each device
_LONE_MULTIPLE = 256  # of frames, to which a GPU pads an uncached clip: cuDNN tunes each width


@dataclass(frozen=True)
class Batching:
    """How to cut a split up. The limits are for one device."""

    encoder: BaseArchitecture
    normalize: bool
    max_tokens: int | None
    max_clips: int | None
    max_shapes: int  # of shared batches, and as many again for lone clips
    min_samples: int | None = None
    max_samples: int | None = None
    fitting_samples: int | None = None  # the longest lone clip that the memory takes
    devices: int = 1
    rank: int | None = 0  # the device that this process feeds; None for all, in one tensor
    hardware: Hardware = field(default_factory=Hardware)
    mix: Mix = field(default_factory=Mix)
    augmentation: Augmentation = field(default_factory=Augmentation)
    # A batch's samples, if not `max_tokens`. That alone decides which clips are lone.
    share_tokens: int | None = None
    idle_devices: int = 0  # the last so many get empty batches
    update_steps: int = 1  # the most that an update takes

    @property
    def busy_devices(self) -> int:
        return self.devices - self.idle_devices

    @property
    def longest_shared(self) -> float:
        """The samples of the longest clip that a batch of `max_tokens` holds."""
        if not self.max_tokens:
            return np.inf
        model = self.encoder
        return (self.max_tokens // model.hop - model.gap) * model.hop + model.receptive_field - 1

    @property
    def longest_fitting(self) -> int | None:
        """The memory's limit in samples. It never applies to a clip within `max_tokens`."""
        if self.fitting_samples is None or not self.max_tokens:
            return self.fitting_samples
        return max(self.fitting_samples, int(self.longest_shared))

    @property
    def is_merged(self) -> bool:
        """Whether a batch is larger than `max_tokens`."""
        return (self.share_tokens or 0) > (self.max_tokens or 0)


@dataclass(frozen=True)
class Steps:
    """An epoch's order. Each step names a batch of `packing` for every device, or -1 for none."""

    clips: np.ndarray  # what the packing's clip numbers stand for; a mix may repeat a clip
    speeds: np.ndarray  # of each of those, as is the next
    frames: np.ndarray
    seed: int
    packing: Packing
    table: np.ndarray  # (steps, devices)

    def __len__(self) -> int:
        return len(self.table)

    def take(self, number: int) -> Take:
        clip, frames = int(self.clips[number]), int(self.frames[number])
        return Take(clip, frames, float(self.speeds[number]), (self.seed, number))

    def clips_of(self, step: int) -> np.ndarray:
        batches = self.table[step]
        return self.clips[np.concatenate([self.packing.clips_of(b) for b in batches[batches >= 0]])]

    def covered(self, steps: int, size: int) -> np.ndarray:
        """Returns how often each clip of the split comes in the first so many steps."""
        done = np.isin(np.arange(len(self.packing)), self.table[:steps])
        counts = np.diff(self.packing.row_bounds[self.packing.batch_bounds])
        clips = self.clips[self.packing.clips[np.repeat(done, counts)]]
        return np.bincount(clips, minlength=size).astype(np.int32)


class PackedSplit:
    """Plans the shapes of a split, or of joined ones, once, and packs it anew for each epoch.

    A split that is not for training must be a `ScoredSplit`.
    """

    def __init__(self, name: str, split: AnySplit, batching: Batching, training: bool) -> None:
        self.name, self.split, self.batching, self.training = name, split, batching, training
        self.cache: FeatureCache | None = None  # if set, batches hold features and no samples
        self.frames = batching.encoder.frames(split.samples)
        if training:
            selection = select_for_training(split, self._left_out(split.samples))
        else:
            assert isinstance(split, ScoredSplit)
            selection = select_for_scoring(split, batching.encoder, batching.longest_fitting)
        self.left_out, self.has_loss = selection.left_out, selection.has_loss
        self.packed, self.unheard = selection.packed, selection.unheard
        self._groups = selection.groups
        self.is_lone = self.packed & (split.samples > batching.longest_shared)
        self.label_counts = split.label_counts * self.has_loss
        self.mixer = Mixer(split, self.packed, batching.mix)
        # For each speed that can be drawn, the one at which each clip is then played.
        self.speeds = np.stack([self._speeds_for(speed) for speed in batching.augmentation.speeds])
        self.shared_shapes, self.lone_shapes = self._plan_shared(), self._plan_lone()

    @property
    def shapes(self) -> list[Shape]:
        return [*self.shared_shapes, *self.lone_shapes]

    def _left_out(self, samples: np.ndarray) -> dict[Reason, np.ndarray]:
        batching = self.batching
        limits = batching.min_samples, batching.max_samples
        return left_out(self.split, batching.encoder, *limits, samples, batching.longest_fitting)

    def _speeds_for(self, speed: float) -> np.ndarray:
        """Returns each clip's speed if this one is drawn: 1 if it would be left out or be lone."""
        speeds = np.full(len(self.split), speed)
        if speed != 1:
            samples = samples_at(self.split.samples, speed)
            speeds[~self.is_lone & (samples > self.batching.longest_shared)] = 1
            for clips in self._left_out(samples).values():
                speeds[clips] = 1
        return speeds

    def frames_at(self, clips: np.ndarray, speeds: np.ndarray | float) -> np.ndarray:
        """Returns the frames of these clips at these speeds."""
        return self.batching.encoder.frames(samples_at(self.split.samples[clips], speeds))

    def _plan_shared(self) -> list[Shape]:
        """Plans shapes that hold all but the lone clips at every speed, priced on one epoch."""
        batching, model, shared = self.batching, self.batching.encoder, self.packed & ~self.is_lone
        if not shared.any():
            return []
        frames = self.frames_at(shared, self.speeds[:, shared])
        (speeds, count), typical = frames.shape, None
        if speeds > 1 or not self.mixer.is_even:
            typical = np.repeat(np.arange(count), self.mixer.counts(seed=0, epoch=1)[shared])
            typical += count * (np.arange(len(typical)) % speeds)
        return plan_shapes(
            frames.ravel(),
            np.tile(self.label_counts[shared], speeds),
            self._budget(frames.max(0) + model.gap),
            model,
            batching.max_shapes,
            batching.max_clips,
            batching.hardware,
            typical,
        )

    def _plan_lone(self) -> list[Shape]:
        batching, lone = self.batching, self.is_lone
        if not lone.any():
            return []
        frames = self.frames_at(lone, self.speeds[:, lone])
        sizes = frames.ravel(), np.tile(self.label_counts[lone], len(frames))
        return plan_lone_shapes(*sizes, batching.encoder, batching.max_shapes, batching.hardware)

    def _budget(self, sizes: np.ndarray) -> int:
        """Returns a batch's frames: fewer for a small split, so that all devices share it."""
        batching = self.batching
        tokens = batching.share_tokens or batching.max_tokens
        most = max(tokens // batching.encoder.hop, int(sizes.max())) if tokens else 2**31
        multiple = batching.hardware.multiple_within(most)
        longest = round_up(sizes.max(), multiple)
        even = round_up(1.1 * sizes.sum() / batching.busy_devices, multiple)
        limits = [most, max(longest, even)]
        if batching.max_clips:
            limits.append(batching.max_clips * longest)
        return min(limits)

    def steps(
        self, seed: int, shuffle: bool, counts: np.ndarray | None = None, speed: float | None = None
    ) -> Steps:
        """Packs an epoch: each clip as often as `counts` says, or else every usable one once.

        Unless a speed is given, each use of a clip draws its own.
        """
        batching = self.batching
        clips = np.repeat(np.arange(len(self.packed)), self.packed if counts is None else counts)
        clips = clips[np.argsort(self.is_lone[clips], kind="stable")]  # so they move no one's draws
        drawn = np.random.default_rng([seed, 1]).integers(len(self.speeds), size=len(clips))
        speeds = self.speeds[drawn, clips] if speed is None else np.full(len(clips), speed)
        frames = self.frames_at(clips, speeds)
        packing, ranks = self._pack(clips, frames, seed)
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(packing)) if shuffle else np.arange(len(packing))
        order = order[ranks[order] < 0]
        runs = [order]
        if batching.rank is None and batching.devices > 1:  # one tensor can have one shape only
            runs = [order[packing.batch_shapes[order] == kind] for kind in range(len(self.shapes))]
        busy = batching.busy_devices
        padded = [np.pad(run, (0, -len(run) % busy), constant_values=-1) for run in runs]
        table = np.concatenate(padded).reshape(-1, busy)
        columns = [np.flatnonzero(ranks == rank) for rank in range(busy)]
        bound = np.array(list(zip_longest(*columns, fillvalue=-1)), int).reshape(-1, busy)
        table = np.concatenate([table, bound])
        table = np.pad(table, [(0, 0), (0, batching.idle_devices)], constant_values=-1)
        table = rng.permutation(table) if shuffle and runs[1:] else table
        return Steps(clips, speeds, frames, seed, packing, table)

    def _pack(self, clips: np.ndarray, frames: np.ndarray, seed: int) -> tuple[Packing, np.ndarray]:
        """Returns the batches, and for each the rank that must take it, or -1 if any may."""
        batching, gap, lone = self.batching, self.batching.encoder.gap, self.is_lone[clips]
        groups, packings, ranks = self._groups[clips], [], []
        for turn, group in enumerate(np.union1d(groups, [0])):
            shared, alone = (np.flatnonzero((groups == group) & x) for x in (~lone, lone))
            sizes = frames[shared], self.label_counts[clips[shared]]
            first = pack(*sizes, self.shared_shapes, gap, seed, batching.max_clips)
            second = pack_alone(frames[alone], self.lone_shapes, gap)
            packings += [(first, shared), (second, alone)]
            rank = turn % batching.busy_devices if group and batching.rank is not None else -1
            ranks += [rank] * (len(first) + len(second))
        return concatenate(self.shapes, packings), np.array(ranks, int)

    def _batch_bytes(self) -> int:
        """Returns the size of the largest usual batch, as samples or as features in fp32."""
        model = self.batching.encoder
        frames = max(shape.rows * shape.frames for shape in self.shared_shapes or self.lone_shapes)
        return 4 * frames * max(model.hop, model.feature_stride * model.feature_dim)

    def steps_ahead(self, threads: int) -> int:
        """Returns the steps to load ahead: a whole update and more, and one for each thread."""
        wanted = self.batching.update_steps + _SPARE_STEPS
        return max(threads, min(wanted, _MOST_AHEAD // self._batch_bytes()))

    def bytes_loaded(self, threads: int = 0) -> int:
        """Returns the most bytes that an update's batches and those ahead take on a device."""
        return (self.batching.update_steps + self.steps_ahead(threads) + 1) * self._batch_bytes()

    def by_speed(self) -> dict[float, np.ndarray]:
        """Returns for each speed a mask of the clips that may come at it."""
        speeds = sorted({1.0, *self.batching.augmentation.speeds})
        masks = {speed: self.packed & (self.speeds == speed).any(0) for speed in speeds}
        return {speed: mask for speed, mask in masks.items() if mask.any()}

    def key(self, clip: int, speed: float) -> Key:
        """Returns a clip's key in the feature cache: the same in every mix, and in validation."""
        source, index = source_of(self.split, clip)
        return source.name, index, speed

    def _fault(self, clip: int) -> tuple[int, str] | None:
        """Returns the clip, or the one that it is a part of, and why that failed to decode."""
        whole = self.split.clip_of(clip) if isinstance(self.split, ScoredSplit) else clip
        source, index = source_of(self.split, whole)
        return (whole, source.unreadable[index]) if index in source.unreadable else None

    def padding(self, steps: Steps) -> float:
        """Returns the share of an epoch's frames that belong to no clip."""
        packing = steps.packing
        sizes = np.array([shape.rows * shape.frames for shape in packing.shapes])
        batches = np.where(steps.table >= 0, steps.table, steps.table[:, :1])
        return float(1 - steps.frames.sum() / sizes[packing.batch_shapes[batches]].sum())

    def rows_of(self, steps: Steps, batches: np.ndarray) -> tuple[Shape, list[list[Take]]]:
        """Joins batches of one shape, and returns the whole's shape and rows. -1 is empty."""
        shape: Shape = steps.packing[max(batches)][0]
        rows: list[list[Take]] = []
        for batch in batches:
            filled = steps.packing[batch][1] if batch >= 0 else []
            rows += [list(map(steps.take, row)) for row in filled]
            rows += [[] for _ in range(shape.rows - len(filled))]
        return shape._replace(rows=len(rows)), rows

    def places(self, rows: list[list[Take]]) -> list[Place]:
        """Returns where each clip of these rows lies."""
        places = []
        for row, takes in enumerate(rows):
            starts = starts_of([take.frames for take in takes], self.batching.encoder.gap)
            for take, start in zip(takes, starts, strict=True):
                frames = slice(start, start + take.frames)
                places.append(Place(take, row, frames, bool(self.has_loss[take.clip])))
        return places

    def load(self, steps: Steps, step: int, threads: int = 0) -> Batch:
        """Returns this process's batch of a step. `threads` read its rows side by side."""
        batching, split = self.batching, self.split
        batches = steps.table[step]
        if batching.rank is None:
            shape, rows = self.rows_of(steps, batches)
        elif batches[batching.rank] >= 0:
            shape, rows = self.rows_of(steps, batches[batching.rank, None])
        else:
            shape = steps.packing[batches[batches >= 0][0]][0]
            rows = [[] for _ in range(shape.rows)]
        places = self.places(rows)
        uncached: list[Uncached] = []
        if self.cache is None:
            audio = self.collate(rows, shape, threads)
        else:
            features, uncached = self._features(self.cache, places, shape)
            frames = [[take.frames for take in row] for row in rows]
            starts, lengths = map(torch.from_numpy, lay_out(frames, shape, batching.encoder))
            audio = PackedAudio(None, starts, lengths, features=features)
        failed = {x.clip: fault for x in places if (fault := self._fault(x.clip))}
        clips = [[take.clip for take in row] for row in rows]
        labels = [
            [split.labels(x) if self.has_loss[x] and x not in failed else None for x in row]
            for row in clips
        ]
        everyone = steps.clips_of(step)
        return Batch(
            audio,
            collate_targets(labels, audio, shape),
            clips,
            [place for place in places if place.clip not in failed],
            uncached,
            split,
            seconds_of(split, everyone[self.has_loss[everyone]]),
            () if step or batching.rank else self.unheard,
            [failed[place.clip] for place in places if place.clip in failed],
        )

    def _audio(self, take: Take) -> np.ndarray:
        audio = self.split.audio_or_silence(take.clip)
        return self.batching.augmentation.apply(audio, self.split.sample_rate, take)

    def collate(self, rows: list[list[Take]], shape: Shape, threads: int = 0) -> PackedAudio:
        """Reads, augments and lays out the audio of these clips."""

        def some(rows: list[list[Take]]) -> PackedAudio:
            waves = [list(map(self._audio, row)) for row in rows]
            cut = shape._replace(rows=len(rows))
            return collate_audio(waves, cut, self.batching.encoder, self.batching.normalize)

        if threads < 2 or len(rows) < 2:
            return some(rows)
        parts = zip(*load_ahead(some, ([row] for row in rows), threads, len(rows)), strict=True)
        return PackedAudio._make(None if x[0] is None else torch.cat(x) for x in parts)

    def _features(
        self, cache: FeatureCache, places: list[Place], shape: Shape
    ) -> tuple[Tensor, list[Uncached]]:
        """Returns a batch's features, and the clips that the cache lacks."""
        backend, found, missing = cache.backend, [], []
        for place in places:
            key = self.key(place.clip, place.take.speed)
            if (entry := cache.get(key)) is not None:
                found.append(((place.row, place.frames), entry))
            else:
                missing.append((key, place))
        features = backend.assemble((shape.rows, shape.frames, cache.width), cache.dtype, found)
        uncached = []
        for key, (take, row, frames, _) in missing:
            multiple = 1 if backend.is_host else _LONE_MULTIPLE
            alone = Shape(1, round_up(take.frames + self.batching.encoder.gap, multiple), 1, 1)
            audio = backend.upload_rows(self.collate([[take]], alone))
            uncached.append(Uncached(key, audio, features[row, frames]))
        return features, uncached
