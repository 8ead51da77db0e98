"""Everything that `w2v check` says about a data folder: its problems and its statistics."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from w2v_plugin.corpus.headers import in_batches
from w2v_plugin.corpus.manifest import Manifest
from w2v_plugin.corpus.mistakes import describe_mistakes, training_mistakes
from w2v_plugin.corpus.names import role_of, subset_of
from w2v_plugin.corpus.report import Check, Report, counted, listed
from w2v_plugin.corpus.same_sound import describe_shared_sound
from w2v_plugin.corpus.selection import describe_excess, describe_left_out, describe_long, left_out
from w2v_plugin.corpus.split import Clips, Split, find_splits, inspect_split
from w2v_plugin.encoders.wav2vec2.config import Architecture
from w2v_plugin.errors import InputError
from w2v_plugin.text.labels import scan_dictionary
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, Vocabulary

SAMPLE_RATE = 16000  # of every published model, as are the frames of `Architecture()`
_NAMES_AT_ONCE = 10_000
_SPLITS_SHARE = "Keep them in one split, if one is to score the other"


@dataclass
class SplitSummary:
    name: str
    seconds: np.ndarray  # of each readable clip
    layouts: dict[tuple[int, int], int]  # clips by sample rate and channels


@dataclass
class Survey:
    report: Report
    splits: list[SplitSummary] = field(default_factory=list)
    alphabet: Counter[str] = field(default_factory=Counter)  # symbols in the label files


def survey(data: Path, labels: str | None, splits: list[str] | None, decode: bool) -> Survey:
    """Checks these splits, or all, and carries on past every error."""
    names = list(dict.fromkeys(splits or find_splits(data)))
    if not names:
        raise InputError(f"{data} has no manifest such as train.tsv. `w2v prepare` writes them.")
    labels = labels or guess_labels(data)
    result = Survey(Report(examples=None))
    report = result.report
    vocabulary = None
    with report.collecting():
        symbols = scan_dictionary(data / f"dict.{labels}.txt", report.errors)
        vocabulary = Vocabulary(symbols) if symbols != FAIRSEQ_SPECIALS else None
    manifests: list[Manifest] = []
    loaded: dict[Manifest, Split] = {}
    training: list[Split] = []
    for name in names:
        with report.collecting():
            clips, text, split = inspect_split(
                data, name, labels, vocabulary, SAMPLE_RATE, True, report
            )
            if text is not None:
                result.alphabet.update(text.frequencies)
            if clips is None:
                continue
            manifests.append(clips.manifest)
            readable = clips.samples > 0
            seconds = clips.samples[readable] / SAMPLE_RATE
            result.splits.append(SplitSummary(name, seconds, clips.layouts))
            if split is not None:
                loaded[clips.manifest] = split
                reasons = left_out(split, Architecture(), None, None).items()
                kept = {why: rows[readable[rows]] for why, rows in reasons if readable[rows].any()}
                report.warnings += describe_left_out(split, kept, examples=None)
                if _trains(clips.manifest):
                    training.append(split)
                    report.warnings += describe_long(split)
                    if error := describe_excess(split, kept):
                        report.errors.append(error)
            if decode:
                _decode_all(clips, report)
    for split in loaded.values():
        if split not in training:
            _note_shared_sound(data, training, split, report)
    _note_repeated_clips(manifests, set(loaded), report)
    if vocabulary is not None:
        report.mistakes += training_mistakes(training, vocabulary)
    raised = dict.fromkeys(mistake.text for mistake in report.mistakes)
    # No setting gets past the other errors, so beside them none is offered.
    report.errors += raised if report.errors else describe_mistakes(report.mistakes)
    report.warnings = [warning for warning in report.warnings if warning not in raised]
    return result


def guess_labels(data: Path) -> str:
    kinds = sorted(path.name[len("dict.") : -len(".txt")] for path in data.glob("dict.*.txt"))
    if not kinds or "ltr" in kinds:
        return "ltr"
    if len(kinds) > 1:
        raise InputError(f"{data} has dictionaries for {', '.join(kinds)}. Choose with --labels.")
    return kinds[0]


def _decode_all(clips: Clips, report: Report) -> None:
    def decode(rows: np.ndarray) -> Report:
        found = Report()
        for row in rows:
            with found.collecting():
                if warning := clips.decode(row)[1]:
                    found.warnings.append(warning)
        return found

    title = f"{clips.manifest.path.name}: decoding"
    for found in in_batches(decode, np.flatnonzero(clips.samples > 0), title, largest=16):
        report.errors += found.errors
        report.warnings += found.warnings


def _note_shared_sound(data: Path, training: list[Split], split: Split, report: Report) -> None:
    """Reports training's sound in `split`: as a mistake if the names say that it is scored so.

    `valid2` goes with `train2`, or else with `train`, or else with every training split.
    """
    named = (
        [x for x in training if subset_of(x.name) == name] for name in (subset_of(split.name), "")
    )
    partners = next(filter(None, named), training) if role_of(split.name) else []
    if copies := describe_shared_sound(data, partners, [split], examples=None):
        report.mistake(Check.SAME_SOUND, *copies)
    else:
        others = [x for x in training if x not in partners]
        report.warnings += describe_shared_sound(data, others, [split], examples=None)


def _note_repeated_clips(
    manifests: list[Manifest], compared: set[Manifest], report: Report
) -> None:
    """Warns of clips that are listed twice, unless the comparison of sounds has named them."""
    earlier: list[tuple[Manifest, dict[str, int]]] = []
    for manifest in manifests:
        firsts: dict[str, int] = {}
        earlier.append((manifest, firsts))
        repeats: dict[Manifest, list[tuple[int, int]]] = {other: [] for other, _ in earlier}
        for row, path in _paths(manifest):
            for other, rows in earlier:
                if path in rows:
                    repeats[other].append((row, rows[path]))
            firsts.setdefault(path, row)
        for other, rows in earlier:
            pairs, name, harm = repeats[other], other.path.name, _SPLITS_SHARE
            if other is manifest:
                name, harm = "the same file", "Delete them, unless they are to weigh more"
            elif _go_together(manifest, other, len(pairs) >= min(len(firsts), len(rows))):
                continue
            named = {manifest, other} <= compared and _trains(manifest) != _trains(other)
            if pairs and not named:
                places = (f"line {manifest.line(x)} (there {other.line(y)})" for x, y in pairs)
                report.warnings.append(
                    f"{manifest.path.name} repeats {counted(len(pairs), 'clip')} of {name}: "
                    f"{listed(places, len(pairs))}. {harm}."
                )


def _go_together(one: Manifest, other: Manifest, nested: bool) -> bool:
    """Whether one split is a part of the other and has its role, as `train_a` is of `train`."""
    return nested and _role(one) == _role(other) != ""


def _trains(manifest: Manifest) -> bool:
    return _role(manifest) == "train"


def _role(manifest: Manifest) -> str:
    return role_of(manifest.path.stem)


def _paths(manifest: Manifest) -> Iterator[tuple[int, str]]:
    """Yields each clip's row and path."""
    for start in range(0, len(manifest), _NAMES_AT_ONCE):
        names = manifest.names(start, min(start + _NAMES_AT_ONCE, len(manifest)))
        for row, name in enumerate(names, start):
            if name:
                yield row, os.path.normpath(os.path.join(manifest.root, name))
