"""The positional convolution and the transformer layers. Letters are those of `nn.layout`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.backends import kernels_for
from w2v_plugin.backends.kernels import compute_type
from w2v_plugin.encoders.wav2vec2.config import Architecture
from w2v_plugin.nn.attention import SelfAttention
from w2v_plugin.nn.layers import ActivatedLinear, LayerNorm, Linear, dropout
from w2v_plugin.nn.layout import Layout, count_to
from w2v_plugin.nn.regularisation import Regularisation
from w2v_plugin.nn.transforms import Layer

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


class PositionalConv(nn.Module):
    """A weight-normalised convolution in which no clip sees its neighbours.

    The weight is formed in `forward`: torch's weight norm leaves XLA for the host, and breaks
    under ZeRO-3, which has no whole weights outside `forward`.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        dim, taps = architecture.dim, architecture.pos_kernel
        self.taps, self.groups = taps, architecture.pos_groups
        self.spacing = max(taps // 2 - architecture.gap, 0)
        direction = torch.empty(dim, dim // self.groups, taps)
        nn.init.normal_(direction, std=math.sqrt(4 / (taps * dim)))
        self.bias = nn.Parameter(torch.zeros(dim))
        # The expected norm of a tap's direction.
        self.weight_g = nn.Parameter(
            torch.full((1, 1, taps), math.sqrt(4 * dim / self.groups / taps))
        )
        self.weight_v = nn.Parameter(direction)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        """`x` is (R, T, D), and zero on unused frames."""
        direction = self.weight_v.float()
        scale = self.weight_g * torch.rsqrt(direction.square().sum((0, 1), keepdim=True))
        dtype = compute_type(self.bias)
        kernels, frames = kernels_for(x), x.shape[1]
        place = count_to(frames, layout.slot) + layout.slot * self.spacing
        spaced = frames + (layout.starts.shape[1] - 1) * self.spacing
        padded = kernels.put(x.to(dtype), place + self.taps // 2, spaced + self.taps - 1)
        weight = (direction * scale).to(self.bias.dtype)
        y = kernels.convolve(padded, weight, self.bias, groups=self.groups)
        return kernels.take(y, place)


class TransformerLayer(Layer):
    def __init__(self, architecture: Architecture, regularisation: Regularisation) -> None:
        super().__init__()
        self.pre_norm = architecture.pre_norm
        self.regularisation = regularisation
        self.self_attn = SelfAttention(
            architecture.dim, architecture.heads, regularisation.attention_dropout
        )
        self.self_attn_layer_norm = LayerNorm(architecture.dim, architecture.norm_eps)
        self.fc1 = Linear(architecture.dim, architecture.ffn_dim)
        self.fc2 = ActivatedLinear(
            architecture.ffn_dim,
            architecture.dim,
            _ACTIVATIONS[architecture.activation],
            regularisation.activation_dropout,
        )
        self.final_layer_norm = LayerNorm(architecture.dim, architecture.norm_eps)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def forward(self, x: Tensor, layout: Layout, keep: Tensor | None = None) -> Tensor:
        """Where `keep` is false, returns `x`."""
        if self.pre_norm:
            y = x + self._attend(self.self_attn_layer_norm(x), layout)
            y = y + self._feed_forward(self.final_layer_norm(y))
        else:
            y = self.self_attn_layer_norm(x + self._attend(x, layout))
            y = self.final_layer_norm(y + self._feed_forward(y))
        return y if keep is None else torch.where(keep, y, x)

    def _attend(self, x: Tensor, layout: Layout) -> Tensor:
        return dropout(self.self_attn(x, layout), self.regularisation.dropout, self.training)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return dropout(self.fc2(self.fc1(x)), self.regularisation.dropout, self.training)


class Transformer(nn.Module):
    """Holds the encoder's parts under fairseq's names. `Wav2Vec` runs them."""

    def __init__(self, architecture: Architecture, regularisation: Regularisation) -> None:
        super().__init__()
        self.pos_conv = nn.ModuleList([PositionalConv(architecture)])
        layers = [
            TransformerLayer(architecture, regularisation) for _ in range(architecture.layers)
        ]
        self.layers = nn.ModuleList(layers)
        self.layer_norm = LayerNorm(architecture.dim, architecture.norm_eps)
