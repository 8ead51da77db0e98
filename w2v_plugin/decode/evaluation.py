"""Scores a recognizer on a split, tunes its language model's weights, and finds suspect labels."""

from __future__ import annotations

import logging
import math
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from rapidfuzz.distance import Levenshtein

from w2v_plugin.corpus.split import Split
from w2v_plugin.decode.acoustic import Progress
from w2v_plugin.decode.recognizer import Recognizer
from w2v_plugin.decode.scoring import Errors, Overlap, character_errors, total, word_errors
from w2v_plugin.decode.transcript import table_row
from w2v_plugin.decode.windows import Emissions
from w2v_plugin.errors import InputError
from w2v_plugin.prepare.cleaning import has_turkish_i
from w2v_plugin.search.greedy import Search, collapse, run_starts
from w2v_plugin.search.spelling import FOREIGN, Alphabet
from w2v_plugin.text.vocabulary import (
    SPACED,
    Vocabulary,
    are_phones,
    join_symbols,
    post_process_of_labels,
)

logger = logging.getLogger(__name__)

_MARKS = re.compile(r"<[^<>\s]+>|\[[^][\s]+\]|_EOW")  # symbols such as <unk>, which are not letters
_COLUMNS = ("words", "substitutions", "deletions", "insertions", "reference", "hypothesis")
_ENOUGH_NEW = 20  # sentences to tune on, unless fewer are half of the split

_FLOOR = -12.0  # a network is far surer of absent symbols than its errors warrant
_LARGEST_TABLE = 25_000_000  # frames times states, of which torch's CTC holds a table
_BAND_LABELS = 250  # labels on each side of a band
_BAND_FRAMES = 128  # frames, after which the band moves on


@dataclass(frozen=True)
class ScoredClip:
    """One clip's reference, hypothesis and errors."""

    where: str
    location: str
    reference: str
    hypothesis: str
    words: Errors
    characters: Errors
    greedy: Errors  # the word errors without a beam search
    doubt: float | None  # if it was asked for
    fault: str | None = None  # why the clip could not be read; its hypothesis is then empty


@dataclass(frozen=True)
class Evaluation:
    """The scores of a split's clips."""

    clips: list[ScoredClip]
    phones: bool  # if so, each phone counts as a word
    unknown_words: int | None = None  # of the references, to a language model

    @property
    def words(self) -> Errors:
        return total(clip.words for clip in self.clips)

    @property
    def characters(self) -> Errors:
        return total(clip.characters for clip in self.clips)

    @property
    def faults(self) -> list[str]:
        return [clip.fault for clip in self.clips if clip.fault]

    def without(self, rows: Collection[int]) -> Evaluation:
        """Returns the scores of the other clips."""
        return Evaluation([x for row, x in enumerate(self.clips) if row not in rows], self.phones)

    def worst(self, count: int) -> list[ScoredClip]:
        """Returns the clips that add most to the word error rate."""
        wrong = (clip for clip in self.clips if clip.words.count and not clip.fault)
        return sorted(wrong, key=lambda c: (-c.words.count, -c.characters.percent))[:count]

    def suspect_labels(self, count: int) -> list[ScoredClip]:
        """Returns the clips whose text the model most disbelieves, the worst first."""
        doubted = (clip for clip in self.clips if clip.doubt and clip.characters.count)
        return sorted(doubted, key=lambda clip: -(clip.doubt or 0))[:count]

    def table(self, overlap: Overlap) -> Iterator[str]:
        """Yields the lines of `--hypotheses`: a header, then each clip's result."""
        doubts = any(clip.doubt is not None for clip in self.clips)
        places = {"training": overlap.in_training or (), "lm": overlap.in_lm or ()}
        yield table_row("audio", *_COLUMNS, *["doubt"] * doubts, "seen", "unreadable")
        for row, clip in enumerate(self.clips):
            cells = [*astuple(clip.words), clip.reference, clip.hypothesis]
            cells += ["" if clip.doubt is None else f"{clip.doubt:.3f}"] * doubts
            seen = ",".join(place for place, rows in places.items() if row in rows)
            yield table_row(clip.location, *cells, seen, clip.fault or "")


