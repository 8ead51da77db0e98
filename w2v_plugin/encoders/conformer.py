"""The Conformer layer with batch norm, and its conversion, which Parakeet and Granite share.

Batch norm always uses the published model's statistics, and learns only its gain and bias. A
batch's own statistics would make a clip's logits depend on its neighbours, on how an update is cut
into batches, and on the number of devices. They are also noisy in a batch of a few clips, and
running ones drift to the new speech, which forgets the old.

Dimension letters are those of `nn.layout`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.backends import kernels_for
from w2v_plugin.backends.biases import BandBias
from w2v_plugin.backends.kernels import compute_type
from w2v_plugin.encoders.conversion import Converter, ForeignConfig, NameTable
from w2v_plugin.encoders.log_mel import FFT, HOP, RATE, WINDOW, MelArchitecture
from w2v_plugin.errors import InputError
from w2v_plugin.nn.layers import (
    ActivatedLinear,
    FixedBatchNorm,
    Layer,
    LayerNorm,
    Linear,
    SelfAttention,
    dropout,
)
from w2v_plugin.nn.layout import Layout
from w2v_plugin.nn.regularisation import Regularisation

_BATCH_COUNT = "num_batches_tracked"


@dataclass(frozen=True, kw_only=True)
class ConformerArchitecture(MelArchitecture):
    """What both families have: 12.5 frames a second, and a convolution in each layer."""

    biased: ClassVar[bool] = True
    needs_pieces: ClassVar[bool] = True

    dim: int = 1024
    ffn_dim: int = 4096
    heads: int = 8
    activation: str = "silu"
    taps: int = 9  # of the depthwise convolution
    expansion: int = 1  # its channels, over the encoder's width

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.taps % 2:
            raise InputError(f"the convolution's {self.taps} taps must be an odd number")

    @property
    def hop(self) -> int:
        return 8 * HOP

    @property
    def steps(self) -> int:
        return 4

    @property
    def layer_weights(self) -> int:
        return self.dim * ((4 + 3 * self.expansion) * self.dim + 4 * self.ffn_dim)


class ConformerLayer(Layer):
    """Half a feed-forward block, attention, a convolution, and the other half.

    One that `halves` the frame rate does so in its convolution. Clips then start on even frames.
    """

    def __init__(
        self,
        sizes: ConformerArchitecture,
        settings: Regularisation,
        attention: SelfAttention,
        conv_bias: bool,
        halves: bool = False,
    ) -> None:
        super().__init__()
        self.p, self.halves = settings.dropout, halves
        self.norm_feed_forward1 = LayerNorm(sizes.dim, sizes.norm_eps)
        self.feed_forward1 = _FeedForward(sizes, settings)
        self.norm_self_att, self.self_attn = LayerNorm(sizes.dim, sizes.norm_eps), attention
        self.norm_conv = LayerNorm(sizes.dim, sizes.norm_eps)
        self.conv = _Convolution(sizes, settings.conv_dropout, conv_bias, stride=1 + halves)
        self.norm_feed_forward2 = LayerNorm(sizes.dim, sizes.norm_eps)
        self.feed_forward2 = _FeedForward(sizes, settings)
        self.norm_out = LayerNorm(sizes.dim, sizes.norm_eps)

    def transform(self, x: Tensor, layout: Layout, *shared: Tensor) -> Tensor:
        x = x + 0.5 * self.feed_forward1(self.norm_feed_forward1(x))
        attended = self.self_attn(self.norm_self_att(x), layout, *shared)
        x = x + dropout(attended, self.p, self.training)
        residual = x.unflatten(1, (-1, 2)).mean(2) if self.halves else x
        x = residual + self.conv(self.norm_conv(x), layout)
        return self.norm_out(x + 0.5 * self.feed_forward2(self.norm_feed_forward2(x)))


class _FeedForward(nn.Module):
    def __init__(self, sizes: ConformerArchitecture, settings: Regularisation) -> None:
        super().__init__()
        self.p, inner = settings.dropout, settings.activation_dropout
        self.linear1 = Linear(sizes.dim, sizes.ffn_dim)
        self.linear2 = ActivatedLinear(sizes.ffn_dim, sizes.dim, sizes.activation, inner)

    def forward(self, x: Tensor) -> Tensor:
        return dropout(self.linear2(self.linear1(x)), self.p, self.training)


class _Convolution(nn.Module):
    def __init__(self, sizes: ConformerArchitecture, p: float, bias: bool, stride: int) -> None:
        super().__init__()
        self.p, self.stride, channels = p, stride, sizes.expansion * sizes.dim
        self.pointwise1 = Linear(sizes.dim, 2 * channels)
        self.depthwise_conv = _Depthwise(channels, channels, sizes.taps, groups=channels, bias=bias)
        self.norm = FixedBatchNorm(channels)
        self.pointwise2 = ActivatedLinear(channels, sizes.dim, sizes.activation, 0.0)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        values, gates = self.pointwise1(x).chunk(2, -1)
        filtered = self.depthwise_conv(values * gates.sigmoid(), layout)
        if self.stride > 1:
            filtered = filtered.unflatten(1, (-1, self.stride))[:, :, 0]
        normalised = self.norm(filtered).to(compute_type(x))
        return dropout(self.pointwise2(normalised), self.p, self.training)


class _Depthwise(nn.Conv1d):
    def forward(self, x: Tensor, layout: Layout) -> Tensor:  # type: ignore[override]
        x, slots = torch.where(layout.used[..., None], x, 0), layout.starts.shape[1]
        ahead = self.kernel_size[0] // 2
        y = kernels_for(x).depthwise_by_clip(x, self.weight, layout.slot, slots, ahead)
        return y if self.bias is None else y + self.bias


class DistanceAttention(SelfAttention):
    """Attention with a score for every distance at which a query can see a key."""

    def reach(self, frames: int) -> int:
        """Returns the greatest such distance in a row of so many frames."""
        return frames - 1

    def random_bias(self, rows: int, frames: int, draw: Callable[..., Tensor]) -> BandBias:
        reach = self.reach(frames)
        scores = F.pad(draw(rows, frames, self.heads, 2 * reach), (1, 0))
        return BandBias(scores.to(compute_type(scores)), reach)


class ConformerConverter(Converter):
    """What the two families' files share. The sizes are in config.json's `encoder_config`."""

    prefixes, head, alphabet_file = ("encoder.",), "ctc_head", "tokenizer.json"
    has_mask_embedding = False
    size_keys: Mapping[str, str] = {
        **Converter.size_keys,
        "taps": "conv_kernel_size",
        "bands": "num_mel_bins",
    }
    pointwise: str  # their name for the convolution block's two linear layers, less the number

    @classmethod
    def encoder_config(cls, config: ForeignConfig) -> tuple[ForeignConfig, dict[str, Any]]:
        """Returns that part of config.json, and the sizes that both families read from it."""
        config = ForeignConfig(config.get("encoder_config", {}), config.where)
        sizes = cls.read_sizes(config)
        config.require(
            attention_bias=True,
            num_key_value_heads=sizes["heads"],
            head_dim=sizes["dim"] // sizes["heads"],
        )
        return config, sizes | {"norm_eps": cls.kind.norm_eps}

    def write_sizes(self) -> dict[str, Any]:
        sizes = super().write_sizes() | {"num_key_value_heads": self.architecture.heads}
        del sizes["layer_norm_eps"]  # it is fixed there
        return sizes

    def front_end(self) -> dict[str, Any]:
        """Returns the feature extractor's settings that ours is written for."""
        return {"sampling_rate": RATE, "n_fft": FFT, "win_length": WINDOW, "hop_length": HOP}

    def read_normalize(self, audio: ForeignConfig) -> bool:
        audio.require(**self.front_end())
        return False

    def names(self) -> NameTable:
        ours, theirs = "encoder.layers.{}", "layers.{}"
        return [
            (f"{ours}.self_attn.out_proj", f"{theirs}.self_attn.o_proj"),
            *((f"{ours}.conv.pointwise{n}", f"{theirs}.conv.{self.pointwise}{n}") for n in (1, 2)),
            (ours, theirs),
        ]

    def our_weights(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        return super().our_weights({k: x for k, x in weights.items() if _BATCH_COUNT not in k})

    def their_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        renamed = super().their_weights(weights)
        norms = [x.removesuffix("running_var") for x in renamed if x.endswith("running_var")]
        return renamed | {norm + _BATCH_COUNT: torch.tensor(0) for norm in norms}
