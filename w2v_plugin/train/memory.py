"""Estimates a device's memory in an unfrozen update, as that peak may be hours away.

The factors count the arrays that are alive at the peak. `make bench` sets the result beside the
XLA compiler's own figure.
"""

from __future__ import annotations

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from w2v_plugin.batching.packing import Shape
from w2v_plugin.batching.shapes import round_up
from w2v_plugin.corpus.split import AnySplit
from w2v_plugin.ctc.packed import back_end
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.errors import MAX_CLIP_SECONDS
from w2v_plugin.train.settings import StepSettings

_FULL = 4  # bytes of fp32
# The share of the memory that the estimate may reach. The system kills a process that takes too
# much of the host's, which also holds the loader's batches, the feature cache and the heap's holes.
_DEVICE_SHARE, _HOST_SHARE = 0.9, 0.6


def memory_for_a_step(settings: StepSettings) -> int:
    """Returns the bytes that an update on one of this rank's devices may need by the estimate."""
    if own := settings.backend.memory():
        return int(_DEVICE_SHARE * own)
    return int(_HOST_SHARE * settings.host_memory)


class Memory(NamedTuple):
    """The parts of an estimate, in bytes."""

    state: int  # weights, gradients and Adam's moments
    layers: int  # what the backward pass needs of them
    attention: int  # grows with the square of a row's frames
    loss: int  # grows with the alphabet, and with frames times labels

    @property
    def total(self) -> int:
        return sum(self)


class MemoryModel:
    def __init__(self, network: CtcNetwork, settings: StepSettings) -> None:
        self.sizes, self.regularisation = network.architecture, network.regularisation
        self.symbols, self.settings = network.proj.out_features, settings
        # The layers that have a backward pass.
        self.learning = max(1, self.sizes.layers - self.regularisation.freeze_layers)
        weights = sum(weight.numel() for weight in network.parameters())
        trained = sum(weight.numel() for weight in network.trained_weights(frozen=False))
        # Between the batches of a captured update, the summed gradients lie beside the new ones.
        copies = 3 + (settings.accumulates and settings.backend.compiles_shapes)
        sharing = settings.devices if settings.sharded else 1
        # A loop over the layers reads a stacked copy of their weights.
        self.rolled = settings.backend.compiles_shapes and network.w2v_model.rolls_layers
        stacked = self.rolled * sum(weight.numel() for weight in network.layers.parameters())
        self.state = _FULL * (weights + stacked + copies * trained) // sharing
        self.by_triton = back_end(settings.backend.device) == "triton"
        self.kernels = settings.backend.kernels
        self.half = max(settings.dtype.itemsize, self.kernels.least_bytes)

    def fits(self, shape: Shape, limit: int) -> bool:
        return self.estimate(shape).total <= limit

    def longest_clip(self, split: AnySplit, limit: int) -> int:
        """Returns the most samples with which a clip, and every shorter one, fits alone."""
        sizes, frames = self.sizes, self.sizes.frames(split.samples)
        labels = np.minimum(split.label_counts, frames)

        def overflows(count: int) -> bool:
            width = round_up(count + sizes.gap, self.settings.backend.frame_multiple)
            most = int(labels.max(where=frames <= count, initial=1))
            return not self.fits(Shape(1, width, 1, most), limit)

        counts = range(MAX_CLIP_SECONDS * split.sample_rate // sizes.hop)
        return (
            (bisect_left(counts, True, key=overflows) - 1) * sizes.hop + sizes.receptive_field - 1
        )

    def estimate(self, shape: Shape, cached: bool = False) -> Memory:
        """Estimates an update. With `cached`, the batch holds features and no extractor runs."""
        sizes, kernels, frames = self.sizes, self.kernels, shape.rows * shape.frames
        count = kernels.biased_attention_bytes if sizes.biased else kernels.attention_bytes
        width, dropout = shape.frames * sizes.stride, self.regularisation.attention_dropout
        attention = count(shape.rows, width, sizes.heads, self.learning, dropout)
        for stride in sizes.attention_strides[1:]:
            attention += count(shape.rows, shape.frames * stride, sizes.heads, 1, dropout)
        loss = _FULL * frames * (4 * self.symbols + 6 * shape.labels)
        if self.by_triton:
            loss = frames * (2 * self.half * self.symbols + 4 * _FULL * shape.labels)
        kept, passing = self._front_end(shape, cached)
        layers = max(shape.rows * width * self._kept_a_frame(width), passing - attention - loss)
        return Memory(self.state, kept + layers, attention, loss)

    def _front_end(self, shape: Shape, cached: bool) -> tuple[int, int]:
        """Returns what the convolutions keep, and what they hold outside the layers' peak."""
        sizes, kernels = self.sizes, self.kernels
        if not isinstance(sizes, Wav2VecArchitecture):
            widest = _FULL * shape.rows * shape.frames * sizes.subsampling_width
            return 0 if self.regularisation.freeze_layers else 3 * widest // 2, 3 * widest
        spaced = shape.rows * (shape.frames + shape.slots * sizes.pos_kernel // 2)
        passing = kernels.grouped_copies * self.half * spaced * sizes.dim
        channels, _, stride = sizes.conv_layers[0]
        first_layer = shape.rows * shape.frames * sizes.hop // stride * channels
        if self.regularisation.feature_grad_mult:
            return first_layer * (2 * _FULL + 3 * self.half), passing
        if cached or kernels.works_in_stretches:
            return 0, passing
        return 0, max(passing, kernels.extractor_copies * _FULL * first_layer)

    def _kept_a_frame(self, frames: int) -> int:
        """Counts what layers keep: their products' operands, and in fp32 their norms' inputs."""
        sizes, kept = self.sizes, self.sizes.kept
        hidden = kept.feed_forwards * self.kernels.hidden_copies * sizes.ffn_dim
        operands, norms = kept.operands * sizes.dim + hidden, kept.norms * _FULL * sizes.dim
        norms += _FULL * sizes.heads * sizes.bias_width(frames)
        layer = self.half * operands + norms
        if self.regularisation.checkpoint_activations:
            at_work = layer * max(sizes.attention_strides) // sizes.stride
            return at_work + self.learning * (1 if self.rolled else 3) * _FULL * sizes.dim
        if self.rolled:  # the loop's stacks keep their type, and the layer at work is a copy
            return layer + self.learning * (self.settings.dtype.itemsize * operands + norms)
        return self.learning * layer
