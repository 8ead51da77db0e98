"""XLA's kernels, written so that each device works on its own rows and keeps little.

Products of half-precision operands give fp32 results, which `@` cannot ask for. A weight's
gradient is a sum over rows, which the partitioner finishes across devices in the product's type.

Wide activations and attention's scores are computed again in the backward pass. Kept, the scores
alone would take 0.7 GB a layer for a batch of the base recipe.

Dimension letters are those of `nn.layout`; H is the heads and W their width.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torch_xla
from torch import Tensor, nn
from torch_xla.backends import get_mat_mul_precision
from torch_xla.core import xla_builder as xb
from torch_xla.distributed import spmd

from w2v_plugin.backends.biases import Bias
from w2v_plugin.backends.kernels import Activation, Kernels, compute_type, without_autocast
from w2v_plugin.backends.xla import loop, random

_C = torch_xla._XLAC
Axes = tuple[Sequence[int], Sequence[int]]  # of the first operand, and of the second
_MOST_SCORES = 3 * 2**26  # on a device at a time, unless one head has more
_PAIRS = ([3], [3]), ([0, 2], [0, 2])  # two of (R, T, H, W), to (R, H, T, T)


class XlaKernels(Kernels):
    own_names = "loss: two rolled loops", "attention: dense, recomputed in the backward pass"
    rounds_fp32_products = True  # on a TPU, to bf16
    least_bytes = 4  # on a CPU it holds bf16 as fp32; what a TPU saves on that is unmeasured
    hidden_copies, extractor_copies, grouped_copies = 1, 2, 64

    def uniform(self, shape: Sequence[int], device: torch.device) -> Tensor:
        return random.uniform(shape, device)

    def dropout(self, x: Tensor, p: float) -> Tensor:
        return torch.where(random.kept(x, p), x * (1 / (1 - p)), 0)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = _linear(x, weight)
        return (y if bias is None else y + bias).to(compute_type(x))

    def linear_by_head(self, x: Tensor, weight: Tensor) -> Tensor:
        return _linear(x.permute(2, 0, 1, 3), weight).permute(1, 2, 0, 3).to(compute_type(x))

    def activated_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor, activation: Activation, p: float
    ) -> Tensor:
        """Keeps `x` alone, where the compiler would keep three arrays of its size."""
        return _Recomputed.apply(super().activated_linear, x, weight, bias, activation, p)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Normalises, and keeps `x` alone for the backward pass.

        `F.layer_norm` becomes a batch norm, for which every device gathers the whole batch.
        """
        return _Recomputed.apply(_layer_norm, x, weight, bias, eps)

    def filter(self, samples: Tensor, weight: Tensor, stride: int) -> Tensor:
        """Adds up a term for each tap: XLA has no `unfold`, and a TPU rounds products to bf16."""
        taps = weight.shape[1]
        span = (samples.shape[1] - taps) // stride * stride + 1
        terms = [samples[:, k : k + span : stride, None] * weight[:, k] for k in range(taps)]
        return sum(terms[1:], terms[0])

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, groups: int = 1
    ) -> Tensor:
        if groups > 1 and stride == 1:
            y = _Recomputed.apply(_grouped_convolution, x, weight, groups)
        elif groups == 1 and weight.requires_grad:  # for the sake of an fp32 gradient
            y = _strided_convolution(x, weight, stride)
        else:
            return super().convolve(x, weight, bias, stride, groups)
        return (y if bias is None else y + bias).to(compute_type(x))

    def depthwise_by_clip(
        self, x: Tensor, weight: Tensor, slot: Tensor, slots: int, ahead: int = 0
    ) -> Tensor:
        """Adds up a masked term for each tap, which the compiler fuses, so no clip has to move."""
        return _Recomputed.apply(_shifted_sum, x, weight, slot, ahead)

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        """Selects by a product, which shards by row. A gather's gradient is a slow scatter."""
        places = torch.arange(x.shape[1], dtype=index.dtype, device=x.device)
        return _select(index[..., None] == places, x)

    def put(self, x: Tensor, index: Tensor, count: int) -> Tensor:
        places = torch.arange(count, dtype=index.dtype, device=x.device)
        return _select(index[:, None] == places[:, None], x)

    def attention_mask(self, segments: Tensor, dtype: torch.dtype) -> Tensor:
        return segments

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float) -> Tensor:
        return _attend(query, key, value, mask, p, None)

    def attend_biased(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Tensor, p: float, bias: Bias
    ) -> Tensor:
        return _attend(query, key, value, segments, p, bias)

    def biased_attention_bytes(
        self, rows: int, frames: int, heads: int, layers: int, p: float
    ) -> int:
        return 3 * self.attention_bytes(rows, frames, heads, layers, p) // 2

    def attention_bytes(self, rows: int, frames: int, heads: int, layers: int, p: float) -> int:
        """Counts four fp32 arrays, of one layer at a time."""
        return 4 * 4 * heads_at_once(rows, frames, heads) * rows * frames**2

    def recompute(self, function: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
        return _Recomputed.apply(function, x, *rest)

    def run_layers(
        self, step: Callable[..., Tensor], layers: Sequence[nn.Module], x: Tensor, *shared: Any
    ) -> Tensor:
        return loop.run_layers(step, layers, x, *shared)

    def squared_norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """Sums tensors of one shape together, as every reduction is a kernel to compile."""
        by_shape = defaultdict(list)
        for tensor in tensors:
            by_shape[tensor.shape].append(tensor)
        stacks = map(torch.stack, by_shape.values())
        return torch.stack([(stack * stack).sum() for stack in stacks]).sum()


def mesh_size() -> int:
    """Returns the number of devices that rows are split over, which is 1 without SPMD."""
    mesh = spmd.get_global_mesh()
    return 1 if mesh is None else int(mesh.size())


def _shifted_sum(x: Tensor, weight: Tensor, slot: Tensor, ahead: int) -> Tensor:
    frames, ends = x.shape[1], (weight.shape[2] - 1 - ahead, ahead)
    near, owner = F.pad(x.float(), (0, 0, *ends)), F.pad(slot, ends)
    terms = [
        torch.where((owner[:, k : k + frames] == slot)[..., None], near[:, k : k + frames], 0) * tap
        for k, tap in enumerate(weight[:, 0].unbind(1))
    ]
    return sum(terms[1:], terms[0]).to(x.dtype)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    centred = x.float() - x.float().mean(-1, keepdim=True)
    scale = torch.rsqrt((centred * centred).mean(-1, keepdim=True) + eps)
    return (centred * scale * weight + bias).to(x.dtype)


# Matrix products


def _dot(a: Tensor, b: Tensor, summed: Axes, batch: Axes = ((), ())) -> Tensor:
    """Contracts `a` with `b`, without a gradient, into the batch axes, `a`'s others and `b`'s."""
    if a.dtype == b.dtype == torch.float32 and get_mat_mul_precision() != "default":
        return _dot_by_bmm(a, b, summed, batch)
    axes = tuple(tuple(map(list, pair)) for pair in (summed, batch))
    wide = torch.promote_types(a.dtype, torch.float32)
    return _C._xla_dot_general(a, b, axes, preferred_element_type=wide)


def _dot_by_bmm(a: Tensor, b: Tensor, summed: Axes, batch: Axes) -> Tensor:
    """Computes `_dot` at `set_mat_mul_precision`, which `_xla_dot_general` cannot take."""
    matrices, sizes = [], [a.shape[axis] for axis in batch[0]]
    count = math.prod(sizes)
    for x, inner, outer in zip((a, b), summed, batch, strict=True):
        others = [axis for axis in range(x.dim()) if axis not in (*inner, *outer)]
        sizes += [x.shape[axis] for axis in others]
        terms = math.prod(x.shape[axis] for axis in inner)
        matrices.append(x.detach().permute(*outer, *others, *inner).reshape(count, -1, terms))
    with without_autocast(a):
        return torch.bmm(matrices[0], matrices[1].transpose(1, 2)).view(sizes)


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    """Multiplies (..., in) by (out, in), or (G, ..., in) by (G, out, in), into fp32."""
    return _Linear.apply(x.to(compute_type(x)), weight)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        groups = range(weight.dim() - 2)
        return _dot(x, weight.to(x.dtype), ([x.dim() - 1], [weight.dim() - 1]), (groups, groups))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad, groups = grad.to(x.dtype), range(weight.dim() - 2)
        rows, batch = range(len(groups), x.dim() - 1), (groups, groups)
        by_x = by_weight = None
        if ctx.needs_input_grad[0]:
            by_x = _dot(grad, weight.to(x.dtype), ([x.dim() - 1], [len(groups)]), batch).to(x.dtype)
        if ctx.needs_input_grad[1]:
            by_weight = _dot(grad, x, (rows, rows), batch).to(weight.dtype)
        return by_x, by_weight


def _select(chosen: Tensor, x: Tensor) -> Tensor:
    """Multiplies a boolean (R, m, n) by (R, n, D), in such a way that a TPU does not round fp32."""
    one_hot = chosen.to(x.dtype)
    return _Select.apply(one_hot, x) if compute_type(x) == torch.float32 else torch.bmm(one_hot, x)


class _Select(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, one_hot: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(one_hot)
        return _exact_bmm(one_hot, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _exact_bmm(ctx.saved_tensors[0].transpose(1, 2), grad)


def _exact_bmm(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies at the highest precision. It lowers at once, when torch-xla reads that setting."""
    setting, left, right = get_mat_mul_precision(), loop.placeholder(a), loop.placeholder(b)
    _C._xla_set_mat_mul_precision("highest")
    try:
        with without_autocast(a):
            context = loop.lower([torch.bmm(left, right)])
    finally:
        _C._xla_set_mat_mul_precision(setting)
    product = xb.computation_from_module_proto("exact_bmm", context.hlo())
    operands = [b, a] if context.tensor_parameter_id(left) else [a, b]
    return _C._xla_user_computation("xla::exact_bmm", operands, product)[0]


def _strided_convolution(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Convolves by a matrix product for each tap."""
    taps = weight.shape[2]
    span = (x.shape[1] - taps) // stride * stride + 1
    terms = [_linear(x[:, tap : tap + span : stride], weight[..., tap]) for tap in range(taps)]
    return sum(terms[1:], terms[0])


def _grouped_convolution(x: Tensor, weight: Tensor, groups: int) -> Tensor:
    """Convolves by matrix products. XLA's own is 100 times slower on a CPU, and narrow on a TPU.

    Tap k is split as `near + nears * far`. The near shifts go side by side before one matrix
    product for each group, and the far ones are added up after it.
    """
    (rows, count, _), (outputs, width, taps) = x.shape, weight.shape
    fars = max(n for n in range(1, math.isqrt(taps) + 1) if taps % n == 0)
    nears = taps // fars
    span = count - nears + 1
    x = x.view(rows, count, groups, width).permute(2, 0, 1, 3)
    shifted = torch.cat([x[:, :, near : near + span] for near in range(nears)], -1)
    kernel = weight.view(groups, -1, width, fars, nears).permute(0, 3, 1, 4, 2)
    parts = _linear(shifted, kernel.reshape(groups, -1, nears * width)).chunk(fars, -1)
    terms = [parts[far][:, :, far * nears :][:, :, : count - taps + 1] for far in range(fars)]
    return sum(terms[1:], terms[0]).permute(1, 2, 0, 3).reshape(rows, -1, outputs)


# Recomputation


class _Recomputed(torch.autograd.Function):
    """Runs `function(x, *rest)`, keeping only its arguments for the backward pass.

    The result must have the rows and rank of `x`. What no gradient needs is dropped from the second
    run, such as a product at its end.
    """

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
        ctx.save_for_backward(x)
        ctx.function, ctx.rest, ctx.start = function, rest, random.position(x.device)
        ctx.autocast = compute_type(x), torch.is_autocast_enabled("xla")
        with random.starting_at(ctx.start, continued=True):
            return function(x, *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x = _after(ctx.saved_tensors[0], grad).requires_grad_()
        wanted = zip(ctx.rest, ctx.needs_input_grad[2:], strict=True)
        rest = [value.detach().requires_grad_() if needed else value for value, needed in wanted]
        dtype, mixed = ctx.autocast
        autocast = torch.autocast("xla", dtype if mixed else None, mixed)
        with random.starting_at(ctx.start), torch.enable_grad(), autocast:
            y = ctx.function(x, *rest)
        y.backward(grad)
        values: list[Any] = [None, x, *rest]
        inputs = zip(values, ctx.needs_input_grad, strict=True)
        return tuple(value.grad if needed else None for value, needed in inputs)


def _after(x: Tensor, earlier: Tensor) -> Tensor:
    """Returns `x` as a value that the compiler cannot have before `earlier`, nor take for `x`.

    Otherwise it merges the second computation with the first. It keeps a product with zero, for
    the sake of NaN, whereas on a CPU it drops optimization barriers before it schedules.
    """
    a_row = earlier[(slice(None), *[slice(1)] * (earlier.dim() - 1))]
    return x + (0 * a_row).to(x.dtype)


# Attention


def _attend(
    query: Tensor, key: Tensor, value: Tensor, segments: Tensor, p: float, bias: Bias | None
) -> Tensor:
    """Attends densely with fp32 scores, a few heads at a time if all would be too large."""
    rows, frames, heads, _ = query.shape
    size = heads_at_once(math.ceil(rows / mesh_size()), frames, heads)
    if bias is not None:
        bias = bias._replace(by_query=bias.by_query.float())
    if size == heads:
        return _Attention.apply(query, key, value, segments, p, type(bias), *bias or ())
    results: list[Tensor] = []
    biases: Any = bias.split_heads(size) if bias else [()] * math.ceil(heads / size)
    for q, k, v, b in zip(*(x.split(size, 2) for x in (query, key, value)), biases, strict=True):
        q = _After.apply(q, results[-1]) if results else q
        results.append(_Attention.apply(q, k, v, segments, p, type(b), *b))
    return torch.cat(results, 2)


def heads_at_once(rows: int, frames: int, heads: int) -> int:
    """Returns how many heads' scores are held at a time, with so many rows on a device."""
    return max(1, min(heads, _MOST_SCORES // (rows * frames**2)))


class _Attention(torch.autograd.Function):
    """Attention whose scores are computed again in the backward pass.

    A bias comes as its class and its fields, as autograd sees only tensors that stand alone.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        segments: Tensor,
        p: float,
        kind: Any,
        *fields: Any,
    ) -> Tensor:
        scores = _scores(query, key, segments, kind(*fields).dense(True) if fields else None)
        peaks = scores.amax(-1, keepdim=True)
        weights = (scores - peaks).exp()
        totals = weights.sum(-1, keepdim=True)
        ctx.save_for_backward(query, key, value, segments, peaks, totals, *fields[:1])
        ctx.p, ctx.kind, ctx.fields = p, kind, fields[1:]
        if p:
            ctx.start = random.position(query.device)
            with random.starting_at(ctx.start, continued=True):
                weights = weights * _dropout_factors(weights, p)
        return (_mix(weights, value, 3) / totals).to(value.dtype).transpose(1, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, segments, peaks, totals, *by_query = ctx.saved_tensors
        fields, bias = [*by_query, *ctx.fields], None
        learnt = [n for n, needed in enumerate(ctx.needs_input_grad[6:]) if needed]
        if fields:
            fields[0] = _after(fields[0], grad)
            for n in learnt:
                fields[n] = fields[n].detach().requires_grad_()
            with torch.enable_grad():
                bias = ctx.kind(*fields).dense(True)
        scores = _scores(_after(query, grad), key, segments, bias)
        applied = weights = (scores - peaks).exp() / totals
        by_weights = _dot(grad, value, *_PAIRS)
        if ctx.p:
            with random.starting_at(ctx.start):
                kept = _dropout_factors(weights, ctx.p)
            applied, by_weights = weights * kept, by_weights * kept
        by_scores = weights * (by_weights - (weights * by_weights).sum(-1, keepdim=True))
        if bias is not None and learnt:
            bias.backward(by_scores)
        by_fields = [field.grad if n in learnt else None for n, field in enumerate(fields)]
        by_scores = by_scores * query.shape[3] ** -0.5
        gradients = _mix(by_scores, key, 3), _mix(by_scores, query, 2), _mix(applied, grad, 2)
        return *(x.to(value.dtype).transpose(1, 2) for x in gradients), None, None, None, *by_fields


class _After(torch.autograd.Function):
    """Puts one group of heads after another. The backward pass takes them in reverse."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, earlier: Tensor) -> Tensor:
        ctx.shape = earlier.shape
        return _after(query, earlier)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, (0 * grad[:, :1, :1, :1]).expand(ctx.shape)


def _scores(query: Tensor, key: Tensor, segments: Tensor, bias: Tensor | None) -> Tensor:
    same = segments[:, None, :, None] == segments[:, None, None, :]
    scores = _dot(query, key, *_PAIRS) * query.shape[3] ** -0.5
    return torch.where(same, scores if bias is None else scores + bias, -torch.inf)


def _mix(weights: Tensor, x: Tensor, axis: int) -> Tensor:
    """Sums (R, H, T, T) weights times (R, T, H, W) over one of the weights' time axes."""
    return _dot(weights.to(x.dtype), x, ([axis], [1]), ([0, 1], [0, 2]))


def _dropout_factors(like: Tensor, p: float) -> Tensor:
    return random.kept(like, p).to(like.dtype) / (1 - p)
