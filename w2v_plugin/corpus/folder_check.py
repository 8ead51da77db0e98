"""Checks a whole data folder: its problems and statistics, as `w2v check` prints them.

Reading a split checks that split. This module adds what depends on a split's role, or on several.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from w2v_plugin.corpus.checks import Check, Mistake, Report, describe_mistakes
from w2v_plugin.corpus.duplicates import describe_repeated_clips, describe_shared_sound
from w2v_plugin.corpus.header_cache import in_batches
from w2v_plugin.corpus.manifest import Manifest
from w2v_plugin.corpus.selection import describe_excess, describe_left_out, describe_long, left_out
from w2v_plugin.corpus.split import Clips, Split, find_splits, inspect_split, role_of, subset_of
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.errors import InputError, counted, listed, quoted
from w2v_plugin.text.labels import scan_dictionary
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, UNKNOWN, Vocabulary

SAMPLE_RATE = 16000  # of every published model, as are the frames of `Wav2VecArchitecture()`
# Unknown symbols are more than strays above this share of the labels, which is about one word in
# twenty. A small split must also have so many of them, or so many different ones.
_MANY_SHARE, _MANY_LABELS, _MANY_SYMBOLS = 0.01, 10, 5
_FEWEST_CLIPS = 10


@dataclass
class SplitSummary:
    name: str
    seconds: np.ndarray  # of each readable clip
    layouts: dict[tuple[int, int], int]  # clips by sample rate and channels


@dataclass
class FolderCheck:
    report: Report
    splits: list[SplitSummary] = field(default_factory=list)
    alphabet: Counter[str] = field(default_factory=Counter)  # symbols in the label files


def check_folder(
    data: Path, labels: str | None, splits: list[str] | None, decode: bool
) -> FolderCheck:
    """Checks these splits, or all, and carries on past every error."""
    names = list(dict.fromkeys(splits or find_splits(data)))
    if not names:
        raise InputError(f"{data} has no manifest such as train.tsv. `w2v prepare` writes them.")
    labels = labels or guess_labels(data)
    result = FolderCheck(Report(examples=None))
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
            clips, text, split = inspect_split(data, name, labels, vocabulary, SAMPLE_RATE, report)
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
                reasons = left_out(split, Wav2VecArchitecture(), None, None).items()
                kept = {why: rows[readable[rows]] for why, rows in reasons if readable[rows].any()}
                report.warnings += describe_left_out(split, kept, examples=None)
                if role_of(clips.manifest.path.stem) == "train":
                    training.append(split)
                    report.warnings += describe_long(split)
                    if error := describe_excess(split, kept):
                        report.errors.append(error)
            if decode:
                _decode_all(clips, report)
    for split in loaded.values():
        if split not in training:
            _note_shared_sound(data, training, split, report)
    report.warnings += describe_repeated_clips(manifests, set(loaded))
    if vocabulary is not None:
        report.mistakes += training_mistakes(training, vocabulary)
    raised = dict.fromkeys(mistake.text for mistake in report.mistakes)
    # No setting gets past the other errors, so beside them none is offered.
    report.errors += raised if report.errors else describe_mistakes(report.mistakes)
    report.warnings = [warning for warning in report.warnings if warning not in raised]
    return result


def guess_labels(data: Path) -> str:
    """Returns the kind of labels to read: `ltr`, or else that of the only dictionary."""
    kinds = sorted(path.name[len("dict.") : -len(".txt")] for path in data.glob("dict.*.txt"))
    if not kinds or "ltr" in kinds:
        return "ltr"
    if len(kinds) > 1:
        raise InputError(f"{data} has dictionaries for {', '.join(kinds)}. Choose with --labels.")
    return kinds[0]


def training_mistakes(splits: Sequence[Split], vocabulary: Vocabulary) -> Iterator[Mistake]:
    """Yields what is wrong only in training. A held-out split may well have unseen symbols."""
    for split in splits:
        unknown = {
            x: n for x, n in split.frequencies.most_common() if x not in vocabulary.label_ids
        }
        labels = sum(unknown.values())
        share = labels / max(1, split.frequencies.total())
        if share > _MANY_SHARE and (labels >= _MANY_LABELS or len(unknown) >= _MANY_SYMBOLS):
            yield Mistake(
                Check.DICTIONARY,
                f"{split.name}.{split.label_kind}: the dictionary lacks {share:.1%} of the labels, "
                f"so the model would learn to write {UNKNOWN} for "
                f"{listed(map(quoted, unknown), len(unknown), 20)}. Add them to the dictionary, "
                "or correct the labels.",
            )
    # The splits count together, as one of them may hold only noise.
    empty, clips = sum(int((x.label_counts == 0).sum()) for x in splits), sum(map(len, splits))
    if empty >= _FEWEST_CLIPS and 2 * empty > clips:
        yield Mistake(
            Check.EMPTY_LABELS,
            f"{empty:,} of the {counted(clips, 'clip')} of {', '.join(x.name for x in splits)} "
            "have an empty transcript, so the model would learn to write nothing. Write their "
            "labels, or delete these clips.",
        )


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
