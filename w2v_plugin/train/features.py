"""Decides which splits run on cached features, and runs the frozen extractor for them.

A CPU extracts clip by clip, so it caches what fits as it goes. An accelerator gains only if every
clip of a batch is cached, so it extracts a whole split before training, or caches none of it. Its
step then never holds the extractor, and no audio is decoded again. The splits of a mix share their
batches, so they count as one. Each speed of a clip is cached apart.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from w2v_plugin.batching.augmentation import Take
from w2v_plugin.batching.batch import Batch
from w2v_plugin.batching.batches import PackedSplit
from w2v_plugin.batching.cache import FeatureCache
from w2v_plugin.batching.packing import Shape
from w2v_plugin.corpus.joined import parts_of
from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.errors import InputError
from w2v_plugin.nn.layout import PackedAudio
from w2v_plugin.threads import map_ahead
from w2v_plugin.train.settings import Settings

logger = logging.getLogger("w2v_plugin")

_HOST_GB = 1.0
_ACCELERATOR_GB = 4.0  # in bf16, ten hours to train on and ten to validate on

_Rows = tuple[Shape, list[list[Take]]]


class Features:
    def __init__(self, network: CtcNetwork, settings: Settings, gigabytes: float | None) -> None:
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
        elif gigabytes is None:
            gigabytes = _HOST_GB if self.backend.is_host else _ACCELERATOR_GB
        width = network.architecture.feature_dim
        self.cache = FeatureCache(int(1e9 * gigabytes), width, self.dtype)
        self._extract = self.backend.capture(self._infer, self.encoder.extractor_weights())

    def choose(self, splits: Sequence[PackedSplit]) -> list[str]:
        """Gives the cache to the splits that get it, in their order. Returns the plan's lines."""
        cache, lines = self.cache, []
        promised: dict[tuple[str, float], np.ndarray] = {}  # a split may serve for validation too
        taken = 0
        for data in splits if cache.limit else ():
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
            fits = taken + size <= cache.limit
            if fits or self.backend.is_host:
                data.cache = cache
                promised.update(wanted)
            if fits:
                lines.append(f"{data.name} features are cached, in {size / 1e9:.2f} GB a process")
            else:
                lines.append(
                    f"{data.name} features are {'not all' if data.cache else 'not'} cached: that "
                    f"needs task.feature_cache_gb={np.ceil((taken + size) / 1e8) / 10:g}"
                )
            taken += size if data.cache else 0
        return lines

    def fill(self, data: PackedSplit, threads: int) -> None:
        """On an accelerator, extracts every clip: each process meets them all in time."""
        if self.backend.is_host or data.cache is None:
            return
        for speed, clips in data.by_speed().items():
            keys = (data.key(clip, speed) for clip in np.flatnonzero(clips).tolist())
            if all(self.cache.get(key) is not None for key in keys):
                continue
            logger.info(f"extracting the features of {data.name}{f' at {speed:g}x' * (speed != 1)}")
            steps, count = data.steps(0, False, clips, speed), self.backend.device_count()
            groups = (group for group in steps.table.reshape(-1, count) if group[0] >= 0)
            again = self._keep(data, [data.rows_of(steps, group) for group in groups], threads)
            self._keep(data, again, threads)

    def _keep(self, data: PackedSplit, batches: list[_Rows], threads: int) -> list[_Rows]:
        """Returns batches of the clips that have to be extracted again, each alone in its row.

        A clip that overflows spoils its row, and its neighbours must not be cached like that.
        """

        def load(batch: _Rows) -> PackedAudio:
            return self.backend.upload_rows(data.collate(batch[1], batch[0], threads))

        again: list[_Rows] = []
        loaded = map_ahead(load, batches, min(threads, 2))
        for (shape, rows), audio in zip(batches, loaded, strict=True):
            (features,), spoilt = self.backend.to_host(self._extract(audio)), []
            for take, row, frames, _ in data.places(rows):
                if len(rows[row]) == 1 or features[row, frames].isfinite().all():
                    self.cache.keep(data.key(take.clip, take.speed), features[row, frames])
                else:
                    spoilt.append([take])
            spoilt += [[]] * (-len(spoilt) % shape.rows)
            again += [
                (shape, spoilt[n : n + shape.rows]) for n in range(0, len(spoilt), shape.rows)
            ]
        return again

    def complete(self, batch: Batch) -> None:
        """On a CPU, extracts the clips that the loader did not find in the cache."""
        for key, audio, place in batch.uncached:
            features = self.cache.get(key)  # it may have come since
            if features is None:
                features = self._extract(audio)[0][0, : len(place)]
                self.cache.keep(key, features)
            place.copy_(features)

    @torch.no_grad()
    def _infer(self, audio: PackedAudio) -> list[Tensor]:
        with self.backend.autocast(self.dtype):
            return [self.encoder.feature_extractor.infer(audio.to(self.backend.device))]
