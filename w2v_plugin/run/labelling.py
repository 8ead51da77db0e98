"""Labels recordings that have no text with a trained model, and keeps the confident clips.

Known clips are taken out of a recording first. The rest is transcribed and cut at pauses. A clip's
confidence is the mean of its symbols' probabilities, which orders clips by their errors better than
the least of them or the agreement with the greedy search does.

As a program, it does the `Labelling` in the JSON file that its argument names, and so frees the
device afterwards.
"""

from __future__ import annotations

import json
import logging
import random
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from w2v_plugin.audio.fingerprints import RATE, KnownSounds
from w2v_plugin.audio.reading import stream_audio
from w2v_plugin.corpus.manifest import Manifest
from w2v_plugin.corpus.split import MODEL_LABELLED
from w2v_plugin.decode.recognizer import Recognizer
from w2v_plugin.decode.text_style import TextStyle
from w2v_plugin.decode.transcript import table_row
from w2v_plugin.errors import InputError, counted, duration
from w2v_plugin.prepare.long_recordings import Cutter, TimedWord
from w2v_plugin.progress import ProgressBar, counting, log_to_terminal, logging_above_bars
from w2v_plugin.run.command import Result
from w2v_plugin.search.greedy import Span
from w2v_plugin.search.spelling import Alphabet
from w2v_plugin.search.top_symbols import for_search
from w2v_plugin.text.labels import Labels, read_dictionary
from w2v_plugin.text.vocabulary import join_symbols

logger = logging.getLogger("w2v_plugin")

REPORT, CLIPS = "report.txt", "clips"  # the second is the folder of the audio

_KEPT, _UNSURE, _NO_WORDS = "model-labelled", "not confident", "no words"
_UNREADABLE, _NOT_REACHED = "unreadable", "not reached in the time"
_UNWRITABLE = "not in the dictionary's letters"
_DOUBTED_SHARE = 0.5  # of the validation speech, whose confidence is too low
_ALWAYS_ENOUGH = 0.95  # or a very good model would refuse all speech of another kind
_VALIDATION_SECONDS = 180
# In seconds:
_LONGEST_CLIP = 10.0
_LONGEST_STRETCH, _SHORTEST_STRETCH = 300, 0.3
_HOST_GROUP, _DEVICE_GROUP = 120, 1200  # that are transcribed between two looks at the clock
_MARGIN = 0.05  # around a known clip


class Labelling(NamedTuple):
    """What is to be labelled, and with what."""

    model: str
    device: str
    recordings: list[str]
    known: list[str]  # the manifests whose audio is left out: first for validation, last training
    labels: str  # the label file's extension
    dictionary: str  # in whose letters the words of a model of pieces are written
    out: str  # an empty folder
    seconds: float  # after which no more audio is begun


class _Stretch(NamedTuple):
    """A part of a recording, with its start in seconds."""

    recording: str
    start: float
    audio: np.ndarray

    @property
    def end(self) -> float:
        return self.start + len(self.audio) / RATE

    def part(self, start: float, end: float) -> _Stretch:
        """Returns the part between two times, which count from this one's start."""
        audio = self.audio[round(start * RATE) : round(end * RATE)]
        return _Stretch(self.recording, self.start + start, audio)


class _Heard(NamedTuple):
    """A clip with the model's words."""

    stretch: _Stretch
    words: list[str]
    confidence: float


class _Outcomes:
    """What became of each part of each recording."""

    def __init__(self) -> None:
        self._rows: list[tuple[str, float, float, str, str, str]] = []

    def add(self, where: _Stretch, outcome: str, confidence: str = "", text: str = "") -> None:
        self._rows.append((where.recording, where.start, where.end, outcome, confidence, text))

    def add_unread(self, recording: str, outcome: str, cause: str = "") -> None:
        self._rows.append((recording, 0, 0, outcome, "", cause))

    def write(self, path: Path) -> None:
        lines = [table_row("recording", "start", "end", "outcome", "confidence", "text")]
        for name, start, end, *rest in sorted(self._rows):
            lines.append(table_row(name, *(f"{x:.2f}" if end else "" for x in (start, end)), *rest))
        path.write_text("".join(lines), "utf-8")

    def __str__(self) -> str:
        seconds: dict[str, float] = {_KEPT: 0}
        unread = Counter(outcome for _, _, end, outcome, *_ in self._rows if not end)
        for _, start, end, outcome, *_ in self._rows:
            if end:
                seconds[outcome] = seconds.get(outcome, 0) + end - start
        parts = [f"{outcome}: {duration(x)}" for outcome, x in seconds.items()]
        return "; ".join(parts + [f"{x}: {counted(n, 'recording')}" for x, n in unread.items()])


