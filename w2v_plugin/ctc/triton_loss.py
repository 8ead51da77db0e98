"""CTC as Triton kernels, for GPUs. Letters are those of `packed`; W is the lanes of a program.

A path's probability is far below fp32's range, and its logarithm so large that fp32 rounds away
what tells paths apart. So a probability is an fp32 mantissa with an int32 exponent of its own.
Each frame then errs by one rounding of the mantissa, and the recursion needs no logarithm.

Lane i holds two states: the blank before label i, and label i. Loops use `while`, as `range`
breaks Triton 3.5's interpreter under numpy 2.4.

Every size follows from a shape, so nothing is read from the device. The only array with an axis of
symbols is the gradient, in the type and layout of the scores.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Triton reads a kernel's annotations as the types of its arguments.
# mypy: disable-error-code="no-untyped-def"

_ZERO = tl.constexpr(-(2**29))  # the exponent that stands for no probability
_LOG2_E = tl.constexpr(1.4426950408889634)
_LN_2 = tl.constexpr(0.6931471805599453)
_SIZES = ["frames", "slots", "row_labels", "kept"]
_TILE = 1024  # elements that a program works on at once, unless a clip has more labels


def triton_losses(scores: Tensor, targets: list[Tensor], blank: int, normalize: bool) -> Tensor:
    """Returns (R, S) fp32 losses of (R, T, V) log-probabilities or, with `normalize`, logits.

    A clip whose lengths or labels are out of range gets NaN. No unused frame need follow a clip.
    """
    if torch.is_grad_enabled() and scores.requires_grad:
        return _TritonLoss.apply(scores, blank, normalize, *targets)
    return _scan(scores, targets, blank, normalize, False)[0]


class _TritonLoss(torch.autograd.Function):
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


@torch.library.custom_op("w2v_plugin::ctc_scan", mutates_args=())
def _scan(
    scores: Tensor, targets: list[Tensor], blank: int, normalize: bool, keep: bool
) -> list[Tensor]:
    """Runs the forward recursion. With `keep` it runs the backward one too, and keeps both."""
    labels, counts, starts, lengths = (x.long().contiguous() for x in targets)
    (rows, frames, symbols), row_labels = scores.shape, labels.shape[1]
    losses, totals, norms, history = outputs = _outputs(scores, labels, counts, keep)
    strided = scores, *scores.stride()
    if normalize:
        wide = min(triton.next_power_of_2(symbols), _TILE)
        grid, tile = (triton.cdiv(frames, _TILE // wide), rows), {"FRAMES": _TILE // wide}
        _launch(log_sums, grid, *strided, norms, frames, symbols, SYMBOLS=wide, **tile)
    lanes = _lanes(min(row_labels, frames))
    _launch(
        scan,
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
        gradient,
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


def _outputs(scores: Tensor, labels: Tensor, counts: Tensor, keep: bool) -> list[Tensor]:
    """Allocates losses, totals, norms and history. Labels beyond the frames need no history."""
    rows, frames, _ = scores.shape
    kept = torch.sym_min(labels.shape[1], frames) if keep else 0
    return [
        scores.new_empty(counts.shape, dtype=torch.float32),
        scores.new_empty(counts.shape, dtype=torch.int64),
        scores.new_zeros(rows, frames, dtype=torch.float32),
        scores.new_empty(rows, frames, 2, kept, dtype=torch.int64),
    ]


def _lanes(labels: int) -> int:
    """Returns a program's lanes: at least one for each label, and one for the last blank."""
    return max(32, triton.next_power_of_2(labels + 1))


