"""A channel whose polarity is inverted does not cancel the speech, and other stereo is its mean."""

import io

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from w2v_plugin.audio import reading
from w2v_plugin.audio.reading import decode_audio, stream_audio
from w2v_plugin.audio.samples import convert
from w2v_plugin.batching.augmentation import read_noise

RATE = 1000  # the lowest there is, so that a minute is few samples


def noise(seconds, seed=0, level=0.2):
    return np.random.default_rng(seed).normal(0, level, round(seconds * RATE)).astype("f")


def wav(sound):
    soundfile.write(file := io.BytesIO(), sound, RATE, "FLOAT", format="wav")
    return file.getvalue()


def streamed(content):
    return np.concatenate([*stream_audio("a", RATE, content)])


@pytest.mark.parametrize("seconds", [0.5, 45])
def test_files_arrays_and_noise_give_the_first_channel(tmp_path, seconds):
    speech = noise(seconds)
    stereo = np.c_[speech, -speech]
    (path := tmp_path / "a.wav").write_bytes(wav(stereo))
    audio, warning = decode_audio(str(path), RATE)
    assert warning is None
    [background] = read_noise(tmp_path, RATE, 1, (0, 0)).recordings
    for result in (audio, streamed(wav(stereo)), convert(stereo, RATE, RATE), background):
        np.testing.assert_array_equal(result, speech)


@pytest.mark.parametrize("pause", [3, 9.9, 19.99, 35])
def test_speech_after_and_between_pauses_of_unrelated_hiss(pause):
    speech = np.r_[np.zeros(round(pause * RATE)), noise(12), np.zeros(31 * RATE), noise(0.5, 1)]
    hiss = [noise(len(speech) / RATE, seed, 0.005) for seed in (2, 3)]
    stereo = np.c_[speech + hiss[0], hiss[1] - 0.8 * speech]
    np.testing.assert_allclose(streamed(wav(stereo)), 0.9 * speech, atol=0.03)


def test_an_ordinary_opening_before_inverted_speech():
    opening, speech = noise(30), noise(30, 1)
    stereo = np.r_[np.c_[opening, opening], np.c_[speech, -speech]]
    np.testing.assert_array_equal(streamed(wav(stereo)), np.r_[opening, speech])


def test_an_inverted_part_joined_to_a_mono_one():
    speech = noise(1)
    audio = streamed(wav(speech) + wav(np.c_[speech, -speech]))
    np.testing.assert_array_equal(audio, np.r_[speech, speech])


def test_one_inverted_pair_among_four_channels():
    speech = noise(1)
    audio = convert(np.outer(speech, [1, -1, 1, -1]), RATE, RATE)
    np.testing.assert_allclose(audio, speech, atol=1e-6)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.floats(0.2, 50), st.floats(-0.5, 1), st.floats(0, 2), st.integers(0, 99))
def test_ordinary_stereo_is_the_mean_of_its_channels(seconds, correlation, gain, seed):
    left = noise(seconds + 1, seed)
    right = gain * (correlation * left + (1 - correlation**2) ** 0.5 * noise(seconds + 1, seed + 1))
    stereo = np.c_[left, right].astype("f")
    np.testing.assert_array_equal(streamed(wav(stereo)), stereo.mean(1))


@pytest.mark.parametrize("values", [14, 2000, 19_998, 41_000])
def test_the_size_of_the_blocks_leaves_no_trace(monkeypatch, values):
    left = noise(47)
    stereo = np.c_[left, left * np.sign(np.sin(np.arange(len(left)) / 7777))].astype("f")
    whole = convert(stereo, RATE, RATE)
    assert np.abs(whole - stereo.mean(1)).max() > 0.1
    monkeypatch.setattr(reading, "BLOCK_VALUES", values)
    np.testing.assert_array_equal(streamed(wav(stereo)), whole)
