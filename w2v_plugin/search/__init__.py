"""From a network's output to words: greedy and beam search, hot words and n-gram models.

`SearchOptions` builds the search that a user asks for.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from w2v_plugin.errors import InputError
from w2v_plugin.search.greedy import HOT_WORD_SCORE, OPEN, GreedySearch, Search
from w2v_plugin.search.hot_words import HotWords
from w2v_plugin.text.vocabulary import SPACED, Vocabulary


@dataclass(frozen=True)
class SearchOptions:
    """What a user asks of the search. None stands for the default."""

    lm: str | os.PathLike | None = None
    lexicon: str | os.PathLike | None = None
    beam: int | None = None
    weight: float | None = None
    word_score: float | None = None
    open_vocabulary: bool | None = None
    hot_words: Sequence[str] = ()
    hot_word_score: float | None = None
    encoding: str | None = None  # of the lexicon
    new_word_score: float | None = None

    def __post_init__(self) -> None:
        settings = self.lexicon, self.weight, self.word_score, None if self.hot_words else self.beam
        if self.lm is None and any(x is not None for x in settings):
            raise InputError(
                "The lexicon, beam, LM weight and word score apply only to a language model. "
                "Give one, or leave them out."
            )
        if self.open_vocabulary and self.lm is None and not self.hot_words:
            raise InputError(
                "The open-vocabulary search needs a language model, which `w2v lm` builds. "
                "Without one, any word can be written already."
            )
        if self.open_vocabulary and self.lexicon is not None:
            raise InputError(
                "A lexicon limits the words, and the open-vocabulary search writes any. "
                "Leave one of the two out."
            )
        if self.new_word_score is not None and (self.lm is None or not self.is_open):
            raise InputError(
                "The new word score is for words that a language model lacks, which only the open "
                "search writes. Use that search, or leave the score out."
            )
        if self.encoding is not None and self.lexicon is None:
            raise InputError(
                "The encoding is that of a lexicon or alphabet file. Give one, or leave it out."
            )
        if self.hot_word_score is not None and not self.hot_words:
            raise InputError("The hot word score needs hot words. Give some, or leave it out.")

    @property
    def is_open(self) -> bool:
        """Whether a language model's search may write words that the model lacks."""
        return self.lexicon is None if self.open_vocabulary is None else self.open_vocabulary

    def search(self, vocabulary: Vocabulary) -> Search | None:
        """Builds the search, or returns None if the greedy path is all that is asked for."""
        names = "beam", "weight", "word_score", "new_word_score"
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        search: Search
        if self.lm is None:
            if not self.hot_words:
                return None
            search = GreedySearch(vocabulary, **given)
        else:
            search = self._beam_search(vocabulary, Path(self.lm), given)
        if self.hot_words:
            hot_words = self._hot_words(vocabulary)
            search.second_pass, search.hot_words = hot_words.write_into, hot_words.words
        return search

    def _beam_search(self, vocabulary: Vocabulary, lm: Path, given: dict[str, Any]) -> Search:
        try:  # these import Numba, which nothing else should wait for
            from w2v_plugin.search.closed_search import LexiconSearch
            from w2v_plugin.search.open_search import OpenSearch
        except ImportError as error:
            raise InputError(
                f"A language model needs Numba, which cannot be imported ({error}). Run "
                "`uv pip install numba`, or do without: `transcribe` and `evaluate` take --no-lm."
            ) from None
        if self.is_open:
            return OpenSearch(vocabulary, lm, **given)
        lexicon = None if self.lexicon is None else Path(self.lexicon)
        return LexiconSearch(vocabulary, lm, lexicon=lexicon, encoding=self.encoding, **given)

    def _hot_words(self, vocabulary: Vocabulary) -> HotWords:
        if self.lexicon is not None and vocabulary.post_process in SPACED:
            raise InputError(
                "Hot words are spelt in the model's symbols, which are phones or whole words "
                "here. Add them to the lexicon and the language model instead."
            )
        score = HOT_WORD_SCORE if self.hot_word_score is None else self.hot_word_score
        return HotWords(self.hot_words, vocabulary, score, self.beam or OPEN.beam)
