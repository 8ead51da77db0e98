from itertools import groupby, product
from pathlib import Path

import numpy as np
import pytest

from tests.decode.ngrams import LETTERS, hear, write_arpa
from w2v_plugin.errors import InputError
from w2v_plugin.search.closed_search import LexiconSearch
from w2v_plugin.text.vocabulary import Vocabulary

# The `arpa` fixture after KenLM 0.3.0's `build_binary probing`, `trie` and `-v`.
BINARIES = Path(__file__).with_name("binaries")


@pytest.fixture
def arpa(tmp_path):
    return write_arpa(tmp_path / "lm.arpa", {"ab": -1, "ac": -2, "b": -1.5}, {"b ac": -0.1})


@pytest.mark.parametrize(("weight", "word_score"), [(0, 0), (1, 0), (0.5, 2), (2, 5)])
def test_the_search_finds_what_trying_every_path_finds(tmp_path, weight, word_score):
    vocabulary = Vocabulary(("<s>", "|", "a", "b"))
    words = {"a": -1.1, "b": -0.9, "ab": -0.6, "aa": -1.3, "bab": -0.7}
    path = write_arpa(tmp_path / "lm.arpa", words, {"a b": -0.1, "<s> aa": -0.2, "b </s>": -0.3})
    model = pytest.importorskip("kenlm").Model(str(path))
    allowed, texts = [], []
    for frames in product(range(4), repeat=6):
        text = vocabulary.text(key for key, _ in groupby(frames))
        if set(text.split()) <= set(words):
            allowed.append(frames)
            texts.append(text)
    prior = np.array([weight * model.score(t) + word_score * len(t.split()) for t in texts])
    decoder = LexiconSearch(vocabulary, path, 1000, weight, word_score)
    for seed in range(15):
        log_probs = np.log(np.random.default_rng(seed).dirichlet(np.ones(4), size=6))
        scores = log_probs[np.arange(6), np.array(allowed)].sum(1) + prior
        assert decoder.text(log_probs) == texts[scores.argmax()]


def test_without_spaces_it_finds_the_best_of_every_path_and_every_cut(tmp_path):
    vocabulary, words = (
        Vocabulary(("<s>", *"天河山")),
        {"天": -0.8, "河山": -0.5, "天河": -0.9, "山": -1.2},
    )
    decoder = LexiconSearch(vocabulary, write_arpa(tmp_path / "lm.arpa", words), 1000, 1, 0.5)

    def prior(text):
        cuts = (words[x] + 0.5 + prior(text[len(x) :]) for x in words if text.startswith(x))
        return max(cuts, default=-np.inf) if text else 0

    paths = np.array(list(product(range(4), repeat=6)))
    texts = [vocabulary.text(key for key, _ in groupby(path)) for path in paths]
    priors = np.array(list(map(prior, texts)))
    for seed in range(15):
        log_probs = np.log(np.random.default_rng(seed).dirichlet(np.ones(4), size=6))
        assert (
            decoder.text(log_probs) == texts[(log_probs[range(6), paths].sum(1) + priors).argmax()]
        )


def test_context_overrules_a_close_call_and_words_keep_their_frames(arpa):
    log_probs = hear(". b b | . a . bc . .")
    assert LexiconSearch(LETTERS, arpa, weight=0).text(log_probs) == "b ab"
    assert [word[:4] for word in LexiconSearch(LETTERS, arpa).words(log_probs)] == [
        ("b", 1, 3, pytest.approx(1)),
        ("ac", 5, 8, pytest.approx(0.4)),
    ]


def test_no_frames_and_silence_give_no_words(arpa):
    decoder = LexiconSearch(LETTERS, arpa)
    assert decoder.text(hear("")) == decoder.text(hear(". . .")) == ""


def test_the_blank_may_be_any_symbol(arpa):
    vocabulary = Vocabulary(("a", "b", "c", "|", "[PAD]"), blank=4)
    assert LexiconSearch(vocabulary, arpa).text(hear("b . | a bc", vocabulary)) == "b ac"


