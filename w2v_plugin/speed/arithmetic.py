"""The operations that training needs, and how many a second a device can do at best."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v_plugin.backends import Backend
from w2v_plugin.encoders.wav2vec2.config import Architecture
from w2v_plugin.speed.clock import first_and_steady

_INPUTS, _OUTPUTS = 768, 3072
_TRIES = 3  # the best counts: a busy moment must not lower the ceiling


def forward_flops(model: Architecture, samples: int) -> tuple[int, int]:
    """Operations in the products of one unpadded clip: the extractor's, and the encoder's."""
    extractor, length, inputs = 0, samples, 1
    for channels, taps, stride in model.conv_layers:
        length = (length - taps) // stride + 1
        extractor += length * channels * inputs * taps
        inputs = channels
    layer = model.dim * (4 * model.dim + 2 * model.ffn_dim + 2 * length)
    positional = model.dim**2 // model.pos_groups * model.pos_kernel
    frame = model.layers * layer + positional + model.project * inputs * model.dim
    return 2 * extractor, 2 * length * frame


def training_flops(model: Architecture, lengths: Iterable[int], cached: bool) -> int:
    """A backward pass costs two forward ones. The extractor has none, and a cache skips it."""
    counts = (forward_flops(model, samples) for samples in lengths)
    return sum(3 * encoder + (0 if cached else extractor) for extractor, encoder in counts)


def matmul_rates(backend: Backend, dtype: torch.dtype, rows: int) -> dict[str, float]:
    """By kernel, one device's operations a second in the base model's largest product."""
    x = torch.randn(rows, _INPUTS).to(backend.device, dtype)
    weight = torch.randn(_OUTPUTS, _INPUTS).to(backend.device, dtype)
    kernels = {"F.linear": lambda: F.linear(x, weight)}
    if backend.is_host and torch.backends.mkldnn.is_available():
        onednn = torch.ops.mkldnn._linear_pointwise
        if dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported():
            kernels["oneDNN"] = lambda: onednn(x, weight, None, "none", [], "")
    # A GPU does one product in less time than it takes to launch it and wait for it.
    repeats = 1 if backend.is_host or backend.compiles_shapes else 20

    def rate(kernel: Callable[[], Tensor]) -> float:
        def call() -> Tensor:
            for _ in range(repeats):
                product = kernel()  # XLA computes only what is still referred to
            backend.wait()
            return product

        seconds = min(first_and_steady(call, 0.4)[1] for _ in range(_TRIES))
        return 2 * rows * _INPUTS * _OUTPUTS * repeats / seconds

    return {name: rate(kernel) for name, kernel in kernels.items()}
