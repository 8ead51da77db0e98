"""A run checks its tuned kernels before it starts, and replaces one that fails."""

import os
from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention

from tests.gpu.pretend import hasten_interpreter, quick_gpu
from tests.gpu.runs import PLAIN, assert_same, warnings
from tests.plugin.helpers import ALL_RANDOMNESS, column, distance
from tests.support import train

pytest.importorskip("triton")

slow = pytest.mark.slow
interpreted = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="for CPUs")
FORCED = {"W2V_KERNELS": "triton"}
SHORT = *ALL_RANDOMNESS, "optimization.max_update=2", "task.max_shapes=1"


def on_a_cpu():
    hasten_interpreter()
    flex_attention._validate_device = lambda *_: None


def spoil_kernels(how):
    from w2v_plugin.backends import flex
    from w2v_plugin.ctc import triton_loss

    def fail(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    on_a_cpu()
    if how == "unbuilt":
        triton_loss._launch = flex.attend = fail
        return
    gradient, blocks_of = triton_loss._gradient, flex.blocks_of
    if how == "own sizes":  # right for the five symbols of the first check, and with a gradient
        triton_loss._gradient = lambda *x: (1 + (x[0].shape[2] != 5)) * gradient(*x)
        attend = flex.attend
        flex.attend = lambda *x: (2 - torch.is_grad_enabled()) * attend(*x)
        return
    triton_loss._gradient = lambda *x: 1.01 * gradient(*x)
    flex.blocks_of = lambda segments: blocks_of(segments.roll(2, 1))


@pytest.fixture(scope="module")
def plain(long_clips, pretrained, tmp_path_factory):
    return train(long_clips, pretrained["base"], tmp_path_factory.mktemp("run"), *SHORT, env=PLAIN)


@interpreted
def test_forced_kernels_train_as_the_plain_ones_do(long_clips, pretrained, plain, tmp_path):
    run = train(long_clips, pretrained["base"], tmp_path, *SHORT, env=FORCED, prelude=on_a_cpu)
    assert "plan: loss: the Triton CTC" in run.output and not warnings(run)
    assert "plan: attention: flex attention" in run.output
    assert "plan: loss: torch's CTC, as W2V_KERNELS=plain asks" in plain.output
    assert "plan: attention: SDPA with a dense mask, as W2V_KERNELS=plain" in plain.output
    assert_same(run, plain)


@interpreted
@pytest.mark.parametrize(
    "how,words",
    [
        ("own sizes", "is off by"),
        pytest.param("wrong", "is off by", marks=slow),
        pytest.param("unbuilt", "find C compiler", marks=slow),
    ],
)
def test_a_bad_kernel_is_caught_and_replaced(long_clips, pretrained, plain, tmp_path, how, words):
    prelude = partial(spoil_kernels, how)
    run = train(long_clips, pretrained["base"], tmp_path, *SHORT, env=FORCED, prelude=prelude)
    loss, attention = warnings(run)
    assert loss.startswith("the Triton CTC") and attention.startswith("flex attention")
    assert words in loss and words in attention
    assert "plan: loss: torch's CTC" in run.output and "plan: attention: SDPA" in run.output
    assert distance(run.state(), plain.state()) == 0


def unbuilt_when_frozen():
    from w2v_plugin.backends import flex

    def attend(query, *rest, usual=flex.attend):
        if torch.is_grad_enabled() and not query.requires_grad:
            raise RuntimeError("out of resource: shared memory")
        return usual(query, *rest)

    quick_gpu()
    on_a_cpu()
    flex.attend = attend


@interpreted
@slow
def test_flex_that_fails_only_in_the_step_is_replaced(long_clips, pretrained, tmp_path):
    options = *SHORT, "model.freeze_finetune_updates=1"
    prelude = unbuilt_when_frozen
    run = train(long_clips, pretrained["base"], tmp_path, *options, env=FORCED, prelude=prelude)
    (warning,) = warnings(run)
    assert warning.startswith("flex attention failed") and len(column(run, "loss")) == 2


def test_attention_dropout_keeps_sdpa(long_clips, pretrained, tmp_path):
    options = "model.attention_dropout=0.1", "optimization.max_update=2"
    env = {"W2V_KERNELS": "triton"}
    run = train(long_clips, pretrained["base"], tmp_path, *options, env=env, prelude=quick_gpu)
    assert "plan: attention: SDPA with a dense mask, as flex attention has no dropout" in run.output


@pytest.mark.parametrize(
    "env,words",
    [
        ({"W2V_KERNELS": "fast"}, "must be auto, plain or triton"),
        ({"W2V_KERNELS": "triton", "TRITON_INTERPRET": ""}, "Set TRITON_INTERPRET=1"),
    ],
)
def test_kernels_that_cannot_be_had_are_refused(corpus, pretrained, tmp_path, env, words):
    run = train(corpus, pretrained["base"], tmp_path, env=env, check=False)
    assert run.status == 1 and words in run.output.rpartition("error: ")[2]
