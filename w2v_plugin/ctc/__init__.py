"""Connectionist temporal classification for CPU, CUDA, XLA and compiled graphs.

`ctc_loss` has the arguments and results of `torch.nn.functional.ctc_loss`. Training calls
`packed.packed_ctc_loss`, which runs on `triton_loss`, `xla` or torch's own kernel.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v_plugin.ctc.packed import PackedTargets, packed_ctc_loss, suits_triton

__all__ = ["ctc_loss"]


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int] | int,
    target_lengths: Tensor | Sequence[int] | int,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Returns minus the log of the summed probability of each target's alignments to its input.

    Args:
        log_probs: (frames, batch, symbols) or (frames, symbols), from `log_softmax`. Half
            precision is computed, and returned, in fp32.
        targets: (batch, labels) with any padding, or all the targets end to end. On XLA prefer
            the first: the second makes every lattice as wide as it could possibly be.
        input_lengths: Frames of each input.
        target_lengths: Labels of each target.
        blank: The blank's index.
        reduction: "none", "sum", or "mean" over the batch of each loss over its target's length.
        zero_infinity: Give a target that its input is too short for no loss and no gradient.

    A GPU never waits for lengths or targets that lie on it: one that is out of range gives NaN.

    On XLA the gradient is the exact one, minus the posteriors. torch's kernel adds
    `exp(log_probs)` to it, which cancels in `log_softmax`: at the logits the two agree.
    """
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    if log_probs.dim() not in (2, 3):
        raise ValueError(f"log_probs must be (frames, [batch,] symbols), not {log_probs.shape}")
    if not 0 <= blank < log_probs.shape[-1]:
        raise ValueError(f"blank must be one of the {log_probs.shape[-1]} symbols, not {blank}")
    batched = log_probs.dim() == 3
    if not batched:
        log_probs, targets = log_probs[:, None], targets.reshape(1, -1)
    frames, batch, _ = log_probs.shape
    lengths, counts = _lengths(input_lengths, batch), _lengths(target_lengths, batch)
    if targets.dim() == 2 and len(targets) != batch:
        raise ValueError(f"expected {batch} targets, one for each input, not {len(targets)}")
    on_xla, width = log_probs.device.type == "xla", targets.shape[-1]
    if not on_xla and _is_readable(counts) and batch:
        width = min(width, int(counts.max()))
    rows = log_probs.transpose(0, 1)
    by_triton = suits_triton(rows, min(width, frames))
    lacks_kernel = log_probs.device.type == "mps"
    if not (on_xla or by_triton or lacks_kernel or torch.compiler.is_compiling()):
        log_probs = log_probs if log_probs.dtype == torch.float64 else log_probs.float()
        loss = F.ctc_loss(log_probs, targets, lengths, counts, blank, reduction, zero_infinity)
        return loss if batched else loss.reshape(())

    if on_xla or by_triton or lacks_kernel:
        _check_range(lengths, frames, "input_lengths")
        _check_range(counts, targets.shape[-1], "target_lengths")
        if targets.dim() == 1:
            _check_range(counts.sum(), len(targets), "the sum of target_lengths")
    if on_xla or by_triton:
        moved = (x.to(log_probs.device, non_blocking=True) for x in (targets, lengths, counts))
        targets, lengths, counts = moved
    labels = _rows(targets.long(), counts.to(targets.device), width)
    packed = PackedTargets(labels, counts[:, None], 0 * lengths[:, None], lengths[:, None])
    if not by_triton:
        rows = F.pad(rows, (0, 0, 0, 1))  # the unused frame after each clip
    losses = packed_ctc_loss(rows, packed, blank, zero_infinity)[:, 0]
    if reduction == "mean":
        return (losses / counts.to(losses.device).clamp(min=1)).mean()
    return losses if reduction == "none" and batched else losses.sum()


def _lengths(values: Tensor | Sequence[int] | int, batch: int) -> Tensor:
    lengths = values if isinstance(values, Tensor) else torch.tensor(values)
    if lengths.numel() != batch or lengths.is_floating_point():
        raise ValueError(f"expected {batch} integer lengths, one for each input")
    return lengths.reshape(batch).long()


def _is_readable(lengths: Tensor) -> bool:
    """Returns whether lengths can be read without stalling a device or breaking a graph."""
    return lengths.device.type == "cpu" and not torch.compiler.is_compiling()


def _check_range(lengths: Tensor, most: int, name: str) -> None:
    if _is_readable(lengths) and ((lengths < 0) | (lengths > most)).any():
        raise ValueError(f"{name} must lie between 0 and {most}, not {lengths.tolist()}")


def _rows(targets: Tensor, counts: Tensor, width: int) -> Tensor:
    """Returns the targets as (batch, `width`), but at least one label wide."""
    if width == 0:
        return counts.new_zeros(len(counts), 1)
    if targets.dim() == 2:
        return targets[:, :width]
    index = (counts.cumsum(0) - counts)[:, None] + torch.arange(width, device=counts.device)
    return targets[index.clamp(0, len(targets) - 1)]
