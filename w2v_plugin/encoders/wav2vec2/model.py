"""wav2vec 2.0's encoder: strided convolutions, a positional convolution and transformer layers.

The parts come in the order in which audio passes them, and `Wav2Vec` at the end runs them. The
weights have fairseq's names. Dimension letters are those of `nn.layout`.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.backends import kernels_for
from w2v_plugin.backends.kernels import compute_type, without_autocast
from w2v_plugin.encoders.encoder import Encoder
from w2v_plugin.encoders.wav2vec2.config import Architecture
from w2v_plugin.nn.layers import (
    ACTIVATIONS,
    ActivatedLinear,
    Layer,
    LayerNorm,
    Linear,
    SelfAttention,
    dropout,
)
from w2v_plugin.nn.layout import Layout, PackedAudio, count_to
from w2v_plugin.nn.regularisation import Regularisation

_EPSILON = 1e-5
_STRETCH = 100  # frames


class Extractor(nn.Module):
    """Maps PackedAudio to (R, T, features). The identities keep the weights at fairseq's names.

    Clips start on a multiple of the hop, so no clip's frame sees another clip's samples, and only
    the group norm needs to know where the clips lie.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.conv_layers = nn.ModuleList()
        self.hop, self.gap = architecture.hop, architecture.gap
        self.width = architecture.feature_dim
        width = 0
        for channels, taps, stride in architecture.conv_layers:
            conv: nn.Conv1d
            norm: nn.Module = nn.Identity()
            if width:
                conv = _FrameConv(width, channels, taps, stride, bias=architecture.conv_bias)
            else:
                conv, norm = _WaveformConv(architecture), _Affine(channels)
            if architecture.extractor_norm == "layer":
                norm = nn.Sequential(nn.Identity(), LayerNorm(channels, _EPSILON))
            nn.init.kaiming_normal_(conv.weight)
            self.conv_layers.append(nn.Sequential(conv, nn.Identity(), norm, nn.GELU()))
            width = channels

    def forward(self, audio: PackedAudio) -> Tensor:
        x = self.conv_layers[0](audio)
        for layer in list(self.conv_layers)[1:]:
            x = layer(x)
        return x

    @torch.no_grad()
    def infer(self, audio: PackedAudio) -> Tensor:
        """Returns the output without a gradient, in the products' type. Unused frames are junk."""
        assert audio.samples is not None
        dtype = compute_type(next(self.parameters()))
        in_stretches = kernels_for(audio.samples).works_in_stretches and audio.sizes is None
        if not in_stretches or torch.compiler.is_compiling():
            return self(audio).to(dtype)
        rows, samples = audio.samples.shape
        features = torch.zeros(rows, samples // self.hop, self.width, dtype=dtype)
        for row, slot in audio.lengths.nonzero().tolist():
            first = int(audio.starts[row, slot])
            end = first + int(audio.lengths[row, slot])
            for start in range(first, end, _STRETCH):
                stop = min(start + _STRETCH, end)
                features[row, start:stop] = self._stretch(audio, row, slot, start, stop)
        return features

    def _stretch(self, audio: PackedAudio, row: int, slot: int, start: int, stop: int) -> Tensor:
        """Returns some frames of one clip. They equal the whole's, as it brings its statistics.

        The first layers hold 6.5 MB for each second of audio, and a short stretch stays in the
        processor's cache.
        """
        assert audio.samples is not None
        samples = audio.samples[row, None, start * self.hop : (stop + self.gap) * self.hop]
        own = slice(row, row + 1), slice(slot, slot + 1)
        mean, root = (None if x is None else x[own] for x in (audio.mean, audio.root))
        clip = PackedAudio(samples, 0 * audio.starts[own], audio.lengths[own], mean, root)
        # The class's own method: a compiled one would compile again for each length.
        return Extractor.forward(self, clip)[0, : stop - start]


class _WaveformConv(nn.Conv1d):
    """The first layer. It runs in fp32: a norm after it would magnify rounding in quiet bands."""

    def __init__(self, architecture: Architecture) -> None:
        channels, taps, stride = architecture.conv_layers[0]
        super().__init__(1, channels, taps, stride, bias=architecture.conv_bias)
        self.hop, self.receptive_field = architecture.hop, architecture.receptive_field
        self.standardises = architecture.extractor_norm == "group"

    def forward(self, audio: PackedAudio) -> Tensor:  # type: ignore[override]
        assert audio.samples is not None
        with without_autocast(audio.samples):
            weight = self.weight[:, 0].float()
            bias = weight.new_zeros(len(weight)) if self.bias is None else self.bias.float()
            samples = F.pad(audio.samples.float(), (0, self.receptive_field - self.hop))
            y = kernels_for(samples).filter(samples, weight, self.stride[0])
            if not self.standardises:
                return y + bias
            mean, variance = self._statistics(audio, y, weight)
            scale = torch.rsqrt(variance + _EPSILON)
            # The bias cancels, but DDP wants every weight to have a part in the result.
            shift = 0 * bias - mean * scale
            if scale.shape[1] == 1:
                return torch.addcmul(shift, y, scale)
            return self._per_clip(audio, y, scale, shift)

    def _statistics(self, audio: PackedAudio, y: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each clip's mean and variance over time, both (R, S, C)."""
        if audio.mean is not None and audio.root is not None:
            mean = (audio.mean.float()[:, :, None] * weight).sum(-1)
            deviations = (audio.root.float()[:, :, None] * weight[..., None]).sum(-2)
            return mean, deviations.square().sum(-1)
        assert audio.sizes is not None
        ends = torch.arange(y.shape[1], device=y.device) * self.stride[0] + self.kernel_size[0]
        inside = (ends <= audio.sizes[:, None])[..., None]
        count = inside.sum(1, keepdim=True).clamp(min=1)
        mean = (y * inside).sum(1, keepdim=True) / count
        return mean, ((y - mean) * inside).square().sum(1, keepdim=True) / count

    def _per_clip(self, audio: PackedAudio, y: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        rows, steps, channels = y.shape
        per_frame = self.hop // self.stride[0]
        frames = -(-steps // per_frame)
        slot = Layout.of(audio.starts, audio.lengths, frames).slot
        y = F.pad(y, (0, 0, 0, frames * per_frame - steps)).view(rows, frames, per_frame, channels)
        take = kernels_for(y).take
        y = torch.addcmul(take(shift, slot)[:, :, None], y, take(scale, slot)[:, :, None])
        return y.flatten(1, 2)[:, :steps]


class _FrameConv(nn.Conv1d):
    def forward(self, x: Tensor) -> Tensor:
        return kernels_for(x).convolve(x, self.weight, self.bias, self.stride[0])


class _Affine(nn.Module):
    """The learnt half of the group norm."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias, x, self.weight).to(compute_type(self.weight))


class PositionalConv(nn.Module):
    """A convolution in which no clip sees its neighbours. A subclass holds the weight."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.dim, self.taps = architecture.dim, architecture.pos_kernel
        self.groups = architecture.pos_groups
        self.spacing = max(self.taps // 2 - architecture.gap, 0)
        self.bias = nn.Parameter(torch.zeros(self.dim))

    def random_weight(self) -> Tensor:
        weight = torch.empty(self.dim, self.dim // self.groups, self.taps)
        return nn.init.normal_(weight, std=math.sqrt(4 / (self.taps * self.dim)))

    def kernel(self) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        """Convolves (R, T, D), which must be zero on unused frames."""
        dtype = compute_type(self.bias)
        kernels, frames = kernels_for(x), x.shape[1]
        place = count_to(frames, layout.slot) + layout.slot * self.spacing
        spaced = frames + (layout.starts.shape[1] - 1) * self.spacing
        padded = kernels.put(x.to(dtype), place + self.taps // 2, spaced + self.taps - 1)
        y = kernels.convolve(padded, self.kernel(), self.bias, groups=self.groups)
        return kernels.take(y, place)


class NormalisedConv(PositionalConv):
    """A positional convolution with weight norm, which is formed during `forward`.

    torch's own leaves XLA for the host, and breaks under ZeRO-3, which has no whole weights outside
    `forward`.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        expected_norm = math.sqrt(4 * self.dim / self.groups / self.taps)  # of a tap's direction
        self.weight_g = nn.Parameter(torch.full((1, 1, self.taps), expected_norm))
        self.weight_v = nn.Parameter(self.random_weight())

    def kernel(self) -> Tensor:
        direction = self.weight_v.float()
        scale = self.weight_g * torch.rsqrt(direction.square().sum((0, 1), keepdim=True))
        return (direction * scale).to(self.bias.dtype)


class TransformerLayer(Layer):
    """Self-attention and a feed-forward block, with the norms before or after each."""

    attention = SelfAttention

    def __init__(self, architecture: Architecture, regularisation: Regularisation) -> None:
        super().__init__()
        self.pre_norm = architecture.pre_norm
        self.regularisation = regularisation
        self.self_attn = self.attention(
            architecture.dim, architecture.heads, regularisation.attention_dropout
        )
        self.self_attn_layer_norm = LayerNorm(architecture.dim, architecture.norm_eps)
        self.fc1 = Linear(architecture.dim, architecture.ffn_dim)
        self.fc2 = ActivatedLinear(
            architecture.ffn_dim,
            architecture.dim,
            ACTIVATIONS[architecture.activation],
            regularisation.activation_dropout,
        )
        self.final_layer_norm = LayerNorm(architecture.dim, architecture.norm_eps)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def forward(
        self, x: Tensor, layout: Layout, keep: Tensor | None = None, *shared: Tensor
    ) -> Tensor:
        """Applies the layer, or returns `x` where `keep` is false."""
        y = self.transform(x, layout, *shared)
        return y if keep is None else torch.where(keep, y, x)

    def transform(self, x: Tensor, layout: Layout, *shared: Tensor) -> Tensor:
        if self.pre_norm:
            y = x + self._attend(self.self_attn_layer_norm(x), layout, *shared)
            return y + self._feed_forward(self.final_layer_norm(y))
        y = self.self_attn_layer_norm(x + self._attend(x, layout, *shared))
        return self.final_layer_norm(y + self._feed_forward(y))

    def _attend(self, x: Tensor, layout: Layout, *shared: Tensor) -> Tensor:
        y = self.self_attn(x, layout, *shared)
        return dropout(y, self.regularisation.dropout, self.training)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return dropout(self.fc2(self.fc1(x)), self.regularisation.dropout, self.training)


class Transformer(nn.Module):
    """Holds the encoder's parts under fairseq's names. `Wav2Vec` runs them."""

    def __init__(
        self,
        architecture: Architecture,
        regularisation: Regularisation,
        positional: type[PositionalConv],
        layer: type[TransformerLayer],
    ) -> None:
        super().__init__()
        self.pos_conv = nn.ModuleList([positional(architecture)])
        layers = (layer(architecture, regularisation) for _ in range(architecture.layers))
        self.layers = nn.ModuleList(layers)
        self.layer_norm = LayerNorm(architecture.dim, architecture.norm_eps)


class Wav2Vec(Encoder):
    """The whole encoder. A family that derives from it replaces `positional` or `layer`."""

    positional: type[PositionalConv] = NormalisedConv
    layer: type[TransformerLayer] = TransformerLayer

    def __init__(self, architecture: Architecture, regularisation: Regularisation) -> None:
        super().__init__(architecture, regularisation)
        width, dim = architecture.feature_dim, architecture.dim
        self.feature_extractor = Extractor(architecture)
        self.post_extract_proj = Linear(width, dim) if architecture.project else nn.Identity()
        self.encoder = Transformer(architecture, regularisation, self.positional, self.layer)
        self.layer_norm: nn.Module = nn.Identity()
        if architecture.feature_norm:
            self.layer_norm = LayerNorm(width, architecture.norm_eps)

    def forward(self, audio: PackedAudio) -> Tensor:
        x = self.run_layers(*self.embed(self._extract(audio), audio.starts, audio.lengths))
        return self.encoder.layer_norm(x) if self.architecture.pre_norm else x

    def _extract(self, audio: PackedAudio) -> Tensor:
        if audio.features is not None:
            return audio.features
        extractor = self.feature_extractor
        # Padded audio comes from other people's loops, which may want a gradient of their own.
        learns = torch.is_grad_enabled() and any(x.requires_grad for x in extractor.parameters())
        if not learns and audio.sizes is None:
            return extractor.infer(audio)
        x, share = extractor(audio), self.regularisation.feature_grad_mult
        return x if share in (0, 1) else x.detach() + share * (x - x.detach())

    def embed(self, features: Tensor, starts: Tensor, lengths: Tensor) -> tuple[Any, ...]:
        """Turns the extractor's output into the arguments of `run_layers`."""
        layout = Layout.of(starts, lengths, features.shape[1])
        x = self.masked(self.post_extract_proj(self.layer_norm(features)), layout)
        x = x + F.gelu(self.encoder.pos_conv[0](x, layout))
        if not self.architecture.pre_norm:
            x = self.encoder.layer_norm(x)
        layout = layout.for_attention(compute_type(x), self.architecture.biased)
        return dropout(x, self.regularisation.dropout, self.training), layout

    def regions(self) -> list[tuple[nn.Module, str]]:
        return [(self.feature_extractor, "forward"), (self, "embed")]

    def extractor_weights(self) -> list[nn.Parameter]:
        return list(self.feature_extractor.parameters())

    def weights_on_top(self) -> list[nn.Parameter]:
        return list(self.encoder.layer_norm.parameters()) if self.architecture.pre_norm else []
