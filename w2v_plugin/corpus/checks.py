"""Checks that a label file belongs with its manifest and its dictionary, and if not, says why.

`check_pairing` counts the lines, `check_symbols` looks the symbols up, and `check_label_order`
finds labels that belong to other clips. A `Report` collects their findings, so that one pass over a
data folder finds them all. A finding that right data could also give is a warning.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import numpy as np

from w2v_plugin.corpus.manifest import BLANK, Manifest
from w2v_plugin.errors import EXAMPLES, InputError, counted, listed, quoted, raise_together
from w2v_plugin.text.labels import Labels
from w2v_plugin.text.vocabulary import UNKNOWN, UNSPACED_SCRIPT, WORD_BOUNDARIES, Vocabulary

# Shares of all labels above which unknown symbols are a mistake and not a few strays.
_WITH_KNOWN_CAUSE = 0.05
_WITH_ANY_CAUSE = 0.25
_LONGEST_WORD = 30  # labels; a longer line is surely several words

# For the order of the labels:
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


class Check(Enum):
    """The checks that stop a run unless `task.skip_checks` names them."""

    LABEL_ORDER = "label_order"
    WORD_BREAKS = "word_breaks"
    DICTIONARY = "dictionary"
    EMPTY_LABELS = "empty_labels"
    SAME_SOUND = "same_sound"
    NORMALIZE = "normalize"
    SAME_DATA = "same_data"


class Mistake(NamedTuple):
    """What a check has found: data that can be read, but is almost surely not what was meant."""

    check: Check
    text: str


@dataclass
class Report:
    """The problems found. Errors stop every command, and mistakes stop training."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    examples: int | None = EXAMPLES  # places that a warning lists; None for all
    mistakes: list[Mistake] = field(default_factory=list)

    def mistake(self, check: Check, text: str) -> None:
        """Notes a warning that stops training unless its check is skipped."""
        self.warnings.append(text)
        self.mistakes.append(Mistake(check, text))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Notes an `InputError` that ends the block, and carries on after it."""
        try:
            yield
        except InputError as error:
            self.errors.append(str(error))

    def raise_errors(self) -> None:
        raise_together(self.errors)


def describe_mistakes(mistakes: Sequence[Mistake], skipped: Collection[Check] = ()) -> list[str]:
    """Returns an error for each mistake whose check is not skipped."""
    left = [mistake for mistake in mistakes if mistake.check not in skipped]
    setting = skip_checks_setting([mistake.check for mistake in left], skipped)
    return [f"{mistake.text} To train on it as it is, add {setting}" for mistake in left]


def skip_checks_setting(checks: Collection[Check], skipped: Collection[Check] = ()) -> str:
    """Returns the setting that skips these checks, besides those that are skipped already."""
    names = (check.value for check in Check if check in checks or check in skipped)
    return f"task.skip_checks={','.join(names)}"


def check_pairing(manifest: Manifest, labels: Labels, report: Report) -> bool:
    """Returns whether, line for line, each clip has its labels. If not, reports why."""
    blanks = np.flatnonzero(manifest.counts == BLANK)
    clips = len(manifest) - len(blanks)
    filled = labels.counts > 0
    lines = len(filled) - int(filled[::-1].argmax()) if filled.any() else 0
    # Blank lines at the end are empty transcripts only if they make the count exactly right.
    if len(filled) == clips:
        lines = clips
    sizes = (
        f"{manifest.path} has {counted(clips, 'clip')} and "
        f"{labels.path} has {counted(lines, 'line')}"
    )
    for row in blanks.tolist():
        report.errors.append(
            f"{manifest.path}:{manifest.line(row)}: blank line among the clips, which could give "
            f"later clips the wrong text: {sizes}. Delete it, and its label line if it has one."
        )
    if len(blanks):
        return False
    if lines != clips:
        place = f"{labels.path}:{clips + 1} has no clip"
        if lines < clips:
            place = f"{manifest.where(lines)} has no labels"
        report.errors.append(
            f"{sizes}, so {place}. A line lost or added anywhere gives every later clip the "
            "wrong text. Make the files agree line for line, or run `w2v prepare` again."
        )
        return False
    empty = np.flatnonzero(~filled[:clips])
    if len(empty):
        where = (f"{labels.path.name}:{row + 1}" for row in empty)
        places = listed(where, len(empty), report.examples)
        last = " The last line is one: check that no earlier line is lost."
        report.warnings.append(
            f"{counted(len(empty), 'empty transcript')}, taken to mean no speech: {places}."
            + (last if empty[-1] == clips - 1 else "")
        )
    return True


def check_symbols(labels: Labels, vocabulary: Vocabulary, report: Report) -> None:
    """Reports reserved symbols, missing word breaks, and symbols that the dictionary lacks."""
    known = vocabulary.label_ids
    for symbol, line in labels.first_lines.items():
        if symbol in known and not vocabulary.is_spoken(known[symbol]):
            report.errors.append(
                f"{labels.path}:{line}: {symbol} is reserved for the CTC blank or for padding, "
                "and cannot be a label. Delete it from the labels."
            )
    boundary = WORD_BOUNDARIES["letter"]
    if (
        boundary in known
        and boundary not in labels.frequencies
        and labels.counts.max(initial=0) > _LONGEST_WORD
    ):
        finding = (
            f"{labels.path.name}: no line has the dictionary's {boundary}, so the text has no "
            f"word breaks. Write {boundary} after each word: more spaces do not separate words."
        )
        # Phones, word pieces and scripts such as Chinese do without it.
        if labels.path.suffix == ".ltr" and _are_spaced_letters(labels):
            report.mistake(Check.WORD_BREAKS, finding)
        else:
            report.warnings.append(finding)
    if unknown := [symbol for symbol, _ in labels.frequencies.most_common() if symbol not in known]:
        _report_unknown(unknown, known, labels, report)


def _report_unknown(
    unknown: list[str], known: Collection[str], labels: Labels, report: Report
) -> None:
    """Reports the symbols that the dictionary lacks, with their likeliest cause."""
    total = labels.frequencies.total()

    def share(symbols: list[str]) -> float:
        return sum(labels.frequencies[symbol] for symbol in symbols) / total

    def first(symbols: list[str]) -> str:
        symbol = min(symbols, key=labels.first_lines.__getitem__)
        return f"{labels.path}:{labels.first_lines[symbol]}: {quoted(symbol)}"

    folded = {symbol.casefold() for symbol in known}
    other_case = [symbol for symbol in unknown if symbol.casefold() in folded]
    runs = [s for s in unknown if s[0] not in "<[" and sum(c in folded for c in s.casefold()) > 1]
    # Word pieces and phones are runs of letters too, so this cause fits a dictionary of letters.
    of_letters = sum(len(symbol) == 1 for symbol in known) > 0.9 * sum(s[:1] != "<" for s in known)
    details = (
        f"{quoted(symbol)} ({counted(labels.frequencies[symbol], 'time')}, "
        f"first on line {labels.first_lines[symbol]})"
        for symbol in unknown
    )
    if of_letters and share(runs) > _WITH_KNOWN_CAUSE:
        report.errors.append(
            f"{first(runs)} is not spaced into the dictionary's letters, nor are "
            f"{share(runs):.0%} of the labels. Put a space after each letter and | after each "
            "word, as in 'H I | Y O U |', or let `w2v prepare` do so."
        )
    elif share(other_case) > _WITH_KNOWN_CAUSE:
        report.errors.append(
            f"{first(other_case)} is in another letter case than the dictionary, as are "
            f"{share(other_case):.0%} of the labels. Change the case of one of the two."
        )
    elif share(unknown) > _WITH_ANY_CAUSE or UNKNOWN not in known:
        report.errors.append(
            f"{labels.path}: the dictionary lacks {share(unknown):.0%} of the labels: "
            f"{listed(details, len(unknown), 20)}. Use the dictionary made for these labels, "
            "with a space after each symbol, or add the symbols to it."
        )
    else:
        most = None if report.examples is None else 20
        report.warnings.append(
            f"{labels.path.name}: the dictionary lacks {counted(len(unknown), 'symbol')}, read as "
            f"{UNKNOWN}: {listed(details, len(unknown), most)}. Add them, or correct the labels."
        )


def _are_spaced_letters(labels: Labels) -> bool:
    """Whether nearly all labels are single letters of a script that parts its words."""
    letters = (
        n for x, n in labels.frequencies.items() if len(x) == 1 and not UNSPACED_SCRIPT.match(x)
    )
    return sum(letters) > 0.9 * labels.frequencies.total()


def check_label_order(
    manifest: Manifest, samples: np.ndarray, labels: Labels, report: Report
) -> None:
    """Reports the first block of lines whose texts' lengths do not follow their clips'.

    Lengths are compared as logarithms, and correlations on Fisher's scale, where their standard
    error depends on the number of lines alone.
    """
    opening = f"{labels.path.name}: the texts' lengths do not follow the clips'"
    warnings = []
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
        elif (shortfall := _shortfall(audio[known], text[known])) > 2:
            finding = (
                f"{opening} in {manifest.path.name} (correlation "
                f"{_correlation(audio[known], text[known]):.2f}). Check that the two files are in "
                "the same order: listen to a few clips."
            )
            steps = _step_correlation(audio[known], text[known])
            unrelated = steps < min(_POOR_STEPS, _GOOD - _SURE / np.sqrt(known.sum()))
            stops = bool(shortfall > _SURE and unrelated and np.median(counts[known]) >= _SENTENCE)
        else:
            continue
        if stops:
            report.mistake(Check.LABEL_ORDER, finding)
            return
        warnings.append(finding)
    report.warnings += warnings[:1]


class _Shift(NamedTuple):
    """A stretch of rows whose texts fit better if moved by so many `lines`."""

    lead: float  # of `shifted` over `as_is`, in standard errors
    lines: int
    first: int  # row
    last: int
    as_is: float  # correlation
    shifted: float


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


def _shortfall(audio: np.ndarray, text: np.ndarray) -> float:
    """Returns the standard errors by which a poor correlation falls short of a good one, or 0."""
    found = _correlation(audio, text)
    if min(audio.std(), text.std()) < _VARIED or found >= _POOR:
        return 0.0
    return float((np.arctanh(_GOOD) - np.arctanh(found)) / _standard_error(audio, text))


def _standard_error(audio: np.ndarray, text: np.ndarray) -> float:
    """Returns a correlation's standard error. Lines repeated to weigh more count once."""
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
