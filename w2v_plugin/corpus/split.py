"""A split of a data folder: its clips and their labels, as training and every command read them.

`load_split` reads and checks one. Several are read as one through `join`. A split's `fingerprint`
and `identity` tell a later run whether it has the same data; checkpoints store both, so neither
may change between releases.
"""

from __future__ import annotations

import copy
import functools
import hashlib
import logging
import re
import zlib
from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from w2v_plugin.audio.reading import AudioError, decode_audio, hash_excerpt
from w2v_plugin.audio.samples import fit, resampled_length
from w2v_plugin.corpus.checks import (
    Report,
    check_label_order,
    check_pairing,
    check_symbols,
    counted,
    listed,
)
from w2v_plugin.corpus.header_cache import read_headers
from w2v_plugin.corpus.identity import Identity, choose_sample
from w2v_plugin.corpus.manifest import UNCOUNTED, Manifest
from w2v_plugin.errors import InputError
from w2v_plugin.text.labels import Labels
from w2v_plugin.text.pieces import Speller
from w2v_plugin.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "development"), "valid"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
MODEL_LABELLED = "model_labelled"  # the split that `w2v train --unlabelled` writes
_LINES_AT_ONCE = 2000
_ROUNDING = 1  # samples by which two resamplers may disagree about a clip's length


def load_split(
    data: str | Path,
    name: str,
    labels: str,
    vocabulary: Vocabulary | None,
    sample_rate: int = 16000,
    label_dir: str | Path | None = None,
    held_out: bool = False,
) -> Split:
    """Reads `<name>.tsv` and `<name>.<labels>`, or raises an `InputError` listing what is wrong.

    Without a vocabulary the labels are neither checked nor encoded. A split that is `held_out` is
    only scored, so a clip with a bad header is no error there, and goes to `unreadable`.
    """
    report = Report()
    *_, split = inspect_split(data, name, labels, vocabulary, sample_rate, report, label_dir)
    if held_out and split is not None:
        for clip in np.flatnonzero(split.samples == 0).tolist():
            named = f"{split.where(clip)}: "
            if fault := next((x for x in report.errors if x.startswith(named)), None):
                report.errors.remove(fault)
                split.unreadable[clip] = fault
    report.raise_errors()
    assert split is not None
    return split


load_held_out = functools.partial(load_split, held_out=True)


def load_clips(data: Path, split: str, sample_rate: int) -> Clips:
    """Reads a split's audio, without its labels."""
    report = Report()
    clips = measure_clips(Manifest(_manifest_file(data, split), report.errors), sample_rate, report)
    report.raise_errors()
    return clips


def inspect_split(
    data: str | Path,
    split: str,
    labels: str,
    vocabulary: Vocabulary | None,
    sample_rate: int,
    report: Report,
    label_dir: str | Path | None = None,
) -> tuple[Clips | None, Labels | None, Split | None]:
    """Returns as much of the split as can be read; what is wrong goes to the report."""
    path = _manifest_file(Path(data), split)
    manifest = text = None
    with report.collecting():
        manifest = Manifest(path, report.errors)
    with report.collecting():
        text = Labels(_label_file(Path(label_dir or data), split, labels), vocabulary)
    paired = manifest is not None and text is not None and check_pairing(manifest, text, report)
    if text is not None and vocabulary is not None:
        check_symbols(text, vocabulary, report)
    if manifest is None:
        return None, text, None
    clips = measure_clips(manifest, sample_rate, report)
    if text is None or not paired:
        return clips, text, None
    if split != MODEL_LABELLED:  # which we wrote in order, and cut to much the same length
        check_label_order(manifest, clips.samples, text, report)
    return clips, text, Split(split, clips, text, report)


def _manifest_file(data: Path, split: str) -> Path:
    path = data / f"{split}.tsv"
    if not path.exists():
        found = ", ".join(find_splits(data)) or "none"
        raise InputError(
            f"{path}: there is no split {split!r}. Splits found: {found}. Name one of them "
            "(in training, with dataset.train_subset or dataset.valid_subset)."
        )
    return path


