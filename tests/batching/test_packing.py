"""The planner and the packer: every clip once, and no capacity exceeded."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from w2v_plugin.batching.packing import pack
from w2v_plugin.batching.shapes import Hardware, plan_shapes
from w2v_plugin.encoders.architecture import Wav2VecArchitecture


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    count=st.sampled_from([1, 2, 17, 300, 9000]),
    longest=st.integers(1, 1500),
    skew=st.sampled_from([0.01, 1, 5, 100]),
    room=st.floats(1, 12),
    max_shapes=st.integers(1, 3),
    max_clips=st.none() | st.integers(1, 9),
    seed=st.integers(0, 1000),
    hardware=st.sampled_from([Hardware(), Hardware(128, 1, 8)]),
)
def test_every_clip_once_within_every_limit(
    count, longest, skew, room, max_shapes, max_clips, seed, hardware
):
    rng = np.random.default_rng(seed)
    frames = np.ceil(longest * rng.random(count) ** skew).astype(int).clip(1)
    labels = rng.integers(0, frames + 1)
    budget = int(room * (longest + 1))
    shapes = plan_shapes(
        frames, labels, budget, Wav2VecArchitecture(), max_shapes, max_clips, hardware
    )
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
    shapes = plan_shapes(frames, frames // 4, 2000, Wav2VecArchitecture())

    def rows(seed):
        packing = pack(frames, frames // 4, shapes, 1, seed)
        return {frozenset(row) for batch in range(len(packing)) for row in packing[batch][1]}

    assert rows(1) == rows(1)
    assert len(rows(1) & rows(2)) < len(rows(1)) / 2


def test_one_shape_wastes_little_on_read_speech():
    frames = np.random.default_rng(0).integers(500, 800, 3000)
    (shape,) = plan_shapes(frames, frames // 4, 10000, Wav2VecArchitecture())
    batches = len(pack(frames, frames // 4, [shape], 1, 0))
    assert frames.sum() / (batches * shape.rows * shape.frames) > 0.92


XLA = Hardware(multiple=128, common_shapes=1)


def work(frames, shapes):
    """Over that of the clips' frames alone."""
    packing, cost = pack(frames, frames // 4, shapes, 1, 0), Wav2VecArchitecture().row_cost
    used = [packing[batch][0] for batch in range(len(packing))]
    return sum(shape.rows * cost(shape.frames, shape.slots) for shape in used) / frames.sum()


@pytest.mark.parametrize("multiple", [8, 16, 128])
@pytest.mark.parametrize("longest,budget", [(665, 10000), (768, 10000), (1230, 4000), (750, 1000)])
def test_widths_are_multiples_that_the_hardware_likes(multiple, longest, budget):
    frames = np.append(np.random.default_rng(0).integers(50, longest, 500), longest)
    shapes = plan_shapes(
        frames, frames // 4, budget, Wav2VecArchitecture(), 4, None, Hardware(multiple)
    )
    assert all(shape.frames % multiple == 0 for shape in shapes)


def test_one_word_clips_get_the_slots_that_fill_a_wide_row():
    frames = np.append(np.random.default_rng(0).integers(10, 20, 30000), 1900)
    (shape,) = plan_shapes(frames, frames // 4, 10000, Wav2VecArchitecture(), 1, None, XLA)
    batches = len(pack(frames, frames // 4, [shape], 1, 0))
    assert shape.slots > 100 and frames.sum() / (batches * shape.rows * shape.frames) > 0.85


@pytest.mark.parametrize("outliers", [[5999], [2500, 3000, 5999]])
@pytest.mark.parametrize("count", [700, 20000])
def test_outliers_get_a_shape_of_their_own(count, outliers):
    short = np.random.default_rng(0).integers(30, 250, count)
    (usual,) = plan_shapes(short, short // 4, 10000, Wav2VecArchitecture(), 3, None, XLA)
    frames = np.append(short, outliers)
    shapes = plan_shapes(frames, frames // 4, 10000, Wav2VecArchitecture(), 3, None, XLA)
    assert shapes[0].frames < 1000 < 6000 <= shapes[-1].frames
    assert work(frames, shapes) < (1.3 if count < 1000 else 1.05) * work(short, [usual])


def test_a_width_whose_attention_does_not_fit_is_passed_over():
    frames = np.random.default_rng(0).integers(300, 700, 3000)
    arguments = frames, frames // 4, 10000, Wav2VecArchitecture(), 1, None
    (free,) = plan_shapes(*arguments, XLA)
    (held,) = plan_shapes(*arguments, Hardware(128, 1, fits=lambda x: x.frames < free.frames))
    assert 700 < held.frames < free.frames and held.rows == 10000 // held.frames


@pytest.mark.parametrize("multiple", [8, 128])
def test_a_batch_that_does_not_fit_is_not_halved_in_silence(multiple):
    frames = np.append(np.random.default_rng(0).integers(500, 800, 3000), 1750)
    small = Hardware(multiple, fits=lambda shape: shape.rows * shape.frames < 3000)
    (shape,) = plan_shapes(frames, frames // 4, 4000, Wav2VecArchitecture(), 1, None, small)
    assert shape.rows * shape.frames > 3500  # and the plan warns
