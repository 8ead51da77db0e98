"""The feature cache serves what the extractor would compute, within its limit."""

import pytest
import torch

from tests.batching.sources import mixed, write_sources
from tests.plugin.test_faults import spoil
from tests.support import tiny_architecture, write_corpus
from w2v_plugin.backends import backend_of
from w2v_plugin.batching.batches import Batching, PackedSplit
from w2v_plugin.corpus.dictionary import read_dictionary
from w2v_plugin.corpus.split import load_split
from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.train.features import Features
from w2v_plugin.train.settings import Settings


def packed(corpus, network, name="train"):
    split = load_split(corpus, name, "ltr", read_dictionary(corpus / "dict.ltr.txt"))
    return PackedSplit(name, split, Batching(network.architecture, False, 96000, None, 1), True)


def read_epoch(features, data, seed, atol=1e-4):
    """Checks every clip against the extractor, and gives the number that had to be decoded."""
    steps, decoded = data.steps(seed, True, data.mixer.counts(seed, 1)), 0
    for step in range(len(steps)):
        batch = data.load(steps, step)
        features.complete(batch)
        decoded += len(batch.uncached)
        audio = data.collate(data.rows_of(steps, steps.table[step])[1], data.shapes[0])
        fresh = features.encoder.feature_extractor(audio.to(features.backend.device)).cpu()
        for _, row, frames, _ in batch.places:
            served = batch.audio.features[row, frames]
            torch.testing.assert_close(served, fresh[row, frames], rtol=0, atol=atol)
    return decoded


@pytest.mark.parametrize("kind", ["base", "large"])
def test_clips_are_found_again_in_any_place_and_splits_are_kept_apart(corpus, kind):
    network = CtcNetwork(tiny_architecture(kind), 10)
    features = Features(network, Settings(backend=backend_of(torch.device("cpu"))), None)
    for name, clips in (("train", 24), ("valid", 7)):
        features.choose([data := packed(corpus, network, name)])
        assert [read_epoch(features, data, seed) for seed in (0, 1)] == [clips, 0]


def test_a_mix_keeps_each_clip_once_and_shares_it_with_validation(device, tmp_path):
    folder = write_sources(tmp_path)
    network = CtcNetwork(tiny_architecture(), 10).to(device)
    features = Features(network, Settings(backend=backend_of(device)), None)
    mix, part = mixed(folder, weights=[1, 4]), packed(folder, network, "train_b")
    features.cache.limit = features.cache.bytes_for(int(mix.frames.sum()))
    assert all("features are cached" in line for line in features.choose([mix, part]))
    features.fill(mix, threads=2)
    atol = 1e-4 if device.type == "cpu" else 1e-2
    read_epoch(features, mix, 0, atol)
    assert read_epoch(features, part, 0, atol) == 0
    met = mix.mixer.counts(0, 1) > 0 if device.type == "cpu" else mix.packed
    assert features.cache.size == features.cache.bytes_for(mix.frames[met].sum())


def test_a_cpu_keeps_what_fits(corpus):
    network = CtcNetwork(tiny_architecture(), 10)
    features = Features(network, Settings(backend=backend_of(torch.device("cpu"))), 2e-5)
    features.choose([data := packed(corpus, network)])
    assert read_epoch(features, data, 0) > read_epoch(features, data, 1) > 0
    assert 0 < features.cache.size <= 20_000


@pytest.fixture
def accelerator(device):
    if device.type == "cpu":
        pytest.skip("a CPU caches clip by clip")
    return device


def cached_on(device, corpus, gigabytes):
    network = CtcNetwork(tiny_architecture(), 10).to(device)
    features = Features(network, Settings(backend=backend_of(device)), gigabytes)
    splits = [packed(corpus, network, name) for name in ("train", "valid")]
    lines = features.choose(splits)
    for data in splits:
        features.fill(data, threads=2)
    return features, splits, lines


def test_an_accelerator_caches_a_split_whole_or_not_at_all(accelerator, corpus):
    features, (train, valid), lines = cached_on(accelerator, corpus, 4e-5)
    assert "train features are not cached" in lines[0] and "valid features are cached" in lines[1]
    assert train.load(train.steps(0, True), 0).audio.features is None
    assert features.cache.size == 4 * 16 * valid.frames.sum()
    assert read_epoch(features, valid, 5, atol=1e-2) == 0


def test_a_clip_that_overflows_spoils_no_other_in_the_cache(accelerator, tmp_path):
    corpus = spoil(write_corpus(tmp_path), [5], 3e38)
    features, (train, _), _ = cached_on(accelerator, corpus, None)
    steps = train.steps(0, shuffle=False)
    rows = train.rows_of(steps, steps.table[:, 0])[1]
    assert any(take.clip == 5 and row[1:] for row in rows for take in row)
    assert [n for n in range(24) if not features.cache.get(("train", n, 1)).isfinite().all()] == [5]
