"""An optimizer's state, and the part of an update that any torch optimizer can do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from w2v_plugin.checkpoints.native import PREFIX
from w2v_plugin.train.parallel import OneDevice


class Weight(NamedTuple):
    name: str
    whole: nn.Parameter  # as the network has it
    part: Tensor  # the memory that this process's optimizer works on
    pace: float  # its learning rate, as a multiple of the schedule's


def trainable_weights(parallel: OneDevice, new_pace: float = 1.0) -> list[Weight]:
    """Those that the run will train, once the encoder is unfrozen."""
    network = parallel.network
    trained = set(network.trained_weights(frozen=False))
    paces = dict.fromkeys(network.new_weights(), new_pace)
    return [
        Weight(
            PREFIX + name,
            weight,
            parallel.own_part(weight).requires_grad_(),
            paces.get(weight, 1.0),
        )
        for name, weight in network.named_parameters()
        if weight in trained
    ]


class Optimizer:
    """Wraps a torch optimizer over the weights' parts, which also holds the learning rate.

    An update calls `rates` and `advance` on the host, and between them `apply`, which is captured.
    """

    replayable = False  # this `apply` reads Python numbers that change: the rate, a step count

    def __init__(
        self, name: str, inner: torch.optim.Optimizer, weights: list[Weight], parallel: OneDevice
    ) -> None:
        self.name, self.inner, self.weights, self.parallel = name, inner, weights, parallel
        self._groups: dict[float, dict[str, Any]] = {}  # nag keeps its last rate in them

    def trained(self) -> dict[int, Tensor]:
        """The weights that are not frozen now, by their place in `weights`."""
        return {n: x.whole for n, x in enumerate(self.weights) if x.whole.requires_grad}

    def prepare(self) -> None:
        """Called whenever the set of trained weights has changed, and at the start."""

    def tensors(self) -> list[Tensor]:
        """The state that lies on the device."""
        values = (value for state in self.inner.state.values() for value in state.values())
        device = self.weights[0].part.device
        return [value for value in values if torch.is_tensor(value) and value.device == device]

    def rates(self) -> list[float]:
        """The numbers that `apply` needs for the next update."""
        return []

    def squared_norm(self, gradients: Sequence[Any]) -> Tensor:
        """The sum of the squares of this process's gradients, of which some may be None."""
        kernels = self.parallel.settings.backend.kernels
        return kernels.squared_norm([x for x in gradients if x is not None])

    def apply(
        self, gradients: Sequence[Tensor | None], rates: Tensor, factor: Tensor, is_finite: Tensor
    ) -> None:
        """Update with each weight's gradient times `factor`, unless `is_finite` is false."""
        for weight, gradient in zip(self.weights, gradients, strict=True):
            if gradient is not None:
                weight.part.grad = torch.where(is_finite, gradient * factor, 0)
        if self.parallel.settings.backend.compiles_shapes:
            held = [*(weight.part for weight in self.weights), *self.tensors()]
            before = [tensor.clone() for tensor in held]
            self._step()
            for tensor, old in zip(held, before, strict=True):
                tensor.copy_(torch.where(is_finite, tensor, old))
        elif is_finite:  # this waits for the device
            self._step()
        self.inner.zero_grad(set_to_none=True)

    def _step(self) -> None:
        """A group for each pace, but only meanwhile: the scheduler gives all groups one rate."""
        (shared,) = self.inner.param_groups
        groups = self._groups or {x.pace: dict(shared) for x in self.weights}
        for pace, group in groups.items():
            group.update(
                params=[x.part for x in self.weights if x.pace == pace], lr=pace * shared["lr"]
            )
        self._groups, self.inner.param_groups = groups, list(groups.values())
        try:
            self.inner.step()
        finally:
            self.inner.param_groups = [shared]

    def advance(self) -> None:
        """Counts the update."""

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """Whole tensors by weight name, whatever the sharding. All ranks must call this."""
        known = [weight for weight in self.weights if self.inner.state.get(weight.part)]
        state = {weight.name: dict(self.inner.state[weight.part]) for weight in known}
        places = [
            (weight, key)
            for weight in known
            for key, value in state[weight.name].items()
            if torch.is_tensor(value) and value.dim()
        ]
        parts = [state[weight.name][key] for weight, key in places]
        wholes = self.parallel.collect(parts, [weight.whole for weight, _ in places])
        for (weight, key), whole in zip(places, wholes, strict=False):
            state[weight.name][key] = whole
        return state

    def load_state_dict(self, saved: dict[str, dict[str, Any]]) -> None:
        for weight in self.weights:
            if weight.name in saved:
                self.inner.state[weight.part] = {
                    key: self.parallel.place(value, weight.whole)
                    if torch.is_tensor(value) and value.dim()
                    else value
                    for key, value in saved[weight.name].items()
                }
