"""The optimizers as a step uses them: any of torch's, and two forms of Adam that can be replayed.

Both forms compute fairseq's Adam, which adds epsilon before the bias correction, where torch's adds
it after. So the correction is only a factor of the step size, which the host works out and sends as
a tensor. The device skips an update that overflows. The host does not wait to learn of that, so a
skipped update counts in the correction.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from w2v_plugin.train.parallel import Parallelism

_MOMENTS = "exp_avg", "exp_avg_sq"
_CORRECTED = 2**30  # a step count at which torch's Adam applies no bias correction of its own


class Weight(NamedTuple):
    name: str
    whole: nn.Parameter  # as the network has it
    part: Tensor  # the memory that this process's optimizer works on
    lr_scale: float  # its learning rate, as a multiple of the schedule's


class LrScales(NamedTuple):
    """Learning rates, as multiples of the schedule's. A new weight has only the first."""

    new: float
    bias: float  # also of the norms' gains
    lowest: float  # of the lowest layer and all beneath. It rises geometrically to the top's


def trainable_weights(parallel: Parallelism, scales: LrScales) -> list[Weight]:
    """Returns the weights that the run may train, once the encoder is unfrozen."""
    network, added = parallel.network, parallel.objective.added_weights()
    trained = {*network.trained_weights(frozen=False), *added}
    named, usual = parallel.objective.named_weights(), parallel.objective.task.network_weights
    new = [*network.new_weights(), *(x for name, x in named.items() if name not in usual)]
    depths = dict.fromkeys(network.w2v_model.weights_on_top(), 0.0)  # from 0 at the top to 1
    for number, layer in enumerate(reversed(network.layers)):
        depths |= dict.fromkeys(layer.parameters(), number / max(len(network.layers) - 1, 1))
    own = {
        x: scales.lowest ** depths.get(x, 1.0) * (scales.bias if x.dim() == 1 else 1.0)
        for x in named.values()
    }
    own |= dict.fromkeys(new, scales.new)
    return [
        Weight(name, weight, parallel.own_part(weight), own[weight])
        for name, weight in named.items()
        if weight in trained
    ]


class Optimizer:
    """Wraps a torch optimizer over the weights' parts, which also holds the learning rate.

    An update calls `rates` and `advance` on the host, and between them `apply`, which is captured.
    """

    replayable = False  # this `apply` reads Python numbers that change: the rate, a step count

    def __init__(
        self, name: str, inner: torch.optim.Optimizer, weights: list[Weight], parallel: Parallelism
    ) -> None:
        self.name, self.inner, self.weights, self.parallel = name, inner, weights, parallel
        self.rate_share = 1.0  # of the scheduler's learning rate
        self._groups: dict[float, dict[str, Any]] = {}  # nag keeps its last rate in them

    def trained(self) -> dict[int, Tensor]:
        """Returns the weights that are not frozen now, by their place in `weights`."""
        return {n: x.whole for n, x in enumerate(self.weights) if x.whole.requires_grad}

    def prepare(self) -> None:
        """Called whenever the set of trained weights has changed, and at the start."""

    def tensors(self) -> list[Tensor]:
        """Returns the state that lies on the device."""
        values = (value for state in self.inner.state.values() for value in state.values())
        device = self.weights[0].part.device
        return [value for value in values if torch.is_tensor(value) and value.device == device]

    def rates(self) -> list[float]:
        """Returns the numbers that `apply` needs for the next update."""
        return []

    def squared_norm(self, gradients: Sequence[Any]) -> Tensor:
        """Sums the squares of this process's gradients, of which some may be None."""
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
        """Steps with a group for each `lr_scale`. Between steps the scheduler sees one group."""
        (shared,) = self.inner.param_groups
        groups = self._groups or {x.lr_scale: dict(shared) for x in self.weights}
        for lr_scale, group in groups.items():
            group.update(
                params=[x.part for x in self.weights if x.lr_scale == lr_scale],
                lr=self.rate_share * lr_scale * shared["lr"],
            )
        self._groups, self.inner.param_groups = groups, list(groups.values())
        try:
            self.inner.step()
        finally:
            self.inner.param_groups = [shared]

    def advance(self) -> None:
        """Counts the update."""

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """Returns whole tensors by weight name, whatever the sharding. All ranks call it."""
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


