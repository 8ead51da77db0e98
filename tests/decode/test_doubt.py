"""How strongly a model disbelieves a label, for each kind of alphabet."""

import math

import pytest

from tests.decode.ngrams import LETTERS, hear
from w2v_plugin.corpus.vocabulary import Vocabulary
from w2v_plugin.decode.doubt import doubt
from w2v_plugin.decode.typed import Alphabet

PIECES = Vocabulary(("<s>", "▁un", "do", "▁und", "o"), post_process="sentencepiece")
PHONES = Vocabulary(("<s>", "|", "sh", "ih", "p"), post_process="none")


@pytest.mark.parametrize(
    ("vocabulary", "frames", "text", "symbols", "expected"),
    [
        (LETTERS, "a b | c", "AB C", "A B | C |", 0),
        (LETTERS, "a b | c |", "ab c", "ab c", 0),
        (LETTERS, "a bc", "ac", "a c", math.log(0.6 / 0.4) / 2),
        (LETTERS, "a b", "abc", "a b c |", math.inf),
        (PIECES, "a b", "undo", "▁un do", 0),
        (PIECES, "a b", "undo", "▁und o", 12),
        (PHONES, "a | b c |", "sh ih p", "sh ih p", 0),
        (PHONES, "a | b c |", "sh ih p", "sh | ih p |", 0),
    ],
)
def test_doubt(vocabulary, frames, text, symbols, expected):
    log_probs = hear(frames, Vocabulary(("<s>", *"abcd")) if vocabulary is PIECES else LETTERS)
    found = doubt(log_probs, text, symbols.split(), Alphabet(vocabulary))
    assert found == pytest.approx(expected, abs=1e-3)