def label(job: Labelling) -> None:
    """Writes the split `MODEL_LABELLED`, its audio and the report."""
    manifests = [Manifest(Path(path), []) for path in job.known]
    clips = [(manifest, row) for manifest in manifests for row in range(len(manifest))]
    bar = ProgressBar("Reading the labelled audio", iterable=clips, unit=" clips", delay=2)
    known = KnownSounds(_read_known(*clip) for clip in bar)
    recognizer, outcomes = Recognizer.load(job.model, device=job.device), _Outcomes()
    least = _least_confidence(recognizer, manifests[0])
    search = "with its language model" if recognizer.decoder else "without a language model"
    logger.info(f"labelling {search}, and keeping clips with a confidence of {least:.2f} or more")

    splits = [manifest.path.stem for manifest, _ in clips]
    at_once = _HOST_GROUP if recognizer.acoustic.replicas.backend.is_host else _DEVICE_GROUP
    groups = _new_speech(job, known, splits, at_once, outcomes)
    has_pieces = bool(recognizer.vocabulary.tokenizer)
    units = read_dictionary(job.dictionary) if has_pieces else recognizer.vocabulary
    alphabet, symbols = Alphabet(units), units.symbols
    style = _style_of(job, splits[-1]) if has_pieces else None
    (folder := Path(job.out, CLIPS)).mkdir()
    rows, lines = [f"{CLIPS}\n"], []
    for clip in (clip for group in groups for clip in _hear(recognizer, group, outcomes)):
        outcome, text = _KEPT if clip.confidence >= least else _UNSURE, " ".join(clip.words)
        if style:  # pieces may have capitals, punctuation and digits
            text = units.respell(style(text))
            outcome = outcome if text and alphabet.can_write(text) else _UNWRITABLE
        outcomes.add(clip.stretch, outcome, f"{clip.confidence:.3f}", text)
        if outcome == _KEPT:
            name = f"{MODEL_LABELLED}{len(rows):07}.flac"
            soundfile.write(folder / name, clip.stretch.audio, RATE)
            rows.append(f"{name}\t{len(clip.stretch.audio)}\n")
            lines.append(" ".join(symbols[x] for x in alphabet.spell_words(text.split())) + "\n")
    if not lines:
        raise InputError(
            f"--unlabelled gave no clip to train on ({outcomes}). Give other recordings, of speech "
            f"like that of the training data, or use the model trained so far: {job.model}"
        )
    logger.info(outcomes)
    outcomes.write(Path(job.out, REPORT))
    Path(job.out, f"{MODEL_LABELLED}.tsv").write_text("".join(rows), "utf-8")
    Path(job.out, f"{MODEL_LABELLED}.{job.labels}").write_text("".join(lines), "utf-8")


def _style_of(job: Labelling, split: str) -> TextStyle:
    labels = Labels(Path(job.dictionary).with_name(f"{split}.{job.labels}"), None)
    lines = map(labels.symbols, range(len(labels.counts)))
    return TextStyle(join_symbols(line, "letter") for line in lines)


def _read(location: str) -> np.ndarray:
    return np.concatenate(list(stream_audio(location, RATE)))


def _read_known(manifest: Manifest, row: int) -> np.ndarray:
    try:
        return _read(manifest.location(row))
    except InputError as error:
        logger.warning(f"{manifest.where(row)} cannot be looked for in the recordings: {error}")
        return np.zeros(0, np.float32)


def _least_confidence(recognizer: Recognizer, valid: Manifest) -> float:
    """Returns the confidence that half of the validation speech reaches."""

    def sample() -> Iterator[_Stretch]:
        samples = 0
        for row in random.Random(0).sample(range(len(valid)), len(valid)):
            if samples < _VALIDATION_SECONDS * RATE and len(audio := _read_known(valid, row)):
                samples += len(audio)
                yield _Stretch(valid.where(row), 0, audio)

    heard = _hear(recognizer, list(sample()), _Outcomes())
    clips = sorted(heard, key=lambda clip: clip.confidence)
    if not clips:
        raise InputError(
            f"The model writes nothing on {valid.path.stem} yet, so it cannot label recordings. "
            "Give a longer --time, or more updates."
        )
    ends = np.cumsum([len(clip.stretch.audio) for clip in clips])
    return min(clips[ends.searchsorted(_DOUBTED_SHARE * ends[-1])].confidence, _ALWAYS_ENOUGH)


