"""The machine's best rate on the product that a base model spends most of its time in."""

from __future__ import annotations

from typing import Any

import torch

from w2v_plugin.backends import open_backend
from w2v_plugin.doctor.timing import matmul_rates


def measure(device: str, bf16: bool, rows: int) -> dict[str, Any]:
    backend = open_backend(device)
    rates = matmul_rates(backend, torch.bfloat16 if bf16 else torch.float32, rows)
    return {"device": backend.describe(), "flops": rates}
