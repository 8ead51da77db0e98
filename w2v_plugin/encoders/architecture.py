"""An encoder's sizes as plain data, with what follows from them on the host.

That is all that batching knows of an encoder: its frames, its front end and the cost of a row.
`BaseArchitecture` has what all families share. `Wav2VecArchitecture` is here too, and not with its
network, because the check of a data folder needs it without torch.
"""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from w2v_plugin.errors import InputError

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu")
STANDARD_CONVOLUTIONS = ((512, 10, 5), *[(512, 3, 2)] * 4, *[(512, 2, 2)] * 2)
# Windows of the first layer that `statistics` takes at once.
# So few stay in the processor's cache, and BLAS starts no threads for their product.
_WINDOWS = 2048


class SavedActivations(NamedTuple):
    """How many arrays of each kind a layer keeps for the backward pass."""

    operands: int  # of the encoder's width, in the products' type
    norms: int  # of the encoder's width, in fp32
    feed_forwards: int  # of the feed-forward blocks' width


@dataclass(frozen=True, kw_only=True)
class BaseArchitecture:
    """The sizes that every family has. A family adds its own, and fills in what raises here.

    A frame is one of the output. The layers may work on `stride` inner frames for each.
    """

    family: ClassVar[str]  # as checkpoints record it
    biased: ClassVar[bool] = False  # its attention has a bias by distance
    has_extractor: ClassVar[bool] = True  # or else the loader computes its features
    needs_pieces: ClassVar[bool] = False  # its frames are too few for letters
    can_drop_layers: ClassVar[bool] = True
    kept: ClassVar[SavedActivations] = SavedActivations(8, 3, 1)

    dim: int = 768
    ffn_dim: int = 3072
    layers: int = 12
    heads: int = 12
    activation: str = "gelu"  # of the feed-forward blocks
    norm_eps: float = 1e-5  # of the layer norms after the extractor

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise InputError(f"activation {self.activation!r} is not one of {ACTIVATIONS}")
        if self.dim % self.heads:
            raise InputError(f"width {self.dim} is not a multiple of {self.heads} heads")

    @property
    def hop(self) -> int:
        """Samples from one frame to the next."""
        raise NotImplementedError

    @property
    def receptive_field(self) -> int:
        """Samples that a clip needs for its first frame."""
        raise NotImplementedError

    @property
    def feature_dim(self) -> int:
        """The width of the extractor's output, or of `features`."""
        raise NotImplementedError

    @property
    def stride(self) -> int:
        """Inner frames to a frame."""
        return 1

    @property
    def feature_stride(self) -> int:
        """Rows of `features` to a frame."""
        return self.stride

    @property
    def attention_strides(self) -> tuple[int, ...]:
        """`stride`, and then the rates of any single layers that work on more frames."""
        return (self.stride,)

    @property
    def steps(self) -> int:
        """A frame's length in steps of 20 ms, in the family's published models."""
        return self.stride

    @property
    def layer_weights(self) -> int:
        """The weights of a layer's matrices, and so its multiply-adds for an inner frame."""
        return self.dim * (4 * self.dim + 2 * self.ffn_dim)

    @property
    def subsampling_width(self) -> int:
        """The values for a frame in the widest array between `features` and the layers."""
        return 0

    def bias_width(self, frames: int) -> int:
        """Returns the scores that a layer keeps for each query and head, beyond `kept`."""
        return 0

    @property
    def gap(self) -> int:
        """Unused frames after each clip of a row: room for its last samples, and a CTC blank."""
        return max(1, (self.receptive_field - 1) // self.hop)

    def frames(self, samples: Any) -> Any:
        """Returns the frames in a clip of so many samples. Takes a number or a numpy array."""
        return np.maximum((samples - self.receptive_field) // self.hop + 1, 0)

    @property
    def statistics_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of what `statistics` returns."""
        return []

    def statistics(self, clip: np.ndarray) -> list[np.ndarray]:
        """Returns what the extractor needs to know of a clip as a whole."""
        return []

    def features(self, clip: np.ndarray) -> np.ndarray:
        """Returns the (rows, feature_dim) input of a network without an extractor."""
        raise NotImplementedError

    def row_cost(self, frames: Any, slots: Any, attended: float = 1.0) -> Any:
        """Returns the work on a row, in units of one frame's pass through the linear layers.

        `attended` scales the cost of attention, where a kernel skips pairs of frames or is slow.
        """
        raise NotImplementedError

    @property
    def usually_normalizes(self) -> bool:
        """Whether published models of this kind take clips scaled to unit variance."""
        return False

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Any:
        return cls(**fields)


@dataclass(frozen=True)
class Wav2VecArchitecture(BaseArchitecture):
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
        linear = self.layers * self.layer_weights * 1.2  # and extractor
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
