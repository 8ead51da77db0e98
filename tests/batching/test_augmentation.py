"""Augmented clips are what the options say, fit the planned shapes, and are cached rightly."""

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from tests.batching.test_feature_cache import read_epoch
from tests.support import tiny_architecture, write_corpus, write_split
from w2v_plugin.backends import backend_of
from w2v_plugin.batching import augmentation as noises
from w2v_plugin.batching.augmentation import Augmentation, Noise, Take, read_noise
from w2v_plugin.batching.epochs import Epochs
from w2v_plugin.batching.packed_split import Batching, PackedSplit
from w2v_plugin.corpus.split import load_split
from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.errors import InputError
from w2v_plugin.plugin.settings import augmentation_of
from w2v_plugin.run.plan import describe_augmentation
from w2v_plugin.text.labels import read_dictionary
from w2v_plugin.train.features import Features
from w2v_plugin.train.settings import StepSettings

SPEEDS = (0.9, 1.0, 1.1)
TONE = (0.1 * np.sin(2 * np.pi * 1000 * np.arange(16000) / 16000)).astype("f4")
HISS = np.random.default_rng(0).normal(0, 0.3, 5000).astype("f4")


def packed(corpus, augmentation, max_tokens=96000, name="train", max_shapes=1):
    split = load_split(corpus, name, "ltr", read_dictionary(corpus / "dict.ltr.txt"))
    limits = max_tokens, None, max_shapes
    batching = Batching(tiny_architecture(), False, *limits, augmentation=augmentation)
    return PackedSplit(name, split, batching, True)


def uses(augmentation, audio, count=200):
    return [augmentation.apply(audio, 16000, Take(0, 0, 1.0, (1, n))) for n in range(count)]


def decibels(audio):
    return 10 * np.log10(np.square(audio, dtype=float).mean())


@pytest.mark.parametrize("speed", [0.8, 1.25])
def test_speed_moves_length_and_pitch(speed):
    played = Augmentation().apply(TONE, 16000, Take(0, 0, speed, (0, 0)))
    assert len(played) == 16000 / speed
    assert np.abs(np.fft.rfft(played)).argmax() * 16000 / len(played) == 1000 * speed


def test_gain_covers_its_range_and_stops_at_full_scale():
    gains = [decibels(x) - decibels(TONE) for x in uses(Augmentation(gain_db=6), TONE)]
    assert -6.001 < min(gains) < -5.5 and 5.5 < max(gains) < 6.001
    assert max(np.abs(x).max() for x in uses(Augmentation(gain_db=40), TONE)) == 1


def test_noise_comes_as_often_and_as_loud_as_asked():
    added = [x - TONE for x in uses(Augmentation(noise=Noise([HISS], 1, 0.25, (5, 20))), TONE, 400)]
    ratios = [decibels(TONE) - decibels(x) for x in added if x.any()]
    assert 75 < len(ratios) < 125 and 4.99 < min(ratios) < 6 and 19 < max(ratios) < 20.01


def test_silence_on_either_side_stays_finite():
    click = np.append(np.zeros(90_000, "f4"), np.float32(1))
    for audio, recording in ((TONE, click), (0 * TONE, HISS)):
        augmentation = Augmentation(gain_db=6, noise=Noise([recording], 1, 1, (5, 20)))
        assert np.isfinite(uses(augmentation, audio, 20)).all()


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    speeds=st.lists(st.sampled_from([0.5, 0.9, 1.0, 1.1, 2.0]), min_size=1, max_size=3),
    max_tokens=st.sampled_from([30000, 96000]),
    max_shapes=st.sampled_from([1, 3]),
)
def test_every_clip_comes_once_an_epoch_in_a_planned_shape(corpus, speeds, max_tokens, max_shapes):
    data = packed(corpus, Augmentation(tuple(speeds)), max_tokens, max_shapes=max_shapes)
    epochs, planned = Epochs(data, 1, 0), {(x.rows, x.frames * 320) for x in data.shapes}
    for _ in range(2):
        batches = list(epochs.next_epoch())
        assert {tuple(batch.audio.samples.shape) for batch in batches} <= planned
        assert sorted(x.clip for batch in batches for x in batch.places) == list(range(24))
        for batch in batches:
            lengths = batch.audio.lengths[batch.audio.lengths > 0].tolist()
            assert lengths == [x.frames.stop - x.frames.start for x in batch.places]


