"""Tells whether two splits hold the same data, from a sample of their clips.

Checkpoints store an `Identity`, so the choice of its sample may not change between releases.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from typing import TypedDict

import numpy as np

_SAMPLED = 256  # clips of an `Identity`
_FEW_CLIPS, _FEW_SHARE = 5, 0.1  # whichever is more may change in an edit


class Identity(TypedDict):
    """What a checkpoint records of a split."""

    digest: str  # of all the labels and lengths
    clips: int
    sample: list[list[int]]  # a clip's key, its text's hash, and its audio's or 0 if that is lost


class Likeness(IntEnum):
    OTHER = 0
    EDITED = 1  # a few clips were mended, corrected, added or deleted
    SAME = 2


def choose_sample(lengths: np.ndarray, label_counts: np.ndarray) -> list[tuple[int, int]]:
    """Returns an identity's rows and their keys: the lowest hashes, so others may come and go."""
    keys = lengths.astype(np.uint64) << np.uint64(20) ^ label_counts.astype(np.uint64)
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's
        keys = (keys ^ keys >> np.uint64(30)) * np.uint64(factor)
    keys >>= np.uint64(32)
    return [(row, int(keys[row])) for row in np.argsort(keys, kind="stable")[:_SAMPLED].tolist()]


def compare_identities(old: Sequence[Identity], new: Sequence[Identity]) -> Likeness:
    """Tells whether two sets of splits are one corpus, whatever their names and their damage."""
    both = [*old, *new]
    # Up to this key, every split's sample has all of its clips.
    bound = min((x["sample"][-1][0] for x in both if x["clips"] > _SAMPLED), default=math.inf)
    lost = {(key, text) for x in both for key, text, sound in x["sample"] if not sound}
    then, now = (
        Counter(
            (key, text, 0 if (key, text) in lost else sound)
            for split in side
            for key, text, sound in split["sample"]
            if key <= bound
        )
        for side in (old, new)
    )
    if then == now and sorted(x["digest"] for x in old) == sorted(x["digest"] for x in new):
        return Likeness.SAME
    fewer, more = sorted(sum(x["clips"] for x in side) for side in (old, new))
    kept = (then & now).total() / max(then.total(), now.total())
    changed = max(round(more * (1 - kept)), more - fewer)
    is_few = changed <= max(_FEW_CLIPS, _FEW_SHARE * more) and 2 * changed <= more
    return Likeness.EDITED if is_few else Likeness.OTHER
