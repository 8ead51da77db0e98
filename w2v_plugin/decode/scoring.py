"""Word and character error rates, and how far to trust them.

`interval` gives the chance variation of a rate. `find_overlaps` finds the scored sentences that are
also in the training text or in the language model. A model can know such a sentence by heart, so
its errors there say little about new speech.
"""

from __future__ import annotations

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import regex
from rapidfuzz.distance import Levenshtein

from w2v_plugin.corpus.split import Split
from w2v_plugin.search.greedy import Search
from w2v_plugin.search.spelling import units_of
from w2v_plugin.text.labels import Labels
from w2v_plugin.text.vocabulary import (
    UNSPACED_SCRIPT,
    Vocabulary,
    are_phones,
    post_process_of_labels,
    written,
)

if TYPE_CHECKING:
    from w2v_plugin.search.ngrams import Ngrams

_RESAMPLES = 1000
# By the character error rate, in per cent, that each band stays under.
_BANDS = {
    5: "is good, and fit to read or to use as subtitles after a light check",
    15: "is fair, and fit for searching or as a draft to correct",
    30: "is poor, and fit only for getting the gist",
    60: "is bad, and correcting it takes longer than typing anew",
}
_FEW_PERCENT = 5  # of unknown words, or of an alignment's text or recording without a match

_NOT_OF_A_WORD = regex.compile(r"[^\p{L}\p{M}\p{N} ]+")
# With fewer possible n-grams of letters or phones than this, a model lists nearly all that occur.
_FEWEST_NGRAMS = 5_000_000


