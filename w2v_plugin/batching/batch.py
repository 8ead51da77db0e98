"""A batch as a step gets it, and the two ways to fill one.

Collation lays clips and their labels out in tensors of a planned shape. With a frozen extractor, a
`FeatureCache` gives the clips' features in place of their samples.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from w2v_plugin.backends import Backend
from w2v_plugin.batching.augmentation import Take
from w2v_plugin.batching.packing import Shape
from w2v_plugin.corpus.split import AnySplit
from w2v_plugin.ctc.packed import PackedTargets
from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.nn.layout import PackedAudio

Key = tuple[str, int, float]  # a split of the data folder, a clip's index in it, and its speed

_BLOCK = 2**26  # bytes. torch rounds a pinned allocation up to a power of two, so clips share one


@dataclass(frozen=True)
class Batch:
    """This process's share of a step."""

    audio: PackedAudio
    targets: PackedTargets
    rows: list[list[int]]  # the clips, as indices into `split`
    places: list[Place]
    uncached: list[Uncached]
    split: AnySplit
    seconds: float = 0.0  # of the clips that have a loss, on all devices
    # On one batch of a validation pass: the clips that no batch holds, which score as silence.
    unheard: Sequence[int] = ()
    # Clips that failed to decode, and why. They have no place and no loss, but are in `seconds`,
    # so one that the batch holds twice is listed twice.
    unreadable: Sequence[tuple[int, str]] = ()

    def without(self, clips: Sequence[int]) -> Batch:
        """Returns the batch with these clips, of any device, taken out of `seconds`."""
        return replace(self, seconds=self.seconds - seconds_of(self.split, list(clips)))


def seconds_of(split: AnySplit, clips: list[int] | np.ndarray) -> float:
    return float(split.samples[clips].sum() / split.sample_rate)


class Place(NamedTuple):
    """Where a clip lies in its batch."""

    take: Take
    row: int
    frames: slice
    has_loss: bool

    @property
    def clip(self) -> int:
        return self.take.clip


class Uncached(NamedTuple):
    """A clip whose features are missing from a batch of features."""

    key: Key
    audio: PackedAudio  # the clip alone
    features: Tensor  # the part of the batch's that they belong in


def collate_audio(
    rows: Sequence[Sequence[np.ndarray]], shape: Shape, encoder: BaseArchitecture, normalize: bool
) -> PackedAudio:
    """Lays out the clips of each row: as samples, or as features for an encoder without extractor.

    Rows that `rows` does not reach stay empty. Every clip must give at least one frame.
    """
    hop, sizes = encoder.hop, [[encoder.frames(len(x)) for x in row] for row in rows]
    starts, lengths = lay_out(sizes, shape, encoder)
    clips = (
        (row, slot, standardise(clip) if normalize else clip)
        for row, waves in enumerate(rows)
        for slot, clip in enumerate(waves)
    )
    if not encoder.has_extractor:
        inner, stride = np.zeros_like(lengths), encoder.feature_stride
        features = np.zeros((shape.rows, shape.frames * stride, encoder.feature_dim), np.float32)
        for row, slot, clip in clips:
            found = encoder.features(clip)
            features[row, starts[row, slot] * stride :][: len(found)] = found
            inner[row, slot] = len(found)
        first, frames, values, counts = map(torch.from_numpy, (starts, lengths, features, inner))
        return PackedAudio(None, first, frames, features=values, inner_lengths=counts)
    samples = np.zeros((shape.rows, shape.frames * hop), np.float32)
    statistics = [np.zeros((*starts.shape, *x), np.float32) for x in encoder.statistics_shapes]
    for row, slot, clip in clips:
        seen = (lengths[row, slot] - 1) * hop + encoder.receptive_field  # the rest reach no frame
        samples[row, starts[row, slot] * hop :][:seen] = clip[:seen]
        for array, found in zip(statistics, encoder.statistics(clip), strict=True):
            array[row, slot] = found
    return PackedAudio(*map(torch.from_numpy, [samples, starts, lengths, *statistics]))


