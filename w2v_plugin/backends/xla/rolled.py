"""Identical layers as one loop, so that XLA compiles a single layer whatever the depth.

The first layer is traced on placeholders, forwards and backwards, and each pass becomes the body
of a loop over the stacked weights. The two passes are cut apart at the activations that autograd
saves: the forward loop stacks those, and the backward loop reads them. Whatever else the backward
pass needs, such as a dropout mask, it computes again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
import torch_xla
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._pytree import tree_leaves, tree_map_only

from w2v_plugin.backends.kernels import without_autocast
from w2v_plugin.backends.xla import random
from w2v_plugin.backends.xla.loop import Loop, depends, placeholder


def run_layers(
    step: Callable[..., Tensor], layers: Sequence[nn.Module], x: Tensor, *shared: Any
) -> Tensor:
    """See `Kernels.run_layers`. Neighbours that train the same weights share a loop."""
    tensors = [leaf for leaf in tree_leaves(shared) if isinstance(leaf, Tensor)]
    for _, group in groupby(layers, lambda layer: [w.requires_grad for w in layer.parameters()]):
        alike = list(group)
        stacks = [torch.stack(w) for w in zip(*(one.parameters() for one in alike), strict=True)]
        start = random.position(x.device)
        passes = _Passes(step, alike[0], x, shared, start)
        skipped = torch.arange(len(alike), dtype=torch.int32, device=x.device)[:, None]
        skipped = skipped * skipped.new_full((), passes.draws)
        x = _Rolled.apply(passes, x, len(stacks) + 1, *stacks, skipped, *tensors, start.key)
        random.skip(len(alike) * passes.draws)
    return x


def _leaf(like: Tensor) -> Tensor:
    return placeholder(like).requires_grad_(like.requires_grad and torch.is_grad_enabled())


class _Activations:
    """Autograd's hooks, which put a placeholder for each saved tensor that is computed from `x`."""

    def __init__(self, x: Tensor) -> None:
        self._x = x
        self.saved: dict[int, tuple[Tensor, Tensor]] = {}  # the value and its placeholder

    def pack(self, tensor: Tensor) -> Tensor:
        key = torch_xla._XLAC._xla_get_tensor_id(tensor)
        if key not in self.saved:
            if not depends(tensor, self._x):
                return tensor.detach()
            self.saved[key] = tensor.detach(), placeholder(tensor)
        return self.saved[key][1]


class _Passes:
    """A layer's forward and backward loops, and the number of its random draws.

    The forward loop carries `x`. The backward loop carries the gradients of `x` and of the shared
    tensors, and takes a row of the activations before that of the weights.
    """

    backward: Loop

    def __init__(
        self,
        step: Callable[..., Tensor],
        layer: nn.Module,
        x: Tensor,
        shared: tuple[Any, ...],
        start: random.Position,
    ) -> None:
        weights = {name: _leaf(weight) for name, weight in layer.named_parameters()}
        shared = tree_map_only(Tensor, _leaf, shared)
        tensors = [leaf for leaf in tree_leaves(shared) if isinstance(leaf, Tensor)]
        trained, learnt = ([t for t in ts if t.requires_grad] for ts in (weights.values(), tensors))
        x = _leaf(x)
        x.requires_grad_(x.requires_grad or bool(trained or learnt))
        key, skipped = placeholder(start.key), placeholder(start.key)
        inputs, activations = [*weights.values(), skipped, *tensors, key], _Activations(x)
        kept: list[Tensor] = []
        # A checkpointed layer reads its weights in the backward pass too.
        with _reparametrize_module(layer, weights):
            with (
                random.starting_at(random.Position(key, start.draws, skipped)),
                torch.autograd.graph.saved_tensors_hooks(activations.pack, lambda saved: saved),
            ):
                y = step(layer, x, *shared)
                self.draws = random.position(x.device).draws - start.draws
            if x.requires_grad:
                by_y, sums = placeholder(y), [placeholder(tensor) for tensor in learnt]
                with without_autocast(x):
                    y.backward(by_y * 1)  # to mark a placeholder's sharding would replace it
                by_x, *by_weights = map(_gradient, [x, *trained])
                added = [old + _gradient(new) for old, new in zip(sums, learnt, strict=True)]
                outputs, saved = [by_x, *added, *by_weights], [*activations.saved.values(), (x, x)]
                reads = Loop([stand_in for _, stand_in in saved], outputs).reads
                saved = [pair for pair, is_read in zip(saved, reads, strict=True) if is_read]
                kept = [value for value, _ in saved]
                rows = [stand_in for _, stand_in in saved]
                self.backward = Loop([by_y, *sums, *rows, *inputs], outputs)
        self.forward = Loop([x, *inputs], [y, *kept])


def _gradient(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


class _Rolled(torch.autograd.Function):
    """The first `count` of `inputs` have a row for each layer, and all layers share the others."""

    @staticmethod
    def forward(ctx: Any, passes: _Passes, x: Tensor, count: int, *inputs: Tensor) -> Tensor:
        y, *activations = passes.forward([x], inputs[:count], inputs[count:])
        ctx.save_for_backward(*activations, *inputs)
        ctx.passes, ctx.count, ctx.stacked = passes, count, len(activations) + count
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[3:]
        stacked, fixed = saved[: ctx.stacked], saved[ctx.stacked :]
        learnt = zip(fixed, needed[ctx.count :], strict=True)
        sums = [torch.zeros_like(tensor) for tensor, is_needed in learnt if is_needed]
        by_x, *others = ctx.passes.backward([grad, *sums], stacked, fixed, reverse=True)
        gradients = iter([*others[len(sums) :], *others[: len(sums)]])
        return None, by_x, None, *(next(gradients) if is_needed else None for is_needed in needed)
