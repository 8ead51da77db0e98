"""fairseq's Adam as one pass that can be replayed, and that the device skips after an overflow.

It adds epsilon before the bias correction, where torch's adds it after. So the correction is only
a factor of the step size, which the host works out and sends as a tensor.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from w2v_plugin.backends.kernels import AdamGroup
from w2v_plugin.train.optimizer import Optimizer


class Adam(Optimizer):
    """The inner optimizer only holds the settings and the state.

    The host does not wait to learn of a skipped update, which so counts in the bias correction.
    """

    replayable = True

    def prepare(self) -> None:
        self._states: dict[int, dict[str, Any]] = {}  # by place in `weights`
        self._idle: set[int] = set()
        for place, weight in enumerate(self.weights):
            if weight.whole.requires_grad:
                state = self._states[place] = self.inner.state[weight.part]
                if not state:
                    state["exp_avg"] = self.parallel.zeros_like(weight.whole)
                    state["exp_avg_sq"] = self.parallel.zeros_like(weight.whole)
                    state["step"] = 0

    def _by_age(self) -> dict[int, list[int]]:
        """Weights differ in age after a freeze, and where LayerDrop has skipped their layer."""
        places = defaultdict(list)
        for place, state in self._states.items():
            places[state["step"] + 1].append(place)
        return places

    def rates(self) -> list[float]:
        """What weight decay leaves of a weight, and then a step size for each age."""
        (options,) = self.inner.param_groups
        lr, (beta1, beta2) = options["lr"], options["betas"]
        sizes = (lr * math.sqrt(1 - beta2**age) / (1 - beta1**age) for age in self._by_age())
        return [1 - lr * options["weight_decay"], *sizes]

    def apply(
        self, gradients: Sequence[Any], rates: Tensor, factor: Tensor, is_finite: Tensor
    ) -> None:
        (options,), kernels = self.inner.param_groups, self.parallel.settings.backend.kernels
        self._idle = {place for place in self._states if gradients[place] is None}
        for number, aged in enumerate(self._by_age().values(), 1):
            if places := [place for place in aged if place not in self._idle]:
                group = AdamGroup(
                    [self.weights[place].part for place in places],
                    [gradients[place] for place in places],
                    [self._states[place]["exp_avg"] for place in places],
                    [self._states[place]["exp_avg_sq"] for place in places],
                    options["betas"],
                    options["eps"],
                )
                if options["weight_decay"]:
                    torch._foreach_mul_(group.weights, torch.where(is_finite, rates[0], 1))
                kernels.adam(group, rates[number], factor, is_finite)

    def advance(self) -> None:
        for place, state in self._states.items():
            state["step"] += place not in self._idle
