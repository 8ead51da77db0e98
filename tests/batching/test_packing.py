"""The planner and the packer: every clip once, and no capacity exceeded."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from w2v_plugin.batching.packing import pack
from w2v_plugin.batching.shapes import plan_shapes
from w2v_plugin.encoders.wav2vec2.config import Architecture


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    count=st.sampled_from([1, 2, 17, 300, 9000]),
    longest=st.integers(1, 1500),
    skew=st.sampled_from([0.01, 1, 5]),
    room=st.floats(1, 12),
    max_shapes=st.integers(1, 3),
    max_clips=st.none() | st.integers(1, 9),
    seed=st.integers(0, 1000),
)
def test_every_clip_once_within_every_limit(
    count, longest, skew, room, max_shapes, max_clips, seed
):
    rng = np.random.default_rng(seed)
    frames = np.ceil(longest * rng.random(count) ** skew).astype(int).clip(1)
    labels = rng.integers(0, frames + 1)
    budget = int(room * (longest + 1))
    shapes = plan_shapes(frames, labels, budget, Architecture(), max_shapes, max_clips)
    assert len(shapes) <= max_shapes
    packing, seen = pack(frames, labels, shapes, 1, seed, max_clips), []
    for batch in range(len(packing)):
        shape, rows = packing[batch]
        assert shape in shapes and shape.rows * shape.frames <= budget
        assert 0 < len(rows) <= shape.rows
        assert sum(map(len, rows)) <= (max_clips or count)
        for row in rows:
            assert len(row) <= shape.slots
            assert (frames[row] + 1).sum() <= shape.frames and labels[row].sum() <= shape.labels
            seen += row
    assert sorted(seen) == list(range(count))


def test_the_seed_alone_decides_the_rows():
    frames = np.random.default_rng(0).integers(20, 300, 200)
    shapes = plan_shapes(frames, frames // 4, 2000, Architecture())

    def rows(seed):
        packing = pack(frames, frames // 4, shapes, 1, seed)
        return {frozenset(row) for batch in range(len(packing)) for row in packing[batch][1]}

    assert rows(1) == rows(1)
    assert len(rows(1) & rows(2)) < len(rows(1)) / 2


def test_one_shape_wastes_little_on_read_speech():
    frames = np.random.default_rng(0).integers(500, 800, 3000)
    (shape,) = plan_shapes(frames, frames // 4, 10000, Architecture())
    batches = len(pack(frames, frames // 4, [shape], 1, 0))
    assert frames.sum() / (batches * shape.rows * shape.frames) > 0.92
