"""The network's operations that a back end may do its own way, here in plain torch.

Dimension letters are those of `nn.layout`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from w2v_plugin.backends import flex
from w2v_plugin.backends.biases import Bias

Activation = Callable[[Tensor], Tensor]

_PERIOD, _STRIDE = 1021, 631  # a prime, and about that over the golden ratio


def compute_type(x: Tensor) -> torch.dtype:
    """Returns the type in which a matrix product of `x` would run."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast(x.device.type, enabled=False)


class DrawSwitch:
    """Replaces a step's random numbers by a fixed pattern, so that two steps can be compared.

    The compiler draws in its own way and order, so a compiled step and a plain one never share
    their masks otherwise. Compiled code reads the switch from the device, so the code that is
    checked is the code that trains.
    """

    def __init__(self) -> None:
        self._switch: Tensor | None = None
        self._is_fixed = False

    def add_switch(self, device: torch.device) -> None:
        """Puts the switch on the device. Call this before compiling."""
        if self._switch is None or self._switch.device != device:
            self._switch = torch.zeros((), dtype=torch.bool, device=device)

    def switched(self) -> bool:
        """Returns whether the code that is running has to heed the switch."""
        return self._switch is not None and (torch.compiler.is_compiling() or self._is_fixed)

    @contextlib.contextmanager
    def fixed(self) -> Iterator[None]:
        """Uses the pattern within the block."""
        assert self._switch is not None
        self._is_fixed = bool(self._switch.fill_(True))
        try:
            yield
        finally:
            self._is_fixed = bool(self._switch.fill_(False))

    def uniform(self, drawn: Tensor) -> Tensor:
        """Returns `drawn`, or the pattern. That starts near 1, so LayerDrop drops no layer."""
        if self._switch is None or not self.switched():
            return drawn
        places = torch.arange(drawn.numel(), dtype=torch.int32, device=drawn.device) % _PERIOD
        pattern = 1 - (places * _STRIDE % _PERIOD + 0.5) / _PERIOD
        return torch.where(self._switch, pattern.view(drawn.shape), drawn)

    def seed(self, drawn: Tensor) -> Tensor:
        """Returns `drawn`, or 0 for the pattern."""
        return drawn if self._switch is None or not self.switched() else drawn * ~self._switch


