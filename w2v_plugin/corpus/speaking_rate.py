"""Finds labels that belong to other clips, by whether the texts' lengths follow the clips'.

Lengths are compared as logarithms, and correlations on Fisher's scale, where their standard error
depends on the number of lines alone. A finding that right data could also give is only a warning.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from w2v_plugin.corpus.manifest import Manifest
from w2v_plugin.corpus.report import Check, Report, counted
from w2v_plugin.text.labels import Labels

_NEAR_SHIFTS = (1, -1, 2, -2, 3, -3)
_FAR_SHIFTS = 3  # more are tried, at the peaks of the cross-correlation
_BLOCK = 50_000  # lines judged at once
_FEWEST = 8  # lines
_NEIGHBOURS = 41  # lines over which the speaking rate is taken to be steady
_SURE = 3.5  # standard errors
_GOOD, _POOR = 0.6, 0.3  # correlations; read speech has over 0.9
_POOR_STEPS = 0.2  # what `_step_correlation` gives where the plain one is poor
_VARIED = 0.25  # standard deviation of a logarithm, below which lengths tell nothing
_SENTENCE = 15  # labels; in a clip of one or two words, the silence decides the length
_MANY_LINES, _MANY_SHARE = 100, 0.01  # a stretch below both does a run little harm


class _Shift(NamedTuple):
    lead: float  # of `shifted` over `as_is`, in standard errors
    lines: int
    first: int  # row
    last: int
    as_is: float  # correlation
    shifted: float


def check_label_order(
    manifest: Manifest, samples: np.ndarray, labels: Labels, report: Report
) -> None:
    """Reports the first block of lines whose texts do not belong to their clips."""
    opening = f"{labels.path.name}: the texts' lengths do not follow the clips'"
    doubts = []
    for start in range(0, len(samples), _BLOCK):
        lengths = samples[start : start + _BLOCK]
        counts = labels.counts[start : start + len(lengths)]
        known = (lengths > 0) & (counts > 0)
        if known.sum() < _FEWEST:
            continue
        audio, text = (np.log(np.where(known, x, np.nan)) for x in (lengths, counts))
        if found := _find_shift(audio, text):
            finding = (
                f"{opening} from about {manifest.where(start + found.first)} to line "
                f"{manifest.line(start + found.last)} (correlation {found.as_is:.2f}), but they do "
                f"if each clip takes the text {counted(abs(found.lines), 'line')} "
                f"{'later' if found.lines > 0 else 'earlier'} ({found.shifted:.2f}). Look there "
                "for a line that was lost or added."
            )
            stops = found.last - found.first >= min(_MANY_LINES, _MANY_SHARE * len(samples))
        elif (lag := _lag(audio[known], text[known])) > 2:
            finding = (
                f"{opening} in {manifest.path.name} (correlation "
                f"{_correlation(audio[known], text[known]):.2f}). Check that the two files are in "
                "the same order: listen to a few clips."
            )
            steps = _step_correlation(audio[known], text[known])
            unrelated = steps < min(_POOR_STEPS, _GOOD - _SURE / np.sqrt(known.sum()))
            stops = bool(lag > _SURE and unrelated and np.median(counts[known]) >= _SENTENCE)
        else:
            continue
        if stops:
            report.mistake(Check.LABEL_ORDER, finding)
            return
        doubts.append(finding)
    report.warnings += doubts[:1]


def _find_shift(audio: np.ndarray, text: np.ndarray) -> _Shift | None:
    """Returns the stretch of rows that a shift of the texts most surely mends. NaN is unknown."""
    expected = audio + _local_mean(text - audio)
    # The stretch is the best of many, so a longer file must show more.
    least = max(_SURE, np.sqrt(3 * np.log(len(audio))))
    found = []
    for shift in {*_NEAR_SHIFTS, *_likely_shifts(audio, text)}:
        moved = np.roll(text, -shift)
        gain = np.nan_to_num(abs(text - expected) - abs(moved - expected))
        sums = np.concatenate([[0], gain.cumsum()])
        stop = int((sums - np.minimum.accumulate(sums)).argmax())
        first = int(sums[: stop + 1].argmin())
        rows = first + np.flatnonzero(np.isfinite(audio + moved)[first:stop])
        if len(rows) >= _FEWEST and audio[rows].std() > _VARIED / 2:
            as_is, shifted = (_correlation(audio[rows], x[rows]) for x in (text, moved))
            steps, shifted_steps = (_step_correlation(audio[rows], x[rows]) for x in (text, moved))
            if shifted <= max(_POOR, as_is) or shifted_steps <= steps:
                continue
            error = np.sqrt(2) * _standard_error(audio[rows], text[rows])
            if (lead := (np.arctanh(shifted) - np.arctanh(max(as_is, 0))) / error) > least:
                found.append(_Shift(lead, shift, first, stop - 1, as_is, shifted))
    return max(found, default=None)


def _local_mean(values: np.ndarray) -> np.ndarray:
    known, window = np.isfinite(values), np.ones(min(_NEIGHBOURS, len(values)))
    sums, counts = (np.convolve(x, window, "same") for x in (np.where(known, values, 0), known))
    return sums / np.maximum(counts, 1)


def _likely_shifts(audio: np.ndarray, text: np.ndarray) -> list[int]:
    """Returns the shifts at which the changes from line to line agree best."""
    size = len(audio)
    clips, texts = (np.fft.rfft(np.nan_to_num(x - np.roll(x, 1))) for x in (audio, text))
    agreement = np.fft.irfft(clips.conj() * texts, size)
    shifts = 1 + np.argsort(agreement[1:])[-_FAR_SHIFTS:]
    return np.where(shifts > size // 2, shifts - size, shifts).tolist()


def _lag(audio: np.ndarray, text: np.ndarray) -> float:
    """Returns the standard errors by which a poor correlation falls short of a good one, or 0."""
    found = _correlation(audio, text)
    if min(audio.std(), text.std()) < _VARIED or found >= _POOR:
        return 0.0
    return float((np.arctanh(_GOOD) - np.arctanh(found)) / _standard_error(audio, text))


def _standard_error(audio: np.ndarray, text: np.ndarray) -> float:
    """Returns a correlation's. Lines that are repeated, to weigh more, count once."""
    return max(1, len(np.unique(audio + 1j * text)) - 3) ** -0.5


def _step_correlation(x: np.ndarray, y: np.ndarray) -> float:
    """Correlates whether each line is longer than the one before.

    Corpora of other speaking rates that follow one another spoil a plain correlation, but not this.
    """
    return _correlation(np.sign(np.diff(x)), np.sign(np.diff(y)))


def _correlation(x: np.ndarray, y: np.ndarray) -> float:
    scale = x.std() * y.std()
    found = ((x - x.mean()) * (y - y.mean())).mean() / scale if scale > 1e-9 else 0.0
    return float(np.clip(found, -0.999, 0.999))
