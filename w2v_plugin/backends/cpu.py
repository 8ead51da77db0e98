"""The CPU, with faster kernels where torch's defaults are slow."""

from __future__ import annotations

import ctypes
import functools
import platform
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from w2v_plugin.backends.base import Backend
from w2v_plugin.backends.kernels import Kernels, compute_type


@functools.cache
def _cpu_info() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().split("\n\n")[0].splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}


# torch's default for fp32 products, MKL, is tuned for Intel alone.
_ONEDNN = torch.backends.mkldnn.is_available() and _cpu_info().get("vendor_id") == "AuthenticAMD"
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
    ctx.save_for_backward(*inputs[:2])


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    needs_x, needs_weight, needs_bias = ctx.needs_input_grad
    return (
        _onednn_linear(grad, weight.t(), None) if needs_x else None,
        _onednn_linear(grad.t(), x.t(), None) if needs_weight else None,
        grad.sum(0) if needs_bias else None,
    )


_onednn_linear.register_autograd(_linear_backward, setup_context=_keep_operands)


class CpuKernels(Kernels):
    works_in_stretches = True

    def dropout(self, x: Tensor, p: float) -> Tensor:
        """Each random number decides four elements, with p in steps of 2**-16."""
        keep = _keep_mask(torch.randint(2**31 - 1, ()), x.numel(), round(p * 2**16) - 2**15)
        return x * (keep.view(x.shape).to(x.dtype) * (1 / (1 - p)))

    def attention_bytes(self, rows: int, frames: int, heads: int, layers: int, p: float) -> int:
        """With dropout torch has no fused kernel here, and keeps three fp32 arrays a head."""
        kept = 3 * 4 * layers * heads * rows * frames**2 if p else 0
        return kept + super().attention_bytes(rows, frames, heads, layers, p)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        large = weight.numel() >= _SMALLEST_ONEDNN_WEIGHT
        if not (_ONEDNN and large and compute_type(x) == torch.float32):
            return super().linear(x, weight, bias)
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            y = _onednn_linear(rows, weight, bias)
        else:  # a custom operator's first call imports the compiler, which takes seconds
            y = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
        return y.view(*x.shape[:-1], -1)


def _keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system, for the rest of the process.

    A step on a CPU frees gigabytes that the next one needs again, and every fresh page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_threshold, 2**30)


class Cpu(Backend):
    kernels = CpuKernels()
    is_host = True

    @classmethod
    def open(cls, name: str, for_training: bool) -> Backend:
        if for_training:
            _keep_freed_memory()
        return super().open(name, for_training)

    def describe(self) -> str:
        name = _cpu_info().get("model name", platform.machine())
        return f"CPU ({name}, {torch.get_num_threads()} threads)"

    def native_types(self) -> list[torch.dtype]:
        flags = _cpu_info().get("flags", _cpu_info().get("Features", "")).split()
        return [torch.bfloat16] if {"avx512_bf16", "amx_bf16", "bf16"} & set(flags) else []
