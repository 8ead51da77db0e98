"""wav2vec 2.0's encoder, under fairseq's parameter names. Letters are those of `nn.layout`."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.backends.kernels import compute_type
from w2v_plugin.encoders.encoder import Encoder
from w2v_plugin.encoders.wav2vec2.config import Architecture
from w2v_plugin.encoders.wav2vec2.extractor import Extractor
from w2v_plugin.encoders.wav2vec2.transformer import (
    NormalisedConv,
    PositionalConv,
    Transformer,
    TransformerLayer,
)
from w2v_plugin.nn.layers import LayerNorm, Linear, dropout
from w2v_plugin.nn.layout import Layout, PackedAudio
from w2v_plugin.nn.regularisation import Regularisation


class Wav2Vec(Encoder):
    """The families that derive from it replace one of these parts."""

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
        """The arguments of `run_layers`."""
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
