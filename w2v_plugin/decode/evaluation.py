"""Scores a recognizer on a split."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from w2v_plugin.corpus.provenance import Provenance
from w2v_plugin.corpus.split import Split
from w2v_plugin.decode.acoustic import Progress
from w2v_plugin.decode.recognizer import Recognizer
from w2v_plugin.decode.scoring import Errors, character_errors, total, word_errors
from w2v_plugin.decode.search_threads import map_searches
from w2v_plugin.decode.suspect_labels import label_mismatch
from w2v_plugin.decode.text_style import TextStyle
from w2v_plugin.decode.windows import Emissions
from w2v_plugin.errors import InputError
from w2v_plugin.prepare.cleaning import has_turkish_i
from w2v_plugin.search.greedy import collapse
from w2v_plugin.search.spelling import Alphabet
from w2v_plugin.search.top_symbols import for_search
from w2v_plugin.text.vocabulary import (
    BYTE_PIECE,
    SPACED,
    TAG,
    Vocabulary,
    are_phones,
    join_symbols,
    post_process_of_labels,
    written,
)

logger = logging.getLogger(__name__)

_MARKS = re.compile(r"<[^<>\s]+>|\[[^][\s]+\]|_EOW")  # symbols such as <unk>, which are not letters


@dataclass(frozen=True)
class ScoredClip:
    """One clip's reference, hypothesis and errors."""

    row: int
    where: str  # in the user's own files if that is known, and else in the manifest
    location: str
    speaker: str  # empty if it is not known, as is the source
    source: str
    seconds: float
    reference: str
    hypothesis: str
    words: Errors
    characters: Errors
    greedy: Errors  # the word errors without a beam search
    unknown_words: int | None  # of the reference, to a language model
    doubt: float | None  # if it was asked for
    fault: str | None  # why the clip could not be read; its hypothesis is then empty


@dataclass(frozen=True)
class Evaluation:
    """The scores of a split's clips."""

    clips: list[ScoredClip]
    phones: bool  # if so, each phone counts as a word
    alphabet: frozenset[str]  # the characters or phones that the model is able to write

    @property
    def words(self) -> Errors:
        return total(clip.words for clip in self.clips)

    @property
    def characters(self) -> Errors:
        return total(clip.characters for clip in self.clips)

    @property
    def unit(self) -> str:
        """What `words` counts."""
        return "phone" if self.phones else "word"

    @property
    def errors(self) -> dict[str, list[Errors]]:
        """Each clip's errors, by the name of the rate: WER and CER, or PER alone."""
        words = [clip.words for clip in self.clips]
        if self.phones:
            return {"PER": words}
        return {"WER": words, "CER": [clip.characters for clip in self.clips]}

    @property
    def rates(self) -> dict[str, float]:
        """The rates in per cent, by name."""
        return {name: total(clips).percent for name, clips in self.errors.items()}

    @property
    def seconds(self) -> float:
        return sum(clip.seconds for clip in self.clips)

    @property
    def unknown_words(self) -> int | None:
        """How many of the references' words the language model lacks, if there is one."""
        counts = [clip.unknown_words for clip in self.clips if clip.unknown_words is not None]
        return sum(counts) if counts else None

    @property
    def faults(self) -> list[str]:
        return [clip.fault for clip in self.clips if clip.fault]

    def can_write(self, unit: str) -> bool:
        """Returns whether the alphabet has this phone or character, if only in its parts."""
        parts = [unit] if self.phones else normalize("NFD", unit)
        return unit in self.alphabet or self.alphabet.issuperset(parts)

    def without(self, rows: Collection[int]) -> Evaluation:
        """Returns the scores of the clips in the split's other rows."""
        return replace(self, clips=[clip for clip in self.clips if clip.row not in rows])

    def worst(self, count: int) -> list[ScoredClip]:
        """Returns the clips that add most to the word error rate."""
        wrong = (clip for clip in self.clips if clip.words.count and not clip.fault)
        return sorted(wrong, key=lambda c: (-c.words.count, -c.characters.percent))[:count]

    def suspect_labels(self, count: int) -> list[ScoredClip]:
        """Returns the clips whose text the model most disbelieves, the worst first."""
        doubted = (clip for clip in self.clips if clip.doubt and clip.characters.count)
        return sorted(doubted, key=lambda clip: -(clip.doubt or 0))[:count]


class References(NamedTuple):
    """A split's texts as they are scored, and what puts a hypothesis in their form and case."""

    texts: Sequence[str]
    respell: Callable[[str], str]
    style: TextStyle | None = None  # that both have been put in, for a model of pieces

    def in_style(self, style: TextStyle, vocabulary: Vocabulary) -> References:
        """Returns them, and this model's hypotheses, without what the style leaves out."""

        def respell(text: str) -> str:
            return vocabulary.scored(style(text))

        return References(list(map(respell, self.texts)), respell, style)

    def agree_with(self, other: References) -> bool:
        """Returns whether both hold the same texts, apart from their Unicode form."""
        pairs = zip(self.texts, other.texts, strict=True)
        return all(normalize("NFC", ours) == normalize("NFC", theirs) for ours, theirs in pairs)

    def in_form_of(self, vocabulary: Vocabulary) -> References:
        """Returns them in another model's Unicode form, so that both count the same characters."""
        texts = list(map(vocabulary.respell, self.texts))
        return References(texts, lambda text: vocabulary.respell(self.respell(text)), self.style)


