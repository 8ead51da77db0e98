"""A clip over `max_tokens` has a batch of its own, and changes no other clip's."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from w2v_plugin.batching.augmentation import Augmentation
from w2v_plugin.batching.packed_split import Batching, PackedSplit
from w2v_plugin.batching.shapes import Hardware
from w2v_plugin.corpus.split import Split
from w2v_plugin.encoders.architecture import Wav2VecArchitecture

MODEL, TOKENS = Wav2VecArchitecture(), 320_000


class Lengths(Split):
    """A split without audio."""

    name, sample_rate = "train", 16000

    def __init__(self, seconds):
        self.samples = (seconds * 16000).astype(np.int64)
        self.label_counts = (seconds * 14).astype(np.int64)
        self.repeats = np.zeros_like(self.samples)

    def __len__(self):
        return len(self.samples)


def batches_of(data, seed, first=0):
    """Each batch that a device takes: its shape, and its rows' takes with clips from `first`."""
    steps, found = data.steps(seed, shuffle=True), []
    for batch in steps.table[steps.table >= 0]:
        shape, rows = data.rows_of(steps, np.array([batch]))
        found.append((shape, [[x._replace(clip=x.clip - first) for x in row] for row in rows]))
    return sorted(found)


def assert_only_adds_lone_batches(data, plain, count, seed=1):
    """`data` has `count` long clips before those of `plain`."""
    batches = batches_of(data, seed, first=count)
    lone = [batch for batch in batches if batch[1][0][0].clip < 0]
    assert [batch for batch in batches if batch not in lone] == batches_of(plain, seed)
    assert sorted(take.clip for _, ((take,),) in lone) == list(range(-count, 0))
    for shape, ((take,),) in lone:
        assert shape in data.shapes and take.frames < shape.frames
        assert data.split.label_counts[take.clip + count] <= shape.labels


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(
    long=st.lists(st.floats(20.1, 90), min_size=1, max_size=12),
    speeds=st.sampled_from([(1.0,), (0.9, 1.0, 1.1)]),
    devices=st.sampled_from([1, 3]),
    compiled=st.booleans(),
    seed=st.integers(0, 9),
)
def test_long_clips_only_add_batches_of_their_own(long, speeds, devices, compiled, seed):
    short = np.random.default_rng(seed).uniform(1, 19.9, 20)
    how = {"hardware": Hardware(128, 1, devices), "rank": None} if compiled else {}
    how |= {"devices": devices, "augmentation": Augmentation(speeds)}
    batching = Batching(MODEL, False, TOKENS, None, 3, **how)
    data, plain = (
        PackedSplit("train", Lengths(x), batching, True) for x in (np.append(long, short), short)
    )
    assert_only_adds_lone_batches(data, plain, len(long), seed)
    assert len(data.shapes) <= len(plain.shapes) + 3
    steps = data.steps(seed, shuffle=True)
    for step in steps.table if compiled else ():  # its devices share one tensor
        assert len({steps.packing[batch][0] for batch in step[step >= 0]}) == 1