def _label_file(data: Path, split: str, labels: str) -> Path:
    path = data / f"{split}.{labels}"
    if not path.exists():
        others = [p.suffix[1:] for p in path.parent.iterdir() if p.stem == path.stem]
        found = ", ".join(sorted(set(others) - {"tsv"})) or "none"
        raise InputError(
            f"{path}: no such label file. Kinds of labels found for this split: {found}. "
            "Name one of them (task.labels, or --labels), or run `w2v prepare`."
        )
    return path


def measure_clips(manifest: Manifest, sample_rate: int, report: Report) -> Clips:
    """Takes each clip's length from its header, and warns where the manifest's count differs."""
    clips = Clips(manifest, np.zeros(len(manifest), np.int64), sample_rate)
    rows = np.flatnonzero(manifest.counts >= UNCOUNTED)
    headers, errors = read_headers(manifest, rows)
    report.errors += errors
    rows, headers = rows[headers["samples"] > 0], headers[headers["samples"] > 0]
    native, rates = headers["samples"], headers["rate"].astype(np.int64)
    clips.samples[rows] = resampled_length(native, rates, sample_rate)
    layouts, tally = np.unique(rates << 32 | headers["channels"], return_counts=True)
    clips.layouts = {divmod(int(k), 1 << 32): int(n) for k, n in zip(layouts, tally, strict=True)}
    written = manifest.counts[rows]
    agree = (written == native) | (abs(written - clips.samples[rows]) <= _ROUNDING)
    if len(stale := rows[~agree & (written != UNCOUNTED)]):
        places = listed(map(manifest.where, stale), len(stale), report.examples)
        report.warnings.append(
            f"The sample count of {counted(len(stale), 'clip')} differs from the audio's header, "
            f"which is used instead: {places}. If the audio was cut, check its transcript."
        )
    return clips


class Clips:
    """A manifest's audio. `samples` is at `sample_rate`, and 0 for a row that has an error."""

    def __init__(self, manifest: Manifest, samples: np.ndarray, sample_rate: int) -> None:
        self.manifest, self.samples, self.sample_rate = manifest, samples, sample_rate
        self.layouts: dict[tuple[int, int], int] = {}  # clips by rate and channels

    def decode(self, row: int) -> tuple[np.ndarray, str | None]:
        """Returns the clip, and a warning about it if there is one."""
        where = self.manifest.where
        try:
            audio, remark = decode_audio(self.manifest.location(row), self.sample_rate)
        except AudioError as error:
            raise InputError(f"{where(row)}: {error.cause}") from None
        expected = int(self.samples[row])
        if abs(len(audio) - expected) > _ROUNDING:
            raise InputError(
                f"{where(row)}: has {len(audio):,} samples at {self.sample_rate} Hz, not the "
                f"expected {expected:,}. The file changed while in use, or its header is wrong. "
                "Run the command again, or else write the file anew."
            )
        return fit(audio, expected), remark and f"{where(row)}: {remark}"


