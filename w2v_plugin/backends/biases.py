"""Terms of attention's scores that depend on how far a key lies from its query.

They are held small, so that a back end can expand some heads or one clip at a time, and flex
attention can look each term up where it needs it. Expanding only pads and reshapes, as a gather's
gradient is a slow scatter. Letters: see `nn.layout`; H is the heads.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def _skewed(x: Tensor, first: int) -> Tensor:
    """Turns (..., T, n) into (..., T, T), with `x[i, first + j - i]` at (i, j), or else zero."""
    frames, count = x.shape[-2:]
    width = frames + max(first + 1, count - first - 1)
    flat = F.pad(x, (0, width - count)).flatten(-2)[..., : frames * (width - 1)]
    return flat.unflatten(-1, (frames, width - 1))[..., first : first + frames]


class BandBias(NamedTuple):
    """A score for each distance in a band around the query. Farther keys get the nearer end's."""

    by_query: Tensor  # (R, T, H, distances); the first is zero, if any key lies beyond it
    left: int  # distances before the query

    def dense(self, by_row: bool = False) -> Tensor:
        """Expands the bias to (R, H, T, T)."""
        scores = self.by_query.transpose(1, 2)
        frames, reach = scores.shape[2], scores.shape[3] - self.left
        time = torch.arange(frames + reach, dtype=torch.int32, device=scores.device)
        beyond = time[:frames] >= time[reach:, None]  # XLA compares with a Python int in int64
        return torch.where(beyond, scores[..., -1:], _skewed(scores, self.left))

    def at(self, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """Returns one element of `dense`."""
        place = (key - query + self.left).clamp(0, self.by_query.shape[3] - 1)
        return self.by_query[row, query, head, place]

    def split_heads(self, size: int) -> list[BandBias]:
        return [BandBias(part, self.left) for part in self.by_query.split(size, 2)]


class GatedBias(NamedTuple):
    """A score for each distance, times a gate for each query."""

    by_query: Tensor  # (R, T, H, 1)
    by_distance: Tensor  # (H, at least 2T - 1), with distance 0 in the middle

    def dense(self, by_row: bool = False) -> Tensor:
        """Expands to (R, H, T, T). `by_row` sums no T x T gradient over rows, and so devices."""
        gates, middle = self.by_query.transpose(1, 2), self.by_distance.shape[1] // 2
        frames = gates.shape[2]
        values = self.by_distance[:, None, middle - frames + 1 : middle + frames]
        if by_row:
            return _skewed(gates * values, frames - 1)
        return gates * _skewed(values.expand(-1, frames, -1), frames - 1)

    def at(self, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """Returns one element of `dense`."""
        place = key - query + self.by_distance.shape[1] // 2
        return self.by_query[row, query, head, 0 * place] * self.by_distance[head, place]

    def split_heads(self, size: int) -> list[GatedBias]:
        return list(map(GatedBias, self.by_query.split(size, 2), self.by_distance.split(size)))


Bias = BandBias | GatedBias