def _new_speech(
    job: Labelling, known: KnownSounds, splits: Sequence[str], at_once: float, outcomes: _Outcomes
) -> Iterator[list[_Stretch]]:
    """Yields the parts that hold no known clip, so many seconds at once, while there is time.

    `splits` has the split of each known clip.
    """
    deadline, is_late, group, seconds = time.monotonic() + job.seconds, False, [], 0.0
    with counting("Labelling", len(job.recordings), " recordings") as bar:
        for path in random.Random(0).sample(job.recordings, len(job.recordings)):
            bar.update()
            if is_late:
                outcomes.add_unread(path, _NOT_REACHED)
                continue
            try:
                whole = _Stretch(path, 0, _read(path))
            except InputError as error:
                logger.warning(f"left out: {error}")
                outcomes.add_unread(path, _UNREADABLE, str(error))
                continue
            for stretch, split in _divide(whole, known, splits):
                if split or is_late:
                    outcomes.add(stretch, f"already in {split}" if split else _NOT_REACHED)
                    continue
                group.append(stretch)
                if (seconds := seconds + len(stretch.audio) / RATE) >= at_once:
                    yield group
                    group, seconds, is_late = [], 0.0, time.monotonic() > deadline
        yield group


def _divide(
    whole: _Stretch, known: KnownSounds, splits: Sequence[str]
) -> Iterator[tuple[_Stretch, str | None]]:
    """Yields a recording's stretches in order, each with its split if it is a known clip."""

    def new(start: float, end: float) -> Iterator[tuple[_Stretch, None]]:
        for first in np.arange(start, end, _LONGEST_STRETCH).tolist():
            yield whole.part(first, min(end, first + _LONGEST_STRETCH)), None

    done = 0.0
    for clip, start, end in sorted(known.find(whole.audio), key=lambda x: (x.start, -x.end)):
        start, end = start - _MARGIN, end + _MARGIN
        # A known clip takes a scrap beside it along.
        start = start if start - done >= _SHORTEST_STRETCH else done
        end = end if whole.end - end >= _SHORTEST_STRETCH else whole.end
        if end > done:
            yield from new(done, start)
            yield whole.part(start, end), splits[clip]
            done = end
    yield from new(done, whole.end)


def _hear(
    recognizer: Recognizer, stretches: Sequence[_Stretch], outcomes: _Outcomes
) -> Iterator[_Heard]:
    """Yields the clips of each stretch in which the model hears a word."""
    sources = [[stretch.audio].copy for stretch in stretches]
    results = recognizer.acoustic.emissions(
        sources, recognizer.decoder is not None, thin=for_search
    )
    frame = recognizer.acoustic.architecture.hop / RATE
    for stretch, result in zip(stretches, results, strict=True):
        if isinstance(result, InputError):
            logger.warning(f"left out: {stretch.recording}: {result}")
            outcomes.add(stretch, _UNREADABLE, text=str(result))
            continue
        units = dict(_units(recognizer.words_of(result), frame))
        if not (timed := list(units)):
            outcomes.add(stretch, _NO_WORDS)
            continue
        cutter = Cutter(timed, len(stretch.audio) / RATE, _LONGEST_CLIP)
        for run, start, end in cutter.pieces(timed):
            confidence = np.mean([symbol.confidence for unit in run for symbol in units[unit]])
            words = "".join(unit.text for unit in run).split()
            yield _Heard(stretch.part(start, end), words, float(confidence))


def _units(words: Iterable[Span], frame: float) -> Iterator[tuple[TimedWord, Sequence[Span]]]:
    """Yields what is never cut, with its symbols. A script without spaces has endless words."""
    for word in words:
        is_long = (word.stop - word.start) * frame > _LONGEST_CLIP / 2
        units = word.parts if is_long else (word,)
        for x in units:
            text = x.text + " " * (x is units[-1])
            yield TimedWord(text, x.start * frame, x.stop * frame, True), x.parts or (x,)


if __name__ == "__main__":
    log_to_terminal()
    try:
        with logging_above_bars():
            label(Labelling(*json.loads(Path(sys.argv[1]).read_bytes())))
    except (InputError, OSError, soundfile.LibsndfileError) as error:
        Result(error=str(error)).report()
        sys.exit(1)
