"""All that batching knows of an encoder: its frame geometry, host-side front end and cost."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np


class EncoderSpec(Protocol):
    """A frame is one of the output. The layers may work on `stride` inner frames for each."""

    @property
    def has_extractor(self) -> bool:
        """Whether the network takes samples, and not `features`."""

    @property
    def stride(self) -> int:
        """Inner frames to a frame."""

    @property
    def hop(self) -> int:
        """Samples from one frame to the next."""

    @property
    def receptive_field(self) -> int:
        """Samples that a clip needs for its first frame."""

    @property
    def gap(self) -> int:
        """Unused frames after each clip of a row."""

    @property
    def feature_dim(self) -> int:
        """The width of the extractor's output, or of `features`."""

    @property
    def statistics_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of what `statistics` returns."""

    def frames(self, samples: Any) -> Any:
        """Frames in a clip of so many samples; takes a number or a numpy array."""

    def statistics(self, clip: np.ndarray) -> list[np.ndarray]:
        """What the extractor needs to know of a clip as a whole."""

    def features(self, clip: np.ndarray) -> np.ndarray:
        """(inner frames, feature_dim), for a network without an extractor."""

    def row_cost(self, frames: Any, slots: Any, attended: float = 1.0) -> Any:
        """The work on a row, in units of one frame's pass through the linear layers.

        `attended` scales the cost of attention, where a kernel skips pairs of frames or is slow.
        """
