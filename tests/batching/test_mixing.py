"""Several splits in one run: their shares, each clip's turns, and resuming."""

import io
import itertools
import logging
import math
import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.batching.sources import mixed, write_sources
from tests.plugin.test_endings import cut_short
from tests.support import tiny_architecture
from w2v_plugin.batching.epochs import BadClips, Epochs
from w2v_plugin.batching.packed_split import Batching, PackedSplit
from w2v_plugin.corpus.selection import Mix, Mixer
from w2v_plugin.corpus.split import JoinedSplits
from w2v_plugin.errors import InputError
from w2v_plugin.run.plan import describe_mix

seeded = settings(derandomize=True, deadline=None, max_examples=40)


def made_up(name, samples):
    """All of a split that planning and packing read."""
    members = {"name": name, "fingerprint": name, "sample_rate": 16000, "samples": samples}
    members |= {"label_counts": samples // 2000, "repeats": 0 * samples}
    return type("MadeUp", (SimpleNamespace,), {"__len__": lambda _: len(samples)})(**members)


@st.composite
def mixes(draw):
    """Joined splits that differ in their number of clips and in their lengths, and a mix."""
    rng, count = np.random.default_rng(draw(st.integers(0, 99))), draw(st.integers(2, 4))
    splits = [
        made_up(f"s{n}", rng.integers(4000, rng.integers(5000, 40000), draw(st.integers(1, 40))))
        for n in range(count)
    ]
    weights = st.lists(st.floats(0.1, 10), min_size=count, max_size=count)
    return JoinedSplits(splits), draw(
        st.builds(Mix, weights=weights) | st.builds(Mix, temperature=st.floats(0.5, 20))
    )


@seeded
@given(mixes(), st.integers(0, 99))
def test_shares_are_met_and_the_clips_of_a_split_take_turns(case, seed):
    split, mix = case
    usable = np.arange(len(split)) % 7 != 6
    usable[split.bounds[:-1]] = True
    mixer, epochs = Mixer(split, usable, mix), 200
    counts = np.array([mixer.counts(seed, epoch) for epoch in range(1, epochs + 1)])
    assert not counts[:, ~usable].any() and counts.any(axis=1).all()
    parts = [a + np.flatnonzero(usable[a:b]) for a, b in itertools.pairwise(split.bounds)]
    sizes = np.array([split.samples[own].sum() for own in parts], float)
    wanted = np.array(mix.weights or sizes ** (1 / mix.temperature))
    wanted /= wanted.sum()
    for own, share in zip(parts, wanted, strict=True):
        assert np.ptp(counts[:, own], axis=1).max() <= 1
        assert np.ptp(counts[:, own].cumsum(axis=0), axis=1).max() <= 1
        heard = counts[:, own].sum(axis=0) @ split.samples[own]
        assert abs(heard - epochs * share * sizes.sum()) <= 1.2 * split.samples[own].sum()
    assert mixer.shares() == pytest.approx(wanted, abs=1e-3)


@seeded
@given(mixes(), st.sampled_from([Mix(), Mix(temperature=1)]), st.integers(1, 10**6))
def test_without_a_setting_every_clip_comes_once(case, mix, epoch):
    assert (Mixer(case[0], np.ones(len(case[0]), bool), mix).counts(1, epoch) == 1).all()


@pytest.mark.parametrize(
    "mix,shares",
    [
        (Mix(temperature=math.inf), [0.5, 0.5]),
        (Mix(temperature=1e-300), [1, 0]),
        (Mix(weights=[1.5e308, 0.5e308]), [0.75, 0.25]),
    ],
)
def test_extreme_settings_neither_overflow_nor_drop_a_split(mix, shares):
    split = JoinedSplits([made_up("a", np.full(90, 16000)), made_up("b", np.full(1, 16000))])
    mixer = Mixer(split, np.ones(91, bool), mix)
    assert mixer.shares() == pytest.approx(shares, abs=1e-4)
    assert sum(mixer.counts(1, epoch) for epoch in range(1, 1001)).all()


def test_the_seed_chooses_what_a_thinned_split_starts_with():
    split = JoinedSplits([made_up("a", np.full(90, 16000)), made_up("b", np.full(10, 16000))])
    mixer = Mixer(split, np.ones(100, bool), Mix(weights=[1, 1]))
    first, again, other = (mixer.counts(seed, 1).tolist() for seed in (1, 1, 2))
    assert first == again != other and first[:50] != [1] * 50


def epochs_of(case, devices=1, rank=None, max_shapes=1):
    """Its batches are the clips of each step, with no audio."""
    split, mix = case
    limits = {"devices": devices, "rank": rank, "mix": mix}
    batching = Batching(tiny_architecture(), False, 64000, None, max_shapes, **limits)
    data = PackedSplit(split.name, split, batching, True)
    data.load = lambda steps, step, _: steps.clips_of(step).tolist()
    return Epochs(data, 3, 0)


def take(epochs, steps):
    endless = itertools.chain.from_iterable(epochs.next_epoch() for _ in itertools.count())
    return list(itertools.islice(endless, steps))


def resumed(old, new):
    """Through a file, as a checkpoint may hold plain data only."""
    torch.save(old.state_dict(), file := io.BytesIO())
    new.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return new


@settings(seeded, max_examples=15)
@given(mixes(), st.integers(1, 3), st.sampled_from([0, None]), st.integers(1, 2))
def test_a_run_that_resumes_after_every_step_equals_an_unbroken_one(case, devices, rank, shapes):
    epochs = epochs_of(case, devices, rank, shapes)
    whole = Epochs(epochs.data, epochs.seed, 2)
    for step in [step for _ in range(3) for step in whole.next_epoch()]:
        assert take(epochs, 1) == [step]
        epochs = resumed(epochs, Epochs(epochs.data, epochs.seed, 0))
    assert (epochs.epoch, epochs.position) == (4, 0)


@settings(seeded, max_examples=15)
@given(mixes(), st.lists(st.integers(1, 3), min_size=2, max_size=4), st.integers(1, 4))
def test_other_numbers_of_devices_finish_the_same_epochs(case, devices, steps):
    whole, epochs, heard = epochs_of(case), epochs_of(case), {}
    for count in devices:
        epochs = resumed(epochs, epochs_of(case, count))
        for _ in range(steps):
            (clips,) = take(epochs, 1)
            heard.setdefault(epochs.epoch, Counter()).update(clips)
    if not epochs.end_of_epoch():
        heard[epochs.epoch].update(itertools.chain(*epochs.next_epoch()))
    for clips in heard.values():
        assert clips == Counter(itertools.chain(*whole.next_epoch()))


def test_shapes_suit_the_mix_and_hold_the_clips_that_the_first_epoch_lacks():
    rng = np.random.default_rng(0)
    long = made_up("long", rng.integers(30000, 40000, 300))
    long.samples[7], long.label_counts[8] = 60000, 80
    split = JoinedSplits([long, made_up("short", rng.integers(3000, 5000, 30))])
    epochs = epochs_of((split, Mix(weights=[1, 9])))
    assert len(epochs.data.shapes) == 1 and epochs.data.padding(epochs.steps) < 0.15
    heard = [clip for _ in range(11) for step in epochs.next_epoch() for clip in step]
    assert set(heard) == set(range(330))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("sources"))


