"""Any number of devices trains on the recipe's audio an update. The GPUs here are simulated."""

import functools
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from tests.batching.test_lone_clips import MODEL, TOKENS, Lengths, assert_only_adds_lone_batches
from tests.gpu.pretend import quick_gpu
from tests.gpu.runs import small_gpu, two_ranks
from tests.gpu.test_auto import clocked
from tests.plugin.helpers import column, distance
from tests.plugin.test_resume import KEEP_EACH, stopped_copy
from tests.support import BIN, ROOT, execute, write_corpus
from w2v_plugin.batching.packed_split import Batching, PackedSplit
from w2v_plugin.batching.shapes import Hardware
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.run.global_batch import GlobalBatch, pack_for_devices, useful_devices

RECIPES = sorted(path.stem for path in (ROOT / "config").glob("*.yaml"))
GPU = Hardware(multiple=128, common_shapes=1, block=128, fills_batches=True)


def read_speech(count=2000):
    """As in LibriSpeech, most clips last 11 to 17 s."""
    random = np.random.default_rng(0)
    long, short = random.triangular(10.5, 15, 17.2, count), random.uniform(1.5, 12, count)
    return Lengths(np.where(random.random(count) < 0.75, long, short))


def sentences(count=6000, longest=10):
    return Lengths(np.random.default_rng(0).lognormal(1.5, 0.35, count).clip(1, longest))


def configuration(name):
    own = OmegaConf.load(ROOT / f"config/{name}.yaml")
    shared = [OmegaConf.load(ROOT / f"config/{x}.yaml") for x in own.defaults if isinstance(x, str)]
    usual = {"optimization": {"update_freq": [1]}, "dataset": {"batch_size": None}}
    return OmegaConf.merge(usual, {"task": {"sample_rate": 16000}}, own, *shared)


def seconds_an_update(data, steps_an_update):
    """The mean over an epoch's updates but the last, counted from the steps that a run takes."""
    steps = data.steps(seed=5, shuffle=True)
    whole = (len(steps) - 1) // steps_an_update
    clips = np.concatenate([steps.clips_of(step) for step in range(whole * steps_an_update)])
    return data.split.samples[clips].sum() / 16000 / whole


def ranks_for(cfg, gpus, capped, longest=None):
    stated = cfg.distributed_training.distributed_world_size, list(cfg.optimization.update_freq)
    limits = cfg.dataset.max_tokens, None, lambda: (longest, longest / 16000)
    return useful_devices(GlobalBatch(*stated), gpus, capped, *limits)


def run_of(recipe, split, devices, max_tokens, max_clips=None, fits=None):
    """The run's split and `update_freq`, and its audio an update over the recipe's."""
    limits = functools.partial(Batching, Wav2VecArchitecture(), False, max_tokens, max_clips, 1)
    data, update_freq = pack_for_devices(recipe, split, limits(devices=devices, hardware=GPU), fits)
    usual = PackedSplit("train", split, limits(devices=recipe.devices, hardware=GPU), True)
    assert np.array_equal(data.packed, usual.packed)
    assert np.array_equal(np.sort(data.steps(1, True).packing.clips), np.arange(data.packed.sum()))
    audio = seconds_an_update(data, update_freq[-1])
    return data, update_freq, audio / seconds_an_update(usual, recipe.update_freq[-1])


@pytest.mark.parametrize(
    "devices,corpus",
    [
        (8, read_speech),
        pytest.param(8, sentences, marks=pytest.mark.slow),
        pytest.param(3, read_speech, marks=pytest.mark.slow),
        pytest.param(6, sentences, marks=pytest.mark.slow),
    ],
)
def test_every_recipe_uses_the_gpus_and_keeps_its_audio(devices, corpus):
    split, outcome = corpus(), functools.cache(lambda *x: run_of(GlobalBatch(x[0], [x[1]]), *x[2:]))
    for name in RECIPES:
        cfg = configuration(name)
        ranks, batch = ranks_for(cfg, devices, False, split.samples.max())
        recipe = cfg.distributed_training.distributed_world_size, cfg.optimization.update_freq[0]
        data, update_freq, ratio = outcome(*recipe, split, ranks, cfg.dataset.max_tokens)
        assert data.batching.busy_devices == ranks, name
        assert ranks == devices or (
            name in ("auto", "demo") and ranks == 320_000 // split.samples.max()
        )
        assert list(batch.unused_gpus) == list(range(ranks, devices))
        assert ratio == pytest.approx(1, abs=0.1), name
        stated = recipe[0] * recipe[1] * cfg.dataset.max_tokens / 16000
        # A device's share of the smallest updates is a clip or two, which cannot fill it.
        least = {"auto": 0.7, "demo": 0.7, "mms": 0.8, "w2v_bert": 0.8}.get(name, 0.9)
        assert least <= seconds_an_update(data, update_freq[-1]) / stated <= 1, name


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(
    st.integers(1, 4),
    st.integers(1, 3),
    st.integers(1, 9),
    st.integers(3, 12),
    st.sampled_from([None, 4]),
)
def test_no_clip_is_lost_and_the_audio_is_kept(world, update_freq, devices, longest, max_clips):
    recipe, split = GlobalBatch(world, [2 * update_freq, update_freq]), sentences(700, longest)
    _, (first, later), ratio = run_of(recipe, split, devices, 400_000, max_clips)
    assert first == 2 * later and ratio == pytest.approx(1, abs=0.11)


