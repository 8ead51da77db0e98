"""Where a GPU must not use torch's default. Letters: see `nn.layout`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from w2v_plugin.backends.kernels import Kernels


def _leading_bits(x: Tensor) -> Tensor:
    """The part of an fp32 number that TF32 holds. The compiler would drop a pair of casts."""
    return (x.detach().view(torch.int32) & -(2**13)).view(torch.float32)


class CudaKernels(Kernels):
    compiles_flex = True
    # An estimate: with a mask there is no flash kernel, and each head reads T x T values.
    dense_attention_price = 4.0

    def filter(self, samples: Tensor, weight: Tensor, stride: int) -> Tensor:
        """Under TF32, three products of parts give what one would in fp32."""
        if not self.rounds_fp32_products:
            return super().filter(samples, weight, stride)
        windows = samples.unfold(1, weight.shape[1], stride)
        high, high_weight = _leading_bits(windows), _leading_bits(weight)
        parts = torch.cat([high, windows - high, windows], -1)
        return parts @ torch.cat([high_weight, high_weight, weight - high_weight], -1).t()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float) -> Tensor:
        """Never by cuDNN, which from the H100 on is torch's choice for a masked attention.

        It is reported to give NaN gradients where a row's scores are all far below zero, as in
        this model's last layers (pytorch issue 196678).
        """
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return super().attend(query, key, value, mask, p)
