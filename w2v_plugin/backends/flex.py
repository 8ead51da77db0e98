"""Attention that skips the blocks of pairs between clips, through torch's flex attention.

Letters are those of `nn.layout`, and B is a row's blocks of frames.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v_plugin.backends.biases import Bias

if TYPE_CHECKING:  # imported on use, as it brings in sympy with a recent torch
    from torch.nn.attention.flex_attention import BlockMask

BLOCK = 128  # frames; flex's own default, which its kernels' tiles divide
LEAST_WIDTH = 16  # of a head, for Triton's matrix product
_LISTS = tuple(
    f"{kind}_{part}"
    for kind in ("kv", "full_kv", "q", "full_q")
    for part in ("num_blocks", "indices")
)


class Blocks(NamedTuple):
    """A block mask as plain tensors, so that it passes between compiled regions.

    Each of `lists` is a count (R, 1, B) or a list of blocks (R, 1, B, B), in `_LISTS`' order. A
    full block lies inside one segment, and in the others each pair is tested.
    """

    segments: Tensor  # (R, B * BLOCK)
    lists: tuple[Tensor, ...]


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    order = chosen.int().argsort(dim=-1, descending=True, stable=True)
    return chosen.sum(-1, dtype=torch.int32)[:, None], order.int()[:, None].contiguous()


def blocks_of(segments: Tensor) -> Blocks:
    """Lists the pairs of blocks whose ranges of (R, T) segment numbers meet."""
    beyond = torch.iinfo(torch.int32).max
    segments = F.pad(segments.int(), (0, -segments.shape[1] % BLOCK), value=beyond)
    tiles = segments.unflatten(1, (-1, BLOCK))
    low, high = tiles.amin(-1), tiles.amax(-1)
    meet = (low[:, :, None] <= high[:, None]) & (high[:, :, None] >= low[:, None])
    whole = meet & (low == high)[:, :, None] & (low == high)[:, None]
    lists = *_listed(meet & ~whole), *_listed(whole)
    # The mask is symmetric, so the backward pass's lists, by block of keys, are the same.
    return Blocks(segments, (*lists, *(x.clone() for x in lists)))


def block_mask(blocks: Blocks, frames: int) -> BlockMask:
    from torch.nn.attention.flex_attention import BlockMask

    segments = blocks.segments
    lists: dict[str, Any] = dict(zip(_LISTS, blocks.lists, strict=True))

    def same_segment(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return segments[row, query] == segments[row, key]

    return BlockMask((frames, frames), **lists, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=same_segment)


def attend(
    query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, bias: Bias | None = None
) -> Tensor:
    """Attends within segments. All arrays are (R, T, heads, width).

    Unless it is compiled, flex computes every pair.
    """
    from torch.nn.attention.flex_attention import flex_attention

    mask = block_mask(blocks, query.shape[1])
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))

    def add_bias(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert bias is not None
        return score + bias.at(row, head, query, key)

    mixed = flex_attention(query, key, value, None if bias is None else add_bias, mask)
    assert isinstance(mixed, Tensor)
    return mixed.transpose(1, 2)


@functools.cache
def compiled() -> Callable[..., Tensor]:
    """Returns `attend` compiled on its own, for a step that is not compiled."""
    return torch.compile(attend, fullgraph=True, dynamic=False)
