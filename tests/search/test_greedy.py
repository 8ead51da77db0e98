from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from w2v_plugin.search.greedy import collapse, path_words
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, Vocabulary

UNITS = {
    "letter": ("|", "a", "b", "ch"),
    "wordpiece": ("_a", "b", "_", "c_"),
    "sentencepiece": ("▁", "▁ab", "c", "d"),
    "_EOW": ("a_EOW", "b", "_EOW", "c"),
    "subword_nmt": ("a@@", "b", "cd@@", "e"),
    "silence": ("<SIL>", "AH", "B", "K"),
    "none": ("AH", "B", "K", "|"),
}
paths = st.lists(st.integers(0, 7), max_size=30).map(lambda p: np.array(p, dtype=np.int64))


@settings(derandomize=True)
@given(paths, st.integers(0, 7))
def test_collapse_merges_repeats_before_it_drops_blanks(path, blank):
    assert collapse(path, blank) == [key for key, _ in groupby(path.tolist()) if key != blank]


@pytest.mark.parametrize("post_process", UNITS)
@settings(derandomize=True, max_examples=60)
@given(paths)
def test_words_spell_the_text_that_validation_scores(post_process, path):
    vocabulary = Vocabulary((*FAIRSEQ_SPECIALS, *UNITS[post_process]), 0, post_process)
    words = path_words(path, np.zeros(len(path)), vocabulary)
    assert " ".join(word.text for word in words) == vocabulary.text(collapse(path, 0))
    edges = [edge for word in words for edge in (word.start, word.stop)]
    assert edges == sorted(edges)


def test_a_word_spans_its_letters_and_is_as_sure_as_the_weakest():
    vocabulary = Vocabulary(("<s>", "|", "a", "b"))
    path = np.array([0, 2, 2, 0, 3, 0, 1, 1, 3, 0])
    chances = np.array([0.3, 0.5, 0.8, 0.3, 0.9, 0.3, 0.3, 0.3, 0.6, 0.3])
    assert [word[:4] for word in path_words(path, np.log(chances), vocabulary)] == [
        ("ab", 1, 5, pytest.approx(0.8)),
        ("b", 8, 9, pytest.approx(0.6)),
    ]
