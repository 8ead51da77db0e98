"""Texts that do not belong to their clips are found, and right data stops no run."""

from types import SimpleNamespace

import numpy as np
import pytest

from w2v_plugin.corpus.checks import Report, check_label_order


def report_of(seconds, letters):
    name, report = SimpleNamespace(name="train"), Report()
    manifest = SimpleNamespace(path=name, where=str, line=int)
    labels = SimpleNamespace(path=name, counts=np.maximum(1, letters).astype(int))
    check_label_order(manifest, (16000 * seconds).astype(int), labels, report)
    return report


def speech(draw, count, spread=0.5, pace=0.15, silence=0.5, length=1.3, rate=14):
    seconds = draw.lognormal(length, spread, count)
    letters = rate * seconds * draw.lognormal(0, pace, count)
    return seconds + draw.uniform(0, silence, count), letters


SOUND = {
    "read": {},
    "spontaneous": {"spread": 0.8, "pace": 0.45},
    "long silences": {"silence": 4},
    "clips of one length": {"spread": 0.02, "pace": 0.5, "silence": 0},
    "nearly one length": {"spread": 0.1, "pace": 0.2},
}
SIZES = 1, 5, 12, 25, 60, 300


@pytest.mark.parametrize("kind", SOUND)
def test_sound_corpora_are_left_in_peace(kind):
    draw = np.random.default_rng(0)
    for count in (*SIZES * 20, 60_000):
        seconds, letters = speech(draw, count, **SOUND[kind])
        for order in (slice(None), np.argsort(seconds)):
            assert not report_of(seconds[order], letters[order]).warnings
    assert not report_of(draw.uniform(0.5, 5, 500), np.full(500, 4)).warnings  # one word


def single_words(draw, count):
    """The silence decides a clip's length."""
    return draw.lognormal(0.5, 0.4, count), draw.integers(2, 12, count)


def two_scripts(draw, count):
    """Short English clips, then long Chinese ones with fewer labels."""
    parts = speech(draw, count, 0.3), speech(draw, count, 0.3, length=2.2, rate=3)
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def same_prompts(draw, count):
    """Speaker after speaker reads the same ten sentences."""
    letters = np.resize(draw.integers(20, 120, 10), count)
    return letters / 14 * draw.lognormal(0, 0.2, count) + draw.uniform(0, 2, count), letters


def stray_lines(draw, count):
    """One clip in twenty has a long silence, and one in fifty a wrong text."""
    seconds, letters = speech(draw, count)
    seconds += 30 * (draw.random(count) < 0.05)
    return seconds, np.where(draw.random(count) < 0.02, draw.permutation(letters), letters)


def repeated_lines(draw, count):
    """Six clips, listed over and over."""
    return (np.resize(x, count) for x in speech(draw, 6, spread=0.3, silence=4))


UNUSUAL = single_words, two_scripts, same_prompts, stray_lines, repeated_lines


@pytest.mark.parametrize("corpus", UNUSUAL)
def test_unusual_corpora_stop_no_run(corpus):
    draw = np.random.default_rng(0)
    for count in (*SIZES * 20, 20_000):
        assert not report_of(*corpus(draw, count)).mistakes


@pytest.mark.parametrize("shift", [1, -1, 2, -3, 11])
@pytest.mark.parametrize(
    "count,first,last", [(40, 0, 40), (200, 100, 200), (70_000, 60_000, 70_000)]
)
def test_a_shifted_stretch_is_a_mistake(count, first, last, shift):
    seconds, letters = speech(np.random.default_rng(0), count)
    letters[first:last] = np.roll(letters, shift)[first:last]
    ((_, text),) = report_of(seconds, letters).mistakes
    assert f"{abs(shift)} line" in text and ("later" in text) == (shift > 0)
    assert abs(int(text.partition("about ")[2].split()[0]) - first) <= 5 + abs(shift)


def test_a_shift_shows_through_long_silences():
    seconds, letters = speech(np.random.default_rng(0), 2000, spread=0.25, silence=5)
    letters[1000:] = np.roll(letters, 1)[1000:]
    assert "1 line later" in report_of(seconds, letters).mistakes[0].text


@pytest.mark.parametrize("count,stops", [(2000, True), (20_000, False)])
def test_a_short_stretch_of_a_large_corpus_only_warns(count, stops):
    seconds, letters = speech(np.random.default_rng(0), count)
    letters[700:760] = np.roll(letters, 1)[700:760]
    report = report_of(seconds, letters)
    assert "1 line later" in report.warnings[0] and bool(report.mistakes) == stops


def test_texts_in_another_order_are_a_mistake():
    seconds, letters = speech(np.random.default_rng(0), 60)
    assert "same order" in report_of(seconds, letters[::-1]).mistakes[0].text
