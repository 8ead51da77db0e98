"""Remembers a frozen extractor's output, which depends on a clip alone and not on its batch."""

from __future__ import annotations

import torch
from torch import Tensor

Key = tuple[str, int, float]  # a split of the data folder, a clip's index in it, and its speed


class FeatureCache:
    """Holds up to `limit` bytes in host memory for one run, and keeps what came first.

    Epochs visit a split's clips equally often, so evicting would only replace one hit by another.
    """

    def __init__(self, limit: int, width: int, dtype: torch.dtype) -> None:
        self.limit, self.width, self.dtype = limit, width, dtype
        self.size = 0
        self._entries: dict[Key, Tensor] = {}

    def bytes_for(self, frames: int) -> int:
        return frames * self.width * self.dtype.itemsize

    def has_room(self, frames: int) -> bool:
        return self.size + self.bytes_for(frames) <= self.limit

    def get(self, key: Key) -> Tensor | None:
        """The clip's (frames, width) features."""
        return self._entries.get(key)

    def keep(self, key: Key, features: Tensor) -> None:
        if key not in self._entries and self.has_room(len(features)):
            self._entries[key] = features.to(self.dtype, copy=True)
            self.size += self.bytes_for(len(features))
