"""Identical layers as one loop, so that XLA compiles a single layer whatever the depth.

The first layer is traced on placeholders, forwards and backwards, and each pass becomes the body
of a loop over the stacked weights. The two passes are cut apart at the activations that autograd
saves: the forward loop stacks those, and the backward loop reads them. Whatever else the backward
pass needs, such as a dropout mask, it computes again.

torch-xla's own `scan` takes the backward pass from AOTAutograd, which cannot trace our kernels.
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
from torch_xla import runtime
from torch_xla.core import xla_builder as xb

from w2v_plugin.backends.kernels import without_autocast
from w2v_plugin.backends.xla import random

_C = torch_xla._XLAC
Op = Any


def run_layers(
    step: Callable[..., Tensor], layers: Sequence[nn.Module], x: Tensor, *shared: Any
) -> Tensor:
    """Runs `Kernels.run_layers` as loops. Neighbours that are alike share one."""
    tensors = [leaf for leaf in tree_leaves(shared) if isinstance(leaf, Tensor)]
    for likeness, group in groupby(layers, _likeness):
        alike = list(group)
        if likeness is None:
            for layer in alike:
                x = step(layer, x, *shared)
            continue
        stacks = [torch.stack(w) for w in zip(*(one.parameters() for one in alike), strict=True)]
        start = random.position(x.device)
        passes = _Passes(step, alike[0], x, shared, start)
        skipped = torch.arange(len(alike), dtype=torch.int32, device=x.device)[:, None]
        skipped = skipped * skipped.new_full((), passes.draws)
        x = _Rolled.apply(passes, x, len(stacks) + 1, *stacks, skipped, *tensors, start.key)
        random.skip(len(alike) * passes.draws)
    return x


def _likeness(layer: nn.Module) -> list[Any] | None:
    """Returns what the layers of one loop must share, as only the first is traced.

    Returns None for a layer with hooks, buffers or a patched `forward`, which no loop can serve.
    """
    found: list[Any] = [weight.requires_grad for weight in layer.parameters()]
    for part in layer.modules():
        hooks = part._forward_hooks, part._forward_pre_hooks, part._backward_hooks
        if any(hooks) or part._buffers or "forward" in vars(part):
            return None
        plain = {
            k: v for k, v in vars(part).items() if isinstance(v, int | float | str) or callable(v)
        }
        found.append((type(part), plain))
    return found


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


class _Passes:
    """A layer's forward and backward loops, and the number of its random draws.

    The forward loop carries `x`. The backward loop carries the gradients of `x` and of the shared
    tensors, and takes a row of the activations before that of the weights.
    """

    backward: _WhileLoop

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
                reads = _WhileLoop([stand_in for _, stand_in in saved], outputs).reads
                saved = [pair for pair, is_read in zip(saved, reads, strict=True) if is_read]
                kept = [value for value, _ in saved]
                rows = [stand_in for _, stand_in in saved]
                self.backward = _WhileLoop([by_y, *sums, *rows, *inputs], outputs)
        self.forward = _WhileLoop([x, *inputs], [y, *kept])


class _Activations:
    """Autograd's hooks, which put a placeholder for each saved tensor that is computed from `x`."""

    def __init__(self, x: Tensor) -> None:
        self._x = x
        self.saved: dict[int, tuple[Tensor, Tensor]] = {}  # the value and its placeholder

    def pack(self, tensor: Tensor) -> Tensor:
        key = _C._xla_get_tensor_id(tensor)
        if key not in self.saved:
            if lower([tensor]).tensor_parameter_id(self._x) < 0:  # not computed from `x`
                return tensor.detach()
            self.saved[key] = tensor.detach(), placeholder(tensor)
        return self.saved[key][1]


def _leaf(like: Tensor) -> Tensor:
    return placeholder(like).requires_grad_(like.requires_grad and torch.is_grad_enabled())


