"""Alignment on sketched emissions, whose true times are known."""

from itertools import accumulate

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from w2v_plugin.corpus.vocabulary import Vocabulary
from w2v_plugin.decode.alignment import lattice, stretches
from w2v_plugin.decode.alignment.align import align
from w2v_plugin.decode.alignment.words import typed_words
from w2v_plugin.decode.typed import Alphabet
from w2v_plugin.decode.windows import Emissions
from w2v_plugin.errors import InputError

LATIN = Vocabulary(("<s>", "|", *"abcdefghijklmnopqrstuvwxyz'"))


def aligned(spoken, text, vocabulary=LATIN):
    """Each of the spoken symbols takes a frame, and a blank follows. A frame lasts a second."""
    path = [0] * (2 * len(spoken))
    path[::2] = [vocabulary.symbols.index("|" if x == " " else x) for x in spoken]
    log_probs = np.where(np.eye(len(vocabulary))[path], -0.01, -14).astype("f4")
    emissions = Emissions(np.array(path, int), None, lattice.likeliest(log_probs), len(path))
    alphabet = Alphabet(vocabulary)
    return align(emissions, text, typed_words(text, alphabet), alphabet, 1, 1)


def times(result):
    return [(x.text, x.start, x.end) if x.spoken else x.text for x in result.words]


def true_times(words):
    starts = accumulate((2 * len(word) + 2 for word in words), initial=0)
    return [(x, start, start + 2 * len(x) - 1) for x, start in zip(words, starts, strict=False)]


def made_up_words(count, seed):
    draw = np.random.default_rng(seed)
    return ["".join(draw.choice(LATIN.symbols[2:-1], draw.integers(3, 8))) for _ in range(count)]


def test_words_stay_as_they_were_typed():
    result = aligned("it's a well known cafe", "“It’s a well-known — Café!”")
    assert times(result) == [
        *(("“It’s", 0, 7), ("a", 10, 11), ("well-known", 14, 33), ("—", 33, 33)),
        ("Café!”", 36, 43),
    ]
    assert min(word.confidence for word in result.words) > 0.98 and not result.extra


def test_bare_marks_go_with_the_words_that_they_belong_to():
    result = aligned("good day  how odd", "— Good day ! — Never , ever . « How ♪ odd »")
    assert times(result) == [
        *(("—", 0, 0), ("Good", 0, 7), ("day", 10, 15), ("!", 15, 15), "—", "Never", ",", "ever"),
        *(".", ("«", 20, 20), ("How", 20, 25), ("♪", 25, 25), ("odd", 28, 33), ("»", 33, 33)),
    ]


def test_a_number_takes_the_speech_that_stands_for_it():
    result = aligned("in nineteen ten we met", "In 1910, we met")
    assert times(result) == [("In", 0, 3), ("1910,", 6, 29), ("we", 32, 35), ("met", 38, 43)]
    assert result.words[1].confidence == 0


def test_a_misheard_word_is_found_with_a_low_confidence():
    result = aligned("the gren cattle sings", "the green kettle sings")
    assert [x.spoken for x in result.words] == [True] * 4
    assert [x.confidence > 0.9 for x in result.words] == [True, False, False, True]


def test_unspoken_text_is_flagged_and_other_speech_is_passed_over():
    result = aligned("hello there good day how very odd sir", "Good lovely day, sir. The end")
    assert times(result) == [
        ("Good", 24, 31),
        "lovely",
        ("day,", 34, 39),
        ("sir.", 68, 73),
        "The",
        "end",
    ]
    assert result.extra == ((0, 21), (42, 65))
    assert (result.words[1].start, result.words[1].end, result.words[1].confidence) == (31, 31, 0)


@pytest.mark.parametrize("spoken", ["", "   "])
def test_nothing_is_found_in_silence(spoken):
    assert times(aligned(spoken, "good day")) == ["good", "day"]


