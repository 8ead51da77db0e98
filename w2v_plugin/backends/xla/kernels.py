"""XLA's kernels, written so that each device works on its own rows. Letters: see `nn.layout`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.backends.biases import Bias
from w2v_plugin.backends.kernels import Activation, Kernels, compute_type
from w2v_plugin.backends.xla import attention, mesh, products, random, rolled
from w2v_plugin.backends.xla.recompute import Recomputed


def _shifted_sum(x: Tensor, weight: Tensor, slot: Tensor) -> Tensor:
    frames, before = x.shape[1], weight.shape[2] - 1
    earlier, owner = F.pad(x.float(), (0, 0, before, 0)), F.pad(slot, (before, 0))
    terms = [
        torch.where((owner[:, k : k + frames] == slot)[..., None], earlier[:, k : k + frames], 0)
        * tap
        for k, tap in enumerate(weight[:, 0].unbind(1))
    ]
    return sum(terms[1:], terms[0]).to(x.dtype)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    centred = x.float() - x.float().mean(-1, keepdim=True)
    scale = torch.rsqrt((centred * centred).mean(-1, keepdim=True) + eps)
    return (centred * scale * weight + bias).to(x.dtype)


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
        y = products.linear(x, weight)
        return (y if bias is None else y + bias).to(compute_type(x))

    def activated_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor, activation: Activation, p: float
    ) -> Tensor:
        """Keeps `x` alone, where the compiler would keep three arrays of its size."""
        return Recomputed.apply(super().activated_linear, x, weight, bias, activation, p)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Keeps `x` alone for the backward pass.

        `F.layer_norm` becomes a batch norm, for which every device gathers the whole batch.
        """
        return Recomputed.apply(_layer_norm, x, weight, bias, eps)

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
            y = Recomputed.apply(products.grouped_convolution, x, weight, groups)
        elif groups == 1 and weight.requires_grad:  # for the sake of an fp32 gradient
            y = products.strided_convolution(x, weight, stride)
        else:
            return super().convolve(x, weight, bias, stride, groups)
        return (y if bias is None else y + bias).to(compute_type(x))

    def causal_depthwise(self, x: Tensor, weight: Tensor, slot: Tensor, slots: int) -> Tensor:
        """A masked term for each tap, which the compiler fuses, so that no clip has to move."""
        return Recomputed.apply(_shifted_sum, x, weight, slot)

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        """A product shards by row and suits a TPU; a gather's gradient is a slow scatter."""
        places = torch.arange(x.shape[1], dtype=index.dtype, device=x.device)
        return products.select(index[..., None] == places, x)

    def put(self, x: Tensor, index: Tensor, count: int) -> Tensor:
        places = torch.arange(count, dtype=index.dtype, device=x.device)
        return products.select(index[:, None] == places[:, None], x)

    def attention_mask(self, segments: Tensor, dtype: torch.dtype) -> Tensor:
        return segments

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float) -> Tensor:
        return attention.attend(query, key, value, mask, p, mesh.size())

    def attend_biased(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Tensor, p: float, bias: Bias
    ) -> Tensor:
        return attention.attend(query, key, value, segments, p, mesh.size(), bias)

    def biased_attention_bytes(
        self, rows: int, frames: int, heads: int, layers: int, p: float
    ) -> int:
        return 3 * self.attention_bytes(rows, frames, heads, layers, p) // 2

    def attention_bytes(self, rows: int, frames: int, heads: int, layers: int, p: float) -> int:
        """Four fp32 arrays, of one layer at a time."""
        return 4 * 4 * attention.heads_at_once(rows, frames, heads) * rows * frames**2

    def recompute(self, function: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
        return Recomputed.apply(function, x, *rest)

    def run_layers(
        self, step: Callable[..., Tensor], layers: Sequence[nn.Module], x: Tensor, *shared: Any
    ) -> Tensor:
        return rolled.run_layers(step, layers, x, *shared)

    def squared_norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """Every reduction is a kernel to compile, so tensors of one shape share one."""
        by_shape = defaultdict(list)
        for tensor in tensors:
            by_shape[tensor.shape].append(tensor)
        stacks = map(torch.stack, by_shape.values())
        return torch.stack([(stack * stack).sum() for stack in stacks]).sum()