def _gradient(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


class _WhileLoop:
    """XLA's While loop around the computation from the placeholders `inputs` to `outputs`."""

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        context = lower(outputs)
        self._body = xb.computation_from_module_proto("body", context.hlo())
        self._shapes = xb.tensor_shape(list(outputs))
        parameters = [context.tensor_parameter_id(x) for x in inputs]
        self.reads = [number >= 0 for number in parameters]  # for each input
        # A trace makes most Python numbers into device data, and so into further parameters.
        found = context.device_parameter_id_tensor_mapping()
        others = sorted(found.keys() - set(parameters))
        self._constants = [found[number] for number in others]
        parameters += others
        self._order = [parameters.index(number) for number in range(len(found))]

    def __call__(
        self,
        carried: Sequence[Tensor],
        stacked: Sequence[Tensor],
        fixed: Sequence[Tensor],
        reverse: bool = False,
    ) -> list[Tensor]:
        """Runs once for each row of the `stacked` tensors. The three lists make up the inputs.

        The first outputs replace `carried` in the next round, and their last values are returned.
        Each other output is returned as a stack, with a row for each round.
        """
        count, values = len(stacked[0]), [*carried, *stacked, *fixed, *self._constants]
        types = [shape.dtype for shape in xb.tensor_shape(values)]
        by_round = range(len(carried), len(carried) + len(stacked))
        # An input that the body ignores is left out, or it would still be computed.
        places = sorted({*range(len(carried)), *self._order})

        def one_round(done: Op, *state: Op) -> Op:
            row = done.scalar_like(count - 1) - done if reverse else done
            inputs = dict(zip(places, state, strict=False))
            for n in inputs.keys() & by_round:
                inputs[n] = _as(_row(inputs[n], row), types[n])
            result = xb.Op.call(self._body, [inputs[n] for n in self._order])
            outputs = [result.get_tuple_element(n) for n in range(len(self._shapes))]
            stacks = zip(state[len(places) :], outputs[len(carried) :], strict=True)
            return xb.Op.tuple(
                [
                    done + done.ones_like(),
                    *outputs[: len(carried)],
                    *state[len(carried) : len(places)],
                    *(_with_row(stack, row, _stored(output)) for stack, output in stacks),
                ]
            )

        def whole(*inputs: Op) -> Op:
            builder = inputs[0].builder()
            given = [
                _stored(x) if n in by_round else x for n, x in zip(places, inputs, strict=True)
            ]
            empty = [
                _stored(xb.Op.zero(builder, shape.dtype)).broadcast([count, *shape.sizes])
                for shape in self._shapes[len(carried) :]
            ]
            start = [xb.Op.zero(builder, xb.Type.S32), *given, *empty]
            end = xb.Op.mkwhile(start, lambda done, *_: done < done.scalar_like(count), one_round)
            results = [*range(1, 1 + len(carried)), *range(1 + len(inputs), len(start))]
            typed = zip(results, self._shapes, strict=True)
            return xb.Op.tuple([_as(end.get_tuple_element(n), shape.dtype) for n, shape in typed])

        operands = [values[n] for n in places]
        computation = xb.create_computation("loop", whole, xb.tensor_shape(operands))
        return list(_C._xla_user_computation("xla::loop", operands, computation))


def placeholder(like: Tensor) -> Tensor:
    """Returns a tensor of the same shape and type, without data.

    Drop all that is computed from it before the next `sync`, which would try to run that.
    """
    return xb.create_placeholder_tensor(like.shape, like.dtype)


def lower(outputs: Sequence[Tensor]) -> Any:
    """Turns a trace into HLO, with a parameter for each tensor that it reads."""
    context = _C.lowering.LoweringContext("Body")
    context.build(list(outputs))
    return context


def _as(x: Op, dtype: str) -> Op:
    return x if x.shape().dtype == dtype else x.bitcast(dtype)


def _stored(x: Op) -> Op:
    """Casts bf16 to integers on a CPU, or XLA would convert a whole stack to fp32 every round."""
    widened = x.shape().dtype == xb.Type.BF16 and runtime.device_type() == "CPU"
    return x.bitcast(xb.Type.S16) if widened else x


def _row(stack: Op, row: Op) -> Op:
    sizes = list(stack.shape().sizes)[1:]
    return stack.dynamic_slice([row, *[row.zeros_like()] * len(sizes)], [1, *sizes]).reshape(sizes)


def _with_row(stack: Op, row: Op, value: Op) -> Op:
    sizes = list(value.shape().sizes)
    corner = [row, *[row.zeros_like()] * len(sizes)]
    return stack.dynamic_update_slice(value.reshape([1, *sizes]), corner)
