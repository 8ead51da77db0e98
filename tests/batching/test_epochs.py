"""The loader works ahead, across epochs and on several rows at once, and changes no batch."""

import re
import threading
from dataclasses import replace

import pytest
import torch

from tests.support import tiny_architecture
from w2v_plugin.batching.epochs import Epochs
from w2v_plugin.batching.packed_split import Batching, PackedSplit
from w2v_plugin.corpus.split import load_split
from w2v_plugin.text.labels import read_dictionary


@pytest.fixture
def data(corpus):
    split = load_split(corpus, "train", "ltr", read_dictionary(corpus / "dict.ltr.txt"))
    batching = Batching(tiny_architecture(), False, 32000, None, 1, devices=4, rank=None)
    return PackedSplit("train", split, batching, True)


def test_workers_change_no_batch(data):
    alone, threaded = Epochs(data, 1, 0), Epochs(data, 1, 4)
    for _ in range(3):
        for one, other in zip(alone.next_epoch(), threaded.next_epoch(), strict=True):
            torch.testing.assert_close(one.audio + one.targets, other.audio + other.targets)
            assert alone.state_dict()["iterations_in_epoch"] == threaded.position


def test_the_next_epoch_is_loading_before_it_is_asked_for(data):
    loaded = threading.Semaphore(0)
    epochs = Epochs(data, 1, 2, lambda batch: loaded.release() or batch)
    steps = len(list(epochs.next_epoch()))
    assert all(loaded.acquire(timeout=60) for _ in range(steps + 2))
    assert epochs.epoch == 1 and epochs.state_dict()["finished"]


def test_a_whole_update_and_more_is_loaded_ahead(data):
    loaded = threading.Semaphore(0)
    data.batching = replace(data.batching, update_steps=20)
    epochs = Epochs(data, 1, 2, lambda batch: loaded.release() or batch)
    next(epochs.next_epoch())
    assert all(loaded.acquire(timeout=60) for _ in range(1 + 21))


def test_the_batches_ahead_are_bounded(data):
    data.batching = replace(data.batching, update_steps=10**6)
    assert (
        1.9e9 < data.steps_ahead(2) * 4 * data.shapes[0].rows * data.shapes[0].frames * 320 <= 2e9
    )


def test_loader_threads_use_one_core_and_leave_the_reader_its_own(data):
    before, seen = torch.get_num_threads(), set()
    torch.set_num_threads(3)
    try:
        epochs = Epochs(data, 1, 2, lambda batch: seen.add(torch.get_num_threads()) or batch)
        assert list(epochs.next_epoch()) and seen == {1} and torch.get_num_threads() == 3
        limits = re.findall(r"_get_max_threads\(\) : (\d+)", torch.__config__.parallel_info())
        assert set(limits) <= {"3"}  # OpenMP's and MKL's
    finally:
        torch.set_num_threads(before)


def test_the_devices_rows_are_read_at_the_same_time(data, monkeypatch):
    """Each row's first clip waits for the three other rows."""
    steps, meeting, read = data.steps(0, False), threading.Barrier(4, timeout=60), data.split.audio
    firsts = {row[0].clip for row in data.rows_of(steps, steps.table[0])[1]}

    def audio(clip):
        if clip in firsts:
            meeting.wait()
        return read(clip)

    monkeypatch.setattr(data.split, "audio", audio)
    assert data.load(steps, 0, threads=4).audio.lengths[:, 0].count_nonzero() == 4
