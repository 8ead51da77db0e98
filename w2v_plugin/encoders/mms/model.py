"""wav2vec 2.0's layers, each followed by an adapter. Letters are those of `nn.layout`."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.encoders.mms.config import MmsArchitecture
from w2v_plugin.encoders.wav2vec2.model import TransformerLayer, Wav2Vec
from w2v_plugin.nn.layers import LayerNorm, Linear
from w2v_plugin.nn.layout import Layout
from w2v_plugin.nn.regularisation import Regularisation

ADAPTER = ".adapter_layer."  # in the name of each adapter's weights, here and in transformers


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
    def __init__(self, architecture: MmsArchitecture, regularisation: Regularisation) -> None:
        super().__init__(architecture, regularisation)
        self.adapter_layer = Bottleneck(architecture.dim, architecture.adapter_dim)

    def transform(self, x: Tensor, layout: Layout, *shared: Tensor) -> Tensor:
        return self.adapter_layer(super().transform(x, layout))


class Mms(Wav2Vec):
    layer = AdaptedLayer

    def bottleneck_weights(self) -> list[nn.Parameter]:
        return [x for layer in self.encoder.layers for x in layer.adapter_layer.parameters()]
