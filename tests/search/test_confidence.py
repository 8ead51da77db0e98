"""Word confidences, against every path, torch's CTC and sketches of a network's output."""

import math
from itertools import groupby, product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decode.ngrams import LETTERS, hear, write_arpa
from w2v_plugin.search import SearchOptions, open_search
from w2v_plugin.search.confidence import Rival, path_doubts, word_margins
from w2v_plugin.search.greedy import GreedySearch
from w2v_plugin.search.open_search import OpenSearch
from w2v_plugin.search.pieces import symbol_texts
from w2v_plugin.text.vocabulary import Vocabulary

HAN = Vocabulary(("<s>", "天", "河", "山", "光"))
PIECES = Vocabulary(("<s>", "▁a", "▁ab", "b", "▁"), post_process="sentencepiece")
seeds = st.integers(0, 1000)


def random_log_probs(seed, frames, symbols):
    chances = np.random.default_rng(seed).dirichlet(np.full(symbols, 0.4), size=frames)
    return np.log(chances + 1e-12)


def confidences(sketch, **options):
    search = SearchOptions(**options).search(LETTERS) or GreedySearch(LETTERS)
    return {word.text: word.confidence for word in search.rated_words(hear(sketch))}


@settings(derandomize=True)
@given(st.lists(st.integers(0, 3), max_size=12), st.integers(0, 3), seeds)
def test_a_doubt_counts_every_symbol_that_would_change_the_labels(path, blank, seed):
    def labels(path):
        return [symbol for symbol, _ in groupby(path) if symbol != blank]

    log_probs = random_log_probs(seed, len(path), 4)
    same = [
        sum(
            math.exp(row[x])
            for x in range(4)
            if labels([*path[:t], x, *path[t + 1 :]]) == labels(path)
        )
        for t, row in enumerate(log_probs)
    ]
    assert np.exp(-path_doubts(np.array(path, int), log_probs, blank)) == pytest.approx(same)


@pytest.mark.parametrize("sketch", ["a a. . b. b . c", ". ab . . c c. .", "c . .b . a a b"])
def test_a_words_odds_are_the_root_of_those_by_torchs_ctc(sketch):
    log_probs = np.log(0.98 * np.exp(hear(sketch)) + 0.02 / len(LETTERS))
    (word,) = GreedySearch(LETTERS).rated_words(log_probs)
    labels = torch.tensor([LETTERS.ids[letter] for letter in word.text])
    sizes = torch.tensor(len(log_probs)), torch.tensor(len(labels))
    loss = torch.nn.functional.ctc_loss(torch.tensor(log_probs), labels, *sizes, reduction="sum")
    assert (1 / word.confidence - 1) ** 2 == pytest.approx(math.expm1(loss), rel=0.1)


def test_timing_costs_nothing_and_a_missed_letter_or_space_does():
    assert confidences("a a. . b. b | c") == pytest.approx({"ab": 1, "c": 1}, abs=0.01)
    close_call = pytest.approx(1 / (1 + math.sqrt(0.4 / 0.6)), abs=0.01)
    assert confidences("a .c b | c") == {"ab": close_call, "c": pytest.approx(1, abs=0.01)}
    assert confidences("a .| b") == {"ab": close_call}
    assert confidences("a |. b") == {"a": close_call, "b": close_call}


def test_a_noise_in_a_long_pause_is_no_fault_of_the_words_around_it():
    pause = ". " * 15
    assert min(confidences(f"a | {pause} .c {pause} b").values()) > 0.99


@pytest.mark.parametrize("is_open", [True, False])
def test_a_corrected_word_is_trusted(lm, is_open):
    options = {"lm": write_arpa(lm, {"ac": -0.3, "b": -0.3}), "open_vocabulary": is_open}
    assert confidences("b | a bc", **options, weight=3)["ac"] > 0.8 > confidences("b | a bc")["ab"]


def test_a_word_that_the_closed_search_forces_is_not_trusted(lm):
    write_arpa(lm, {"ca": -1, "bcb": -1})
    found = confidences("c a | b a b | c a", lm=lm, open_vocabulary=False)
    assert found["bcb"] < 0.01 and found["ca"] > 0.99


def test_words_that_share_a_symbol_share_its_doubt():
    vocabulary = Vocabulary(("<s>", "a", "b"))
    phrases = Vocabulary(("<s>", "▁a▁b▁c", "▁d"), post_process="sentencepiece")
    words = GreedySearch(phrases).rated_words(hear("ab", vocabulary))
    assert [x.confidence for x in words] == pytest.approx([1 / (1 + math.sqrt(0.4 / 0.6))] * 3)


