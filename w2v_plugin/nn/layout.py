"""Clips packed end to end into rows, and where each one lies.

Dimension letters in this package: R rows, T frames a row, S clip slots a row, N samples a row
(T times the hop), K taps of the first convolution, C its channels, D the encoder's width.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v_plugin.backends import flex, kernels_for


def count_to(end: int, like: Tensor) -> Tensor:
    """Returns `arange` in the type of `like`, which on XLA is int32: a TPU only emulates int64."""
    return torch.arange(end, dtype=like.dtype, device=like.device)


class PackedAudio(NamedTuple):
    """A batch of audio. Clips fill a row's slots in order, and unused frames follow each clip.

    `mean` and `root` describe each clip's K-sample windows, whose covariance is `root @ root.T`.
    A group-norm extractor takes its statistics from them. Without them a row must hold one clip,
    and `sizes` gives its samples. A batch from the feature cache has `features` and no samples.
    So has one for a network without an extractor, whose features may have several rows for each
    frame of the output: `inner_lengths` counts those.
    """

    samples: Tensor | None  # (R, N)
    starts: Tensor  # (R, S) first frame of each clip
    lengths: Tensor  # (R, S) frames of each clip; 0 in an empty slot
    mean: Tensor | None = None  # (R, S, K)
    root: Tensor | None = None  # (R, S, K, K)
    sizes: Tensor | None = None  # (R,)
    features: Tensor | None = None  # (R, T, C) the extractor's output
    inner_lengths: Tensor | None = None  # (R, S)

    def to(self, device: torch.device | str) -> PackedAudio:
        moved: list[Any] = [x if x is None else x.to(device, non_blocking=True) for x in self]
        return PackedAudio(*moved)

    @staticmethod
    def from_padded(
        source: Tensor, padding_mask: Tensor | None, hop: int, receptive_field: int
    ) -> PackedAudio:
        """Packs one clip a row, from (batch, samples) audio and a mask that is true on padding."""
        if source.dim() != 2 or (padding_mask is not None and padding_mask.shape != source.shape):
            raise ValueError("source must be (batch, samples), and padding_mask the same shape")
        rows, width = source.shape
        if padding_mask is None:
            sizes = torch.full((rows,), width, device=source.device)
        else:
            padding_mask = padding_mask.to(source.device).bool()
            sizes = (~padding_mask).sum(1)
            source = source.masked_fill(padding_mask, 0)
        lengths = ((sizes + (hop - receptive_field)).clamp(min=0) // hop)[:, None]
        samples = F.pad(source, (0, -width % hop))
        return PackedAudio(samples, torch.zeros_like(lengths), lengths, sizes=sizes)


class Layout(NamedTuple):
    """For each frame, the clip that it belongs to."""

    starts: Tensor  # (R, S)
    lengths: Tensor  # (R, S)
    slot: Tensor  # (R, T) the last clip that starts at or before the frame
    used: Tensor  # (R, T) whether the frame lies inside that clip
    mask: Any = None  # for attention, in the back end's own form
    block: Tensor | None = None  # (R, T) the first frame of its block, if attention is in blocks

    @staticmethod
    def of(starts: Tensor, lengths: Tensor, frames: int) -> Layout:
        """Returns the layout of rows of so many frames."""
        time = count_to(frames, starts)[:, None]
        begun = (time >= starts[:, None]) & (lengths[:, None] > 0)
        used = (begun & (time < (starts + lengths)[:, None])).any(-1)
        return Layout(starts, lengths, begun[..., 1:].sum(-1, dtype=starts.dtype), used)

    def _in_slot(self) -> Tensor:
        return self.slot[..., None] == count_to(self.starts.shape[1], self.slot)

    def per_frame(self, values: Tensor) -> Tensor:
        """Spreads (R, S) values, one for each clip, over the (R, T) frames."""
        return (values[:, None] * self._in_slot()).sum(-1, dtype=values.dtype)

    def clip_means(self, x: Tensor) -> Tensor:
        """Returns the mean of (R, T, D) over each frame's clip, and zero on unused frames."""
        members = (self._in_slot() & self.used[..., None]).to(x.dtype)
        shares = members / self.lengths.clamp(min=1)[:, None].to(x.dtype)
        return torch.bmm(members, torch.bmm(shares.transpose(1, 2), x))

    def segments(self) -> Tensor:
        """Returns (R, T) numbers that rise along a row. Frames that share one attend to each other.

        The unused frames after a clip are a segment too, so that no frame sees nothing.
        """
        return 2 * (self.slot if self.block is None else self.block) + ~self.used

    def in_blocks(self, size: int) -> Layout:
        """Limits attention to blocks of so many frames, which start at each clip's first."""
        time = count_to(self.slot.shape[1], self.slot)
        into = (time - self.per_frame(self.starts)) % time.new_full((), size)
        return Layout(self.starts, self.lengths, self.slot, self.used, block=time - into)

    def for_attention(self, dtype: torch.dtype, biased: bool = False) -> Layout:
        """Adds the back end's mask, made once for all layers. A dense bias masks itself."""
        kernels = kernels_for(self.slot)
        mask: Any = None
        if (self.slot.shape[0], self.slot.shape[1]) in kernels.flex_shapes:
            mask = flex.blocks_of(self.segments())
        elif not biased:
            mask = kernels.attention_mask(self.segments(), dtype)
        return Layout(self.starts, self.lengths, self.slot, self.used, mask, self.block)