def evaluate(
    recognizer: Recognizer,
    split: Split,
    progress: Progress | None = None,
    suspect_labels: bool = False,
) -> Evaluation:
    """Scores every clip as validation does. All words of an unreadable clip count as deleted."""
    vocabulary, decoder = recognizer.vocabulary, recognizer.decoder
    references, respell = _references(split, recognizer)
    alphabet, clips = Alphabet(vocabulary, has_turkish_i(references)), []
    needs_log_probs = suspect_labels or decoder is not None
    results = _emissions(recognizer, split, needs_log_probs, progress, range(len(split)))
    for index, (best, _, log_probs, _) in enumerate(results):
        reference = references[index]
        text = respell(vocabulary.text(collapse(best, vocabulary.blank)))
        words = greedy = word_errors(reference, text)
        if decoder is not None and log_probs is not None:
            text = respell(decoder.text(log_probs))
            words = word_errors(reference, text)
        errors = words, character_errors(reference, text), greedy
        doubt = None
        if suspect_labels and log_probs is not None:
            doubt = label_mismatch(log_probs, reference, split.symbols(index), alphabet)
        place, fault = (split.where(index), split.location(index)), split.unreadable.get(index)
        clips.append(ScoredClip(*place, reference, text, *errors, doubt, fault))
    phones = are_phones(vocabulary, split.label_kind)
    if decoder is None or not decoder.known_words:
        return Evaluation(clips, phones)
    known = set(map(respell, decoder.known_words))
    others = (word for reference in references for word in reference.split() if word not in known)
    unknown = sum(not (decoder.joins_words and known.issuperset(word)) for word in others)
    return Evaluation(clips, phones, unknown)


class Tuning(NamedTuple):
    """A search with tuned weights, and the word and character errors with it and without."""

    search: Search
    errors: tuple[Errors, Errors]
    greedy_errors: tuple[Errors, Errors]
    clips: int


def tune(
    recognizer: Recognizer,
    split: Split,
    progress: Progress | None = None,
    seen: Collection[int] = (),
    deadline: float = math.inf,
    report: Callable[[str], object] = logger.debug,
) -> Tuning:
    """Finds the weights with which the recognizer's search makes the fewest word errors.

    The network runs once. The weights walk downhill from the present ones in halving steps, until
    `time.monotonic` reaches the deadline. The rows in `seen` have no say, as a sentence that a
    model knows by heart favours that model. `report` gets a line for each trial.
    """
    decoder = recognizer.decoder
    assert decoder is not None
    references, respell = _references(split, recognizer)
    rows = [row for row in range(len(split)) if row not in seen]
    if not any(references := [references[row] for row in rows]):
        raise InputError(
            f"{split.name} has no words to tune on. Tune on another split, or leave --tune out."
        )
    clips = [e.log_probs for e in _emissions(recognizer, split, True, progress, rows)]
    heard = (np.unique(clip.argmax(1)).tolist() for clip in clips if clip is not None)
    if not any(map(recognizer.vocabulary.text, heard)):
        raise InputError(
            f"The model gives only blanks on {split.name}, so there is nothing to tune. Train it "
            "further: a new output layer says nothing for hundreds or thousands of updates."
        )

    def errors_of(decode: Callable[[np.ndarray], str]) -> tuple[Errors, Errors]:
        texts = ["" if clip is None else respell(decode(clip)) for clip in clips]
        words = total(map(word_errors, references, texts))
        return words, total(map(character_errors, references, texts))

    tried: dict[tuple[float, float], tuple[Errors, Errors]] = {}

    def cost(point: tuple[float, float]) -> tuple[float, ...]:
        if point not in tried:
            if tried and time.monotonic() > deadline:
                return (math.inf,)
            words, _ = tried[point] = errors_of(decoder.reweighted(*point).text)
            report(f"LM weight {point[0]:g}, word score {point[1]:g}: WER {words.percent:.2f}%")
        # On a small split many weights tie in words; the characters tell them apart.
        return tuple(errors.count for errors in tried[point])

    best, vocabulary = (decoder.weight, decoder.word_score), recognizer.vocabulary
    for steps in decoder.tuning_steps:
        while (better := min(_neighbours(best, *steps), key=cost)) != best:
            best = better
    greedy = errors_of(lambda clip: vocabulary.text(collapse(clip.argmax(1), vocabulary.blank)))
    return Tuning(decoder.reweighted(*best), tried[best], greedy, len(rows))


