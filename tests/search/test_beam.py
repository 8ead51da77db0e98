"""The compiled loop that both searches share, and its trie."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decode.ngrams import LETTERS, write_arpa
from tests.decode.pieces import CASED
from w2v_plugin.search import SearchOptions
from w2v_plugin.search.beam import END, BeamSettings, likely_choices
from w2v_plugin.search.kneser_ney import build_lm, numbered
from w2v_plugin.search.trie import NO_NODE, ROOT, Trie, child
from w2v_plugin.text.vocabulary import Vocabulary


def random_log_probs(seed, frames, symbols):
    chances = np.random.default_rng(seed).dirichlet(np.full(symbols, 0.3), size=frames)
    return np.log(chances + 1e-12).astype(np.float32)


@pytest.fixture(scope="module")
def trigrams(tmp_path_factory):
    draw, words = np.random.default_rng(0), ["a", "ab", "ba", "cab", "cc", "bac", "abab"]
    lines = [" ".join(draw.choice(words, draw.integers(1, 6))) for _ in range(60)]
    build_lm(numbered(lines, "the test"), 3, path := tmp_path_factory.mktemp("lm") / "lm.arpa")
    return path


@settings(deadline=None, derandomize=True, max_examples=50)
@given(st.lists(st.text("ab天\U0001f600", min_size=1, max_size=5), min_size=1))
def test_a_trie_holds_the_beginnings_of_its_texts_and_no_others(texts):
    trie = Trie.of_texts(texts)
    counts = trie.gathered(np.ones(len(texts)), np.add, 0.0)
    for text, end in zip(texts, trie.ends, strict=True):
        node = ROOT
        for size, letter in enumerate(text, 1):
            is_absent = not any(x.startswith(text[: size - 1] + "b") for x in texts)
            assert (child(trie.arcs, node, ord("b")) == NO_NODE) == is_absent
            node = child(trie.arcs, node, ord(letter))
            assert counts[node] == sum(x.startswith(text[:size]) for x in texts)
        assert node == end


def test_a_frame_offers_its_likeliest_symbols_and_the_blank():
    log_probs = random_log_probs(0, 200, 12)
    log_probs[50:60, 4] = 20  # a pause
    choices, frames = likely_choices(log_probs, 3, BeamSettings(1, 2.0, 0.0, 0.0, 0.0, 4))
    assert set(range(200)) - set(frames) >= set(range(51, 60))
    for row, symbols, size in zip(log_probs[frames], choices.symbols, choices.sizes, strict=False):
        best = [x for x in np.argsort(-row)[:3] if row[x] >= row.max() - 2]
        assert list(symbols[:size]) == best + [4] * (4 not in best)
    assert (choices.symbols[-1, 0], choices.sizes[-1]) == (END, 1)


@pytest.mark.parametrize(("weight", "word_score"), [(2, 0), (0.7, 1.5)])
def test_the_closed_search_agrees_with_flashlight(trigrams, weight, word_score):
    their_lm = pytest.importorskip("flashlight.lib.text.decoder.kenlm")
    from flashlight.lib.text import decoder
    from flashlight.lib.text.dictionary import Dictionary

    search = SearchOptions(trigrams, None, 500, weight, word_score, False).search(LETTERS)
    words, trie = sorted(search.known_words), decoder.Trie(len(LETTERS), 1)
    for number, word in enumerate(words):
        trie.insert([*map(LETTERS.symbols.index, word), 1], number, 0)
    lm = their_lm.KenLM(str(trigrams), Dictionary([*words, "<unk>"]))
    scores = weight, word_score, -math.inf, 0
    options = decoder.LexiconDecoderOptions(500, 5, 1e3, *scores, False, decoder.CriterionType.CTC)
    for seed in range(20):
        log_probs = random_log_probs(seed, 40, 5)
        log_probs[-1] = -50, 0, -50, -50, -50
        theirs = decoder.LexiconDecoder(options, trie, lm, 1, 0, len(words), [], False)
        best = theirs.decode(log_probs.ctypes.data, *log_probs.shape)[0]
        assert search.text(log_probs).split() == [words[x] for x in best.words if x >= 0] != []


@pytest.mark.parametrize("is_open", [True, False])
def test_threads_share_a_search(trigrams, is_open):
    search = SearchOptions(trigrams, open_vocabulary=is_open).search(LETTERS)
    clips = [random_log_probs(seed, 300, 5) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(search.rated_words, clips)) == list(map(search.rated_words, clips))


@pytest.mark.parametrize("text", ["ař", "a天 b", "\U0001f600a", "řř ab"])
def test_a_letter_scores_the_same_whole_and_in_bytes(tmp_path, text):
    lm = write_arpa(tmp_path / "lm.arpa", {"ař": -1, "ab": -1, "\U0001f600a": -2, "b": -1})
    letters = "abř天\U0001f600"
    in_bytes = [f"<0x{byte:02X}>" for byte in sorted(set(letters.encode()))]
    vocabulary = Vocabulary(("<s>", "▁", *letters, *in_bytes), post_process="sentencepiece")
    search, scores = SearchOptions(lm).search(vocabulary), []
    for symbols in (text, [f"<0x{x:02X}>" if x != 32 else " " for x in text.encode()]):
        ids = [vocabulary.symbols.index(x.replace(" ", "▁")) for x in symbols]
        search._alphabet.spell_words = lambda _, ids=ids: ids
        scores.append(search._prior(text))
    assert scores[0] == pytest.approx(scores[1])


def test_any_run_of_pieces_gives_a_result(tmp_path):
    """Some of their bytes spell no letter."""
    lm = write_arpa(tmp_path / "lm.arpa", {"cab": -1, "ař": -1, "b-a": -1})
    search = SearchOptions(lm, weight=0, word_score=0).search(CASED)
    for seed in range(20):
        path = np.random.default_rng(seed).integers(len(CASED), size=60)
        log_probs = np.where(np.arange(len(CASED)) == path[:, None], 0, -np.inf)
        assert search.text(log_probs) == SearchOptions(hot_words=["c"]).search(CASED).text(
            log_probs
        )
