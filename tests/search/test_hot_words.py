"""A hot word changes only the words where it is itself written."""

from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from tests.decode.ngrams import LETTERS, hear, write_arpa
from w2v_plugin.errors import InputError
from w2v_plugin.search import SearchOptions
from w2v_plugin.search.greedy import path_words
from w2v_plugin.text.vocabulary import Vocabulary

ENGLISH = Vocabulary(("<s>", *"|'abcdefghijklmnopqrstuvwxyz"))
HAN = Vocabulary(("<s>", *"天河山光"))
PIECES = Vocabulary(("<s>", "▁a", "▁ca", "b", "c", "ab", "▁"), post_process="sentencepiece")


def spoken(text, **doubts):
    """Each letter has 99%, and a blank 1%. A capital has 70%, and its entry in `doubts` 29%."""
    chances = np.full((2 * len(text), len(ENGLISH)), 1e-6)
    chances[:, 0] = np.tile([0.01, 1], len(text))
    for row, letter in zip(chances[::2], text.replace(" ", "|"), strict=True):
        row[ENGLISH.ids[letter.lower()]] = 0.7 if letter.isupper() else 0.99
        if letter.isupper():
            row[ENGLISH.ids[doubts[letter]]] = 0.29
    return np.log(chances)


def words_of(log_probs, vocabulary, **options):
    if (search := SearchOptions(**options).search(vocabulary)) is not None:
        return search.words(log_probs)
    return path_words(log_probs.argmax(1), log_probs.max(1), vocabulary)


def text_of(*arguments, **options):
    return " ".join(word.text for word in words_of(*arguments, **options))


@pytest.fixture(params=["greedy", "open"])
def options(request, tmp_path):
    if request.param == "greedy":
        return {}
    words = dict.fromkeys(("the", "two", "to", "a", "came", "took", "brother", "lake"), -1)
    return {"lm": write_arpa(tmp_path / "lm.arpa", words), "open_vocabulary": True}


@pytest.mark.parametrize(
    "text",
    [
        "margaret's brother took two elephants",
        "the robinsons came",
        "the robin sons came",
        "to l'elephant",
        "a margaretrobinson came",
        "to lake kivus",
        "to lake",
        "to lakes kivu",
        "two eleBhants came",  # the near miss is not mended at the cost of its ending
        "the robinsoMs came",  # nor if the letter before that was misheard
        "two elephanDs came",
        "to l'Alephant",
    ],
)
def test_a_longer_word_stays_whole(options, text):
    hot, heard = (
        ["Margaret", "elephant", "Robinson", "Lake Kivu"],
        spoken(text, B="p", M="n", D="t", A="e"),
    )
    assert text_of(heard, ENGLISH, hot_words=hot, **options) == text.lower()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a robinsEn came", "a robinson came"),
        ("the robin son came", "the robinson came"),
        ("the robinsEnS came", "the robinson came"),  # an ending that was not clear
        ("to lake kivA", "to lake kivu"),
        ("robinsEn robinsEn", "robinson robinson"),
    ],
)
def test_a_near_miss_is_mended(options, text, expected):
    heard = spoken(text, E="o", A="u", S="<s>")
    assert text_of(heard, ENGLISH, hot_words=["Robinson", "Lake Kivu"], **options) == expected


def test_a_word_whose_every_letter_is_clear_stays(options):
    hot = {"hot_words": ["plant", "fiend"], "hot_word_score": 2, **options}
    assert text_of(spoken("the planet took a friend"), ENGLISH, **hot) == "the planet took a friend"
    assert text_of(spoken("the planEt", E="<s>"), ENGLISH, **hot) == "the plant"


def test_a_doubt_in_one_word_of_a_phrase_changes_no_other(options):
    heard, hot = spoken("the pOwer planet", O="a"), {"hot_words": ["power plant"], **options}
    assert text_of(heard, ENGLISH, **hot) == "the power planet"


@pytest.mark.parametrize(("chance", "expected"), [(0.45, "robinson"), (0.02, "robnson")])
def test_a_letter_that_narrowly_lost_to_the_blank_is_restored(options, chance, expected):
    heard = spoken("robinson")
    heard[6, [0, ENGLISH.ids["i"]]] = np.log([1 - chance, chance])
    assert text_of(heard, ENGLISH, hot_words=["Robinson"], **options) == expected


@pytest.mark.parametrize(
    ("phrases", "expected"),
    [
        (["Cáb!"], "a cab b"),
        (["ab"], "a caa b"),  # not inside a word
        (["cabc"], "a caa b"),  # nor for its beginning alone
        (["a cab", "b a"], "a cab b"),
        (["b cab"], "a caa b"),
        (["cab", "caa"], "a caa b"),  # the one that was heard has the same bonus
    ],
)
def test_hot_words_need_no_language_model(phrases, expected):
    assert text_of(hear("a | c a . ab | b"), LETTERS, hot_words=phrases) == expected


@pytest.mark.parametrize(("score", "expected"), [(0.21, "ac"), (0.2, "ab")])
def test_the_bonus_must_outweigh_the_sound(score, expected):
    """Two letters earn it, against ln(0.6 / 0.4) = 0.405."""
    assert text_of(hear("a bc"), LETTERS, hot_words=["ac"], hot_word_score=score) == expected


