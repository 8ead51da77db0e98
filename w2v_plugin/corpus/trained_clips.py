"""The set of clips that a model has been trained on, which a checkpoint carries from run to run.

A clip is known by its sound, so it may be renamed, moved to another split or given another text.
One that was resampled, cut otherwise or encoded with loss counts as another clip.
"""

from __future__ import annotations

import base64
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from w2v_plugin.corpus.duplicates import hash_excerpts
from w2v_plugin.corpus.split import Split

_KEY = np.dtype("<i8")


class TrainedClips:
    """A sorted set of `hash_excerpt`s. It takes 11 bytes a clip in a checkpoint."""

    def __init__(self, keys: Iterable[np.ndarray] = ()) -> None:
        joined = np.concatenate([np.zeros(0, _KEY), *keys])
        self._keys = np.unique(joined[joined > 0]).astype(_KEY)

    @classmethod
    def parse(cls, stored: str) -> TrainedClips:
        return cls([np.frombuffer(base64.b64decode(stored), _KEY)])

    def stored(self) -> str:
        return base64.b64encode(self._keys.tobytes()).decode()

    def __len__(self) -> int:
        return len(self._keys)

    def __or__(self, other: TrainedClips) -> TrainedClips:
        return TrainedClips([self._keys, other._keys])

    def __sub__(self, other: TrainedClips) -> TrainedClips:
        return TrainedClips([np.setdiff1d(self._keys, other._keys, assume_unique=True)])

    def rows_in(self, split: Split, data: Path) -> frozenset[int]:
        """Returns the rows of a split of the folder `data` that are in this set."""
        if not len(self):
            return frozenset()
        return frozenset(np.flatnonzero(np.isin(clip_keys(split, data), self._keys)).tolist())


def clip_keys(split: Split, data: Path) -> np.ndarray:
    """Returns each clip's key, or 0 if it cannot be read. Unchanged files are read only once."""
    rows = np.arange(len(split))
    return hash_excerpts(split.location, split.samples, rows, data / f"{split.name}.keys")
