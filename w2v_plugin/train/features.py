"""Decides which splits train on cached features, and runs the frozen extractor for them."""

from __future__ import annotations

import torch

from w2v_plugin.batching.batches import Batch, PackedSplit
from w2v_plugin.batching.cache import FeatureCache
from w2v_plugin.encoders.wav2vec2.model import CtcNetwork
from w2v_plugin.errors import InputError
from w2v_plugin.train.settings import Settings

_HOST_GB = 1.0


class Features:
    def __init__(self, network: CtcNetwork, settings: Settings, gigabytes: float | None) -> None:
        self.extractor, self.settings = network.extractor, settings
        if network.regularisation.feature_grad_mult:
            if gigabytes:
                raise InputError(
                    "task.feature_cache_gb needs a frozen extractor: feature_grad_mult=0."
                )
            gigabytes = 0
        limit = int(1e9 * (_HOST_GB if gigabytes is None else gigabytes))
        self.cache = FeatureCache(limit, network.architecture.feature_dim, settings.dtype)

    def start(self, data: PackedSplit) -> None:
        if self.cache.limit and self.settings.backend.is_host:
            data.cache = self.cache

    @torch.no_grad()
    def complete(self, batch: Batch) -> None:
        """Extracts the clips that the loader did not find in the cache."""
        for key, audio, place in batch.uncached:
            features = self.cache.get(key)  # it may have come since
            if features is None:
                with self.settings.backend.autocast(self.settings.dtype):
                    features = self.extractor.infer(audio)[0, : len(place)]
                self.cache.keep(key, features)
            place.copy_(features)
