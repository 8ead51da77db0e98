"""The searches on word pieces with capitals, punctuation and bytes."""

import numpy as np
import pytest

from tests.data.test_pieces import corpus_of
from tests.decode.ngrams import write_arpa
from tests.decode.pieces import CASED, SYMBOLS, TOKENIZER, decoded, hear
from w2v_plugin.search import SearchOptions
from w2v_plugin.search.greedy import GreedySearch
from w2v_plugin.search.spelling import Alphabet
from w2v_plugin.search.top_symbols import expanded, for_search
from w2v_plugin.text.pieces import learn_pieces
from w2v_plugin.text.vocabulary import Vocabulary


@pytest.fixture
def words(tmp_path):
    def write(*words):
        return write_arpa(tmp_path / "words.arpa", dict.fromkeys(words, -1))

    return write


def text_of(sketch, **options):
    return SearchOptions(**options).search(CASED).text(hear(sketch))


@pytest.mark.parametrize("seed", range(5))
def test_greedy_words_are_the_tokenizers_text(seed):
    draw = np.random.default_rng(seed)
    path = draw.choice([*range(len(SYMBOLS)), *[2, 3] * 10], 300)
    assert GreedySearch(CASED).text(np.eye(len(SYMBOLS))[path]) == decoded(path)


def test_a_word_is_spelt_by_the_tokenizer_and_not_by_its_longest_piece():
    spelt = [SYMBOLS[x] for x in Alphabet(CASED).spell("cabař")]
    assert spelt == TOKENIZER.encode("cabař").tokens == ["▁ca", "ba", "<0xC5>", "<0x99>"]


@pytest.mark.parametrize("case", [str.lower, str.upper])
@pytest.mark.parametrize(
    ("sketch", "expected"),
    [
        ("▁Ca c/b , ▁A b .", "Cab, Ab."),
        ("▁a b - ▁ca c/b", "ab- cab"),
        ("▁A <0xC5> _ <0xA1>/<0x99> .", "Ař."),
        ("▁b - c/a", "b-a"),
    ],
)
def test_a_language_model_knows_words_in_any_case_and_with_marks(words, case, sketch, expected):
    lm = words(*map(case, ["cab", "ab", "ař", "b-a", "c"]))
    assert decoded(hear(sketch).argmax(1)) != expected == text_of(sketch, lm=lm)


def test_a_language_model_that_has_capitals_chooses_them(words):
    assert text_of("▁ca/▁Ca b ▁A/▁a b", lm=words("Cab", "ab", "b")) == "Cab ab"


def test_words_that_are_also_pieces_make_no_model_of_pieces(words):
    assert text_of("▁b c/a", lm=words("ba", "a", "c")) == "ba"


def test_the_closed_search_spells_its_own_lexicon(words):
    search = SearchOptions(words("cab", "ab", "ař"), open_vocabulary=False).search(CASED)
    found = search.words(hear("▁Ca ▁Ca c/b _ , ▁cab ▁cab _ ▁cab ▁a <0xC5> <0x99> ."))
    assert [x[:3] for x in found] == [("cab", 0, 3), ("cab", 5, 7), ("cab", 8, 9), ("ař", 9, 12)]


def test_the_closed_search_writes_a_script_without_spaces_as_the_model_does(words):
    dictionary, clips = corpus_of(["天河", "天河", "河山川", "川山川"])
    pieces = learn_pieces(clips.lines, dictionary, 30)
    search = SearchOptions(words("天河", "山川"), open_vocabulary=False).search(pieces)
    assert search.text(hear("▁天河 山川 _ 山川 ▁天河 _ ▁ 山川", pieces)) == "天河山川山川 天河 山川"


def test_the_capitals_of_a_letter_model_are_letters_to_the_language_model(words):
    letters = Vocabulary(("<s>", "|", *"abcA"))
    search = SearchOptions(words("ab", "b", "c")).search(letters)
    assert search.text(hear("A/a b |", letters)) == "ab"


@pytest.mark.parametrize(
    ("sketch", "phrase", "expected"),
    [
        ("▁a ▁Ca c/b , ▁b", "cab", "a Cab, b"),
        ("▁a ▁ca c/b . ▁b", "CAB!", "a cab. b"),
        ("▁Ca b , ▁b c/a", "cab ba", "Cab, ba"),
        ("▁A <0xC5> <0xA1>/<0x99> b", "ařb", "Ařb"),
        ("▁Ca b a ,", "cab", "Caba,"),
    ],
)
def test_a_hot_word_keeps_the_models_capitals_and_marks(sketch, phrase, expected):
    assert text_of(sketch, hot_words=[phrase]) == expected


def test_doubt_about_case_or_a_mark_is_none_about_the_word():
    found = GreedySearch(CASED).rated_words(hear("▁Ca/▁ca b _ ,/. _ ▁a _/, ▁b ▁ca c/b"))
    assert [x.confidence > 0.99 for x in found] == [True, True, True, False]


@pytest.mark.parametrize("options", [{}, {"open_vocabulary": False}, {"hot_words": ["cab"]}])
def test_thinned_frames_give_the_same_words(words, options):
    many = Vocabulary(("<s>", "|", *"abc", *map(chr, range(0x100, 0x500))))
    draw = np.random.default_rng(0)
    logits = draw.normal(0, 3, (900, len(many))) + 15 * (np.arange(len(many)) < 5)
    log_probs = (logits - np.logaddexp.reduce(logits, 1, keepdims=True)).astype("f4")
    search = SearchOptions(words("a", "ab", "ca", "b"), **options).search(many)
    search.steps, thinned = 4, for_search(log_probs)
    assert thinned.nbytes < log_probs.nbytes / 4
    assert (expanded(thinned, len(many)).argmax(1) == log_probs.argmax(1)).all()
    assert [x[:3] for x in search.words(thinned)] == [x[:3] for x in search.words(log_probs)] != []
