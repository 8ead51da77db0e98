"""Finds the scored sentences that are also in the training text or in the language model.

A model can know such a sentence by heart, so its errors there say little about new speech.
Sentences are compared by their words, without case or punctuation.

An n-gram model keeps no sentences. It counts as holding one if it lists every n-gram of it, from
<s> to </s>, at the highest order that fits. An unpruned model does so for each line of its text.
A pruned one may not, and one of any size may do so for a sentence that it was never given, if
other lines hold all of its n-grams.
"""

from __future__ import annotations

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import regex

from w2v_plugin.corpus.split import Split
from w2v_plugin.decode.search.base import Search
from w2v_plugin.decode.search.lexicon import units_of
from w2v_plugin.ngram.files import Ngrams, load_ngrams
from w2v_plugin.text.labels import Labels
from w2v_plugin.text.vocabulary import (
    UNSPACED_SCRIPT,
    Vocabulary,
    are_phones,
    post_process_of_labels,
    written,
)

_NOT_OF_A_WORD = regex.compile(r"[^\p{L}\p{M}\p{N} ]+")
# With fewer possible n-grams of letters or phones than this, a model lists nearly all that occur.
_FEWEST_NGRAMS = 5_000_000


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
    lm: str | os.PathLike | None,
    search: Search | None,
) -> dict[str, Overlap]:
    """Compares each split with the label files in `training` and with the search's model, `lm`."""
    if not splits:
        return {}
    keys = {}
    for split in splits:
        lines = map(split.symbols, range(len(split)))
        keys[split.name] = list(_keys(lines, split.alphabet, split.label_kind, vocabulary))
    scored = {key for own in keys.values() for key in own if key}
    trained = held = None
    if training:
        trained = {key for path in training for key in _read(path, vocabulary) if key in scored}
    if lm and search:
        # The closed search's copy of the model does not tell which n-gram gave a score.
        finder = _SentenceFinder(search.ngrams or load_ngrams(Path(lm)), vocabulary)
        if finder.tells_sentences_apart(are_phones(vocabulary, splits[0].label_kind)):
            held = set(filter(finder.holds, scored))

    def rows(own: list[str], seen: set[str] | None) -> frozenset[int] | None:
        return None if seen is None else frozenset(n for n, key in enumerate(own) if key in seen)

    return {name: Overlap(rows(x, trained), rows(x, held)) for name, x in keys.items()}


def _read(path: Path, vocabulary: Vocabulary) -> Iterator[str]:
    labels = Labels(path, None)
    lines = map(labels.symbols, range(len(labels.counts)))
    return _keys(lines, list(labels.frequencies), path.suffix[1:], vocabulary)


def _keys(
    lines: Iterable[list[str]], alphabet: list[str], kind: str, vocabulary: Vocabulary
) -> Iterator[str]:
    """Yields the key of each line of labels."""
    post_process = post_process_of_labels(alphabet, kind, vocabulary)
    texts = {symbol: written(symbol, post_process) for symbol in alphabet}
    return (_key("".join(map(texts.__getitem__, symbols))) for symbols in lines)


def _key(text: str) -> str:
    """Returns the words in one case, each followed by a space. A Chinese character is a word."""
    if not text.isascii():
        # By way of upper case, and with no dot on an i, Turkish folds as other languages do.
        text = unicodedata.normalize("NFKC", text).upper().replace("İ", "I")
        text = UNSPACED_SCRIPT.sub(r" \g<0> ", text)
    words = _NOT_OF_A_WORD.sub(" ", text.casefold()).split()
    return " ".join([*words, ""])


class _SentenceFinder:
    def __init__(self, ngrams: Ngrams, vocabulary: Vocabulary) -> None:
        import kenlm

        self._model, words = ngrams
        self._new_state, self._size = kenlm.State, len(words)
        self._units = units_of(words, vocabulary)
        self._words: dict[str, list[str]] = defaultdict(list)  # by key, which is "" for a comma
        for word in words:
            self._words[self._spaced(_key(self._units.get(word, word)))].append(word)
        self._longest = max(map(len, self._words))

    def _spaced(self, key: str) -> str:
        """Drops the spaces for a model of letters or pieces, each of which marks them its way."""
        return key.replace(" ", "") if self._units else key

    def tells_sentences_apart(self, phones: bool) -> bool:
        return not (self._units or phones) or self._size**self._model.order >= _FEWEST_NGRAMS

    def holds(self, key: str) -> bool:
        """Whether the sentence can be cut into the model's words so that no n-gram is missing."""
        text, start = self._spaced(key), self._new_state()
        self._model.BeginSentenceWrite(start)
        # Each path has its place in the text, KenLM's state, and the length of its next n-gram.
        paths = [(0, start, 2)]
        tried = set(paths)
        while paths:
            place, state, length = paths.pop()
            if place == len(text) and self._follow(state, "</s>", length) is not None:
                return True
            for stop in range(place, min(place + self._longest, len(text)) + 1):
                for word in self._words.get(text[place:stop], ()):
                    following = self._follow(state, word, length)
                    path = stop, following, min(length + 1, self._model.order)
                    if following is not None and path not in tried:
                        tried.add(path)
                        paths.append(path)
        return False

    def _follow(self, state: Any, word: str, length: int) -> Any:
        """Returns the state after the word, or None if the model has to back off to score it."""
        following = self._new_state()
        score = self._model.BaseFullScore(state, word, following)
        return following if score.ngram_length >= length else None
