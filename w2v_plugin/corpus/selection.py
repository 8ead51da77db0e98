"""Which clips training leaves out, and why. A clip is never cropped: its text would not match."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum

import numpy as np

from w2v_plugin.corpus.joined import AnySplit
from w2v_plugin.corpus.report import EXAMPLES, listed
from w2v_plugin.corpus.split import Split
from w2v_plugin.encoders.spec import EncoderSpec


class Reason(Enum):
    TOO_SHORT = "too short"
    TOO_LONG = "too long"
    IMPOSSIBLE = "more labels and repeats than frames"


_WAYS_OUT = {
    Reason.TOO_SHORT: "A clip needs one whole frame, and task.min_sample_size if that is set.",
    Reason.TOO_LONG: "Split them, or raise dataset.max_tokens or task.max_sample_size.",
    Reason.IMPOSSIBLE: "CTC cannot align them: check that the text belongs to the audio.",
}


def left_out(
    split: AnySplit,
    encoder: EncoderSpec,
    min_samples: int | None,
    max_samples: int | None,
    samples: np.ndarray | None = None,
) -> dict[Reason, np.ndarray]:
    """The clips' indices by the first reason that applies; reasons without clips are absent.

    `samples` stands in for the clips' own lengths.
    """
    samples = split.samples if samples is None else samples
    short = samples < max(encoder.receptive_field, min_samples or 0)
    long = ~short & (samples > (np.inf if max_samples is None else max_samples))
    # CTC needs a frame for each label, and one for a blank between equal neighbours.
    crowded = split.label_counts + split.repeats > encoder.frames(samples)
    masks = {
        Reason.TOO_SHORT: short,
        Reason.TOO_LONG: long,
        Reason.IMPOSSIBLE: crowded & ~short & ~long,
    }
    return {reason: np.flatnonzero(mask) for reason, mask in masks.items() if mask.any()}


def within(reasons: Mapping[Reason, np.ndarray], part: slice) -> dict[Reason, np.ndarray]:
    """Of the clips that joined splits leave out, those of one split, by their indices in it."""
    own = {why: x[(part.start <= x) & (x < part.stop)] - part.start for why, x in reasons.items()}
    return {why: clips for why, clips in own.items() if len(clips)}


def describe_left_out(
    split: Split, reasons: Mapping[Reason, np.ndarray], examples: int | None = EXAMPLES
) -> list[str]:
    """A log line for each reason: the count, the cause, the first clips and the way out."""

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
