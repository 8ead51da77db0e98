"""SpecAugment's spans, drawn on the device in static shapes, for each clip on its own.

As in fairseq, a sequence of n positions gets `prob * n / length` spans, rounded at random. Their
starts are distinct and drawn from the first `n - length` positions; spans may overlap.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from w2v_plugin.backends import kernels_for
from w2v_plugin.nn.layout import Layout, count_to

_FEWEST_TIME_SPANS = 2


def _widen(starts: Tensor, length: int) -> Tensor:
    """True on the `length` positions from each start."""
    count = F.pad(starts.float(), (length, 0)).cumsum(-1)
    return count[..., length:] > count[..., :-length]


def _lowest(scores: Tensor, rivals: Tensor, count: Tensor) -> Tensor:
    """True where fewer than `count` of a position's rivals score lower than it does."""
    return ((scores[..., None, :] < scores[..., :, None]) & rivals).sum(
        -1, dtype=count.dtype
    ) < count


def time_mask(layout: Layout, prob: float, length: int) -> Tensor:
    """(R, T), true on masked frames."""
    device, kernels = layout.slot.device, kernels_for(layout.slot)
    rounding = kernels.uniform(layout.lengths.shape, device)
    spans = (layout.lengths * (prob / length) + rounding).floor().clamp(min=_FEWEST_TIME_SPANS)
    # Only starts whose span ends inside the clip count, so no span reaches a neighbour, and a
    # clip no longer than one span is left as it is.
    last = layout.per_frame(layout.starts + layout.lengths - length)
    may_start = layout.used & (count_to(layout.slot.shape[1], last) < last)
    rivals = (layout.slot[:, :, None] == layout.slot[:, None, :]) & may_start[:, None, :]
    scores = kernels.uniform(layout.slot.shape, device)
    return _widen(may_start & _lowest(scores, rivals, layout.per_frame(spans)), length)


def channel_mask(layout: Layout, channels: int, prob: float, length: int) -> Tensor:
    """(R, S, channels), true on each clip's masked channels."""
    shape, device = layout.lengths.shape, layout.slot.device
    kernels = kernels_for(layout.slot)
    spans = (prob * channels / length + kernels.uniform((*shape, 1), device)).floor()
    most = int(prob * channels / length) + 1
    places = min(channels, max(channels - length, most + 1))
    scores = kernels.uniform((*shape, places), device)
    # Spans are few, so the highest scores that can count are found without ranking them all.
    best = scores.topk(min(most, places)).indices.int()[..., None]
    wanted = (count_to(best.shape[2], best) < spans)[..., None]
    starts = (wanted & (best == count_to(channels, best))).any(2)
    return _widen(starts, length)
