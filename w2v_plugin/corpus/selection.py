"""Which clips a run uses, and how often.

Training leaves some clips out, each for a `Reason`. It never crops one, as its text would not
match. Validation scores every clip, a long one in parts (`ScoredSplit`). Where several splits are
trained on together, a `Mixer` decides how often each clip comes in an epoch.
"""

from __future__ import annotations

import functools
import threading
import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from w2v_plugin.corpus.split import AnySplit, JoinedSplits, Split, parts_of
from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.errors import EXAMPLES, InputError, listed

MOST_LEFT_OUT = 0.25  # of a training split's speech, unless task.max_left_out says otherwise
_LONG_SECONDS = 200  # the largest batch of any recipe
_HELD_CLIPS = 4  # whose audio is kept, so that a clip is not decoded again for each part
_GROUP_SECONDS = 600
# An epoch's clips are counted in such parts, so that an epoch is found with integers alone.
_PARTS_OF_A_CLIP = 1000


class Reason(Enum):
    """Why a clip is left out."""

    TOO_SHORT = "too short"
    TOO_LONG = "too long"
    OVER_MEMORY = "too long for the device's memory"
    IMPOSSIBLE = "more labels and repeats than frames"


_WAYS_OUT = {
    Reason.TOO_SHORT: "A clip needs one whole frame, and task.min_sample_size if that is set.",
    Reason.TOO_LONG: "Raise task.max_sample_size (task.max_keep_size), or leave it unset.",
    Reason.OVER_MEMORY: (
        "Cut them with `w2v prepare --align MODEL`, or save memory with "
        "model.checkpoint_activations=true. A clip within dataset.max_tokens is always tried."
    ),
    Reason.IMPOSSIBLE: "CTC cannot align them: check that the text belongs to the audio.",
}


class Selection(NamedTuple):
    """What the batches of a split hold. The arrays have an element for each clip."""

    left_out: dict[Reason, np.ndarray]  # of the loss
    has_loss: np.ndarray
    packed: np.ndarray  # whether a batch holds the clip
    groups: np.ndarray  # as in `ScoredSplit`
    unheard: list[int]  # clips that no batch holds, which score as silence


def select_for_training(split: AnySplit, reasons: dict[Reason, np.ndarray]) -> Selection:
    """Selects the clips that `left_out` gave no reason against. Each split must keep one."""
    kept = _mask_without(reasons, len(split))
    for part, rows in parts_of(split):
        if not kept[rows].any():
            causes = " ".join(describe_left_out(part, left_out_of_part(reasons, rows)))
            raise InputError(f"The split {part.name!r} has no usable clip. {causes}")
    return Selection(reasons, kept, kept.copy(), np.zeros(len(split), np.int8), [])


def select_for_scoring(
    split: ScoredSplit, encoder: BaseArchitecture, fitting_samples: int | None
) -> Selection:
    """Selects what gives each clip's text, and beside a clip's parts the whole, for its loss."""
    reasons = left_out(split, encoder, None, None)
    large = split.in_parts & (split.samples > (fitting_samples or np.inf))
    has_loss = _mask_without(reasons, len(split)) & ~(split.is_part | split.unreadable | large)
    heard = (encoder.frames(split.samples) > 0) & ~split.unreadable
    if not (packed := has_loss | (heard & ~split.in_parts)).any():
        raise InputError(
            f"No clip of {split.name} could be decoded, or is as long as a frame. Run "
            "`w2v check --decode`."
        )
    return Selection(reasons, has_loss, packed, split.groups, np.flatnonzero(~heard).tolist())


def _mask_without(reasons: Mapping[Reason, np.ndarray], size: int) -> np.ndarray:
    mask = np.ones(size, bool)
    for clips in reasons.values():
        mask[clips] = False
    return mask


def left_out(
    split: AnySplit,
    encoder: BaseArchitecture,
    min_samples: int | None,
    max_samples: int | None,
    samples: np.ndarray | None = None,
    fitting_samples: int | None = None,
) -> dict[Reason, np.ndarray]:
    """Returns the clips' indices by the first reason that applies, for the reasons that do.

    `samples` stands in for the clips' lengths. `fitting_samples` is the most that memory takes.
    """
    samples = split.samples if samples is None else samples
    short = samples < max(encoder.receptive_field, min_samples or 0)
    long = ~short & (samples > (np.inf if max_samples is None else max_samples))
    large = ~short & ~long & (samples > (np.inf if fitting_samples is None else fitting_samples))
    # CTC needs a frame for each label, and one for a blank between equal neighbours.
    crowded = split.label_counts + split.repeats > encoder.frames(samples)
    masks = {
        Reason.TOO_SHORT: short,
        Reason.TOO_LONG: long,
        Reason.OVER_MEMORY: large,
        Reason.IMPOSSIBLE: crowded & ~short & ~long & ~large,
    }
    return {reason: np.flatnonzero(mask) for reason, mask in masks.items() if mask.any()}


