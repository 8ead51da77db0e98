"""wav2vec 2.0 with a CTC output layer, under fairseq's parameter names.

A step has no in-place edit, host read or data-dependent shape. Letters are those of `nn.layout`.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.backends import kernels_for
from w2v_plugin.backends.kernels import compute_type
from w2v_plugin.encoders.wav2vec2.config import Architecture
from w2v_plugin.encoders.wav2vec2.extractor import Extractor
from w2v_plugin.encoders.wav2vec2.transformer import Transformer
from w2v_plugin.nn.layers import LayerNorm, Linear, dropout
from w2v_plugin.nn.layout import Layout, PackedAudio
from w2v_plugin.nn.masking import channel_mask, time_mask
from w2v_plugin.nn.regularisation import Regularisation
from w2v_plugin.nn.transforms import train_only


class Wav2Vec(nn.Module):
    """The pre-trained part: PackedAudio to (R, T, D)."""

    def __init__(self, architecture: Architecture, regularisation: Regularisation) -> None:
        super().__init__()
        self.architecture, self.regularisation = architecture, regularisation
        width, dim = architecture.feature_dim, architecture.dim
        self.mask_emb = nn.Parameter(torch.empty(dim).uniform_())
        self.feature_extractor = Extractor(architecture)
        self.post_extract_proj = Linear(width, dim) if architecture.project else nn.Identity()
        self.encoder = Transformer(architecture, regularisation)
        self.layer_norm: nn.Module = nn.Identity()
        if architecture.feature_norm:
            self.layer_norm = LayerNorm(width, architecture.norm_eps)
        # Only a single eager process may set this: a traced graph and other ranks need every layer.
        self.skips_dropped_layers = False

    def forward(self, audio: PackedAudio) -> Tensor:
        x, layout = self.embed(self._extract(audio), audio.starts, audio.lengths)
        rate = self.regularisation.layerdrop if self.training else 0.0
        for layer in self.encoder.layers:
            if not rate:
                x = layer(x, layout)
            elif not self.skips_dropped_layers:
                x = layer(x, layout, kernels_for(x).uniform((), x.device) >= rate)
            elif torch.rand(()) >= rate:
                x = layer(x, layout)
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

    def embed(self, features: Tensor, starts: Tensor, lengths: Tensor) -> tuple[Tensor, Layout]:
        """The first layer's input, and the layout that the layers take."""
        layout = Layout.of(starts, lengths, features.shape[1])
        x = self.post_extract_proj(self.layer_norm(features)).to(self.mask_emb.dtype)
        x = dropout(x, self.regularisation.dropout_input, self.training)
        if self.training:
            x = self._mask(x, layout)
        x = torch.where(layout.used[..., None], x, 0)
        x = x + F.gelu(self.encoder.pos_conv[0](x, layout))
        if not self.architecture.pre_norm:
            x = self.encoder.layer_norm(x)
        layout = layout.for_attention(compute_type(x))
        return dropout(x, self.regularisation.dropout, self.training), layout

    def _mask(self, x: Tensor, layout: Layout) -> Tensor:
        settings, kernels = self.regularisation, kernels_for(x)
        kept = None
        if settings.mask_channel_prob:
            prob, length = settings.mask_channel_prob, settings.mask_channel_length
            kept = (~channel_mask(layout, x.shape[2], prob, length)).to(x.dtype)
            kept = kernels.take(kept, layout.slot)
        if kept is not None and settings.mask_channel_before:
            x, kept = x * kept, None
        if settings.mask_prob:
            masked = time_mask(layout, settings.mask_prob, settings.mask_length)
            if settings.mask_dropout:
                masked = masked & (kernels.uniform(masked.shape, x.device) >= settings.mask_dropout)
            x = torch.where(masked[..., None], self.mask_emb, x)
        return x if kept is None else (x * kept).to(x.dtype)


class CtcNetwork(nn.Module):
    """PackedAudio to (R, T, symbols) logits. A clip's logits depend on that clip alone."""

    def __init__(
        self, architecture: Architecture, symbols: int, regularisation: Regularisation | None = None
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.regularisation = regularisation or Regularisation()
        self.w2v_model = Wav2Vec(architecture, self.regularisation)
        self.proj = Linear(architecture.dim, symbols)
        nn.init.xavier_uniform_(self.proj.weight)
        nn.init.zeros_(self.proj.bias)
        train_only(self, self.trained_weights(frozen=False))

    def forward(self, audio: PackedAudio) -> Tensor:
        return self.classify(self.w2v_model(audio.to(self.proj.weight.device)))

    def classify(self, x: Tensor) -> Tensor:
        return self.proj(dropout(x, self.regularisation.final_dropout, self.training))

    def on_padded(self, source: Tensor, padding_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Logits (batch, frames, symbols) and each clip's frames, for (batch, samples) audio."""
        hop, field = self.architecture.hop, self.architecture.receptive_field
        audio = PackedAudio.from_padded(source, padding_mask, hop, field)
        return self(audio)[:, : (source.shape[1] - field) // hop + 1], audio.lengths[:, 0]

    # The parts that `nn.transforms`, sharding and the feature cache work on.

    @property
    def extractor(self) -> Extractor:
        return self.w2v_model.feature_extractor

    @property
    def layers(self) -> nn.ModuleList:
        return self.w2v_model.encoder.layers

    def regions(self) -> list[tuple[nn.Module, str]]:
        """The methods that between them hold the whole computation."""
        outer = [(self.extractor, "forward"), (self.w2v_model, "embed"), (self, "classify")]
        return [*((layer, "forward") for layer in self.layers), *outer]

    def trained_weights(self, frozen: bool) -> list[nn.Parameter]:
        """The output layer's while the encoder is frozen, and else all that the settings use."""
        if frozen:
            return list(self.proj.parameters())
        idle = set() if self.regularisation.feature_grad_mult else set(self.extractor.parameters())
        if not self.regularisation.mask_prob:
            idle.add(self.w2v_model.mask_emb)
        return [weight for weight in self.parameters() if weight not in idle]