class Split:
    """The clips and labels of one split, in the manifest's order.

    With a `speller`, `labels`, `label_counts` and `repeats` are of word pieces. All else is still
    of the label file's symbols.
    """

    speller: Speller | None = None

    def __init__(self, name: str, clips: Clips, labels: Labels, report: Report) -> None:
        self._clips, self._labels = clips, labels
        self._rows = np.arange(len(clips.samples))  # of the manifest
        self._warned: set[int] = set()
        self.unreadable: dict[int, str] = {}  # why, for the clips that silence stands in for
        self.name = name
        self.sample_rate = clips.sample_rate
        self.samples = clips.samples
        self.label_counts = labels.counts[: len(self)].astype(np.int64)
        self.repeats = labels.repeats[: len(self)].astype(np.int64)
        self.warnings, self.mistakes = report.warnings, report.mistakes
        self.frequencies = labels.frequencies
        self.label_kind, self.alphabet = labels.path.suffix[1:], list(labels.frequencies)
        self.fingerprint = self._digest(clips.manifest.digest, self.samples)  # with the names

    def use_pieces(self, speller: Speller) -> None:
        """Makes each clip's labels the pieces of its text."""
        lines = len(self._clips.samples)
        spans = pairwise([*range(0, lines, _LINES_AT_ONCE), lines])
        counts = np.concatenate([speller.count(self._labels.lines(*span)) for span in spans])
        self.speller, (self.label_counts, self.repeats) = speller, counts[self._rows].T.copy()

    @property
    def _symbol_counts(self) -> np.ndarray:
        return self._labels.counts[self._rows].astype(np.int64)

    def without(self, indices: Collection[int]) -> Split:
        """Returns the other clips as a split with this one's name, lines and `identity`."""
        kept, other = [x for x in range(len(self)) if x not in indices], copy.copy(self)
        other.identity = self.identity
        vars(other).pop("content", None)
        other._rows = self._rows[kept]
        other.samples, other.repeats = self.samples[kept], self.repeats[kept]
        other.label_counts, faults = self.label_counts[kept], self.unreadable
        other.unreadable = {new: faults[old] for new, old in enumerate(kept) if old in faults}
        other.fingerprint = other._digest(self._clips.manifest.digest, other.samples)
        return other

    @functools.cached_property
    def identity(self) -> Identity:
        """What the data is, without its names. A lost clip has the length that is listed."""
        lengths = np.where(self.samples > 0, self.samples, self._clips.manifest.counts.clip(0))
        sample = [
            [key, zlib.crc32(" ".join(self.symbols(row)).encode()), self._sound_hash(row)]
            for row, key in choose_sample(lengths, self._symbol_counts)
        ]
        return {"digest": self._digest(b"", lengths), "clips": len(self), "sample": sample}

    @functools.cached_property
    def content(self) -> str:
        """A digest of what a score rests on: the identity, and the clips known to be unreadable."""
        return self._digest(repr((self.identity, sorted(self.unreadable))).encode(), self.samples)

    def _sound_hash(self, row: int) -> int:
        """Returns a positive hash of the clip's sound, or 0 if it cannot be read."""
        samples = int(self.samples[row])
        return hash_excerpt(self.location(row), samples) if samples else 0

    def _digest(self, start: bytes, lengths: np.ndarray) -> str:
        digest, labels = hashlib.sha256(start), self._labels
        digest.update(repr((labels.checksum, sorted(labels.frequencies.items()))).encode())
        for array in (lengths, self._symbol_counts):
            digest.update(array.astype("<i8", copy=False).data)
        return digest.hexdigest()[:32]

    def __len__(self) -> int:
        return len(self.samples)

    def labels(self, index: int) -> np.ndarray:
        """Returns the clip's label ids; symbols that the vocabulary lacks are <unk>."""
        if self.speller:
            return np.array(self.speller.encode([self.symbols(index)])[0], np.int64)
        return self._labels.ids(self._row(index))

    def symbols(self, index: int) -> list[str]:
        """Returns the clip's label line, unknown symbols included."""
        return self._labels.symbols(self._row(index))

    def audio(self, index: int) -> np.ndarray:
        """Returns exactly `samples[index]` mono float32 samples. Any thread may call it."""
        row = self._row(index)
        audio, warning = self._clips.decode(row)
        if warning and row not in self._warned:
            self._warned.add(row)
            logger.warning("%s", warning)
        return audio

    def audio_or_silence(self, index: int) -> np.ndarray:
        """Returns the audio, or silence if it fails. The caller must then consult `unreadable`."""
        if index not in self.unreadable:
            try:
                return self.audio(index)
            except InputError as error:
                self.unreadable[index] = str(error)
        return np.zeros(self.samples[index], np.float32)

    def location(self, index: int) -> str:
        return self._clips.manifest.location(self._row(index))

    def where(self, index: int) -> str:
        """Returns the clip as messages name it: "train.tsv:12 (a.wav)"."""
        return self._clips.manifest.where(self._row(index))

    def _row(self, index: int) -> int:
        return int(self._rows[index])


