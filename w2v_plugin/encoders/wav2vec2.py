"""wav2vec 2.0, XLSR, XLS-R, pre-trained MMS and HuBERT.

Strided convolutions feed a positional convolution and transformer layers. The parts come in that
order, and `Wav2Vec` runs them. The weights have fairseq's names, and the sizes are in
`architecture.Wav2VecArchitecture`. Dimension letters are those of `nn.layout`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.backends import kernels_for
from w2v_plugin.backends.kernels import compute_type, without_autocast
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.encoders.conversion import Converter, ForeignConfig, NameTable
from w2v_plugin.encoders.encoder import Encoder
from w2v_plugin.nn.layers import ActivatedLinear, Layer, LayerNorm, Linear, SelfAttention, dropout
from w2v_plugin.nn.layout import Layout, PackedAudio, count_to
from w2v_plugin.nn.regularisation import Regularisation

EPSILON = 1e-5
_STRETCH = 100  # frames
_CONVOLUTION_KEYS = "conv_dim", "conv_kernel", "conv_stride"
LAYER_NAMES = (  # after the layer's own name
    ("self_attn", "attention"),
    ("self_attn_layer_norm", "layer_norm"),
    ("fc1", "feed_forward.intermediate_dense"),
    ("fc2", "feed_forward.output_dense"),
    ("final_layer_norm", "final_layer_norm"),
)


# The network


class Extractor(nn.Module):
    """Maps PackedAudio to (R, T, features). The identities keep the weights at fairseq's names.

    Clips start on a multiple of the hop, so no clip's frame sees another clip's samples, and only
    the group norm needs to know where the clips lie.
    """

    def __init__(self, architecture: Wav2VecArchitecture) -> None:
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
                norm = nn.Sequential(nn.Identity(), LayerNorm(channels, EPSILON))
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

    def __init__(self, architecture: Wav2VecArchitecture) -> None:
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
            scale = torch.rsqrt(variance + EPSILON)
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
        """Scales and shifts each step of `y` by the (R, S, C) values of its clip."""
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

    def __init__(self, architecture: Wav2VecArchitecture) -> None:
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

    def __init__(self, architecture: Wav2VecArchitecture) -> None:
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

    attention: Callable[[int, int, float], SelfAttention] = SelfAttention

    def __init__(self, sizes: Wav2VecArchitecture, settings: Regularisation) -> None:
        super().__init__()
        dim, ffn_dim = sizes.dim, sizes.ffn_dim
        self.pre_norm, self.regularisation = sizes.pre_norm, settings
        self.self_attn = self.attention(dim, sizes.heads, settings.attention_dropout)
        self.self_attn_layer_norm = LayerNorm(dim, sizes.norm_eps)
        self.fc1 = Linear(dim, ffn_dim)
        self.fc2 = ActivatedLinear(ffn_dim, dim, sizes.activation, settings.activation_dropout)
        self.final_layer_norm = LayerNorm(dim, sizes.norm_eps)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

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


class Wav2Vec(Encoder):
    """The whole encoder. A family that derives from it replaces `positional` or `layer`."""

    positional: type[PositionalConv] = NormalisedConv
    layer: type[TransformerLayer] = TransformerLayer

    def __init__(self, architecture: Wav2VecArchitecture, regularisation: Regularisation) -> None:
        super().__init__(architecture, regularisation)
        width, dim = architecture.feature_dim, architecture.dim
        self.feature_extractor = Extractor(architecture)
        self.post_extract_proj = Linear(width, dim) if architecture.project else nn.Identity()
        self.encoder = nn.ModuleDict()  # only for fairseq's names
        self.encoder.pos_conv = nn.ModuleList([self.positional(architecture)])
        layers = (self.layer(architecture, regularisation) for _ in range(architecture.layers))
        self.encoder.layers = nn.ModuleList(layers)
        self.encoder.layer_norm = LayerNorm(dim, architecture.norm_eps)
        self.layer_norm: nn.Module = nn.Identity()
        if architecture.feature_norm:
            self.layer_norm = LayerNorm(width, architecture.norm_eps)

    def forward(self, audio: PackedAudio) -> Tensor:
        x = self.run_layers(*self.embed(self._extract(audio), audio.starts, audio.lengths))
        return self.encoder.layer_norm(x) if self.architecture.pre_norm else x

    def _extract(self, audio: PackedAudio) -> Tensor:
        """Returns the extractor's output, with its gradient scaled by `feature_grad_mult`."""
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