def test_a_device_without_a_share_takes_empty_batches():
    data, update_freq, _ = run_of(GlobalBatch(1, [2]), read_speech(200), 8, 320_000)
    table = data.steps(0, True).table
    assert update_freq == [1] and table.shape[1] == 8
    assert (table[:-1, :2] >= 0).all() and (table[:, 2:] < 0).all()


@pytest.mark.parametrize("frames,steps", [(10**6, 2), (30_000, 3), (10_000, 8)])
def test_batches_are_merged_as_far_as_they_fit(frames, steps):
    def fits(data, times):
        return times * max(shape.rows * shape.frames for shape in data.shapes) <= frames

    data, update_freq, ratio = run_of(
        GlobalBatch(2, [4]), read_speech(1500), 1, 3_200_000, fits=fits
    )
    assert update_freq == [steps] and fits(data, 1) and ratio == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("devices,fits", [(3, None), (1, lambda data, times: True)])
def test_a_long_clip_changes_no_resized_batch(devices, fits):
    short = sentences(300).samples / 16000
    batching = Batching(MODEL, False, TOKENS, None, 1, devices=devices, hardware=GPU)
    (data, update_freq), (plain, usual) = (
        pack_for_devices(GlobalBatch(2, [2]), Lengths(x), batching, fits)
        for x in (np.append(45, short), short)
    )
    assert update_freq == usual and data.batching.share_tokens != TOKENS
    assert_only_adds_lone_batches(data, plain, 1)


