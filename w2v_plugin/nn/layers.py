"""Small layers that run on the back end's kernels."""

from __future__ import annotations

from torch import Tensor, nn

from w2v_plugin.backends import kernels_for


def dropout(x: Tensor, p: float, training: bool) -> Tensor:
    return kernels_for(x).dropout(x, p) if training and p else x


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return kernels_for(x).linear(x, self.weight, self.bias)


class LayerNorm(nn.LayerNorm):
    """Normalises in the weights' type, so fp32 under mixed precision, on every device."""

    def forward(self, x: Tensor) -> Tensor:
        return kernels_for(x).layer_norm(x.to(self.weight.dtype), self.weight, self.bias, self.eps)