def test_a_long_recording_is_searched_in_parts_without_cutting_a_word(arpa):
    words = LexiconSearch(LETTERS, arpa, beam=5).words(hear("a . . . . b | " * 1200))
    assert [word[:3] for word in words] == [("ab", 7 * i, 7 * i + 6) for i in range(1200)]


@pytest.mark.parametrize("model_case", [str.lower, str.upper])
@pytest.mark.parametrize("lm_case", [str.lower, str.upper, str.title])
def test_the_letter_case_is_matched(tmp_path, model_case, lm_case):
    vocabulary = Vocabulary(("<s>", "|", *model_case("abc")))
    path = write_arpa(tmp_path / "lm.arpa", {lm_case("ab"): -3, lm_case("ac"): -1})
    assert LexiconSearch(vocabulary, path).text(hear("a bc |")) == model_case("ac")


def test_words_outside_the_alphabet_are_counted(tmp_path, caplog):
    decoder = LexiconSearch(LETTERS, write_arpa(tmp_path / "lm.arpa", {"ab": -1, "zoo": -1}))
    assert decoder.known_words == {"ab"}
    assert "1 of 2 words" in caplog.text and "zoo" in caplog.text


def test_a_lexicon_limits_the_words_and_matches_case(arpa, tmp_path):
    (tmp_path / "lexicon").write_text("AC\tA C |\n\nB B |\n")
    decoder = LexiconSearch(LETTERS, arpa, lexicon=tmp_path / "lexicon")
    assert decoder.known_words == {"ac", "b"}
    assert decoder.text(hear("a bc |")) == "ac"


def test_a_lexicon_turns_phones_into_words(tmp_path):
    phones = Vocabulary(("<s>", "T", "U", "O"), post_process="none")
    path = write_arpa(tmp_path / "lm.arpa", {"two": -2, "too": -1, "oh": -1}, {"oh two": -0.1})
    (tmp_path / "lexicon").write_text("two T U\ntoo T U\noh O\n")
    decoder = LexiconSearch(phones, path, lexicon=tmp_path / "lexicon")
    words = decoder.words(hear("T U . O . T . U", phones))
    assert [word[:3] for word in words] == [("too", 0, 2), ("oh", 3, 4), ("two", 5, 8)]


def test_a_binary_without_its_words_is_refused():
    with pytest.raises(InputError, match="without -v"):
        LexiconSearch(LETTERS, BINARIES / "no_words.kenlm")


@pytest.mark.parametrize("kind", ["probing", "trie"])
def test_a_binary_gives_the_same_words(kind):
    decoder = LexiconSearch(LETTERS, BINARIES / f"{kind}.kenlm")
    assert decoder.known_words == {"ab", "ac", "b"}
    assert decoder.text(hear("b | a bc")) == "b ac"


@pytest.mark.parametrize(("line", "message"), [("ax a x |", "no symbol 'x'"), ("ab", "no spell")])
def test_a_bad_lexicon_is_refused_by_line(arpa, tmp_path, line, message):
    (tmp_path / "lexicon").write_text(f"b b |\n{line}\n")
    with pytest.raises(InputError, match=f"lexicon:2: .*{message}"):
        LexiconSearch(LETTERS, arpa, lexicon=tmp_path / "lexicon")


@pytest.mark.parametrize(
    "setting", [{"beam": 0}, {"beam": 10**9}, {"weight": -1}, {"word_score": float("nan")}]
)
def test_bad_settings_are_refused(arpa, setting):
    with pytest.raises(InputError, match="must be"):
        LexiconSearch(LETTERS, arpa, **setting)


def test_word_pieces_ask_for_a_lexicon(arpa):
    with pytest.raises(InputError, match="Give a lexicon"):
        LexiconSearch(Vocabulary(("<s>", "▁a", "b"), post_process="sentencepiece"), arpa)
