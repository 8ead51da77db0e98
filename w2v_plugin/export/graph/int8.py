"""Quantises a graph's products with weight matrices to int8, without calibration data.

ONNX Runtime's dynamic quantisation has one scale for a whole input. But in wav2vec 2.0's extractor,
steps differ a thousandfold in size and channels a hundredfold, so most values would round to zero.
So each row of the input gets its own scale, as each column of the weights does. And both factors
are first rotated by Hadamard matrices, which leaves their product as it is and spreads each outlier
over a block of channels.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from w2v_plugin.export.graph.builder import Array, Builder

_BLOCK = 32  # channels that are rotated together, in float32
_LARGEST = 64  # without VNNI, x86 adds two products in 16 bits, which larger weights would overflow
_TINY = 1e-20  # the scale of a row or column of zeros


def quantise(model: ir.Model) -> None:
    """Replaces each `MatMul` with a constant matrix, in place and one matrix at a time."""
    builder = Builder("int8_")
    for name, weight in list(model.graph.initializers.items()):
        products = [node for node, place in weight.uses() if (node.op_type, place) == ("MatMul", 1)]
        if not products:
            continue
        assert weight.const_value is not None
        rotation, rounded, scales = _round(torch.tensor(weight.const_value.numpy()))
        for node in products:
            assert node.inputs[0] is not None
            result = _product(Array(builder, node.inputs[0]), rotation, rounded, scales)
            builder.replace(model, node, result)
        model.graph.initializers.pop(name).const_value = None  # frees it at once


def _round(matrix: Tensor) -> tuple[np.ndarray, Tensor, Tensor]:
    """Returns the rotation for the input, the rotated matrix in int8, and its columns' scales."""
    rotation = _hadamard(math.gcd(len(matrix), _BLOCK))
    blocks = matrix.unflatten(0, (-1, len(rotation)))
    rotated = (torch.from_numpy(rotation).t() @ blocks).flatten(0, 1)
    scales = (rotated.abs().amax(0) / _LARGEST).clamp(min=_TINY)
    return rotation, (rotated / scales).round().to(torch.int8), scales


def _product(x: Array, rotation: np.ndarray, weight: Tensor, weight_scales: Tensor) -> Array:
    x = x.reshape(-1, len(rotation)).op("Gemm", rotation).reshape(-1, len(weight))
    peaks = x.op("ReduceMax", [1]).op("Max", x.op("ReduceMin", [1]).op("Neg"), _TINY)
    # ONNX Runtime fuses the operators from here to the product with the scales.
    rounded, scale, zero = x.builder.ops("DynamicQuantizeLinear", 3, x * peaks.op("Reciprocal"))
    return rounded.op("MatMulInteger", weight, zero).to_float() * (scale * weight_scales) * peaks


def _hadamard(size: int) -> np.ndarray:
    """Returns an orthogonal matrix of entries that are equal in size, for a power of 2.

    Its rows get random signs, or what the channels share would gather in its first column.
    """
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / math.sqrt(2)
    return (matrix * np.random.RandomState(0).choice((-1, 1), (size, 1))).astype(np.float32)