class JoinedSplits:
    """Several splits read as one, in which each clip keeps the name of its own split and line.

    The splits must have been read with one vocabulary and one sample rate.
    """

    def __init__(self, splits: Sequence[Split]) -> None:
        self.splits = list(splits)
        self.bounds = list(accumulate(map(len, splits), initial=0))
        self.name = ",".join(split.name for split in splits)
        self.sample_rate = splits[0].sample_rate
        self.samples = np.concatenate([split.samples for split in splits])
        self.label_counts = np.concatenate([split.label_counts for split in splits])
        self.repeats = np.concatenate([split.repeats for split in splits])
        fingerprints = "".join(split.fingerprint for split in splits)
        self.fingerprint = hashlib.sha256(fingerprints.encode()).hexdigest()[:32]

    def __len__(self) -> int:
        return len(self.samples)

    def labels(self, index: int) -> np.ndarray:
        source, row = source_of(self, index)
        return source.labels(row)

    def symbols(self, index: int) -> list[str]:
        source, row = source_of(self, index)
        return source.symbols(row)

    def audio_or_silence(self, index: int) -> np.ndarray:
        source, row = source_of(self, index)
        return source.audio_or_silence(row)

    def where(self, index: int) -> str:
        source, row = source_of(self, index)
        return source.where(row)


AnySplit = Split | JoinedSplits


def join(splits: Sequence[Split]) -> AnySplit:
    """Returns the splits as one. A single split stays itself, and so keeps its fingerprint."""
    return splits[0] if len(splits) == 1 else JoinedSplits(splits)


def parts_of(split: AnySplit) -> list[tuple[Split, slice]]:
    """Returns each split of the data folder that is in this one, and where its clips lie."""
    if isinstance(split, Split):
        return [(split, slice(0, len(split)))]
    return list(zip(split.splits, (slice(*pair) for pair in pairwise(split.bounds)), strict=True))


def source_of(split: AnySplit, index: int) -> tuple[Split, int]:
    """Returns the split of the data folder that a clip comes from, and its index there."""
    if isinstance(split, Split):
        return split, index
    part = bisect_right(split.bounds, index) - 1
    return split.splits[part], index - split.bounds[part]


def find_splits(data: str | Path) -> list[str]:
    """Returns the names of the folder's splits."""
    data = Path(data)
    if not data.is_dir():
        cause = "is a file" if data.exists() else "does not exist"
        raise InputError(f"{data} {cause}. Name the folder that holds train.tsv and its labels.")
    return sorted(path.stem for path in data.glob("*.tsv") if not path.name.startswith("."))


def split_names(key: str, value: str) -> list[str]:
    """Returns the names in an option's list of splits. `key` is the option, for messages."""
    names = [name.strip() for name in value.split(",")]
    if not all(names):
        raise InputError(f"{key}={value} has an empty name. Put one comma between two splits.")
    for name in names:
        if names.count(name) > 1:
            way_out = " To train more on it, set task.mix_weights." * key.endswith("train_subset")
            raise InputError(f"{key}={value} names {name} twice. Name it once.{way_out}")
    return names


def role_of(split: str) -> str:
    """Returns `train`, `valid`, `test`, or "" for a split of another kind."""
    return ROLES.get(_role_and_subset(split)[0], "")


def subset_of(split: str) -> str:
    """Returns what follows the role: `clean` for `dev-clean`, `2` for `train2`."""
    return _role_and_subset(split)[1]


def _role_and_subset(split: str) -> list[str]:
    return re.split(r"[_-]|(?=\d)|$", split.lower(), maxsplit=1)
