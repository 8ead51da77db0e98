"""Any family's encoder with a CTC output layer, and what is applied to that from outside.

Freezing, activation checkpointing and compiling all work in place, and keep the weights' names.
Letters are those of `nn.layout`.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.encoders.families import FAMILIES
from w2v_plugin.errors import InputError
from w2v_plugin.nn.layers import Layer, dropout
from w2v_plugin.nn.layout import PackedAudio
from w2v_plugin.nn.regularisation import Regularisation

logger = logging.getLogger(__name__)


class CtcNetwork(nn.Module):
    """Maps PackedAudio to (R, T, symbols) logits. A clip's logits depend on that clip alone."""

    def __init__(
        self,
        architecture: BaseArchitecture,
        symbols: int,
        regularisation: Regularisation | None = None,
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.regularisation = regularisation or Regularisation()
        self.w2v_model = FAMILIES[architecture.family].encoder(architecture, self.regularisation)
        self.proj = self.w2v_model.output_kind(architecture.dim, symbols)
        nn.init.xavier_uniform_(self.proj.weight)
        nn.init.zeros_(self.proj.bias)
        self.w2v_model.use_output_layer(self.proj)
        self._check_settings()
        trained = set(self.trained_weights(frozen=False))
        for weight in self.parameters():
            weight.requires_grad_(weight in trained)

    def forward(self, audio: PackedAudio) -> Tensor:
        return self.classify(self.w2v_model(audio.to(self.proj.weight.device)))

    def classify(self, x: Tensor) -> Tensor:
        """Returns the logits for the encoder's output."""
        return self.proj(dropout(x, self.regularisation.final_dropout, self.training))

    def on_padded(self, source: Tensor, padding_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns logits (batch, frames, symbols) and each clip's frames, for padded audio."""
        hop, field = self.architecture.hop, self.architecture.receptive_field
        audio = PackedAudio.from_padded(source, padding_mask, hop, field)
        return self(audio)[:, : (source.shape[1] - field) // hop + 1], audio.lengths[:, 0]

    # The parts that freezing, compiling, sharding and the optimizer work on.

    @property
    def layers(self) -> nn.ModuleList:
        return self.w2v_model.encoder.layers

    def regions(self) -> list[tuple[nn.Module, str]]:
        """Returns the methods that between them hold the whole computation."""
        layers = [(layer, "forward") for layer in self.layers]
        return [*layers, *self.w2v_model.regions(), (self, "classify")]

    def backward_order(self) -> list[Tensor]:
        """Returns all weights, in about the order in which the backward pass reaches them."""
        on_top = [*self.w2v_model.weights_on_top(), *self.trained_weights(frozen=True)]
        upwards = [*self.layers.parameters(), *on_top]
        return list(dict.fromkeys([*reversed(upwards), *self.parameters()]))

    @property
    def adapters_only(self) -> bool:
        wanted = self.regularisation.adapters_only
        return bool(self.w2v_model.bottleneck_weights()) if wanted is None else wanted

    def new_weights(self) -> list[nn.Parameter]:
        """Returns the weights that pre-training does not make: the output layer's and adapters'."""
        return [*self.trained_weights(frozen=True), *self.w2v_model.bottleneck_weights()]

    def trained_weights(self, frozen: bool) -> list[nn.Parameter]:
        """Returns the weights to train: while the encoder is `frozen`, only those after it."""
        encoder, settings = self.w2v_model, self.regularisation
        after = [*encoder.output_adapter_weights(), *self.proj.parameters()]
        if frozen:
            return after
        trained = set(self.new_weights() if self.adapters_only else self.parameters())
        trained -= {x for part in self.modules() for x in getattr(part, "statistics", ())}
        if not settings.feature_grad_mult:
            trained -= set(encoder.extractor_weights())
        if not settings.mask_prob:
            trained.discard(encoder.mask_emb)
        if settings.freeze_layers:  # with all that lies beneath, or the backward pass would remain
            upper = self.layers[settings.freeze_layers :].parameters()
            trained &= {*upper, *encoder.weights_on_top(), *after}
        return [weight for weight in self.parameters() if weight in trained]

    def _check_settings(self) -> None:
        settings, title = self.regularisation, FAMILIES[self.architecture.family].title
        frozen, layers = settings.freeze_layers, len(self.layers)
        if frozen > layers:
            raise InputError(
                f"freeze_layers={frozen}, but the model has {layers} layers. Lower it."
            )
        if settings.adapters_only and len(self.new_weights()) == len([*self.proj.parameters()]):
            raise InputError(
                "model.adapters_only needs a model with adapters. Add them with new_adapters or, "
                "for w2v-BERT, add_adapter; or leave the setting out."
            )
        if frozen and self.w2v_model.bottleneck_weights():
            if self.adapters_only and frozen == layers:
                raise InputError(
                    f"freeze_layers={frozen} freezes every adapter, and only adapters are trained. "
                    "Leave it out: the encoder is frozen already."
                )
            logger.info("The adapters of the %d frozen layers are frozen too.", frozen)
        if settings.conv_dropout and self.architecture.has_extractor:
            raise InputError(
                f"conv_dropout={settings.conv_dropout} is for Conformers, not {title}. Set it to 0."
            )
        for conflict, cause in (
            (not self.architecture.has_extractor, f"{title} has none"),
            (frozen, "freeze_layers freezes it"),
            (self.adapters_only, "adapters_only freezes it"),
        ):
            if conflict and settings.feature_grad_mult:
                raise InputError(
                    f"feature_grad_mult={settings.feature_grad_mult} would train the extractor, "
                    f"and {cause}. Set it to 0."
                )


def checkpoint_layers(layers: Iterable[nn.Module]) -> None:
    """Makes each layer keep only its input, and run again in the backward pass."""
    for layer in layers:
        assert isinstance(layer, Layer)
        layer.recomputed = True


def compile_regions(regions: Iterable[tuple[Any, str]]) -> None:
    """Compiles each (module, method). Layers of one class share a compilation.

    The hooks of DDP and FSDP, and checkpointing, stay outside the graphs.
    """
    # Or Dynamo would miss an unfreeze, and go on with graphs that train nothing.
    torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False
    # It would cut graphs at DDP's buckets. The sums overlap with the backward pass between regions.
    torch._dynamo.config.optimize_ddp = False
    for owner, name in regions:
        setattr(owner, name, torch.compile(getattr(owner, name), fullgraph=True, dynamic=False))


def uncompile_regions(regions: Iterable[tuple[Any, str]]) -> None:
    for owner, name in regions:
        setattr(owner, name, getattr(owner, name).__wrapped__)