def evaluate(
    recognizer: Recognizer,
    split: Split,
    progress: Progress | None = None,
    suspect_labels: bool = False,
    references: References | None = None,
    provenance: Sequence[Provenance | None] = (),
) -> Evaluation:
    """Scores every clip as validation does. All words of an unreadable clip count as deleted."""
    vocabulary, decoder = recognizer.vocabulary, recognizer.decoder
    texts, respell, _ = references or references_of(split, recognizer)
    alphabet, clips = Alphabet(vocabulary, has_turkish_i(texts)), []
    known = set(map(respell, decoder.known_words)) if decoder else set()
    needs_log_probs = suspect_labels or decoder is not None
    results = emissions_of(recognizer, split, needs_log_probs, progress, range(len(split)))

    def with_text(result: Emissions) -> tuple[Emissions, str | None]:
        log_probs = result.log_probs
        return result, None if decoder is None or log_probs is None else decoder.text(log_probs)

    searched = map_searches(with_text, results, decoder, lambda result: len(result.best))
    for row, ((best, _, log_probs, _), found) in enumerate(searched):
        reference, origin = texts[row], provenance[row] if provenance else None
        greedy = respell(vocabulary.text(collapse(best, vocabulary.blank)))
        text = greedy if found is None else respell(found)
        doubt = unknown = None
        if suspect_labels and log_probs is not None:
            doubt = label_mismatch(log_probs, reference, split.symbols(row), alphabet)
        if decoder is not None and known:
            others = (word for word in reference.split() if word not in known)
            unknown = sum(not (decoder.joins_words and known.issuperset(word)) for word in others)
        clip = ScoredClip(
            row=row,
            where=str(origin) if origin else split.where(row),
            location=split.location(row),
            speaker=origin.speaker if origin else "",
            source=origin.source if origin else "",
            seconds=float(split.samples[row]) / split.sample_rate,
            reference=reference,
            hypothesis=text,
            words=word_errors(reference, text),
            characters=character_errors(reference, text),
            greedy=word_errors(reference, greedy),
            unknown_words=unknown,
            doubt=doubt,
            fault=split.unreadable.get(row),
        )
        clips.append(clip)
    phones = are_phones(vocabulary, split.label_kind)
    spoken = (x for n, x in enumerate(vocabulary.symbols) if vocabulary.is_spoken(n))
    units = {respell(written(symbol, vocabulary.post_process)) for symbol in spoken}
    if vocabulary.post_process in SPACED:  # a lexicon turns its phones into other words
        units |= known
    if phones:
        return Evaluation(clips, phones, frozenset(map(str.strip, units)))
    letters = "".join(unit for unit in units if not TAG.fullmatch(unit.strip()))
    if any(map(BYTE_PIECE.fullmatch, vocabulary.symbols)):  # which spell any letter
        letters += "".join(texts)
    return Evaluation(clips, phones, frozenset(letters))


def worded_rows(split: Split) -> set[int]:
    """Returns the rows whose label is not empty."""
    return {row for row in range(len(split)) if split.symbols(row)}


def emissions_of(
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
    results = recognizer.acoustic.emissions(sources, log_probs, progress, for_search)
    for index, result in zip(rows, results, strict=True):
        if isinstance(result, InputError):
            where = split.where(index)
            split.unreadable[index] = str(result) if where in str(result) else f"{where}: {result}"
            result = Emissions(np.zeros(0, np.int64), np.zeros(0, np.float32), None, 0)
        yield result
    if all(row in split.unreadable for row in rows):
        raise InputError(f"No clip of {split.name} could be read. {split.unreadable[rows[0]]}")


def references_of(split: Split, recognizer: Recognizer) -> References:
    """Returns the split's texts in the model's Unicode form, or raises if it writes other units."""
    vocabulary, respell = recognizer.vocabulary, recognizer.vocabulary.scored
    post_process = post_process_of_labels(split.alphabet, split.label_kind, vocabulary)
    texts = [respell(join_symbols(split.symbols(i), post_process)) for i in range(len(split))]
    words = frozenset() if recognizer.decoder is None else recognizer.decoder.known_words
    if vocabulary.post_process in SPACED and words.issubset(vocabulary.symbols):  # no lexicon
        _require_same_units(split, texts, vocabulary)
    if vocabulary.tokenizer:
        return References(texts, respell).in_style(TextStyle(texts), vocabulary)
    ours, theirs = _letter_case(vocabulary.symbols), _letter_case(texts)
    if ours is None or theirs is None or ours == theirs:
        return References(texts, respell)
    logger.info(
        f"The model writes {ours} case and the references are in {theirs} case, so the case is "
        "matched."
    )
    recase = str.upper if theirs == "upper" else str.lower
    return References(texts, lambda text: respell(recase(text)))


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
