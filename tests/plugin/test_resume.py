"""A stopped run continues as if it had not been stopped, in any mode."""

import shutil

import pytest
import torch

from tests.plugin.helpers import ALL_RANDOMNESS, NO_RANDOMNESS, all_finite, column, distance, on_xla
from tests.support import RELEASES, train, write_corpus

slow = pytest.mark.slow
SHARDED = "distributed_training.ddp_backend=fully_sharded"
MODES = {
    "eager": ((), {}),
    "fp16": (("common.fp16=true",), {"env": {"W2V_FORCE_PRECISION": 1}}),
    "ddp": ((), {"ranks": 2}),
    "fsdp": ((SHARDED,), {"ranks": 2}),
    "xla": (("device=tpu", "distributed_training.distributed_world_size=2"), on_xla(2)),
    "sharded xla": (
        ("device=tpu", "distributed_training.distributed_world_size=2", SHARDED),
        on_xla(2),
    ),
}
KEEP_EACH = "checkpoint.save_interval_updates=1", "checkpoint.keep_interval_updates=-1"


def run_in(mode, request, *arguments, **more):
    if "xla" in mode:
        request.getfixturevalue("xla")
    overrides, options = MODES[mode]
    return train(*arguments, *overrides, **options, **more)


def stopped_copy(run, name, folder):
    folder.mkdir()
    shutil.copy(run.save_dir / name, folder / "checkpoint_last.pt")
    return folder


@pytest.mark.parametrize(
    "mode",
    [
        "eager",
        *(pytest.param(m, marks=slow) for m in ("fp16", "ddp", "fsdp", "xla", "sharded xla")),
    ],
)
def test_resumed_equals_unbroken(corpus, pretrained, tmp_path, mode, request):
    options = *ALL_RANDOMNESS, *KEEP_EACH, "optimization.max_update=12", "optimization.lr=[0.003]"
    options += ("model.freeze_finetune_updates=1", "dataset.max_tokens=40000")
    whole = run_in(mode, request, corpus, pretrained["base"], tmp_path / "whole", *options)
    folder = stopped_copy(whole, "checkpoint_1_3.pt", tmp_path / "resumed")
    resumed = run_in(mode, request, corpus, pretrained["base"], folder, *options)
    assert column(resumed, "num_updates") == list(range(4, 13))
    assert column(resumed, "ntokens") == column(whole, "ntokens")[3:]
    assert distance(resumed.state(), whole.state()) <= (0 if mode in ("eager", "fp16") else 1e-5)
    assert distance(whole.state("checkpoint_1_3.pt"), whole.state()) > 1e-3


@slow
@pytest.mark.parametrize(
    ("mode", "cached"), [("eager", False), ("eager", True), ("ddp", True), ("xla", True)]
)
def test_an_augmented_run_resumes_exactly(corpus, pretrained, tmp_path, mode, cached, request):
    options = *KEEP_EACH, "optimization.max_update=12", "task.speed_factors=[0.9,1.0,1.1]"
    options += () if cached else ("task.gain_db=6", f"task.noise_dir={corpus}")
    whole = run_in(mode, request, corpus, pretrained["base"], tmp_path / "whole", *options)
    assert ("train features are cached" in whole.output) == cached
    folder = stopped_copy(whole, "checkpoint_1_2.pt", tmp_path / "resumed")
    resumed = run_in(mode, request, corpus, pretrained["base"], folder, *options)
    assert column(resumed, "num_updates") == list(range(3, 13))
    assert distance(resumed.state(), whole.state()) <= (0 if mode == "eager" else 1e-5)
    if mode == "xla":
        assert len(set(column(whole, "compilations")[2:])) == 1


@slow
def test_resumes_from_the_end_of_an_epoch(corpus, pretrained, tmp_path):
    options = *ALL_RANDOMNESS, "optimization.max_update=99", "checkpoint.save_interval=1"
    whole = train(
        corpus, pretrained["base"], tmp_path / "whole", *options, "optimization.max_epoch=2"
    )
    for epochs in (1, 2):
        run = train(
            corpus, pretrained["base"], tmp_path, *options, f"optimization.max_epoch={epochs}"
        )
    assert distance(run.state(), whole.state()) == 0


