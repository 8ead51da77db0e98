"""Matrix products of half-precision operands that give fp32 results.

A weight's gradient is a sum over rows, which the partitioner finishes across devices in the
product's own type. So that must be fp32, which `@` cannot ask for.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch_xla
from torch import Tensor
from torch_xla.backends import get_mat_mul_precision
from torch_xla.core import xla_builder as xb

from w2v_plugin.backends.kernels import compute_type, without_autocast
from w2v_plugin.backends.xla.loop import lower, placeholder

_C = torch_xla._XLAC
Axes = tuple[Sequence[int], Sequence[int]]  # of the first operand, and of the second


def dot(a: Tensor, b: Tensor, summed: Axes, batch: Axes = ((), ())) -> Tensor:
    """The result has the batch axes, then `a`'s other axes, then `b`'s. It has no gradient."""
    if a.dtype == b.dtype == torch.float32 and get_mat_mul_precision() != "default":
        return _dot_by_bmm(a, b, summed, batch)
    axes = tuple(tuple(map(list, pair)) for pair in (summed, batch))
    wide = torch.promote_types(a.dtype, torch.float32)
    return _C._xla_dot_general(a, b, axes, preferred_element_type=wide)


def _dot_by_bmm(a: Tensor, b: Tensor, summed: Axes, batch: Axes) -> Tensor:
    """`dot` at the precision of `set_mat_mul_precision`, which `_xla_dot_general` cannot take."""
    matrices, sizes = [], [a.shape[axis] for axis in batch[0]]
    count = math.prod(sizes)
    for x, inner, outer in zip((a, b), summed, batch, strict=True):
        others = [axis for axis in range(x.dim()) if axis not in (*inner, *outer)]
        sizes += [x.shape[axis] for axis in others]
        terms = math.prod(x.shape[axis] for axis in inner)
        matrices.append(x.detach().permute(*outer, *others, *inner).reshape(count, -1, terms))
    with without_autocast(a):
        return torch.bmm(matrices[0], matrices[1].transpose(1, 2)).view(sizes)


def _exact_bmm(a: Tensor, b: Tensor) -> Tensor:
    """At the highest precision. torch-xla reads its setting as it lowers, so this lowers now."""
    setting, left, right = get_mat_mul_precision(), placeholder(a), placeholder(b)
    _C._xla_set_mat_mul_precision("highest")
    try:
        with without_autocast(a):
            context = lower([torch.bmm(left, right)])
    finally:
        _C._xla_set_mat_mul_precision(setting)
    product = xb.computation_from_module_proto("exact_bmm", context.hlo())
    operands = [b, a] if context.tensor_parameter_id(left) else [a, b]
    return _C._xla_user_computation("xla::exact_bmm", operands, product)[0]


class _Select(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, one_hot: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(one_hot)
        return _exact_bmm(one_hot, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _exact_bmm(ctx.saved_tensors[0].transpose(1, 2), grad)


def select(chosen: Tensor, x: Tensor) -> Tensor:
    """The product of a boolean (R, m, n) and (R, n, D), in which a TPU does not round fp32."""
    one_hot = chosen.to(x.dtype)
    return _Select.apply(one_hot, x) if compute_type(x) == torch.float32 else torch.bmm(one_hot, x)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        groups = range(weight.dim() - 2)
        return dot(x, weight.to(x.dtype), ([x.dim() - 1], [weight.dim() - 1]), (groups, groups))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad, groups = grad.to(x.dtype), range(weight.dim() - 2)
        rows, batch = range(len(groups), x.dim() - 1), (groups, groups)
        by_x = by_weight = None
        if ctx.needs_input_grad[0]:
            by_x = dot(grad, weight.to(x.dtype), ([x.dim() - 1], [len(groups)]), batch).to(x.dtype)
        if ctx.needs_input_grad[1]:
            by_weight = dot(grad, x, (rows, rows), batch).to(weight.dtype)
        return by_x, by_weight


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """(..., inputs) by (outputs, inputs), or (G, ..., inputs) by (G, outputs, inputs), in fp32."""
    return _Linear.apply(x.to(compute_type(x)), weight)


def strided_convolution(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """As a product for each tap."""
    taps = weight.shape[2]
    span = (x.shape[1] - taps) // stride * stride + 1
    terms = [linear(x[:, tap : tap + span : stride], weight[..., tap]) for tap in range(taps)]
    return sum(terms[1:], terms[0])


def grouped_convolution(x: Tensor, weight: Tensor, groups: int) -> Tensor:
    """XLA's own is 100 times slower than this on a CPU, and narrow on a TPU.

    Tap k is split as `near + nears * far`. The near shifts go side by side before one matrix
    product for each group, and the far ones are added up after it.
    """
    (rows, count, _), (outputs, width, taps) = x.shape, weight.shape
    fars = max(n for n in range(1, math.isqrt(taps) + 1) if taps % n == 0)
    nears = taps // fars
    span = count - nears + 1
    x = x.view(rows, count, groups, width).permute(2, 0, 1, 3)
    shifted = torch.cat([x[:, :, near : near + span] for near in range(nears)], -1)
    kernel = weight.view(groups, -1, width, fars, nears).permute(0, 3, 1, 4, 2)
    parts = linear(shifted, kernel.reshape(groups, -1, nears * width)).chunk(fars, -1)
    terms = [parts[far][:, :, far * nears :][:, :, : count - taps + 1] for far in range(fars)]
    return sum(terms[1:], terms[0]).permute(1, 2, 0, 3).reshape(rows, -1, outputs)
