"""An estimate of a device's memory in an unfrozen update, as that peak may be hours away.

The factors count the arrays that are alive at the peak. `make bench` sets the result beside the
XLA compiler's own figure.
"""

from __future__ import annotations

from typing import NamedTuple

from w2v_plugin.batching.packing import Shape
from w2v_plugin.ctc.packed import back_end
from w2v_plugin.encoders.wav2vec2.model import CtcNetwork
from w2v_plugin.train.settings import Settings

_FULL = 4  # bytes of fp32


class Memory(NamedTuple):
    """In bytes."""

    state: int  # weights, gradients and Adam's moments
    layers: int  # what the backward pass needs of them
    attention: int  # grows with the square of a row's frames
    loss: int  # grows with the alphabet, and with frames times labels

    @property
    def total(self) -> int:
        return sum(self)


class MemoryModel:
    def __init__(self, network: CtcNetwork, settings: Settings) -> None:
        self.sizes, self.regularisation = network.architecture, network.regularisation
        self.symbols, self.settings = network.proj.out_features, settings
        weights = sum(weight.numel() for weight in network.parameters())
        trained = sum(weight.numel() for weight in network.trained_weights(frozen=False))
        # Between the batches of a captured update, the summed gradients lie beside the new ones.
        copies = 3 + (settings.accumulates and settings.backend.compiles_shapes)
        sharing = settings.devices if settings.sharded else 1
        self.state = _FULL * (weights + copies * trained) // sharing
        self.by_triton = back_end(settings.backend.device) == "triton"
        self.kernels = settings.backend.kernels
        self.half = max(settings.dtype.itemsize, self.kernels.least_bytes)

    def fits(self, shape: Shape, limit: int) -> bool:
        return self.estimate(shape).total <= limit

    def estimate(self, shape: Shape, cached: bool = False) -> Memory:
        """`cached` says that the batch holds features, so that no extractor runs."""
        sizes, kernels, frames = self.sizes, self.kernels, shape.rows * shape.frames
        dropout = self.regularisation.attention_dropout
        attention = kernels.attention_bytes(*shape[:2], sizes.heads, sizes.layers, dropout)
        loss = _FULL * frames * (4 * self.symbols + 6 * shape.labels)
        if self.by_triton:
            loss = frames * (2 * self.half * self.symbols + 4 * _FULL * shape.labels)

        # These come before or after the layers' peak, and count only where they pass it.
        spaced = shape.rows * (shape.frames + shape.slots * sizes.pos_kernel // 2)
        passing = kernels.grouped_copies * self.half * spaced * sizes.dim
        channels, _, stride = sizes.conv_layers[0]
        first_layer, kept = frames * sizes.hop // stride * channels, 0
        if self.regularisation.feature_grad_mult:
            kept = first_layer * (2 * _FULL + 3 * self.half)
        elif not (cached or kernels.works_in_stretches):
            passing = max(passing, 2 * _FULL * first_layer)
        layers = max(frames * self._kept_a_frame(), passing - attention - loss)
        return Memory(self.state, kept + layers, attention, loss)

    def _kept_a_frame(self) -> int:
        """A layer keeps the operands of its products, and in fp32 the inputs of its norms."""
        sizes = self.sizes
        products = self.half * (8 * sizes.dim + self.kernels.hidden_copies * sizes.ffn_dim)
        layer = products + 3 * _FULL * sizes.dim
        if self.regularisation.checkpoint_activations:
            return layer + sizes.layers * 3 * _FULL * sizes.dim
        return sizes.layers * layer