def left_out_of_part(reasons: Mapping[Reason, np.ndarray], part: slice) -> dict[Reason, np.ndarray]:
    """Returns the left-out clips of one of several joined splits, by their indices in it."""
    inside = {why: x[(part.start <= x) & (x < part.stop)] for why, x in reasons.items()}
    return {why: clips - part.start for why, clips in inside.items() if len(clips)}


def describe_left_out(
    split: Split, reasons: Mapping[Reason, np.ndarray], examples: int | None = EXAMPLES
) -> list[str]:
    """Returns a log line for each reason: the count, the cause, the first clips and the way out."""

    def clip(index: int, reason: Reason) -> str:
        size = f"{split.samples[index] / split.sample_rate:.2f} s"
        if reason is Reason.IMPOSSIBLE:
            size = f"{split.label_counts[index]} labels in {size}"
        return f"{split.where(index)} with {size}"

    return [
        f"{len(indices):,} of {len(split):,} clips left out of training ({reason.value}): "
        f"{listed((clip(index, reason) for index in indices), len(indices), examples)}. "
        f"{_WAYS_OUT[reason]}"
        for reason, indices in reasons.items()
    ]


def describe_long(split: Split) -> list[str]:
    """Returns a line on the clips that memory may not take, for a check that knows no model."""
    if not len(clips := np.flatnonzero(split.samples > _LONG_SECONDS * split.sample_rate)):
        return []
    return [
        f"{len(clips):,} of {len(split):,} clips last over {_LONG_SECONDS} s: "
        f"{listed(map(split.where, clips.tolist()), len(clips))}. Each trains in a batch of its "
        "own if the device's memory takes it, as the run's plan says. "
        "`w2v prepare --align MODEL` cuts them."
    ]


def describe_excess(
    split: Split,
    reasons: Mapping[Reason, np.ndarray],
    most: float = MOST_LEFT_OUT,
    asked: Collection[Reason] = (),
) -> str | None:
    """Returns the error for a split that would lose over this share of its speech, if it would.

    Clips that the user has `asked` to leave out count neither as lost nor as the split's speech.
    """
    unwanted = sum(split.samples[clips].sum() for why, clips in reasons.items() if why in asked)
    reasons = {why: clips for why, clips in reasons.items() if why not in asked}
    lost = sum(split.samples[clips].sum() for clips in reasons.values())
    if (share := lost / max(split.samples.sum() - unwanted, 1)) <= most:
        return None
    return (
        f"Training would leave out {share:.0%} of the speech in {split.name}, over "
        f"task.max_left_out={most:g}. {' '.join(describe_left_out(split, reasons))} To train on "
        "the rest alone, set task.max_left_out=1."
    )


class Part(NamedTuple):
    """A stretch of a clip that recognition decodes by itself."""

    clip: int
    start: int  # its first frame's place in the clip
    samples: slice
    muted: bool


class ScoredSplit(JoinedSplits):
    """A validation split, followed by the parts in which recognition decodes some of its clips.

    The parts, in order of clip and time, are further clips without labels. So they are packed,
    cached and rehearsed like any other. Such a clip's text comes from its parts, and its loss from
    the whole.
    """

    def __init__(self, whole: Split, parts: Sequence[Part]) -> None:
        super().__init__([whole, _Parts(whole, parts)])
        self.name, self.whole = whole.name, whole
        self.parts = dict(enumerate(parts, len(whole)))
        self.part_counts = Counter(part.clip for part in parts)
        # Masks. A clip that fails later is not in `unreadable`, as other ranks cannot know of it.
        numbers = np.arange(len(self))
        self.is_part = numbers >= len(whole)
        self.in_parts = np.isin(numbers, list(self.part_counts))
        self.unreadable = np.isin(numbers, list(whole.unreadable))
        # 0 for a clip, and for a part one number that it shares with those of a few nearby clips.
        # A group is packed apart and goes to one rank, which can then join its clips.
        seconds = np.cumsum(whole.samples * self.in_parts[: len(whole)]) // whole.sample_rate
        self.groups = np.zeros(len(self), np.int64)
        self.groups[self.is_part] = 1 + seconds[[part.clip for part in parts]] // _GROUP_SECONDS

    def clip_of(self, index: int) -> int:
        """Returns the clip that `index` is, or is a part of."""
        return self.parts[index].clip if index in self.parts else index


