"""An estimate of a device's memory in an unfrozen update, as that peak may be hours away.

The factors count the arrays that are alive at the peak. `make bench` sets the result beside the
XLA compiler's own figure.
"""

from __future__ import annotations

from typing import NamedTuple

from w2v_plugin.batching.packing import Shape
from w2v_plugin.encoders.wav2vec2.model import CtcNetwork
from w2v_plugin.train.settings import Settings

_FULL = 4  # bytes of fp32


class Memory(NamedTuple):
    """In bytes."""

    state: int  # weights, gradients and Adam's moments
    layers: int  # what the backward pass needs of them, or the extractor's peak if that is more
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
        self.state = (
            _FULL * (weights + 3 * trained) // (settings.devices if settings.sharded else 1)
        )

    def estimate(self, shape: Shape, cached: bool = False) -> Memory:
        """`cached` says that the batch holds features, so that no extractor runs."""
        sizes, kernels = self.sizes, self.settings.backend.kernels
        frames = shape.rows * shape.frames
        dropout = self.regularisation.attention_dropout
        attention = kernels.attention_bytes(*shape[:2], sizes.heads, sizes.layers, dropout)
        loss = _FULL * (4 * frames * self.symbols + 6 * frames * shape.labels)
        layers = frames * self._kept_a_frame()
        channels, _, stride = sizes.conv_layers[0]
        first_layer = frames * sizes.hop // stride * channels
        if self.regularisation.feature_grad_mult:
            layers += first_layer * (2 * _FULL + 4 * self.settings.dtype.itemsize)
        elif not (cached or kernels.works_in_stretches):
            layers = max(layers, first_layer * 2 * _FULL - attention - loss)
        return Memory(self.state, layers, attention, loss)

    def _kept_a_frame(self) -> int:
        sizes, half = self.sizes, self.settings.dtype.itemsize
        hidden = 2 * half + bool(self.regularisation.activation_dropout)
        layer = (7 * half + 2 * _FULL) * sizes.dim + hidden * sizes.ffn_dim
        if self.regularisation.checkpoint_activations:
            return layer + sizes.layers * _FULL * sizes.dim
        return sizes.layers * layer

    def fits(self, shape: Shape) -> bool:
        limit = self.settings.backend.memory()
        return limit is None or self.estimate(shape).total <= limit
