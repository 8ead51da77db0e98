"""w2v-BERT's sizes, and their names in transformers. The defaults are those of w2v-BERT 2.0."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from w2v_plugin.encoders.architecture import BaseArchitecture, SavedActivations
from w2v_plugin.encoders.conversion import Converter, ForeignConfig, NameTable, activation_name
from w2v_plugin.encoders.w2v_bert.filterbank import HOP, RATE, STACKED, WINDOW, filterbanks
from w2v_plugin.errors import InputError

_MOST_ADAPTER_LAYERS = 3  # they leave 6 frames a second


@dataclass(frozen=True, kw_only=True)
class BertArchitecture(BaseArchitecture):
    family: ClassVar[str] = "w2v_bert"
    biased: ClassVar[bool] = True
    has_extractor: ClassVar[bool] = False
    kept: ClassVar[SavedActivations] = SavedActivations(15, 6, 2)

    dim: int = 1024
    ffn_dim: int = 4096
    layers: int = 24
    heads: int = 16
    activation: str = "silu"
    bands: int = 80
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

    def features(self, clip: np.ndarray) -> np.ndarray:
        return filterbanks(clip, self.bands)

    def row_cost(self, frames: Any, slots: Any, attended: float = 1.0) -> Any:
        linear = self.dim * (7 * self.dim + 4 * self.ffn_dim)
        frames = frames * self.stride
        attention = self.dim * 4.0 * frames * attended  # the bias doubles the products' cost
        spaced = frames + slots * (self.taps - 1)
        return frames + (frames * attention + spaced * self.dim * self.taps) / linear


class BertConverter(Converter):
    model_types, prefixes = ("wav2vec2-bert",), ("wav2vec2_bert.",)
    processor = "Wav2Vec2BertProcessor"
    size_keys: Mapping[str, str] = {**Converter.size_keys, "taps": "conv_depthwise_kernel_size"}

    @classmethod
    def read(cls, config: ForeignConfig) -> BertArchitecture:
        usual = BertArchitecture()
        sizes, adapted = cls.read_sizes(config, BertArchitecture), config.get("add_adapter", False)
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
