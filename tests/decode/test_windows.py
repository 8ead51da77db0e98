import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from w2v_plugin.decode.greedy import collapse
from w2v_plugin.decode.windows import OVERLAP, WINDOW, Emissions, cut, join
from w2v_plugin.encoders.wav2vec2.config import Architecture

SMALL_HOP = Architecture(conv_layers=((8, 5, 4),))


@settings(derandomize=True, max_examples=60)
@given(st.integers(5, 30_000), st.integers(50, 40_000))
@example(3001 * 4, 1000)
@example(3001 * 4 + 1, 1000)
@example(3400 * 4 + 1, 1000)
@example(3401 * 4 + 1, 1000)
def test_cutting_and_joining_gives_every_frame_once(samples, block):
    """The stand-in for the network answers each frame with the first sample that it sees."""
    audio = np.arange(samples, dtype=np.float32)
    outputs = []
    for window in cut(np.split(audio, range(block, samples, block)), SMALL_HOP):
        frames = window[::4][: SMALL_HOP.frames(len(window))]
        outputs.append(Emissions(frames, frames, frames[:, None]))
    for part in join(outputs)[:3]:
        np.testing.assert_array_equal(part.ravel(), 4 * np.arange(SMALL_HOP.frames(samples)))


def test_a_minute_goes_through_whole_and_more_does_not():
    def lengths(seconds):
        return [len(w) for w in cut([np.zeros(16000, np.float32)] * seconds, Architecture())]

    assert lengths(60) == [960_000]
    assert max(lengths(61)) == 320_080


@pytest.mark.parametrize("shift", [-2, -1, 1, 2])
@pytest.mark.parametrize("place", range(OVERLAP // 2 - 3, OVERLAP // 2 + 3))
def test_a_letter_that_two_windows_place_differently_is_written_once(place, shift):
    left, right = np.zeros((2, WINDOW), dtype=int)
    left[WINDOW - OVERLAP + place] = right[place + shift] = 5
    joined = join([Emissions(path, path, None) for path in (left, right)])
    assert collapse(joined.best, 0) == [5]
