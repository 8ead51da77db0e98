"""Remembers a frozen extractor's output, which depends on a clip alone and not on its batch."""

from __future__ import annotations

import torch
from torch import Tensor

from w2v_plugin.backends import Backend

Key = tuple[str, int, float]  # a split of the data folder, a clip's index in it, and its speed

_BLOCK = 2**26  # bytes. torch rounds a pinned allocation up to a power of two, so clips share one


class FeatureCache:
    """Holds clips for one run: in the device's part while that lasts, then in `limit` host bytes.

    It keeps what came first. Epochs visit a split's clips equally often, so evicting would only
    replace one hit by another.
    """

    def __init__(self, limit: int, width: int, dtype: torch.dtype, backend: Backend) -> None:
        self.limit, self.width, self.dtype, self.backend = limit, width, dtype, backend
        self.size = self.device_size = 0  # bytes of clips on the host, and on the device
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

    def has_room(self, frames: int) -> bool:
        return frames <= len(self._on_device) or self.size + self.bytes_for(frames) <= self.limit

    def get(self, key: Key) -> Tensor | None:
        """The clip's (frames, width) features."""
        return self._entries.get(key)

    def keep(self, key: Key, features: Tensor) -> None:
        frames = len(features)
        if key in self._entries or not self.has_room(frames):
            return
        if frames <= len(self._on_device):
            place, self._on_device = self._on_device[:frames], self._on_device[frames:]
            self.device_size += self.bytes_for(frames)
        else:
            if frames > len(self._on_host):
                block = max(frames, min(_BLOCK, self.limit - self.size) // self.bytes_for(1))
                self._on_host = self.backend.host_buffer((block, self.width), self.dtype)
            place, self._on_host = self._on_host[:frames], self._on_host[frames:]
            self.size += self.bytes_for(frames)
        self._entries[key] = place.copy_(features)