def test_a_clip_that_cannot_bear_a_speed_keeps_its_own(tmp_path):
    write_split(write_corpus(tmp_path), "train", ["abc|", "abcdeabcde|", "ab|"])
    lines = (tmp_path / "train.ltr").read_text().splitlines()
    (tmp_path / "train.ltr").write_text("\n".join([*lines[:2], "a b " * 10]))
    data = packed(tmp_path, Augmentation((0.5, 2.0)), max_tokens=40000)
    assert data.speeds.tolist() == [[0.5, 1, 0.5], [2, 2, 1]]
    _, slow, fast = describe_augmentation(data)
    assert "too long" in slow and "train.tsv:3" in slow
    assert "too short" in fast and "train.tsv:4" in fast


def test_epochs_differ_and_threads_change_nothing(corpus):
    augmentation = Augmentation(SPEEDS, 6, Noise([HISS], 1, 0.5, (5, 20)))
    alone, threaded = (Epochs(packed(corpus, augmentation), 1, workers) for workers in (0, 3))
    drawn = []
    for _ in range(2):
        for one, other in zip(alone.next_epoch(), threaded.next_epoch(), strict=True):
            assert torch.equal(one.audio.samples, other.audio.samples)
        drawn.append(alone.steps.speeds.tolist())
    assert drawn[0] != drawn[1] and set(drawn[0]) == set(SPEEDS)


def test_the_cache_serves_each_speed_its_own_features(corpus, device):
    network = CtcNetwork(tiny_architecture(), 10).to(device)
    features = Features(network, StepSettings(backend=backend_of(device)), None)
    varied, plain = packed(corpus, Augmentation(SPEEDS)), packed(corpus, Augmentation())
    frames = sum(int(varied.frames_at(varied.packed, speed).sum()) for speed in SPEEDS)
    features.cache.limit = features.cache.bytes_for(frames)
    assert all("features are cached" in line for line in features.choose([varied, plain]))
    features.fill(varied, threads=2)
    atol = 1e-4 if device.type == "cpu" else 1e-2
    decoded = [read_epoch(features, x, seed, atol) for seed in range(3) for x in (varied, plain)]
    assert 24 < sum(decoded) <= 72 if device.type == "cpu" else not any(decoded)


@pytest.mark.parametrize("options", [{"gain_db": 6}, {"noise": Noise([HISS], 1, 0.5, (5, 20))}])
def test_gain_and_noise_keep_the_cache_for_validation(corpus, options):
    network = CtcNetwork(tiny_architecture(), 10)
    features = Features(network, StepSettings(backend=backend_of(torch.device("cpu"))), None)
    varied, plain = packed(corpus, Augmentation(**options)), packed(corpus, Augmentation())
    assert "not cached" in features.choose([varied, plain])[0]
    assert varied.cache is None and plain.cache is not None


def test_a_large_folder_of_noise_is_shared_out_within_the_limit(tmp_path, monkeypatch):
    for number in range(6):
        soundfile.write(tmp_path / f"{number}.flac", np.tile(HISS / 2, 25), 8000)
    monkeypatch.setattr(noises, "MOST_NOISE_SECONDS", 72)
    assert [len(x) / 16000 for x in read_noise(tmp_path, 16000, 1, (0, 0)).recordings] == [12] * 6
    monkeypatch.setattr(noises, "MOST_NOISE_SECONDS", 35)
    noise = read_noise(tmp_path, 16000, 1, (0, 0))
    assert [len(x) / 16000 for x in noise.recordings] == [10] * 3 and noise.found == 6


def options(**given):
    usual = dict.fromkeys(["speed_factors", "noise_dir", "noise_prob", "noise_snr_db"])
    return OmegaConf.create({**usual, "gain_db": 0.0, "sample_rate": 16000, **given})


@pytest.mark.parametrize("typed", [[0.9, 1, 1.1], "0.9,1.0,1.1", "0.9, 1, 1.1"])
def test_speeds_as_people_type_them(typed):
    assert augmentation_of(options(speed_factors=typed)).speeds == SPEEDS


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"speed_factors": [90, 100, 110]}, "from 0.5 to 2"),
        ({"speed_factors": True}, "must be numbers"),
        ({"gain_db": -6}, "from 0 to 60"),
        ({"noise_prob": 0.3}, "needs task.noise_dir"),
        ({"noise_dir": "quiet", "noise_prob": 50}, "at most 1"),
        ({"noise_dir": "quiet", "noise_snr_db": [20, 5]}, "the lowest and then"),
        ({"noise_dir": "quiet"}, "only silence"),
        ({"noise_dir": "broken"}, "task.noise_dir: broken/a.wav"),
        ({"noise_dir": "absent"}, "task.noise_dir: absent"),
    ],
)
def test_bad_options_are_refused(given, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("quiet", "broken"):
        (tmp_path / name).mkdir()
    soundfile.write("quiet/a.wav", np.zeros(800), 16000)
    (tmp_path / "broken/a.wav").write_text("not audio")
    with pytest.raises(InputError, match=cause):
        augmentation_of(options(**given))
