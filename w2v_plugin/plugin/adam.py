"""fairseq's Adam as one fused pass, which the device itself skips after an overflow."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor


def adam_step(optimizer: Any, factor: Tensor, sound: Tensor) -> None:
    """Update with each gradient times `factor`, unless `sound` is false.

    The host does not wait to learn that, so a skipped update still counts in the bias correction.
    """
    (group,) = optimizer.param_groups
    by_age: dict[int, list[Tensor]] = defaultdict(list)
    for weight in group["params"]:
        if weight.grad is not None:
            state = optimizer.state[weight]
            state["step"] += 1
            by_age[state["step"]].append(weight)

    lr, (beta1, beta2), decay = group["lr"], group["betas"], group["weight_decay"]
    for age, weights in by_age.items():
        gradients: list[Any] = [weight.grad for weight in weights]
        means = [optimizer.state[weight]["exp_avg"] for weight in weights]
        squares = [optimizer.state[weight]["exp_avg_sq"] for weight in weights]
        correction = math.sqrt(1 - beta2**age)
        if factor.device.type != "xla":
            torch._fused_adamw_(
                weights,
                gradients,
                means,
                squares,
                [],
                [factor.new_full((), age)] * len(weights),
                lr=lr,
                beta1=beta1,
                beta2=beta2,
                weight_decay=decay,
                eps=group["eps"] / correction,  # fairseq adds it before the correction, torch after
                amsgrad=False,
                maximize=False,
                grad_scale=1 / factor,
                found_inf=(~sound).float(),
            )
            continue
        # As Python numbers these would now and then equal another constant, and recompile.
        rates = torch.tensor([lr * correction / (1 - beta1**age), 1 - lr * decay]).to(factor.device)
        size, shrink = rates[0], rates[1]
        for weight, gradient, mean, square in zip(weights, gradients, means, squares, strict=True):
            gradient = gradient * factor
            mean.copy_(torch.where(sound, beta1 * mean + (1 - beta1) * gradient, mean))
            square.copy_(torch.where(sound, beta2 * square + (1 - beta2) * gradient**2, square))
            moved = weight * shrink - size * mean / (square.sqrt() + group["eps"])
            weight.copy_(torch.where(sound, moved, weight))
