"""torch's own kernel as the plain back end. Letters are those of `packed`.

The kernel's shapes depend on the lengths, so it hides from the compiler inside a custom operator.
"""

from __future__ import annotations

import torch
from torch import Tensor

from w2v_plugin.backends import backend_of


@torch.library.custom_op("w2v_plugin::ctc_loss_and_gradient", mutates_args=())
def native_loss_and_gradient(
    log_probs: Tensor,
    labels: Tensor,
    counts: Tensor,
    starts: Tensor,
    lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> tuple[Tensor, Tensor]:
    """(R, S) losses, and the (R, T, V) gradient of their sum."""
    rows, frames, symbols = log_probs.shape
    home = log_probs.device
    if not backend_of(home).has_ctc:
        log_probs = log_probs.cpu()
    device = log_probs.device
    labels, counts, starts, lengths = (x.cpu() for x in (labels, counts, starts, lengths))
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
def _(log_probs: Tensor, labels: Tensor, counts: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return log_probs.new_empty(counts.shape), log_probs.new_empty(log_probs.shape)
