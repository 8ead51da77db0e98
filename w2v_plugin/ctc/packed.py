"""The loss of clips packed into rows, and the choice of back end.

Dimension letters in this package: R rows, T frames a row, S clip slots a row, L labels a row,
V symbols. A back end returns each clip's loss and its gradient, so autograd never sees the
recursion.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from w2v_plugin.ctc.native import native_loss_and_gradient


class PackedTargets(NamedTuple):
    """What each clip says and where its frames lie. An unused frame must follow every clip.

    Off XLA these are best left on the CPU, where torch's kernel reads them.
    """

    labels: Tensor  # (R, L) a row's clips' labels, end to end
    counts: Tensor  # (R, S) labels of each clip
    starts: Tensor  # (R, S) first frame of each clip
    lengths: Tensor  # (R, S) frames of each clip; 0 for a slot that has no loss


def reads_lengths_on_device(log_probs: Tensor) -> bool:
    """The loss's table of back ends: XLA has one of ours, and the rest use torch's kernel."""
    return log_probs.device.type == "xla"


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        log_probs: Tensor,
        labels: Tensor,
        counts: Tensor,
        starts: Tensor,
        lengths: Tensor,
        blank: int,
        zero_infinity: bool,
    ) -> Tensor:
        arguments = log_probs, labels, counts, starts, lengths, blank, zero_infinity
        if reads_lengths_on_device(log_probs):
            from w2v_plugin.ctc.xla import xla_loss_and_gradient

            losses, gradient = xla_loss_and_gradient(*arguments)
        else:
            losses, gradient = native_loss_and_gradient(*arguments)
        ctx.save_for_backward(gradient, starts, lengths)
        return losses

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        gradient, starts, lengths = ctx.saved_tensors
        device = gradient.device
        starts, ends = (x.to(device, non_blocking=True) for x in (starts, starts + lengths))
        time = torch.arange(gradient.shape[1], dtype=starts.dtype, device=device)[:, None]
        inside = (time >= starts[:, None]) & (time < ends[:, None])
        weights = torch.where(inside, grad_losses[:, None], 0).sum(-1, keepdim=True)
        return gradient * weights, None, None, None, None, None, None


def packed_ctc_loss(
    log_probs: Tensor, targets: PackedTargets, blank: int = 0, zero_infinity: bool = False
) -> Tensor:
    """(R, S) negative log-likelihoods, from (R, T, V) log-probabilities.

    On XLA a clip with too few frames for its labels spoils its whole row: give it length 0.
    """
    return _Loss.apply(log_probs, *targets, blank, zero_infinity)
