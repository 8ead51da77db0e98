"""Parakeet CTC: NVIDIA's FastConformer, which reduces log-mel features to 12.5 frames a second.

Dimension letters are those of `nn.layout`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from w2v_plugin.backends import kernels_for
from w2v_plugin.backends.biases import BandBias
from w2v_plugin.backends.kernels import compute_type, without_autocast
from w2v_plugin.encoders import log_mel
from w2v_plugin.encoders.architecture import SavedActivations
from w2v_plugin.encoders.conformer import (
    ConformerArchitecture,
    ConformerConverter,
    ConformerLayer,
    DistanceAttention,
)
from w2v_plugin.encoders.conversion import ForeignConfig, NameTable
from w2v_plugin.encoders.encoder import Encoder
from w2v_plugin.encoders.log_mel import FFT, HOP, RATE, WINDOW, Array, MelBank
from w2v_plugin.errors import InputError
from w2v_plugin.nn.layers import CentredLinear, Linear, dropout
from w2v_plugin.nn.layout import Layout, PackedAudio
from w2v_plugin.nn.regularisation import Regularisation

_HALVINGS = 3  # of time and of the bands
PREEMPHASIS = 0.97
FLOOR = 2.0**-24  # added to a band's energy
EPSILON = 1e-5  # added to a band's standard deviation
_TAPER = np.hanning(WINDOW)


# The architecture


@dataclass(frozen=True, kw_only=True)
class ParakeetArchitecture(ConformerArchitecture):
    """The defaults are those of parakeet-ctc-0.6b."""

    family: ClassVar[str] = "parakeet"
    kept: ClassVar[SavedActivations] = SavedActivations(16, 7, 2)

    layers: int = 24
    channels: int = 256  # of the subsampling convolutions
    scales_input: bool = True  # by the root of the width

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bands % 2**_HALVINGS or self.dim % 2:
            raise InputError(
                f"the {self.bands} bands must be a multiple of 8, and the width {self.dim} even"
            )

    @property
    def receptive_field(self) -> int:
        """That of one window's step: the convolutions pad, so that is enough for a frame."""
        return HOP

    @property
    def feature_dim(self) -> int:
        return self.bands

    @property
    def feature_stride(self) -> int:
        return 2**_HALVINGS

    @property
    def subsampling_width(self) -> int:
        return self.feature_stride * self.bands * self.channels // 4

    def bias_width(self, frames: int) -> int:
        return 2 * frames - 1

    def mel_bank(self) -> MelBank:
        return _mel_bank(self.bands)

    def front_end(self, bank: MelBank, samples: Array, sizes: Array) -> tuple[Array, Array]:
        """Returns the bands, each standardised over its clip. Windows are centred on their step."""
        width, counts = samples.shape[1], sizes // HOP
        emphasised = samples - PREEMPHASIS * log_mel.padded(samples, 1, 0)[:, :-1]
        emphasised = emphasised * (log_mel.numbered(width, sizes) < sizes[:, None])
        energies = bank(log_mel.padded(emphasised, WINDOW // 2, 0), width // HOP)
        logs = log_mel.library_of(samples).log(energies + FLOOR)
        deviations, variance = log_mel.centred(logs, counts)
        return deviations / (variance**0.5 + EPSILON), counts

    def row_cost(self, frames: Any, slots: Any, attended: float = 1.0) -> Any:
        attention = self.dim * frames * (2.0 + 3.0 * attended)  # the bias has every distance
        spaced = frames + slots * (self.taps - 1)
        return frames + (frames * attention + spaced * self.dim * self.taps) / self.layer_weights


def _spectra(windows: np.ndarray) -> np.ndarray:
    return np.fft.rfft(windows * _TAPER, FFT)


@functools.cache
def _mel_bank(bands: int) -> MelBank:
    """Returns filters of equal area on Slaney's mel scale, which is linear up to 1 kHz."""
    knee, growth = 15, math.log(6.4) / 27  # the mels at 1 kHz, and the logarithm of a mel above
    mels = np.linspace(0, knee + math.log(RATE / 2000) / growth, bands + 2)
    edges = 1000 * np.where(mels < knee, mels / knee, np.exp(growth * (mels - knee)))
    return MelBank(_spectra, log_mel.triangles(edges) * 2 / (edges[2:] - edges[:-2]))


# The network


class Parakeet(Encoder):
    output_kind = CentredLinear

    def __init__(self, sizes: ParakeetArchitecture, settings: Regularisation) -> None:
        super().__init__(sizes, settings)
        self.bank, self.subsampling = sizes.mel_bank(), _Subsampling(sizes)
        layers = (
            ConformerLayer(sizes, settings, _SinusoidAttention(sizes, settings), conv_bias=True)
            for _ in range(sizes.layers)
        )
        self.encoder = nn.ModuleDict({"layers": nn.ModuleList(layers)})

    def forward(self, audio: PackedAudio) -> Tensor:
        features, steps = self.architecture.features_of(audio, self.bank)
        return self.run_layers(*self.embed(features, audio.starts, steps))

    def embed(
        self, features: Tensor, starts: Tensor, steps: Tensor
    ) -> tuple[Tensor, Layout, Tensor]:
        """Returns the first layer's input, the layout, and the sinusoids of every distance."""
        sizes = self.architecture
        x, layout = self.subsampling(features, starts * sizes.feature_stride, steps)
        x = self.masked(x * math.sqrt(sizes.dim) if sizes.scales_input else x, layout, sizes.steps)
        x = dropout(x, self.regularisation.dropout, self.training)
        return x, layout.for_attention(compute_type(x), biased=True), distance_sinusoids(x)

    def regions(self) -> list[tuple[nn.Module, str]]:
        return [(self, "embed")]


class _Subsampling(nn.Module):
    """Three convolutions of stride 2 over time and bands, of which the last two are separable.

    Clips start on a multiple of 8 steps with unused ones between them, which serve as padding.
    """

    def __init__(self, sizes: ParakeetArchitecture) -> None:
        super().__init__()
        channels, later = sizes.channels, range(_HALVINGS - 1)
        strided = (
            _Strided(x, channels, 3, 2, 1, groups=x) for x in (1, *(channels for _ in later))
        )
        self.strided = nn.ModuleList(strided)
        self.pointwise = nn.ModuleList(Linear(channels, channels) for _ in later)
        self.linear = Linear(channels * sizes.bands >> _HALVINGS, sizes.dim)

    def forward(self, features: Tensor, starts: Tensor, steps: Tensor) -> tuple[Tensor, Layout]:
        x = features[..., None]  # (R, steps, bands, channels)
        for number, strided in enumerate(self.strided):
            x = self.pointwise[number - 1](strided(x)) if number else strided(x)
            starts, steps = starts >> 1, (steps + 1) >> 1
            layout = Layout.of(starts, steps, x.shape[1])
            ceiling = torch.where(layout.used, torch.inf, 0).to(x.dtype)[..., None, None]
            x = x.clamp(torch.zeros_like(ceiling), ceiling)  # ReLU and padding, in one pass
        return self.linear(x.transpose(2, 3).flatten(2)), layout


class _Strided(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        """Convolves with channels last. It is little work, so it stays in the weights' type."""
        with without_autocast(x):
            return super().forward(x.to(self.weight.dtype).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def sinusoid_rates(dim: int, device: torch.device | None = None) -> Tensor:
    """Returns the radians by which each of the D / 2 sinusoids turns in a frame."""
    return 1 / 10000 ** (torch.arange(0, dim, 2, dtype=torch.float32, device=device) / dim)


def distance_sinusoids(x: Tensor) -> Tensor:
    """Returns (2T - 1, D) sines and cosines of a query's place less its key's, from T - 1 down."""
    _, frames, dim = x.shape
    distances = frames - 1 - torch.arange(2 * frames - 1, dtype=torch.float32, device=x.device)
    angles = distances[:, None] * sinusoid_rates(dim, x.device)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1).to(x.dtype)


class _SinusoidAttention(DistanceAttention):
    """Transformer-XL's attention: queries meet the keys, and a projection of their distance."""

    def __init__(self, sizes: ParakeetArchitecture, settings: Regularisation) -> None:
        super().__init__(sizes.dim, sizes.heads, settings.attention_dropout)
        self.relative_k_proj = Linear(sizes.dim, sizes.dim, bias=False)
        self.bias_u = nn.Parameter(torch.zeros(sizes.heads, sizes.dim // sizes.heads))
        self.bias_v = nn.Parameter(torch.zeros(sizes.heads, sizes.dim // sizes.heads))

    def for_keys(self, query: Tensor) -> Tensor:
        return (query + self.bias_u).to(query.dtype)

    def bias(self, x: Tensor, query: Tensor, *shared: Tensor) -> BandBias:
        distances = self.relative_k_proj(shared[0]).to(self.bias_v.dtype) * query.shape[3] ** -0.5
        by_head = distances.unflatten(1, (self.heads, -1)).transpose(0, 1)
        scores = kernels_for(x).linear_by_head(query + self.bias_v, by_head)
        return BandBias(scores, self.reach(x.shape[1]))


# Conversion to and from transformers


class ParakeetConverter(ConformerConverter):
    model_types, kind, processor = ("parakeet_ctc",), ParakeetArchitecture, "ParakeetProcessor"
    pointwise = "pointwise_conv"
    size_keys: Mapping[str, str] = {
        **ConformerConverter.size_keys,
        "channels": "subsampling_conv_channels",
    }

    @classmethod
    def read(cls, config: ForeignConfig) -> ParakeetArchitecture:
        config, sizes = cls.encoder_config(config)
        config.require(convolution_bias=True, subsampler_hidden_act="relu", subsampling_factor=8)
        config.require(subsampling_conv_kernel_size=3, subsampling_conv_stride=2)
        scales = config.get("scale_input", True)
        return config.architecture(ParakeetArchitecture, **sizes, scales_input=scales)

    def config(self) -> dict[str, Any]:
        sizes = {**self.write_sizes(), "scale_input": self.architecture.scales_input}
        return {
            "model_type": "parakeet_ctc",
            "architectures": ["ParakeetForCTC"],
            "encoder_config": {"model_type": "parakeet_encoder", **sizes},
        }

    def front_end(self) -> dict[str, Any]:
        own = {"feature_size": self.architecture.bands, "preemphasis": PREEMPHASIS}
        return super().front_end() | own

    def feature_extractor(self, normalize: bool) -> dict[str, Any]:
        kind = {"feature_extractor_type": "ParakeetFeatureExtractor", "return_attention_mask": True}
        return kind | self.front_end()

    def names(self) -> NameTable:
        places = {
            "strided.0": 0,
            "strided.1": 2,
            "pointwise.0": 3,
            "strided.2": 5,
            "pointwise.1": 6,
        }
        return [
            *((f"subsampling.{name}", f"subsampling.layers.{n}") for name, n in places.items()),
            ("subsampling.linear", "subsampling.linear"),
            *super().names(),
        ]

    def our_weights(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Also makes a matrix of each convolution with one tap."""
        return {
            name: x.flatten(1) if _unit_axes(name) and getattr(x, "ndim", 0) > 2 else x
            for name, x in super().our_weights(weights).items()
        }

    def their_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        shaped = {name: x[(..., *[None] * _unit_axes(name))] for name, x in weights.items()}
        return super().their_weights(shaped)


def _unit_axes(name: str) -> int:
    """Returns the number of axes of size 1 that follow this weight's own in their files."""
    if not name.endswith("weight"):
        return 0
    return 2 if ".pointwise." in name else int(".conv.pointwise" in name or name == "proj.weight")