class _Parts(Split):
    """Parts of another split's clips, as a split."""

    def __init__(self, whole: Split, parts: Sequence[Part]) -> None:
        self._whole, self._parts, self._lock = whole, parts, threading.Lock()
        self._read = functools.lru_cache(_HELD_CLIPS)(whole.audio_or_silence)
        self.name, self.sample_rate = f"{whole.name} in parts", whole.sample_rate
        self.samples = np.array([x.samples.stop - x.samples.start for x in parts], np.int64)
        self.label_counts = self.repeats = np.zeros_like(self.samples)
        self.fingerprint, self.unreadable = "", {}

    def audio_or_silence(self, index: int) -> np.ndarray:
        part = self._parts[index]
        with self._lock:
            return self._read(part.clip)[part.samples]

    def where(self, index: int) -> str:
        return self._whole.where(self._parts[index].clip)


@dataclass(frozen=True)
class Mix:
    """Each split's share of the audio. With neither setting, every clip comes once an epoch."""

    weights: Sequence[float] | None = None  # positive, one for each split
    temperature: float | None = None  # positive

    def shares(self, seconds: np.ndarray) -> np.ndarray:
        """Returns shares of 1, in proportion to the weights or to seconds ** (1 / temperature)."""
        sizes = seconds if self.weights is None else np.array(self.weights, float)
        sizes = (sizes / sizes.max()) ** (1 / (self.temperature or 1))  # which cannot overflow
        return sizes / sizes.sum()


class Portion(NamedTuple):
    """One split's place in a mix."""

    name: str
    clips: np.ndarray  # those that can be used, as indices into the joined splits
    seconds: float  # of those clips
    stride: int  # how far an epoch moves along the ring, in parts of a clip

    @property
    def repeats(self) -> float:
        """How often a clip comes in an epoch, on average."""
        return self.stride / _PARTS_OF_A_CLIP / len(self.clips)


class Mixer:
    """Decides how often each clip comes in each epoch, from the seed and the epoch alone.

    An epoch holds as much audio as the splits have together, H = sum(h), whatever the mix. A split
    of h hours with the share p is therefore gone through r = p H / h times an epoch. Its n clips
    lie on a ring in a seeded order, and each epoch takes the next r n of them. So a clip comes
    floor(r) or ceil(r) times, and after any epoch two clips of a split differ by at most one use.
    """

    def __init__(self, split: AnySplit, usable: np.ndarray, mix: Mix) -> None:
        """`usable` is a mask over the clips. With weights, it has at least one of each split."""
        self._size = len(usable)
        parts = [(part, rows) for part, rows in parts_of(split) if usable[rows].any()]
        clips = [rows.start + np.flatnonzero(usable[rows]) for _, rows in parts]
        seconds = np.array([split.samples[x].sum() / split.sample_rate for x in clips])
        repeats = mix.shares(seconds) * seconds.sum() / seconds
        self.portions = []
        for n, (part, _) in enumerate(parts):
            stride = max(1, round(float(repeats[n]) * len(clips[n]) * _PARTS_OF_A_CLIP))
            self.portions.append(Portion(part.name, clips[n], float(seconds[n]), stride))

    @property
    def is_even(self) -> bool:
        """Whether every clip comes once in every epoch."""
        return all(portion.repeats == 1 for portion in self.portions)

    def shares(self) -> list[float]:
        """Returns each split's share of the audio, over many epochs."""
        seconds = [portion.seconds * portion.repeats for portion in self.portions]
        return [heard / sum(seconds) for heard in seconds]

    def counts(self, seed: int, epoch: int) -> np.ndarray:
        """Returns how often each clip comes in this epoch. Epochs count from 1."""
        counts = np.zeros(self._size, np.int32)
        for name, clips, _, stride in self.portions:
            start, stop = (turn * stride // _PARTS_OF_A_CLIP for turn in (epoch - 1, epoch))
            rounds, rest = divmod(stop - start, len(clips))
            counts[clips] = rounds
            if rest:
                rng = np.random.default_rng([seed, zlib.crc32(name.encode(errors="replace"))])
                counts[rng.permutation(clips)[(start + np.arange(rest)) % len(clips)]] += 1
        return counts
