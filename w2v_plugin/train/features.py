"""Decides which splits run on cached features, and runs the frozen extractor for them.

A CPU extracts clip by clip, so it caches what fits as it goes. An accelerator extracts a split
before training, and its step then never holds the extractor. XLA would compile for each clip that
is missing, so it caches a split whole or not at all. A GPU keeps what fits beside the step's peak,
spills the rest to pinned host memory, and extracts what neither holds clip by clip.

The splits of a mix share their batches, so they count as one. Each speed of a clip is cached apart.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from w2v_plugin.batching.augmentation import Take
from w2v_plugin.batching.batch import Batch, FeatureCache
from w2v_plugin.batching.packed_split import PackedSplit
from w2v_plugin.batching.packing import Shape
from w2v_plugin.corpus.split import parts_of
from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.errors import InputError
from w2v_plugin.host import load_ahead
from w2v_plugin.nn.layout import PackedAudio
from w2v_plugin.train.memory import MemoryModel
from w2v_plugin.train.settings import StepSettings

logger = logging.getLogger("w2v_plugin")

_HOST_GB = 1.0
_XLA_GB = 4.0  # in bf16, ten hours to train on and ten to validate on
_PINNED_SHARE = 1 / 3  # of a rank's host memory. The system cannot swap or reclaim it
_DEVICE_SHARE = 0.9  # of a GPU, that the step and the cache may take together
_PEAK_MARGIN = 1.25  # on the step's estimate, until it has been rehearsed
_LEAST_CACHED = 0.5  # of a split. With less, a GPU had better extract whole batches in the step
_EXTRACTED_FRAMES = 4096  # at once on a GPU, unless a row has more
_EXTRACTOR_BYTES = 450_000  # a frame: the published models' first layer peaks at 400 KB

_Rows = tuple[Shape, list[list[Take]]]


class Features:
    def __init__(
        self, network: CtcNetwork, settings: StepSettings, gigabytes: float | None
    ) -> None:
        self.encoder, self.backend, self.dtype = network.w2v_model, settings.backend, settings.dtype
        if not network.architecture.has_extractor:
            if gigabytes:
                raise InputError(
                    "task.feature_cache_gb holds an extractor's output, and this model takes "
                    "filterbanks from the loader. Leave it out."
                )
            gigabytes = 0
        elif network.regularisation.feature_grad_mult:
            if gigabytes:
                raise InputError(
                    "task.feature_cache_gb needs a frozen extractor: feature_grad_mult=0."
                )
            gigabytes = 0
        elif gigabytes is None and self.backend.holds_features:
            gigabytes = _PINNED_SHARE * settings.host_memory / 1e9
        elif gigabytes is None:
            gigabytes = _HOST_GB if self.backend.is_host else _XLA_GB
        width = network.architecture.feature_dim
        self.cache = FeatureCache(int(1e9 * gigabytes), width, self.dtype, self.backend)
        self._network, self._settings = network, settings
        self._splits: Sequence[PackedSplit] = ()
        self._unplaced = 0  # bytes that `choose` has promised, until the device's part is sized
        self._extract = self.backend.capture(self._infer, self.encoder.extractor_weights())

    def choose(self, splits: Sequence[PackedSplit]) -> list[str]:
        """Gives the cache to the splits that get it, in their order. Returns the plan's lines."""
        cache, lines = self.cache, []
        promised: dict[tuple[str, float], np.ndarray] = {}  # a split may serve for validation too
        taken, room, self._splits = 0, cache.limit, splits
        if cache.limit and self.backend.holds_features:
            room += self._device_room(
                self.backend.memory() or 0, _PEAK_MARGIN * self._estimate(), 0
            )
        for data in splits if cache.limit else ():
            data.cache = None
            if not data.batching.augmentation.cacheable:
                lines.append(f"{data.name} features are not cached: gain and noise never repeat")
                continue
            wanted, size = {}, 0
            for speed, clips in data.by_speed().items():
                for part, own in parts_of(data.split):
                    wanted[part.name, speed] = clips[own]
                    new = clips[own] & ~promised.get((part.name, speed), np.False_)
                    frames = data.frames_at(own.start + np.flatnonzero(new), speed)
                    size += cache.bytes_for(int(frames.sum()))
            fits = taken + size <= room
            mostly = self.backend.holds_features and taken + _LEAST_CACHED * size <= room
            if fits or mostly or self.backend.is_host:
                data.cache = cache
                promised.update(wanted)
            if fits:
                lines.append(f"{data.name} features are cached, in {size / 1e9:.2f} GB a process")
            else:
                needed = taken + size - (room - cache.limit)
                lines.append(
                    f"{data.name} features are {'not all' if data.cache else 'not'} cached: that "
                    f"needs task.feature_cache_gb={np.ceil(needed / 1e8) / 10:g}"
                )
            taken += size if data.cache else 0
        self._unplaced = taken if self.backend.holds_features else 0
        return lines

    def _estimate(self) -> int:
        """Estimates the step's peak with the extractor in it, as some split may not be cached."""
        model = MemoryModel(self._network, self._settings)
        return max(model.estimate(shape).total for data in self._splits for shape in data.shapes)

    def _device_room(self, memory: int, peak: float, threads: int) -> int:
        """Returns the bytes left beside the step, the loader's batches and the extractor."""
        loaded = sum(data.bytes_loaded(threads) for data in self._splits)
        widest = max(shape.frames for data in self._splits for shape in data.shapes)
        extractor = _EXTRACTOR_BYTES * max(_EXTRACTED_FRAMES, widest)
        return max(0, int(_DEVICE_SHARE * memory - peak - loaded - extractor))

    def _reserve_on_device(self, threads: int, rehearsed: int) -> None:
        """Sizes the device's part. The rehearsal may have lacked an optimizer's state."""
        backend, wanted, self._unplaced = self.backend, self._unplaced, 0
        peak = max(rehearsed, self._estimate())
        size = min(wanted, self._device_room(backend.usable_memory(), peak, threads))
        backend.forget_peak()  # which returns the rehearsal's memory to the driver
        self.cache.reserve_on_device(size)
        spilled = min(wanted - size, self.cache.limit)
        rest = wanted - size - spilled
        logger.info(
            f"plan: the feature cache takes {size / 1e9:.2f} GB on the device and "
            f"{spilled / 1e9:.2f} GB of pinned host memory"
            + f"; the other {rest / 1e9:.2f} GB are extracted at each use"
            * (rest > 0)
        )

    def fill(self, data: PackedSplit, threads: int, peak: int = 0) -> None:
        """On an accelerator, extracts every clip that fits: each process meets them all in time.

        The rehearsed step's `peak`, in bytes, decides how much a GPU keeps.
        """
        if self.backend.is_host or data.cache is None:
            return
        if self._unplaced:
            self._reserve_on_device(threads, peak)
        for speed, clips in data.by_speed().items():
            if not (wanted := self._to_extract(data, clips, speed)).any():
                continue
            logger.info(f"extracting the features of {data.name}{f' at {speed:g}x' * (speed != 1)}")
            steps, count = data.steps(0, False, wanted, speed), self.backend.device_count()
            # One device takes the batches in their own order, in which a clip's parts are together.
            table = steps.table if count > 1 else np.arange(len(steps.packing))[:, None]
            groups = (group for group in table.reshape(-1, count) if group[0] >= 0)
            batches = [data.rows_of(steps, group) for group in groups]
            if self.backend.holds_features:
                batches = [
                    part
                    for shape, rows in batches
                    for part in _regrouped(shape, rows, _EXTRACTED_FRAMES // shape.frames)
                ]
            while batches:
                batches = self._keep(data, batches, threads)
        self.backend.wait()  # the loader reads the cache on another stream

    def _to_extract(self, data: PackedSplit, clips: np.ndarray, speed: float) -> np.ndarray:
        """Returns a mask of those of the clips that the cache lacks, and has room for."""
        wanted = np.zeros_like(clips)
        for clip in np.flatnonzero(clips).tolist():
            wanted[clip] = self.cache.get(data.key(clip, speed)) is None
        frames = data.frames_at(wanted, speed).cumsum()
        wanted[wanted.copy()] = frames <= self.cache.free_frames()
        return wanted

    def _keep(self, data: PackedSplit, batches: list[_Rows], threads: int) -> list[_Rows]:
        """Caches the batches' clips, and returns batches of those that must be extracted again.

        A batch that runs out of memory comes again in halves. A clip that overflows spoils its
        row, so that row's clips come again, each alone in one.
        """

        def load(batch: _Rows) -> PackedAudio:
            return self.backend.upload_rows(data.collate(batch[1], batch[0], threads))

        again: list[_Rows] = []
        loaded = load_ahead(load, batches, min(threads, 2))
        for (shape, rows), audio in zip(batches, loaded, strict=True):
            try:
                (features,) = self._extract(audio)
            except torch.OutOfMemoryError:
                if shape.rows == 1:
                    raise InputError(
                        f"The {self.backend.describe()} ran out of memory in extracting features "
                        f"from one row of {shape.frames} frames. No update was made. Leave the "
                        "longest clips out with task.max_sample_size."
                    ) from None
                again += _regrouped(shape, rows, shape.rows // 2)
                continue
            if not self.backend.holds_features:
                (features,) = self.backend.to_host([features])
            finite, spoilt = features.isfinite().all(-1).cpu(), []
            for take, row, frames, _ in data.places(rows):
                if len(rows[row]) == 1 or finite[row, frames].all():
                    self.cache.keep(data.key(take.clip, take.speed), features[row, frames])
                else:
                    spoilt.append([take])
            again += _regrouped(shape, spoilt, shape.rows)
        return again

    def complete(self, batch: Batch) -> None:
        """Extracts the clips that the loader did not find in the cache. A CPU keeps them."""
        for key, audio, place in batch.uncached:
            features = self.cache.get(key) if self.backend.is_host else None  # it may have come
            if features is None:
                features = self._extract(audio)[0][0, : len(place)]
                if self.backend.is_host:
                    self.cache.keep(key, features)
            place.copy_(features)

    @torch.no_grad()
    def _infer(self, audio: PackedAudio) -> list[Tensor]:
        """Runs the extractor uncompiled, as its shapes here are not the step's."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.backend.autocast(self.dtype))
            if self.backend.holds_features:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            return [self.encoder.feature_extractor.infer(audio.to(self.backend.device))]


def _regrouped(shape: Shape, rows: list[list[Take]], most: int) -> list[_Rows]:
    """Deals the rows that have clips into batches of one shape, with up to `most` rows, or 1."""
    count, rows = max(1, min(most, shape.rows)), [row for row in rows if row]
    rows += [[]] * (-len(rows) % count)
    return [(shape._replace(rows=count), rows[n : n + count]) for n in range(0, len(rows), count)]