class Kernels:
    """The operations, with what they cost for the planning of shapes and memory."""

    draws = DrawSwitch()
    works_in_stretches = False  # faster on short stretches of one clip than on a whole batch
    rounds_fp32_products = False
    own_names: tuple[str, ...] = ()  # for the plan, if the loss and attention are its own
    flex_shapes: frozenset[tuple[int, int]] = frozenset()  # (R, T) for which flex has been checked
    compiles_flex = False
    dense_attention_price = 1.0  # of a multiply-add in `attend`, over one in a linear layer
    # For the memory estimate:
    least_bytes = 2  # of an activation
    hidden_copies = 2  # of its input's size that `activated_linear` keeps
    extractor_copies = 3  # of the first convolution's output, in fp32, that are alive at once
    grouped_copies = 3  # of its input's size that a grouped `convolve` holds at once

    def uniform(self, shape: Sequence[int], device: torch.device) -> Tensor:
        return self.draws.uniform(torch.rand(tuple(shape), device=device))

    def dropout(self, x: Tensor, p: float) -> Tensor:
        if self.draws.switched():  # as the compiler would write it
            return torch.where(self.uniform(x.shape, x.device) >= p, x * (1 / (1 - p)), 0)
        return F.dropout(x, p)

    def fix_weights(self, weights: Iterable[Tensor]) -> None:
        """Is told of weights that will never change, so that it may keep them in another form."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def linear_by_head(self, x: Tensor, weight: Tensor) -> Tensor:
        """Maps (R, T, heads, width) to (R, T, heads, n) by (heads, n, width) weights."""
        return torch.einsum("rthw,hnw->rthn", x, weight)

    def activated_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor, activation: Activation, p: float
    ) -> Tensor:
        """Applies the activation, dropout and a linear layer to `x`, the widest array of a step."""
        hidden = activation(x)
        return self.linear(self.dropout(hidden, p) if p else hidden, weight, bias)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)

    def filter(self, samples: Tensor, weight: Tensor, stride: int) -> Tensor:
        """Turns (R, N) samples into (R, steps, C) by (C, K) filters, in full precision."""
        return samples.unfold(1, weight.shape[1], stride) @ weight.t()

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, groups: int = 1
    ) -> Tensor:
        """Convolves (R, n, channels) over time, unpadded and with channels last throughout."""
        image = x.unsqueeze(1).permute(0, 3, 1, 2)
        y = F.conv2d(image, weight.unsqueeze(2), bias, stride=(1, stride), groups=groups)
        return y.squeeze(2).transpose(1, 2)

    def depthwise_by_clip(
        self, x: Tensor, weight: Tensor, slot: Tensor, slots: int, ahead: int = 0
    ) -> Tensor:
        """Filters (R, T, D) by (D, 1, taps) weights, within each frame's (R, T) slot.

        The last `ahead` taps see later frames, so a slot's unused ones must then be zero.
        """
        frames, spacing = x.shape[1], weight.shape[2] - 1
        place = torch.arange(frames, device=x.device) + slot * spacing
        spaced = self.put(x, place + (spacing - ahead), frames + slots * spacing)
        return self.take(self.depthwise(spaced, weight), place)

    def depthwise(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.convolve(x, weight, None, groups=len(weight))

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        """Returns `x[r, index[r, i]]` for x of shape (R, n, D)."""
        rows, count, width = x.shape
        flat = index + count * torch.arange(rows, device=x.device)[:, None]
        return x.reshape(-1, width).index_select(0, flat.flatten()).view(rows, -1, width)

    def put(self, x: Tensor, index: Tensor, count: int) -> Tensor:
        """Returns (R, count, D) zeros with `x[r, i]` at `index[r, i]`. A row's indices differ."""
        rows, _, width = x.shape
        flat = (index + count * torch.arange(rows, device=x.device)[:, None]).flatten()
        placed = x.new_zeros(rows * count, width).index_copy(0, flat, x.reshape(-1, width))
        return placed.view(rows, count, width)

    def attention_mask(self, segments: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the mask for `attend` with which frames see only their own (R, T) segment."""
        same = (segments[:, :, None] == segments[:, None, :])[:, None]
        return torch.where(same, 0, -torch.inf).to(dtype)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float) -> Tensor:
        """Computes attention over (R, T, heads, width) arrays, with dropout `p` of its weights."""
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value, mask, p).transpose(1, 2)

    def attend_in_blocks(
        self, query: Tensor, key: Tensor, value: Tensor, blocks: flex.Blocks, bias: Bias | None
    ) -> Tensor:
        """Computes `attend` or `attend_biased` through flex attention, which has no dropout."""
        alone = self.compiles_flex and not torch.compiler.is_compiling()
        return (flex.compiled() if alone else flex.attend)(query, key, value, blocks, bias)

    def attend_biased(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Tensor, p: float, bias: Bias
    ) -> Tensor:
        """Computes `attend` with a bias, within (R, T) segments. The expanded bias is not kept.

        With dropout it is, as a recorded CUDA graph cannot draw the same numbers twice.
        """

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            same = (segments[:, :, None] == segments[:, None, :])[:, None]
            mask = torch.where(same, bias.dense().to(query.dtype), -torch.inf)
            return self.attend(query, key, value, mask, p)

        if p or not query.requires_grad:
            return attend(query, key, value)
        return checkpoint(attend, query, key, value, use_reentrant=False, preserve_rng_state=False)

    def biased_attention_bytes(
        self, rows: int, frames: int, heads: int, layers: int, p: float
    ) -> int:
        """Estimates as `attention_bytes`: a layer's bias and its gradient, also as expanded."""
        if (rows, frames) in self.flex_shapes:
            return 0
        return 4 * (4 + layers * bool(p)) * heads * rows * frames**2

    def attention_bytes(self, rows: int, frames: int, heads: int, layers: int, p: float) -> int:
        """Estimates the arrays with two axes of time that `attend` holds at the peak of a step."""
        return 2 * 4 * rows * frames**2  # the mask; fused kernels keep no scores

    def recompute(self, function: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
        """Runs `function(x, *rest)`, and again in the backward pass with the same draws."""
        return checkpoint(function, x, *rest, use_reentrant=False)

    def run_layers(
        self, step: Callable[..., Tensor], layers: Sequence[nn.Module], x: Tensor, *shared: Any
    ) -> Tensor:
        """Runs `x = step(layer, x, *shared)` for each layer."""
        for layer in layers:
            x = step(layer, x, *shared)
        return x

    def squared_norm(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack(torch._foreach_norm(list(tensors))).square().sum()
