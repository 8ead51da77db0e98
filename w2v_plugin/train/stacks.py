"""Tensors of one shape, one for each of several weights, held as a single tensor.

A replay costs the host time for each tensor that it returns, and the compiler makes kernels for
each. As the layers repeat, a network of hundreds of weights needs only a few dozen stacks.
The layers' weights are stacked by name, as the loop over the layers returns their gradients.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from w2v_plugin.train.parallel import OneDevice


class Stacks:
    """`weights` are by any number. Those of one shape, name and kind share a stack."""

    def __init__(
        self,
        weights: Mapping[int, Tensor],
        parallel: OneDevice,
        kinds: Mapping[int, Hashable] | None = None,
    ) -> None:
        self._weights, self._parallel = weights, parallel
        members = defaultdict(list)
        names: dict[Tensor, str] = {
            x: name for layer in parallel.network.layers for name, x in layer.named_parameters()
        }
        for number, weight in weights.items():
            members[weight.shape, names.get(weight), kinds and kinds[number]].append(number)
        self.members: list[list[int]] = list(members.values())

    def upload(self, values: Mapping[int, Tensor]) -> list[Tensor]:
        """From host tensors, split over the devices as the weights are. Missing ones are zero."""
        stacks = []
        for members in self.members:
            like = self._weights[members[0]]
            zero = torch.zeros(like.shape)
            stack = torch.stack([values.get(number, zero) for number in members])
            stacks.append(self._parallel.place(stack, like))
        return stacks

    def stack(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [torch.stack([tensors[number] for number in members]) for members in self.members]

    def unstack(self, stacks: Sequence[Tensor]) -> dict[int, Tensor]:
        return {
            number: tensor
            for members, stack in zip(self.members, stacks, strict=True)
            for number, tensor in zip(members, stack.unbind(), strict=True)
        }
