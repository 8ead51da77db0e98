"""Alignment on sketched emissions, whose true times are known."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from w2v_plugin.decode import anchors, viterbi
from w2v_plugin.decode.alignment import align, typed_words
from w2v_plugin.decode.windows import Emissions
from w2v_plugin.errors import InputError
from w2v_plugin.search.spelling import Alphabet
from w2v_plugin.search.top_symbols import top_symbols
from w2v_plugin.text.vocabulary import Vocabulary

LATIN = Vocabulary(("<s>", "|", *"abcdefghijklmnopqrstuvwxyz'"))


def aligned(spoken, text, vocabulary=LATIN):
    """Each of the spoken symbols takes a frame, and a blank follows. A frame lasts a second.

    An underscore is a blank too.
    """
    path = [0] * (2 * len(spoken))
    path[::2] = [vocabulary.symbols.index({" ": "|", "_": "<s>"}.get(x, x)) for x in spoken]
    log_probs = np.where(np.eye(len(vocabulary))[path], -0.01, -14).astype("f4")
    emissions = Emissions(np.array(path, int), None, top_symbols(log_probs), len(path))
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


@pytest.mark.parametrize("mark", ["<noise>", '<break time="1s"/>', "[background noise]"])
def test_a_transcribers_mark_is_no_word(mark):
    result = aligned("good day", f"good {mark} <<day>>")
    first, (text, start, end), last = times(result)
    assert (first, text, end - start, last) == (("good", 0, 7), mark, 0, ("<<day>>", 10, 15))


def test_a_number_takes_the_speech_that_stands_for_it():
    result = aligned("in nineteen ten we met", "In 1910, we met")
    assert times(result) == [("In", 0, 3), ("1910,", 6, 29), ("we", 32, 35), ("met", 38, 43)]
    assert result.words[1].confidence == 0


PAUSE = "_" * 30
NOTICE = "this recording is in the public domain and was read by a volunteer"


def said(spoken, text, vocabulary=LATIN):
    """The speech that each word took, or None, and the speech that is listed as extra."""
    result = aligned(spoken, text, vocabulary)

    def speech(start, end):
        return spoken[int(start) // 2 : int(end + 1) // 2]

    words = {x.text: speech(x.start, x.end) if x.spoken else None for x in result.words}
    return words, [speech(*span) for span in result.extra]


@pytest.mark.parametrize(
    ("spoken", "text"),
    [
        (f"it ended in nineteen ten {PAUSE}{NOTICE} {PAUSE}we met", "It ended in 1910. We met"),
        (f"it ended {PAUSE}{NOTICE} {PAUSE}nineteen ten was cold", "It ended. 1910 was cold"),
    ],
)
def test_a_number_leaves_the_speech_beyond_a_pause(spoken, text):
    words, extra = said(spoken, text)
    assert (words.get("1910.") or words["1910"], extra) == ("nineteen ten", [NOTICE])


def test_a_number_takes_no_more_than_it_could_be():
    words, extra = said(
        f"it ended in nineteen seventy six {NOTICE} we met", "It ended in 1976. We met"
    )
    assert (words["1976."], extra) == ("nineteen seventy six", [NOTICE])


@pytest.mark.parametrize("word", ["2", "23", "§", "ж", "жук", "2nd"])
def test_a_word_that_cannot_be_spelled_takes_no_pause_and_no_sentence(word):
    text = f"The garden was quiet. {word} We carried boxes."
    for between, expected in (("", []), (f"{NOTICE} {PAUSE}", [NOTICE])):
        words, extra = said(f"the garden was quiet {PAUSE}{between}we carried boxes", text)
        assert ([x for x in words if words[x] is None], extra) == ([word], expected)


@pytest.mark.parametrize(
    ("number", "speech", "taken"),
    [
        ("12", "this is a volunteer recording", False),
        ("7", "chapter two", False),
        ("7", "seven", True),
        ("777", "seven hundred and seventy seven", True),
    ],
)
def test_a_number_between_pauses_takes_twice_its_usual_size_at_most(number, speech, taken):
    spoken = f"we left {PAUSE}{speech} {PAUSE}then we came"
    words, extra = said(spoken, f"We left. {number} Then we came")
    assert (words[number], extra) == ((speech, []) if taken else (None, [speech]))


@pytest.mark.parametrize("joiner", "\u200c\u200d")
def test_a_joiner_is_spelled_only_by_a_model_that_has_it(joiner):
    word = f"mi{joiner}ravam"
    own = Vocabulary((*LATIN.symbols, joiner))
    for speech, vocabulary in (("miravam", LATIN), (word, own)):
        found = aligned(f"man {speech} ast", f"man {word} ast", vocabulary).words[1]
        assert (found.text, found.end - found.start) == (word, 2 * len(speech) - 1)
        assert found.confidence > 0.98


def test_numbers_in_a_row_share_the_speech():
    spoken = f"dial seven eight nine and wait till nineteen ten {PAUSE}we met"
    words, extra = said(spoken, "Dial 7 8 9 and wait till 1910. 2 We met")
    found = [words[x] for x in ("7", "8", "9", "1910.", "2")]
    assert found == ["seven", "eight", "nine", "nineteen ten", None] and not extra


def test_a_number_in_unspoken_text_takes_no_other_speech():
    words, extra = said("good morning hullo dear friends", "Good morning by 12 bikes dear friends")
    assert (words["12"], extra) == (None, ["hullo"])


def test_a_lacking_letter_takes_one_sound():
    assert said("die strase ist", "die straßße ist")[0]["straßße"] == "strase"
    words, extra = said(f"天河山{PAUSE}河", "天海山 7 河", Vocabulary(("<s>", *"天河山")))
    assert (words["海"], words["7"], extra) == ("河", None, [])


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
        patch.setattr(viterbi, "_STRETCH", 0)
        silent = viterbi.SilentSymbols(np.array([0]), np.array([], int))
        path = viterbi.best_path(top_symbols(scores.numpy()), [labels], silent)
    ours = np.where(path.words == 0, np.array(labels)[path.places], 0)
    assert ours.tolist() == forced_align(scores[None], torch.tensor([labels]))[0][0].tolist()


@pytest.mark.parametrize("limits", [(20_000, 25_000_000), (20_000, 400_000)])
def test_a_long_text_with_long_mismatches(monkeypatch, limits):
    """With the lower limit, the mismatches are searched in a band."""
    monkeypatch.setattr(anchors, "_SMALL", limits[0])
    monkeypatch.setattr(anchors, "_LARGEST", limits[1])
    sizes = []
    fill = viterbi._Lattice._fill
    monkeypatch.setattr(
        viterbi._Lattice, "_fill", lambda *x: sizes.append(len(x[1]) * len(x[2])) or fill(*x)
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
    monkeypatch.setattr(anchors, "_SMALL", 20_000)
    words = ["the", "green", "kettle", "sings", "at", "dawn"] * 60
    assert times(aligned(" ".join(words), " ".join(words))) == true_times(words)


def garbled(words, every):
    """As a poor model writes them, with so many wrong letters that there is no anchor."""
    draw = np.random.default_rng(0)
    return "".join(
        draw.choice(LATIN.symbols[2:-1]) if x != " " and n % every == 0 else x
        for n, x in enumerate(" ".join(words))
    )


def test_a_long_text_is_found_without_anchors(monkeypatch):
    monkeypatch.setattr(anchors, "_LARGEST", 1_000_000)
    intro, one, lost, two = (made_up_words(120, seed) for seed in range(4))
    truth = true_times([*intro, *one, *two])
    result = aligned(garbled([*intro, *one, *two], 3), " ".join([*one, *lost, *two]))
    expected = [*truth[120:240], *lost, *truth[240:]]
    assert np.mean([a == b for a, b in zip(times(result), expected, strict=True)]) > 0.97
    assert len(result.extra) == 1 and result.extra[0][1] == pytest.approx(truth[119][2], abs=30)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sets(st.integers(1, 39), max_size=6))
def test_blocks_that_hold_the_best_path_give_it(seed, cuts):
    draw = np.random.default_rng(seed)
    words = [draw.integers(1, 5, draw.integers(1, 4)).tolist() for _ in range(12)]
    frames = top_symbols(-draw.uniform(0, 6, (40, 5)).astype("f4"))
    silent = viterbi.SilentSymbols(np.array([0]), np.array([], int))
    whole = viterbi.best_path(frames, words, silent)
    done = np.maximum.accumulate([0, *whole.words])
    band = [
        viterbi.Block(slice(begin, end), slice(done[begin], 12))
        for begin, end in pairwise([0, *sorted(cuts), 40])
    ]
    assert np.array_equal(viterbi.best_path(frames, words, silent, band), whole)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(["garden", "we", "quiet", "boxes", PAUSE]), max_size=14),
    st.lists(st.sampled_from(["garden", "we", "quiet.", "7", "1910.", "—"]), max_size=8),
)
def test_no_speech_is_given_out_twice_and_no_number_has_a_pause(spoken, text):
    spoken = " ".join(spoken)
    result = aligned(spoken, " ".join([*text, "afterwards " * 4]).strip())
    spans = [(x.start, x.end) for x in result.words if x.end > x.start]
    assert spans == sorted(spans)
    assert all(a[1] <= b[0] for a, b in pairwise(sorted([*spans, *result.extra])))
    for word in result.words:
        if word.text[0].isdigit():
            assert "_" not in spoken[int(word.start) // 2 : int(word.end) // 2]


def test_a_misheard_short_word_stays_with_its_sentence():
    """Its letters fit either side of the pause as badly."""
    result = aligned(f"the garden x {PAUSE}x we carried boxes", "The garden. A we carried boxes")
    assert result.words[2].start == 2 * len(f"the garden x {PAUSE}")