def test_two_splits_give_the_batches_of_their_union(sources):
    apart, union = Epochs(mixed(sources), 1, 0), Epochs(mixed(sources, ["train"]), 1, 0)
    batches = take(apart, 16)
    for one, other in zip(batches, take(union, 16), strict=True):
        assert one.seconds == other.seconds and apart.epoch > 1
        torch.testing.assert_close(one.audio + one.targets, other.audio + other.targets)
    assert any(len({place.clip < 24 for place in batch.places}) == 2 for batch in batches)


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    "old,new,words",
    [
        ({"weights": [1, 1]}, {"weights": [1, 3]}, r"train_a 50.0% .* to train_a 25.0% \(0.3"),
        ({"names": ["train"]}, {}, r"a single split to train_a .* \+ train_b "),
        ({"temperature": 2}, {"names": ["train_a"]}, r"train_a .* to a single split"),
    ],
)
def test_a_changed_mix_is_announced_and_starts_an_epoch(sources, caplog, old, new, words, finished):
    before = Epochs(mixed(sources, **old), 1, 0)
    take(before, len(before.steps) if finished else 2)
    after = resumed(before, Epochs(mixed(sources, **new), 1, 0))
    assert re.search(f"the mix has changed from {words}", caplog.text)
    assert (after.epoch, after.position) == (1 + finished, 0)
    assert len(after.steps.clips) == after.data.mixer.counts(1, after.epoch).sum()


