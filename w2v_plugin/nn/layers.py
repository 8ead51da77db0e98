"""The layers that the encoders are built from, each run by the back end's kernels.

Dimension letters are those of `layout`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.backends import flex, kernels_for
from w2v_plugin.backends.biases import Bias
from w2v_plugin.backends.kernels import Activation, compute_type
from w2v_plugin.nn.layout import Layout

ACTIVATIONS: dict[str, Activation] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


def dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """Applies dropout with the back end's own random numbers."""
    return kernels_for(x).dropout(x, p) if training and p else x


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return kernels_for(x).linear(x, self.weight, self.bias)


class CentredLinear(nn.Linear):
    """An output layer whose logits share a large part, which it leaves out in half precision.

    Parakeet's lie near 100, where bf16 has steps of 0.5. Softmax ignores what they share.
    """

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if compute_type(x).itemsize < 4:
            weight, bias = weight - weight.detach().mean(0), bias - bias.detach().mean()
        return kernels_for(x).linear(x, weight, bias)


class ActivatedLinear(nn.Linear):
    """An activation, dropout and a linear layer as one, so that a back end can fuse them."""

    def __init__(self, inputs: int, outputs: int, activation: str, p: float) -> None:
        super().__init__(inputs, outputs)
        self.activation, self.p = ACTIVATIONS[activation], p

    def forward(self, x: Tensor) -> Tensor:
        p = self.p if self.training else 0.0
        return kernels_for(x).activated_linear(x, self.weight, self.bias, self.activation, p)


class LayerNorm(nn.LayerNorm):
    """Normalises in the weights' type, so fp32 under mixed precision, on every device."""

    def forward(self, x: Tensor) -> Tensor:
        return kernels_for(x).layer_norm(x.to(self.weight.dtype), self.weight, self.bias, self.eps)


class FixedBatchNorm(nn.Module):
    """Batch norm over the last axis, with statistics that never change.

    They are weights that are not trained: a loop over XLA's layers has no place for buffers.
    """

    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.running_mean = nn.Parameter(torch.zeros(channels), requires_grad=False)
        self.running_var = nn.Parameter(torch.ones(channels), requires_grad=False)

    @property
    def statistics(self) -> tuple[nn.Parameter, ...]:
        return self.running_mean, self.running_var

    def forward(self, x: Tensor) -> Tensor:
        mean, variance = (value.detach().float() for value in self.statistics)
        scale = self.weight * torch.rsqrt(variance + self.eps)
        return x * scale + (self.bias - mean * scale)


class SelfAttention(nn.Module):
    """Multi-head attention within each clip of a row."""

    def __init__(self, dim: int, heads: int, dropout_rate: float, biases: bool = True) -> None:
        super().__init__()
        self.heads, self.dropout_rate = heads, dropout_rate
        self.k_proj, self.v_proj = _Keys(dim, dim, biases), Linear(dim, dim, biases)
        self.q_proj, self.out_proj = Linear(dim, dim, biases), Linear(dim, dim)

    def forward(self, x: Tensor, layout: Layout, *shared: Tensor) -> Tensor:
        """Maps (R, T, D) to the same shape. `layout` is from `Layout.for_attention`."""
        rounded = x.to(compute_type(x))  # once, not in each projection
        parts = self.q_proj(rounded), self.k_proj(x, layout), self.v_proj(rounded)
        query, key, value = (part.unflatten(2, (self.heads, -1)) for part in parts)
        rate, kernels = self.dropout_rate if self.training else 0.0, kernels_for(x)
        query, bias = self.for_keys(query), self.bias(rounded, query, *shared)
        if isinstance(layout.mask, flex.Blocks):
            assert not rate, "flex attention has no dropout"
            mixed = kernels.attend_in_blocks(query, key, value, layout.mask, bias)
        elif bias is None:
            mixed = kernels.attend(query, key, value, layout.mask, rate)
        else:
            mixed = kernels.attend_biased(query, key, value, layout.segments(), rate, bias)
        return self.out_proj(mixed.flatten(2))

    def for_keys(self, query: Tensor) -> Tensor:
        """Returns the queries as they meet the keys."""
        return query

    def bias(self, x: Tensor, query: Tensor, *shared: Tensor) -> Bias | None:
        """Returns what a family adds to the scores."""
        return None

    def random_bias(self, rows: int, frames: int, draw: Callable[..., Tensor]) -> Bias | None:
        """Makes a `bias` to check a kernel with. `draw` takes a tensor's sizes."""
        return None


class _Keys(Linear):
    """The key projection, which keeps its accuracy in half precision.

    A clip's keys share a large part: in wav2vec2-base-960h it takes the scores to -18,000. Softmax
    ignores that part, but half precision rounds the rest away beside it. So where products are
    rounded, the keys are made without their bias and from an input that is centred on each clip.
    In exact arithmetic that changes nothing.
    """

    def forward(self, x: Tensor, layout: Layout) -> Tensor:  # type: ignore[override]
        kernels, dtype = kernels_for(x), compute_type(x)
        if dtype.itemsize >= 4 and not kernels.rounds_fp32_products:
            return super().forward(x)
        # Any vector that a clip's frames share will do, so it needs no precision and no gradient.
        centred = x - layout.clip_means(x.detach().to(dtype))
        # The bias stays a weight, for exports, and DDP wants each to have a part in the result.
        bias = None if self.bias is None else 0 * self.bias
        return kernels.linear(centred.to(dtype), self.weight, bias)


class Layer(nn.Module):
    """An encoder's layer, with LayerDrop and activation checkpointing around its `transform`."""

    recomputed = False
    halves = False  # the frame rate, so that it can be neither dropped nor part of a loop
    constrain: Callable[[Tensor], Tensor] | None = None  # lays the result out over devices

    def transform(self, x: Tensor, layout: Layout, *shared: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(
        self, x: Tensor, layout: Layout, keep: Tensor | None = None, *shared: Tensor
    ) -> Tensor:
        """Applies the layer, or returns `x` where `keep` is false."""
        y = self.transform(x, layout, *shared)
        return y if keep is None else torch.where(keep, y, x)

    def __call__(self, x: Tensor, *rest: Any) -> Tensor:
        if self.recomputed and x.requires_grad:
            return kernels_for(x).recompute(self._call, x, *rest)
        return self._call(x, *rest)

    def _call(self, x: Tensor, *rest: Any) -> Tensor:
        x = super().__call__(x, *rest)
        return self.constrain(x) if self.constrain else x
