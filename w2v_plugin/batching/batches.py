"""A split as steps: the batches that all devices work on at the same time."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from w2v_plugin.batching.augmentation import Augmentation, Take, samples_at
from w2v_plugin.batching.batch import Batch, Place, Uncached, totals_of
from w2v_plugin.batching.cache import FeatureCache, Key
from w2v_plugin.batching.collate import collate_audio, collate_targets, lay_out, starts_of
from w2v_plugin.batching.mixing import Mix, Mixer
from w2v_plugin.batching.packing import Packing, Shape, pack
from w2v_plugin.batching.shapes import Hardware, plan_shapes, round_up
from w2v_plugin.corpus.joined import AnySplit, parts_of, source_of
from w2v_plugin.corpus.selection import Reason, describe_left_out, left_out, within
from w2v_plugin.encoders.spec import EncoderSpec
from w2v_plugin.errors import InputError
from w2v_plugin.nn.layout import PackedAudio
from w2v_plugin.threads import load_ahead

_NO_CLIPS = np.zeros(0, np.int64)
_SPARE_STEPS = 4  # that are loaded beyond the next update
_MOST_AHEAD = 2 * 10**9  # bytes of them all, for each device
_LONE_MULTIPLE = 256  # of frames, to which a GPU pads an uncached clip: cuDNN tunes each width


@dataclass(frozen=True)
class Batching:
    """How to cut a split up. The limits are for one device."""

    encoder: EncoderSpec
    normalize: bool
    max_tokens: int | None
    max_clips: int | None
    max_shapes: int
    min_samples: int | None = None
    max_samples: int | None = None
    devices: int = 1
    rank: int | None = 0  # the device that this process feeds; None for all, in one tensor
    hardware: Hardware = field(default_factory=Hardware)
    mix: Mix = field(default_factory=Mix)
    augmentation: Augmentation = field(default_factory=Augmentation)
    # A batch's samples, if not `max_tokens`. That alone decides which clips are too long.
    share_tokens: int | None = None
    idle_devices: int = 0  # the last so many get empty batches
    update_steps: int = 1  # the most that an update takes

    @property
    def busy_devices(self) -> int:
        return self.devices - self.idle_devices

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
        """How often each clip of the split comes in the first so many steps."""
        done = np.isin(np.arange(len(self.packing)), self.table[:steps])
        counts = np.diff(self.packing.row_bounds[self.packing.batch_bounds])
        clips = self.clips[self.packing.clips[np.repeat(done, counts)]]
        return np.bincount(clips, minlength=size).astype(np.int32)


class PackedSplit:
    """Plans the shapes of a split, or of joined ones, once, and packs it anew for each epoch."""

    def __init__(self, name: str, split: AnySplit, batching: Batching, training: bool) -> None:
        self.name, self.split, self.batching, self.training = name, split, batching, training
        self.cache: FeatureCache | None = None  # if set, batches hold features and no samples
        model = batching.encoder
        self.frames = model.frames(split.samples)
        self.left_out = left_out(split, model, *self._size_limits())
        self.has_loss = np.ones(len(split), bool)
        for clips in self.left_out.values():
            self.has_loss[clips] = False
        for part, own in parts_of(split):
            if not self.has_loss[own].any():
                causes = " ".join(describe_left_out(part, within(self.left_out, own)))
                raise InputError(f"The split {part.name!r} has no usable clip. {causes}")
        # Validation decodes and scores a clip that CTC cannot align, and gives it no loss.
        self.packed = self.has_loss.copy()
        if not training:
            self.packed[self.left_out.get(Reason.IMPOSSIBLE, _NO_CLIPS)] = True
        self.label_counts = split.label_counts * self.has_loss
        self.mixer = Mixer(split, self.packed, batching.mix)
        # For each speed that can be drawn, the one at which each clip is then played.
        self.speeds = np.stack([self._bearable(speed) for speed in batching.augmentation.speeds])
        self.shapes = self._plan_shapes()

    def _bearable(self, speed: float) -> np.ndarray:
        """A clip that this speed would make too long, too short or too crowded keeps its own."""
        speeds = np.full(len(self.split), speed)
        if speed != 1:
            limits, samples = self._size_limits(), samples_at(self.split.samples, speed)
            for clips in left_out(self.split, self.batching.encoder, *limits, samples).values():
                speeds[clips] = 1
        return speeds

    def frames_at(self, clips: np.ndarray, speeds: np.ndarray | float) -> np.ndarray:
        return self.batching.encoder.frames(samples_at(self.split.samples[clips], speeds))

    def _plan_shapes(self) -> list[Shape]:
        """They hold every clip at every speed, and are priced on one epoch."""
        batching, model = self.batching, self.batching.encoder
        frames = self.frames_at(self.packed, self.speeds[:, self.packed])
        (speeds, count), typical = frames.shape, None
        if speeds > 1 or not self.mixer.is_even:
            typical = np.repeat(np.arange(count), self.mixer.counts(seed=0, epoch=1)[self.packed])
            typical += count * (np.arange(len(typical)) % speeds)
        return plan_shapes(
            frames.ravel(),
            np.tile(self.label_counts[self.packed], speeds),
            self._budget(frames.max(0) + model.gap),
            model,
            batching.max_shapes,
            batching.max_clips,
            batching.hardware,
            typical,
        )

    def _size_limits(self) -> tuple[int | None, int | None]:
        batching, model = self.batching, self.batching.encoder
        limits = [batching.max_samples] if self.training else []
        if batching.max_tokens:
            limits.append(
                (batching.max_tokens // model.hop - model.gap) * model.hop
                + model.receptive_field
                - 1
            )
        shortest = batching.min_samples if self.training else None
        return shortest, min(filter(None, limits), default=None)

    def _budget(self, sizes: np.ndarray) -> int:
        """Frames a device. A small split is shared by all devices, not left on the first."""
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
        """Each clip as often as `counts` says, or else every usable one once.

        Unless a speed is given, each use of a clip draws its own.
        """
        batching = self.batching
        clips = np.repeat(np.arange(len(self.packed)), self.packed if counts is None else counts)
        drawn = np.random.default_rng([seed, 1]).integers(len(self.speeds), size=len(clips))
        speeds = self.speeds[drawn, clips] if speed is None else np.full(len(clips), speed)
        frames = self.frames_at(clips, speeds)
        sizes = frames, self.label_counts[clips]
        packing = pack(*sizes, self.shapes, batching.encoder.gap, seed, batching.max_clips)
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(packing)) if shuffle else np.arange(len(packing))
        runs = [order]
        if batching.rank is None and batching.devices > 1:  # one tensor can have one shape only
            runs = [order[packing.batch_shapes[order] == kind] for kind in range(len(self.shapes))]
        busy = batching.busy_devices
        padded = [np.pad(run, (0, -len(run) % busy), constant_values=-1) for run in runs]
        table = np.concatenate(padded).reshape(-1, busy)
        table = np.pad(table, [(0, 0), (0, batching.idle_devices)], constant_values=-1)
        table = rng.permutation(table) if shuffle and runs[1:] else table
        return Steps(clips, speeds, frames, seed, packing, table)

    def _batch_bytes(self) -> int:
        """The size of the largest batch, as samples or as features in fp32."""
        model = self.batching.encoder
        frames = max(shape.rows * shape.frames for shape in self.shapes)
        return 4 * frames * max(model.hop, model.stride * model.feature_dim)

    def steps_ahead(self, threads: int) -> int:
        """How many steps to load ahead: a whole update and more, and one for each thread."""
        wanted = self.batching.update_steps + _SPARE_STEPS
        return max(threads, min(wanted, _MOST_AHEAD // self._batch_bytes()))

    def bytes_loaded(self, threads: int = 0) -> int:
        """The most that the running update's batches and those ahead of it take on a device."""
        return (self.batching.update_steps + self.steps_ahead(threads) + 1) * self._batch_bytes()

    def by_speed(self) -> dict[float, np.ndarray]:
        """For each speed, a mask of the clips that may come at it."""
        speeds = sorted({1.0, *self.batching.augmentation.speeds})
        masks = {speed: self.packed & (self.speeds == speed).any(0) for speed in speeds}
        return {speed: mask for speed, mask in masks.items() if mask.any()}

    def key(self, clip: int, speed: float) -> Key:
        """The same in every mix that has the clip, and in validation."""
        source, index = source_of(self.split, clip)
        return source.name, index, speed

    def _fault(self, clip: int) -> str | None:
        source, index = source_of(self.split, clip)
        return source.unreadable.get(index)

    def padding(self, steps: Steps) -> float:
        """The share of an epoch's frames that belong to no clip."""
        packing = steps.packing
        sizes = np.array([shape.rows * shape.frames for shape in packing.shapes])
        batches = np.where(steps.table >= 0, steps.table, steps.table[:, :1])
        return float(1 - steps.frames.sum() / sizes[packing.batch_shapes[batches]].sum())

    def rows_of(self, steps: Steps, batches: np.ndarray) -> tuple[Shape, list[list[Take]]]:
        """Some batches of one shape as a single one, and the clips of its rows. -1 is empty."""
        shape: Shape = steps.packing[max(batches)][0]
        rows: list[list[Take]] = []
        for batch in batches:
            filled = steps.packing[batch][1] if batch >= 0 else []
            rows += [list(map(steps.take, row)) for row in filled]
            rows += [[] for _ in range(shape.rows - len(filled))]
        return shape._replace(rows=len(rows)), rows

    def places(self, rows: list[list[Take]]) -> list[Place]:
        places = []
        for row, takes in enumerate(rows):
            starts = starts_of([take.frames for take in takes], self.batching.encoder.gap)
            for take, start in zip(takes, starts, strict=True):
                own = slice(start, start + take.frames)
                places.append(Place(take, row, own, bool(self.has_loss[take.clip])))
        return places

    def load(self, steps: Steps, step: int, threads: int = 0) -> Batch:
        """`threads` read and collate the rows side by side."""
        batching, split = self.batching, self.split
        batches = steps.table[step]
        if batching.rank is None:
            shape, rows = self.rows_of(steps, batches)
        elif batches[batching.rank] >= 0:
            shape, rows = self.rows_of(steps, batches[batching.rank, None])
        else:
            shape = steps.packing[batches[0]][0]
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
        failed = {x.clip: why for x in places if (why := self._fault(x.clip))}
        clips = [[take.clip for take in row] for row in rows]
        labels = [
            [split.labels(x) if self.has_loss[x] and x not in failed else None for x in row]
            for row in clips
        ]

        everyone = steps.clips_of(step)
        first = not (self.training or step or batching.rank)
        rest = self.left_out if first else {}
        return Batch(
            audio,
            collate_targets(labels, audio, shape),
            clips,
            [place for place in places if place.clip not in failed],
            uncached,
            split,
            totals_of(split, everyone[self.has_loss[everyone]]),
            rest.get(Reason.TOO_SHORT, _NO_CLIPS).tolist(),
            len(rest.get(Reason.TOO_LONG, _NO_CLIPS)) + len(failed),
            [(x.clip, failed[x.clip]) for x in places if x.clip in failed],
        )

    def _audio(self, take: Take) -> np.ndarray:
        audio = self.split.audio_or_silence(take.clip)
        return self.batching.augmentation.apply(audio, self.split.sample_rate, take)

    def collate(self, rows: list[list[Take]], shape: Shape, threads: int = 0) -> PackedAudio:
        """The audio of these clips."""

        def some(rows: list[list[Take]]) -> PackedAudio:
            waves = [list(map(self._audio, row)) for row in rows]
            own = shape._replace(rows=len(rows))
            return collate_audio(waves, own, self.batching.encoder, self.batching.normalize)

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
