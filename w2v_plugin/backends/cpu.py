"""The CPU, with faster kernels where torch's defaults are slow."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from w2v_plugin.backends.base import Backend
from w2v_plugin.backends.biases import Bias
from w2v_plugin.backends.kernel_checks import wanted_kernels
from w2v_plugin.backends.kernels import Activation, Kernels, compute_type, without_autocast
from w2v_plugin.errors import InputError


@functools.cache
def _cpu_info() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().split("\n\n")[0].splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}


# torch's default for fp32 products, MKL, is tuned for Intel alone.
_ONEDNN = torch.backends.mkldnn.is_available() and _cpu_info().get("vendor_id") == "AuthenticAMD"
_AMX = "amx_bf16" in _cpu_info().get("flags", "").split()
_BLOCK = 2**18  # elements
_MOST_SCORES = 2**22  # of biased attention at a time, unless one head has more
_SMALLEST_ONEDNN_WEIGHT = 256 * 256  # below this, setting the kernel up costs more than it saves


@torch.library.custom_op("w2v_plugin::keep_mask", mutates_args=())
def _keep_mask(seed: Tensor, count: int, threshold: int) -> Tensor:
    generator = torch.Generator().manual_seed(int(seed))
    bits = torch.empty((count + 3) // 4, dtype=torch.int64)
    return bits.random_(-(2**63), None, generator=generator).view(torch.int16)[:count] >= threshold


@_keep_mask.register_fake
def _(seed: Tensor, count: int, threshold: int) -> Tensor:
    return seed.new_empty(count, dtype=torch.bool)


@torch.library.custom_op("w2v_plugin::onednn_linear", mutates_args=())
def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@_onednn_linear.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _keep_operands(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    x, weight = inputs[:2]
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    needs_x, needs_weight, needs_bias = ctx.needs_input_grad
    return (
        _onednn_linear(grad, weight.t(), None) if needs_x else None,
        _onednn_linear(grad.t(), x.t(), None) if needs_weight else None,
        grad.sum(0) if needs_bias else None,
    )


_onednn_linear.register_autograd(_linear_backward, setup_context=_keep_operands)


def _dropout_mask(x: Tensor, p: float) -> Tensor:
    """Draws a dropout mask. Each random number decides four elements, with p in steps of 2**-16."""
    seed = Kernels.draws.seed(torch.randint(2**31 - 1, ()))
    mask = _keep_mask(seed, x.numel(), round(p * 2**16) - 2**15)
    return mask.view(x.shape)


def _blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yields the same few rows of each tensor. Temporaries then stay cached, and leave no holes."""
    rows = max(1, _BLOCK // tensors[0].shape[1])
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


class _ActivatedLinear(torch.autograd.Function):
    """`activated_linear` that keeps its input and a byte mask, not three float arrays."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, activation: Activation, p: float
    ) -> Tensor:
        # torch converts bytes several times as fast as booleans.
        keep = _dropout_mask(x, p).view(torch.uint8) if p else x.new_ones(len(x), 1)
        weight, hidden = weight.to(x.dtype), torch.empty_like(x)
        ctx.save_for_backward(x, weight, keep)
        ctx.activation, ctx.scale = activation, 1 / (1 - p)
        for block, kept, out in _blocks(x, keep, hidden):
            torch.mul(activation(block), kept, out=out)
        y = Cpu.kernels.linear(hidden, weight, None)
        return y.mul_(ctx.scale).add_(bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, keep = ctx.saved_tensors
        scaled, hidden = grad * ctx.scale, torch.empty_like(x)
        by_x = Cpu.kernels.linear(scaled, weight.t(), None)
        for block, kept, out, gradient in _blocks(x, keep, hidden, by_x):
            with torch.enable_grad():
                activated = ctx.activation(block := block.detach().requires_grad_())
            torch.mul(activated, kept := kept.to(x.dtype), out=out)
            torch.mul(torch.autograd.grad(activated, block, gradient)[0], kept, out=gradient)
        by_weight = _product(scaled.t(), hidden.t()) if ctx.needs_input_grad[1] else None
        return by_x, by_weight, grad.sum(0), None, None


class _DepthwiseConvolution(torch.autograd.Function):
    """Filters (R, n, D) by (D, 1, taps). torch's own backward pass is several times slower."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight := weight.to(x.dtype))
        return Cpu.kernels.convolve(x, weight, None, groups=len(weight))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        width, _, taps = weight.shape
        padded = F.pad(grad, (0, 0, taps - 1, taps - 1))
        by_x = Cpu.kernels.convolve(padded, weight.flip(2), None, groups=width)
        windows = x.float().flatten(0, 1).unfold(0, taps, 1).transpose(1, 2)
        grad = padded[:, taps - 1 :].float().reshape(-1, 1, width)[: len(windows)]
        sums = grad.new_zeros(max(1, _BLOCK // (taps * width)), taps, width)
        for block, factors in zip(windows.split(len(sums)), grad.split(len(sums)), strict=True):
            sums[: len(block)].addcmul_(block, factors)
        return by_x, sums.sum(0).t()[:, None].contiguous()


def _suits_onednn(dtype: torch.dtype, weights: int) -> bool:
    return _ONEDNN and dtype == torch.float32 and weights >= _SMALLEST_ONEDNN_WEIGHT


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Returns `a @ b.T`."""
    return _onednn_linear(a, b, None) if _suits_onednn(a.dtype, len(a) * len(b)) else a @ b.t()


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


class CpuKernels(Kernels):
    works_in_stretches = True
    hidden_copies = 1

    def __init__(self) -> None:
        self._fixed = WeakTensorKeyDictionary()  # each weight in oneDNN's bf16 layout, once used

    def fix_weights(self, weights: Iterable[Tensor]) -> None:
        """Marks the large ones, so that `linear` rounds and rearranges each only once."""
        if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            self._fixed.update((x, None) for x in weights if x.numel() >= _SMALLEST_ONEDNN_WEIGHT)

    def dropout(self, x: Tensor, p: float) -> Tensor:
        return x * (_dropout_mask(x, p).to(x.dtype) * (1 / (1 - p)))

    def activated_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor, activation: Activation, p: float
    ) -> Tensor:
        if _is_traced() or not torch.is_grad_enabled():
            return super().activated_linear(x, weight, bias, activation, p)
        y = _ActivatedLinear.apply(x.flatten(0, -2), weight, bias, activation, p)
        return y.view(*x.shape[:-1], -1)

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, groups: int = 1
    ) -> Tensor:
        """Convolves in fp32 for long filters over 2 to 15 channels a group, on a CPU with AMX.

        In bf16, torch 2.9's oneDNN gives wrong results for them there, or never returns.
        """
        _, channels, taps = weight.shape
        if not (_AMX and 1 < channels < 16 and taps > 3 and compute_type(x) == torch.bfloat16):
            return super().convolve(x, weight, bias, stride, groups)
        with without_autocast(x):
            bias = None if bias is None else bias.float()
            return super().convolve(x.float(), weight.float(), bias, stride, groups).bfloat16()

    def depthwise(self, x: Tensor, weight: Tensor) -> Tensor:
        if _is_traced() or not torch.is_grad_enabled():
            return super().depthwise(x, weight)
        return _DepthwiseConvolution.apply(x, weight)

    def attend_biased(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Tensor, p: float, bias: Bias
    ) -> Tensor:
        """Attends clip by clip, as reading where they lie costs nothing here."""
        if _is_traced():
            return super().attend_biased(query, key, value, segments, p, bias)
        runs = [row.unique_consecutive(return_counts=True) for row in segments]
        numbers, sizes = (torch.cat(column).tolist() for column in zip(*runs, strict=True))
        parts = (x.flatten(0, 1)[None].split(sizes, 1) for x in (query, key, value, bias.by_query))
        skipped = [number % 2 == 1 for number in numbers]
        if all(skipped):  # other ranks wait for every weight's gradient, even without a clip here
            skipped[0] = False
        mixed = [
            v if skip else self._attend_clip(q, k, v, p, bias._replace(by_query=own))
            for skip, q, k, v, own in zip(skipped, *parts, strict=True)
        ]
        return torch.cat(mixed, 1).view(value.shape)

    def _attend_clip(
        self, query: Tensor, key: Tensor, value: Tensor, p: float, bias: Bias
    ) -> Tensor:
        size = max(1, _MOST_SCORES // query.shape[1] ** 2)
        if size >= query.shape[2]:
            return self.attend(query, key, value, bias.dense().to(query.dtype), p)
        groups = *(x.split(size, 2) for x in (query, key, value)), bias.split_heads(size)
        return torch.cat(
            [self._attend_clip(q, k, v, p, b) for q, k, v, b in zip(*groups, strict=True)], 2
        )

    def biased_attention_bytes(
        self, rows: int, frames: int, heads: int, layers: int, p: float
    ) -> int:
        """Assumes the worst: a clip fills each row, and every layer keeps its weights."""
        return 4 * (3 if p else 1) * layers * heads * rows * frames**2

    def attention_bytes(self, rows: int, frames: int, heads: int, layers: int, p: float) -> int:
        """Adds three fp32 arrays a head with dropout, for which torch has no fused kernel here."""
        kept = 3 * 4 * layers * heads * rows * frames**2 if p else 0
        return kept + super().attention_bytes(rows, frames, heads, layers, p)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not _is_traced() and compute_type(x) == torch.bfloat16 and weight in self._fixed:
            if (packed := self._fixed[weight]) is None:
                packed = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16(), None)
                self._fixed[weight] = packed
            bias = None if bias is None else bias.bfloat16()
            return torch.ops.mkldnn._linear_pointwise(x.bfloat16(), packed, bias, "none", [], "")
        if not _suits_onednn(compute_type(x), weight.numel()):
            return super().linear(x, weight, bias)
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            y = _onednn_linear(rows, weight, bias)
        else:  # a custom operator's first call imports the compiler, which takes seconds
            y = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
        return y.view(*x.shape[:-1], -1)


def _tune_malloc(mapped_from: int) -> None:
    """Makes glibc keep freed blocks below this size, and map the others."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, fast_bins, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, 1, -1, -3
        mallopt(fast_bins, 0)  # their scraps would keep the holes between tensors from merging
        mallopt(trim_threshold, 2**31 - 1)
        if not mallopt(mmap_threshold, mapped_from):
            mallopt(mmap_threshold, 2**25)  # the most that glibc takes before 2.35


class Cpu(Backend):
    kernels = CpuKernels()
    is_host = True
    compile_gain = 0.04

    @classmethod
    def open(cls, name: str, for_training: bool) -> Backend:
        if for_training:
            _tune_malloc(2**17)  # so that loading the weights leaves no holes
        return super().open(name, for_training)

    def begin_steps(self) -> None:
        """Keeps freed memory: the next step needs those gigabytes, and every fresh page faults."""
        _tune_malloc(2**30)

    def _lacks_for_triton(self, products: bool) -> str | None:
        if wanted_kernels() != "triton":
            return super()._lacks_for_triton(products)
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise InputError(
                "On a CPU, W2V_KERNELS=triton needs Triton's interpreter, which is for tests and "
                "very slow. Set TRITON_INTERPRET=1 as well, or unset W2V_KERNELS."
            )
        return None

    def describe(self) -> str:
        name = _cpu_info().get("model name", platform.machine())
        return f"CPU ({name}, {torch.get_num_threads()} threads)"

    def native_types(self) -> list[torch.dtype]:
        flags = _cpu_info().get("flags", _cpu_info().get("Features", "")).split()
        return [torch.bfloat16] if {"avx512_bf16", "amx_bf16", "bf16"} & set(flags) else []