@dataclass(frozen=True)
class Errors:
    """The fewest edits that turn a reference of `length` words or characters into a hypothesis."""

    length: int = 0
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0

    @property
    def count(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def percent(self) -> float:
        """The error rate. Against an empty reference an insertion is 100%, as in jiwer."""
        return 100 * self.count / max(self.length, 1)


def word_errors(reference: str, hypothesis: str) -> Errors:
    return edit_errors(reference.split(), hypothesis.split())


def character_errors(reference: str, hypothesis: str) -> Errors:
    """Counts the edits in characters. The single space between two words is one of them."""
    return edit_errors(" ".join(reference.split()), " ".join(hypothesis.split()))


def edit_errors(reference: Sequence[Hashable], hypothesis: Sequence[Hashable]) -> Errors:
    edits = Counter(edit.tag for edit in Levenshtein.editops(reference, hypothesis))
    return Errors(len(reference), edits["replace"], edits["delete"], edits["insert"])


def total(errors: Iterable[Errors]) -> Errors:
    return Errors(*map(sum, zip(*map(astuple, errors), strict=True)))


def describe_error_rate(cer: float) -> str:
    """Returns a sentence on what transcripts with this CER, in per cent, are fit for."""
    for low, high in pairwise([0, *_BANDS]):
        if cer < high:
            band = f"of {low}% to {high}%" if low else f"under {high}%"
            return f"As a rule of thumb, text with a CER {band} {_BANDS[high]}."
    return f"As a rule of thumb, text with a CER of {max(_BANDS)}% or more is of no use."


def describe_unknown_words(percent: float) -> str:
    """Returns a sentence on whether a language model that lacks this share of words will do."""
    if percent < _FEW_PERCENT:
        return f"As a rule of thumb, under {_FEW_PERCENT}% of unknown words is fine."
    return (
        f"As a rule of thumb, {_FEW_PERCENT}% or more of unknown words is many: the language model "
        "would help more with more text like the speech."
    )


def describe_mismatch(percent: float) -> str:
    """Returns a sentence on an alignment that leaves this share of text or speech unmatched."""
    if percent < _FEW_PERCENT:
        return f"As a rule of thumb, under {_FEW_PERCENT}% of each is fine."
    return (
        f"As a rule of thumb, {_FEW_PERCENT}% or more of either calls for a look: check that the "
        "text is this recording's, in the spoken order, and that the model knows the language."
    )


def interval(clips: Sequence[Errors], baseline: Sequence[Errors] = ()) -> tuple[float, float]:
    """Returns the 95% bootstrap interval of the error rate, in per cent (Bisani and Ney, 2004).

    With the same clips' errors in a baseline, it is that of the change from there, in points.
    Whole clips are drawn with replacement, since the errors within one are not independent.
    """
    lengths, counts = np.array([(clip.length, clip.count) for clip in clips]).T
    if baseline:
        counts = counts - [clip.count for clip in baseline]
    draw = np.random.default_rng(0)
    samples = (draw.integers(len(clips), size=len(clips)) for _ in range(_RESAMPLES))
    rates = [100 * counts[chosen].sum() / max(lengths[chosen].sum(), 1) for chosen in samples]
    low, high = np.percentile(rates, [2.5, 97.5]).tolist()
    return low, high


@dataclass(frozen=True)
class Overlap:
    """The rows of a split whose sentences were seen. None stands for "not compared"."""

    in_training: frozenset[int] | None
    in_lm: frozenset[int] | None

    @cached_property
    def rows(self) -> frozenset[int]:
        return frozenset().union(self.in_training or (), self.in_lm or ())

    def counts(self, row: int, errors: Mapping[str, int]) -> dict[str, int]:
        """Returns what one clip with these error counts adds to a validation's sums."""
        seen = row in self.rows
        counts = {"seen_sentences": int(seen), "unseen_sentences": int(not seen)}
        if self.rows and not seen:
            names = "word_errors", "words", "character_errors", "characters"
            counts.update({f"unseen_{name}": errors[name] for name in names})
        return counts


def find_overlaps(
    splits: Sequence[Split],
    vocabulary: Vocabulary,
    training: Sequence[Path],
    search: Search | None,
) -> dict[str, Overlap]:
    """Compares each split with the label files in `training` and the search's language model.

    Sentences are compared by their words, without case or punctuation.
    """
    if not splits:
        return {}
    keys = {}
    for split in splits:
        lines = map(split.symbols, range(len(split)))
        keys[split.name] = list(_sentence_keys(lines, split.alphabet, split.label_kind, vocabulary))
    scored = {key for sentences in keys.values() for key in sentences if key}
    trained = held = None
    if training:
        trained = scored.intersection(key for x in training for key in _keys_in_file(x, vocabulary))
    if search and search.ngrams:
        finder = _SentenceFinder(search.ngrams, vocabulary)
        if finder.tells_sentences_apart(are_phones(vocabulary, splits[0].label_kind)):
            held = set(filter(finder.holds, scored))

    def rows(sentences: list[str], seen: set[str] | None) -> frozenset[int] | None:
        return (
            None if seen is None else frozenset(n for n, key in enumerate(sentences) if key in seen)
        )

    return {name: Overlap(rows(x, trained), rows(x, held)) for name, x in keys.items()}


def _keys_in_file(path: Path, vocabulary: Vocabulary) -> Iterator[str]:
    labels = Labels(path, None)
    lines = map(labels.symbols, range(len(labels.counts)))
    return _sentence_keys(lines, list(labels.frequencies), path.suffix[1:], vocabulary)


def _sentence_keys(
    lines: Iterable[list[str]], alphabet: list[str], kind: str, vocabulary: Vocabulary
) -> Iterator[str]:
    """Yields the key of each line of labels."""
    post_process = post_process_of_labels(alphabet, kind, vocabulary)
    texts = {symbol: written(symbol, post_process) for symbol in alphabet}
    return (_sentence_key("".join(map(texts.__getitem__, symbols))) for symbols in lines)


def _sentence_key(text: str) -> str:
    """Returns the words in one case, each followed by a space. A Chinese character is a word."""
    if not text.isascii():
        # By way of upper case, and with no dot on an i, Turkish folds as other languages do.
        text = unicodedata.normalize("NFKC", text).upper().replace("İ", "I")
        text = UNSPACED_SCRIPT.sub(r" \g<0> ", text)
    words = _NOT_OF_A_WORD.sub(" ", text.casefold()).split()
    return " ".join([*words, ""])


class _SentenceFinder:
    """Tells whether an n-gram model holds a sentence.

    It does if it lists every n-gram of it, from <s> to </s>, at the highest order that fits. An
    unpruned model does so for each line of its text. A pruned one may not, and one of any size may
    do so for a sentence that it was never given, if other lines hold all of its n-grams.
    """

    def __init__(self, ngrams: Ngrams, vocabulary: Vocabulary) -> None:
        self._model, words = ngrams, ngrams.words
        self._size = len(words)
        self._units = units_of(words, vocabulary)
        self._words: dict[str, list[str]] = defaultdict(list)  # by key, which is "" for a comma
        for word in words:
            self._words[self._spaced(_sentence_key(self._units.get(word, word)))].append(word)
        self._longest = max(map(len, self._words))

    def _spaced(self, key: str) -> str:
        """Drops the spaces for a model of letters or pieces, each of which marks them its way."""
        return key.replace(" ", "") if self._units else key

    def tells_sentences_apart(self, phones: bool) -> bool:
        return not (self._units or phones) or self._size**self._model.order >= _FEWEST_NGRAMS

    def holds(self, key: str) -> bool:
        """Returns whether the sentence can be cut into the model's words with no n-gram missing."""
        text = self._spaced(key)
        # Each path has its place in the text, its history, and the length of its next n-gram.
        paths = [(0, self._model.start, 2)]
        tried = set(paths)
        while paths:
            place, history, length = paths.pop()
            if place == len(text) and self._follow(history, "</s>", length) is not None:
                return True
            for stop in range(place, min(place + self._longest, len(text)) + 1):
                for word in self._words.get(text[place:stop], ()):
                    following = self._follow(history, word, length)
                    if following is None:
                        continue
                    path = stop, following, min(length + 1, self._model.order)
                    if path not in tried:
                        tried.add(path)
                        paths.append(path)
        return False

    def _follow(self, history: tuple[int, ...], word: str, length: int) -> tuple[int, ...] | None:
        """Returns the history after the word, or None if the model has to back off to score it."""
        _, found, following = self._model.score(history, self._model.ids[word])
        return following if found >= length else None
