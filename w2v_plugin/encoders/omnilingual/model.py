"""Omnilingual's encoder: wav2vec 2.0's, with a plain weight in the positional convolution."""

from __future__ import annotations

from torch import Tensor, nn

from w2v_plugin.encoders.wav2vec2.config import Architecture
from w2v_plugin.encoders.wav2vec2.model import PositionalConv, Wav2Vec


class PlainConv(PositionalConv):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.weight = nn.Parameter(self.random_weight())

    def kernel(self) -> Tensor:
        return self.weight


class Omnilingual(Wav2Vec):
    positional = PlainConv
