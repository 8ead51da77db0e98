"""WavLM: wav2vec 2.0 with a gated bias on attention, by the distance between frames.

The table of distances belongs to the encoder, where the published code has it in layer 0. So it is
there when LayerDrop or sharding takes that layer away. Letters: see `nn.layout`; H is the heads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.backends import kernels_for
from w2v_plugin.backends.biases import GatedBias
from w2v_plugin.backends.kernels import without_autocast
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.encoders.conversion import NameTable
from w2v_plugin.encoders.wav2vec2 import TransformerLayer, Wav2Vec, Wav2VecConverter
from w2v_plugin.errors import InputError
from w2v_plugin.nn.layers import Linear, SelfAttention
from w2v_plugin.nn.layout import count_to
from w2v_plugin.nn.regularisation import Regularisation

# The architecture


@dataclass(frozen=True)
class WavLmArchitecture(Wav2VecArchitecture):
    """The defaults are those of the base model."""

    family: ClassVar[str] = "wavlm"
    biased: ClassVar[bool] = True

    buckets: int = 320  # of distances, half for each direction
    farthest: int = 800  # frames, from which distances share the last bucket

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.buckets // 4 < self.farthest:
            raise InputError(f"{self.buckets} buckets cannot cover {self.farthest} frames")


# The network


def _bucket_starts(count: int, farthest: int) -> list[int]:
    """Returns the least distance of each bucket after the first, for one direction.

    Half of the buckets hold one distance, and the rest widen geometrically. The published code
    rounds a logarithm in fp32; a device's `log` may differ, so the host does it once.
    """
    exact = count // 2
    distances = torch.arange(exact, farthest + 2, device="cpu")
    share = torch.log(distances.float() / exact) / math.log(farthest / exact)
    buckets = (exact + share * (count - exact)).long()
    far = torch.searchsorted(buckets, torch.arange(exact, count, device="cpu")) + exact
    return [*range(1, exact), *far.tolist()]


class RelativePositionBias(nn.Module):
    """A learnt value for each head and each bucket of distances."""

    def __init__(self, architecture: WavLmArchitecture) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(architecture.buckets, architecture.heads))
        self.count = architecture.buckets // 2
        self.starts = _bucket_starts(self.count, architecture.farthest)

    def forward(self, slot: Tensor) -> Tensor:
        """Returns (H, 2T - 1) values, for keys from T - 1 frames before a query to T - 1 after."""
        frames = slot.shape[1]
        offset = count_to(2 * frames - 1, slot) - (frames - 1)
        bucket, distance = offset.clamp(0, 1) * self.count, offset.abs()
        for start in self.starts:  # XLA would compare with a Python int in int64
            bucket = bucket + (distance >= distance.new_full((), start))
        with without_autocast(slot):
            return kernels_for(slot).take(self.weight[None], bucket[None])[0].t()


class GatedAttention(SelfAttention):
    def __init__(self, dim: int, heads: int, dropout_rate: float) -> None:
        super().__init__(dim, heads, dropout_rate)
        self.gru_rel_pos_const = nn.Parameter(torch.ones(1, heads, 1, 1))
        self.gru_rel_pos_linear = Linear(dim // heads, 8)

    def bias(self, x: Tensor, query: Tensor, *shared: Tensor) -> GatedBias:
        """Gates the shared bias by a function of the layer's input, not of its queries."""
        parts = self.gru_rel_pos_linear(x.unflatten(2, (self.heads, -1))).float()
        update, reset = F.sigmoid(parts.unflatten(3, (2, 4)).sum(-1)).chunk(2, -1)
        gate = update * (reset * self.gru_rel_pos_const[..., 0] - 1) + 2
        return GatedBias(gate, *shared)

    def random_bias(self, rows: int, frames: int, draw: Callable[..., Tensor]) -> GatedBias:
        return GatedBias(draw(rows, frames, self.heads, 1), draw(2 * frames - 1, self.heads).t())


class GatedLayer(TransformerLayer):
    attention = GatedAttention


class WavLm(Wav2Vec):
    layer = GatedLayer

    def __init__(self, architecture: WavLmArchitecture, regularisation: Regularisation) -> None:
        super().__init__(architecture, regularisation)
        self.rel_attn_embed = RelativePositionBias(architecture)

    def embed(self, features: Tensor, starts: Tensor, lengths: Tensor) -> tuple[Any, ...]:
        x, layout = super().embed(features, starts, lengths)
        return x, layout, self.rel_attn_embed(layout.slot)


# Conversion to and from transformers


class WavLmConverter(Wav2VecConverter):
    model_types, prefixes, kind = ("wavlm",), ("wavlm.",), WavLmArchitecture
    size_keys: Mapping[str, str] = {
        **Wav2VecConverter.size_keys,
        "buckets": "num_buckets",
        "farthest": "max_bucket_distance",
    }

    def config(self) -> dict[str, Any]:
        return {**super().config(), "model_type": "wavlm", "architectures": ["WavLMForCTC"]}

    def names(self) -> NameTable:
        return [("rel_attn_embed", "encoder.layers.0.attention.rel_attn_embed"), *super().names()]