def collate_targets(
    rows: Sequence[Sequence[np.ndarray | None]], audio: PackedAudio, shape: Shape
) -> PackedTargets:
    """Lays out the labels of the clips of `audio`. None keeps a clip out of the loss."""
    labels = np.zeros((shape.rows, shape.labels), np.int64)
    counts = np.zeros((shape.rows, shape.slots), np.int64)
    lengths = audio.lengths.clone()
    for row, targets in enumerate(rows):
        end = 0
        for slot, target in enumerate(targets):
            if target is None:
                lengths[row, slot] = 0
                continue
            labels[row, end : end + len(target)] = target
            counts[row, slot] = len(target)
            end += len(target)
    return PackedTargets(torch.from_numpy(labels), torch.from_numpy(counts), audio.starts, lengths)


def lay_out(
    rows: Sequence[Sequence[int]], shape: Shape, encoder: BaseArchitecture
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the (rows, slots) first frames and lengths of clips with these numbers of frames."""
    starts, lengths = np.zeros((2, shape.rows, shape.slots), np.int64)
    for row, frames in enumerate(rows):
        lengths[row, : len(frames)] = frames
        starts[row, : len(frames)] = starts_of(frames, encoder.gap)
    return starts, lengths


def starts_of(frames: Sequence[int], gap: int) -> list[int]:
    """Returns the first frame of each clip of a row."""
    return list(accumulate((length + gap for length in frames), initial=0))[:-1]


def standardise(clip: np.ndarray) -> np.ndarray:
    """Returns the clip with zero mean and unit variance, as fairseq's `task.normalize` does."""
    scale = 1 / np.sqrt(clip.var(dtype=np.float64) + 1e-5)
    return (clip - np.float32(clip.mean(dtype=np.float64))) * np.float32(scale)


class FeatureCache:
    """Remembers a frozen extractor's output, which depends on a clip alone and not on its batch.

    Clips go to the device's part while that lasts, and then to `limit` bytes of the host. What came
    first stays: epochs visit clips equally often, so evicting would only swap one hit for another.
    """

    def __init__(self, limit: int, width: int, dtype: torch.dtype, backend: Backend) -> None:
        self.limit, self.width, self.dtype, self.backend = limit, width, dtype, backend
        self.size = 0  # bytes of clips on the host
        self._entries: dict[Key, Tensor] = {}
        # What is left of the device's part, and of the host's newest block.
        self._on_device = self._on_host = torch.empty(0, width, dtype=dtype)

    def bytes_for(self, frames: int) -> int:
        return frames * self.width * self.dtype.itemsize

    def reserve_on_device(self, size: int) -> None:
        """Allocates the device's part in one piece, so that it fragments nothing."""
        frames = size // self.bytes_for(1)
        self._on_device = self._on_device.new_empty(frames, self.width, device=self.backend.device)

    def free_frames(self) -> int:
        return len(self._on_device) + (self.limit - self.size) // self.bytes_for(1)

    def get(self, key: Key) -> Tensor | None:
        """Returns the clip's (frames, width) features."""
        return self._entries.get(key)

    def keep(self, key: Key, features: Tensor) -> None:
        """Copies a clip's features in, if there is room."""
        frames = len(features)
        if key in self._entries:
            return
        if frames <= len(self._on_device):
            place, self._on_device = self._on_device[:frames], self._on_device[frames:]
        elif self.size + self.bytes_for(frames) > self.limit:
            return
        else:
            if frames > len(self._on_host):
                block = max(frames, min(_BLOCK, self.limit - self.size) // self.bytes_for(1))
                self._on_host = self.backend.host_buffer((block, self.width), self.dtype)
            place, self._on_host = self._on_host[:frames], self._on_host[frames:]
            self.size += self.bytes_for(frames)
        self._entries[key] = place.copy_(features)
