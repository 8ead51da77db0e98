"""The loss of clips packed into rows, and the choice of back end.

Dimension letters in this package: R rows, T frames a row, S clip slots a row, L labels a row,
V symbols. Autograd never sees the recursion: each back end brings its own gradient.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from w2v_plugin.backends import backend_of


class PackedTargets(NamedTuple):
    """What each clip says and where its frames lie. An unused frame must follow every clip.

    They are best left on the host, unless `reads_lengths_on_device`.
    """

    labels: Tensor  # (R, L) a row's clips' labels, end to end
    counts: Tensor  # (R, S) labels of each clip
    starts: Tensor  # (R, S) first frame of each clip
    lengths: Tensor  # (R, S) frames of each clip; 0 for a slot that has no loss


def symbols_written(scores: Tensor, targets: PackedTargets) -> Tensor:
    """Counts the symbols of the clips' greedy paths, for (R, T, symbols) scores with blank 0."""
    best = scores == scores.amax(-1, keepdim=True)  # argmax would be int64, which a TPU emulates
    starts, lengths = (x.to(best.device)[:, None] for x in (targets.starts, targets.lengths))
    time = torch.arange(best.shape[1], dtype=starts.dtype, device=best.device)[:, None]
    in_clip = ((time >= starts) & (time < starts + lengths)).any(-1)
    before = torch.cat([torch.zeros_like(best[:, :1]), best[:, :-1]], 1)
    return (in_clip & (best & ~before)[..., 1:].any(-1)).float().sum()


MOST_TRITON_LABELS = 4095  # a clip's states lie in one program's registers
_MOST_TRITON_FRAMES = 65535  # the size of a grid's second axis


def packed_ctc_loss(
    scores: Tensor,
    targets: PackedTargets,
    blank: int = 0,
    zero_infinity: bool = False,
    normalize: bool = False,
) -> Tensor:
    """Returns (R, S) losses from (R, T, V) log-probabilities or, with `normalize`, logits.

    On XLA a clip with too few frames for its labels spoils its whole row: give it length 0.
    """
    if suits_triton(scores, min(targets.labels.shape[1], scores.shape[1])):
        from w2v_plugin.ctc.triton_loss import triton_losses

        moved = [x.to(scores.device, non_blocking=True) for x in targets]
        losses = triton_losses(scores, moved, blank, normalize)
        return losses.masked_fill(losses.isposinf(), 0) if zero_infinity else losses
    if scores.dtype != torch.float64:
        scores = scores.float()
    log_probs = scores.log_softmax(-1) if normalize else scores
    return _LossWithGradient.apply(log_probs, blank, zero_infinity, *targets)


def back_end(device: torch.device) -> str:
    """Returns the loss's back end on a device: `xla`, `triton`, or `native` for torch's kernel."""
    if device.type == "xla":
        return "xla"
    if not torch.compiler.is_compiling() and backend_of(device).why_plain():
        return "native"
    # Imported late, as it loads the compiler, which takes seconds.
    from w2v_plugin.ctc.triton_check import triton_is_chosen

    return "triton" if triton_is_chosen(device) else "native"


def reads_lengths_on_device(device: torch.device) -> bool:
    return back_end(device) != "native"


def suits_triton(scores: Tensor, most_labels: int) -> bool:
    """Returns whether the Triton kernels take these (R, T, V) scores.

    They compute in fp32, and `torch.func` cannot transform them.
    """
    if scores.dtype == torch.float64 or torch._C._are_functorch_transforms_active():
        return False
    fits = most_labels <= MOST_TRITON_LABELS and scores.shape[1] <= _MOST_TRITON_FRAMES
    return fits and back_end(scores.device) == "triton"


class _LossWithGradient(torch.autograd.Function):
    """The loss on XLA or by torch's kernel, both of which give the gradient along with it."""

    @staticmethod
    def forward(
        ctx: Any, log_probs: Tensor, blank: int, zero_infinity: bool, *targets: Tensor
    ) -> Tensor:
        arguments = log_probs, list(targets), blank, zero_infinity
        if log_probs.device.type == "xla":
            from w2v_plugin.ctc.xla import xla_loss_and_gradient

            losses, gradient = xla_loss_and_gradient(*arguments)
        else:
            losses, gradient = native_loss_and_gradient(*arguments)
        _, _, starts, lengths = targets
        ctx.save_for_backward(gradient, starts, lengths)
        return losses

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        gradient, starts, lengths = ctx.saved_tensors
        device = gradient.device
        ahead = device.type != "mps"  # there the copy could read a tensor that has been freed
        starts, ends = (x.to(device, non_blocking=ahead) for x in (starts, starts + lengths))
        time = torch.arange(gradient.shape[1], dtype=starts.dtype, device=device)[:, None]
        inside = (time >= starts[:, None]) & (time < ends[:, None])
        weights = torch.where(inside, grad_losses[:, None], 0).sum(-1, keepdim=True)
        return gradient * weights, None, None, None, None, None, None


@torch.library.custom_op("w2v_plugin::ctc_loss_and_gradient", mutates_args=())
def native_loss_and_gradient(
    log_probs: Tensor, targets: list[Tensor], blank: int, zero_infinity: bool
) -> tuple[Tensor, Tensor]:
    """Returns (R, S) losses by torch's kernel, and the (R, T, V) gradient of their sum.

    The kernel's shapes depend on the lengths, so a custom operator hides it from the compiler.
    """
    rows, frames, symbols = log_probs.shape
    home = log_probs.device
    if not backend_of(home).has_ctc:
        log_probs = log_probs.cpu()
    device = log_probs.device
    labels, counts, starts, lengths = (x.cpu() for x in targets)
    losses = log_probs.new_zeros(counts.numel())
    gradient = log_probs.new_zeros(rows * frames + 1, symbols)  # the last row takes the padding
    slots = ((lengths > 0) | (counts > 0)).flatten().nonzero()[:, 0]
    if len(slots):
        # The kernel wants one clip a column, and all the labels in one run.
        sizes = lengths.flatten()[slots]
        first = (starts + frames * torch.arange(rows)[:, None]).flatten()[slots]
        time = torch.arange(max(int(sizes.max()), 1))[:, None]
        index = torch.where(time < sizes, first + time, rows * frames).flatten()
        run = labels[torch.arange(labels.shape[1]) < counts.sum(1, keepdim=True)]
        layout = sizes.tolist(), counts.flatten()[slots].tolist()
        index, run, slots = (x.to(device, non_blocking=True) for x in (index, run, slots))
        columns = log_probs.reshape(-1, symbols).index_select(0, index.clamp(max=rows * frames - 1))
        columns = columns.view(len(time), len(slots), symbols)
        loss, alpha = torch._ctc_loss(columns, run, *layout, blank, zero_infinity)
        by_column = torch.ops.aten._ctc_loss_backward(
            torch.ones_like(loss), columns, run, *layout, loss, alpha, blank, zero_infinity
        )
        losses[slots] = loss.masked_fill(loss.isposinf(), 0) if zero_infinity else loss
        gradient.index_copy_(0, index, by_column.reshape(-1, symbols))
    return losses.view(counts.shape).to(home), gradient[:-1].view(rows, frames, symbols).to(home)


@native_loss_and_gradient.register_fake
def _(log_probs: Tensor, targets: list[Tensor], *_: object) -> tuple[Tensor, Tensor]:
    return log_probs.new_empty(PackedTargets(*targets).counts.shape), log_probs.new_empty(
        log_probs.shape
    )
