"""CTC as one rolled XLA loop with an analytic gradient. Letters are those of `packed`.

A row is one lattice over its clips' labels end to end: blank 0, label 0, blank 1, ... blank L.
A clip's frames may use only its own states, and an unused frame is held to the blank that the
clips on either side share. Blanks and labels are kept in separate arrays of L + 1 states.

The backward recursion is the forward one on reversed time and labels, so the loop runs both at
once on a leading axis of size 2. Each frame's largest value is subtracted, which keeps fp32
accurate; the amounts subtracted add up to the log-likelihood.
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
    return a.max(b) + (a.min(b) - a.max(b)).exp().log1p()


def _recurse(blank_scores: Op, label_scores: Op, low: Op, high: Op, may_skip: Op) -> Op:
    """Both directions' values on entering each frame, and the amounts subtracted.

    Inputs are (T, R), (T, R, L + 1), (T, R), (T, R) and (2, R, L + 1). A frame may use blanks
    `low` to `high` and the labels between them.
    """
    builder = low.builder()
    frames, rows, width = label_scores.shape().sizes
    states = [2, rows, width]

    def index(value: int) -> Op:
        return xb.Op.scalar(builder, value, dtype=xb.Type.S32)

    def step(t: Op, blanks: Op, labels: Op, *carried: Op) -> Op:
        *inputs, all_blanks, all_labels, all_peaks = carried
        blank_scores, label_scores, low, high, may_skip = inputs
        zero, one, last = (
            xb.Op.scalar(t.builder(), n, dtype=xb.Type.S32) for n in (0, 1, frames - 1)
        )

        def frame(x: Op, time: Op) -> Op:
            rest = list(x.shape().sizes[1:])
            return x.dynamic_slice([time, *[zero] * len(rest)], [1, *rest])

        def both(forward: Op, backward: Op) -> Op:
            return xb.Op.concat_in_dim([forward, backward], 0)

        def wide(x: Op) -> Op:
            return x.broadcast_in_dim(states, [0, 1])

        def record(history: Op, x: Op) -> Op:
            sizes = list(x.shape().sizes)
            return history.dynamic_update_slice(x.reshape([1, *sizes]), [t, *[zero] * len(sizes)])

        never, back = _filled(blanks, _NEVER, states), last - t
        edge = never.slice_in_dim(0, 1, 2)
        before = xb.Op.concat_in_dim([edge, labels.slice_in_dim(0, width - 1, 2)], 2)
        into_blanks = _log_add(blanks, before)
        into_labels = _log_add(labels, may_skip.select(into_blanks, blanks))

        top = _filled(low, width - 1, [1, rows])
        first = wide(both(frame(low, t), top - frame(high, back)))
        final = wide(both(frame(high, t), top - frame(low, back)))
        state = xb.Op.iota(t.builder(), xb.Shape.create(xb.Type.S32, states), 2)
        reversed_scores = frame(label_scores, back).slice_in_dim(0, width - 1, 2).rev([2])
        reversed_scores = xb.Op.concat_in_dim([reversed_scores, edge.slice_in_dim(0, 1, 0)], 2)
        blanks = into_blanks + wide(both(frame(blank_scores, t), frame(blank_scores, back)))
        labels = into_labels + both(frame(label_scores, t), reversed_scores)
        blanks = ((state >= first) & (state <= final)).select(blanks, never)
        labels = ((state >= first) & (state < final)).select(labels, never)
        peaks = blanks.max(labels).reduce(_filled(blanks, _NEVER, []), lambda a, b: a.max(b), [2])
        histories = record(all_blanks, into_blanks), record(all_labels, into_labels)
        blanks, labels = blanks - wide(peaks), labels - wide(peaks)
        return xb.Op.tuple([t + one, blanks, labels, *inputs, *histories, record(all_peaks, peaks)])

    def unfinished(t: Op, *_: Op) -> Op:
        return t < xb.Op.scalar(t.builder(), frames, dtype=xb.Type.S32)

    # Forwards, a path starts in blank 0. Backwards, the row's last frame, which is unused, picks.
    shape = xb.Shape.create(xb.Type.S32, states)
    opening = xb.Op.iota(builder, shape, 2) <= xb.Op.iota(builder, shape, 0) * index(width)
    never, history = _filled(label_scores, _NEVER, states), [frames, *states]
    start = [index(0), opening.select(_filled(never, 0, states), never), never]
    empty = [_filled(never, 0, sizes) for sizes in (history, history, history[:3])]
    inputs = [blank_scores, label_scores, low, high, may_skip]
    end = start[0].mkwhile([*start, *inputs, *empty], unfinished, step)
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
    device = log_probs.device
    time = torch.arange(frames, device=device)[:, None, None]
    begun, ended = time >= starts, time >= starts + lengths  # (T, R, S)
    low, high = (counts * ended).sum(-1).int(), (counts * begun).sum(-1).int()
    used = (begun & ~ended).any(-1)

    symbol = torch.arange(symbols, device=device)
    one_hot = (F.pad(labels, (0, 1))[..., None] == symbol).to(log_probs.dtype)  # (R, L + 1, V)
    log_probs = torch.where(used.t()[..., None], log_probs.clamp(min=_NEVER), 0)
    blank_scores = log_probs[..., blank].t()
    label_scores = _look_up(log_probs, one_hot.transpose(1, 2)).transpose(0, 1)
    differs = labels[:, 1:] != labels[:, :-1]
    may_skip = F.pad(torch.stack([differs, differs.flip(1)]), (1, 1), value=True)
    blanks, others, peaks = _RECURSE(blank_scores, label_scores, low, high, may_skip)

    own = begun & (time <= starts + lengths) & ((lengths > 0) | (counts > 0))
    losses = -torch.where(own, peaks[:, 0, :, None], 0).sum(0)
    impossible = losses > -_NEVER / 2

    state = torch.arange(labels.shape[1] + 1, device=device, dtype=low.dtype)
    low, high = low[..., None], high[..., None]
    blanks = blanks[:, 0] + blanks[:, 1].flip(0, 2) + blank_scores[..., None]
    others = others[:, 0] + F.pad(others[:, 1, :, :-1].flip(0, 2), (0, 1)) + label_scores
    blanks = torch.where((state >= low) & (state <= high), blanks, _NEVER)
    others = torch.where((state >= low) & (state < high), others, _NEVER)
    peak = torch.maximum(blanks, others).amax(-1, keepdim=True)
    mass = _look_up((others - peak).exp().transpose(0, 1), one_hot)
    mass = mass + (blanks - peak).exp().sum(-1).t()[..., None] * (symbol == blank)
    gradient = torch.where(used.t()[..., None], -mass / mass.sum(-1, keepdim=True), 0)

    spoilt = (own & impossible).any(-1).t()[..., None]
    losses = torch.where(impossible, 0 if zero_infinity else torch.inf, losses)
    return losses, torch.where(spoilt, 0 if zero_infinity else torch.nan, gradient)


def _look_up(x: Tensor, one_hot: Tensor) -> Tensor:
    """`x @ one_hot` at full precision, even under autocast."""
    with torch.autocast("xla", enabled=False):
        return torch.bmm(x, one_hot) if runtime.device_type() == "CPU" else split_bmm(x, one_hot)


def split_bmm(x: Tensor, one_hot: Tensor) -> Tensor:
    """A TPU rounds a product's operands to bf16, so `x` goes in as pieces that bf16 holds."""
    whole = x.round()
    fraction = ((x - whole) * 256).round() / 256
    pieces = torch.bmm(torch.cat([whole, fraction, x - whole - fraction], 1), one_hot)
    return pieces.unflatten(1, (3, -1)).sum(1)
