"""One update, as a function of weights, optimizer state, batches, learning rate and seed.

The back end runs that function as it is, or captures it once for each shape and replays it. So all
that changes between updates enters as a tensor. Unscaling, clipping and skipping are decided on
the device, and the host never waits for it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from w2v_plugin.backends.base import Graphs, Program
from w2v_plugin.batching.batch import Batch
from w2v_plugin.ctc.packed import PackedTargets, packed_ctc_loss, reads_lengths_on_device
from w2v_plugin.encoders.network import compile_regions, train_only, uncompile_regions
from w2v_plugin.nn.layers import SelfAttention
from w2v_plugin.nn.layout import PackedAudio
from w2v_plugin.train.gradients import (
    BucketedGradients,
    FlatGradients,
    Gradients,
    StackedGradients,
)
from w2v_plugin.train.kernels import allow_every_shape
from w2v_plugin.train.optimizer import Optimizer
from w2v_plugin.train.parallel import OwnSums

Rows = tuple[PackedAudio, PackedTargets]


def clip_losses(logits: Tensor, targets: PackedTargets) -> Tensor:
    """(rows, slots) losses in fp32. No clip here is impossible, so an infinite one is a fault."""
    return packed_ctc_loss(logits, targets, normalize=True)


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
        self.compiled = False  # see `set_compiled`
        self._regions = [*self.network.regions(), (self, "clip_losses")]
        in_pieces = settings.accumulates or settings.may_record
        self._in_one_piece = optimizer.replayable and not in_pieces
        self._loss = self._zero()  # summed so far
        scaling = settings.loss_scaling
        # The loss scale, and the updates since it changed.
        self._scale = self.backend.upload(torch.tensor([scaling.start if scaling else 1.0, 0.0]))
        self._gradients = Gradients(optimizer)
        self._graphs: list[Graphs] = []
        self._graph_fault: str | None = None
        self._arranged = False  # for the trained weights, and for `compiled`
        self._frozen: bool | None = None
        # An error now leaves some weights updated. A replay that fails leaves none readable.
        self.half_applied = False

    def _zero(self) -> Tensor:
        return self.backend.place(self.backend.upload(torch.zeros(1)))

    def __call__(self, batches: Sequence[Batch], number: int) -> Outcome:
        """Makes update `number`, at the optimizer's present learning rate."""
        settings = self.settings
        size = sum(x.totals.clips if settings.sentence_avg else x.totals.labels for x in batches)
        share = self.parallel.averaged_over / max(size, 1)
        numbers = self.backend.upload(torch.tensor([share, *self.optimizer.rates()]))
        if self._in_one_piece:
            (batch,) = batches
            seed = self._seed(number, 0)
            figures, *losses = self._run_whole(batch.audio, batch.targets, seed, numbers)
        else:
            losses = []
            for place, batch in enumerate(batches):
                with self._accumulating(more_to_come=place + 1 < len(batches)):
                    seed = self._seed(number, place)
                    losses += self._run_accumulate(batch.audio, batch.targets, seed)
            self._gradients.add_up(self._loss)
            (figures,) = self._run_apply(numbers)
        self.optimizer.advance()
        self.half_applied = False
        return Outcome(figures, losses, size)

    def _accumulating(self, more_to_come: bool) -> contextlib.AbstractContextManager[Any]:
        self._gradients.expect(more_to_come)
        return self.parallel.accumulating(more_to_come)

    def upload(self, batch: Batch) -> Batch:
        """Safe in the loader's threads."""
        audio, targets = self.upload_rows(batch.audio, batch.targets)
        return replace(batch, audio=audio, targets=targets)

    def upload_rows(self, audio: PackedAudio, targets: PackedTargets) -> Rows:
        if reads_lengths_on_device(self.backend.device):
            return self.backend.upload_rows((audio, targets))
        return self.backend.upload_rows(audio), targets

    def _seed(self, update: int, batch: int) -> Tensor | None:
        """It follows from the batch's place in the run, so a checkpoint needs no random state."""
        entropy = [self.settings.seed, update, self.settings.rank, batch]
        return self.backend.seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def prepare(self, frozen: bool) -> None:
        """Call before each update, on all ranks. It acts when the trained weights change."""
        if frozen != self._frozen:
            train_only(self.network, self.network.trained_weights(frozen))
            self._disarrange()
            self.parallel.rewrap()
            self.optimizer.prepare()
            self._frozen = frozen
        self._arrange()

    def set_compiled(self, compiled: bool) -> None:
        """What has been compiled once stays in the compiler's cache."""
        if compiled != self.compiled:
            allow_every_shape()
            self.backend.kernels.draws.add_switch(self.backend.device)
            (compile_regions if compiled else uncompile_regions)(self._regions)
            self.compiled = compiled
            self._disarrange()

    @property
    def specialised(self) -> bool:
        """Whether the step has the form that is slow to build: compiled, or on XLA unrolled."""
        return self.compiled or not self.network.w2v_model.rolls_layers

    def specialise(self, wanted: bool) -> None:
        if not self.backend.compiles_shapes:
            self.set_compiled(wanted)
        elif wanted != self.specialised:
            self.network.w2v_model.rolls_layers = not wanted
            self._disarrange()

    @contextlib.contextmanager
    def rolled(self) -> Iterator[None]:
        """On XLA, rolls the layers for work that is too rare to repay unrolling."""
        encoder = self.network.w2v_model
        rolls, encoder.rolls_layers = encoder.rolls_layers, True
        try:
            yield
        finally:
            encoder.rolls_layers = rolls

    @property
    def forms(self) -> tuple[str, str]:
        """The names of the usual form and of the specialised one."""
        return ("rolled", "unrolled") if self.backend.compiles_shapes else ("plain", "compiled")

    @property
    def skips_dropped_layers(self) -> bool:
        """A traced graph and other ranks need every layer."""
        traced = self.backend.compiles_shapes or self.compiled or self.settings.compile
        return self.settings.devices == 1 and not traced

    def _disarrange(self) -> None:
        """Frees the gradients and the graphs, before others take their place."""
        self.release()
        self._graph_fault = self._fault_of_graphs()
        self._gradients.close()
        self._gradients, self._graphs, self._arranged = Gradients(self.optimizer), [], False
        self._run_accumulate: Program = self._accumulate
        self._run_apply: Program = self._apply

    def _arrange(self) -> None:
        """Lays the gradients out, and captures the update."""
        if self._arranged:
            return
        self.network.w2v_model.skips_dropped_layers = self.skips_dropped_layers
        graphed = self.compiled and not self._why_no_graphs()
        if isinstance(self.parallel, OwnSums):
            self._gradients = BucketedGradients(self.optimizer)
        elif graphed:
            self._gradients = FlatGradients(self.optimizer)
        elif self.backend.compiles_shapes and not self._in_one_piece:
            # Between captured pieces the gradients are state, so one piece serves every batch.
            self._gradients = StackedGradients(self.optimizer)
        sums = [self._loss, *self._gradients.tensors]
        state = [*self.network.parameters(), *self.optimizer.tensors(), self._scale, *sums]
        self.backend.begin_steps()
        self._run_whole = self.backend.capture(self._whole, state)
        self._run_accumulate = self.backend.capture(self._accumulate, state)
        self._run_apply = self.backend.capture(self._apply, state, self.optimizer.replayable)
        if graphed:
            self._run_accumulate = passes = self._record(self._accumulate, sums)
            if isinstance(self._gradients, BucketedGradients):
                self._gradients.graphs = passes
            if self.optimizer.replayable:
                self._run_apply = self._record(self._apply, state)
        self._arranged = True

    def _why_no_graphs(self) -> str | None:
        if self.settings.sharded:
            return "fully_sharded exchanges weights inside the step"
        if not (self.settings.may_record and reads_lengths_on_device(self.backend.device)):
            return "torch's CTC reads lengths on the host"
        # It saves the generator's state, which 2.9 refuses to tell (pytorch issue 162504).
        if self.network.regularisation.checkpoint_activations and torch.__version__ < "2.10":
            return "recording model.checkpoint_activations needs torch 2.10"
        return self._fault_of_graphs()

    def _fault_of_graphs(self) -> str | None:
        return next((graphs.fault for graphs in self._graphs if graphs.fault), self._graph_fault)

    def _record(self, function: Program, edited: Sequence[Tensor]) -> Graphs:
        self._graphs.append(self.backend.record(function, edited))
        return self._graphs[-1]

    def release(self) -> None:
        """Frees the memory that graphs hold between updates, so that validation can use it."""
        for graphs in self._graphs:
            graphs.release()

    def describe(self) -> list[str]:
        """The plan's lines on how a rehearsed update runs."""
        lines, name = [], self.optimizer.name
        if self.compiled and self.backend.records_graphs:
            reason = self._why_no_graphs()
            lines.append(
                f"step: no graph, as {reason}" if reason else "step: replayed as CUDA graphs"
            )
        if self.backend.reports_full_memory and not self.optimizer.replayable:
            lines.append(f"step: the host waits in each update for {name}; only adam is fused")
        return lines

    # Before a run

    def rehearse(self, batches: Sequence[Rows]) -> None:
        """Runs the passes of an update that changes nothing, and waits for them.

        Where the optimizer is compiled too, it runs, and skips the update.
        """
        if not self.backend.compiles_shapes:
            with self.gradients_of(batches):
                return self.backend.wait()
        self._arrange()
        numbers = self._skipping()
        for batch in batches:
            if self._in_one_piece:
                results = self._run_whole(*batch, self._seed(0, 0), numbers)
            else:
                results = self._run_accumulate(*batch, self._seed(0, 0))
        if not self.optimizer.replayable:  # it would count the update, so the sums are made anew
            self._loss = self._zero()
            self._disarrange()
        elif not self._in_one_piece:
            results = self._run_apply(numbers)
        self.half_applied = False
        self.backend.to_host(results)

    def rehearse_optimizer(self) -> None:
        """Records the optimizer's graph, if it has one, in an update that it skips."""
        if isinstance(self._run_apply, Graphs):
            with self.keeping_loss_scale():
                self._run_apply(self._skipping())
            self.half_applied = False
            self._disarrange()  # the graph's check proves nothing until an update is real

    def _skipping(self) -> Tensor:
        """The numbers of an update whose gradient norm is NaN."""
        return self.backend.upload(torch.tensor([math.nan, *self.optimizer.rates()]))

    @contextlib.contextmanager
    def keeping_loss_scale(self) -> Iterator[None]:
        before = self._scale.clone()
        try:
            yield
        finally:
            self._scale.copy_(before)

    def scale_loss_by(self, factor: float) -> None:
        self._scale[0] *= factor

    @contextlib.contextmanager
    def fixed_draws(self) -> Iterator[None]:
        """Within the block the plain and the compiled step have the same masks.

        Attention draws inside torch's kernel, so its dropout is off.
        """
        layers = [x for x in self.network.modules() if isinstance(x, SelfAttention)]
        try:
            for layer in layers:
                layer.dropout_rate = 0.0
            with self.backend.kernels.draws.fixed():
                yield
        finally:
            for layer in layers:
                layer.dropout_rate = self.network.regularisation.attention_dropout
            self._disarrange()  # so that the graphs are checked with random masks too

    @contextlib.contextmanager
    def gradients_of(self, batches: Sequence[Rows]) -> Iterator[dict[str, Tensor]]:
        """Lends this rank's gradients of some batches, by name, with no layer skipped."""
        self._arrange()
        model = self.network.w2v_model
        model.skips_dropped_layers = False
        try:
            with self._accumulating(more_to_come=True):
                for place, batch in enumerate(batches):
                    self._run_accumulate(*batch, self._seed(0, place))
                pairs = zip(self.optimizer.weights, self._gradients.take(), strict=True)
                yield {weight.name: gradient for weight, gradient in pairs if gradient is not None}
        finally:
            model.skips_dropped_layers = self.skips_dropped_layers
            self._gradients.clear()
            self._loss.zero_()

    # The captured functions

    def _whole(
        self, audio: PackedAudio, targets: PackedTargets, seed: Any, numbers: Tensor
    ) -> list[Tensor]:
        losses = self._accumulate(audio, targets, seed)
        return [*self._apply(numbers), *losses]

    def _accumulate(self, audio: PackedAudio, targets: PackedTargets, seed: Any) -> list[Tensor]:
        """Adds a batch's gradients to the weights', and returns its clips' losses."""
        self._gradients.before_backward()
        with self.backend.seeded(seed):
            with self.backend.autocast(self.settings.dtype):
                losses = self.clip_losses(self.parallel.wrapped(audio), targets)
            loss = losses.sum()
            (loss * self._scale[0] if self.settings.loss_scaling else loss).backward()
        self._loss.add_(loss.detach())
        self._gradients.after_backward()
        return [losses.detach()]

    @torch.no_grad()
    def _apply(self, numbers: Tensor) -> list[Tensor]:
        """Turns the gradients into an update, and clears them."""
        gradients = self._gradients.take()
        squared_norm = self.optimizer.squared_norm(gradients)
        loss, squared_norm = self.parallel.totals(self._loss[0], squared_norm)

        factor = numbers[0] / self._scale[0]
        norm = squared_norm.sqrt() * factor
        figures = torch.stack([loss, norm, self._scale[0]])
        is_finite = (norm.abs() < torch.inf) & (loss.abs() < torch.inf)
        if self.settings.clip_norm > 0:
            factor = factor * (self.settings.clip_norm / (norm + 1e-6)).clamp(max=1)
        self.half_applied = True
        self.optimizer.apply(gradients, numbers[1:], factor, is_finite)
        self._adjust_scale(is_finite)
        self._gradients.clear()
        self._loss.zero_()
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
