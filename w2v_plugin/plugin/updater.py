"""Turns gradients into an update: unscaling, clipping, and keeping non-finite values out.

All of it is decided on the device, so that the host need not wait for a step to end.
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
from fairseq import optim
from fairseq.optim import lr_scheduler
from torch import Tensor

from w2v_plugin import devices
from w2v_plugin.errors import InputError
from w2v_plugin.plugin.adam import adam_step
from w2v_plugin.plugin.parallel import OneDevice


class LossScale:
    """For fp16: halved at an overflow, and doubled after `window` updates without one."""

    def __init__(self, cfg: Any, count: int, device: torch.device) -> None:
        common = cfg.common
        self.window = common.fp16_scale_window or 2**14 // count // cfg.optimization.update_freq[0]
        self.least = max(common.threshold_loss_scale or 0, common.min_loss_scale)
        self.value = torch.tensor(float(common.fp16_init_scale), device=device)
        self.streak = torch.zeros((), device=device)

    def update(self, sound: Tensor) -> None:
        streak = torch.where(sound, self.streak + 1, 0)
        due = streak >= self.window
        changed = self.value * torch.where(sound, torch.where(due, 2.0, 1.0), 0.5)
        self.value, self.streak = changed.clamp(min=self.least), torch.where(due, 0, streak)


def _optimizer_options(cfg: Any) -> Any:
    """Optimizers from before hydra, such as `sgd`, get neither their defaults nor `lr` from it."""
    if cfg.optimizer._name in optim.OPTIMIZER_DATACLASS_REGISTRY:
        return cfg.optimizer
    parser = argparse.ArgumentParser()
    optim.OPTIMIZER_REGISTRY[cfg.optimizer._name].add_args(parser)
    options = {**vars(parser.parse_args([])), "lr": cfg.optimization.lr}
    for key in cfg.optimizer.keys() - options.keys() - {"_name"}:
        raise InputError(f"{cfg.optimizer._name} has no option {key}: add '~optimizer.{key}'.")
    return argparse.Namespace(**{**options, **cfg.optimizer, "optimizer": cfg.optimizer._name})


class Updater:
    def __init__(self, cfg: Any, parallel: OneDevice) -> None:
        self.parallel, self.setup = parallel, parallel.setup
        self.name, self.clip_norm = cfg.optimizer._name, cfg.optimization.clip_norm
        self.weights = {n: p for n, p in parallel.model.named_parameters() if p.requires_grad}
        self.parts = {name: parallel.own_part(weight) for name, weight in self.weights.items()}
        if self.name == "adam":
            if cfg.optimizer.fp16_adam_stats:
                raise InputError(
                    "optimizer.fp16_adam_stats is not supported: Adam's state is fp32."
                )
            cfg.optimizer.use_old_adam = True  # only its settings are used, so Apex's is no help
        parts = [part.requires_grad_() for part in self.parts.values()]
        self.optimizer = optim.build_optimizer(_optimizer_options(cfg), parts)
        self.scheduler = lr_scheduler.build_lr_scheduler(cfg.lr_scheduler, self.optimizer)
        self.scale: LossScale | None = None
        if self.setup.dtype == torch.float16:
            self.scale = LossScale(cfg, self.setup.devices, self.setup.device)
        # With gradients that are always there, one XLA graph serves every batch of an update.
        self._keeps_gradients = self.setup.on_xla and max(cfg.optimization.update_freq) > 1
        self._weight_of = {self.parts[name]: weight for name, weight in self.weights.items()}

    def _zeros_like(self, weight: Tensor) -> Tensor:
        return self.parallel.place(torch.zeros(weight.shape), weight)

    def begin(self) -> None:
        """State is made before the step is traced, or XLA's first graph would be a new one."""
        for part, weight in self._weight_of.items():
            if not weight.requires_grad:
                continue
            if self.name == "adam" and not self.optimizer.optimizer.state[part]:
                moments = {key: self._zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
                self.optimizer.optimizer.state[part].update(moments, step=0)
            if self._keeps_gradients and weight.grad is None:
                weight.grad = self._zeros_like(weight)
        self._loss = torch.zeros(1).to(self.setup.device, non_blocking=True)

    def backward(self, loss: Tensor) -> None:
        (loss * self.scale.value if self.scale else loss).backward()

    def end_batch(self, clip_losses: Tensor) -> None:
        self._loss = self._loss + clip_losses.sum()
        if self._keeps_gradients:
            devices.finish_step(self.setup.device)

    @torch.no_grad()
    def step(self, sample_size: int) -> Tensor:
        """Returns the summed loss, the gradient norm before clipping, and the loss scale."""
        parallel, device = self.parallel, self.setup.device
        parallel.finish_gradients()
        gradients = []
        for part, weight in self._weight_of.items():
            if weight.grad is not None:
                gradients.append(parallel.own_part(weight.grad))
                if part is not weight:
                    # FSDP may have moved an uneven shard into padded memory since it was built.
                    part.data, part.grad = parallel.own_part(weight), gradients[-1]
        if self.setup.on_xla:
            # Every reduction is a kernel to compile, so the many small vectors share one.
            vectors = torch.cat([gradient for gradient in gradients if gradient.dim() == 1])
            pieces = [vectors, *(gradient for gradient in gradients if gradient.dim() != 1)]
            squares = torch.stack([(piece * piece).sum() for piece in pieces])
        else:
            squares = torch.stack(torch._foreach_norm(gradients)).square()
        loss, squared_norm = parallel.totals(self._loss[0], squares.sum())

        scale = self.scale.value if self.scale else torch.ones_like(loss)
        share = torch.tensor([parallel.averaged_over / max(sample_size, 1)])
        factor = share.to(device, non_blocking=True)[0] / scale
        norm = squared_norm.sqrt() * factor
        sound = (norm.abs() < torch.inf) & (loss.abs() < torch.inf)
        if self.clip_norm > 0:
            factor = factor * (self.clip_norm / (norm + 1e-6)).clamp(max=1)
        if self.name == "adam":
            adam_step(self.optimizer.optimizer, factor, sound)
        else:
            self._step_any(gradients, factor, sound)
        if self.scale:
            self.scale.update(sound)
        for part, weight in self._weight_of.items():
            if self._keeps_gradients and weight.grad is not None:
                weight.grad.zero_()
            else:
                part.grad = weight.grad = None
        return torch.stack([loss, norm, scale])

    def _step_any(self, gradients: list[Tensor], factor: Tensor, sound: Tensor) -> None:
        """Any other of fairseq's optimizers. Off XLA this waits for the device."""
        for gradient in gradients:
            gradient.copy_(torch.where(sound, gradient * factor, 0))
        if not self.setup.on_xla:
            if sound:
                self.optimizer.step()
            return
        held = [*self.parts.values()]
        for state in self.optimizer.optimizer.state.values():
            held += [x for x in state.values() if torch.is_tensor(x) and x.device == sound.device]
        before = [tensor.clone() for tensor in held]
        self.optimizer.step()
        for tensor, old in zip(held, before, strict=True):
            tensor.copy_(torch.where(sound, tensor, old))

    def state_dict(self) -> dict[str, Any]:
        """Whole tensors by weight name, whatever the sharding. All ranks must call this."""
        state = {
            name: dict(self.optimizer.optimizer.state[part])
            for name, part in self.parts.items()
            if self.optimizer.optimizer.state.get(part)
        }
        places = [
            (name, key)
            for name, values in state.items()
            for key, value in values.items()
            if torch.is_tensor(value) and value.dim()
        ]
        parts = [state[name][key] for name, key in places]
        wholes = self.parallel.collect(parts, [self.weights[name] for name, _ in places])
        for (name, key), whole in zip(places, wholes, strict=False):
            state[name][key] = whole
        scale = [float(self.scale.value), float(self.scale.streak)] if self.scale else None
        return {"state": state, "loss_scale": scale}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, values in saved["state"].items():
            if name in self.parts:
                self.optimizer.optimizer.state[self.parts[name]] = {
                    key: self.parallel.place(value, self.weights[name])
                    if torch.is_tensor(value) and value.dim()
                    else value
                    for key, value in values.items()
                }
        if self.scale and saved["loss_scale"]:
            self.scale.value, self.scale.streak = self.scale.value.new_tensor(saved["loss_scale"])
