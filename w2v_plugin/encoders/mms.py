"""Fine-tuned MMS: a large wav2vec 2.0 with a bottleneck adapter after each layer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.encoders.architecture import SavedActivations, Wav2VecArchitecture
from w2v_plugin.encoders.conversion import ForeignConfig, NameTable
from w2v_plugin.encoders.wav2vec2 import TransformerLayer, Wav2Vec, Wav2VecConverter
from w2v_plugin.errors import InputError
from w2v_plugin.nn.layers import LayerNorm, Linear
from w2v_plugin.nn.layout import Layout
from w2v_plugin.nn.regularisation import Regularisation

BOTTLENECK = ".adapter_layer."  # in the name of each adapter's weights, here and in transformers


# The architecture


@dataclass(frozen=True)
class MmsArchitecture(Wav2VecArchitecture):
    family: ClassVar[str] = "mms"
    kept: ClassVar[SavedActivations] = SavedActivations(9, 4, 1)

    adapter_dim: int = 16  # MMS's own

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.pre_norm and self.feature_norm):
            raise InputError(
                "transformers loads bottleneck adapters only in a large wav2vec 2.0 model that "
                "normalises before each block, such as XLS-R or MMS"
            )


# The network


class Bottleneck(nn.Module):
    """A residual adapter on each frame. A new one is the identity, so it changes no output."""

    def __init__(self, dim: int, width: int) -> None:
        super().__init__()
        self.norm = LayerNorm(dim)
        self.linear_1, self.linear_2 = Linear(dim, width), Linear(width, dim)
        nn.init.zeros_(self.linear_2.weight)
        nn.init.zeros_(self.linear_2.bias)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.linear_2(F.relu(self.linear_1(self.norm(x))))


class AdaptedLayer(TransformerLayer):
    def __init__(self, sizes: MmsArchitecture, settings: Regularisation) -> None:
        super().__init__(sizes, settings)
        self.adapter_layer = Bottleneck(sizes.dim, sizes.adapter_dim)

    def transform(self, x: Tensor, layout: Layout, *shared: Tensor) -> Tensor:
        return self.adapter_layer(super().transform(x, layout))


class Mms(Wav2Vec):
    layer = AdaptedLayer

    def bottleneck_weights(self) -> list[nn.Parameter]:
        return [x for layer in self.encoder.layers for x in layer.adapter_layer.parameters()]


# Conversion to and from transformers


class MmsConverter(Wav2VecConverter):
    kind = MmsArchitecture
    size_keys: Mapping[str, str] = {**Wav2VecConverter.size_keys, "adapter_dim": "adapter_attn_dim"}

    @classmethod
    def recognises(cls, config: ForeignConfig) -> bool:
        # transformers builds no adapters in the other order of norms, whatever their width.
        adapted = config.get("adapter_attn_dim", 0) and config.get("do_stable_layer_norm", False)
        return super().recognises(config) and bool(adapted)

    def names(self) -> NameTable:
        adapter = "encoder.layers.{}.adapter_layer"
        return [*super().names(), (adapter, adapter)]
