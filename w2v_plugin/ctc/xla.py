"""CTC as one rolled XLA loop with an analytic gradient. Letters are those of `packed`.

A row is one lattice over its clips' labels end to end: blank 0, label 0, blank 1, ... blank L.
A clip's frames may use only its own states, and an unused frame is held to the blank that the
clips on either side share. Blanks and labels are kept in separate arrays of W = L + 1 states.

The backward recursion is the forward one on reversed time and labels, so the loop runs both at
once on an axis of size 2. Each frame's largest value is subtracted, which keeps fp32 accurate;
the amounts subtracted add up to the log-likelihood.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_xla import runtime
from torch_xla.core import xla_builder as xb
from torch_xla.core import xla_op_registry

_NEVER = -1e30  # a finite minus infinity, so that differences of two are not NaN
Op = Any


def _filled(like: Op, value: float, sizes: list[int]) -> Op:
    return xb.Op.scalar(like.builder(), value, dtype=like.shape().dtype).broadcast(sizes)


def _log_add(a: Op, b: Op) -> Op:
    larger = (a > b).select(a, b)
    return larger + (a.ones_like() + ((a > b).select(b - a, a - b)).exp()).log()


def _recurse(blank_scores: Op, label_scores: Op, low: Op, high: Op, may_skip: Op) -> Op:
    """Both directions' values on entering each frame, (T, 2, R, W), and the amounts subtracted.

    `label_scores` is (2, R, T, W), `may_skip` (2, R, W), and the others (T, 2, R). A frame may
    use blanks `low` to `high` and the labels between them.
    """
    _, rows, frames, width = label_scores.shape().sizes
    states = [2, rows, width]
    numbering = xb.Shape.create(xb.Type.S32, states)

    def step(t: Op, blanks: Op, labels: Op, *carried: Op) -> Op:
        *inputs, all_blanks, all_labels, all_peaks = carried
        blank_scores, label_scores, low, high, may_skip = inputs
        zero, never = t.zeros_like(), _filled(blanks, _NEVER, states)

        def wide(x: Op) -> Op:
            return x.broadcast_in_dim(states, [0, 1])

        def now(x: Op) -> Op:
            return wide(x.dynamic_slice([t, zero, zero], [1, 2, rows]).reshape([2, rows]))

        def record(history: Op, x: Op) -> Op:
            sizes = list(x.shape().sizes)
            return history.dynamic_update_slice(x.reshape([1, *sizes]), [t, *[zero] * len(sizes)])

        state = xb.Op.iota(t.builder(), numbering, 2)
        before = [never.slice_in_dim(0, 1, 2), labels.slice_in_dim(0, width - 1, 2)]
        into_blanks = _log_add(blanks, xb.Op.concat_in_dim(before, 2))
        into_labels = _log_add(labels, may_skip.select(into_blanks, blanks))
        into_blanks = ((state >= now(low)) & (state <= now(high))).select(into_blanks, never)
        into_labels = ((state >= now(low)) & (state < now(high))).select(into_labels, never)
        # Every live state leads into a blank, so the blanks alone show the frame's level.
        peaks = into_blanks.reduce(_filled(blanks, _NEVER, []), lambda a, b: a.max(b), [2])
        scores = label_scores.dynamic_slice([zero, zero, t, zero], [2, rows, 1, width])
        blanks = into_blanks - wide(peaks) + now(blank_scores)
        labels = into_labels - wide(peaks) + scores.reshape(states)
        histories = record(all_blanks, into_blanks), record(all_labels, into_labels)
        carried = (*inputs, *histories, record(all_peaks, peaks))
        return xb.Op.tuple([t + t.ones_like(), blanks, labels, *carried])

    # Forwards, a path starts in blank 0. Backwards, the row's last frame, which is unused, picks.
    state, direction = (xb.Op.iota(low.builder(), numbering, axis) for axis in (2, 0))
    opening = state <= direction * _filled(low, width, states)
    never, history = _filled(label_scores, _NEVER, states), [frames, *states]
    start = [_filled(low, 0, []), opening.select(never.zeros_like(), never), never]
    empty = [_filled(never, 0, sizes) for sizes in (history, history, history[:3])]
    carried = [*start, blank_scores, label_scores, low, high, may_skip, *empty]
    end = low.mkwhile(carried, lambda t, *_: t < t.scalar_like(frames), step)
    return xb.Op.tuple([end.get_tuple_element(n) for n in (8, 9, 10)])


_RECURSE = xla_op_registry.register("ctc_recursion", _recurse)


def xla_loss_and_gradient(
    log_probs: Tensor,
    labels: Tensor,
    counts: Tensor,
    starts: Tensor,
    lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> tuple[Tensor, Tensor]:
    """(R, S) losses, and the (R, T, V) gradient of their sum."""
    _, frames, symbols = log_probs.shape
    device, most = log_probs.device, labels.shape[1]
    time = torch.arange(frames, dtype=starts.dtype, device=device)[:, None, None]
    begun, ended = time >= starts, time >= starts + lengths  # (T, R, S)
    low, high = ((counts * x).sum(-1, dtype=torch.int32) for x in (ended, begun))
    used = (begun & ~ended).any(-1).t()[..., None]

    symbol = torch.arange(symbols, dtype=labels.dtype, device=device)
    labels = torch.stack([labels, labels.flip(1)])
    one_hot = (F.pad(labels, (0, 1))[..., None] == symbol).to(log_probs.dtype)  # (2, R, W, V)
    log_probs = torch.where(used, log_probs.clamp(min=_NEVER), 0)
    log_probs = torch.stack([log_probs, log_probs.flip(1)])
    blank_scores = log_probs[..., blank].permute(2, 0, 1)
    label_scores = _look_up(log_probs, one_hot.transpose(2, 3))
    blanks, others, peaks = _RECURSE(
        blank_scores,
        label_scores,
        torch.stack([low, most - high.flip(0)], 1),
        torch.stack([high, most - low.flip(0)], 1),
        F.pad(labels[..., 1:] != labels[..., :-1], (1, 1), value=True),
    )

    own = begun & (time <= starts + lengths) & ((lengths > 0) | (counts > 0))
    losses = -torch.where(own, peaks[:, 0, :, None], 0).sum(0)
    impossible = losses > -_NEVER / 2

    # The peaks give each frame's total without a pass over its states, to within rounding.
    forward, backward = peaks[:, 0].flip(0), peaks[:, 1]
    total = ((forward - backward).cumsum(0) + backward).flip(0)[..., None]
    blanks = blanks[:, 0] + blanks[:, 1].flip(0, 2) - total + blank_scores[:, 0, :, None]
    others = others[:, 0, :, :-1] + others[:, 1, :, :-1].flip(0, 2) - total
    mass = _look_up((others.transpose(0, 1) + label_scores[0, ..., :-1]).exp(), one_hot[0, :, :-1])
    mass = mass + blanks.exp().sum(-1).t()[..., None] * (symbol == blank)
    gradient = torch.where(used, -mass / mass.sum(-1, keepdim=True), 0)

    spoilt = (own & impossible).any(-1).t()[..., None]
    losses = losses.masked_fill(impossible, 0 if zero_infinity else torch.inf)
    return losses, gradient.masked_fill(spoilt, 0 if zero_infinity else torch.nan)


def _look_up(x: Tensor, one_hot: Tensor) -> Tensor:
    """`x @ one_hot` at full precision, even under autocast."""
    with torch.autocast("xla", enabled=False):
        return _product(x, one_hot) if runtime.device_type() == "CPU" else split_product(x, one_hot)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Unlike `@`, this never merges the sharded axis of rows with another."""
    axes = "dr"[4 - a.dim() :]
    return torch.einsum(f"{axes}ij,{axes}jk->{axes}ik", a, b)


def split_product(x: Tensor, one_hot: Tensor) -> Tensor:
    """A TPU rounds a product's operands to bf16, so `x` goes in as pieces that bf16 holds."""
    whole = x.round()
    fraction = ((x - whole) * 256).round() / 256
    pieces = _product(torch.cat([whole, fraction, x - whole - fraction], -2), one_hot)
    return pieces.unflatten(-2, (3, -1)).sum(-3)
