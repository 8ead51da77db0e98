"""Beam search that writes only a lexicon's words, on flashlight's decoder."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from w2v_plugin.decode.greedy import joined, run_starts, spoken_runs
from w2v_plugin.decode.search import lexicon as lexicons
from w2v_plugin.decode.search.base import LEXICON, Search, Sentence
from w2v_plugin.decode.transcript import Span
from w2v_plugin.ngram.files import lm_extra, open_lm
from w2v_plugin.text.vocabulary import UNKNOWN, Vocabulary

_SYMBOLS_TRIED = 100  # in each frame, the likeliest first
_SCORE_MARGIN = 50.0  # a hypothesis so far behind the best is dropped
_HOMOPHONES = 6  # flashlight's limit on words with one spelling


class LexiconSearch(Search):
    """Finds the words with the highest

        ln P(best path) + weight * log10 P_lm(words) + word_score * len(words).

    The scale is flashlight's, so weights that were tuned with fairseq carry over.
    """

    tuning_steps = ((1.0, 2.0), (0.5, 1.0), (0.25, 0.5))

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
        with lm_extra():
            from flashlight.lib.text.decoder import SmearingMode, Trie
            from flashlight.lib.text.decoder.kenlm import KenLM
            from flashlight.lib.text.dictionary import Dictionary

        def load(file: Path, words: list[str]) -> tuple[Any, list[lexicons.Entry], list[str]]:
            entries = _entries(words, vocabulary, lexicon, encoding)
            names = list(dict.fromkeys([*(entry.word for entry in entries), UNKNOWN]))
            return KenLM(str(file), Dictionary(names)), entries, names

        (self._lm, entries, names), words = open_lm(Path(lm), load)
        texts = {entry.word: entry.text for entry in entries}
        lexicons.check_spelt([] if lexicon else words, texts, Path(lexicon or lm))
        ids = {word: index for index, word in enumerate(names)}
        self._texts, self._unknown = list(texts.values()), ids[UNKNOWN]
        self.known_words = frozenset(text.strip() for text in self._texts)
        self.joins_words = not all(text.endswith(" ") for text in self._texts)
        self._separator = vocabulary.bar
        # The decoder lets its silence pass between words for nothing, so no word may be spelt so.
        spelt_so = " " in self._texts
        self._silence = vocabulary.blank if self._separator is None or spelt_so else self._separator

        # An unfinished word is credited with the score of its likeliest ending.
        start = self._lm.start(False)
        scores = [self._lm.score(start, index)[1] for index in range(len(self._texts))]
        self._trie = Trie(len(self.vocabulary), self._silence)
        spelt: dict[tuple[int, ...], int] = {}
        for word, _, spelling in sorted(dict.fromkeys(entries), key=lambda e: -scores[ids[e.word]]):
            spelt[spelling] = spelt.get(spelling, 0) + 1
            if spelt[spelling] <= _HOMOPHONES:
                self._trie.insert(list(spelling), ids[word], scores[ids[word]])
        self._trie.smear(SmearingMode.MAX)

    def _search(self, log_probs: np.ndarray) -> Sentence:
        # This language model has no score for a new word, so a hot word is judged by sound alone.
        return Sentence(list(self._words(log_probs)), log_probs.argmax(1))

    def _words(self, log_probs: np.ndarray) -> Iterator[Span]:
        frames = len(log_probs)
        starts = np.arange(frames)
        if self.joins_words:
            # The decoder cannot repeat a word's last symbol, so a symbol's run becomes one frame.
            best = log_probs.argmax(1)
            starts = np.union1d(run_starts(best), np.flatnonzero(best == self.vocabulary.blank))
            log_probs = np.add.reduceat(log_probs, starts) / np.diff(starts, append=frames)[:, None]
        bounds = [*starts.tolist(), frames]
        parts: list[Span] = []
        for text, first, last, confidence, _ in self._decode(log_probs):
            if text.startswith(" ") and parts:
                yield joined(parts)
                parts = []
            if text.strip():
                parts.append(Span(text.strip(), bounds[first], bounds[last], confidence))
            if text.endswith(" ") and parts:
                yield joined(parts) if parts[1:] else parts[0]
                parts = []
        if parts:
            yield joined(parts)

    def _decode(self, log_probs: np.ndarray) -> Iterator[Span]:
        """The language model's words. Their texts have a space where the path has a separator."""
        from flashlight.lib.text.decoder import CriterionType, LexiconDecoder, LexiconDecoderOptions

        frames, symbols = log_probs.shape
        blank = self.vocabulary.blank
        # Every spelling ends with the separator, which many models leave out after the last
        # word. One more frame offers it for nothing.
        emissions = np.full((frames + 1, symbols), -1e4, dtype=np.float32)
        emissions[:frames] = log_probs
        emissions[frames, [blank, self._silence]] = 0
        options = LexiconDecoderOptions(
            beam_size=self.beam,
            beam_size_token=min(symbols, _SYMBOLS_TRIED),
            beam_threshold=_SCORE_MARGIN,
            lm_weight=self.weight,
            word_score=self.word_score,
            unk_score=-math.inf,
            sil_score=0.0,
            log_add=False,
            criterion_type=CriterionType.CTC,
        )
        decoder = LexiconDecoder(
            options, self._trie, self._lm, self._silence, blank, self._unknown, [], False
        )
        best = decoder.decode(emissions.ctypes.data, frames + 1, symbols)[0]
        # The result starts one entry before the first frame, and marks where each word ends.
        path = np.array(best.tokens[1 : frames + 1], dtype=np.int64)
        separators = path == self._separator
        path[separators] = blank
        scores = emissions[np.arange(len(path)), path]
        start = 0
        for stop, word in enumerate(best.words):
            if word >= 0:
                runs = list(spoken_runs(path[start:stop], scores[start:stop], self.vocabulary))
                first, last = (runs[0][1], runs[-1][2]) if runs else (0, 0)
                confidence = min((run[3] for run in runs), default=0.0)
                space = " " * bool(separators[start : start + first].any())
                yield Span(space + self._texts[word], start + first, start + last, confidence)
                start = stop


def _entries(
    words: list[str], vocabulary: Vocabulary, lexicon: Path | None, encoding: str | None
) -> list[lexicons.Entry]:
    if lexicon is not None:
        return lexicons.read_lexicon(Path(lexicon), words, vocabulary, encoding)
    if units := lexicons.units_of(words, vocabulary):
        return lexicons.unit_lexicon(units, vocabulary)
    return lexicons.generate_lexicon(words, vocabulary)
