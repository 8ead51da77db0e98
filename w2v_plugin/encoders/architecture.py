"""An encoder's sizes as plain data, with what follows from them on the host.

That is all that batching knows of an encoder: its frames, its front end and the cost of a row.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from w2v_plugin.errors import InputError

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu")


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
        """Returns the (inner frames, feature_dim) input of a network without an extractor."""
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
