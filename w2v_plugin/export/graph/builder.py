"""Builds an ONNX graph from Python expressions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import Tensor

Shape = tuple[int | str | None, ...]

_OPSET = 20  # the first with Gelu, which is otherwise five passes over its input
_IR_VERSION = 10


class Builder:
    """Collects the nodes and the constants of one graph. Their names start with `prefix`."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._nodes: list[ir.Node] = []
        self._constants: dict[Hashable, ir.Value] = {}
        self._numbers = itertools.count()

    def input(self, name: str, shape: Shape) -> Array:
        return Array(self, _declare(ir.Value(name=name), shape))

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> Array:
        """Adds an operator. Its inputs are arrays of the graph, constants, or None."""
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, count: int, *inputs: Any, **attributes: Any) -> list[Array]:
        """Adds an operator with `count` outputs."""
        values = [None if x is None else self._value(x) for x in inputs]
        outputs = [ir.Value(name=self._name(kind)) for _ in range(count)]
        self._nodes.append(ir.node(kind, values, attributes, outputs=outputs, name=outputs[0].name))
        return [Array(self, value) for value in outputs]

    def scan(self, step: Callable[..., Array], *arrays: Any) -> Array:
        """Stacks the matrices that `step` gives for each first index of the float `arrays`.

        Only one step's intermediate results are in memory at a time.
        """
        outer, self._nodes = self._nodes, []
        items = [_declare(ir.Value(name=self._name("item")), None) for _ in arrays]
        result = _declare(step(*(Array(self, x) for x in items)).value, (None, None))
        body = ir.Graph(items, [result], nodes=self._nodes, name=self._name("step"))
        self._nodes = outer
        return self.op("Scan", *arrays, body=body, num_scan_inputs=len(arrays))

    def model(self, source: Array, result: Array, name: str, shape: Shape) -> ir.Model:
        """Returns the graph from `source` to `result`, which gets that name and shape."""
        result.value.name = name
        graph = ir.Graph(
            [source.value],
            [_declare(result.value, shape)],
            nodes=self._nodes,
            initializers=list(self._constants.values()),
            opset_imports={"": _OPSET},
            name="recognizer",
        )
        return ir.Model(graph, ir_version=_IR_VERSION, producer_name="w2v")

    def replace(self, model: ir.Model, node: ir.Node, result: Array) -> None:
        """Moves the nodes collected so far into `model`, where `result` takes over from `node`."""
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], self._nodes, node.outputs, [result.value]
        )
        self._nodes = []
        for value in self._constants.values():
            if not value.is_initializer():
                model.graph.register_initializer(value)

    def _value(self, x: Any) -> ir.Value:
        """Makes a constant of all but an `Array`, stored only once. Floats become float32."""
        if isinstance(x, Array):
            return x.value
        array = x.detach().numpy() if isinstance(x, Tensor) else np.asarray(x)
        array = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
        content = array.ctypes.data if isinstance(x, Tensor) else array.tobytes()
        key = content, array.dtype, array.shape, array.strides
        if key not in self._constants:
            name = self._name("constant")
            self._constants[key] = ir.Value(name=name, const_value=ir.Tensor(array, name=name))
        return self._constants[key]

    def _name(self, kind: str) -> str:
        return f"{self._prefix}{kind}_{next(self._numbers)}"


@dataclass(frozen=True, eq=False)
class Array:
    """A value of the graph. Python's numbers meet it as int64 or float32, and must match it."""

    builder: Builder
    value: ir.Value

    def op(self, kind: str, *others: Any, **attributes: Any) -> Array:
        """Applies an operator, with this array as its first input."""
        return self.builder.op(kind, self, *others, **attributes)

    __add__ = functools.partialmethod(op, "Add")
    __sub__ = functools.partialmethod(op, "Sub")
    __mul__ = functools.partialmethod(op, "Mul")
    __truediv__ = functools.partialmethod(op, "Div")
    __floordiv__ = functools.partialmethod(op, "Div")  # of integers that are not negative
    __matmul__ = functools.partialmethod(op, "MatMul")
    __getitem__ = functools.partialmethod(op, "Gather")

    def size(self, axis: int = 0) -> Array:
        return self.op("Shape")[axis]

    def range(self) -> Array:
        """Returns the integers from 0 up to this one."""
        return self.builder.op("Range", 0, self, 1)

    def to_float(self) -> Array:
        return self.op("Cast", to=ir.DataType.FLOAT)

    def reshape(self, *sizes: int | Array) -> Array:
        """A size of 0 keeps that axis as it is."""
        return self.op("Reshape", self._vector(*sizes))

    def unsqueeze(self, *axes: int) -> Array:
        return self.op("Unsqueeze", axes)

    def transpose(self, *axes: int) -> Array:
        return self.op("Transpose", perm=axes)

    def slice(self, start: int | Array, stop: int | Array, axis: int = 0) -> Array:
        return self.op("Slice", self._vector(start), self._vector(stop), [axis])

    def pad(self, before: int | Array, after: int | Array) -> Array:
        """Adds zeros along the first axis."""
        return self.op("Pad", self._vector(before, after), None, [0])

    def mean(self) -> Array:
        """Averages over the first axis, which remains."""
        return self.op("ReduceMean", [0])

    def _vector(self, *items: int | Array) -> Any:
        if not any(isinstance(x, Array) for x in items):
            return items
        parts = (x.unsqueeze(0) if isinstance(x, Array) else [x] for x in items)
        return self.builder.op("Concat", *parts, axis=0)


def _declare(value: ir.Value, shape: Shape | None) -> ir.Value:
    value.dtype, value.shape = ir.DataType.FLOAT, None if shape is None else ir.Shape(shape)
    return value
