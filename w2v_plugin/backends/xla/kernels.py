"""XLA's kernels, written so that each device works on its own rows. Letters: see `nn.layout`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from w2v_plugin.backends.kernels import AdamGroup, Kernels, compute_type
from w2v_plugin.backends.xla import attention, mesh, products, random
from w2v_plugin.backends.xla.recompute import Recomputed


class XlaKernels(Kernels):
    rounds_fp32_products = True  # on a TPU, to bf16

    def uniform(self, shape: Sequence[int], device: torch.device) -> Tensor:
        return random.uniform(shape, device)

    def dropout(self, x: Tensor, p: float) -> Tensor:
        return torch.where(random.kept(x, p), x * (1 / (1 - p)), 0)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = products.linear(x, weight)
        return (y if bias is None else y + bias).to(compute_type(x))

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """`F.layer_norm` becomes a batch norm, for which every device gathers the whole batch."""
        centred = x.float() - x.float().mean(-1, keepdim=True)
        scale = torch.rsqrt((centred * centred).mean(-1, keepdim=True) + eps)
        return (centred * scale * weight + bias).to(x.dtype)

    def filter(self, samples: Tensor, weight: Tensor, stride: int) -> Tensor:
        """XLA has no `unfold`, and a TPU would round a matrix product's operands to bf16."""
        taps = weight.shape[1]
        span = (samples.shape[1] - taps) // stride * stride + 1
        terms = [samples[:, k : k + span : stride, None] * weight[:, k] for k in range(taps)]
        return sum(terms[1:], terms[0])

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, groups: int = 1
    ) -> Tensor:
        if groups > 1 and stride == 1:
            y = products.grouped_convolution(x, weight, groups)
        elif groups == 1 and weight.requires_grad:  # for the sake of an fp32 gradient
            y = products.strided_convolution(x, weight, stride)
        else:
            return super().convolve(x, weight, bias, stride, groups)
        return (y if bias is None else y + bias).to(compute_type(x))

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        """A product shards by row and suits a TPU; a gather's gradient is a slow scatter."""
        places = torch.arange(x.shape[1], dtype=index.dtype, device=x.device)
        return torch.bmm((index[..., None] == places).to(x.dtype), x)

    def put(self, x: Tensor, index: Tensor, count: int) -> Tensor:
        places = torch.arange(count, dtype=index.dtype, device=x.device)
        return torch.bmm((index[:, None] == places[:, None]).to(x.dtype), x)

    def attention_mask(self, segments: Tensor, dtype: torch.dtype) -> Tensor:
        return segments

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float) -> Tensor:
        return attention.attend(query, key, value, mask, p, mesh.size())

    def attention_bytes(self, rows: int, frames: int, heads: int, layers: int, p: float) -> int:
        """Three fp32 arrays, of one layer at a time."""
        return 3 * 4 * attention.heads_at_once(rows, frames, heads) * rows * frames**2

    def recompute(self, function: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
        return Recomputed.apply(function, x, *rest)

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
