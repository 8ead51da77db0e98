"""The sizes and variants that define a network, as plain data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.errors import InputError

STANDARD_CONVOLUTIONS = ((512, 10, 5), *[(512, 3, 2)] * 4, *[(512, 2, 2)] * 2)
# At once. So few stay in the processor's cache, and BLAS starts no threads for their product.
_WINDOWS = 2048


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
        """Samples from one frame to the next: 320 in published models."""
        return math.prod([stride for _, _, stride in self.conv_layers])

    @property
    def receptive_field(self) -> int:
        """Samples that one frame sees: 400 in published models."""
        field = 1
        for _, taps, stride in reversed(self.conv_layers):
            field = (field - 1) * stride + taps
        return field

    @property
    def usually_normalizes(self) -> bool:
        return self.extractor_norm == "layer"

    @property
    def statistics_shapes(self) -> list[tuple[int, ...]]:
        taps = self.conv_layers[0][1]
        return [(taps,), (taps, taps)] if self.extractor_norm == "group" else []

    def statistics(self, clip: np.ndarray) -> list[np.ndarray]:
        """For the group norm: the mean of the first layer's windows, and their covariance's root.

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
        """In units of one frame's pass through the linear layers and the extractor."""
        linear = self.layers * self.dim * (4 * self.dim + 2 * self.ffn_dim) * 1.2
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
