"""The strided convolutions that turn samples into frames. Letters are those of `layout`.

Clips start on a multiple of the hop, so no clip's frame sees another clip's samples, and only
the group norm needs to know where the clips lie.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.nn.architecture import Architecture
from w2v_plugin.nn.kernels import LayerNorm, compute_type, convolve
from w2v_plugin.nn.layout import Layout, PackedAudio, take

_EPSILON = 1e-5
_STRETCH = 100  # frames


class _WaveformConv(nn.Conv1d):
    """The first layer. It runs in fp32: a norm after it would magnify rounding in quiet bands."""

    def __init__(self, architecture: Architecture) -> None:
        channels, taps, stride = architecture.conv_layers[0]
        super().__init__(1, channels, taps, stride, bias=architecture.conv_bias)
        self.hop, self.field = architecture.hop, architecture.field
        self.standardises = architecture.extractor_norm == "group"

    def forward(self, audio: PackedAudio) -> Tensor:  # type: ignore[override]
        with torch.autocast(audio.samples.device.type, enabled=False):
            weight = self.weight[:, 0].float()
            bias = weight.new_zeros(len(weight)) if self.bias is None else self.bias.float()
            y = self._filter(F.pad(audio.samples.float(), (0, self.field - self.hop)), weight)
            if not self.standardises:
                return y + bias
            mean, variance = self._statistics(audio, y, weight)
            scale = torch.rsqrt(variance + _EPSILON)
            # The bias cancels, but DDP wants every weight to have a part in the result.
            shift = 0 * bias - mean * scale
            if scale.shape[1] == 1:
                return torch.addcmul(shift, y, scale)
            return self._per_clip(audio, y, scale, shift)

    def _filter(self, samples: Tensor, weight: Tensor) -> Tensor:
        taps, stride = self.kernel_size[0], self.stride[0]
        if samples.device.type != "xla":
            return samples.unfold(1, taps, stride) @ weight.t()
        # XLA has no `unfold`, and a TPU would round a matrix product's operands to bf16.
        span = (samples.shape[1] - taps) // stride * stride + 1
        terms = [samples[:, k : k + span : stride, None] * weight[:, k] for k in range(taps)]
        return sum(terms[1:], terms[0])

    def _statistics(self, audio: PackedAudio, y: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Each clip's mean and variance over time, both (R, S, C)."""
        if audio.mean is not None and audio.spread is not None:
            mean = (audio.mean.float()[:, :, None] * weight).sum(-1)
            deviations = (audio.spread.float()[:, :, None] * weight[..., None]).sum(-2)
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
        y = torch.addcmul(take(shift, slot)[:, :, None], y, take(scale, slot)[:, :, None])
        return y.flatten(1, 2)[:, :steps]


class _FrameConv(nn.Conv1d):
    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.bias, self.stride[0])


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
        self.hop, self.gap = architecture.hop, architecture.gap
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
    def in_stretches(self, clip: PackedAudio, frames: int) -> Tensor:
        """The first (frames, features) of a batch of one clip with its moments, for a CPU.

        The first layers hold 6.5 MB for each second of audio, and a short stretch stays in the
        processor's cache. The result is the same, as the clip brings its statistics.
        """
        stretches = []
        for start in range(0, frames, _STRETCH):
            count = min(_STRETCH, frames - start)
            samples = clip.samples[:, start * self.hop : (start + count + self.gap) * self.hop]
            # The class's own method: a compiled one would compile again for each length.
            stretches.append(Extractor.forward(self, clip._replace(samples=samples))[0, :count])
        return torch.cat(stretches)