class Stacks:
    """Holds same-shaped tensors, one for each of several weights, as a single tensor.

    A replay costs the host time for each tensor that it returns, and the compiler makes kernels for
    each. As the layers repeat, a network of hundreds of weights needs only a few dozen stacks.
    `weights` are keyed by any number. Those of one shape and kind share a stack, and the layers'
    weights are stacked by name, as the loop over the layers returns their gradients.
    """

    def __init__(
        self,
        weights: Mapping[int, Tensor],
        parallel: Parallelism,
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
        """Stacks host tensors on the devices, split as the weights are. Missing ones are zero."""
        stacks = []
        for members in self.members:
            like = self._weights[members[0]]
            zero = torch.zeros(like.shape)
            stack = torch.stack([values.get(number, zero) for number in members])
            stacks.append(self._parallel.place(stack, like))
        return stacks

    def stack(self, tensors: Sequence[Tensor | None]) -> list[Tensor]:
        """Stacks the weights' gradients. A weight that was not used has zeros."""

        def one(number: int) -> Tensor:
            tensor = tensors[number]
            return torch.zeros_like(self._weights[number]) if tensor is None else tensor

        return [torch.stack([one(number) for number in members]) for members in self.members]

    def unstack(self, stacks: Sequence[Tensor]) -> dict[int, Tensor]:
        return {
            number: tensor
            for members, stack in zip(self.members, stacks, strict=True)
            for number, tensor in zip(members, stack.unbind(), strict=True)
        }


class _Kind(NamedTuple):
    """Weights of one kind share their rates."""

    age: int  # in updates
    lr_scale: float


def _rates(options: dict[str, Any], share: float, kinds: Iterable[_Kind]) -> list[float]:
    """Returns for each kind what weight decay leaves of a weight, and the step size."""
    rates, (beta1, beta2) = [], options["betas"]
    for age, lr_scale in kinds:
        lr = options["lr"] * share * lr_scale
        size = lr * math.sqrt(1 - beta2 ** (age + 1)) / (1 - beta1 ** (age + 1))
        rates += [1 - lr * options["weight_decay"], size]
    return rates


class FusedAdam(Optimizer):
    """Adam by torch's fused kernel. The inner optimizer only holds the settings and the state."""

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
        """Groups the weights, whose ages differ after a freeze or a layer that was skipped."""
        places = defaultdict(list)
        for place, state in self._states.items():
            places[_Kind(state["step"], self.weights[place].lr_scale)].append(place)
        return places

    def rates(self) -> list[float]:
        return _rates(self.inner.param_groups[0], self.rate_share, self._by_kind())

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
    """Adam over `Stacks`, for a back end that compiles the update."""

    replayable = True
    _stacks: Stacks | None = None
    _saved: dict[str, dict[str, Any]] | None = None  # the state of weights that are in no stack

    def prepare(self) -> None:
        # A weight of no age has its state from a rehearsal.
        self._saved = {name: own for name, own in self.state_dict().items() if own["step"]}
        trained, early = self.trained(), set(self.parallel.network.trained_weights(frozen=True))
        early.update(self.parallel.objective.added_weights())
        states = {place: self._saved.pop(self.weights[place].name, {}) for place in trained}
        kinds = {n: _Kind(x.get("step", 0), self.weights[n].lr_scale) for n, x in states.items()}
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
        return _rates(self.inner.param_groups[0], self.rate_share, self._kinds)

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
        self._kinds = [_Kind(age + 1, lr_scale) for age, lr_scale in self._kinds]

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
