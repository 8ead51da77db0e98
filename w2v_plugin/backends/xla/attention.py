"""Dense attention with fp32 scores, which the backward pass works out again.

Kept, they would take 0.7 GB a layer for a batch of the base recipe. Letters: see `nn.layout`; H
is the heads and W their width.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from w2v_plugin.backends.biases import Bias
from w2v_plugin.backends.xla import random
from w2v_plugin.backends.xla.products import dot
from w2v_plugin.backends.xla.recompute import after

_MOST_SCORES = 3 * 2**26  # on a device at a time, unless one head has more
_PAIRS = ([3], [3]), ([0, 2], [0, 2])  # two of (R, T, H, W), to (R, H, T, T)


def heads_at_once(rows: int, frames: int, heads: int) -> int:
    """For so many rows on a device."""
    return max(1, min(heads, _MOST_SCORES // (rows * frames**2)))


def _scores(query: Tensor, key: Tensor, segments: Tensor, bias: Tensor | None) -> Tensor:
    same = segments[:, None, :, None] == segments[:, None, None, :]
    scores = dot(query, key, *_PAIRS) * query.shape[3] ** -0.5
    return torch.where(same, scores if bias is None else scores + bias, -torch.inf)


def _mix(weights: Tensor, x: Tensor, axis: int) -> Tensor:
    """Sums (R, H, T, T) weights times (R, T, H, W) over one of the weights' time axes."""
    return dot(weights.to(x.dtype), x, ([axis], [1]), ([0, 1], [0, 2]))


def _kept(like: Tensor, p: float) -> Tensor:
    return random.kept(like, p).to(like.dtype) / (1 - p)


class _Attention(torch.autograd.Function):
    """A bias comes as its class and its fields, as autograd sees only tensors that stand alone."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        segments: Tensor,
        p: float,
        kind: Any,
        *fields: Any,
    ) -> Tensor:
        scores = _scores(query, key, segments, kind(*fields).dense(True) if fields else None)
        peaks = scores.amax(-1, keepdim=True)
        weights = (scores - peaks).exp()
        totals = weights.sum(-1, keepdim=True)
        ctx.save_for_backward(query, key, value, segments, peaks, totals, *fields[:1])
        ctx.p, ctx.kind, ctx.fields = p, kind, fields[1:]
        if p:
            ctx.start = random.position(query.device)
            with random.starting_at(ctx.start, continued=True):
                weights = weights * _kept(weights, p)
        return (_mix(weights, value, 3) / totals).to(value.dtype).transpose(1, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, segments, peaks, totals, *by_query = ctx.saved_tensors
        fields, bias = [*by_query, *ctx.fields], None
        learnt = [n for n, needed in enumerate(ctx.needs_input_grad[6:]) if needed]
        if fields:
            fields[0] = after(fields[0], grad)
            for n in learnt:
                fields[n] = fields[n].detach().requires_grad_()
            with torch.enable_grad():
                bias = ctx.kind(*fields).dense(True)
        scores = _scores(after(query, grad), key, segments, bias)
        applied = weights = (scores - peaks).exp() / totals
        by_weights = dot(grad, value, *_PAIRS)
        if ctx.p:
            with random.starting_at(ctx.start):
                kept = _kept(weights, ctx.p)
            applied, by_weights = weights * kept, by_weights * kept
        by_scores = weights * (by_weights - (weights * by_weights).sum(-1, keepdim=True))
        if bias is not None and learnt:
            bias.backward(by_scores)
        by_fields = [field.grad if n in learnt else None for n, field in enumerate(fields)]
        by_scores = by_scores * query.shape[3] ** -0.5
        gradients = _mix(by_scores, key, 3), _mix(by_scores, query, 2), _mix(applied, grad, 2)
        return *(x.to(value.dtype).transpose(1, 2) for x in gradients), None, None, None, *by_fields


class _After(torch.autograd.Function):
    """Puts one group of heads after another. The backward pass takes them in reverse."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, earlier: Tensor) -> Tensor:
        ctx.shape = earlier.shape
        return after(query, earlier)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, (0 * grad[:, :1, :1, :1]).expand(ctx.shape)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Tensor,
    p: float,
    devices: int,
    bias: Bias | None = None,
) -> Tensor:
    rows, frames, heads, _ = query.shape
    size = heads_at_once(-(-rows // devices), frames, heads)
    if bias is not None:
        bias = bias._replace(by_query=bias.by_query.float())
    if size == heads:
        return _Attention.apply(query, key, value, segments, p, type(bias), *bias or ())
    results: list[Tensor] = []
    biases: Any = bias.split_heads(size) if bias else [()] * -(-heads // size)
    for q, k, v, b in zip(*(x.split(size, 2) for x in (query, key, value)), biases, strict=True):
        q = _After.apply(q, results[-1]) if results else q
        results.append(_Attention.apply(q, k, v, segments, p, type(b), *b))
    return torch.cat(results, 2)