def rows_left_out_of_tuning(split: Split, seen: frozenset[int], prompts: bool) -> frozenset[int]:
    """Returns the rows whose sentences the models have `seen`, if enough others remain.

    A corpus of fixed prompts has too few others. With `prompts`, which says that most scored
    sentences have been seen too, all rows then count. Without it the split is refused.
    """
    worded = worded_rows(split)
    if (new := len(worded - seen)) >= min(_ENOUGH_NEW, len(worded) / 2):
        return seen
    if prompts:
        return frozenset()
    raise InputError(
        f"Only {new:,} of the {len(worded):,} sentences of {split.name} are new to the training "
        "text and the language model, so weights that suit it would not suit the scored ones. "
        f"Build the language model without the text of {split.name}, or tune on another split."
    )


def worded_rows(split: Split) -> set[int]:
    """Returns the rows whose label is not empty."""
    return {row for row in range(len(split)) if split.symbols(row)}


def _neighbours(point: tuple[float, float], across: float, up: float) -> list[tuple[float, float]]:
    """Returns the point, first so that it wins a tie, and the points one step from it.

    A heavier LM writes fewer words and a higher word score more, so the valley runs diagonally.
    """
    moves = ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1), (-1, -1), (1, 1))
    return [(max(0.0, point[0] + x * across), point[1] + y * up) for x, y in moves]


def _emissions(
    recognizer: Recognizer,
    split: Split,
    log_probs: bool,
    progress: Progress | None,
    rows: Sequence[int],
) -> Iterator[Emissions]:
    """Yields each row's result. An unreadable clip has no frame, and is noted in the split."""

    def read(index: int) -> list[np.ndarray]:
        if index in split.unreadable:
            raise InputError(split.unreadable[index])
        return [split.audio(index)]

    frames = recognizer.acoustic.architecture.frames(split.samples)
    if len(short := np.flatnonzero((frames == 0) & (split.samples > 0))):
        logger.warning(
            f"Clips too short for one frame, whose hypothesis is empty: {len(short)}, the first at "
            f"{split.where(int(short[0]))}"
        )
    sources = (partial(read, index) for index in rows)
    results = recognizer.acoustic.emissions(sources, log_probs, progress)
    for index, result in zip(rows, results, strict=True):
        if isinstance(result, InputError):
            where = split.where(index)
            split.unreadable[index] = str(result) if where in str(result) else f"{where}: {result}"
            result = Emissions(np.zeros(0, np.int64), np.zeros(0, np.float32), None, 0)
        yield result
    if all(row in split.unreadable for row in rows):
        raise InputError(f"No clip of {split.name} could be read. {split.unreadable[rows[0]]}")


def _references(split: Split, recognizer: Recognizer) -> tuple[Sequence[str], Callable[[str], str]]:
    """Returns the split's texts, and a function that puts a hypothesis in their form and case."""
    vocabulary, respell = recognizer.vocabulary, recognizer.vocabulary.scored
    post_process = post_process_of_labels(split.alphabet, split.label_kind, vocabulary)
    texts = [respell(join_symbols(split.symbols(i), post_process)) for i in range(len(split))]
    words = frozenset() if recognizer.decoder is None else recognizer.decoder.known_words
    if vocabulary.post_process in SPACED and words.issubset(vocabulary.symbols):  # no lexicon
        _require_same_units(split, texts, vocabulary)
    ours, theirs = _letter_case(vocabulary.symbols), _letter_case(texts)
    if ours is None or theirs is None or ours == theirs:
        return texts, respell
    logger.info(
        f"The model writes {ours} case and the references are in {theirs} case, so the case is "
        "matched."
    )
    return texts, lambda text: respell(text.upper() if theirs == "upper" else text.lower())


def _require_same_units(split: Split, texts: Sequence[str], vocabulary: Vocabulary) -> None:
    known = {vocabulary.respell(symbol).casefold() for symbol in vocabulary.symbols}
    found = [word.casefold() in known for text in texts for word in text.split()]
    if 2 * sum(found) < len(found):
        raise InputError(
            f"{split.name}.{split.label_kind}: the model writes phones or whole words, such as "
            f"{' '.join(vocabulary.symbols[-3:])}, and most of this text is none of them. Name its "
            "own kind of labels, as in --labels phn, or get words from it with --lm and --lexicon."
        )


def _letter_case(texts: Iterable[str]) -> str | None:
    letters = _MARKS.sub("", " ".join(texts))
    return "upper" if letters.isupper() else "lower" if letters.islower() else None


