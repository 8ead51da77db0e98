"""XLA's kernels. Letters are those of `nn.layout`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_xla.utils.checkpoint import checkpoint

from w2v_plugin.backends.kernels import AdamGroup, Kernels


class XlaKernels(Kernels):
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Given a weight itself, `F.linear` traces one graph before its first update and one after.
        return F.linear(x, weight * 1, bias)

    def filter(self, samples: Tensor, weight: Tensor, stride: int) -> Tensor:
        """XLA has no `unfold`, and a TPU would round a matrix product's operands to bf16."""
        taps = weight.shape[1]
        span = (samples.shape[1] - taps) // stride * stride + 1
        terms = [samples[:, k : k + span : stride, None] * weight[:, k] for k in range(taps)]
        return sum(terms[1:], terms[0])

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, groups: int = 1
    ) -> Tensor:
        if groups == 1 or stride > 1:
            return super().convolve(x, weight, bias, stride, groups)
        y = _grouped_as_product(x, weight.to(x.dtype), groups)
        return y if bias is None else y + bias.to(y.dtype)

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        """A product shards by row and suits a TPU; a gather's gradient is a slow scatter."""
        one_hot = index[..., None] == torch.arange(x.shape[1], device=x.device)
        return torch.bmm(one_hot.to(x.dtype), x)

    def put(self, x: Tensor, index: Tensor, count: int) -> Tensor:
        one_hot = index[:, None] == torch.arange(count, device=x.device)[:, None]
        return torch.bmm(one_hot.to(x.dtype), x)

    def recompute(self, function: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
        """torch's own checkpointing would be optimised away, and draw other masks."""
        return checkpoint(function, x, *rest)

    def squared_norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """Every reduction is a kernel to compile, so the many small vectors share one."""
        vectors = torch.cat([tensor for tensor in tensors if tensor.dim() == 1])
        pieces = [vectors, *(tensor for tensor in tensors if tensor.dim() != 1)]
        return torch.stack([(piece * piece).sum() for piece in pieces]).sum()

    def adam(self, group: AdamGroup, size: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        beta1, beta2 = group.betas
        for weight, gradient, mean, square in zip(*group[:4], strict=True):
            gradient = gradient * factor
            mean.copy_(torch.where(is_finite, beta1 * mean + (1 - beta1) * gradient, mean))
            square.copy_(torch.where(is_finite, beta2 * square + (1 - beta2) * gradient**2, square))
            moved = weight - size * mean / (square.sqrt() + group.eps)
            weight.copy_(torch.where(is_finite, moved, weight))


def _grouped_as_product(x: Tensor, weight: Tensor, groups: int) -> Tensor:
    """XLA's grouped convolution is 100 times slower than this on a CPU, and narrow on a TPU.

    Tap k is split as `near + nears * far`. The near shifts go side by side before one matrix
    product for each group, and the far ones are added up after it.
    """
    (rows, count, _), (outputs, width, taps) = x.shape, weight.shape
    fars = max(n for n in range(1, math.isqrt(taps) + 1) if taps % n == 0)
    nears = taps // fars
    span = count - nears + 1
    x = x.view(rows, count, groups, width).transpose(1, 2)
    shifted = torch.cat([x[:, :, near : near + span] for near in range(nears)], -1)
    kernel = weight.view(groups, -1, width, fars, nears).permute(0, 4, 2, 3, 1)
    y = torch.einsum("rgtk,gko->rgto", shifted, kernel.reshape(groups, nears * width, -1))
    parts = y.chunk(fars, -1)
    terms = [
        parts[far][:, :, far * nears :][:, :, : count - taps + 1].float() for far in range(fars)
    ]
    return sum(terms[1:], terms[0]).transpose(1, 2).reshape(rows, -1, outputs).to(y.dtype)
