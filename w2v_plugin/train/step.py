"""One update, as a function of weights, optimizer state, batches, learning rate and seed.

The back end runs that function as it is, or captures it once for each shape and replays it. So all
that changes between updates enters as a tensor. Unscaling, clipping and skipping are decided on
the device, and the host never waits for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from w2v_plugin.batching.batches import Batch
from w2v_plugin.batching.shapes import MOST_SHAPES
from w2v_plugin.ctc.packed import PackedTargets, packed_ctc_loss
from w2v_plugin.nn.layout import PackedAudio
from w2v_plugin.nn.transforms import compile_regions, train_only
from w2v_plugin.train.optimizer import Optimizer
from w2v_plugin.train.stacks import Stacks


def clip_losses(logits: Tensor, targets: PackedTargets) -> Tensor:
    """(rows, slots) losses in fp32. No clip here is impossible, so an infinite one is a fault."""
    return packed_ctc_loss(logits.float().log_softmax(-1), targets)


class Outcome(NamedTuple):
    """What an update leaves on the device."""

    figures: Tensor  # the summed loss, the gradient norm before clipping, and the loss scale
    clip_losses: list[Tensor]  # for each batch
    sample_size: int


class Step:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.parallel = optimizer, optimizer.parallel
        self.settings = settings = self.parallel.settings
        self.backend, self.network = settings.backend, self.parallel.network
        self.clip_losses = clip_losses
        # A traced graph and other ranks need every layer.
        alone = settings.devices == 1 and not settings.compiles_shapes
        self.network.w2v_model.skips_dropped_layers = alone
        if settings.compiled:
            # Each shape is compiled for training and for validation.
            torch._dynamo.config.recompile_limit = 8 * MOST_SHAPES
            compile_regions([*self.network.regions(), (self, "clip_losses")])
        self._in_one_piece = optimizer.replayable and not settings.accumulates
        # Between captured pieces the gradients are state, so one piece serves every batch.
        self._keeps_gradients = self.backend.compiles_shapes and not self._in_one_piece
        self._loss = self.backend.place(self.backend.upload(torch.zeros(1)))  # summed so far
        scaling = settings.loss_scaling
        # The loss scale, and the updates since it changed.
        self._scale = self.backend.upload(torch.tensor([scaling.start if scaling else 1.0, 0.0]))
        self._kept: list[Tensor] = []
        self._frozen: bool | None = None

    def __call__(self, batches: Sequence[Batch], number: int) -> Outcome:
        """Makes update `number`, at the optimizer's present learning rate."""
        settings = self.settings
        size = sum(x.totals.clips if settings.sentence_avg else x.totals.labels for x in batches)
        share = self.parallel.averaged_over / max(size, 1)
        numbers = self.backend.upload(torch.tensor([share, *self.optimizer.rates()]))
        inputs = [
            (batch.audio, batch.targets, self._seed(number, place))
            for place, batch in enumerate(batches)
        ]
        if self._in_one_piece:
            figures, *losses = self._run_whole(*inputs[0], numbers)
        else:
            losses = []
            for place, arguments in enumerate(inputs, 1):
                with self.parallel.accumulating(more_to_come=place < len(inputs)):
                    losses += self._run_accumulate(*arguments)
            (figures,) = self._run_apply(numbers)
        self.optimizer.advance()
        return Outcome(figures, losses, size)

    def upload(self, batch: Batch) -> Batch:
        """Safe in the loader's threads."""
        audio, targets = self.backend.upload_rows((batch.audio, batch.targets))
        return replace(batch, audio=audio, targets=targets)

    def _seed(self, update: int, batch: int) -> Tensor:
        """It follows from the batch's place in the run, so a checkpoint needs no random state."""
        entropy = [self.settings.seed, update, self.settings.rank, batch]
        return self.backend.seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def prepare(self, frozen: bool) -> None:
        """Call before each update. It acts when the set of trained weights changes."""
        if frozen == self._frozen:
            return
        train_only(self.network, self.network.trained_weights(frozen))
        if self.settings.compiled and self._frozen is not None:
            # Dynamo does not notice this change, and would go on with graphs that train nothing.
            torch.compiler.reset()
        self._frozen = frozen
        self.parallel.rewrap()
        self.optimizer.prepare()
        state = [*self.network.parameters(), *self.optimizer.tensors(), self._loss, self._scale]
        if self._keeps_gradients:
            self._stacks = Stacks(self.optimizer.trained(), self.parallel)
            self._kept = self._stacks.upload({})
            state += self._kept
        self.backend.begin_steps()
        self._run_whole = self.backend.capture(self._whole, state)
        self._run_accumulate = self.backend.capture(self._accumulate, state)
        self._run_apply = self.backend.capture(self._apply, state, self.optimizer.replayable)

    # The captured functions

    def _whole(
        self, audio: PackedAudio, targets: PackedTargets, seed: Tensor, numbers: Tensor
    ) -> list[Tensor]:
        losses = self._accumulate(audio, targets, seed)
        return [*self._apply(numbers), *losses]

    def _accumulate(self, audio: PackedAudio, targets: PackedTargets, seed: Tensor) -> list[Tensor]:
        """Adds a batch's gradients to the weights', and returns its clips' losses."""
        with self.backend.seeded(seed):
            with self.backend.autocast(self.settings.dtype):
                losses = self.clip_losses(self.parallel.wrapped(audio), targets)
            loss = losses.sum()
            (loss * self._scale[0] if self.settings.loss_scaling else loss).backward()
        self._loss.add_(loss.detach())
        if self._keeps_gradients:
            for kept, new in zip(
                self._kept, self._stacks.stack(self._take_gradients()), strict=True
            ):
                kept.add_(new)
        return [losses.detach()]

    def _take_gradients(self) -> list[Any]:
        """This process's part of each weight's gradient, or None. The weights are left without."""
        self.parallel.finish_gradients()
        gradients = []
        for _, whole, part in self.optimizer.weights:
            gradients.append(None if whole.grad is None else self.parallel.own_part(whole.grad))
            whole.grad = None
            if part is not whole:
                # FSDP may have moved an uneven shard into padded memory since it was built.
                part.data = self.parallel.own_part(whole)
        return gradients

    @torch.no_grad()
    def _apply(self, numbers: Tensor) -> list[Tensor]:
        """Turns the gradients into an update, and clears them."""
        if self._keeps_gradients:
            kept = self._stacks.unstack([stack.clone() for stack in self._kept])
            gradients = [kept.get(place) for place in range(len(self.optimizer.weights))]
        else:
            gradients = self._take_gradients()
        squared_norm = self.backend.kernels.squared_norm([x for x in gradients if x is not None])
        loss, squared_norm = self.parallel.totals(self._loss[0], squared_norm)

        factor = numbers[0] / self._scale[0]
        norm = squared_norm.sqrt() * factor
        figures = torch.stack([loss, norm, self._scale[0]])
        is_finite = (norm.abs() < torch.inf) & (loss.abs() < torch.inf)
        if self.settings.clip_norm > 0:
            factor = factor * (self.settings.clip_norm / (norm + 1e-6)).clamp(max=1)
        self.optimizer.apply(gradients, numbers[1:], factor, is_finite)
        self._adjust_scale(is_finite)
        for total in (self._loss, *self._kept):
            total.zero_()
        return [figures]

    def _adjust_scale(self, is_finite: Tensor) -> None:
        if scaling := self.settings.loss_scaling:
            streak = torch.where(is_finite, self._scale[1] + 1, 0)
            due = streak >= scaling.window
            scale = self._scale[0] * torch.where(is_finite, torch.where(due, 2.0, 1.0), 0.5)
            self._scale.copy_(torch.stack([scale.clamp(min=scaling.least), streak * ~due]))

    # Saving

    def state_dict(self) -> dict[str, Any]:
        """All ranks must call this."""
        scale = self._scale.tolist() if self.settings.loss_scaling else None
        return {"state": self.optimizer.state_dict(), "loss_scale": scale}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Before the first update."""
        self.optimizer.load_state_dict(saved["state"])
        if self.settings.loss_scaling and saved["loss_scale"]:
            self._scale = self.backend.upload(torch.tensor(saved["loss_scale"]))