def label_mismatch(
    log_probs: np.ndarray, text: str, symbols: Sequence[str], alphabet: Alphabet
) -> float:
    """Returns how strongly the model disbelieves a clip's text: the `doubt` that is reported.

    It is ln P(what the model hears) - ln P(text), for each symbol of the longer of the two. A clip
    that is merely hard to hear scores low, as the model is unsure of its own reading too. The
    result is infinite if the text cannot fit into the frames.

    `symbols` is the label line, which spells the text if the model has them all.
    """
    vocabulary, ids = alphabet.vocabulary, alphabet.vocabulary.ids
    between = [] if alphabet.separator is None else [alphabet.separator]
    known = all(symbol in ids for symbol in symbols)
    if known and vocabulary.scored(vocabulary.text(ids[x] for x in symbols)) == text:
        labels = [ids[symbol] for symbol in symbols]
    else:
        words = alphabet.write(text).split()
        labels = [x for word in words for x in (*alphabet.spell(word), *between) if x != FOREIGN]
    if not len(log_probs):
        return np.inf if labels else 0.0
    if vocabulary.post_process in SPACED and (bar := vocabulary.bar) is not None:
        # Between phones a bar is not scored, so it counts as a blank.
        labels, log_probs = [x for x in labels if x != bar], log_probs.copy()
        log_probs[:, vocabulary.blank] = np.logaddexp(*log_probs[:, [vocabulary.blank, bar]].T)
        log_probs[:, bar] = _FLOOR
    heard = collapse(log_probs.argmax(1), vocabulary.blank)
    # Models differ in whether a separator follows the last word.
    bare = labels[:-1] if labels[-1:] == between else labels
    loss = partial(_ctc_loss, log_probs, blank=vocabulary.blank)
    excess = min(loss(bare), loss(bare + between)) - loss(heard)
    return max(excess, 0.0) / max(len(labels), len(heard), 1)


def _ctc_loss(log_probs: np.ndarray, labels: list[int], blank: int) -> float:
    """Returns CTC's loss: over all paths for a short clip, and over a band for a long one."""
    if len(log_probs) * (2 * len(labels) + 1) > _LARGEST_TABLE:
        return _banded_loss(log_probs, labels, blank)
    scores = torch.from_numpy(np.maximum(log_probs, _FLOOR))[:, None]
    frames, length = torch.tensor([[len(scores)], [len(labels)]])
    target = torch.tensor([labels], dtype=torch.long)
    return float(F.ctc_loss(scores, target, frames, length, blank, "sum"))


def _banded_loss(log_probs: np.ndarray, labels: list[int], blank: int) -> float:
    """Runs CTC's forward pass a row of states at a time, near those of `_band_centre`."""
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    leaps = np.full(len(states), -np.inf)  # over a blank, between two labels that differ
    leaps[3::2][states[3::2] != states[1:-2:2]] = 0
    centre = _band_centre(log_probs.argmax(1), labels, blank)
    row = np.full(2 + len(states), -np.inf)  # after two states that nothing reaches
    row[2] = 0
    for begin in range(0, len(log_probs), _BAND_FRAMES):
        block = log_probs[begin : begin + _BAND_FRAMES]
        first = 2 * max(centre[begin] - _BAND_LABELS, 0)
        stop = min(2 * (centre[begin + len(block)] + _BAND_LABELS) + 1, len(states))
        band, allowed = row[first : stop + 2], leaps[first:stop]
        band[:2] = -np.inf
        for scores in np.maximum(block[:, states[first:stop]], _FLOOR):
            band[2:] = (
                np.logaddexp(np.logaddexp(band[2:], band[1:-1]), band[:-2] + allowed) + scores
            )
    return -float(np.logaddexp(*row[-2:]))


def _band_centre(best: np.ndarray, labels: list[int], blank: int) -> np.ndarray:
    """Returns (T + 1,) counts of the labels done after each frame, on a path that CTC allows.

    The path, if there is any, follows the fewest edits between the labels and what is heard.
    """
    times = run_starts(best)
    times = times[best[times] != blank]
    matches = Levenshtein.editops(labels, best[times].tolist()).as_matching_blocks()
    pairs = [(times[x.b + n] + 0.5, x.a + n) for x in matches for n in range(x.size)]
    at, done = np.array([(0, 0), *pairs, (len(best), len(labels))]).T
    # The fewest frames for so many labels, as a repeated one needs a blank first.
    needed = np.cumsum([0, *(1 + (np.diff(labels, prepend=-1) == 0))])
    frames = np.arange(len(best) + 1)
    used = np.maximum(np.interp(frames, at, needed[done.astype(int)]), needed[-1] - frames[::-1])
    return np.searchsorted(needed, np.minimum.accumulate(used - frames) + frames)
