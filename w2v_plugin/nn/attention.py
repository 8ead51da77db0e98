"""Self-attention within each clip of a row. Letters are those of `layout`."""

from __future__ import annotations

from torch import Tensor, nn

from w2v_plugin.backends import kernels_for
from w2v_plugin.backends.kernels import compute_type
from w2v_plugin.nn.layers import Linear
from w2v_plugin.nn.layout import Layout


class SelfAttention(nn.Module):
    def __init__(self, dim: int, heads: int, dropout_rate: float) -> None:
        super().__init__()
        self.heads, self.dropout_rate = heads, dropout_rate
        self.k_proj, self.v_proj = Linear(dim, dim), Linear(dim, dim)
        self.q_proj, self.out_proj = Linear(dim, dim), Linear(dim, dim)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        """`layout` is from `Layout.for_attention`."""
        x = x.to(compute_type(x))  # once, not in each projection
        parts = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        query, key, value = (part.unflatten(2, (self.heads, -1)) for part in parts)
        rate = self.dropout_rate if self.training else 0.0
        return self.out_proj(kernels_for(x).attend(query, key, value, layout.mask, rate).flatten(2))
