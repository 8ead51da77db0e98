"""The Conformer layer, and the adapter that halves the frame rate. Letters: see `nn.layout`."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.backends import kernels_for
from w2v_plugin.backends.biases import BandBias
from w2v_plugin.backends.kernels import compute_type
from w2v_plugin.encoders.w2v_bert.config import BertArchitecture
from w2v_plugin.nn.attention import SelfAttention
from w2v_plugin.nn.layers import ACTIVATIONS, ActivatedLinear, LayerNorm, Linear, dropout
from w2v_plugin.nn.layout import Layout
from w2v_plugin.nn.regularisation import Regularisation
from w2v_plugin.nn.transforms import Layer


def _glu(x: Tensor) -> Tensor:
    values, gates = x.chunk(2, -1)
    return values * gates.sigmoid()


class FeedForward(nn.Module):
    def __init__(self, sizes: BertArchitecture, settings: Regularisation, activation: str) -> None:
        super().__init__()
        self.p = settings.dropout
        self.intermediate_dense = Linear(sizes.dim, sizes.ffn_dim)
        self.output_dense = ActivatedLinear(
            sizes.ffn_dim, sizes.dim, ACTIVATIONS[activation], settings.activation_dropout
        )

    def forward(self, x: Tensor) -> Tensor:
        return dropout(self.output_dense(self.intermediate_dense(x)), self.p, self.training)


class _Distances(nn.Module):
    def __init__(self, sizes: BertArchitecture) -> None:
        super().__init__()
        self.left = sizes.left
        self.weight = nn.Parameter(
            torch.zeros(sizes.left + 1 + sizes.right, sizes.dim // sizes.heads)
        )

    def forward(self, query: Tensor) -> BandBias:
        """Softmax ignores what a query's scores share, so the farthest left is taken as zero."""
        table = (self.weight - self.weight[:1]) * query.shape[3] ** -0.5
        return BandBias(kernels_for(query).linear(query, table, None), self.left)


class RelativeAttention(SelfAttention):
    def __init__(self, sizes: BertArchitecture, dropout_rate: float) -> None:
        super().__init__(sizes.dim, sizes.heads, dropout_rate)
        self.distance_embedding = _Distances(sizes)

    def bias(self, x: Tensor, query: Tensor, *shared: Tensor) -> BandBias:
        return self.distance_embedding(query)

    def random_bias(self, rows: int, frames: int, draw: Callable[..., Tensor]) -> BandBias:
        table = self.distance_embedding
        scores = draw(rows, frames, self.heads, len(table.weight))
        return BandBias((scores - scores[..., :1]).to(compute_type(scores)), table.left)


class _Pointwise(nn.Conv1d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return kernels_for(x).linear(x, self.weight.squeeze(2), None)


class _Depthwise(nn.Conv1d):
    def __init__(self, dim: int, taps: int) -> None:
        super().__init__(dim, dim, taps, groups=dim, bias=False)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:  # type: ignore[override]
        return kernels_for(x).causal_depthwise(x, self.weight, layout.slot, layout.starts.shape[1])


class Convolution(nn.Module):
    def __init__(self, sizes: BertArchitecture, p: float) -> None:
        super().__init__()
        self.activation, self.p = ACTIVATIONS[sizes.activation], p
        self.layer_norm = LayerNorm(sizes.dim, sizes.norm_eps)
        self.pointwise_conv1 = _Pointwise(sizes.dim, 2 * sizes.dim)
        self.depthwise_conv = _Depthwise(sizes.dim, sizes.taps)
        self.depthwise_layer_norm = LayerNorm(sizes.dim, sizes.norm_eps)
        self.pointwise_conv2 = _Pointwise(sizes.dim, sizes.dim)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        x = self.depthwise_conv(_glu(self.pointwise_conv1(self.layer_norm(x))), layout)
        x = self.pointwise_conv2(self.activation(self.depthwise_layer_norm(x)))
        return dropout(x, self.p, self.training)


class ConformerLayer(Layer):
    def __init__(self, sizes: BertArchitecture, settings: Regularisation) -> None:
        super().__init__()
        self.p = settings.attention_dropout  # transformers applies it to the block's output too
        self.ffn1_layer_norm = LayerNorm(sizes.dim, sizes.norm_eps)
        self.ffn1 = FeedForward(sizes, settings, sizes.activation)
        self.self_attn_layer_norm = LayerNorm(sizes.dim, sizes.norm_eps)
        self.self_attn = RelativeAttention(sizes, settings.attention_dropout)
        self.conv_module = Convolution(sizes, settings.conv_dropout)
        self.ffn2_layer_norm = LayerNorm(sizes.dim, sizes.norm_eps)
        self.ffn2 = FeedForward(sizes, settings, sizes.activation)
        self.final_layer_norm = LayerNorm(sizes.dim, sizes.norm_eps)

    def forward(self, x: Tensor, layout: Layout, keep: Tensor | None = None) -> Tensor:
        """Where `keep` is false, returns `x`."""
        y = x + 0.5 * self.ffn1(self.ffn1_layer_norm(x))
        y = y + dropout(self.self_attn(self.self_attn_layer_norm(y), layout), self.p, self.training)
        y = y + self.conv_module(y, layout)
        y = self.final_layer_norm(y + 0.5 * self.ffn2(self.ffn2_layer_norm(y)))
        return y if keep is None else torch.where(keep, y, x)


class _Halving(nn.Conv1d):
    """Clips start on even frames with unused ones between them, which serve as their padding."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim, 2 * dim, 3, 2)
        nn.init.kaiming_normal_(self.weight)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:  # type: ignore[override]
        x = F.pad(torch.where(layout.used[..., None], x, 0), (0, 0, 1, 0))
        return _glu(kernels_for(x).convolve(x, self.weight, self.bias, stride=2))


class AdapterLayer(nn.Module):
    def __init__(self, sizes: BertArchitecture, settings: Regularisation) -> None:
        super().__init__()
        self.p = settings.conv_dropout
        self.residual_layer_norm = LayerNorm(sizes.dim, sizes.norm_eps)
        self.residual_conv = _Halving(sizes.dim)
        self.self_attn_layer_norm = LayerNorm(sizes.dim, sizes.norm_eps)
        self.self_attn_conv = _Halving(sizes.dim)
        self.self_attn = SelfAttention(sizes.dim, sizes.heads, settings.attention_dropout)
        self.ffn_layer_norm = LayerNorm(sizes.dim, sizes.norm_eps)
        self.ffn = FeedForward(sizes, settings, sizes.adapter_activation)

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        halved = Layout.of(layout.starts >> 1, (layout.lengths + 1) >> 1, x.shape[1] // 2)
        y = self.residual_conv(self.residual_layer_norm(x), layout).to(x.dtype)
        attended = self.self_attn_conv(self.self_attn_layer_norm(x), layout).to(x.dtype)
        attended = self.self_attn(attended, halved.for_attention(compute_type(x)))
        y = y + dropout(attended, self.p, self.training)
        return y + self.ffn(self.ffn_layer_norm(y)), halved
