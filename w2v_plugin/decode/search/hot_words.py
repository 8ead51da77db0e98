"""Rewards a search for spelling names and terms that the user expects."""

from __future__ import annotations

import math
from collections.abc import Sequence

from w2v_plugin.corpus.spacing import UNSPACED_SCRIPT
from w2v_plugin.corpus.vocabulary import Vocabulary
from w2v_plugin.decode.typed import Alphabet
from w2v_plugin.errors import InputError


class HotWords:
    """Each letter earns its score at once, and loses it again if the phrase is not finished.

    A state is the longest end of the text that a phrase starts with. A phrase has a space at each
    end, so that it is not found inside a word, except in a script without spaces.
    """

    def __init__(self, phrases: Sequence[str], vocabulary: Vocabulary, score: float) -> None:
        if not 0 <= score < math.inf:
            raise InputError(f"The hot word score is {score}. It must be finite, and 0 or more.")
        self._score = score
        # A word is too short to show which i its language has.
        alphabets = [Alphabet(vocabulary, turkish_i) for turkish_i in (False, True)]
        self._phrases = {form for phrase in phrases for form in _forms(phrase, alphabets)}
        self.words = {word for phrase in self._phrases for word in phrase.split()}
        self._credit = {"": 0}  # by state: its letters that no finished phrase has paid for
        for phrase in self._phrases:
            paid = 0
            for size in range(1, len(phrase) + 1):
                start = phrase[:size]
                paid = _letters(start) if start in self._phrases else paid
                self._credit[start] = _letters(start) - paid

    def __bool__(self) -> bool:
        return bool(self._phrases)

    def after(self, state: str, text: str) -> tuple[str, float]:
        """The state after this text, and the score that the text adds."""
        if not self._phrases:
            return state, 0.0
        earned = -self._credit.get(state, 0)
        for letter in text:
            if letter == " " and state.endswith(" "):
                continue
            ends = [(state + letter)[start:] for start in range(len(state) + 2)]
            if finished := next((end for end in ends if end in self._phrases), None):
                before = finished[:-1]  # a shorter phrase within it has been paid for
                earned += _letters(finished) - _letters(before) + self._credit[before]
            state = next(end for end in ends if end in self._credit)
        return state, self._score * (earned + self._credit.get(state, 0))

    def at_end(self, state: str) -> float:
        state, score = self.after(state, " ")
        return score - self._score * self._credit.get(state, 0)


def _letters(text: str) -> int:
    return len(text) - text.count(" ")


def _forms(phrase: str, alphabets: Sequence[Alphabet]) -> list[str]:
    alphabet, texts = alphabets[0], [alphabet.write(phrase) for alphabet in alphabets]
    if not (writable := [text for text in texts if text and alphabet.can_write(text)]):
        foreign = [letter for letter in texts[0] if not alphabet.can_write(letter)]
        cause = f"the model has no {foreign[0]!r}" if foreign else "it has no letters"
        raise InputError(
            f"The hot word {phrase!r} cannot be written: {cause}. Spell it as it is spoken, in "
            "the model's letters."
        )
    return [_space_by(text[0]) + text + _space_by(text[-1]) for text in writable]


def _space_by(letter: str) -> str:
    return "" if UNSPACED_SCRIPT.match(letter) else " "
