"""Chooses a run's kernels, and the batch shapes that suit them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from w2v_plugin.backends import Backend, flex
from w2v_plugin.backends.kernel_checks import Choice, check, largest_error
from w2v_plugin.batching.packing import Shape
from w2v_plugin.batching.shapes import MOST_SHAPES, Hardware
from w2v_plugin.ctc.choice import check_ctc
from w2v_plugin.ctc.packed import MOST_TRITON_LABELS
from w2v_plugin.nn.layers import SelfAttention
from w2v_plugin.train.memory import MemoryModel
from w2v_plugin.train.parallel import OneDevice

_TUNED, _PLAIN = "flex attention", "SDPA with a dense mask"


def allow_every_shape() -> None:
    """Each is compiled several times: for training, frozen and not, and for validation."""
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, 8 * MOST_SHAPES)


def why_dense(parallel: OneDevice, compiled: bool) -> str | None:
    """Why flex attention is not even tried."""
    backend, sizes = parallel.settings.backend, parallel.network.architecture
    if reason := backend.why_plain(products=True):
        return reason
    if parallel.network.regularisation.attention_dropout:
        return f"{_TUNED} has no dropout (model.attention_dropout)"
    if sizes.dim // sizes.heads < flex.LEAST_WIDTH:
        return f"{_TUNED} needs heads at least {flex.LEAST_WIDTH} wide"
    if compiled and not backend.kernels.compiles_flex:
        return f"{_TUNED} has no compiled backward pass on this device"
    return None


def hardware_for(
    parallel: OneDevice, training: bool, own_shapes: bool, compiled: bool
) -> tuple[Hardware, bool]:
    """What shapes should suit, and whether each is compiled. All ranks call it, and plan alike.

    `own_shapes` says that the user has chosen their number.
    """
    settings, backend = parallel.settings, parallel.settings.backend
    kernels, stride = backend.kernels, parallel.network.architecture.stride
    in_blocks = all(parallel.gather(kernels.compiles_flex and not why_dense(parallel, compiled)))
    # A CPU's several plain shapes fill their batches, so the one that `auto` tries must too.
    few = not backend.is_host or (compiled and settings.compile is None)
    fills = training and few and not backend.compiles_shapes
    hardware = Hardware(backend.frame_multiple, in_step=backend.device_count(), fills_batches=fills)
    if in_blocks:
        hardware = replace(hardware, multiple=flex.BLOCK // stride, block=flex.BLOCK // stride)
    else:
        hardware = replace(hardware, attention_price=kernels.dense_attention_price)
    if training and backend.memory():
        limit = min(parallel.gather(backend.memory()))
        model = MemoryModel(parallel.network, settings)
        hardware = replace(hardware, fits=lambda shape: model.fits(shape, limit))
    compiles = backend.compiles_shapes or compiled or in_blocks
    # Where attention is dear, shorter rows for the shorter clips repay their compilation.
    if compiles and not own_shapes and hardware.attention_price == 1:
        hardware = replace(hardware, common_shapes=1)
    return hardware, compiles


def choose_kernels(parallel: OneDevice, shapes: Sequence[Shape], compiled: bool) -> list[str]:
    """Checks the tuned kernels on batches of these shapes, and returns the plan's lines."""
    settings, backend, network = parallel.settings, parallel.settings.backend, parallel.network
    if backend.kernels.own_names:
        return list(backend.kernels.own_names)
    lines = backend.tune(settings.dtype)
    within = {x for x in shapes if min(x.labels, x.frames) <= MOST_TRITON_LABELS}
    loss = check_ctc(backend.device, settings.dtype, network.proj.out_features, within)
    if reason := why_dense(parallel, compiled):
        attention = Choice(False, f"{_PLAIN}, as {reason}")
    else:
        sizes = [(x.rows, x.frames * network.architecture.stride) for x in shapes]
        layer = network.layers[0].get_submodule("self_attn")
        assert isinstance(layer, SelfAttention)
        attention = choose_attention(backend, layer, settings.dtype, sizes)
    return [f"loss: {loss.text}", f"attention: {attention.text}", *lines]


def choose_attention(
    backend: Backend, layer: SelfAttention, dtype: torch.dtype, shapes: Iterable[tuple[int, int]]
) -> Choice:
    """Checks flex for these rows and frames. It is compiled for each, and serves no other."""
    wide = {shape for shape in shapes if shape[1] > flex.BLOCK}
    if not wide:
        return Choice(False, f"{_PLAIN}, as no row is longer than {flex.BLOCK} frames")
    allow_every_shape()
    error = functools.partial(_attention_error, backend, layer, dtype)
    choice = check(_TUNED, _PLAIN, lambda: max(map(error, wide)), tolerance=0.03)
    backend.kernels.flex_shapes = frozenset(wide if choice.tuned else ())
    return choice


def _attention_error(
    backend: Backend, layer: SelfAttention, dtype: torch.dtype, shape: tuple[int, int]
) -> float:
    """The worst row's error, with clips of about 300 frames.

    It is of the result, with gradients and without, and of the gradients, a bias's included.
    """
    kernels, generator = backend.kernels, torch.Generator().manual_seed(0)
    starts = torch.rand(shape, generator=generator) < 1 / 300
    starts[0, flex.BLOCK // 2] = True
    segments = backend.upload(2 * starts.cumsum(1))
    leaves: list[Tensor] = []

    def draw(*sizes: int) -> Tensor:
        leaves.append(backend.upload(torch.randn(sizes, generator=generator)).requires_grad_())
        return leaves[-1]

    heads = layer.heads, layer.q_proj.out_features // layer.heads
    query, key, value = (draw(*shape, *heads).to(dtype) for _ in range(3))
    upstream = backend.upload(torch.randn(query.shape, generator=generator)).to(dtype)
    with backend.autocast(dtype):
        bias = layer.random_bias(*shape, draw)
        found = kernels.attend_in_blocks(query, key, value, flex.blocks_of(segments), bias)
        with torch.no_grad():
            inferred = kernels.attend_in_blocks(query, key, value, flex.blocks_of(segments), bias)
        if bias is None:
            mask = kernels.attention_mask(segments, dtype)
            expected = kernels.attend(query, key, value, mask, 0.0)
        else:
            expected = kernels.attend_biased(query, key, value, segments, 0.0, bias)

    def rows(mixed: Tensor, inferred: Tensor) -> list[Tensor]:
        gradients = torch.autograd.grad(mixed, leaves, upstream, retain_graph=True)
        by_row = [mixed.detach(), inferred.detach(), *gradients[:3]]
        return [*itertools.chain.from_iterable(by_row), *gradients[3:]]

    return largest_error(rows(found, inferred), rows(expected, expected))
