"""Closed-vocabulary beam search: it writes only a lexicon's words.

A lexicon has no punctuation, so a model's marks count as blanks.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from w2v_plugin.search.beam import END, NO_WORD, Beams, BeamSettings, follow, likely_choices, peek
from w2v_plugin.search.compiled import inlined
from w2v_plugin.search.greedy import (
    LEXICON,
    Search,
    Sentence,
    Span,
    join_spans,
    run_starts,
    spoken_runs,
)
from w2v_plugin.search.lexicon import LexiconEntry, lexicon_for
from w2v_plugin.search.ngram_files import load_ngrams
from w2v_plugin.search.ngrams import Ngrams, NgramTables
from w2v_plugin.search.pieces import symbol_texts
from w2v_plugin.search.spelling import check_spelt
from w2v_plugin.search.top_symbols import merged
from w2v_plugin.search.trie import NO_NODE, ROOT, Arcs, Trie, child
from w2v_plugin.text.vocabulary import Vocabulary

_SYMBOLS_TRIED = 100  # in each frame, the likeliest first
_SCORE_MARGIN = 50.0  # a hypothesis so far behind the best is dropped
_HOMOPHONES = 6  # the likeliest words with one spelling
_UNFINISHED = -1e9  # the score of ending a sentence inside a word


class LexiconTables(NamedTuple):
    """A lexicon with its language model, as the beam search takes it."""

    ngrams: NgramTables
    end: int  # the number of </s>
    arcs: Arcs  # of the spellings
    ahead: np.ndarray  # each node's credit: the score of its likeliest word
    first_entries: np.ndarray  # of those that each node spells whole
    words: np.ndarray  # each entry's number in the language model
    separator: int  # which may come between words for nothing; else the blank
    forks: int

    @inlined
    def moves(self, found: np.ndarray, first: int, symbol: int) -> int:
        """Goes on in a spelling, and ends each word that is then whole. See `beam._moves`."""
        own = found[first]
        if symbol == END:
            own.gain += peek(self.ngrams, own, self.end)
            own.score += _UNFINISHED * (own.node != ROOT)
            return 1
        node = child(self.arcs, own.node, symbol)
        if node == NO_NODE:
            return int(own.node == ROOT and symbol == self.separator)
        own.gain -= self.ahead[own.node]
        entries = range(self.first_entries[node], self.first_entries[node + 1])
        ways = len(entries) + (self.arcs.first[node] < self.arcs.first[node + 1])
        for row in range(first + 1, first + ways):
            found[row] = own
        for entry in entries:
            own = found[first + entry - entries.start]
            own.gain += follow(self.ngrams, own, self.words[entry])
            own.node, own.words, own.entry = ROOT, 1, entry
        if ways > len(entries):
            own = found[first + len(entries)]
            own.node, own.gain = node, own.gain + self.ahead[node]
        return ways


def _tables(
    entries: list[LexiconEntry], ngrams: Ngrams, separator: int
) -> tuple[LexiconTables, list[str]]:
    """Returns the tables, and the text of each of their entries."""
    entries = list({(x.word, x.spelling): x for x in entries}.values())
    spellings = [entry.spelling for entry in entries]
    trie = Trie(np.fromiter(chain(*spellings), np.int32), list(map(len, spellings)))
    words = np.array([ngrams.ids.get(entry.word, 0) for entry in entries])
    scores = ngrams.unigrams[words].astype(np.float64)
    ahead = trie.gathered(scores, np.maximum, -np.inf)
    ahead[ROOT] = 0
    order = np.lexsort((-scores, trie.ends))
    ranks = np.arange(len(order)) - np.searchsorted(trie.ends[order], trie.ends[order])
    order = order[ranks < _HOMOPHONES]
    first_entries = np.searchsorted(trie.ends[order], np.arange(len(trie) + 1))
    forks = int(np.diff(first_entries).max()) + 1
    fields = trie.arcs, ahead, first_entries, words[order], separator, forks
    texts = [entries[index].text for index in order.tolist()]
    return LexiconTables(ngrams.tables, ngrams.ids["</s>"], *fields), texts


class LexiconSearch(Search):
    """Finds the words with the highest

        ln P(best path) + weight * log10 P_lm(words) + word_score * len(words).

    The scale is flashlight's, so weights that were tuned with fairseq carry over.
    """

    tuning_steps = ((1.0, 2.0, 0.0), (0.5, 1.0, 0.0), (0.25, 0.5, 0.0))

    def __init__(
        self,
        vocabulary: Vocabulary,
        lm: Path,
        beam: int = LEXICON.beam,
        weight: float = LEXICON.weight,
        word_score: float = LEXICON.word_score,
        lexicon: Path | None = None,
        encoding: str | None = None,
    ) -> None:
        super().__init__(vocabulary, beam, weight, word_score)
        self.ngrams = ngrams = load_ngrams(Path(lm))
        entries = lexicon_for(ngrams.words, vocabulary, lexicon, encoding)
        texts = {entry.word: entry.text for entry in entries}
        check_spelt([] if lexicon else ngrams.words, texts, Path(lexicon or lm))
        self.known_words = frozenset(text.strip() for text in texts.values())
        self.joins_words = not all(text.endswith(" ") for text in texts.values())
        bar = None if vocabulary.post_process == "sentencepiece" else vocabulary.bar
        self._separator = vocabulary.blank if bar is None else bar
        self._tables, self._texts = _tables(entries, ngrams, self._separator)
        self._targets = None  # of each symbol's probability
        if self.variants:
            is_silent = self.variants.is_silent.copy()
            is_silent[[x for entry in entries for x in entry.spelling]] = False
            self._targets = np.where(is_silent, vocabulary.blank, np.arange(len(vocabulary)))

    def _search(self, log_probs: np.ndarray, margins: bool) -> Sentence:
        """Finds the words, with no `prior`: this language model has no score for a new word."""
        if self._targets is not None:
            log_probs = merged(log_probs, self._targets)
        # Many models leave out the separator after the last word. One more frame offers it.
        log_probs = np.pad(log_probs, [(0, 1), (0, 0)], constant_values=-np.inf)
        log_probs[-1, [self.vocabulary.blank, self._separator]] = 0
        settings = BeamSettings.of(self, self.beam, _SCORE_MARGIN)
        steps, frames = likely_choices(log_probs, _SYMBOLS_TRIED, settings)
        best = Beams(self._tables, self.ngrams, steps, settings).best[:-1]
        path, ends = np.full(len(log_probs), settings.blank), np.full(len(log_probs), NO_WORD)
        path[frames], ends[frames] = best["symbol"], best["entry"]
        return Sentence(list(_joined(self._entries(path, ends, log_probs))), path[:-1])

    def _entries(self, path: np.ndarray, ends: np.ndarray, log_probs: np.ndarray) -> Iterator[Span]:
        """Yields the language model's words, with a space where the path has one.

        `ends` has each word's entry in the frame at which its last symbol begins.
        """
        blank, texts = self.vocabulary.blank, symbol_texts(self.vocabulary)
        bounds = np.append(run_starts(path), len(path))
        lasts = np.flatnonzero(ends != NO_WORD)
        stops = bounds[np.searchsorted(bounds, lasts, "right")]
        separators = (path == self._separator) & (path != blank)
        path = np.where(separators, blank, path)
        scores, start = log_probs[np.arange(len(path)), path], 0
        for entry, stop in zip(ends[lasts].tolist(), stops.tolist(), strict=True):
            runs = list(spoken_runs(path[start:stop], scores[start:stop], self.vocabulary))
            first, last = (runs[0][1], runs[-1][2]) if runs else (0, 0)
            confidence = min((run[3] for run in runs), default=0.0)
            begins_word = bool(runs) and texts[runs[0][0]].startswith(" ")
            space = " " * bool(begins_word or separators[start : start + first].any())
            yield Span(space + self._texts[entry], start + first, start + last, confidence)
            start = stop


def _joined(entries: Iterable[Span]) -> Iterator[Span]:
    """Joins the entries that no space parts."""
    parts: list[Span] = []
    for text, first, last, confidence, _ in entries:
        if text.startswith(" ") and parts:
            yield join_spans(parts)
            parts = []
        if text.strip():
            parts.append(Span(text.strip(), first, last, confidence))
        if text.endswith(" ") and parts:
            yield join_spans(parts) if parts[1:] else parts[0]
            parts = []
    if parts:
        yield join_spans(parts)
