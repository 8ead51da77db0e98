"""wav2vec 2.0 with a CTC output layer, under fairseq's parameter names.

A step has no in-place edit, host read or data-dependent shape. Letters are those of `layout`.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from w2v_plugin.nn.architecture import Architecture
from w2v_plugin.nn.extractor import Extractor
from w2v_plugin.nn.kernels import LayerNorm, Linear, compute_type, dropout
from w2v_plugin.nn.layout import Layout, PackedAudio, take
from w2v_plugin.nn.masking import channel_mask, time_mask
from w2v_plugin.nn.regularisation import Regularisation
from w2v_plugin.nn.transformer import Transformer


class Wav2Vec(nn.Module):
    """The pre-trained part: PackedAudio to (R, T, D)."""

    def __init__(self, architecture: Architecture, regularisation: Regularisation) -> None:
        super().__init__()
        self.architecture, self.regularisation = architecture, regularisation
        width, dim = architecture.feature_dim, architecture.dim
        self.mask_emb = nn.Parameter(torch.rand(dim))
        self.feature_extractor = Extractor(architecture)
        self.post_extract_proj = Linear(width, dim) if architecture.project else nn.Identity()
        self.encoder = Transformer(architecture, regularisation)
        self.layer_norm: nn.Module = nn.Identity()
        if architecture.feature_norm:
            self.layer_norm = LayerNorm(width, architecture.norm_eps)
        # Only a single eager process may set this: a traced graph and other ranks need every layer.
        self.skips_dropped_layers = False

    def forward(self, audio: PackedAudio, features: Tensor | None = None) -> Tensor:
        x = self._extract(audio) if features is None else features
        x, mask = self.embed(x, audio.starts, audio.lengths)
        rate = self.regularisation.layerdrop if self.training else 0.0
        for layer in self.encoder.layers:
            if not rate:
                x = self._run(layer, x, mask)
            elif not self.skips_dropped_layers:
                x = self._run(layer, x, mask, torch.rand((), device=x.device) >= rate)
            elif torch.rand(()) >= rate:
                x = self._run(layer, x, mask)
        return self.encoder.layer_norm(x) if self.architecture.pre_norm else x

    def _extract(self, audio: PackedAudio) -> Tensor:
        x = self.feature_extractor(audio)
        share = self.regularisation.feature_grad_mult
        return x if share in (0, 1) else x.detach() + share * (x - x.detach())

    def embed(self, features: Tensor, starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The first layer's input, and the mask that the layers add to their attention scores."""
        layout = Layout.of(starts, lengths, features.shape[1])
        x = self.post_extract_proj(self.layer_norm(features)).to(self.mask_emb.dtype)
        x = dropout(x, self.regularisation.dropout_input, self.training)
        if self.training:
            x = self._mask(x, layout)
        x = torch.where(layout.used[..., None], x, 0)
        x = x + F.gelu(self.encoder.pos_conv[0](x, layout))
        if not self.architecture.pre_norm:
            x = self.encoder.layer_norm(x)
        mask = torch.where(layout.attention_mask(), 0, -torch.inf).to(compute_type(x))
        return dropout(x, self.regularisation.dropout, self.training), mask

    def _mask(self, x: Tensor, layout: Layout) -> Tensor:
        settings = self.regularisation
        kept = None
        if settings.mask_channel_prob:
            prob, length = settings.mask_channel_prob, settings.mask_channel_length
            kept = take((~channel_mask(layout, x.shape[2], prob, length)).to(x.dtype), layout.slot)
        if kept is not None and settings.mask_channel_before:
            x, kept = x * kept, None
        if settings.mask_prob:
            masked = time_mask(layout, settings.mask_prob, settings.mask_length)
            if settings.mask_dropout:
                masked = masked & (
                    torch.rand(masked.shape, device=x.device) >= settings.mask_dropout
                )
            x = torch.where(masked[..., None], self.mask_emb, x)
        return x if kept is None else (x * kept).to(x.dtype)

    def _run(self, layer: nn.Module, x: Tensor, *rest: Tensor) -> Tensor:
        if not (self.regularisation.checkpoint_activations and x.requires_grad):
            return layer(x, *rest)
        if x.device.type == "xla":  # torch's own would be optimised away, and draw other masks
            from torch_xla.utils.checkpoint import checkpoint as xla_checkpoint

            return xla_checkpoint(layer, x, *rest)
        return checkpoint(layer, x, *rest, use_reentrant=False)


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
        self._compiled = False
        self.freeze(False)

    def freeze(self, frozen: bool) -> None:
        """Train the output layer alone, or else everything that the settings use."""
        settings = self.regularisation
        self.w2v_model.requires_grad_(not frozen)
        self.w2v_model.feature_extractor.requires_grad_(
            not frozen and settings.feature_grad_mult > 0
        )
        self.w2v_model.mask_emb.requires_grad_(not frozen and settings.mask_prob > 0)
        if self._compiled:
            # Dynamo does not notice this change, and would go on with graphs that train nothing.
            torch.compiler.reset()

    def forward(self, audio: PackedAudio, features: Tensor | None = None) -> Tensor:
        """`features`, if given, stand for the extractor's output on `audio`."""
        return self.classify(self.w2v_model(audio.to(self.proj.weight.device), features))

    def classify(self, x: Tensor) -> Tensor:
        return self.proj(dropout(x, self.regularisation.final_dropout, self.training))

    def compile_regions(self) -> None:
        """Compile the network piece by piece, in place.

        The weights keep their names, all layers share one compilation, and the hooks of DDP and
        FSDP stay outside the graphs.
        """
        model, self._compiled = self.w2v_model, True
        regions: list[tuple[Any, str]] = [(layer, "forward") for layer in model.encoder.layers]
        regions += [(model.feature_extractor, "forward"), (model, "embed"), (self, "classify")]
        for owner, name in regions:
            setattr(owner, name, torch.compile(getattr(owner, name), fullgraph=True, dynamic=False))
