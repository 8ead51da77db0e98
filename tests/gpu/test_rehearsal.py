"""A run that will not fit stops before its first update, on a simulated GPU."""

import re
from functools import partial

import pytest
import torch

from tests.gpu.pretend import quick_gpu
from tests.gpu.runs import GRAPHED, small_gpu, two_ranks
from tests.plugin.helpers import ALL_RANDOMNESS, column, distance
from tests.support import train, train_command

pytest.importorskip("triton")

slow = pytest.mark.slow


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=slow)])
def test_running_out_of_memory_comes_at_once_with_a_way_out(corpus, pretrained, tmp_path, compiled):
    options = "model.freeze_finetune_updates=3", f"model.compile={compiled}"
    arguments, prelude = (corpus, pretrained["base"], tmp_path, *options), partial(small_gpu, 600)
    run = train(*arguments, "dataset.max_tokens=400000", prelude=prelude, check=False)
    assert run.status == 1 and not column(run, "loss") and "Traceback" not in run.output
    advice = re.search(r"ran out of memory .* set (dataset.max_tokens=(\d+))", run.output)
    assert int(advice[2]) > 320 * 600 / 2
    assert len(column(train(*arguments, advice[1], prelude=prelude), "loss")) == 4


def test_a_clip_that_cannot_fit_gets_other_advice(corpus, pretrained, tmp_path):
    run = train(corpus, pretrained["base"], tmp_path, prelude=partial(small_gpu, 9), check=False)
    error = run.output.rpartition("error: ")[2]
    assert "checkpoint_activations" in error and "max_sample_size" in error
    assert "max_tokens" not in error


def small_for_validation():
    from w2v_plugin.encoders.network import CtcNetwork

    def forward(network, audio, usual=CtcNetwork.forward):
        if not network.training:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return usual(network, audio)

    quick_gpu()
    CtcNetwork.forward = forward


@slow
def test_a_validation_that_will_not_fit_is_found_at_once(corpus, pretrained, tmp_path):
    run = train(corpus, pretrained["base"], tmp_path, prelude=small_for_validation, check=False)
    assert "dataset.max_tokens_valid" in run.output.rpartition("error: ")[2]
    assert run.status == 1 and not column(run, "loss")


def unrehearsed():
    from w2v_plugin.backends.cuda import Cuda

    quick_gpu()
    Cuda.reports_full_memory = False


@slow
def test_the_rehearsal_leaves_no_trace(corpus, pretrained, tmp_path):
    options = *ALL_RANDOMNESS, "model.freeze_finetune_updates=50", "optimization.max_update=99"
    arguments = *options, "optimization.max_epoch=1", "checkpoint.save_interval=1"
    runs = [
        train(corpus, pretrained["base"], tmp_path / prelude.__name__, *arguments, prelude=prelude)
        for prelude in (quick_gpu, unrehearsed)
    ]
    assert ["was rehearsed" in run.output for run in runs] == [True, False]
    states = [(run.state()["model"], run.state()["last_optimizer_state"]["state"]) for run in runs]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("strategy", ["pytorch_ddp", "legacy_ddp", "fully_sharded"])
@slow
def test_ranks_rehearse_together(corpus, pretrained, tmp_path, strategy):
    options = *ALL_RANDOMNESS, *GRAPHED, "model.compile=false", "optimization.max_update=4"
    options += (f"distributed_training.ddp_backend={strategy}",)

    def run(name, *preludes):
        command = train_command(corpus, pretrained["base"], tmp_path / name, *options)
        return two_ranks(command, tmp_path / name, preludes)

    rehearsed, _ = run("rehearsed", quick_gpu, quick_gpu)
    assert rehearsed.status == 0 and "was rehearsed" in rehearsed.output
    assert distance(rehearsed.state(), run("not", unrehearsed, unrehearsed)[0].state()) == 0
    if strategy != "fully_sharded":
        for rank in run("full", quick_gpu, partial(small_gpu, 9)):
            assert rank.status == 1 and "ran out of memory in a rehearsal" in rank.output
