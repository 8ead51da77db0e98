"""The open-vocabulary search."""

import re
from itertools import groupby, product
from os.path import commonprefix

import numpy as np
import pytest

from tests.decode.ngrams import LETTERS, hear, write_arpa
from w2v_plugin.cli.main import main
from w2v_plugin.errors import InputError
from w2v_plugin.search import SearchOptions, open_search
from w2v_plugin.search.open_search import OpenSearch
from w2v_plugin.search.spelling_model import learn_spelling, next_letter
from w2v_plugin.text.vocabulary import Vocabulary


def spell(model, letters):
    """Returns a beginning's log10 probability by the spelling model, and by chance."""
    scores, context = np.zeros(2), model.start
    for letter in letters:
        *both, context = next_letter(model, context, ord(letter))
        scores += both
    return scores


@pytest.fixture
def arpa(tmp_path):
    return write_arpa(tmp_path / "own.arpa", {"ab": -1, "ac": -2, "b": -1.5}, {"b ac": -0.1})


@pytest.mark.parametrize("weights", [(0, 0, 0), (1, 0, 0), (2, 1, 0), (1, 1, -1)])
def test_the_search_finds_what_trying_every_path_finds(tmp_path, monkeypatch, weights):
    """KenLM scores whole sentences, and a new word's score follows docs/language-models.md."""
    kenlm = pytest.importorskip("kenlm")
    monkeypatch.setattr(open_search, "beam_threshold", lambda *_: 1e3)
    monkeypatch.setattr(open_search.OpenVocabularyLm, "suits", lambda *_: True)
    vocabulary, words = Vocabulary(("<s>", "|", "a", "b")), {"a": -0.6, "ab": -0.7, "bab": -1.1}
    path = write_arpa(tmp_path / "lm.arpa", words, {"a ab": -0.1, "ab </s>": -0.3})
    model, chances = kenlm.Model(str(path)), 10 ** np.array(list(words.values()))
    spelling = learn_spelling(list(words), chances, len({*"".join(vocabulary.symbols)}))

    def new_letters(word):
        shared = max(len(commonprefix([word, known])) for known in words)  # noqa: RUF071
        return max(len(word) - shared, word not in words)

    def prior(text):
        ratio = model.score(text)
        for word in text.split():
            spelt, by_chance = spell(spelling, f"{word}\n")
            ratio += (word not in words) * (5 + np.log10(chances[1:].sum()) + spelt) - by_chance
        return np.dot(weights, [ratio, len(text.split()), sum(map(new_letters, text.split()))])

    paths = np.array(list(product(range(4), repeat=6)))
    texts = [vocabulary.text(key for key, _ in groupby(path)) for path in paths]
    priors = np.array(list(map({text: prior(text) for text in set(texts)}.get, texts)))
    search, found = OpenSearch(vocabulary, path, 1000, *weights), set()
    for seed in range(20):
        log_probs = np.log(np.random.default_rng(seed).dirichlet(np.ones(4) / 2, size=6))
        best = texts[(log_probs[np.arange(6), paths].sum(1) + priors).argmax()]
        assert search.text(log_probs) == best
        found.update(best.split())
    assert found - set(words) and found & set(words)


def test_spellings_make_a_distribution():
    model = learn_spelling(["ab", "abba", "c"], np.ones(3), 4)
    for start in ("", "ab", "ccc"):
        ways = [spell(model, start + letter) for letter in "abcd\n"]
        assert sum(10**x for x, _ in ways) == pytest.approx(10 ** spell(model, start)[0])


def test_a_new_word_is_spelled_out_and_a_close_call_goes_to_a_known_one(arpa):
    words = OpenSearch(LETTERS, arpa).words(
        hear(". c a . c c b a | b | a . bc . | " + "a b | " * 20)
    )[:3]
    assert [word[:4] for word in words] == [
        ("cacba", 1, 8, pytest.approx(1)),
        ("b", 9, 10, pytest.approx(1)),
        ("ac", 11, 14, pytest.approx(0.4)),
    ]