def test_each_letter_of_a_script_without_spaces_is_a_word():
    result = aligned("天天河ok山", "「天天」河，OK 山。", Vocabulary(("<s>", *"天河山ok")))
    assert times(result) == [
        ("「天", 0, 1),
        ("天」", 2, 3),
        ("河，", 4, 5),
        ("OK", 6, 9),
        ("山。", 10, 11),
    ]
    assert "".join(before + word.text for before, word in result.spaced()) == result.text


def test_pieces_follow_the_models_own_way_to_spell():
    pieces = Vocabulary(("<s>", "▁a", "▁ab", "bc", "c", "▁c"), post_process="sentencepiece")
    result = aligned(["▁a", "bc", "▁c"], "Abc c", pieces)
    assert times(result) == [("Abc", 0, 3), ("c", 4, 5)] and result.words[0].confidence > 0.98


def test_phones_are_matched_as_they_are_written():
    phones = Vocabulary(("<s>", "aI", "ai", "t:"), post_process="none")
    assert times(aligned(["ai", "aI", "t:"], "ai aI t:", phones)) == [
        *(("ai", 0, 1), ("aI", 2, 3), ("t:", 4, 5))
    ]


@pytest.mark.parametrize(("text", "cause"), [("... —", "no words"), ("Привет, Bob", "'Привет,'")])
def test_a_text_that_cannot_be_looked_for_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        aligned("bob", text)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=6), st.integers(0, 1000))
def test_within_a_word_the_path_is_torchaudios(
    labels,
    seed,
):
    forced_align = pytest.importorskip("torchaudio.functional").forced_align
    scores = torch.rand(14, 5, generator=torch.Generator().manual_seed(seed)) * 0.9
    scores[:, 0] += 0.5
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lattice, "_STRETCH", 0)
        silent = lattice.Silent(np.array([0]), np.array([], int))
        path = lattice.best_path(lattice.likeliest(scores.numpy()), [labels], silent)
    ours = np.where(path.words == 0, np.array(labels)[path.places], 0)
    assert ours.tolist() == forced_align(scores[None], torch.tensor([labels]))[0][0].tolist()


@pytest.mark.parametrize("limits", [(20_000, 25_000_000), (20_000, 400_000)])
def test_a_long_text_with_long_mismatches(monkeypatch, limits):
    """With the lower limit, the middles of the mismatches are never searched."""
    monkeypatch.setattr(stretches, "_SMALL", limits[0])
    monkeypatch.setattr(stretches, "_LARGEST", limits[1])
    sizes = []
    fill = lattice._Lattice._fill
    monkeypatch.setattr(
        lattice._Lattice, "_fill", lambda *x: sizes.append(len(x[1]) * len(x[2])) or fill(*x)
    )
    intro, one, aside, two, lost, three = (made_up_words(150, seed) for seed in range(6))
    spoken = [*intro, *one, *aside, *two, *three]
    truth = true_times(spoken)
    draw = np.random.default_rng(0)
    misheard = "".join("x" if x != " " and draw.random() < 0.05 else x for x in " ".join(spoken))
    result = aligned(misheard, " ".join([*one, *lost, *two, *lost, *three]))
    expected = [*truth[150:300], *lost, *truth[450:600], *lost, *truth[600:]]
    pairs = list(zip(times(result), expected, strict=True))
    close = [
        ours == true or (ours[0] == true[0] != ours[0][0] and abs(ours[1] - true[1]) <= 4)
        for ours, true in pairs
    ]
    assert np.mean(close) > 0.99 and len(sizes) > 5 and max(sizes) <= 1.01 * limits[1]
    assert sum(end - start for start, end in result.extra) > 0.95 * 2 * len(" ".join(intro + aside))


def test_a_sentence_that_is_repeated_keeps_its_order(monkeypatch):
    monkeypatch.setattr(stretches, "_SMALL", 20_000)
    words = ["the", "green", "kettle", "sings", "at", "dawn"] * 60
    assert times(aligned(" ".join(words), " ".join(words))) == true_times(words)
