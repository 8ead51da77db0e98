"""What every family's encoder does: mask its input, and run its layers with LayerDrop.

A step has no in-place edit, host read or data-dependent shape. Letters are those of `nn.layout`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from w2v_plugin.backends import Kernels, kernels_for
from w2v_plugin.nn.layers import dropout
from w2v_plugin.nn.layout import Layout, PackedAudio
from w2v_plugin.nn.masking import channel_mask, time_mask
from w2v_plugin.nn.regularisation import Regularisation


class Encoder(nn.Module):
    """The pre-trained part: PackedAudio to (R, T, D). Its layers are `encoder.layers`."""

    encoder: Any
    feature_extractor: Any  # if the architecture has one

    def __init__(self, architecture: Any, regularisation: Regularisation) -> None:
        super().__init__()
        self.architecture, self.regularisation = architecture, regularisation
        self.mask_emb = nn.Parameter(torch.empty(architecture.dim).uniform_())
        # Only a single eager process may set this: a traced graph and other ranks need every layer.
        self.skips_dropped_layers = False
        # On XLA: one loop, which compiles faster, and not a copy of the layer for each, which runs
        # faster. Set it before the step is prepared.
        self.rolls_layers = True

    def forward(self, audio: PackedAudio) -> Tensor:
        raise NotImplementedError

    def regions(self) -> list[tuple[nn.Module, str]]:
        """The methods that hold the computation outside the layers."""
        raise NotImplementedError

    def extractor_weights(self) -> list[nn.Parameter]:
        return []

    def weights_on_top(self) -> list[nn.Parameter]:
        """The pre-trained weights that act after the last layer."""
        return []

    def output_adapter_weights(self) -> list[nn.Parameter]:
        """Those of an adapter between the layers and the output layer."""
        return []

    def bottleneck_weights(self) -> list[nn.Parameter]:
        """Those of adapters inside the layers."""
        return []

    def run_layers(self, x: Tensor, layout: Layout, *shared: Tensor) -> Tensor:
        """`shared` goes to every layer, apart from `layout` so that it can have a gradient."""
        run = (kernels_for(x) if self.rolls_layers else Kernels()).run_layers
        layers, frozen = list(self.encoder.layers), self.regularisation.freeze_layers
        # Compiled layers share graphs, and Dynamo tells a frozen one only by this mode.
        with torch.set_grad_enabled(x.requires_grad and torch.is_grad_enabled()):
            x = run(self._run_layer, layers[:frozen], x, layout, *shared)
        return run(self._run_layer, layers[frozen:], x, layout, *shared)

    def _run_layer(self, layer: nn.Module, x: Tensor, layout: Layout, *shared: Tensor) -> Tensor:
        """One layer with LayerDrop."""
        rate, keep = self.regularisation.layerdrop if self.training else 0.0, None
        if rate and not self.skips_dropped_layers:
            keep = kernels_for(x).uniform((), x.device) >= rate
        elif rate and torch.rand(()) < rate:
            return x
        return layer(x, layout, keep, *shared)

    def masked(self, x: Tensor, layout: Layout) -> Tensor:
        """The projected features after dropout and SpecAugment, with zeros on unused frames."""
        x = dropout(x.to(self.mask_emb.dtype), self.regularisation.dropout_input, self.training)
        if self.training:
            x = self._mask(x, layout)
        return torch.where(layout.used[..., None], x, 0)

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
