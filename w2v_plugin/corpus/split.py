"""The one reader of a data folder, behind training and every command."""

from __future__ import annotations

import functools
import hashlib
import logging
import zlib
from pathlib import Path

import numpy as np

from w2v_plugin.audio.decoders import AudioError
from w2v_plugin.audio.excerpt import hash_excerpt
from w2v_plugin.audio.reading import decode_audio, fit, resampled_length
from w2v_plugin.corpus.agreement import check_pairing, check_symbols
from w2v_plugin.corpus.headers import read_headers
from w2v_plugin.corpus.identity import Identity, choose_sample
from w2v_plugin.corpus.manifest import UNCOUNTED, Manifest
from w2v_plugin.corpus.report import Report, counted, listed
from w2v_plugin.corpus.speaking_rate import check_label_order
from w2v_plugin.errors import MAX_CLIP_SECONDS, InputError
from w2v_plugin.text.labels import Labels
from w2v_plugin.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_ROUNDING = 1  # samples by which two resamplers may disagree about a clip's length


class Clips:
    """A manifest's audio. `samples` is at `sample_rate`, and 0 for a row that has an error."""

    def __init__(self, manifest: Manifest, samples: np.ndarray, sample_rate: int) -> None:
        self.manifest, self.samples, self.sample_rate = manifest, samples, sample_rate
        self.layouts: dict[tuple[int, int], int] = {}  # clips by rate and channels, where read

    def decode(self, row: int) -> tuple[np.ndarray, str | None]:
        """The clip, and a warning about it if there is one."""
        where = self.manifest.where
        try:
            audio, remark = decode_audio(self.manifest.location(row), self.sample_rate)
        except AudioError as error:
            raise InputError(f"{where(row)}: {error.cause}") from None
        expected = int(self.samples[row])
        if abs(len(audio) - expected) > _ROUNDING:
            raise InputError(
                f"{where(row)}: has {len(audio):,} samples at {self.sample_rate} Hz, not the "
                f"expected {expected:,}. The file changed, or the manifest's count is wrong and "
                "headers were not checked. Run again with the header check on."
            )
        return fit(audio, expected), remark and f"{where(row)}: {remark}"


class Split:
    """The clips and labels of one split, in the manifest's order."""

    def __init__(self, name: str, clips: Clips, labels: Labels, report: Report) -> None:
        self._clips, self._labels = clips, labels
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

    @functools.cached_property
    def identity(self) -> Identity:
        """What the data is, without its names. A lost clip has the length that is listed."""
        lengths = np.where(self.samples > 0, self.samples, self._clips.manifest.counts.clip(0))
        sample = [
            [key, zlib.crc32(" ".join(self.symbols(row)).encode()), self._probe(row)]
            for row, key in choose_sample(lengths, self.label_counts)
        ]
        return {"digest": self._digest(b"", lengths), "clips": len(self), "sample": sample}

    @functools.cached_property
    def content(self) -> str:
        """A digest of what a score rests on: the identity, and the clips known to be unreadable."""
        return self._digest(repr((self.identity, sorted(self.unreadable))).encode(), self.samples)

    def _probe(self, row: int) -> int:
        """Returns a positive hash of the clip's sound, or 0 if it cannot be read."""
        samples = int(self.samples[row])
        return hash_excerpt(self.location(row), samples) if samples else 0

    def _digest(self, start: bytes, lengths: np.ndarray) -> str:
        digest, labels = hashlib.sha256(start), self._labels
        digest.update(repr((labels.checksum, sorted(labels.frequencies.items()))).encode())
        for array in (lengths, self.label_counts):
            digest.update(array.astype("<i8", copy=False).data)
        return digest.hexdigest()[:32]

    def __len__(self) -> int:
        return len(self.samples)

    def labels(self, index: int) -> np.ndarray:
        """The clip's label ids; symbols that the vocabulary lacks are <unk>."""
        return self._labels.ids(self._row(index))

    def symbols(self, index: int) -> list[str]:
        """The clip's label line, unknown symbols included."""
        return self._labels.symbols(self._row(index))

    def audio(self, index: int) -> np.ndarray:
        """Exactly `samples[index]` mono float32 samples. Safe to call from several threads."""
        row = self._row(index)
        audio, warning = self._clips.decode(row)
        if warning and row not in self._warned:
            self._warned.add(row)
            logger.warning("%s", warning)
        return audio

    def audio_or_silence(self, index: int) -> np.ndarray:
        """Keeps a batch's layout when a clip fails. The caller must then consult `unreadable`."""
        if index not in self.unreadable:
            try:
                return self.audio(index)
            except InputError as error:
                self.unreadable[index] = str(error)
        return np.zeros(self.samples[index], np.float32)

    def location(self, index: int) -> str:
        return self._clips.manifest.location(self._row(index))

    def where(self, index: int) -> str:
        """The clip as messages name it: "train.tsv:12 (a.wav)"."""
        return self._clips.manifest.where(self._row(index))

    def _row(self, index: int) -> int:
        return range(len(self))[index]


