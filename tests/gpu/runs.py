"""Settings, spoilt devices and comparisons for the tests of what a run checks as it starts."""

import re
from functools import wraps

import pytest
import torch

from tests.gpu.pretend import quick_gpu
from tests.plugin.helpers import column
from tests.support import Job, free_port

PLAIN = {"W2V_KERNELS": "plain"}
GRAPHED = (
    "model.compile=true",
    "task.max_shapes=2",
    "model.freeze_finetune_updates=2",
    "optimization.update_freq=[2]",
    "optimization.clip_norm=50",
    "optimization.max_update=9",
    "dataset.validate_interval_updates=5",
    "dataset.max_tokens=32000",
)


def warnings(run):
    return re.findall(r"\[WARNING\] - (.*)\. Going on", run.output)


def assert_same(run, reference, rel=1e-4):
    for key, tag in (("loss", "train_inner"), ("gnorm", "train_inner"), ("loss", "valid")):
        assert column(run, key, tag) == pytest.approx(column(reference, key, tag), rel=rel)
    assert column(run, "loss") and column(run, "loss", "valid")


def two_ranks(command, folder, preludes, **world):
    world |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    ranks = [
        Job(command, folder, env={**world, "RANK": rank}, prelude=prelude)
        for rank, prelude in enumerate(preludes)
    ]
    return [rank.finish(check=False) for rank in ranks]


def miscompiling(what):
    """The logits of validation alone, or nothing but the gradient of one layer's one weight."""

    def compile(function, **_):
        owner = getattr(function, "__self__", None)

        @wraps(function)
        def compiled(*arguments):
            result = function(*arguments)
            if what == "validation" and function.__name__ == "classify" and not owner.training:
                return 1.2 * result
            if what == "gradient" and function.__name__ == "embed":
                bias = owner.encoder.layers[1].fc2.bias
                return result[0] + (bias - bias.detach()), *result[1:]
            return result

        return compiled

    quick_gpu()
    torch.compile = compile


def small_gpu(frames):
    """It holds so many frames once the encoder is trained."""
    from w2v_plugin.encoders.wav2vec2 import TransformerLayer

    def forward(layer, x, *rest, usual=TransformerLayer.forward):
        if x.requires_grad and x.shape[0] * x.shape[1] > frames:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return usual(layer, x, *rest)

    quick_gpu()
    TransformerLayer.forward = forward
