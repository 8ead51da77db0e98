"""Apple's GPU, through torch's `mps` device, once it has agreed with the CPU.

It has no float64 and no CTC kernel. Several of torch's kernels for it have given wrong results
without an error, depending on the versions of torch and macOS, so each process checks it first.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v_plugin.backends.base import Backend, type_name
from w2v_plugin.backends.biases import BandBias, GatedBias
from w2v_plugin.backends.kernel_checks import excess, first_line, largest_error
from w2v_plugin.backends.kernels import Kernels
from w2v_plugin.errors import InputError

_DEVICE = torch.device("mps")
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 3e-2}
_STEPS = 70_000  # some versions refuse or miscompute a convolution of over 65,536


class MpsKernels(Kernels):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float) -> Tensor:
        """Applies dropout itself, as torch's kernel ignores it here (pytorch pull 184126)."""
        if not p:
            return super().attend(query, key, value, mask, p)
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        scores = (query * query.shape[-1] ** -0.5) @ key.transpose(2, 3) + mask
        weights = self.dropout(scores.float().softmax(-1), p)
        return (weights.to(value.dtype) @ value).transpose(1, 2)

    def attention_bytes(self, rows: int, frames: int, heads: int, layers: int, p: float) -> int:
        """Adds every layer's attention weights, which are kept without a fused backward pass."""
        kept = 4 * (3 if p else 1) * layers * heads * rows * frames**2
        return kept + super().attention_bytes(rows, frames, heads, layers, p)


class Mps(Backend):
    """Apple's GPU. Only the step's thread may touch it, so the network moves each batch itself."""

    kernels = MpsKernels()
    has_ctc = False
    fuses_adam = False  # torch's kernel ignores `grad_scale` and `found_inf` (pytorch pull 186360)

    @staticmethod
    def present() -> bool:
        return torch.backends.mps.is_available()

    @staticmethod
    @functools.cache
    def fault() -> str | None:
        """Returns in words how the GPU fails its check against the CPU, or None if it passes."""
        with torch.inference_mode(False), torch.enable_grad():
            expected = _run_tiny_network(Backend(torch.device("cpu")), torch.float32)
            for dtype, tolerance in _TOLERANCES.items():
                try:
                    error = largest_error(_run_tiny_network(Mps(_DEVICE), dtype), expected)
                except Exception as failure:  # a missing kernel raises errors of several kinds
                    return f"Apple's GPU failed in {type_name(dtype)} ({first_line(failure)})"
                if fault := excess(error, tolerance):
                    return f"Apple's GPU in {type_name(dtype)} {fault}"
        return None

    @classmethod
    def open(cls, name: str, for_training: bool) -> Backend:
        if not cls.present():
            raise InputError("torch sees no Apple GPU here. Leave the device out, or use the CPU.")
        if torch.device(name).index:
            raise InputError("A Mac has one GPU. Leave the device's number out.")
        if fault := cls.fault():
            raise InputError(f"{fault}. Update macOS and torch, or use the CPU.")
        return cls(_DEVICE)

    def describe(self) -> str:
        return "Apple GPU"

    def memory(self) -> int:
        return torch.mps.recommended_max_memory()

    def peak_memory(self) -> int:
        """Returns what Metal holds now. torch keeps no peak, but it caches freed blocks."""
        return torch.mps.driver_allocated_memory()

    def forget_peak(self) -> None:
        torch.mps.empty_cache()

    def native_types(self) -> list[torch.dtype]:
        return [torch.float16]

    def _lacks_for_triton(self, products: bool) -> str | None:
        super()._lacks_for_triton(products)  # refuses W2V_KERNELS=triton
        return "Triton does not run on Apple's GPU"

    def upload(self, tensor: Tensor) -> Tensor:
        """Copies and waits, or the copy could read a freed tensor (pytorch issue 189690)."""
        return tensor.to(self.device)

    def seed(self, number: int) -> Tensor | None:
        torch.mps.manual_seed(number)
        return super().seed(number)

    def wait(self) -> None:
        torch.mps.synchronize()


def _run_tiny_network(backend: Backend, dtype: torch.dtype) -> list[Tensor]:
    """Runs a tiny network with every family's operations, for its outputs and gradients."""
    kernels, generator, weights = backend.kernels, torch.Generator().manual_seed(0), []
    rows, frames, heads, width = 2, 40, 2, 64

    def noise(*shape: int) -> Tensor:
        return backend.upload(torch.randn(shape, generator=generator, device="cpu"))

    def weight(*shape: int) -> Tensor:
        weights.append((noise(*shape) * (shape[0] / torch.Size(shape).numel()) ** 0.5).detach())
        return weights[-1].requires_grad_()

    dim, time = heads * width, torch.arange(frames, device=backend.device).expand(rows, -1)
    slot = (time >= 25).long()
    steps = kernels.filter(noise(1, 5 * _STEPS), weight(4, 10), 5)
    with backend.autocast(dtype):
        steps = F.gelu(kernels.convolve(steps, weight(4, 4, 3), weight(4), stride=2))
        x = kernels.linear(
            steps[0, -rows * frames :].reshape(rows, frames, 4), weight(dim, 4), None
        )
        spaced = kernels.put(x, time + 4 * slot + 4, frames + 11)
        mixed = kernels.convolve(spaced, weight(dim, dim // 4, 8), None, groups=4)
        x = x + kernels.take(mixed, time + 4 * slot)
        x = x + F.silu(kernels.depthwise_by_clip(x, weight(dim, 1, 5), slot, 2))
        x = kernels.layer_norm(x.float(), weight(dim), weight(dim), 1e-5)
        query, key, value = (
            kernels.linear(x, weight(dim, dim), None).unflatten(2, (heads, width)) for _ in range(3)
        )
        mask = kernels.attention_mask(slot, query.dtype)
        with torch.no_grad():  # torch then takes another kernel
            inferred = kernels.attend(query, key, value, mask, 0.0)
        mixed = kernels.attend(query, key, value, mask, 0.0)
        gated = GatedBias(query[..., :1].sigmoid(), weight(heads, 2 * frames - 1))
        for bias in (gated, BandBias(F.pad(query[..., :4], (1, 0)), 2)):
            mixed = mixed + kernels.attend_biased(query, key, value, slot, 0.0, bias)
        logits = kernels.activated_linear(mixed.flatten(2), weight(8, dim), weight(8), F.gelu, 0.0)
    log_probs = logits.float().log_softmax(-1)
    gradients = torch.autograd.grad(log_probs, weights, noise(*log_probs.shape))
    return backend.to_host(
        [steps, inferred, log_probs, *gradients, kernels.squared_norm(gradients)]
    )