# Conversion to and from transformers


class Wav2VecConverter(Converter):
    """For `Wav2Vec2ForCTC` and `HubertForCTC`."""

    model_types: tuple[str, ...] = "wav2vec2", "hubert"
    prefixes: tuple[str, ...] = "wav2vec2.", "hubert."
    kind: type[Wav2VecArchitecture] = Wav2VecArchitecture
    size_keys: Mapping[str, str] = {
        **Converter.size_keys,
        "pos_kernel": "num_conv_pos_embeddings",
        "pos_groups": "num_conv_pos_embedding_groups",
    }

    @classmethod
    def read(cls, config: ForeignConfig) -> Wav2VecArchitecture:
        config.require(add_adapter=False, conv_pos_batch_norm=False, feat_extract_activation="gelu")
        hubert = config.get("model_type", "") == "hubert"
        return config.architecture(
            cls.kind,
            **cls.read_sizes(config),
            extractor_norm=config.get("feat_extract_norm", "group"),
            feature_norm=not hubert or config.get("feat_proj_layer_norm", True),
            pre_norm=config.get("do_stable_layer_norm", False),
        )

    @classmethod
    def read_sizes(cls, config: ForeignConfig) -> dict[str, Any]:
        """Adds the extractor's convolutions, which transformers lists by column."""
        sizes, usual = super().read_sizes(config), zip(*cls.kind.conv_layers, strict=True)
        columns = list(map(config.sizes, _CONVOLUTION_KEYS, map(list, usual)))
        if len({len(column) for column in columns}) > 1:
            raise config.wrong("conv_dim", "as long as conv_kernel and conv_stride")
        sizes["conv_layers"] = tuple(zip(*columns, strict=True))
        return sizes | {"conv_bias": config.get("conv_bias", cls.kind.conv_bias)}

    def write_sizes(self) -> dict[str, Any]:
        columns = zip(*self.architecture.conv_layers, strict=True)
        sizes = super().write_sizes() | dict(zip(_CONVOLUTION_KEYS, columns, strict=True))
        return sizes | {"conv_bias": self.architecture.conv_bias}

    @property
    def prefix(self) -> str:
        """HuBERT's for a network without the norm after the extractor, which only it can lack."""
        return self.prefixes[0] if self.architecture.feature_norm else "hubert."

    def config(self) -> dict[str, Any]:
        sizes = self.architecture
        kind: dict[str, Any] = {"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForCTC"]}
        if not sizes.feature_norm:
            kind.update(model_type="hubert", architectures=["HubertForCTC"])
            kind.update(feat_proj_layer_norm=False)
        return {
            **kind,
            **self.write_sizes(),
            "feat_extract_norm": sizes.extractor_norm,
            "do_stable_layer_norm": sizes.pre_norm,
        }

    def feature_extractor(self, normalize: bool) -> dict[str, Any]:
        return {
            "feature_extractor_type": "Wav2Vec2FeatureExtractor",
            "feature_size": 1,
            "do_normalize": normalize,
            "padding_value": 0.0,
            "return_attention_mask": self.architecture.extractor_norm == "layer",
        }

    def their_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.architecture.project:  # transformers always projects
            dim, name = self.architecture.dim, "w2v_model.post_extract_proj."
            weights = weights | {name + "weight": torch.eye(dim), name + "bias": torch.zeros(dim)}
        return super().their_weights(weights)

    def names(self) -> NameTable:
        conv, layer = "feature_extractor.conv_layers.{}.", "encoder.layers.{}."
        norm = "2" if self.architecture.extractor_norm == "group" else "2.1"
        return [
            (conv + "0", conv + "conv"),
            (conv + norm, conv + "layer_norm"),
            ("layer_norm", "feature_projection.layer_norm"),
            ("post_extract_proj", "feature_projection.projection"),
            ("mask_emb", "masked_spec_embed"),
            ("encoder.pos_conv.0", "encoder.pos_conv_embed.conv"),
            ("encoder.layer_norm", "encoder.layer_norm"),
            *((layer + ours, layer + theirs) for ours, theirs in LAYER_NAMES),
        ]
