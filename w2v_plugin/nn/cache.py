"""Remembers a frozen extractor's output, which depends on a clip alone and not on its batch."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from w2v_plugin.nn.architecture import Architecture
from w2v_plugin.nn.extractor import Extractor
from w2v_plugin.nn.kernels import compute_type
from w2v_plugin.nn.layout import PackedAudio


class ClipKey(NamedTuple):
    """Where a clip lies in its batch, and a digest of all that the extractor reads of it."""

    digest: bytes
    row: int
    slot: int
    start: int
    frames: int


def _alone(audio: PackedAudio, key: ClipKey, architecture: Architecture) -> PackedAudio:
    """One clip of a batch as a batch of its own."""
    row, slot = slice(key.row, key.row + 1), slice(key.slot, key.slot + 1)
    first, end = key.start, key.start + key.frames + architecture.gap
    samples = audio.samples[row, first * architecture.hop : end * architecture.hop]
    moments = [None if x is None else x[row, slot] for x in (audio.mean, audio.spread)]
    return PackedAudio(samples, 0 * audio.starts[row, slot], audio.lengths[row, slot], *moments)


def clip_keys(audio: PackedAudio, architecture: Architecture) -> list[ClipKey]:
    """Keys for a batch that is still on the host."""
    keys = []
    for row, slot in audio.lengths.nonzero().tolist():
        key = ClipKey(b"", row, slot, int(audio.starts[row, slot]), int(audio.lengths[row, slot]))
        digest = hashlib.sha256()
        for tensor in _alone(audio, key, architecture):
            if tensor is not None:
                digest.update(tensor.contiguous().numpy().data)
        keys.append(key._replace(digest=digest.digest()))
    return keys


class FeatureCache:
    """Holds up to `limit` bytes in host memory, and keeps what came first.

    Every epoch visits each clip once, so evicting would only replace one hit by another.
    """

    def __init__(self, extractor: Extractor, architecture: Architecture, limit: int) -> None:
        self.extractor, self.architecture, self.limit = extractor, architecture, limit
        self.size = 0
        self._entries: dict[bytes, Tensor] = {}
        self._made_with: object = None

    def features(self, audio: PackedAudio, keys: Sequence[ClipKey]) -> Tensor:
        """The extractor's output on `audio`, but for unused frames, which nothing reads."""
        weights = list(self.extractor.parameters())
        device, dtype = weights[0].device, compute_type(weights[0])
        made_with = dtype, [(weight.data_ptr(), weight._version) for weight in weights]
        if made_with != self._made_with:
            self._entries, self.size, self._made_with = {}, 0, made_with

        missing = [key for key in keys if key.digest not in self._entries]
        if missing and device.type != "cpu":  # an accelerator is faster on the whole batch
            features = self.extractor(audio.to(device)).to(dtype)
            if any(self._has_room(key, dtype) for key in missing):
                on_host = features.cpu()
                for key in missing:
                    self._keep(key, on_host[key.row, key.start : key.start + key.frames])
            return features

        rows, samples = audio.samples.shape
        shape = rows, samples // self.architecture.hop, self.architecture.feature_dim
        features = torch.zeros(shape, dtype=dtype, pin_memory=device.type == "cuda")
        for key in keys:
            place = features[key.row, key.start : key.start + key.frames]
            if key.digest in self._entries:
                place.copy_(self._entries[key.digest])
            else:
                alone = _alone(audio, key, self.architecture)
                self._keep(key, place.copy_(self.extractor.in_stretches(alone, key.frames)))
        return features.to(device, non_blocking=True)

    def _has_room(self, key: ClipKey, dtype: torch.dtype) -> bool:
        return self.size + key.frames * self.architecture.feature_dim * dtype.itemsize <= self.limit

    def _keep(self, key: ClipKey, features: Tensor) -> None:
        if key.digest not in self._entries and self._has_room(key, features.dtype):
            self._entries[key.digest] = features.clone()
            self.size += features.nbytes
