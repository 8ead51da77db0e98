"""The sizes of a w2v-BERT encoder. The defaults are those of w2v-BERT 2.0."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from w2v_plugin.encoders.architecture import BaseArchitecture, Kept
from w2v_plugin.encoders.w2v_bert.filterbank import HOP, STACKED, WINDOW, filterbanks
from w2v_plugin.errors import InputError

_MOST_ADAPTER_LAYERS = 3  # they leave 6 frames a second


@dataclass(frozen=True, kw_only=True)
class BertArchitecture(BaseArchitecture):
    family: ClassVar[str] = "w2v_bert"
    biased: ClassVar[bool] = True
    has_extractor: ClassVar[bool] = False
    kept: ClassVar[Kept] = Kept(15, 6, 2)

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
        """The adapter pads, so one frame of the layers is enough for one of its own."""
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
