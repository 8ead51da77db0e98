"""CTC as rolled XLA loops with an analytic gradient. Letters are those of `packed`.

A row is one lattice over its clips' labels end to end: blank 0, label 0, blank 1, ... blank L.
A clip's frames may use only its own states, and an unused frame is held to the blank that the
clips on either side share. Blanks and labels are kept in separate arrays of W = L + 1 states.

The backward recursion is the forward one on reversed time and labels. So a row is folded into two
lanes of H = T / 2 frames, the second reversed, and one loop runs both from the ends to the middle.
There the lanes trade their states, and a second loop runs back out, adding to what the first one
recorded. That takes half the memory of recording both recursions whole.

Each frame's largest value is subtracted, which keeps fp32 accurate; the amounts subtracted add up
to the log-likelihood.
"""

from __future__ import annotations

from functools import partial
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


def _shifted(x: Op, up: bool) -> Op:
    """Moves each of (2, R, W) values to the next state, or to the one before."""
    _, rows, width = x.shape().sizes
    never = _filled(x, _NEVER, [2, rows, 1])
    parts = [never, x.slice_in_dim(0, width - 1, 2)] if up else [x.slice_in_dim(1, width, 2), never]
    return xb.Op.concat_in_dim(parts, 2)


def _step(inwards: bool, t: Op, blanks: Op, labels: Op, *carried: Op) -> Op:
    """Advances both lanes a frame. `carried` is the arguments of `_recurse`, then its results."""
    *inputs, all_blanks, all_labels, all_peaks = carried
    blank_scores, label_scores, low, high, may_skip = inputs
    states = list(blanks.shape().sizes)
    zero, never = t.zeros_like(), _filled(blanks, _NEVER, states)

    def wide(x: Op) -> Op:
        return x.broadcast_in_dim(states, [0, 1])

    def now(x: Op) -> Op:
        sizes = list(x.shape().sizes)[1:]
        return x.dynamic_slice([t, *[zero] * len(sizes)], [1, *sizes]).reshape(sizes)

    def record(history: Op, x: Op) -> Op:
        sizes = list(x.shape().sizes)
        return history.dynamic_update_slice(x.reshape([1, *sizes]), [t, *[zero] * len(sizes)])

    into_blanks = _log_add(blanks, _shifted(labels, up=True) if inwards else labels)
    beside = may_skip.select(into_blanks, blanks)
    into_labels = _log_add(labels, beside if inwards else _shifted(beside, up=False))
    state = xb.Op.iota(t.builder(), xb.Shape.create(xb.Type.S32, states), 2)
    begun, last = state >= wide(now(low)), wide(now(high))
    into_blanks = (begun & (state <= last)).select(into_blanks, never)
    into_labels = (begun & (state < last)).select(into_labels, never)
    # Every live state leads into a blank, so the blanks alone show the frame's level.
    peaks = into_blanks.reduce(_filled(blanks, _NEVER, []), lambda a, b: a.max(b), [2])
    scores = label_scores.dynamic_slice([zero, zero, t, zero], [*states[:2], 1, states[2]])
    blanks = into_blanks - wide(peaks) + wide(now(blank_scores))
    labels = into_labels - wide(peaks) + scores.reshape(states)
    if inwards:
        histories = record(all_blanks, into_blanks), record(all_labels, into_labels)
    else:
        histories = (
            record(all_blanks, now(all_blanks) + blanks),
            record(all_labels, now(all_labels) + labels),
        )
    t_next = t + t.scalar_like(1 if inwards else -1)
    return xb.Op.tuple([t_next, blanks, labels, *inputs, *histories, record(all_peaks, peaks)])


def _recurse(blank_scores: Op, label_scores: Op, low: Op, high: Op, may_skip: Op) -> Op:
    """Returns the unnormalised log-posteriors of blanks and of labels, both (H, 2, R, W).

    After them come the amounts subtracted on the way in and on the way out. `label_scores` is
    (2, R, H, W), `may_skip` (2, R, W), and the others (H, 2, R). A frame may use blanks `low` to
    `high` and the labels between them.
    """
    _, rows, frames, width = label_scores.shape().sizes
    states, inputs = [2, rows, width], [blank_scores, label_scores, low, high, may_skip]
    # Forwards, a path starts in blank 0. Backwards, the row's last frame, which is unused, picks.
    numbering = xb.Shape.create(xb.Type.S32, states)
    state, lane = (xb.Op.iota(low.builder(), numbering, axis) for axis in (2, 0))
    opening = state <= lane * _filled(low, width, states)
    never, history = _filled(label_scores, _NEVER, states), [frames, *states]
    start = [_filled(low, 0, []), opening.select(never.zeros_like(), never), never]
    empty = [_filled(never, 0, sizes) for sizes in (history, history, history[:3])]
    middle = low.mkwhile(
        [*start, *inputs, *empty], lambda t, *_: t < t.scalar_like(frames), partial(_step, True)
    )
    blanks, labels = (middle.get_tuple_element(n).rev([0, 2]) for n in (1, 2))
    carried = [middle.get_tuple_element(n) for n in range(3, 11)]
    start = [_filled(low, frames - 1, []), blanks, _shifted(labels, up=False)]
    end = low.mkwhile(
        [*start, *carried[:-1], empty[-1]], lambda t, *_: t >= t.zeros_like(), partial(_step, False)
    )
    blanks, labels, peaks = (end.get_tuple_element(n) for n in (8, 9, 10))
    return xb.Op.tuple([blanks, labels, carried[-1], peaks])


