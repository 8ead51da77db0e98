"""Whether the texts' lengths follow the clips', as they do when each clip has its own text."""

from __future__ import annotations

import numpy as np

from w2v_plugin.corpus.labels import Labels
from w2v_plugin.corpus.manifest import Manifest
from w2v_plugin.corpus.report import Report, counted

_SHIFTS = (1, -1, 2, -2, 3, -3)
_BLOCK = 50_000  # lines judged at once
_FEWEST = 8  # lines
_SURE = 3.5  # standard errors, on Fisher's scale
_GOOD, _POOR = 0.6, 0.3  # correlations; read speech has over 0.9
_VARIED = 0.25  # standard deviation of a logarithm, below which lengths tell nothing


def check_pace(manifest: Manifest, samples: np.ndarray, labels: Labels, report: Report) -> None:
    for start in range(0, len(samples), _BLOCK):
        lengths = samples[start : start + _BLOCK]
        counts = labels.counts[start : start + len(lengths)]
        known = (lengths > 0) & (counts > 0)
        if known.sum() < _FEWEST:
            continue
        audio, text = (np.log(np.where(known, x, np.nan)) for x in (lengths, counts))
        if found := _shifted(audio, text):
            shift, first, last, as_is, shifted = found
            report.warnings.append(
                f"{labels.path.name}: the texts' lengths do not follow the clips' from about "
                f"{manifest.where(start + first)} to line {manifest.line(start + last)} "
                f"(correlation {as_is:.2f}), but they do if each clip takes the text "
                f"{counted(abs(shift), 'line')} {'later' if shift > 0 else 'earlier'} "
                f"({shifted:.2f}). Look there for a line that was lost or added."
            )
            return
        if (poor := _unrelated(audio[known], text[known])) is not None:
            report.warnings.append(
                f"{labels.path.name}: the texts' lengths do not follow the clips' in "
                f"{manifest.path.name} (correlation {poor:.2f}). Check that the two files are in "
                "the same order: listen to a few clips."
            )
            return


def _shifted(audio: np.ndarray, text: np.ndarray) -> tuple[int, int, int, float, float] | None:
    """The shift, the first and last row of the stretch that it mends, and both correlations."""
    pace = np.nanmedian(text - audio)
    found = []
    for shift in _SHIFTS:
        moved = np.roll(text, -shift)
        gain = np.nan_to_num(abs(text - audio - pace) - abs(moved - audio - pace))
        sums = np.concatenate([[0], gain.cumsum()])
        stop = int((sums - np.minimum.accumulate(sums)).argmax())
        first = int(sums[: stop + 1].argmin())
        rows = first + np.flatnonzero(np.isfinite(audio + moved)[first:stop])
        if len(rows) >= _FEWEST and audio[rows].std() > _VARIED / 2:
            as_is, shifted = (_correlation(audio[rows], x[rows]) for x in (text, moved))
            lead = (np.arctanh(shifted) - np.arctanh(max(as_is, 0))) * np.sqrt((len(rows) - 3) / 2)
            # The stretch is the best of many, so a longer file must show more.
            if as_is < _GOOD < shifted and lead > max(_SURE, np.sqrt(3 * np.log(len(audio)))):
                found.append((lead, (shift, first, stop - 1, as_is, shifted)))
    return max(found)[1] if found else None


def _unrelated(audio: np.ndarray, text: np.ndarray) -> float | None:
    """The correlation, if it is surely poor."""
    if min(audio.std(), text.std()) < _VARIED:
        return None
    found = _correlation(audio, text)
    lag = (np.arctanh(_GOOD) - np.arctanh(found)) * np.sqrt(len(audio) - 3)
    return found if found < _POOR and lag > 2 else None


def _correlation(x: np.ndarray, y: np.ndarray) -> float:
    scale = x.std() * y.std()
    found = ((x - x.mean()) * (y - y.mean())).mean() / scale if scale > 1e-9 else 0.0
    return float(np.clip(found, -0.999, 0.999))