@pytest.mark.parametrize(
    "modes",
    [
        ("eager", "fsdp", "eager"),
        ("fsdp", "sharded xla", "ddp", "xla", "eager"),
    ],
)
@slow
def test_any_mode_resumes_any_other_and_repacks_the_unseen_clips(
    pretrained, tmp_path, modes, request
):
    data, clips, state = write_corpus(tmp_path / "data", train=110), 0, None
    options = *NO_RANDOMNESS, "optimization.max_epoch=1", "checkpoint.save_interval=1"
    for turn, mode in enumerate(modes, 1):
        updates = f"optimization.max_update={99 if turn == len(modes) else 2 * turn}"
        run = run_in(mode, request, data, pretrained["base"], tmp_path, *options, updates)
        assert ("repacking the rest of epoch 1" in run.output) == (turn > 1)
        clips += sum(column(run, "nsentences"))
        previous, state = state, run.state()
        for name, now in state["last_optimizer_state"]["state"].items():
            assert now["step"] == state["optimizer_history"][-1]["num_updates"]
            if previous and turn < len(modes):  # two updates shrink the second moment by 4% at most
                before = previous["last_optimizer_state"]["state"][name]["exp_avg_sq"]
                assert (now["exp_avg_sq"] >= 0.96 * before).all()
    assert clips == 110 and all_finite(state)


@slow
def test_a_changed_dictionary_is_refused_and_the_way_out_works(corpus, pretrained, tmp_path):
    data = shutil.copytree(corpus, tmp_path / "data")
    first = train(data, pretrained["base"], tmp_path / "out")
    (data / "dict.ltr.txt").write_text("z 1\n" + (data / "dict.ltr.txt").read_text())
    run = train(
        data, pretrained["base"], tmp_path / "out", "optimization.max_update=9", check=False
    )
    assert run.status == 1 and "another dictionary (only one has z)" in run.output
    start = first.save_dir / "checkpoint_last.pt"
    moved = train(data, start, tmp_path / "new", "optimization.lr=[1e-30]")
    old, new = (x.state()["model"]["w2v_encoder.proj.weight"] for x in (first, moved))
    torch.testing.assert_close(new[5:], old[4:])


# What each release logs when it resumes its own checkpoint, with the settings of the next test.
OWN_LOSSES = {"0.1": [117.356, 88.115, 74.763, 69.71], "0.2": [117.364, 87.767, 74.134, 69.026]}


@pytest.mark.parametrize("release", OWN_LOSSES)
def test_a_releases_checkpoint_goes_on_as_it_did_in_that_release(corpus, tmp_path, release):
    shutil.copy(RELEASES / release / "checkpoint_last.pt", tmp_path)
    options = "optimization.max_update=7", "optimization.update_freq=[64]", "optimization.lr=[0.01]"
    options += *NO_RANDOMNESS, "checkpoint.reset_dataloader=true"
    run = train(corpus, "base.pt", tmp_path, *options, cwd=tmp_path)  # that model is gone
    assert column(run, "loss") == pytest.approx(OWN_LOSSES[release], rel=2e-4)
    assert run.state()["w2v_plugin"]["format"] == 3


@pytest.mark.parametrize("mode", ["eager", pytest.param("xla", marks=slow)])
@pytest.mark.parametrize("release", OWN_LOSSES)
def test_a_releases_checkpoint_resumes_in_mid_epoch(corpus, tmp_path, release, mode, request):
    stored = shutil.copy(RELEASES / release / "checkpoint_last.pt", tmp_path)
    before = torch.load(stored, weights_only=True)["last_optimizer_state"]["state"]
    run = run_in(
        mode, request, corpus, "base.pt", tmp_path, "optimization.max_update=5", cwd=tmp_path
    )
    assert column(run, "num_updates") == [4, 5] and "starts again" not in run.output
    after = run.state()["last_optimizer_state"]["state"]
    assert after.keys() == before.keys() and {x["step"] for x in after.values()} >= {5}
    for name, old in before.items():  # two updates shrink the second moment by 4% at most
        assert (after[name]["exp_avg_sq"] >= 0.96 * old["exp_avg_sq"]).all()
