from itertools import groupby

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from w2v_plugin.decode.windows import LONG_SILENCE, OVERLAP, WINDOW, Emissions, cut, join
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.search.greedy import collapse

SMALL_HOP = Wav2VecArchitecture(conv_layers=((8, 5, 4),))
SILENCES = st.lists(st.tuples(st.integers(0, 20_000), st.integers(500, 9000)), max_size=3)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(5, 30_000), st.integers(50, 40_000), SILENCES)
@example(3001 * 4, 1000, [])
@example(3001 * 4 + 1, 1000, [])
@example(3400 * 4 + 1, 1000, [])
@example(3401 * 4 + 1, 1000, [])
@example(20_000, 1000, [(3400, 2000)])  # it starts in an overlap
def test_cutting_and_joining_gives_every_frame_once(samples, block, silences):
    """The stand-in for the network answers each frame with the first sample that it sees."""
    audio = np.random.default_rng(0).choice([-1, 1], samples) * np.linspace(1, 2, samples)
    for start, length in silences:
        audio[start : start + length] = 0
    outputs, windows = [], list(cut(np.split(audio, range(block, samples, block)), SMALL_HOP))
    for window in windows:
        frames = window.audio[::4][: SMALL_HOP.frames(len(window.audio))]
        outputs.append(Emissions(frames, frames, frames[:, None]))
    for part in join(outputs, [window.start for window in windows])[:3]:
        np.testing.assert_array_equal(part.ravel(), audio[::4][: SMALL_HOP.frames(samples)])
    assert sum(window.fresh for window in windows) == samples
    for window in windows:  # none has both sound and a long silence
        longest = max((len(list(run)) for x, run in groupby(window.audio) if not x), default=0)
        assert longest <= 4 * (LONG_SILENCE + 10) or np.count_nonzero(window.audio) < 4 * 30


def test_clicks_do_not_end_a_silence():
    audio = np.random.default_rng(0).normal(0, 0.1, 38 * 16000)
    audio[32000:] *= np.arange(36 * 16000) % 64000 > 63840
    assert [window.start for window in cut([audio], Wav2VecArchitecture())] == [0, 125]


def test_a_minute_goes_through_whole_and_more_does_not():
    def lengths(seconds):
        return [
            len(w.audio)
            for w in cut([np.zeros(16000, np.float32)] * seconds, Wav2VecArchitecture())
        ]

    assert lengths(60) == [960_000]
    assert max(lengths(61)) == 320_080


@pytest.mark.parametrize("shift", [-2, -1, 1, 2])
@pytest.mark.parametrize("place", range(OVERLAP // 2 - 3, OVERLAP // 2 + 3))
def test_a_letter_that_two_windows_place_differently_is_written_once(place, shift):
    left, right = np.zeros((2, WINDOW), dtype=int)
    left[WINDOW - OVERLAP + place] = right[place + shift] = 5
    joined = join([Emissions(path, path, None) for path in (left, right)], [0, 800])
    assert collapse(joined.best, 0) == [5]


@pytest.mark.parametrize("lag", [-2, -1, 1, 2, 3])
@pytest.mark.parametrize("seed", range(8))
def test_pieces_that_one_window_writes_later_throughout_are_written_once(lag, seed):
    draw = np.random.default_rng(seed)
    times = np.cumsum(draw.integers(2, 6, 200))
    times = times[times < 440]
    whole = np.zeros(450, int)
    whole[times] = pieces = draw.permutation(999)[: len(times)] + 1
    paths = whole[:250], np.roll(whole, lag)[200:]
    joined = join([Emissions(path, path, None) for path in paths], [0, 200])
    assert collapse(joined.best, 0) == pieces.tolist()