def _warps(elements: int) -> int:
    return min(max(elements // 64, 1), 16)


def _launch(kernel: Any, grid: tuple[int, int], *arguments: Any, **options: int) -> None:
    if min(grid):
        with torch.cuda.device_of(arguments[0]):
            kernel[grid](*arguments, **options)


# The kernels


@triton.jit(do_not_specialize=["frames"])
def log_sums(
    scores,
    row_stride,
    frame_stride,
    symbol_stride,
    norms,  # (R, T) out
    frames,
    symbols,
    FRAMES: tl.constexpr,
    SYMBOLS: tl.constexpr,
):
    """Computes each frame's logsumexp. The grid is (tiles of frames, R)."""
    row = tl.program_id(1).to(tl.int64)
    time = tl.program_id(0).to(tl.int64) * FRAMES + tl.arange(0, FRAMES)
    own = scores + row * row_stride + tl.minimum(time, frames - 1)[:, None] * frame_stride
    highest = tl.full((FRAMES,), -1e38, tl.float32)
    total = tl.zeros((FRAMES,), tl.float32)
    done = 0
    while done < symbols:
        symbol = (done + tl.arange(0, SYMBOLS))[None, :].to(tl.int64)
        x = tl.load(own + symbol * symbol_stride, symbol < symbols).to(tl.float32)
        x = tl.where(symbol < symbols, x, -float("inf"))
        higher = tl.maximum(highest, tl.max(x, 1))
        total = total * tl.exp(highest - higher) + tl.sum(tl.exp(x - higher[:, None]), 1)
        highest = higher
        done += SYMBOLS
    tl.store(norms + row * frames + time, highest + tl.log(total), time < frames)


@triton.jit(do_not_specialize=[*_SIZES, "blank"])
def scan(
    scores,
    row_stride,
    frame_stride,
    symbol_stride,
    norms,  # (R, T) what turns a frame's scores into log-probabilities
    labels,
    starts,
    lengths,
    counts,
    label_ends,  # (R, S) the running sum of `counts`
    history,  # (R, T, 2, kept) out: each label's forward and backward probability
    totals,  # (R, S) out: each clip's probability
    losses,  # (R, S) out
    frames,
    slots,
    row_labels,
    kept,
    symbols,
    blank,
    W: tl.constexpr,
):
    """Runs the recursion. The grid is (R * S, directions), so both directions run side by side.

    The backward one is the forward one on reversed frames and labels. Its history leaves out the
    frame's own emission, so that the product of the two histories counts that once.
    """
    clip, backward = tl.program_id(0), tl.program_id(1) == 1
    row = (clip // slots).to(tl.int64)
    start, length, first, count, inside = _clip(
        clip, starts, lengths, counts, label_ends, frames, row_labels
    )
    too_short = count > length
    count, length = tl.where(too_short, 0, count), tl.where(too_short, 0, length)

    lane = tl.arange(0, W)
    before, is_label = tl.maximum(lane - 1, 0), lane < count
    place = tl.where(backward, count - 1 - lane, lane)
    label = tl.load(labels + row * row_labels + first + place, is_label, 0)
    known = (label >= 0) & (label < symbols)
    inside = inside & (tl.min(known.to(tl.int32), 0) == 1)
    label = tl.where(known, label, 0).to(tl.int32)
    may_skip = label != tl.gather(label, before, 0)

    step = tl.where(backward, -1, 1).to(tl.int64)
    time = start + tl.where(backward, length - 1, 0)
    own = scores + row * row_stride + time * frame_stride
    norm = norms + row * frames + time
    out = history + ((row * frames + time) * 2 + tl.program_id(1)) * kept
    at_label, at_blank = label.to(tl.int64) * symbol_stride, blank.to(tl.int64) * symbol_stride

    gap, gap_exponent = tl.full((W,), 1.0, tl.float32), tl.where(lane == 0, 0, _ZERO)
    mark, mark_exponent = gap, tl.full((W,), _ZERO, tl.int32)
    both, both_exponent = gap, gap_exponent  # the blank and the label before it
    next_label = tl.load(own + at_label, is_label & (length > 0), 0)
    next_blank, next_norm = tl.load(own + at_blank, length > 0), tl.load(norm, length > 0)
    while length > 0:
        label_score = next_label.to(tl.float32) - next_norm
        blank_score = next_blank.to(tl.float32) - next_norm
        # The next frame's loads are under way while this one is worked on.
        length -= 1
        own, norm = own + step * frame_stride, norm + step
        next_label = tl.load(own + at_label, is_label & (length > 0), 0)
        next_blank, next_norm = tl.load(own + at_blank, length > 0), tl.load(norm, length > 0)

        entering = tl.where(may_skip, both, gap), tl.where(may_skip, both_exponent, gap_exponent)
        arrived, arrived_exponent = _add(mark, mark_exponent, entering[0], entering[1])
        mark, mark_exponent = _emit(arrived, arrived_exponent, label_score)
        gap, gap_exponent = _emit(both, both_exponent, blank_score)
        packed = _pack(mark, mark_exponent)
        stored = tl.where(backward, _pack(arrived, arrived_exponent), packed)
        tl.store(out + place, stored, is_label & (kept > 0))
        out += step * 2 * kept
        left, left_exponent = _unpack(tl.gather(packed, before, 0))
        left_exponent = tl.where(lane == 0, _ZERO, left_exponent)
        both, both_exponent = _add(gap, gap_exponent, left, left_exponent)

    if tl.program_id(1) == 0:
        total = tl.sum(tl.where(lane == count, both, 0.0), 0)
        exponent = tl.sum(tl.where(lane == count, both_exponent, 0), 0)
        loss = 0.0 - (exponent.to(tl.float32) + tl.log2(total)) * _LN_2
        loss = tl.where(too_short | (exponent < _ZERO // 2), loss + float("inf"), loss)
        tl.store(losses + clip, tl.where(inside, loss, float("nan")))
        tl.store(totals + clip, _pack(total, exponent))


@triton.jit(do_not_specialize=[*_SIZES, "blank"])
def gradient(
    scores,
    row_stride,
    frame_stride,
    symbol_stride,
    result,  # (R, T, V) out, zero at first
    result_row_stride,
    result_frame_stride,
    result_symbol_stride,
    norms,
    keys,  # (R, L) slot * V + symbol of each label, sorted
    order,  # (R, L) where in its row each of those lies
    run_starts,  # (R, L) the first place of each key
    starts,
    lengths,
    counts,
    label_ends,
    history,
    totals,
    losses,
    weights,  # (R, S) the gradient of the losses
    frames,
    slots,
    row_labels,
    kept,
    symbols,
    blank,
    W: tl.constexpr,
    FRAMES: tl.constexpr,
    SYMBOLS: tl.constexpr,
):
    """Computes each symbol's probability less its posterior. The grid is (R * S, tiles of frames).

    A symbol's labels are neighbours in `order`, so its posterior is a difference of running sums.
    Each number is then written by one thread, and no atomic add makes the result vary.
    """
    clip = tl.program_id(0)
    row = (clip // slots).to(tl.int64)
    start, length, first, count, _ = _clip(
        clip, starts, lengths, counts, label_ends, frames, row_labels
    )
    weight = tl.load(weights + clip)
    if (tl.program_id(1) * FRAMES >= length) | (weight == 0):
        return
    possible = tl.load(losses + clip) < float("inf")
    weight, count = tl.where(possible, weight, float("nan")), tl.where(possible, count, 0)
    time = (tl.program_id(1) * FRAMES + tl.arange(0, FRAMES))[:, None]
    is_frame, time = time < length, start + time
    own = scores + row * row_stride + time * frame_stride
    out = result + row * result_row_stride + time * result_frame_stride
    norm = tl.load(norms + row * frames + time, is_frame, 0)

    done = 0
    while done < symbols:
        some = (done + tl.arange(0, SYMBOLS))[None, :].to(tl.int64)
        wanted = is_frame & (some < symbols)
        x = tl.load(own + some * symbol_stride, wanted).to(tl.float32)
        tl.store(out + some * result_symbol_stride, weight * tl.exp(x - norm), wanted)
        done += SYMBOLS
    tl.debug_barrier()  # other threads now overwrite some of those

    lane = tl.arange(0, W)[None, :]
    at, is_label = row * row_labels + first + lane, lane < count
    key = tl.load(keys + at, is_label, 0)
    ends_run = is_label & (key != tl.load(keys + at + 1, lane + 1 < count, -1))
    states = history + (row * frames + time) * 2 * kept + tl.load(order + at, is_label, 0) - first
    alpha, alpha_exponent = _unpack(tl.load(states, is_frame & is_label, 0))
    beta, beta_exponent = _unpack(tl.load(states + kept, is_frame & is_label, 0))
    total, exponent = _unpack(tl.load(totals + clip))
    scale = _power(tl.minimum(alpha_exponent + beta_exponent - exponent, 64))
    posterior = alpha * beta * (1 / total) * scale
    through = tl.cumsum(posterior, 1)
    run_start = tl.where(is_label, tl.load(run_starts + at, is_label, 0) - first, 0).to(tl.int32)
    # Flat, as Triton gathers along one of two axes by shuffles, whose number is quadratic in W.
    run_start = tl.reshape(run_start + W * tl.arange(0, FRAMES)[:, None], (FRAMES * W,))
    earlier = tl.gather(tl.reshape(through - posterior, (FRAMES * W,)), run_start, 0)
    share = through - tl.reshape(earlier, (FRAMES, W))

    symbol = key - (clip % slots).to(tl.int64) * symbols
    ends_run = is_frame & ends_run & (symbol != blank)
    x = tl.load(own + symbol * symbol_stride, ends_run).to(tl.float32)
    tl.store(out + symbol * result_symbol_stride, weight * (tl.exp(x - norm) - share), ends_run)
    # A frame's posteriors sum to one, so the blanks need no history.
    share = 1 - tl.sum(tl.where(symbol == blank, 0.0, posterior), 1)[:, None]
    at_blank = blank.to(tl.int64)
    x = tl.load(own + at_blank * symbol_stride, is_frame).to(tl.float32)
    tl.store(out + at_blank * result_symbol_stride, weight * (tl.exp(x - norm) - share), is_frame)


@triton.jit
def _clip(clip, starts, lengths, counts, label_ends, frames, row_labels):
    """Returns where a clip's frames and labels lie in its row. One out of bounds gets none."""
    start, length = tl.load(starts + clip), tl.load(lengths + clip)
    count, end = tl.load(counts + clip), tl.load(label_ends + clip)
    inside = (start >= 0) & (length >= 0) & (start + length <= frames)
    inside = inside & (count >= 0) & (count <= end) & (end <= row_labels)
    length, count = tl.where(inside, length, 0), tl.where(inside, count, 0)
    return start, length.to(tl.int32), end - count, count.to(tl.int32), inside


@triton.jit
def _power(exponent):
    """Returns 2 to a power of at most 127, and 0 below fp32's range."""
    return ((tl.maximum(exponent, -127) + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _add(a, a_exponent, b, b_exponent):
    exponent = tl.maximum(a_exponent, b_exponent)
    return a * _power(a_exponent - exponent) + b * _power(b_exponent - exponent), exponent


@triton.jit
def _emit(mantissa, exponent, log_prob):
    """Returns the product with `exp(log_prob)`, with a mantissa from 1 to 2. A NaN stays one."""
    bits = log_prob * _LOG2_E
    bits = tl.where(bits < _ZERO, _ZERO * 1.0, bits)
    whole = tl.floor(bits)
    mantissa = mantissa * tl.exp2(bits - whole)
    carry = ((mantissa.to(tl.int32, bitcast=True) >> 23) & 255) - 127
    return mantissa * _power(-carry), tl.maximum(exponent + whole.to(tl.int32) + carry, _ZERO)


@triton.jit
def _pack(mantissa, exponent):
    return (exponent.to(tl.int64) << 32) | mantissa.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def _unpack(packed):
    return packed.to(tl.int32).to(tl.float32, bitcast=True), (packed >> 32).to(tl.int32)
