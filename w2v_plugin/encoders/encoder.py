"""What every family's encoder does: mask its input, and run its layers with LayerDrop.

SpecAugment's spans are drawn on the device, for each clip on its own. As in fairseq, a sequence of
n positions gets `prob * n / length` spans, rounded at random. Their starts are distinct and drawn
from the first `n - length` positions; spans may overlap.

A step has no in-place edit, host read or data-dependent shape. Letters are those of `nn.layout`.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.backends import Kernels, kernels_for
from w2v_plugin.errors import InputError
from w2v_plugin.nn.layers import Linear, dropout
from w2v_plugin.nn.layout import Layout, PackedAudio, count_to
from w2v_plugin.nn.regularisation import Regularisation

_FEWEST_TIME_SPANS = 2


class Encoder(nn.Module):
    """The pre-trained part: PackedAudio to (R, T, D). Its layers are `encoder.layers`."""

    encoder: Any
    feature_extractor: Any  # if the architecture has one
    output_kind: type[nn.Linear] = Linear  # of the output layer

    def __init__(self, architecture: Any, regularisation: Regularisation) -> None:
        super().__init__()
        self.architecture, self.regularisation = architecture, regularisation
        self.mask_emb = nn.Parameter(torch.empty(architecture.dim).uniform_())
        # Only a single eager process may set this: a traced graph and other ranks need every layer.
        self.skips_dropped_layers = False
        # On XLA: one loop, which compiles faster, and not a copy of the layer for each, which runs
        # faster. Set it before the step is prepared.
        self.rolls_layers = True
        self._tapped: Sequence[int] = ()
        self._taps: dict[int, Tensor] = {}

    def forward(self, audio: PackedAudio) -> Tensor:
        raise NotImplementedError

    def regions(self) -> list[tuple[nn.Module, str]]:
        """Returns the methods that hold the computation outside the layers."""
        raise NotImplementedError

    def use_output_layer(self, output: nn.Linear) -> None:
        """Is given the network's output layer, for a family that also applies it between layers."""

    def extractor_weights(self) -> list[nn.Parameter]:
        return []

    def weights_on_top(self) -> list[nn.Parameter]:
        """Returns the pre-trained weights outside the layers that learn with the top ones."""
        return []

    def output_adapter_weights(self) -> list[nn.Parameter]:
        """Returns the weights of an adapter between the layers and the output layer."""
        return []

    def bottleneck_weights(self) -> list[nn.Parameter]:
        """Returns the weights of adapters inside the layers."""
        return []

    def run_layers(
        self, x: Tensor, layout: Layout, *shared: Tensor, start: int = 0, stop: int | None = None
    ) -> Tensor:
        """Runs the layers. Each gets `shared`, which unlike `layout` can have a gradient."""
        layers, frozen = list(self.encoder.layers), self.regularisation.freeze_layers
        stop = len(layers) if stop is None else stop
        cuts = {start, stop, *(n for n in (frozen, *self._tapped) if start < n < stop)}
        for first, last in itertools.pairwise(sorted(cuts)):
            rolled = self.rolls_layers and not layers[first].halves
            run = (kernels_for(x) if rolled else Kernels()).run_layers
            # Compiled layers share graphs, and Dynamo tells a frozen one only by this mode.
            learns = last > frozen or x.requires_grad
            with torch.set_grad_enabled(learns and torch.is_grad_enabled()):
                x = run(self._run_layer, layers[first:last], x, layout, *shared)
            if last in self._tapped:
                self._taps[last] = x
        return x

    @contextlib.contextmanager
    def tapping(self, layers: Sequence[int]) -> Iterator[dict[int, Tensor]]:
        """Yields a dict that gets these layers' outputs, counted from 1, as the block runs them.

        Unlike a hook, it also works where the layers are one loop.
        """
        count = len(self.encoder.layers)
        if wrong := [number for number in layers if not 1 <= number <= count]:
            raise InputError(f"There is no layer {wrong[0]}. The model has layers 1 to {count}.")
        if fast := [n for n in layers if any(x.halves for x in self.encoder.layers[n:])]:
            raise InputError(f"Layer {fast[0]} has more frames than the output. Take a later one.")
        self._tapped, self._taps = layers, {}
        try:
            yield self._taps
        finally:
            self._tapped, self._taps = (), {}

    def _run_layer(self, layer: nn.Module, x: Tensor, layout: Layout, *shared: Tensor) -> Tensor:
        """Runs one layer. LayerDrop mostly discards its result, so that ranks stay in step."""
        rate, keep = self.regularisation.layerdrop * (self.training and not layer.halves), None
        if rate and not self.skips_dropped_layers:
            keep = kernels_for(x).uniform((), x.device) >= rate
        elif rate and torch.rand(()) < rate:
            return x
        return layer(x, layout, keep, *shared)

    def masked(self, x: Tensor, layout: Layout, steps: int = 1) -> Tensor:
        """Applies dropout and SpecAugment to the projected features, and zeroes unused frames.

        `mask_length` counts steps of 20 ms, of which a frame of `x` has `steps`.
        """
        x = dropout(x.to(self.mask_emb.dtype), self.regularisation.dropout_input, self.training)
        if self.training:
            x = self._mask(x, layout, steps)
        return torch.where(layout.used[..., None], x, 0)

    def _mask(self, x: Tensor, layout: Layout, steps: int) -> Tensor:
        settings, kernels = self.regularisation, kernels_for(x)
        kept = None
        if settings.mask_channel_prob:
            prob, length = settings.mask_channel_prob, settings.mask_channel_length
            kept = (~channel_mask(layout, x.shape[2], prob, length)).to(x.dtype)
            kept = kernels.take(kept, layout.slot)
        if kept is not None and settings.mask_channel_before:
            x, kept = x * kept, None
        if settings.mask_prob:
            masked = time_mask(layout, settings.mask_prob, -(-settings.mask_length // steps))
            if settings.mask_dropout:
                masked = masked & (kernels.uniform(masked.shape, x.device) >= settings.mask_dropout)
            x = torch.where(masked[..., None], self.mask_emb, x)
        return x if kept is None else (x * kept).to(x.dtype)


def time_mask(layout: Layout, prob: float, length: int) -> Tensor:
    """Draws an (R, T) mask that is true on masked frames."""
    device, kernels = layout.slot.device, kernels_for(layout.slot)
    rounding = kernels.uniform(layout.lengths.shape, device)
    spans = (layout.lengths * (prob / length) + rounding).floor().clamp(min=_FEWEST_TIME_SPANS)
    # Only starts whose span ends inside the clip count, so no span reaches a neighbour, and a
    # clip no longer than one span is left as it is.
    last = layout.per_frame(layout.starts + layout.lengths - length)
    may_start = layout.used & (count_to(layout.slot.shape[1], last) < last)
    rivals = (layout.slot[:, :, None] == layout.slot[:, None, :]) & may_start[:, None, :]
    scores = kernels.uniform(layout.slot.shape, device)
    return _widen(may_start & _lowest(scores, rivals, layout.per_frame(spans)), length)


def channel_mask(layout: Layout, channels: int, prob: float, length: int) -> Tensor:
    """Draws an (R, S, channels) mask that is true on each clip's masked channels."""
    shape, device = layout.lengths.shape, layout.slot.device
    kernels = kernels_for(layout.slot)
    spans = (prob * channels / length + kernels.uniform((*shape, 1), device)).floor()
    most = int(prob * channels / length) + 1
    places = min(channels, max(channels - length, most + 1))
    scores = kernels.uniform((*shape, places), device)
    # Spans are few, so the highest scores that can count are found without ranking them all.
    best = scores.topk(min(most, places)).indices.int()[..., None]
    wanted = (count_to(best.shape[2], best) < spans)[..., None]
    starts = (wanted & (best == count_to(channels, best))).any(2)
    return _widen(starts, length)


def _widen(starts: Tensor, length: int) -> Tensor:
    """Returns a mask that is true on the `length` positions from each start."""
    count = F.pad(starts.float(), (length, 0)).cumsum(-1)
    return count[..., length:] > count[..., :-length]


def _lowest(scores: Tensor, rivals: Tensor, count: Tensor) -> Tensor:
    """Returns where fewer than `count` of a position's rivals score lower than it does."""
    lower = (scores[..., None, :] < scores[..., :, None]) & rivals
    return lower.sum(-1, dtype=count.dtype) < count
