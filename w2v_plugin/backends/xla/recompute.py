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
    a_row = earlier[(slice(None), *[slice(1)] * (earlier.dim() - 1))]
    return x + (0 * a_row).to(x.dtype)


class Recomputed(torch.autograd.Function):
    """`function(x, *rest)`, keeping only its arguments. Its result has the rows and rank of `x`.

    What no gradient needs is dropped from the second run, such as a product at its end.
    """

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
        wanted = zip(ctx.rest, ctx.needs_input_grad[2:], strict=True)
        rest = [value.detach().requires_grad_() if needed else value for value, needed in wanted]
        dtype, mixed = ctx.autocast
        autocast = torch.autocast("xla", dtype if mixed else None, mixed)
        with random.starting_at(ctx.start), torch.enable_grad(), autocast:
            y = ctx.function(x, *rest)
        y.backward(grad)
        values: list[Any] = [None, x, *rest]
        inputs = zip(values, ctx.needs_input_grad, strict=True)
        return tuple(value.grad if needed else None for value, needed in inputs)
