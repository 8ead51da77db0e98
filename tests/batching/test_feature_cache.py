"""The feature cache serves what the extractor would compute, within its limit."""

import functools

import pytest
import torch

from tests.batching.sources import mixed, write_sources
from tests.gpu.pretend import pretend_gpu
from tests.plugin.test_faults import spoil
from tests.support import tiny_architecture, write_corpus
from w2v_plugin.backends import backend_of
from w2v_plugin.backends.cuda import Cuda
from w2v_plugin.batching.packed_split import Batching, PackedSplit
from w2v_plugin.corpus.split import load_split
from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.errors import InputError
from w2v_plugin.text.labels import read_dictionary
from w2v_plugin.train.features import Features
from w2v_plugin.train.settings import StepSettings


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
    features = Features(network, StepSettings(backend=backend_of(torch.device("cpu"))), None)
    for name, clips in (("train", 24), ("valid", 7)):
        features.choose([data := packed(corpus, network, name)])
        assert [read_epoch(features, data, seed) for seed in (0, 1)] == [clips, 0]


def test_a_mix_keeps_each_clip_once_and_shares_it_with_validation(device, tmp_path):
    folder = write_sources(tmp_path)
    network = CtcNetwork(tiny_architecture(), 10).to(device)
    features = Features(network, StepSettings(backend=backend_of(device)), None)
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
    features = Features(network, StepSettings(backend=backend_of(torch.device("cpu"))), 2e-5)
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
    features = Features(network, StepSettings(backend=backend_of(device)), gigabytes)
    splits = [packed(corpus, network, name) for name in ("train", "valid")]
    lines = features.choose(splits)
    for data in splits:
        features.fill(data, threads=2)
    return features, splits, lines


def test_xla_caches_a_split_whole_or_not_at_all(accelerator, corpus):
    if accelerator.type != "xla":
        pytest.skip("a GPU has room of its own")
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


# A simulated GPU


@pytest.fixture
def on_gpu(monkeypatch, corpus):
    """Makes a cache that has chosen the training split, and whose rehearsal left `room` bytes."""
    pretend_gpu(patch=monkeypatch.setattr)
    monkeypatch.setenv("W2V_KERNELS", "plain")  # or the estimate would check the CTC, interpreted

    def choose(room=10**9, gigabytes=None, **settings):
        network, gpu = CtcNetwork(tiny_architecture(), 10), Cuda(torch.device("cpu"))
        features = Features(network, StepSettings(backend=gpu, **settings), gigabytes)
        features.choose([data := packed(corpus, network)])
        if data.cache is not None:
            peak = features._device_room(gpu.usable_memory(), 0, 2) - room
            features.fill = functools.partial(features.fill, peak=peak)
        return features, data

    return choose


def test_a_gpu_keeps_what_fits_beside_the_peak_and_pins_the_rest(on_gpu, monkeypatch):
    features, data = on_gpu(room=30_000)
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: pinned.append(x) or x)
    features.fill(data, threads=2)
    cache, blocks = features.cache, {x.untyped_storage().data_ptr() for x in pinned}
    entries = [cache.get(data.key(clip, 1)) for clip in range(24)]
    spilled = sum(x.nbytes for x in entries if x.untyped_storage().data_ptr() in blocks)
    on_device = sum(x.nbytes for x in entries) - spilled
    assert 25_000 < on_device <= 30_000
    assert spilled == cache.size == cache.bytes_for(data.frames.sum()) - on_device > 0
    assert read_epoch(features, data, 0) == 0


def test_what_neither_holds_is_extracted_at_each_use(on_gpu):
    features, data = on_gpu(room=20_000, gigabytes=2e-5)
    features.fill(data, threads=2)
    assert 0 < features.cache.size <= 20_000
    assert 24 > read_epoch(features, data, 0) == read_epoch(features, data, 1) > 0


def test_the_default_follows_the_host_and_0_turns_the_device_off_too(on_gpu):
    assert on_gpu(host_memory=30 * 10**9)[0].cache.limit == pytest.approx(10**10)
    assert on_gpu(gigabytes=0)[1].cache is None


def hold_rows(features, most):
    """The extractor's first layer runs out of memory on more."""

    def check(_, arguments):
        if len(arguments[0].samples) > most:
            raise torch.OutOfMemoryError

    return features.encoder.feature_extractor.conv_layers[0].register_forward_pre_hook(check)


def test_filling_works_uncompiled_in_batches_that_fit(on_gpu):
    features, data = on_gpu()
    extractor = features.encoder.feature_extractor
    extractor.forward = torch.compile(extractor.forward, backend=lambda *_: pytest.fail("compiled"))
    hook = hold_rows(features, 1)
    assert data.shapes[0].rows > 1
    features.fill(data, threads=2)
    hook.remove()
    del extractor.forward
    assert read_epoch(features, data, 0) == 0


def test_a_row_that_cannot_be_extracted_has_a_way_out(on_gpu):
    features, data = on_gpu()
    hold_rows(features, 0)
    with pytest.raises(InputError, match=r"task\.max_sample_size"):
        features.fill(data, threads=2)