def test_a_word_with_a_known_rival_is_in_doubt_and_context_settles_it(lm):
    write_arpa(lm, {"ab": -2, "ac": -2, "b": -1, "c": -1}, {"c ab": -0.01})
    open_choice, settled = (confidences(f"{x} | a bc | b", lm=lm, weight=2) for x in "bc")
    assert 0.4 < open_choice["ab"] < 0.6 and open_choice["b"] > 0.99
    assert settled["ab"] > 0.8


def test_a_hot_word_is_rated_by_its_own_letters():
    near, far = hear("c | a bc"), hear("c | a bc")
    far[-1, [3, 4]] = np.log([0.85, 0.15])
    search = SearchOptions(hot_words=["ac"], hot_word_score=2).search(LETTERS)
    (other, heard), (_, forced) = search.rated_words(near), search.rated_words(far)
    assert heard.text == forced.text == "ac"
    assert other.confidence > heard.confidence > forced.confidence > 0.5


@pytest.mark.parametrize(
    ("start", "sketch", "expected"),
    [
        (1, "c |", [2, math.inf]),
        (2, ". .", [2, 2]),
        (3, "a .", [math.inf, 2]),
        (1, "a b | .", [math.inf, math.inf]),
        (2, "b | .", [math.inf, math.inf]),
        (3, "a | c", [math.inf, math.inf]),
    ],
)
def test_a_rival_counts_against_the_words_that_it_lacks(start, sketch, expected):
    path = hear("a b | . . c").argmax(1).tolist()
    rivals = [Rival(start, hear(sketch).argmax(1).tolist(), margin) for margin in (3, 2, 4)]
    assert word_margins(path, rivals, symbol_texts(LETTERS), 0) == expected


def test_margins_are_those_of_real_paths_and_mostly_the_least(lm, monkeypatch):
    """The search sees only the rivals that last until they meet the best path."""
    monkeypatch.setattr(open_search, "beam_threshold", lambda *_: 1e3)
    monkeypatch.setattr(open_search.OpenVocabularyLm, "suits", lambda *_: True)
    vocabulary = Vocabulary(("<s>", "|", "a", "b"))
    write_arpa(lm, {"a": -0.6, "ab": -0.7, "bab": -1.1}, {"a ab": -0.1})
    search = OpenSearch(vocabulary, lm, 1000, 1, 1)
    paths = np.array(list(product(range(4), repeat=6)))
    texts = [vocabulary.text(key for key, _ in groupby(path)) for path in paths]
    priors = np.array(list(map({text: search._prior(text) for text in set(texts)}.get, texts)))
    least = []
    for seed in range(30):
        log_probs = random_log_probs(seed, 6, 4)
        scores = log_probs[np.arange(6), paths].sum(1) + priors
        best, behind = texts[scores.argmax()], scores.max() - scores
        for word, margin in search._search(log_probs, margins=True).margins.items():
            assert np.abs(behind[np.array(texts) != best] - margin).min() < 1e-5
            if best.split().count(word.text) == 1:
                lacking = [word.text not in text.split() for text in texts]
                least.append(margin <= behind[lacking].min() + 1e-5)
    assert len(least) > 30 and np.mean(least) > 0.8


@pytest.mark.parametrize(
    ("vocabulary", "known", "hot", "is_open"),
    [
        (LETTERS, ["a", "ab", "ca", "b", "c"], "cab", True),
        (LETTERS, ["a", "ab", "ca", "b", "c"], "cab", False),
        (PIECES, ["a", "ab", "abb", "b"], "ab a", True),
        (HAN, ["天", "河", "山", "光山"], "天河", True),
        (HAN, ["天", "河", "山", "光山"], "天河", False),
    ],
)
def test_rating_changes_only_the_confidence_and_forgets_earlier_clips(
    lm, vocabulary, known, hot, is_open
):
    write_arpa(lm, dict.fromkeys(known, -1))
    search = SearchOptions(lm, open_vocabulary=is_open, hot_words=[hot]).search(vocabulary)

    @settings(derandomize=True, max_examples=25, deadline=None)
    @given(seeds, st.integers(0, 24))
    def check(seed, frames):
        log_probs = random_log_probs(seed, frames, len(vocabulary))
        rated, words = search.rated_words(log_probs), search.words(log_probs)
        assert [(x[:3], x.parts) for x in rated] == [(x[:3], x.parts) for x in words]
        assert all(0 <= word.confidence <= 1 for word in rated)
        assert search.reweighted(search.weights).rated_words(log_probs) == rated

    check()


def test_each_sentence_of_a_long_recording_is_rated_by_its_own_frames(lm):
    words = OpenSearch(LETTERS, lm).rated_words(hear("a . . . . b | " * 500 + "a bc"))
    assert words[-1].start == 3500
    assert words[-1].confidence < 0.95 < min(word.confidence for word in words[:-1])
