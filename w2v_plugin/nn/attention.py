"""Self-attention within each clip of a row. Letters are those of `layout`.

A clip's keys share a large part: in wav2vec2-base-960h it takes the scores to -18,000. Softmax
ignores that part, but half precision rounds the rest away beside it. So where products are rounded,
the keys are made without their bias and from an input that is centred on each clip. In exact
arithmetic that changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn

from w2v_plugin.backends import flex, kernels_for
from w2v_plugin.backends.biases import Bias
from w2v_plugin.backends.kernels import compute_type
from w2v_plugin.nn.layers import Linear
from w2v_plugin.nn.layout import Layout


class _Keys(Linear):
    def forward(self, x: Tensor, layout: Layout) -> Tensor:  # type: ignore[override]
        kernels, dtype = kernels_for(x), compute_type(x)
        if dtype.itemsize >= 4 and not kernels.rounds_fp32_products:
            return super().forward(x)
        # Any vector that a clip's frames share will do, so it needs no precision and no gradient.
        centred = x - layout.clip_means(x.detach().to(dtype))
        # The bias stays a weight, for exports, and DDP wants each to have a part in the result.
        return kernels.linear(centred.to(dtype), self.weight, 0 * self.bias)


class SelfAttention(nn.Module):
    def __init__(self, dim: int, heads: int, dropout_rate: float) -> None:
        super().__init__()
        self.heads, self.dropout_rate = heads, dropout_rate
        self.k_proj, self.v_proj = _Keys(dim, dim), Linear(dim, dim)
        self.q_proj, self.out_proj = Linear(dim, dim), Linear(dim, dim)

    def forward(self, x: Tensor, layout: Layout, *shared: Tensor) -> Tensor:
        """`layout` is from `Layout.for_attention`."""
        rounded = x.to(compute_type(x))  # once, not in each projection
        parts = self.q_proj(rounded), self.k_proj(x, layout), self.v_proj(rounded)
        query, key, value = (part.unflatten(2, (self.heads, -1)) for part in parts)
        rate, kernels = self.dropout_rate if self.training else 0.0, kernels_for(x)
        bias = self.bias(rounded, query, *shared)
        if isinstance(layout.mask, flex.Blocks):
            assert not rate, "flex attention has no dropout"
            mixed = kernels.attend_in_blocks(query, key, value, layout.mask, bias)
        elif bias is None:
            mixed = kernels.attend(query, key, value, layout.mask, rate)
        else:
            mixed = kernels.attend_biased(query, key, value, layout.segments(), rate, bias)
        return self.out_proj(mixed.flatten(2))

    def bias(self, x: Tensor, query: Tensor, *shared: Tensor) -> Bias | None:
        """What a family adds to the scores."""
        return None

    def random_bias(self, rows: int, frames: int, draw: Callable[..., Tensor]) -> Bias | None:
        """Makes a `bias` to check a kernel with. `draw` takes a tensor's sizes."""
        return None
