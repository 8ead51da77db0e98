"""Work that the backward pass does again, so that the forward pass need not keep its results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from w2v_plugin.backends.kernels import compute_type
from w2v_plugin.backends.xla import random


def after(x: Tensor, earlier: Tensor) -> Tensor:
    """`x`, as a value that the compiler cannot have before `earlier`, nor take for `x` itself.

    Otherwise it merges the second computation with the first. It keeps a product with zero, for
    the sake of NaN, whereas on a CPU it drops optimization barriers before it schedules.
    """
    return x + (0 * earlier).to(x.dtype)


class Recomputed(torch.autograd.Function):
    """Activation checkpointing of a `function(x, *rest)` whose result has the shape of `x`."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
        ctx.save_for_backward(x)
        ctx.function, ctx.rest, ctx.start = function, rest, random.position(x.device)
        ctx.autocast = compute_type(x), torch.is_autocast_enabled("xla")
        with random.starting_at(ctx.start, continued=True):
            return function(x, *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x = after(ctx.saved_tensors[0], grad).requires_grad_()
        dtype, mixed = ctx.autocast
        autocast = torch.autocast("xla", dtype if mixed else None, mixed)
        with random.starting_at(ctx.start), torch.enable_grad(), autocast:
            y = ctx.function(x, *ctx.rest)
        y.backward(grad)
        return None, x.grad, *[None] * len(ctx.rest)
