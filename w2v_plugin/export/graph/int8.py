"""Quantises a graph's products with weight matrices to int8.

Each column of a matrix has its own scale. The other factor is quantised as the graph runs.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from w2v_plugin.export.graph.builder import constant

# Without VNNI, x86 adds two products in 16 bits, which larger weights would overflow.
_LARGEST = 64
_COPIES = ("Flatten", "Gather")  # which make a convolution's windows


def quantise(model: ir.Model) -> None:
    """Replaces each `MatMul` with a constant matrix, in place and one matrix at a time."""
    for weight in list(model.graph.initializers.values()):
        products = [node for node, place in weight.uses() if (node.op_type, place) == ("MatMul", 1)]
        if not products:
            continue
        assert weight.const_value is not None
        matrix = weight.const_value.numpy()
        scales = np.maximum(np.abs(matrix).max(0) / _LARGEST, np.finfo(np.float32).tiny)
        rounded = constant(f"{weight.name}_int8", np.rint(matrix / scales).astype(np.int8))
        scale = constant(f"{weight.name}_scale", scales)
        for node in products:
            _replace(node, rounded, scale)
        del model.graph.initializers[str(weight.name)]
        model.graph.register_initializer(rounded)
        model.graph.register_initializer(scale)


def _replace(product: ir.Node, weight: ir.Value, weight_scale: ir.Value) -> None:
    """Puts in the nodes that ONNX Runtime fuses into one quantised product."""
    graph, (result,) = product.graph, product.outputs
    assert graph is not None

    def add(before: ir.Node, kind: str, *inputs: ir.Value | None, count: int = 1, **rest: int):
        outputs = [ir.Value(name=f"{result.name}_{next(numbers)}") for _ in range(count)]
        graph.insert_before(before, ir.node(kind, inputs, rest, outputs=outputs))
        return outputs

    numbers, reader = iter(range(7)), product
    while (source := _copier(reader)) is not None:  # bytes are less to copy than floats
        reader = source
    rounded, scale, zero = add(reader, "DynamicQuantizeLinear", reader.inputs[0], count=3)
    reader.replace_input_with(0, rounded)
    (sums,) = add(product, "MatMulInteger", product.inputs[0], weight, zero)
    (floats,) = add(product, "Cast", sums, to=ir.DataType.FLOAT)
    (scales,) = add(product, "Mul", scale, weight_scale)
    product.op_type = "Mul"
    product.replace_input_with(0, floats)
    product.replace_input_with(1, scales)


def _copier(reader: ir.Node) -> ir.Node | None:
    """Returns the node that makes the first input of `reader`, if it only copies values for it."""
    value = reader.inputs[0]
    node = value.producer() if value is not None and len(value.uses()) == 1 else None
    return node if node is not None and node.op_type in _COPIES else None
