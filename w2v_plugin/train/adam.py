"""fairseq's Adam, in forms that can be replayed, and that the device skips after an overflow.

It adds epsilon before the bias correction, where torch's adds it after. So the correction is only
a factor of the step size, which the host works out and sends as a tensor. The host does not wait
to learn of a skipped update, which therefore counts in the correction.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from w2v_plugin.train.optimizer import Optimizer
from w2v_plugin.train.stacks import Stacks

_MOMENTS = "exp_avg", "exp_avg_sq"
_CORRECTED = 2**30  # a step count at which torch's Adam applies no bias correction of its own


class _Kind(NamedTuple):
    """Weights of one kind share their rates."""

    age: int  # in updates
    pace: float


def _rates(options: dict[str, Any], kinds: Iterable[_Kind]) -> list[float]:
    """For each kind, what weight decay leaves of a weight, and the step size."""
    rates, (beta1, beta2) = [], options["betas"]
    for age, pace in kinds:
        lr = options["lr"] * pace
        size = lr * math.sqrt(1 - beta2 ** (age + 1)) / (1 - beta1 ** (age + 1))
        rates += [1 - lr * options["weight_decay"], size]
    return rates


class FusedAdam(Optimizer):
    """With torch's fused kernel. The inner optimizer only holds the settings and the state."""

    replayable = True

    def prepare(self) -> None:
        self._states: dict[int, dict[str, Any]] = {}  # by place in `weights`
        self._idle: set[int] = set()
        for _, whole, part, _ in self.weights:
            if not whole.requires_grad and not self.inner.state.get(part, {}).get("step"):
                self.inner.state.pop(part, None)  # a rehearsal has left it
        for place in self.trained():
            part = self.weights[place].part
            state = self._states[place] = self.inner.state[part]
            if not state:
                for key in _MOMENTS:
                    state[key] = torch.zeros_like(part)
                state["step"] = 0

    def _by_kind(self) -> dict[_Kind, list[int]]:
        """Weights differ in age after a freeze, and where LayerDrop has skipped their layer."""
        places = defaultdict(list)
        for place, state in self._states.items():
            places[_Kind(state["step"], self.weights[place].pace)].append(place)
        return places

    def rates(self) -> list[float]:
        return _rates(self.inner.param_groups[0], self._by_kind())

    def apply(
        self, gradients: Sequence[Any], rates: Tensor, factor: Tensor, is_finite: Tensor
    ) -> None:
        (options,) = self.inner.param_groups
        self._idle = {place for place in self._states if gradients[place] is None}
        for number, alike in enumerate(self._by_kind().values()):
            if not (places := [place for place in alike if place not in self._idle]):
                continue
            weights = [self.weights[place].part for place in places]
            means, squares = ([self._states[place][key] for place in places] for key in _MOMENTS)
            if options["weight_decay"]:
                torch._foreach_mul_(weights, torch.where(is_finite, rates[2 * number], 1))
            torch._fused_adamw_(
                weights,
                [gradients[place] for place in places],
                means,
                squares,
                [],
                [factor.new_full((), _CORRECTED)] * len(places),
                lr=rates[2 * number + 1],
                beta1=options["betas"][0],
                beta2=options["betas"][1],
                weight_decay=0.0,
                eps=options["eps"],
                amsgrad=False,
                maximize=False,
                grad_scale=1 / factor,
                found_inf=(~is_finite).float(),
            )

    def advance(self) -> None:
        for place, state in self._states.items():
            state["step"] += place not in self._idle


class StackedAdam(Optimizer):
    """For a back end that compiles the update. Every trained weight has a gradient there."""

    replayable = True
    _stacks: Stacks | None = None
    _saved: dict[str, dict[str, Any]] | None = None  # the state of weights that are in no stack

    def prepare(self) -> None:
        # A weight of no age has its state from a rehearsal.
        self._saved = {name: own for name, own in self.state_dict().items() if own["step"]}
        trained, early = self.trained(), set(self.parallel.network.trained_weights(frozen=True))
        states = {place: self._saved.pop(self.weights[place].name, {}) for place in trained}
        kinds = {n: _Kind(x.get("step", 0), self.weights[n].pace) for n, x in states.items()}
        # The weights that a freeze spares will differ in age, so a rehearsal stacks them apart too.
        apart = {place: (kinds[place], weight in early) for place, weight in trained.items()}
        self._stacks = Stacks(trained, self.parallel, apart)
        self._kinds = [kinds[members[0]] for members in self._stacks.members]
        self._means, self._squares = (
            self._stacks.upload({place: state[key] for place, state in states.items() if state})
            for key in _MOMENTS
        )

    def tensors(self) -> list[Tensor]:
        return [*self._means, *self._squares]

    def rates(self) -> list[float]:
        return _rates(self.inner.param_groups[0], self._kinds)

    def squared_norm(self, gradients: Sequence[Any]) -> Tensor:
        assert self._stacks is not None
        return torch.stack([(x * x).sum() for x in self._stacks.stack(gradients)]).sum()

    def apply(
        self, gradients: Sequence[Any], rates: Tensor, factor: Tensor, is_finite: Tensor
    ) -> None:
        assert self._stacks is not None
        (options,), moves = self.inner.param_groups, []
        beta1, beta2 = options["betas"]
        stacks = zip(self._stacks.stack(gradients), self._means, self._squares, strict=True)
        for number, (gradient, mean, square) in enumerate(stacks):
            gradient = gradient * factor
            mean.copy_(torch.where(is_finite, beta1 * mean + (1 - beta1) * gradient, mean))
            square.copy_(torch.where(is_finite, beta2 * square + (1 - beta2) * gradient**2, square))
            move = rates[2 * number + 1] * mean / (square.sqrt() + options["eps"])
            moves.append(torch.where(is_finite, move, 0))
        for number, (members, stack) in enumerate(zip(self._stacks.members, moves, strict=True)):
            decay = (
                torch.where(is_finite, rates[2 * number], 1) if options["weight_decay"] else None
            )
            for place, move in zip(members, stack.unbind(), strict=True):
                weight = self.weights[place].part
                weight.copy_((weight if decay is None else weight * decay) - move)

    def advance(self) -> None:
        self._kinds = [_Kind(age + 1, pace) for age, pace in self._kinds]

    def state_dict(self) -> dict[str, dict[str, Any]]:
        state = dict(self._saved or {})
        if self._stacks is not None:
            to_host = self.parallel.settings.backend.to_host
            moments = [self._stacks.unstack(to_host(x)) for x in (self._means, self._squares)]
            for members, (age, _) in zip(self._stacks.members, self._kinds, strict=True):
                for place in members:
                    own = {key: x[place].clone() for key, x in zip(_MOMENTS, moments, strict=True)}
                    state[self.weights[place].name] = {**own, "step": age}
        return state

    def load_state_dict(self, saved: dict[str, dict[str, Any]]) -> None:
        self._saved = {x.name: saved[x.name] for x in self.weights if x.name in saved}
