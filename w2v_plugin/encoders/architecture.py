"""The sizes that every family has, as plain data."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from w2v_plugin.errors import InputError

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu")


class Kept(NamedTuple):
    """The arrays that a layer keeps for the backward pass."""

    operands: int  # of the encoder's width, in the products' type
    norms: int  # of the encoder's width, in fp32
    feed_forwards: int


@dataclass(frozen=True, kw_only=True)
class BaseArchitecture:
    """An `EncoderSpec`, once a family has filled in what raises here."""

    family: ClassVar[str]  # as checkpoints record it
    biased: ClassVar[bool] = False  # its attention has a bias by distance
    has_extractor: ClassVar[bool] = True  # or else the loader computes its features
    kept: ClassVar[Kept] = Kept(8, 3, 1)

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
        raise NotImplementedError

    @property
    def receptive_field(self) -> int:
        raise NotImplementedError

    @property
    def feature_dim(self) -> int:
        raise NotImplementedError

    @property
    def stride(self) -> int:
        return 1

    @property
    def gap(self) -> int:
        """Room for a clip's last samples, and a CTC blank."""
        return max(1, (self.receptive_field - 1) // self.hop)

    def frames(self, samples: Any) -> Any:
        return np.maximum((samples - self.receptive_field) // self.hop + 1, 0)

    @property
    def statistics_shapes(self) -> list[tuple[int, ...]]:
        return []

    def statistics(self, clip: np.ndarray) -> list[np.ndarray]:
        return []

    def features(self, clip: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def row_cost(self, frames: Any, slots: Any, attended: float = 1.0) -> Any:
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
