"""Open-vocabulary beam search: a word that the language model lacks is spelled out."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from w2v_plugin.search.beam import Beams, BeamSettings, Choices, likely_choices
from w2v_plugin.search.confidence import word_margins
from w2v_plugin.search.greedy import OPEN, SYMBOLS_TRIED, Search, Sentence, beam_threshold
from w2v_plugin.search.open_lm import OpenVocabularyLm
from w2v_plugin.search.pieces import symbol_texts
from w2v_plugin.search.spelling import Alphabet
from w2v_plugin.text.vocabulary import Vocabulary

_WIDENING = 0.5  # four times as much took three times as long at beam 100, for no fewer errors
_READINGS = 64  # of a known text, which has several where no space parts its words


class OpenSearch(Search):
    """Finds the path with the highest

        ln P(path) + weight * log10 (P_lm(words) / P_letters(words)) + word_score * len(words)
        + new_word_score * new letters.

    A word's letters are new from where it leaves all known words, and one that stops short of a
    known word has one. A score for whole new words would pay the search to run them together.

    A sentence that the language model does not suit is read greedily.
    """

    tuning_steps = ((0.5, 2.0, 2.0), (0.5, 1.0, 1.0), (0.25, 0.5, 0.0))

    def __init__(
        self,
        vocabulary: Vocabulary,
        lm: Path,
        beam: int = OPEN.beam,
        weight: float = OPEN.weight,
        word_score: float = OPEN.word_score,
        new_word_score: float = 0.0,
    ) -> None:
        super().__init__(vocabulary, beam, weight, word_score, new_word_score)
        self._lm = OpenVocabularyLm(Path(lm), vocabulary)
        self.known_words, self.joins_words = self._lm.known_words, self._lm.joins_words
        self.ngrams = self._lm.ngrams
        self._texts, self._alphabet = symbol_texts(vocabulary), Alphabet(vocabulary)

    def knows(self, word: str) -> bool:
        return self._lm.knows(word) or super().knows(word)

    def _search(self, log_probs: np.ndarray, margins: bool) -> Sentence:
        settings = BeamSettings.of(self, self.beam, beam_threshold(self.beam, _WIDENING))
        steps, frames = likely_choices(log_probs, SYMBOLS_TRIED, settings)
        beams = Beams(self._lm.tables, self.ngrams, steps, settings)
        path = np.full(len(log_probs), settings.blank)
        path[frames] = symbols = beams.best["symbol"][:-1]
        words = self._read(path, log_probs).words
        if not self._lm.suits([word.text for word in words], beams.best["gains"][-1]):
            return self._read(log_probs.argmax(1), log_probs)
        if not margins:
            return Sentence(words, path, self._prior)
        rivals = beams.rivals()
        leads = word_margins(symbols.tolist(), rivals, self._texts, settings.blank, self.variants)
        # Only bytes that spell a space can make more words than leads.
        return Sentence(words, path, self._prior, dict(zip(words, leads, strict=False)))

    def _prior(self, text: str) -> float:
        """Returns all of a text's score but that of its path."""
        settings = BeamSettings.of(self, _READINGS, math.inf)
        steps = Choices.spelling(self._alphabet.spell_words(text.split()), settings.blank)
        return float(Beams(self._lm.tables, self.ngrams, steps, settings).best["score"][-1])
