"""The Triton kernels as a back end, for GPUs. Letters are those of `packed`.

Every size here follows from a shape, so nothing is read from the device. The only array with an
axis of symbols is the gradient, in the type and layout of the scores.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
from torch import Tensor

from w2v_plugin.ctc import triton_kernels as kernels

_TILE = 1024  # elements that a program works on at once, unless a clip has more labels


def _lanes(labels: int) -> int:
    """One for each label, and one for the last blank."""
    return max(32, triton.next_power_of_2(labels + 1))


def _warps(elements: int) -> int:
    return min(max(elements // 64, 1), 16)


def _launch(kernel: Any, grid: tuple[int, int], *arguments: Any, **options: int) -> None:
    if min(grid):
        with torch.cuda.device_of(arguments[0]):
            kernel[grid](*arguments, **options)


def _outputs(scores: Tensor, labels: Tensor, counts: Tensor, keep: bool) -> list[Tensor]:
    """Losses, totals, norms and history. A clip with more labels than frames needs no history."""
    rows, frames, _ = scores.shape
    kept = torch.sym_min(labels.shape[1], frames) if keep else 0
    return [
        scores.new_empty(counts.shape, dtype=torch.float32),
        scores.new_empty(counts.shape, dtype=torch.int64),
        scores.new_zeros(rows, frames, dtype=torch.float32),
        scores.new_empty(rows, frames, 2, kept, dtype=torch.int64),
    ]


@torch.library.custom_op("w2v_plugin::ctc_scan", mutates_args=())
def _scan(
    scores: Tensor, targets: list[Tensor], blank: int, normalize: bool, keep: bool
) -> list[Tensor]:
    """Runs the backward direction too, and keeps the history of both, if `keep` is set."""
    labels, counts, starts, lengths = (x.long().contiguous() for x in targets)
    (rows, frames, symbols), row_labels = scores.shape, labels.shape[1]
    losses, totals, norms, history = outputs = _outputs(scores, labels, counts, keep)
    strided = scores, *scores.stride()
    if normalize:
        wide = min(triton.next_power_of_2(symbols), _TILE)
        grid, tile = (triton.cdiv(frames, _TILE // wide), rows), {"FRAMES": _TILE // wide}
        _launch(kernels.log_sums, grid, *strided, norms, frames, symbols, SYMBOLS=wide, **tile)
    lanes = _lanes(min(row_labels, frames))
    _launch(
        kernels.scan,
        (counts.numel(), 1 + keep),
        *strided,
        *(norms, labels, starts, lengths, counts, counts.cumsum(1), history, totals, losses),
        *(frames, counts.shape[1], row_labels, history.shape[3], symbols, blank),
        W=lanes,
        num_warps=_warps(lanes),
    )
    return outputs


@_scan.register_fake
def _(
    scores: Tensor, targets: list[Tensor], blank: int, normalize: bool, keep: bool
) -> list[Tensor]:
    return _outputs(scores, targets[0], targets[1], keep)


@torch.library.custom_op("w2v_plugin::ctc_gradient", mutates_args=())
def _gradient(
    scores: Tensor, targets: list[Tensor], scanned: list[Tensor], weights: Tensor, blank: int
) -> Tensor:
    labels, counts, starts, lengths = (x.long().contiguous() for x in targets)
    losses, totals, norms, history = (x.contiguous() for x in scanned)
    (rows, frames, symbols), row_labels = scores.shape, labels.shape[1]
    ends = counts.cumsum(1)
    places = torch.arange(row_labels, device=labels.device).repeat(rows, 1)
    slot = torch.searchsorted(ends, places, right=True)
    keys, order = (slot * symbols + labels.clamp(0, symbols - 1)).sort(dim=1, stable=True)
    result, lanes = torch.zeros_like(scores), _lanes(history.shape[3])
    tile = max(_TILE // lanes, 1)
    _launch(
        kernels.gradient,
        (counts.numel(), triton.cdiv(frames, tile)),
        *(scores, *scores.stride(), result, *result.stride(), norms),
        *(keys, order, torch.searchsorted(keys, keys), starts, lengths, counts, ends),
        *(history, totals, losses, weights.contiguous()),
        *(frames, counts.shape[1], row_labels, history.shape[3], symbols, blank),
        W=lanes,
        FRAMES=tile,
        SYMBOLS=min(triton.next_power_of_2(symbols), _TILE // tile),
        num_warps=_warps(tile * lanes // 2),
    )
    return result


@_gradient.register_fake
def _(scores: Tensor, *_: object) -> Tensor:
    return torch.empty_like(scores)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, blank: int, normalize: bool, *targets: Tensor) -> Tensor:
        scanned = _scan(scores, list(targets), blank, normalize, True)
        ctx.save_for_backward(scores, *targets, *scanned)
        ctx.blank = blank
        return scanned[0].clone()  # the caller may edit its copy

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        scores, *rest = ctx.saved_tensors
        return _gradient(scores, rest[:4], rest[4:], weights, ctx.blank), *[None] * 6


def triton_losses(scores: Tensor, targets: list[Tensor], blank: int, normalize: bool) -> Tensor:
    """(R, S) fp32 losses of (R, T, V) log-probabilities, or with `normalize` of logits.

    A clip whose lengths or labels are out of range gets NaN. No unused frame need follow a clip.
    """
    if torch.is_grad_enabled() and scores.requires_grad:
        return _Loss.apply(scores, blank, normalize, *targets)
    return _scan(scores, targets, blank, normalize, False)[0]
