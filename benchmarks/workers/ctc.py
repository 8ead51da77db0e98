"""CTC's loss and its gradient at the logits, on the same numbers for every contender."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from w2v_plugin.doctor.speed import first_and_steady

BATCH, SYMBOLS = 8, 32

Step = Callable[[], tuple[float, Any]]  # waits for the device; gives the loss and the gradient


def _optax_step(logits: np.ndarray, labels: np.ndarray) -> Step:
    import jax
    import optax

    @jax.jit
    @jax.value_and_grad
    def both(*arrays: Any) -> Any:
        return optax.ctc_loss(*arrays).sum()

    padding = [np.zeros(array.shape[:2], np.float32) for array in (logits, labels)]
    arrays = jax.block_until_ready(jax.device_put((logits, padding[0], labels, padding[1])))

    def step() -> tuple[float, Any]:
        loss, gradient = jax.block_until_ready(both(*arrays))
        return float(loss), gradient

    return step


def _torch_step(logits: np.ndarray, labels: np.ndarray, kind: str, device: str) -> Step:
    import torch

    from w2v_plugin.backends import open_backend
    from w2v_plugin.ctc import ctc_loss

    backend = open_backend(device)
    place = backend.device
    function = torch.nn.functional.ctc_loss if kind == "torch" else ctc_loss
    # Each library gets the layout that it asks for, and torch's kernel reads lengths on the host.
    scores = torch.tensor(logits).transpose(0, 1).contiguous().to(place).requires_grad_()
    targets = torch.tensor(labels).long().to(place)
    lengths = [torch.full((BATCH,), array.shape[1]) for array in (logits, labels)]
    if device == "xla":
        lengths = [length.to(place) for length in lengths]
    backend.wait()

    def forward(scores: torch.Tensor) -> torch.Tensor:
        return function(scores.log_softmax(-1), targets, *lengths, reduction="sum")

    run = torch.compile(forward, fullgraph=True, dynamic=False) if kind == "compiled" else forward

    def step() -> tuple[float, Any]:
        loss = run(scores)
        (gradient,) = torch.autograd.grad(loss, scores)
        backend.wait()
        return float(backend.to_host([loss])[0]), gradient

    return step


def measure(kind: str, device: str, sizes: list[list[int]], seconds: float) -> dict[str, Any]:
    results = []
    for frames, count in sizes:
        random = np.random.default_rng(0)
        logits = random.standard_normal((BATCH, frames, SYMBOLS), np.float32)
        labels = random.integers(1, SYMBOLS, (BATCH, count), np.int32)
        if kind == "optax":
            step = _optax_step(logits, labels)
        else:
            step = _torch_step(logits, labels, kind, device)
        first, steady = first_and_steady(step, seconds)
        loss, gradient = step()
        norm = float((gradient * gradient).sum()) ** 0.5
        results.append({"first": first, "steady": steady, "loss": loss, "gradient_norm": norm})
    return {"sizes": results}
