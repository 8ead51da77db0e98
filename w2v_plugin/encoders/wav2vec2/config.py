"""wav2vec 2.0's sizes and variants, and their names in transformers. Our names are fairseq's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.encoders.conversion import Converter, ForeignConfig, NameTable
from w2v_plugin.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

STANDARD_CONVOLUTIONS = ((512, 10, 5), *[(512, 3, 2)] * 4, *[(512, 2, 2)] * 2)
# Windows of the first layer that `statistics` takes at once.
# So few stay in the processor's cache, and BLAS starts no threads for their product.
_WINDOWS = 2048

LAYER_NAMES = (  # after the layer's own name
    ("self_attn", "attention"),
    ("self_attn_layer_norm", "layer_norm"),
    ("fc1", "feed_forward.intermediate_dense"),
    ("fc2", "feed_forward.output_dense"),
    ("final_layer_norm", "final_layer_norm"),
)
POSITIONAL_KEYS = {
    "pos_kernel": "num_conv_pos_embeddings",
    "pos_groups": "num_conv_pos_embedding_groups",
}
_CONVOLUTION_KEYS = "conv_dim", "conv_kernel", "conv_stride"


@dataclass(frozen=True)
class Architecture(BaseArchitecture):
    """A wav2vec 2.0 or HuBERT encoder. The defaults are wav2vec 2.0 base."""

    family: ClassVar[str] = "wav2vec2"

    conv_layers: tuple[tuple[int, int, int], ...] = STANDARD_CONVOLUTIONS  # channels, taps, stride
    extractor_norm: str = "group"  # "group": first layer, over time; "layer": every layer
    conv_bias: bool = False
    feature_norm: bool = True  # layer norm on the extractor's output
    project: bool = True  # fairseq has no projection where both widths are equal
    pre_norm: bool = False
    pos_kernel: int = 128
    pos_groups: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.extractor_norm not in ("group", "layer"):
            raise InputError(f"extractor norm {self.extractor_norm!r} is not 'group' or 'layer'")
        if not self.conv_layers or any(not 0 < s <= k for _, k, s in self.conv_layers):
            raise InputError(f"convolutions {self.conv_layers} need 0 < stride <= taps")
        if self.dim % self.pos_groups:
            raise InputError(
                f"width {self.dim} is not a multiple of {self.pos_groups} positional groups"
            )
        if not self.project and self.feature_dim != self.dim:
            raise InputError(f"widths {self.feature_dim} and {self.dim} need a projection")

    @property
    def feature_dim(self) -> int:
        return self.conv_layers[-1][0]

    @property
    def hop(self) -> int:
        return math.prod([stride for _, _, stride in self.conv_layers])  # published: 320

    @property
    def receptive_field(self) -> int:
        field = 1
        for _, taps, stride in reversed(self.conv_layers):
            field = (field - 1) * stride + taps
        return field  # published: 400

    @property
    def usually_normalizes(self) -> bool:
        return self.extractor_norm == "layer"

    @property
    def statistics_shapes(self) -> list[tuple[int, ...]]:
        taps = self.conv_layers[0][1]
        return [(taps,), (taps, taps)] if self.extractor_norm == "group" else []

    def statistics(self, clip: np.ndarray) -> list[np.ndarray]:
        """Returns the first layer's mean window and its covariance's root, for the group norm.

        The covariance is nearly singular for upsampled audio, so it is taken in float64. From its
        root the network gets each channel's variance as a sum of squares, which fp32 holds well.
        """
        if not self.statistics_shapes:
            return []
        _, taps, stride = self.conv_layers[0]
        windows, level = sliding_window_view(clip, taps)[::stride], clip.mean(dtype=np.float64)
        sums, products = np.zeros(taps), np.zeros((taps, taps))
        for first in range(0, len(windows), _WINDOWS):
            some = windows[first : first + _WINDOWS].T.astype(np.float64, order="C")
            some -= level
            sums += some.sum(1)
            products += some @ some.T
        offsets = sums / len(windows)
        mean, covariance = level + offsets, products / len(windows) - np.outer(offsets, offsets)
        values, vectors = np.linalg.eigh(covariance)
        return [mean, vectors * np.sqrt(values.clip(min=0))]

    def row_cost(self, frames: Any, slots: Any, attended: float = 1.0) -> Any:
        linear = self.layers * self.dim * (4 * self.dim + 2 * self.ffn_dim) * 1.2  # and extractor
        attention = self.layers * self.dim * 2.0 * frames * attended
        positional = self.dim**2 // self.pos_groups * self.pos_kernel
        spaced = frames + (slots - 1) * (self.pos_kernel // 2)
        return frames + (frames * attention + spaced * positional) / linear

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "conv_layers": [list(layer) for layer in self.conv_layers]}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Any:
        layers = tuple(tuple(layer) for layer in fields["conv_layers"])
        return cls(**{**fields, "conv_layers": layers})


class Wav2VecConverter(Converter):
    """For `Wav2Vec2ForCTC` and `HubertForCTC`."""

    model_types: tuple[str, ...] = "wav2vec2", "hubert"
    prefixes: tuple[str, ...] = "wav2vec2.", "hubert."
    kind: type[Architecture] = Architecture
    size_keys: Mapping[str, str] = {**Converter.size_keys, **POSITIONAL_KEYS}

    @classmethod
    def read(cls, config: ForeignConfig) -> Architecture:
        config.require(add_adapter=False, conv_pos_batch_norm=False, feat_extract_activation="gelu")
        hubert = config.get("model_type", "") == "hubert"
        return config.architecture(
            cls.kind,
            **cls.read_sizes(config, cls.kind),
            **read_convolutions(config, cls.kind),
            extractor_norm=config.get("feat_extract_norm", "group"),
            feature_norm=not hubert or config.get("feat_proj_layer_norm", True),
            pre_norm=config.get("do_stable_layer_norm", False),
        )

    @property
    def prefix(self) -> str:
        """HuBERT's for a network without the norm after the extractor, which only it can lack."""
        return self.prefixes[0] if self.architecture.feature_norm else "hubert."

    def config(self) -> dict[str, Any]:
        sizes = self.architecture
        kind: dict[str, Any] = {"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForCTC"]}
        if not sizes.feature_norm:
            kind.update(model_type="hubert", architectures=["HubertForCTC"])
            kind.update(feat_proj_layer_norm=False)
        return {
            **kind,
            **self.write_sizes(),
            **write_convolutions(sizes),
            "feat_extract_norm": sizes.extractor_norm,
            "do_stable_layer_norm": sizes.pre_norm,
        }

    def feature_extractor(self, normalize: bool) -> dict[str, Any]:
        return {
            "feature_extractor_type": "Wav2Vec2FeatureExtractor",
            "feature_size": 1,
            "do_normalize": normalize,
            "padding_value": 0.0,
            "return_attention_mask": self.architecture.extractor_norm == "layer",
        }

    def their_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.architecture.project:  # transformers always projects
            import torch

            dim, name = self.architecture.dim, "w2v_model.post_extract_proj."
            weights = weights | {name + "weight": torch.eye(dim), name + "bias": torch.zeros(dim)}
        return super().their_weights(weights)

    def names(self) -> NameTable:
        conv, layer = "feature_extractor.conv_layers.{}.", "encoder.layers.{}."
        norm = "2" if self.architecture.extractor_norm == "group" else "2.1"
        return [
            (conv + "0", conv + "conv"),
            (conv + norm, conv + "layer_norm"),
            ("layer_norm", "feature_projection.layer_norm"),
            ("post_extract_proj", "feature_projection.projection"),
            ("mask_emb", "masked_spec_embed"),
            ("encoder.pos_conv.0", "encoder.pos_conv_embed.conv"),
            ("encoder.layer_norm", "encoder.layer_norm"),
            *((layer + ours, layer + theirs) for ours, theirs in LAYER_NAMES),
        ]


def read_convolutions(config: ForeignConfig, kind: type[Architecture]) -> dict[str, Any]:
    """Returns the fields of the extractor's convolutions, with the defaults of `kind`."""
    columns = [
        config.sizes(key, [layer[column] for layer in kind.conv_layers])
        for column, key in enumerate(_CONVOLUTION_KEYS)
    ]
    if len({len(column) for column in columns}) > 1:
        raise config.wrong("conv_dim", "as long as conv_kernel and conv_stride")
    layers = tuple(zip(*columns, strict=True))
    return {"conv_layers": layers, "conv_bias": config.get("conv_bias", kind.conv_bias)}


def write_convolutions(sizes: Architecture) -> dict[str, Any]:
    """Returns the keys that `read_convolutions` reads."""
    columns = zip(*sizes.conv_layers, strict=True)
    return {**dict(zip(_CONVOLUTION_KEYS, columns, strict=True)), "conv_bias": sizes.conv_bias}
