"""Granite's turbo CTC: a Conformer that attends within blocks, and hears its own first guess.

Its first two layers each halve the frame rate, from 50 a second to 12.5. After its middle layer
it applies the output layer, and adds a projection of those probabilities (self-conditioned CTC).
Dimension letters are those of `nn.layout`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from w2v_plugin.backends import kernels_for
from w2v_plugin.backends.biases import BandBias
from w2v_plugin.backends.kernels import compute_type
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
from w2v_plugin.nn.layers import Linear
from w2v_plugin.nn.layout import Layout, PackedAudio
from w2v_plugin.nn.regularisation import Regularisation

_HALVINGS = 2  # the first layers
STACKED = 2  # windows in a step
FLOOR = 1e-10  # of a band's energy
RANGE = 8.0  # of the logarithms to base 10, down from a clip's greatest
_TAPER = np.hanning(WINDOW + 1)[:-1]


# The architecture


@dataclass(frozen=True, kw_only=True)
class GraniteArchitecture(ConformerArchitecture):
    """The defaults are those of granite-speech-5.0-470m-turboctc."""

    family: ClassVar[str] = "granite"
    can_drop_layers: ClassVar[bool] = False  # transformers puts the feedback after half of them
    kept: ClassVar[SavedActivations] = SavedActivations(26, 10, 2)  # with the first layers' extra

    layers: int = 16
    taps: int = 7
    expansion: int = 2
    block: int = 128  # frames that attend to each other, counted from a clip's first
    distances: int = 512  # on each side, that have an embedding. Only those in a block are used

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.middle < _HALVINGS:
            raise InputError(f"{self.layers} layers are fewer than {2 * _HALVINGS}")
        if self.block > self.distances:
            raise InputError(f"a block of {self.block} has more than {self.distances} distances")

    @property
    def middle(self) -> int:
        """The layers before the feedback."""
        return self.layers // 2

    @property
    def receptive_field(self) -> int:
        """That of four steps, of which the last may lack its second window."""
        return self.hop - HOP

    @property
    def feature_dim(self) -> int:
        return STACKED * 2 * self.bands

    @property
    def feature_stride(self) -> int:
        return 2**_HALVINGS

    @property
    def attention_strides(self) -> tuple[int, ...]:
        return tuple(2**n for n in range(_HALVINGS + 1))

    @property
    def layer_weights(self) -> int:
        """The mean over the layers, in which the first two count at their own frame rates."""
        extra = sum(self.attention_strides) * 3 // 4 - _HALVINGS  # they halve it part-way
        return super().layer_weights * (self.layers + extra) // self.layers

    def bias_width(self, frames: int) -> int:
        return 2 * min(frames, self.block) - 1

    def mel_bank(self) -> MelBank:
        return _mel_bank(self.bands)

    def front_end(self, bank: MelBank, samples: Array, sizes: Array) -> tuple[Array, Array]:
        """Returns each window's bands and their slopes. A clip is mirrored at both of its ends."""
        library, (rows, width) = log_mel.library_of(samples), samples.shape
        steps = (sizes // HOP + 1) // STACKED
        counts = STACKED * steps[:, None]
        last = library.maximum(sizes[:, None] - 1, (counts - 1) * HOP)  # a window's centre is in
        places = abs(log_mel.numbered(width + WINDOW, sizes) - WINDOW // 2)
        places = library.minimum(places, 2 * last - places).clip(min=0)
        mirrored = samples[log_mel.numbered(rows, sizes)[:, None], places]
        logs = library.log10(bank(mirrored, width // HOP).clip(min=FLOOR))
        time = log_mel.numbered(width // HOP, sizes)[:, None]
        peak = library.amax(library.where(time < counts[..., None], logs, -np.inf), (1, 2))
        logs = library.maximum(logs, peak[:, None, None] - RANGE) / 4 + 1
        earlier = library.concatenate([logs[:, :1], logs[:, :-1]], 1)
        later = library.concatenate([logs[:, 1:], logs[:, -1:]], 1)
        slopes = (library.where(time + 1 < counts[..., None], later, logs) - earlier) / 2
        return library.concatenate([logs, slopes], 2).reshape(rows, -1, self.feature_dim), steps

    def row_cost(self, frames: Any, slots: Any, attended: float = 1.0) -> Any:
        pairs = self.layers + sum(x * x - 1 for x in self.attention_strides)  # over all layers
        attention = self.dim * 3.0 * frames * attended * pairs / self.layers
        spaced = (frames + slots * (self.taps - 1)) * self.expansion
        return frames + (frames * attention + spaced * self.dim * self.taps) / self.layer_weights


def _spectra(windows: np.ndarray) -> np.ndarray:
    return np.fft.rfft(windows * _TAPER, FFT)


@functools.cache
def _mel_bank(bands: int) -> MelBank:
    """Returns filters of equal height on HTK's mel scale."""
    edges = 700 * np.expm1(np.linspace(0, np.log1p(RATE / 2 / 700), bands + 2))
    return MelBank(_spectra, log_mel.triangles(edges))


# The network


class Granite(Encoder):
    def __init__(self, sizes: GraniteArchitecture, settings: Regularisation) -> None:
        super().__init__(sizes, settings)
        self.bank, self.input_linear = sizes.mel_bank(), Linear(sizes.feature_dim, sizes.dim)
        layers = (
            ConformerLayer(sizes, settings, _BlockAttention(sizes, settings), False, n < _HALVINGS)
            for n in range(sizes.layers)
        )
        self.encoder = nn.ModuleDict({"layers": nn.ModuleList(layers)})

    def use_output_layer(self, output: nn.Linear) -> None:
        self.out_mid = Linear(output.out_features, output.in_features)
        self._output = (output,)  # in a tuple, or its weights would have two names

    def forward(self, audio: PackedAudio) -> Tensor:
        sizes = self.architecture
        features, steps = sizes.features_of(audio, self.bank)
        x, (*faster, layout) = self.embed(features, audio.starts, steps)
        for number, own in enumerate(faster):
            x = self.run_layers(x, own, start=number, stop=number + 1)
        x = self.run_layers(x, layout, start=_HALVINGS, stop=sizes.middle)
        # Not under `no_grad`: autocast would keep the output layer's cast, without its gradient.
        x = self.feed_back(x)
        return self.run_layers(
            x if self._feedback_learns else x.detach(), layout, start=sizes.middle
        )

    def embed(self, features: Tensor, starts: Tensor, steps: Tensor) -> tuple[Tensor, list[Layout]]:
        """Returns the first layer's input, and the layout at each frame rate."""
        sizes, x = self.architecture, self.input_linear(features.to(self.mask_emb.dtype))
        layouts = [
            Layout.of(starts * (sizes.feature_stride >> n), steps >> n, x.shape[1] >> n)
            .in_blocks(sizes.block)
            .for_attention(compute_type(x), biased=True)
            for n in range(_HALVINGS + 1)
        ]
        return self.masked(x, layouts[0]), layouts

    def feed_back(self, x: Tensor) -> Tensor:
        return x + self.out_mid(self._output[0](x).to(x.dtype).softmax(-1))

    @property
    def _feedback_learns(self) -> bool:
        """Whether it lies above the layers that `freeze_layers` freezes."""
        return bool(self.regularisation.freeze_layers <= self.architecture.middle)

    def regions(self) -> list[tuple[nn.Module, str]]:
        return [(self, "embed"), (self, "feed_back")]

    def weights_on_top(self) -> list[nn.Parameter]:
        return list(self.out_mid.parameters()) if self._feedback_learns else []


class _BlockAttention(DistanceAttention):
    """Attention within a block, which adds a query's product with an embedding of the distance."""

    def __init__(self, sizes: GraniteArchitecture, settings: Regularisation) -> None:
        super().__init__(sizes.dim, sizes.heads, settings.attention_dropout, biases=False)
        self.block, self.rel_pos_emb = sizes.block, _DistanceTable(sizes)

    def reach(self, frames: int) -> int:
        return min(frames, self.block) - 1

    def bias(self, x: Tensor, query: Tensor, *shared: Tensor) -> BandBias:
        return self.rel_pos_emb(query, self.reach(x.shape[1]))


class _DistanceTable(nn.Module):
    """An embedding of a query's place less its key's, with 0 in the middle."""

    def __init__(self, sizes: GraniteArchitecture) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2 * sizes.distances + 1, sizes.dim // sizes.heads))

    def forward(self, query: Tensor, reach: int) -> BandBias:
        middle = len(self.weight) // 2
        table = self.weight[middle - reach : middle + reach + 1].flip(0) * query.shape[3] ** -0.5
        return BandBias(kernels_for(query).linear(query, table, None), reach)


# Conversion to and from transformers


class GraniteConverter(ConformerConverter):
    model_types, kind = ("granite_speech5_ctc",), GraniteArchitecture
    processor, pointwise = "GraniteSpeech5Processor", "pointwise_lin"
    head = "out"  # the encoder holds it, and `ctc_head` is tied to that
    size_keys: Mapping[str, str] = {
        **ConformerConverter.size_keys,
        "expansion": "conv_expansion_factor",
        "block": "context_size",
        "distances": "max_position_embeddings",
    }

    @classmethod
    def read(cls, config: ForeignConfig) -> GraniteArchitecture:
        config.require(tie_word_embeddings=True)
        config, sizes = cls.encoder_config(config)
        config.require(hidden_act="silu", subsample_layers=list(range(_HALVINGS)))
        return config.architecture(GraniteArchitecture, **sizes)

    def config(self) -> dict[str, Any]:
        return {
            "model_type": "granite_speech5_ctc",
            "architectures": ["GraniteSpeech5ForCTC"],
            "encoder_config": {"model_type": "granite_speech5_encoder", **self.write_sizes()},
        }

    def front_end(self) -> dict[str, Any]:
        own = {"num_mel_bins": self.architecture.bands, "delta_win_length": 3}
        return super().front_end() | own | {"logmel_floor_db": RANGE}

    def feature_extractor(self, normalize: bool) -> dict[str, Any]:
        return {"feature_extractor_type": "GraniteSpeech5FeatureExtractor"} | self.front_end()

    def names(self) -> NameTable:
        return [("input_linear", "input_linear"), ("out_mid", "out_mid"), *super().names()]

    def our_weights(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        tied = {name.replace("ctc_head.", "encoder.out."): x for name, x in weights.items()}
        return super().our_weights(tied)

    def their_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        renamed = super().their_weights(weights).items()
        return {self.prefix + name.removeprefix(self.prefix): x for name, x in renamed}
