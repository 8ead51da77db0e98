"""What is applied to a network from outside: freezing, activation checkpointing and compiling.

All work in place and keep the weights' names.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from w2v_plugin.backends import kernels_for


def train_only(network: nn.Module, weights: Iterable[nn.Parameter]) -> None:
    """Freezes every other weight."""
    trained = set(weights)
    for weight in network.parameters():
        weight.requires_grad_(weight in trained)


class Layer(nn.Module):
    """A module that `checkpoint_layers` can act on. Its first argument is the residual stream."""

    recomputed = False

    def __call__(self, x: Tensor, *rest: Any) -> Tensor:
        if self.recomputed and x.requires_grad:
            return kernels_for(x).recompute(super().__call__, x, *rest)
        return super().__call__(x, *rest)


def checkpoint_layers(layers: Iterable[nn.Module]) -> None:
    """Each layer keeps only its input, and runs again in the backward pass."""
    for layer in layers:
        assert isinstance(layer, Layer)
        layer.recomputed = True


def compile_regions(regions: Iterable[tuple[Any, str]]) -> None:
    """Compiles each (module, method). Layers of one class share a compilation.

    The hooks of DDP and FSDP, and checkpointing, stay outside the graphs.
    """
    # Or Dynamo would miss an unfreeze, and go on with graphs that train nothing.
    torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False
    # It would cut graphs at DDP's buckets. The sums overlap with the backward pass between regions.
    torch._dynamo.config.optimize_ddp = False
    for owner, name in regions:
        setattr(owner, name, torch.compile(getattr(owner, name), fullgraph=True, dynamic=False))


def uncompile_regions(regions: Iterable[tuple[Any, str]]) -> None:
    for owner, name in regions:
        setattr(owner, name, getattr(owner, name).__wrapped__)
