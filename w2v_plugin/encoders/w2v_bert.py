"""w2v-BERT 2.0: Conformer layers on filterbanks, and an adapter that halves the frame rate.

Dimension letters are those of `nn.layout`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.backends import kernels_for
from w2v_plugin.backends.biases import BandBias
from w2v_plugin.backends.kernels import compute_type
from w2v_plugin.encoders import log_mel
from w2v_plugin.encoders.architecture import SavedActivations
from w2v_plugin.encoders.conversion import Converter, ForeignConfig, NameTable, activation_name
from w2v_plugin.encoders.encoder import Encoder
from w2v_plugin.encoders.log_mel import FFT, HOP, RATE, WINDOW, Array, MelArchitecture, MelBank
from w2v_plugin.errors import InputError
from w2v_plugin.nn.layers import (
    ACTIVATIONS,
    ActivatedLinear,
    Layer,
    LayerNorm,
    Linear,
    SelfAttention,
    dropout,
)
from w2v_plugin.nn.layout import Layout, PackedAudio
from w2v_plugin.nn.regularisation import Regularisation

OUTPUT_ADAPTER = "w2v_model.adapter."  # starts the names of its weights
_MOST_ADAPTER_LAYERS = 3  # they leave 6 frames a second

STACKED = 2  # windows in a frame
FLOOR = 2.0**-23  # of a band's energy
EPSILON = 1e-7  # added to a band's variance

_LOWEST, _PREEMPHASIS = 20, 0.97
_TAPER = 2**15 * np.hanning(WINDOW) ** 0.85  # Povey's window, at the scale of 16-bit samples


# The architecture


@dataclass(frozen=True, kw_only=True)
class BertArchitecture(MelArchitecture):
    """The defaults are those of w2v-BERT 2.0."""

    family: ClassVar[str] = "w2v_bert"
    biased: ClassVar[bool] = True
    kept: ClassVar[SavedActivations] = SavedActivations(15, 6, 2)

    dim: int = 1024
    ffn_dim: int = 4096
    layers: int = 24
    heads: int = 16
    activation: str = "silu"
    taps: int = 31  # of the depthwise convolution
    left: int = 64  # the frames before a query, and after it, whose distances attention knows
    right: int = 8
    adapter_layers: int = 0  # each halves the frame rate
    adapter_activation: str = "relu"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.adapter_layers <= _MOST_ADAPTER_LAYERS:
            raise InputError(f"an adapter has at most {_MOST_ADAPTER_LAYERS} layers")
        if min(self.left, self.right) < 0:
            raise InputError(f"the distances {self.left} and {self.right} must not be negative")

    @property
    def stride(self) -> int:
        return 2**self.adapter_layers

    @property
    def hop(self) -> int:
        return STACKED * HOP * self.stride

    @property
    def receptive_field(self) -> int:
        """That of one inner frame: the adapter pads, so that is enough for one of its own."""
        return WINDOW + (STACKED - 1) * HOP

    @property
    def feature_dim(self) -> int:
        return STACKED * self.bands

    @property
    def layer_weights(self) -> int:
        return self.dim * (7 * self.dim + 4 * self.ffn_dim)

    def mel_bank(self) -> MelBank:
        return _mel_bank(self.bands)

    def front_end(self, bank: MelBank, samples: Array, sizes: Array) -> tuple[Array, Array]:
        """Returns pairs of windows, each band standardised over its clip.

        An odd last window counts in the statistics, and is then dropped.
        """
        (rows, width), counts = samples.shape, (sizes + (HOP - WINDOW)).clip(min=0) // HOP
        logs = log_mel.library_of(samples).log(bank(samples, width // HOP).clip(min=FLOOR))
        deviations, variance = log_mel.centred(logs, counts)
        features = deviations / (variance + EPSILON) ** 0.5
        return features.reshape(rows, -1, self.feature_dim), counts // STACKED

    def row_cost(self, frames: Any, slots: Any, attended: float = 1.0) -> Any:
        frames = frames * self.stride
        attention = self.dim * 4.0 * frames * attended  # the bias doubles the products' cost
        spaced = frames + slots * (self.taps - 1)
        return frames + (frames * attention + spaced * self.dim * self.taps) / self.layer_weights


# The network


class Bert(Encoder):
    def __init__(self, architecture: BertArchitecture, regularisation: Regularisation) -> None:
        super().__init__(architecture, regularisation)
        self.bank = architecture.mel_bank()
        self.layer_norm = LayerNorm(architecture.feature_dim, architecture.norm_eps)
        self.post_extract_proj = Linear(architecture.feature_dim, architecture.dim)
        layers = (BertLayer(architecture, regularisation) for _ in range(architecture.layers))
        self.encoder = nn.ModuleDict({"layers": nn.ModuleList(layers)})
        self.adapter = nn.ModuleList(
            AdapterLayer(architecture, regularisation) for _ in range(architecture.adapter_layers)
        )

    def forward(self, audio: PackedAudio) -> Tensor:
        features, lengths = self.architecture.features_of(audio, self.bank)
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


class BertLayer(Layer):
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

    def transform(self, x: Tensor, layout: Layout, *shared: Tensor) -> Tensor:
        y = x + 0.5 * self.ffn1(self.ffn1_layer_norm(x))
        y = y + dropout(self.self_attn(self.self_attn_layer_norm(y), layout), self.p, self.training)
        y = y + self.conv_module(y, layout)
        return self.final_layer_norm(y + 0.5 * self.ffn2(self.ffn2_layer_norm(y)))


class FeedForward(nn.Module):
    def __init__(self, sizes: BertArchitecture, settings: Regularisation, activation: str) -> None:
        super().__init__()
        self.p = settings.dropout
        self.intermediate_dense = Linear(sizes.dim, sizes.ffn_dim)
        self.output_dense = ActivatedLinear(
            sizes.ffn_dim, sizes.dim, activation, settings.activation_dropout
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
        distances = sizes.left + 1 + sizes.right
        self.weight = nn.Parameter(torch.zeros(distances, sizes.dim // sizes.heads))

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
        self.depthwise_conv = _CausalDepthwise(sizes.dim, sizes.taps)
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


class _CausalDepthwise(nn.Conv1d):
    def __init__(self, dim: int, taps: int) -> None:
        super().__init__(dim, dim, taps, groups=dim, bias=False)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:  # type: ignore[override]
        return kernels_for(x).depthwise_by_clip(x, self.weight, layout.slot, layout.starts.shape[1])


def _glu(x: Tensor) -> Tensor:
    values, gates = x.chunk(2, -1)
    return values * gates.sigmoid()


class AdapterLayer(nn.Module):
    """A transformer layer whose strided convolutions halve the frame rate."""

    def __init__(self, sizes: BertArchitecture, settings: Regularisation) -> None:
        super().__init__()
        self.p = settings.conv_dropout
        self.residual_layer_norm = LayerNorm(sizes.dim, sizes.norm_eps)
        self.residual_conv = _StridedGlu(sizes.dim)
        self.self_attn_layer_norm = LayerNorm(sizes.dim, sizes.norm_eps)
        self.self_attn_conv = _StridedGlu(sizes.dim)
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


class _StridedGlu(nn.Conv1d):
    """A gated convolution of stride 2.

    Clips start on even frames with unused ones between them, which serve as their padding.
    """

    def __init__(self, dim: int) -> None:
        super().__init__(dim, 2 * dim, 3, 2)
        nn.init.kaiming_normal_(self.weight)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:  # type: ignore[override]
        x = F.pad(torch.where(layout.used[..., None], x, 0), (0, 0, 1, 0))
        return _glu(kernels_for(x).convolve(x, self.weight, self.bias, stride=2))


# Conversion to and from transformers


class BertConverter(Converter):
    model_types, prefixes = ("wav2vec2-bert",), ("wav2vec2_bert.",)
    kind, processor = BertArchitecture, "Wav2Vec2BertProcessor"
    size_keys: Mapping[str, str] = {**Converter.size_keys, "taps": "conv_depthwise_kernel_size"}

    @classmethod
    def read(cls, config: ForeignConfig) -> BertArchitecture:
        usual = BertArchitecture()
        sizes, adapted = cls.read_sizes(config), config.get("add_adapter", False)
        config.require(position_embeddings_type="relative_key")
        config.require(use_intermediate_ffn_before_adapter=False)
        if adapted:
            config.require(adapter_kernel_size=3, adapter_stride=2, output_hidden_size=sizes["dim"])
        return config.architecture(
            BertArchitecture,
            **sizes,
            bands=config.size("feature_projection_input_dim", usual.feature_dim) // STACKED,
            left=config.get("left_max_position_embeddings", usual.left),
            right=config.get("right_max_position_embeddings", usual.right),
            adapter_layers=config.size("num_adapter_layers", 1) if adapted else 0,
            adapter_activation=config.activation("adapter_act", usual.adapter_activation),
        )

    def read_normalize(self, audio: ForeignConfig) -> bool:
        audio.require(num_mel_bins=self.architecture.bands, stride=STACKED, sampling_rate=RATE)
        return False

    def config(self) -> dict[str, Any]:
        sizes = self.architecture
        return {
            "model_type": "wav2vec2-bert",
            "architectures": ["Wav2Vec2BertForCTC"],
            **self.write_sizes(),
            "feature_projection_input_dim": sizes.feature_dim,
            "position_embeddings_type": "relative_key",
            "left_max_position_embeddings": sizes.left,
            "right_max_position_embeddings": sizes.right,
            "add_adapter": sizes.adapter_layers > 0,
            "num_adapter_layers": max(sizes.adapter_layers, 1),
            "adapter_act": activation_name(sizes.adapter_activation),
        }

    def feature_extractor(self, normalize: bool) -> dict[str, Any]:
        return {
            "feature_extractor_type": "SeamlessM4TFeatureExtractor",
            "feature_size": self.architecture.bands,
            "num_mel_bins": self.architecture.bands,
            "stride": STACKED,
            "padding_value": 1,
            "return_attention_mask": True,
        }

    def names(self) -> NameTable:
        layers = [("encoder.layers.{}", "encoder.layers.{}"), ("adapter.{}", "adapter.layers.{}")]
        projections = [
            (f"{ours}.self_attn.{part}_proj", f"{theirs}.self_attn.linear_{part}")
            for ours, theirs in layers
            for part in ("q", "k", "v", "out")
        ]
        return [
            ("layer_norm", "feature_projection.layer_norm"),
            ("post_extract_proj", "feature_projection.projection"),
            ("mask_emb", "masked_spec_embed"),
            *projections,
            *layers,
        ]


# Kaldi's filterbanks


def _spectra(windows: np.ndarray) -> np.ndarray:
    windows = windows - windows.mean(1, np.float64, keepdims=True)
    windows[:, 1:] -= _PREEMPHASIS * windows[:, :-1]  # the taper is zero on the first sample
    return np.fft.rfft(windows * _TAPER, FFT)


@functools.cache
def _mel_bank(bands: int) -> MelBank:
    """Returns filters that are triangular on the mel scale."""
    mels = np.log1p(np.fft.rfftfreq(FFT, 1 / RATE) / 700)
    edges, width = np.linspace(np.log1p(_LOWEST / 700), mels[-1], bands + 2, retstep=True)
    return MelBank(_spectra, np.maximum(0, 1 - np.abs(mels[:, None] - edges[1:-1]) / width))
