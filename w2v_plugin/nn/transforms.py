"""What is applied to a network from outside: freezing, activation checkpointing and compiling.

All work in place and keep the weights' names. The hooks of DDP and FSDP stay outside them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from w2v_plugin.backends import kernels_for


def train_only(network: nn.Module, weights: Iterable[nn.Parameter]) -> None:
    """Freezes every other weight."""
    trained = set(weights)
    for weight in network.parameters():
        weight.requires_grad_(weight in trained)


class _Recomputed:
    def __init__(self, forward: Callable[..., Tensor]) -> None:
        self.forward = forward

    def __call__(self, x: Tensor, *rest: Any) -> Tensor:
        if not x.requires_grad:
            return self.forward(x, *rest)
        return kernels_for(x).recompute(self.forward, x, *rest)


def checkpoint_layers(layers: Iterable[nn.Module]) -> None:
    """Each layer keeps only its input, and runs again in the backward pass."""
    for layer in layers:
        layer.forward = _Recomputed(layer.forward)


def compile_regions(regions: Iterable[tuple[Any, str]]) -> None:
    """Compiles each (module, method). Layers of one class share a compilation."""
    for owner, name in regions:
        if isinstance(getattr(owner, name), _Recomputed):
            owner, name = getattr(owner, name), "forward"
        setattr(owner, name, torch.compile(getattr(owner, name), fullgraph=True, dynamic=False))
