"""Reads text off a path: one symbol for each frame."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import numpy as np

from w2v_plugin.decode.transcript import Span
from w2v_plugin.text.vocabulary import Vocabulary, written


def collapse(best: np.ndarray, blank: int) -> list[int]:
    """The labels that a path stands for: repeats merged, then blanks dropped."""
    labels = best[run_starts(best)]
    return labels[labels != blank].tolist()


def run_starts(path: np.ndarray) -> np.ndarray:
    """The first frame of each run of equal values."""
    changed = np.ones(len(path), dtype=bool)
    changed[1:] = path[1:] != path[:-1]
    return np.flatnonzero(changed)


def path_words(path: np.ndarray, scores: np.ndarray, vocabulary: Vocabulary) -> list[Span]:
    """The words that a path spells. `scores` holds the log-probability of each of its frames."""
    words: list[list[Span]] = [[]]
    for index, start, stop, confidence in spoken_runs(path, scores, vocabulary):
        share = written(vocabulary.symbols[index], vocabulary.post_process)
        for part in re.findall(r"\s+|\S+", share):
            if part.isspace():
                words.append([])
            else:
                words[-1].append(Span(part, start, stop, confidence))
    return [joined(parts) for parts in words if parts]


def joined(parts: list[Span]) -> Span:
    """One word of these parts."""
    text, least = "".join(x.text for x in parts), min(x.confidence for x in parts)
    return Span(text, parts[0].start, parts[-1].stop, least, tuple(parts))


def spoken_runs(
    path: np.ndarray, scores: np.ndarray, vocabulary: Vocabulary
) -> Iterator[tuple[int, int, int, float]]:
    """Each spoken symbol of a path, its first frame, its end, and its highest probability."""
    if not len(path):
        return
    starts = run_starts(path)
    stops = [*starts[1:].tolist(), len(path)]
    peaks = np.maximum.reduceat(scores, starts).tolist()
    for index, start, stop, peak in zip(
        path[starts].tolist(), starts.tolist(), stops, peaks, strict=True
    ):
        if vocabulary.is_spoken(index):
            yield index, start, stop, math.exp(peak)
