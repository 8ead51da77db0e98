"""On tensors without values, an update neither reads from the device nor copies pageable memory."""

import functools
import re

import pytest
import torch

from tests.gpu import on_meta
from tests.plugin.helpers import ALL_RANDOMNESS
from tests.support import train

OPTIONS = (
    *ALL_RANDOMNESS,
    "model.freeze_finetune_updates=1",
    "optimization.clip_norm=5",
    "optimization.max_update=99",
    "optimizer.weight_decay=0.1",
    "task.feature_cache_gb=0",
    "dataset.max_tokens=192000",
    "dataset.disable_validation=true",
    "common.log_interval=99",
    "checkpoint.no_save=true",
)
pytest.importorskip("triton")


def contacts(run):
    return set(re.findall(r"contact: (.*)", run.output))


@pytest.mark.parametrize(
    "changes",
    [
        (),
        ("common.fp16=true", "optimization.update_freq=[2]", "model.feature_grad_mult=0.1"),
    ],
)
def test_a_whole_update(long_clips, pretrained, tmp_path, changes):
    run = train(long_clips, pretrained["base"], tmp_path, *OPTIONS, *changes, prelude=on_meta.watch)
    assert "all updates made" in run.output and not re.findall(r"contact: .*\n.*", run.output)
    entered = set(re.findall(r"entered (.*)", run.output))
    assert entered == {"flex", "w2v_plugin::ctc_scan", "w2v_plugin::ctc_gradient"}


def cache_a_part():
    """Some clips lie on the device, some are pinned, and the rest are extracted in the update."""
    from w2v_plugin.train.features import Features

    to_host = torch.Tensor.cpu
    torch.Tensor.cpu = lambda x: torch.ones(x.shape, dtype=x.dtype) if x.is_meta else to_host(x)
    copy = torch.Tensor.copy_
    torch.Tensor.copy_ = lambda x, y, **how: x if x.is_cpu and y.is_meta else copy(x, y, **how)
    fill = Features.fill

    def fill_without_values(*arguments):
        fill(*arguments)
        torch.Tensor.cpu, torch.Tensor.copy_ = to_host, copy

    Features.fill = fill_without_values
    Features._device_room = lambda _, memory, peak, threads: 10**4 if threads else 10**9


@pytest.mark.slow
def test_an_update_on_cached_features(long_clips, pretrained, tmp_path):
    options = *OPTIONS, "task.feature_cache_gb=2e-5"
    prelude = functools.partial(on_meta.watch, cache_a_part)
    run = train(long_clips, pretrained["base"], tmp_path, *options, prelude=prelude)
    assert "extracted at each use" in run.output
    assert "all updates made" in run.output and not contacts(run)


def use_torchs_loss():
    from w2v_plugin.ctc import packed

    packed.suits_triton = lambda *_: False


@pytest.mark.slow
def test_a_read_inside_an_operator_is_seen(long_clips, pretrained, tmp_path):
    prelude = functools.partial(on_meta.watch, use_torchs_loss)
    run = train(long_clips, pretrained["base"], tmp_path, *OPTIONS, prelude=prelude, check=False)
    assert re.search(r"contact: read by .*\n.*ctc/packed.py", run.output)
