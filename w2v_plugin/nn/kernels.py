"""Dropout and matrix products, with faster kernels where torch's CPU defaults are slow."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.devices import prefers_onednn

_ONEDNN = prefers_onednn()
_SMALLEST_ONEDNN_WEIGHT = 256 * 256  # below this, setting the kernel up costs more than it saves


@torch.library.custom_op("w2v_plugin::keep_mask", mutates_args=())
def _keep_mask(seed: Tensor, count: int, threshold: int) -> Tensor:
    generator = torch.Generator().manual_seed(int(seed))
    bits = torch.empty((count + 3) // 4, dtype=torch.int64)
    return bits.random_(-(2**63), None, generator=generator).view(torch.int16)[:count] >= threshold


@_keep_mask.register_fake
def _(seed: Tensor, count: int, threshold: int) -> Tensor:
    return seed.new_empty(count, dtype=torch.bool)


def dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """`F.dropout`. On a CPU each random number decides four elements, with p in steps of 2**-16."""
    if not training or p == 0:
        return x
    if x.device.type != "cpu":
        return F.dropout(x, p)
    keep = _keep_mask(torch.randint(2**31 - 1, ()), x.numel(), round(p * 2**16) - 2**15)
    return x * (keep.view(x.shape).to(x.dtype) * (1 / (1 - p)))


@torch.library.custom_op("w2v_plugin::onednn_linear", mutates_args=())
def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@_onednn_linear.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _keep_operands(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    needs_x, needs_weight, needs_bias = ctx.needs_input_grad
    return (
        _onednn_linear(grad, weight.t(), None) if needs_x else None,
        _onednn_linear(grad.t(), x.t(), None) if needs_weight else None,
        grad.sum(0) if needs_bias else None,
    )


_onednn_linear.register_autograd(_linear_backward, setup_context=_keep_operands)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.device.type == "xla":
        # Given a weight itself, `F.linear` traces one graph before its first update and one after.
        weight = weight * 1
    if not (
        _ONEDNN
        and x.device.type == "cpu"
        and compute_type(x) == torch.float32
        and weight.numel() >= _SMALLEST_ONEDNN_WEIGHT
    ):
        return F.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        y = _onednn_linear(rows, weight, bias)
    else:  # a custom operator's first call imports the compiler, which takes seconds
        y = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return y.view(*x.shape[:-1], -1)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, groups: int = 1
) -> Tensor:
    """An unpadded convolution over time of (R, n, channels), with channels last throughout."""
    if groups > 1 and stride == 1 and x.device.type == "xla":
        y = _grouped_as_product(x, weight, groups)
        return y if bias is None else y + bias
    image = x.unsqueeze(1).permute(0, 3, 1, 2)
    y = F.conv2d(image, weight.unsqueeze(2), bias, stride=(1, stride), groups=groups)
    return y.squeeze(2).transpose(1, 2)


def _grouped_as_product(x: Tensor, weight: Tensor, groups: int) -> Tensor:
    """XLA's grouped convolution is 100 times slower than this on a CPU, and narrow on a TPU.

    Tap k is split as `near + nears * far`. The near shifts go side by side before one matrix
    product for each group, and the far ones are added up after it.
    """
    (rows, count, _), (outputs, width, taps) = x.shape, weight.shape
    fars = max(n for n in range(1, math.isqrt(taps) + 1) if taps % n == 0)
    nears = taps // fars
    span = count - nears + 1
    x = x.view(rows, count, groups, width).transpose(1, 2)
    shifted = torch.cat([x[:, :, near : near + span] for near in range(nears)], -1)
    kernel = weight.view(groups, -1, width, fars, nears).permute(0, 4, 2, 3, 1)
    y = torch.einsum("rgtk,gko->rgto", shifted, kernel.reshape(groups, nears * width, -1))
    parts = y.chunk(fars, -1)
    terms = [
        parts[far][:, :, far * nears :][:, :, : count - taps + 1].float() for far in range(fars)
    ]
    return sum(terms[1:], terms[0]).transpose(1, 2).reshape(rows, -1, outputs).to(y.dtype)


def compute_type(x: Tensor) -> torch.dtype:
    """The type in which a matrix product of `x` would run."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


class LayerNorm(nn.LayerNorm):
    """Normalises in the weights' type, so fp32 under mixed precision, on every device."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))