def test_a_split_that_has_lost_a_clip_is_a_change_of_the_data(tmp_path, caplog):
    take(before := Epochs(mixed(write_sources(tmp_path), weights=[1, 3]), 1, 0), 2)
    for path in (tmp_path / "train_b.tsv", tmp_path / "train_b.ltr"):
        path.write_text("".join(path.read_text().splitlines(True)[:-1]))
    after = resumed(before, Epochs(mixed(tmp_path, weights=[1, 3]), 1, 0))
    assert caplog.messages == ["the training data has changed, so epoch 1 starts again"]
    assert after.position == 0


def test_the_same_shares_in_other_numbers_are_no_change(sources, caplog):
    caplog.set_level(logging.INFO)
    take(before := Epochs(mixed(sources, weights=[1, 3]), 1, 0), 2)
    after = resumed(before, Epochs(mixed(sources, weights=[0.1, 0.3]), 1, 0))
    assert after.position == 2 and not caplog.text


def test_a_repeated_bad_clip_is_named_once_and_leaves_the_seconds_each_time(tmp_path, caplog):
    cut_short(write_sources(tmp_path) / "train_b2.wav")
    data, bad = mixed(tmp_path, weights=[1, 9], max_tokens=10**6), BadClips(limit=1)
    batch = next(Epochs(data, 1, 0).next_epoch())
    lost = [clip for clip, _ in batch.unreadable]
    seconds = sum(data.split.samples[place.clip] for place in batch.places) / 16000
    assert len(lost) > 1 and batch.without(lost).seconds == pytest.approx(seconds)
    bad.note(data.split, batch.unreadable)
    bad.note(data.split.splits[1], [(2, "the same clip, met in validation")])
    assert caplog.text.count("skipping a clip") == 1
    assert "train_b.tsv:4 (train_b2.wav): is truncated" in caplog.text


def test_a_split_without_a_usable_clip_is_refused_by_its_own_name(sources):
    with pytest.raises(InputError, match=r"'train_b' has no usable clip. 5 of 5 .*train_b.tsv:2 "):
        mixed(sources, max_samples=14000)


def test_the_plan_states_each_split(sources):
    data = mixed(sources, weights=[1, 3])
    a, b = (x.samples.sum() / 16000 / 3600 for x in data.split.splits)
    pattern = r"mix: (\w+) has (\d+) clips, (\S+) h, (\S+)% of the audio, (\S+) repeats an epoch"
    found = [re.fullmatch(pattern, line).groups() for line in describe_mix(data)]
    assert [name for name, *_ in found] == ["train_a", "train_b"]
    wanted = [24, a, 25, (a + b) / 4 / a, 5, b, 75, 3 * (a + b) / 4 / b]
    assert [float(x) for _, *figures in found for x in figures] == pytest.approx(wanted, rel=0.03)
    assert not describe_mix(mixed(sources, ["train"]))