@pytest.mark.parametrize(("score", "expected"), [(0.3, "ac"), (0.29, "ab")])
def test_the_bonus_must_outweigh_the_language_model_too(tmp_path, lm, score, expected):
    """It prefers `ab` by 1, less the 0.405 by which the sound prefers `ac`."""
    write_arpa(lm, {"ab": -0.5, "ac": -1.5, "c": -0.5, "b": -1.5})  # b and c are equally common
    options = {"lm": lm, "open_vocabulary": True, "hot_words": ["ac"], "hot_word_score": score}
    assert text_of(hear("a cb"), LETTERS, **options) == expected


def test_a_hot_word_does_not_switch_the_language_model_on_for_its_neighbours(lm):
    options = {"lm": lm, "open_vocabulary": True}
    heard = hear("c . c a . a | a cb")
    assert text_of(heard, LETTERS, **options) == "ccaa ac"
    assert text_of(heard, LETTERS, hot_words=["ccaa"], **options) == "ccaa ac"


def test_the_closed_search_takes_hot_words_that_its_model_lacks(lm):
    heard, options = hear("a b | c a b. | a"), {"lm": lm, "open_vocabulary": False}
    assert text_of(heard, LETTERS, **options) == "ab ca a"
    assert text_of(heard, LETTERS, hot_words=["cab"], **options) == "ab cab a"


def test_a_lexicon_of_phones_refuses_hot_words(lm, tmp_path):
    (lexicon := tmp_path / "lexicon").write_text("ab ae b\n")
    phones = Vocabulary(("<s>", "ae", "b"), post_process="none")
    with pytest.raises(InputError, match="Add them to the lexicon"):
        SearchOptions(lm, lexicon, hot_words=["ab"]).search(phones)


@pytest.mark.parametrize("i", "iı")
def test_a_capital_i_in_a_hot_word_may_be_either(i):
    vocabulary = Vocabulary(("<s>", *"|iıead"))
    assert text_of(hear(f"e{i} d a", vocabulary), vocabulary, hot_words=["Ida"]) == f"{i}da"


def test_a_hot_word_is_found_inside_a_script_without_spaces():
    (word,) = words_of(hear("光 天 山河 光 " * 800, HAN), HAN, hot_words=["天河"])
    assert word.text == "光" + "天河光" * 800
    assert [part.text for part in word.parts] == list(word.text)


def test_pieces_spell_a_hot_word_in_any_way():
    sketch = Vocabulary(("<s>", *"xybczs"))
    assert text_of(hear("x y cb x", sketch), PIECES, hot_words=["cab"]) == "a cab a"
    assert text_of(hear("x s c bz x", sketch), PIECES, hot_words=["cab"]) == "a cab a"


def differs_only_by(phrases, before, after):
    """Whether `after` is `before` with some runs of its items each replaced by a phrase."""

    @cache
    def fits(old, new):
        if old == len(before) or new == len(after):
            return (old, new) == (len(before), len(after))
        if before[old] == after[new] and fits(old + 1, new + 1):
            return True
        sizes = [len(x) for x in phrases if [y.text for y in after[new : new + len(x)]] == x]
        return any(fits(x + 1, new + size) for size in sizes for x in range(old, len(before)))

    return fits(0, 0)


@pytest.mark.parametrize(
    ("alphabet", "search"),
    [(x, y) for x in ("letters", "pieces", "han") for y in ("greedy", "open")]
    + [("letters", "closed"), ("han", "closed")],
)
def test_every_other_word_keeps_its_text_and_times(request, alphabet, search):
    vocabulary, phrases, known = {
        "letters": (LETTERS, ["cab", "ba", "a cc"], ["a", "ab", "ca", "bcb", "b", "c"]),
        "pieces": (PIECES, ["cab", "abc", "a cac"], ["a", "ab", "ca", "cac", "acb"]),
        "han": (HAN, ["天河", "山山光"], ["天", "河", "山", "光", "光山"]),
    }[alphabet]
    options = {}
    if search != "greedy":
        lm = write_arpa(request.getfixturevalue("lm"), dict.fromkeys(known, -1))
        options = {"lm": lm, "open_vocabulary": search == "open"}
    plain = SearchOptions(**options).search(vocabulary)
    hot, changed = SearchOptions(hot_words=phrases, **options).search(vocabulary), 0
    for seed in range(40):
        draw = np.random.default_rng(seed)
        log_probs = np.log(draw.dirichlet(np.full(len(vocabulary), 0.3), size=24) + 1e-9)
        before = plain.words(log_probs) if plain else words_of(log_probs, vocabulary)
        after, items = hot.words(log_probs), [x.split() for x in phrases]
        if alphabet == "han":
            before, after = ([y for x in words for y in x.parts] for words in (before, after))
            items = [list(x) for x in phrases]
        assert differs_only_by(items, before, after), seed
        assert all(a.stop <= b.start for a, b in pairwise(after)), seed
        changed += before != after
    assert changed >= 5
