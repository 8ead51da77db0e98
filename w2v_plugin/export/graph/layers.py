"""The layers that the families share. Each takes the module that has its weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from w2v_plugin.export.graph.builder import Array
from w2v_plugin.nn.layers import ACTIVATIONS

_ACTIVATIONS: dict[Any, Callable[[Array], Array]] = {
    ACTIVATIONS["gelu"]: lambda x: x.op("Gelu"),
    ACTIVATIONS["gelu_tanh"]: lambda x: x.op("Gelu", approximate="tanh"),
    ACTIVATIONS["relu"]: lambda x: x.op("Relu"),
    ACTIVATIONS["silu"]: lambda x: x * x.op("Sigmoid"),
}


def activate(module: Any, x: Array) -> Array:
    return _ACTIVATIONS[module.activation](x)


def linear(module: Any, x: Array) -> Array:
    return _affine(x, module.weight.flatten(1), module.bias)


def feed_forward(first: Any, second: Any, x: Array) -> Array:
    return linear(second, activate(second, linear(first, x)))


def layer_norm(module: Any, x: Array) -> Array:
    return x.op("LayerNormalization", module.weight, module.bias, epsilon=module.eps)


def glu(x: Array, width: int) -> Array:
    """Gates the first `width` channels by the rest."""
    return x.slice(0, width, 1) * x.slice(width, 2 * width, 1).op("Sigmoid")


def windows(x: Array, taps: int, stride: int) -> Array:
    """Returns a row for each window of `taps` steps along the first axis."""
    starts = ((x.size() - taps) // stride + 1).range() * stride
    return x[starts.unsqueeze(1) + np.arange(taps)].op("Flatten")


def strided_convolution(module: Any, x: Array) -> Array:
    """Convolves (steps, channels) without padding, as one matrix product."""
    rows = windows(x, module.kernel_size[0], module.stride[0])
    return _affine(rows, module.weight.transpose(1, 2).flatten(1), module.bias)


def grouped_convolution(
    x: Array, weight: Tensor, bias: Tensor | None, before: int, stride: int = 1
) -> Array:
    """Convolves (T, channels), of which each step sees `before` earlier ones."""
    channels, group, taps = weight.shape
    image = x.transpose(1, 0).unsqueeze(0, 2)  # ONNX Runtime is slow in one dimension
    settings = {"group": channels // group, "pads": (0, before, 0, taps - 1 - before)}
    y = image.op("Conv", weight[:, :, None], bias, strides=(1, stride), **settings)
    return y.reshape(channels, -1).transpose(1, 0)


def project_heads(module: Any, x: Array) -> tuple[Array, Array, Array]:
    """Returns the (H, T, W) queries, keys and values, from one product.

    The queries are scaled. Softmax ignores what a clip's keys share, so they have no bias.
    """
    query, key, value = module.q_proj, module.k_proj, module.v_proj
    width = query.out_features // module.heads
    weight, bias = torch.cat([query.weight * width**-0.5, key.weight, value.weight]), None
    if query.bias is not None:
        bias = torch.cat([query.bias * width**-0.5, torch.zeros_like(key.bias), value.bias])
    parts = _affine(x, weight, bias).reshape(0, 3, module.heads, width).transpose(1, 2, 0, 3)
    return parts[0], parts[1], parts[2]


def join_heads(module: Any, mixed: Array) -> Array:
    """Maps (H, T, W) through the output projection."""
    return linear(module.out_proj, mixed.transpose(1, 0, 2).op("Flatten"))


def attention(
    module: Any, x: Array, score: Callable[..., Array] | None = None, *by_head: Any
) -> Array:
    """Attends over the whole clip, one head at a time, as all heads' scores would fill a phone.

    `score` maps a head's queries, its keys and its part of each of `by_head` to (T, T) scores.
    """

    def attend(query: Array, key: Array, value: Array, *rest: Array) -> Array:
        return (score or products)(query, key - key.mean(), *rest).op("Softmax") @ value

    return join_heads(module, x.builder.scan(attend, *project_heads(module, x), *by_head))


def products(rows: Array, others: Any, bias: Any = None) -> Array:
    """Returns `rows @ others.T + bias`, which is never quantised."""
    return rows.op("Gemm", others, *([] if bias is None else [bias]), transB=1)


def offsets(frames: Array) -> Array:
    """Returns each key's place less its query's, as (T, T) integers."""
    places = frames.range()
    return places - places.unsqueeze(1)


def _affine(x: Array, weight: Tensor, bias: Tensor | None) -> Array:
    y = x @ weight.t()
    return y if bias is None else y + bias