def test_a_model_that_does_not_suit_a_sentence_leaves_it_as_heard(arpa):
    stray = Vocabulary((*LETTERS.symbols, "天"))
    assert OpenSearch(stray, arpa).text(hear("c . c a . a | " * 4 + "a cb", stray)).endswith("ac")
    search, foreign = OpenSearch(LETTERS, arpa), "c . c a . a | " * 4
    assert search.text(hear("a b | " * 4 + "a cb")).endswith(" ab")
    assert search.text(hear(foreign + "a cb | c b ca")) == "ccaa " * 4 + "ac cbc"


@pytest.mark.parametrize(("known", "last"), [(8, "ab"), (7, "ac")])
def test_a_model_that_knows_nine_words_in_ten_suits_a_sentence(arpa, known, last):
    heard = hear("c . c . c . c . c | " + "a b | " * known + "a cb")
    assert OpenSearch(LETTERS, arpa).text(heard).split()[-1] == last


def test_a_model_that_predicts_a_sentence_well_suits_it_despite_new_words(tmp_path):
    word, heard = "cabcabacb", "c a b c a b a c ab"
    search = OpenSearch(LETTERS, write_arpa(tmp_path / "long.arpa", {word: -0.3, "b": -1}))
    assert search.text(hear(f"a | {heard} | {heard}")) == f"a {word} {word}"
    assert search.text(hear("a | " * 20 + heard)).endswith("aca")


def test_no_frames_and_silence_give_no_words(arpa):
    search = OpenSearch(LETTERS, arpa)
    assert search.text(hear("")) == search.text(hear(". . .")) == ""


def test_a_long_recording_keeps_every_word_at_its_time(arpa):
    words = OpenSearch(LETTERS, arpa).words(hear("c . . . . b | " * 1200))
    assert [word[:3] for word in words] == [("cb", 7 * i, 7 * i + 6) for i in range(1200)]
    assert words[-1].parts[-1].stop == words[-1].stop


def test_pieces_and_another_case_need_no_lexicon(arpa):
    pieces = Vocabulary(("<s>", "▁B", "▁A", "B", "C"), post_process="sentencepiece")
    log_probs = hear("x y bc c . c", Vocabulary(("<s>", *"xybc")))
    assert OpenSearch(pieces, arpa).text(log_probs[:3]) == "B AC"


def test_phones_need_a_model_of_phones(tmp_path, arpa):
    phones = Vocabulary(("<s>", "b", "E", "e", "r\\"), post_process="none")
    with pytest.raises(InputError, match="give a lexicon"):
        OpenSearch(phones, arpa)
    (tmp_path / "train.phn").write_text("b e\n" * 9 + "E r\\")
    main(["lm", str(tmp_path / "train.phn"), str(arpa), "--overwrite"])
    search = OpenSearch(phones, arpa)
    assert (
        search.known_words == set(phones.symbols[1:]) and search.text(hear("b Ee", phones)) == "b e"
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"open_vocabulary": True}, "needs a language model"),
        ({"open_vocabulary": True, "lm": "x", "lexicon": "y"}, "Leave one of the two out"),
        ({"hot_words": ["a"], "weight": 1}, "apply only to a language model"),
        ({"new_word_score": 1}, "only the open search"),
        ({"new_word_score": 1, "lm": "x", "open_vocabulary": False}, "only the open search"),
        ({"new_word_score": float("inf"), "lm": "x"}, "must be finite"),
        ({"hot_word_score": 1}, "needs hot words"),
        ({"hot_words": ["a"], "hot_word_score": -1}, "0 or more"),
        ({"hot_words": ["cab2"]}, "'cab2' cannot be written: the model has no '2'"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(options, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        SearchOptions(**options).search(LETTERS)