@pytest.mark.parametrize("devices,busy", [(1, 1), (3, 2), (8, 4)])
def test_an_update_of_long_clips_keeps_the_recipes_number_of_batches(devices, busy):
    batching = Batching(MODEL, False, TOKENS, None, 1, devices=devices, hardware=GPU)
    split = Lengths(np.array([24.0] * 31 + [3.0] * 5))
    data, update_freq = pack_for_devices(
        GlobalBatch(2, [2]), split, batching, lambda data, times: True
    )
    assert data.packed.all() and (data.batching.busy_devices, update_freq) == (busy, [4 // busy])


def test_a_number_that_the_user_set_is_the_most():
    cfg = configuration("base_10h")
    ranks, batch = ranks_for(cfg, 8, True)
    assert ranks == 2
    assert "distributed_world_size=2 is set" in batch.why_unused


# The real command


def command(data, model, folder, *overrides, recipe="base_100h"):
    words = [BIN / "fairseq-hydra-train", "--user-dir", "w2v_plugin", "--config-name", recipe]
    words += [f"task.data={data}", f"model.w2v_path={model}", f"checkpoint.save_dir={folder}"]
    words += ["dataset.valid_subset=valid", "model.mask_channel_length=4", "common.bf16=false"]
    return [*words, "device=cpu", "common.log_interval=1", "checkpoint.save_interval=1", *overrides]


@pytest.mark.parametrize(
    "prelude,typed,steps",
    [
        (quick_gpu, (), 2),
        pytest.param(quick_gpu, ("dataset.max_tokens=3200000",), 8, marks=pytest.mark.slow),
        pytest.param(quick_gpu, ("+optimization.update_freq=[4]",), 8, marks=pytest.mark.slow),
        pytest.param(None, (), 8, marks=pytest.mark.slow),
    ],
)
def test_only_a_gpu_merges_and_only_unasked(corpus, pretrained, tmp_path, prelude, typed, steps):
    words = command(corpus, pretrained["base"], tmp_path, "optimization.max_epoch=1", *typed)
    assert f"update_freq [4] becomes [{steps}]" in execute(words, tmp_path, prelude=prelude).output


@pytest.mark.slow
@pytest.mark.parametrize("strategy,merges", [("pytorch_ddp", True), ("fully_sharded", False)])
def test_only_ranks_that_can_try_again_merge(corpus, pretrained, tmp_path, strategy, merges):
    options = "optimization.max_epoch=1", f"distributed_training.ddp_backend={strategy}"
    words = command(corpus, pretrained["base"], tmp_path, *options)
    first, second = two_ranks(words, tmp_path, [quick_gpu, quick_gpu])
    assert first.status == second.status == 0
    assert ("update_freq [4] becomes [1]" in first.output) == merges


@pytest.mark.slow
def test_merged_batches_resume_exactly(corpus, pretrained, tmp_path):
    def run(name, updates):
        limits = f"optimization.max_update={updates}", "lr_scheduler._name=fixed"
        words = command(corpus, pretrained["base"], tmp_path / name, *limits)
        return execute(words, tmp_path / name, prelude=quick_gpu).state()

    run("resumed", 1)
    assert distance(run("resumed", 2), run("whole", 2)) == 0


@pytest.mark.slow
@pytest.mark.parametrize("room", [20_000, 10**6])
def test_merged_batches_give_way_and_a_compiled_run_resumes_exactly(pretrained, tmp_path, room):
    """Without flex attention, the plain and the compiled step have different shapes."""
    data = write_corpus(tmp_path / "data", train=60)
    for name, first in (("train.tsv", 1), ("train.ltr", 0)):
        lines = (data / name).read_text().splitlines(keepends=True)
        (data / name).write_text("".join(lines[:first] + lines[first:] * 60))
    prelude = functools.partial(clocked, 900, 30, functools.partial(small_gpu, room))

    def run(folder):
        words = command(data, pretrained["base"], folder, "optimization.max_update=2", *KEEP_EACH)
        return execute(words, folder, prelude=prelude, env={"XDG_CACHE_HOME": folder})

    whole = run(tmp_path / "whole")
    assert ("merged batches ran out of memory" in whole.output) == (room < 10**6)
    resumed = run(stopped_copy(whole, "checkpoint_1_1.pt", tmp_path / "resumed"))
    assert "compiled, as before the resume" in resumed.output and "repacking" not in resumed.output
    assert distance(resumed.state(), whole.state()) == 0


def gpus(count):
    """The launcher sees so many. Each rank that it spawns takes its CPU for a GPU."""
    from w2v_plugin.plugin import launch

    launch._gpus = lambda cfg: count
    launch._run_spawned_rank = simulated_rank
    del os.environ["OMP_NUM_THREADS"]


def simulated_rank(place, *arguments):
    from w2v_plugin.plugin import launch

    quick_gpu()
    print(f"rank {place} has OMP_NUM_THREADS={os.environ['OMP_NUM_THREADS']}", flush=True)
    launch._run_spawned_rank(place, *arguments)
    assert not torch.distributed.is_initialized()


@pytest.mark.slow
def test_spawned_ranks_share_a_recipes_batch(pretrained, tmp_path):
    """The recipe has one device, and an update has room for two clips of the longest kind."""
    data = write_corpus(tmp_path / "data", train=120)
    rows = Path(data, "train.tsv").read_text().splitlines()[1:]
    tokens = 2 * max(int(row.split()[1]) for row in rows) + 16_000

    def run(name, prelude):
        words = f"dataset.max_tokens={tokens}", "optimization.max_epoch=1"
        line = command(data, pretrained["base"], tmp_path / name, *words, recipe="demo")
        return execute(line, tmp_path / name, prelude=prelude, env={"PYTHONPATH": ROOT})

    alone, shared = run("alone", quick_gpu), run("shared", functools.partial(gpus, 4))
    assert "plan: device 2 x GPU" in shared.output and "this run has 2 x 1 of" in shared.output
    assert "idle in training: GPU 2, GPU 3, because with clips of up to" in shared.output
    assert len(re.findall(r"rank \d has OMP_NUM_THREADS=\d", shared.output)) == 2
    assert sum(column(shared, "nsentences")) == 120
    assert len(column(shared, "loss")) == pytest.approx(len(column(alone, "loss")), rel=0.11)
