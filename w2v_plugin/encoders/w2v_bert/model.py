"""w2v-BERT's encoder: Conformer layers on filterbanks, and an adapter that halves the frame rate.

Dimension letters are those of `nn.layout`.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.backends import kernels_for
from w2v_plugin.backends.biases import BandBias
from w2v_plugin.backends.kernels import compute_type, without_autocast
from w2v_plugin.encoders.encoder import Encoder
from w2v_plugin.encoders.w2v_bert import filterbank
from w2v_plugin.encoders.w2v_bert.config import BertArchitecture
from w2v_plugin.encoders.w2v_bert.filterbank import HOP, STACKED, WINDOW
from w2v_plugin.nn.layers import (
    ACTIVATIONS,
    ActivatedLinear,
    Layer,
    LayerNorm,
    Linear,
    SelfAttention,
    dropout,
)
from w2v_plugin.nn.layout import Layout, PackedAudio, count_to
from w2v_plugin.nn.regularisation import Regularisation

ADAPTER = "w2v_model.adapter."  # starts the names of its weights


class Bert(Encoder):
    def __init__(self, architecture: BertArchitecture, regularisation: Regularisation) -> None:
        super().__init__(architecture, regularisation)
        self.filterbanks = _Filterbanks(architecture.bands)
        self.layer_norm = LayerNorm(architecture.feature_dim, architecture.norm_eps)
        self.post_extract_proj = Linear(architecture.feature_dim, architecture.dim)
        layers = (ConformerLayer(architecture, regularisation) for _ in range(architecture.layers))
        self.encoder = nn.ModuleDict({"layers": nn.ModuleList(layers)})
        self.adapter = nn.ModuleList(
            AdapterLayer(architecture, regularisation) for _ in range(architecture.adapter_layers)
        )

    def forward(self, audio: PackedAudio) -> Tensor:
        features, lengths = audio.features, audio.inner_lengths
        if features is None or lengths is None:
            assert audio.samples is not None and audio.sizes is not None
            features, lengths = self.filterbanks(audio.samples, audio.sizes)
        x, layout = self.embed(features, audio.starts, lengths)
        x = self.run_layers(x, layout)
        for layer in self.adapter:  # LayerDrop leaves these alone: they set the frame rate
            x, layout = layer(x, layout)
        return x

    def embed(self, features: Tensor, starts: Tensor, lengths: Tensor) -> tuple[Tensor, Layout]:
        layout = Layout.of(starts * self.architecture.stride, lengths, features.shape[1])
        x = self.masked(self.post_extract_proj(self.layer_norm(features)), layout)
        layout = layout.for_attention(compute_type(x), biased=True)
        return dropout(x, self.regularisation.dropout, self.training), layout

    def regions(self) -> list[tuple[nn.Module, str]]:
        return [(self, "embed"), *((layer, "forward") for layer in self.adapter)]

    def output_adapter_weights(self) -> list[nn.Parameter]:
        return list(self.adapter.parameters())


class _Filterbanks:
    """Computes `filterbank.filterbanks` on the device, for padded audio from outside our loader.

    It is no module, so that casting the model leaves its tables in float64.
    """

    def __init__(self, bands: int) -> None:
        self.transform = torch.from_numpy(filterbank.spectra(np.eye(WINDOW)).view(np.float64))
        self.triangles = torch.from_numpy(filterbank.triangles(bands).repeat(2, 0))

    def __call__(self, samples: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the features, and the (R, 1) frames of the clips."""
        rows, device, spanned = len(samples), samples.device, -(-WINDOW // HOP)
        hops = F.pad(samples.double(), (0, (spanned - 1) * HOP)).view(rows, -1, HOP)
        count = hops.shape[1] - spanned + 1
        windows = torch.cat([hops[:, n : n + count] for n in range(spanned)], -1)[..., :WINDOW]
        with without_autocast(samples):
            energies = (windows @ self.transform.to(device)).square() @ self.triangles.to(device)
        logs = energies.clamp(min=filterbank.FLOOR).log()
        inside = (count_to(count, sizes) * HOP + WINDOW <= sizes[:, None])[..., None]
        own = inside.sum(1, keepdim=True)
        centred = (logs - (logs * inside).sum(1, keepdim=True) / own.clamp(min=1)) * inside
        variance = centred.square().sum(1, keepdim=True) / (own - 1).clamp(min=1)
        features = centred * torch.rsqrt(variance + filterbank.EPSILON)
        return features.float().view(rows, count // STACKED, -1), own[:, 0] // STACKED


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
        """Applies the layer, or returns `x` where `keep` is false."""
        y = x + 0.5 * self.ffn1(self.ffn1_layer_norm(x))
        y = y + dropout(self.self_attn(self.self_attn_layer_norm(y), layout), self.p, self.training)
        y = y + self.conv_module(y, layout)
        y = self.final_layer_norm(y + 0.5 * self.ffn2(self.ffn2_layer_norm(y)))
        return y if keep is None else torch.where(keep, y, x)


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


class RelativeAttention(SelfAttention):
    """Attention that adds each query's product with an embedding of the key's distance."""

    def __init__(self, sizes: BertArchitecture, dropout_rate: float) -> None:
        super().__init__(sizes.dim, sizes.heads, dropout_rate)
        self.distance_embedding = _Distances(sizes)

    def bias(self, x: Tensor, query: Tensor, *shared: Tensor) -> BandBias:
        return self.distance_embedding(query)

    def random_bias(self, rows: int, frames: int, draw: Callable[..., Tensor]) -> BandBias:
        table = self.distance_embedding
        scores = draw(rows, frames, self.heads, len(table.weight))
        return BandBias((scores - scores[..., :1]).to(compute_type(scores)), table.left)


class _Distances(nn.Module):
    def __init__(self, sizes: BertArchitecture) -> None:
        super().__init__()
        self.left = sizes.left
        self.weight = nn.Parameter(
            torch.zeros(sizes.left + 1 + sizes.right, sizes.dim // sizes.heads)
        )

    def forward(self, query: Tensor) -> BandBias:
        """Returns the bias. Softmax ignores what scores share, so the farthest left is zero."""
        table = (self.weight - self.weight[:1]) * query.shape[3] ** -0.5
        return BandBias(kernels_for(query).linear(query, table, None), self.left)


class Convolution(nn.Module):
    """The Conformer's convolution block, which looks only at a clip's earlier frames."""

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


def _glu(x: Tensor) -> Tensor:
    values, gates = x.chunk(2, -1)
    return values * gates.sigmoid()


class AdapterLayer(nn.Module):
    """A transformer layer whose strided convolutions halve the frame rate."""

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


class _Halving(nn.Conv1d):
    """A gated convolution of stride 2.

    Clips start on even frames with unused ones between them, which serve as their padding.
    """

    def __init__(self, dim: int) -> None:
        super().__init__(dim, 2 * dim, 3, 2)
        nn.init.kaiming_normal_(self.weight)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:  # type: ignore[override]
        x = F.pad(torch.where(layout.used[..., None], x, 0), (0, 0, 1, 0))
        return _glu(kernels_for(x).convolve(x, self.weight, self.bias, stride=2))
