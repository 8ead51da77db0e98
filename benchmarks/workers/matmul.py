"""The machine's best rate on the product that a base model spends most of its time in."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.workers.clock import first_and_steady
from w2v_plugin.backends import open_backend

_INPUTS, _OUTPUTS = 768, 3072
_TRIES = 3  # the best counts: a busy moment must not lower the ceiling


def measure(device: str, bf16: bool, rows: int) -> dict[str, Any]:
    backend = open_backend(device)
    place, dtype = backend.device, torch.bfloat16 if bf16 else torch.float32
    x = torch.randn(rows, _INPUTS).to(place, dtype)
    weight = torch.randn(_OUTPUTS, _INPUTS).to(place, dtype)
    kernels = {"F.linear": lambda: F.linear(x, weight)}
    if device == "cpu" and torch.backends.mkldnn.is_available():
        onednn = torch.ops.mkldnn._linear_pointwise
        if not bf16 or torch.ops.mkldnn._is_mkldnn_bf16_supported():
            kernels["oneDNN"] = lambda: onednn(x, weight, None, "none", [], "")

    def rate(kernel: Any) -> float:
        def call() -> torch.Tensor:
            product = kernel()  # XLA computes only what is still referred to
            backend.wait()
            return product

        seconds = min(first_and_steady(call, 0.4)[1] for _ in range(_TRIES))
        return 2 * rows * _INPUTS * _OUTPUTS / seconds

    rates = {name: rate(kernel) for name, kernel in kernels.items()}
    return {"device": backend.describe(), "flops": rates}
