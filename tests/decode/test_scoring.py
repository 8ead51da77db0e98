import jiwer
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from w2v_plugin.decode.scoring import (
    Errors,
    character_errors,
    describe_error_rate,
    interval,
    total,
    word_errors,
)

texts = st.lists(st.sampled_from(["a", "b", "ab", "è", "猫"]), max_size=8).map(" ".join)


def test_a_case_worked_by_hand():
    assert word_errors("the cat sat on the mat", "cat sit on the mat now") == Errors(6, 1, 1, 1)
    assert character_errors("a  b", "ab") == Errors(3, 0, 1, 0)


@settings(derandomize=True)
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=4))
def test_counts_and_rates_are_jiwers(pairs):
    references, hypotheses = map(list, zip(*pairs, strict=True))
    words = jiwer.process_words(references, hypotheses)
    characters = jiwer.process_characters(references, hypotheses)
    for count, theirs, rate in (
        (word_errors, words, words.wer),
        (character_errors, characters, characters.cer),
    ):
        ours = total(map(count, references, hypotheses))
        assert ours.substitutions == theirs.substitutions
        assert (ours.deletions, ours.insertions) == (theirs.deletions, theirs.insertions)
        assert ours.percent == pytest.approx(100 * rate)


def test_the_interval_is_that_of_theory_for_independent_clips():
    clips = [Errors(1, 1)] * 300 + [Errors(1)] * 700
    half = 196 * (0.3 * 0.7 / 1000) ** 0.5
    assert interval(clips) == pytest.approx((30 - half, 30 + half), abs=0.3)
    low, high = interval([Errors(10, 10)] * 30 + [Errors(10)] * 70)  # the same errors, in clusters
    assert high - low == pytest.approx(2 * half * 10**0.5, rel=0.15)


def test_a_change_is_paired_clip_by_clip():
    before = [Errors(10, n % 9 + 1) for n in range(50)]
    assert interval([Errors(10, n % 9) for n in range(50)], before) == (-10, -10)


@pytest.mark.parametrize(
    ("cer", "verdict"),
    [
        (0, "under 5% is good"),
        (4.99, "under 5% is good"),
        (5, "of 5% to 15% is fair"),
        (20, "of 15% to 30% is poor"),
        (41.2, "of 30% to 60% is bad"),
        (60, "of 60% or more is of no use"),
        (250, "of 60% or more is of no use"),
    ],
)
def test_an_error_rate_gets_a_verdict(cer, verdict):
    assert describe_error_rate(cer).startswith(f"As a rule of thumb, text with a CER {verdict}")