_RECURSE = xla_op_registry.register("ctc_recursion", _recurse)


def _fold(x: Tensor) -> Tensor:
    """Folds (T, ...) into the two lanes, (H, 2, ...)."""
    return torch.stack([x[: len(x) // 2], x[len(x) // 2 :].flip(0)], 1)


def _unfold(first: Tensor, second: Tensor) -> Tensor:
    """Joins two lanes of (H, ...) into (T, ...)."""
    return torch.cat([first, second.flip(0)])


def xla_loss_and_gradient(
    log_probs: Tensor, targets: list[Tensor], blank: int, zero_infinity: bool
) -> tuple[Tensor, Tensor]:
    """Returns (R, S) losses, and the (R, T, V) gradient of their sum."""
    labels, counts, starts, lengths = targets
    _, frames, symbols = log_probs.shape
    device, most = log_probs.device, labels.shape[1]
    log_probs = F.pad(log_probs, (0, 0, 0, frames % 2))
    time = torch.arange(log_probs.shape[1], dtype=starts.dtype, device=device)[:, None, None]
    begun, ended = time >= starts, time >= starts + lengths  # (T, R, S)
    low, high = (_fold((counts * x).sum(-1, dtype=torch.int32)) for x in (ended, begun))
    used = (begun & ~ended).any(-1)[..., None]

    symbol = torch.arange(symbols, dtype=labels.dtype, device=device)
    labels = torch.stack([labels, labels.flip(1)])
    one_hot = (F.pad(labels, (0, 1))[..., None] == symbol).to(log_probs.dtype)  # (2, R, W, V)
    log_probs = _fold(torch.where(used, log_probs.transpose(0, 1).clamp(min=_NEVER), 0))
    blanks, others, inwards, outwards = _RECURSE(
        log_probs[..., blank],
        _look_up(log_probs.permute(1, 2, 0, 3), one_hot.transpose(2, 3)),
        torch.stack([low[:, 0], most - high[:, 1]], 1),
        torch.stack([high[:, 0], most - low[:, 1]], 1),
        F.pad(labels[..., 1:] != labels[..., :-1], (1, 1), value=True),
    )

    forward = _unfold(inwards[:, 0], outwards[:, 1])
    backward = _unfold(outwards[:, 0], inwards[:, 1])
    own = begun & (time <= starts + lengths) & ((lengths > 0) | (counts > 0))
    losses = -torch.where(own, forward[..., None], 0).sum(0)
    impossible = losses > -_NEVER / 2

    # The peaks give each frame's total without a pass over its states, to within rounding.
    total = _fold((forward - backward).flip(0).cumsum(0).flip(0) + backward) - outwards
    mass = _look_up((others - total[..., None]).exp().permute(1, 2, 0, 3), one_hot)
    blank_mass = (blanks - total[..., None]).exp().sum(-1, keepdim=True)
    mass = _unfold(*(mass.permute(2, 0, 1, 3) + blank_mass * (symbol == blank)).unbind(1))
    gradient = torch.where(used, -mass / mass.sum(-1, keepdim=True), 0)

    spoilt = (own & impossible).any(-1, keepdim=True)
    losses = losses.masked_fill(impossible, 0 if zero_infinity else torch.inf)
    gradient = gradient.masked_fill(spoilt, 0 if zero_infinity else torch.nan)
    return losses, gradient[:frames].transpose(0, 1)


def _look_up(x: Tensor, one_hot: Tensor) -> Tensor:
    """Returns `x @ one_hot` at full precision, even under autocast."""
    with torch.autocast("xla", enabled=False):
        return _product(x, one_hot) if runtime.device_type() == "CPU" else split_product(x, one_hot)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Returns `a @ b`, but never merges the sharded axis of rows with another as `@` does."""
    axes = "dr"[4 - a.dim() :]
    return torch.einsum(f"{axes}ij,{axes}jk->{axes}ik", a, b)


def split_product(x: Tensor, one_hot: Tensor) -> Tensor:
    """Returns `x @ one_hot` from pieces of `x` that bf16 holds, as a TPU rounds operands to it."""
    whole = x.round()
    fraction = ((x - whole) * 256).round() / 256
    pieces = _product(torch.cat([whole, fraction, x - whole - fraction], -2), one_hot)
    return pieces.unflatten(-2, (3, -1)).sum(-3)