def find_splits(data: str | Path) -> list[str]:
    """The names of the folder's manifests."""
    data = Path(data)
    if not data.is_dir():
        cause = "is a file" if data.exists() else "does not exist"
        raise InputError(f"{data} {cause}. Name the folder that holds train.tsv and its labels.")
    return sorted(path.stem for path in data.glob("*.tsv") if not path.name.startswith("."))


def load_split(
    data: str | Path,
    split: str,
    labels: str,
    vocabulary: Vocabulary | None,
    sample_rate: int = 16000,
    check_headers: bool = True,
    label_dir: str | Path | None = None,
) -> Split:
    """Reads `<split>.tsv` and `<split>.<labels>`, or raises an `InputError` listing what is wrong.

    Without a vocabulary the labels are neither checked nor encoded. Without `check_headers` the
    manifest's counts are trusted, and a wrong one is an error when its clip is read.
    """
    report = Report()
    *_, result = inspect_split(
        Path(data), split, labels, vocabulary, sample_rate, check_headers, report, label_dir
    )
    report.raise_errors()
    assert result is not None
    return result


def inspect_split(
    data: Path,
    split: str,
    labels: str,
    vocabulary: Vocabulary | None,
    sample_rate: int,
    check_headers: bool,
    report: Report,
    label_dir: str | Path | None = None,
) -> tuple[Clips | None, Labels | None, Split | None]:
    """As much of the split as can be read; what is wrong goes to the report."""
    path = _manifest_file(data, split)
    manifest = text = None
    with report.collecting():
        manifest = Manifest(path, report)
    with report.collecting():
        text = Labels(_label_file(Path(label_dir or data), split, labels), vocabulary)
    paired = manifest is not None and text is not None and check_pairing(manifest, text, report)
    if text is not None and vocabulary is not None:
        check_symbols(text, vocabulary, report)
    if manifest is None:
        return None, text, None
    clips = _measure(manifest, sample_rate, check_headers, report)
    if text is None or not paired:
        return clips, text, None
    check_label_order(manifest, clips.samples, text, report)
    return clips, text, Split(split, clips, text, report)


def load_clips(data: Path, split: str, sample_rate: int) -> Clips:
    """A split's audio, without its labels."""
    report = Report()
    clips = _measure(Manifest(_manifest_file(data, split), report), sample_rate, True, report)
    report.raise_errors()
    return clips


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


def _measure(manifest: Manifest, sample_rate: int, check_headers: bool, report: Report) -> Clips:
    """Takes each clip's length from its header, or else from a believable count."""
    counts = manifest.counts
    clips = Clips(manifest, np.maximum(counts, 0), sample_rate)
    doubtful = (counts == UNCOUNTED) | (counts > MAX_CLIP_SECONDS * sample_rate)
    rows = np.flatnonzero(counts >= UNCOUNTED if check_headers else doubtful)
    if not len(rows):
        return clips
    headers = read_headers(manifest, rows, report)
    clips.samples[rows] = 0
    rows, headers = rows[headers["samples"] > 0], headers[headers["samples"] > 0]
    native, rates = headers["samples"], headers["rate"].astype(np.int64)
    clips.samples[rows] = resampled_length(native, rates, sample_rate)
    layouts, tally = np.unique(rates << 32 | headers["channels"], return_counts=True)
    clips.layouts = {divmod(int(k), 1 << 32): int(n) for k, n in zip(layouts, tally, strict=True)}
    written = counts[rows]
    agree = (written == native) | (abs(written - clips.samples[rows]) <= _ROUNDING)
    stale = rows[~agree & (written != UNCOUNTED)]
    if len(stale):
        places = listed(map(manifest.where, stale), len(stale), report.examples)
        report.warnings.append(
            f"The sample count of {counted(len(stale), 'clip')} differs from the audio's header, "
            f"which is used instead: {places}. If the audio was cut, check its transcript."
        )
    return clips
