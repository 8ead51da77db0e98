"""The strided convolutions that turn samples into frames. Letters are those of `nn.layout`.

Clips start on a multiple of the hop, so no clip's frame sees another clip's samples, and only
the group norm needs to know where the clips lie.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.backends import kernels_for
from w2v_plugin.backends.kernels import compute_type, without_autocast
from w2v_plugin.encoders.wav2vec2.config import Architecture
from w2v_plugin.nn.layers import LayerNorm
from w2v_plugin.nn.layout import Layout, PackedAudio

_EPSILON = 1e-5
_STRETCH = 100  # frames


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
        """Each clip's mean and variance over time, both (R, S, C)."""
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


class Extractor(nn.Module):
    """PackedAudio to (R, T, features). The identities keep the weights at fairseq's names."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.conv_layers = nn.ModuleList()
        self.hop, self.gap, self.width = (
            architecture.hop,
            architecture.gap,
            architecture.feature_dim,
        )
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
        """The output without a gradient, in the products' type. Unused frames are arbitrary."""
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
        """Some frames of one clip. They are those of the whole, as the clip brings its statistics.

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
