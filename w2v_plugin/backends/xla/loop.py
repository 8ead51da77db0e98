"""XLA's While loop around a body that is traced once, on tensors that hold no data.

torch-xla's own `scan` takes the backward pass from AOTAutograd, which cannot trace our kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch_xla
from torch import Tensor
from torch_xla import runtime
from torch_xla.core import xla_builder as xb

_C = torch_xla._XLAC
Op = Any


def placeholder(like: Tensor) -> Tensor:
    """A tensor of the same shape and type, without data.

    Drop all that is computed from it before the next `sync`, which would try to run that.
    """
    return xb.create_placeholder_tensor(like.shape, like.dtype)


def lower(outputs: Sequence[Tensor]) -> Any:
    """Turns a trace into HLO, with a parameter for each tensor that it reads."""
    context = _C.lowering.LoweringContext("Body")
    context.build(list(outputs))
    return context


def depends(output: Tensor, source: Tensor) -> bool:
    """Whether `output` is computed from the placeholder `source`."""
    return bool(lower([output]).tensor_parameter_id(source) >= 0)


class Loop:
    """Repeats the computation that leads from the placeholders `inputs` to `outputs`."""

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


def _as(x: Op, dtype: str) -> Op:
    return x if x.shape().dtype == dtype else x.bitcast(dtype)


def _stored(x: Op) -> Op:
    """On a CPU, bf16 as integers: XLA would convert a whole stack to fp32 in every round."""
    widened = x.shape().dtype == xb.Type.BF16 and runtime.device_type() == "CPU"
    return x.bitcast(xb.Type.S16) if widened else x


def _row(stack: Op, row: Op) -> Op:
    sizes = list(stack.shape().sizes)[1:]
    return stack.dynamic_slice([row, *[row.zeros_like()] * len(sizes)], [1, *sizes]).reshape(sizes)


def _with_row(stack: Op, row: Op, value: Op) -> Op:
    sizes = list(value.shape().sizes)
    corner = [row, *[row.zeros_like()] * len(sizes)]
    return stack.dynamic_update_slice(value.reshape([1, *sizes]), corner)
