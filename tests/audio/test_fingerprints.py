"""Known clips are found within other recordings, and other takes of their words are not."""

import io

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from w2v_plugin.audio.fingerprints import RATE, KnownSounds
from w2v_plugin.audio.reading import stream_audio


def voice(words, take=0, seconds=1.0):
    """A buzz through moving formants. `words` seeds their course, and `take` the pitch and pace."""
    said, spoken = np.random.default_rng(words), np.random.default_rng([words, take])
    time = np.arange(round(seconds * RATE)) / RATE

    def course(rng, low, high, pace=1.0):
        return np.interp(pace * time, np.arange(40) / 8, rng.uniform(low, high, 40))

    pitch, pace = course(spoken, 100, 140), spoken.uniform(0.95, 1.05)
    phase, tones = 2 * np.pi * pitch.cumsum() / RATE, np.arange(1, 31)[:, None]
    formants = [course(said, *x, pace) for x in ((300, 800), (900, 2200), (2300, 3200))]
    gains = sum(1 / (1 + ((tones * pitch - x) / 120) ** 2) for x in formants)
    return (0.1 * (gains * np.sin(tones * phase)).sum(0)).astype(np.float32)


def stored(audio, rate, **kind):
    soundfile.write(file := io.BytesIO(), soxr.resample(audio, RATE, rate), rate, **kind)
    return np.concatenate(list(stream_audio("stored", RATE, file.getvalue())))


CLIPS = [voice(n, seconds=0.5 + n / 4) for n in range(6)]
KNOWN = KnownSounds([*CLIPS, np.zeros(RATE, np.float32), np.zeros(0, np.float32)])
CHANGES = {
    "quieter and inverted": lambda x: -0.05 * x,
    "telephone": lambda x: stored(x, 8000, format="WAV", subtype="ULAW"),
    "mp3": lambda x: stored(x, 44100, format="MP3"),
    "opus": lambda x: stored(x, 48000, format="OGG", subtype="OPUS"),
}


@pytest.mark.parametrize("change", CHANGES)
@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(0, len(CLIPS) - 1), st.integers(0, RATE))
def test_a_clip_is_found_where_it_lies(change, clip, before):
    recording = np.concatenate([voice(50)[:before], CLIPS[clip], voice(51)])
    (found,) = KNOWN.find(CHANGES[change](recording))
    place = before / RATE, (before + len(CLIPS[clip])) / RATE
    assert found.clip == clip and found[1:] == pytest.approx(place, abs=0.04)


def test_a_part_of_a_clip_and_a_repeat_are_found():
    (found,) = KNOWN.find(CLIPS[5][RATE // 2 : -RATE // 2])
    assert found == pytest.approx((5, -0.5, 1.25), abs=0.04)
    (found,) = KnownSounds([voice(7, seconds=4.5)]).find(
        np.concatenate(
            [voice(50, seconds=2), voice(7, seconds=4.5)[RATE : 2 * RATE], voice(51, seconds=3)]
        )
    )
    assert found.start == pytest.approx(1, abs=0.04)
    starts = [x.start for x in KNOWN.find(np.tile(CLIPS[2], 2))]
    assert starts == pytest.approx([0, 1], abs=0.04)


def test_other_takes_and_silence_are_not_found():
    takes = [voice(words, take, 2) for words in range(6) for take in (1, 2, 3)]
    for audio in (np.concatenate(takes), np.zeros(RATE, np.float32), CLIPS[0][:100]):
        assert KNOWN.find(audio) == []
