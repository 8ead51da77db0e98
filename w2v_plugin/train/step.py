"""One update, as a function of weights, optimizer state, batches, learning rate and seed.

The back end runs that function as it is, or captures it once for each shape and replays it. So all
that changes between updates enters as a tensor. Unscaling, clipping and skipping are decided on
the device, and the host never waits for it. The loss is the registered task's `train_step`.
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

from w2v_plugin.backends.base import Graphs, Program, shapes_of
from w2v_plugin.batching.batch import Batch
from w2v_plugin.batching.shapes import MOST_SHAPES
from w2v_plugin.ctc.packed import reads_lengths_on_device
from w2v_plugin.encoders.network import compile_regions, uncompile_regions
from w2v_plugin.errors import InputError
from w2v_plugin.nn.layers import SelfAttention
from w2v_plugin.train.gradients import (
    BucketedGradients,
    FlatGradients,
    Gradients,
    StackedGradients,
)
from w2v_plugin.train.objective import (
    CLIP_LOSSES,
    SCORES,
    Backward,
    DeviceLog,
    LogOutput,
    Sample,
    StepOutput,
    place_of,
    read_logs,
    upload_additions,
    with_sizes,
)
from w2v_plugin.train.optimizer import Optimizer
from w2v_plugin.train.parallel import OwnSums


def allow_every_shape() -> None:
    """Raises Dynamo's limit, as each shape is compiled frozen, unfrozen and for validation."""
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, 8 * MOST_SHAPES)


class BatchResult(NamedTuple):
    """What a batch leaves on the device."""

    log: DeviceLog
    details: Tensor | None = None  # in training each clip's loss, if logged; else the scores


class Outcome(NamedTuple):
    """What an update leaves on the device."""

    figures: Tensor  # the summed loss, the sample size, the gradient norm and the loss scale
    batches: list[BatchResult]


class Step:
    """Makes updates and validates batches, in the fastest form that the back end has."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.parallel = optimizer, optimizer.parallel
        self.settings = settings = self.parallel.settings
        self.backend, self.objective = settings.backend, self.parallel.objective
        self.network = self.objective.network
        self.compiled = False  # see `set_compiled`
        self._regions = [*self.network.regions(), (self.objective.criterion, "clip_losses")]
        in_pieces = settings.accumulates or settings.may_record or settings.sums_gradients
        self._in_one_piece = optimizer.replayable and not in_pieces
        self._sums = self._zeros()  # of the loss and the sample size, so far
        scaling = settings.loss_scaling
        # The loss scale, and the updates since it changed.
        self._scale = self.backend.upload(torch.tensor([scaling.start if scaling else 1.0, 0.0]))
        self._gradients = Gradients(optimizer)
        self._graphs: list[Graphs] = []
        self._graph_fault: str | None = None
        self._arranged = False  # for the trained weights, and for `compiled`
        self._weights = self.objective.named_weights()
        self._trained: list[bool] = []  # for each of those
        self._number = 0  # of the update
        self._logged: dict[Any, list[str]] = {}  # a replay returns only the values of these names
        self._run_validate = self._capture(self._validate, [])
        # An error now leaves some weights updated. A replay that fails leaves none readable.
        self.half_applied = False

    def _zeros(self) -> Tensor:
        return self.backend.place(self.backend.upload(torch.zeros(2)))

    def __call__(self, batches: Sequence[Batch]) -> Outcome:
        """Makes the prepared update, at the optimizer's present learning rate."""
        number, samples = self._number, [self.sample_of(batch) for batch in batches]
        numbers = self._numbers(self.parallel.averaged_over)
        if self._in_one_piece:
            figures, *outputs = self._run_whole(samples[0], self._seed(number, 0), numbers)
            results = [self._result(samples[0], outputs)]
        else:
            results = []
            for place, sample in enumerate(samples):
                with self._accumulating(more_to_come=place + 1 < len(samples)):
                    outputs = self._run_accumulate(sample, self._seed(number, place))
                results.append(self._result(sample, outputs))
            self._gradients.add_up(self._sums)
            (figures,) = self._run_apply(numbers)
        self.optimizer.advance()
        self.half_applied = False
        return Outcome(figures, results)

    def validate(self, sample: Sample) -> tuple[LogOutput, Tensor]:
        """Returns a batch's logging output and its frames' scores, on the host."""
        log, scores = self._result(sample, self._run_validate(sample))
        assert scores is not None
        return read_logs([log], self.backend.to_host)[0], self.backend.to_host([scores])[0]

    def _result(self, sample: Sample, outputs: list[Tensor]) -> BatchResult:
        values, *details = outputs
        return BatchResult(DeviceLog(self._logged[self._key(sample)], values), *details)

    def _key(self, sample: Sample) -> Any:
        return self.network.training, shapes_of(sample["target"])

    def _numbers(self, multiplier: float) -> Tensor:
        """Uploads the gradients' multiplier and the optimizer's rates. NaN skips the update."""
        return self.backend.upload(torch.tensor([float(multiplier), *self.optimizer.rates()]))

    def _accumulating(self, more_to_come: bool) -> contextlib.AbstractContextManager[Any]:
        self._gradients.expect(more_to_come)
        return self.parallel.accumulating(more_to_come)

    def upload(self, batch: Batch) -> Batch:
        """Sends a batch to the device. It is safe in the loader's threads."""
        if not reads_lengths_on_device(self.backend.device):
            return replace(batch, audio=self.backend.upload_rows(batch.audio))
        audio, targets = self.backend.upload_rows((batch.audio, batch.targets))
        return replace(batch, audio=audio, targets=targets)

    def sample_of(self, batch: Batch) -> Sample:
        """Returns the task's sample for an uploaded batch, with what it adds uploaded too."""
        task = self.objective.task
        sample = task.make_sample(batch)
        return (
            upload_additions(sample, batch, self.backend, task)
            if self.settings.subclassed
            else sample
        )

    def _seed(self, update: int, batch: int) -> Tensor | None:
        """Seeds a batch by its place in the run, so that a checkpoint needs no random state."""
        entropy = [self.settings.seed, update, self.settings.rank, batch]
        return self.backend.seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def prepare(self, number: int) -> None:
        """Readies update `number`, and rebuilds the step if that trains other weights.

        All ranks call it, before a real update or a rehearsed one.
        """
        self._number = number
        self.objective.model.set_num_updates(number)
        trained = [weight.requires_grad for weight in self._weights.values()]
        if trained != self._trained:
            known = {weight.name for weight in self.optimizer.weights}
            if stray := [x for x, y in self._weights.items() if y.requires_grad and x not in known]:
                raise InputError(
                    f"{place_of(type(self.objective.model))} trains {stray[0]}, which the run's "
                    "options freeze. See model.feature_grad_mult, freeze_layers and adapters_only."
                )
            self._disarrange()
            self.parallel.rewrap()
            self.optimizer.prepare()
            self._trained = trained
        self._arrange()

    def set_compiled(self, compiled: bool) -> None:
        """Compiles the layers and the loss, or undoes that. The compiler's cache keeps them."""
        if compiled != self.compiled:
            allow_every_shape()
            if self.settings.subclassed:  # or one layer's graph would serve another with hooks
                torch._dynamo.config.skip_nnmodule_hook_guards = False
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
        """Whether LayerDrop saves work. A traced graph and other ranks need every layer."""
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
        sums = [self._sums, *self._gradients.tensors]
        state = [*self.optimizer.tensors(), self._scale, *sums]
        self.backend.begin_steps()
        self._run_whole = self._capture(self._whole, state)
        self._run_accumulate = self._capture(self._accumulate, state)
        state = [*self._weights.values(), *state]
        self._run_apply = self.backend.capture(self._apply, state, self.optimizer.replayable)
        if graphed:
            buffers = self.objective.buffers()
            self._run_accumulate = passes = self._record(self._accumulate, sums + buffers)
            if isinstance(self._gradients, BucketedGradients):
                self._gradients.graphs = passes
            if self.optimizer.replayable:
                self._run_apply = self._record(self._apply, state)
        self._arranged = True

    def _capture(self, function: Program, state: Sequence[Tensor]) -> Program:
        """Captures a function that calls the task, unless a subclass rules that out."""
        state = [*self._weights.values(), *self.objective.buffers(), *state]
        return self.backend.capture(function, state, fixed=not self.settings.uncaptured)

    def _why_no_graphs(self) -> str | None:
        if self.settings.uncaptured:
            return self.settings.uncaptured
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
        """Returns the plan's lines on how a rehearsed update runs."""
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

    def rehearse(self, samples: Sequence[Sample]) -> None:
        """Runs the passes of an update that changes nothing, and waits for them.

        Where the optimizer is compiled too, it runs, and skips the update.
        """
        if not self.backend.compiles_shapes:
            with self.gradients_of(samples):
                return self.backend.wait()
        self._arrange()
        numbers = self._numbers(math.nan)
        for sample in samples:
            if self._in_one_piece:
                results = self._run_whole(sample, self._seed(0, 0), numbers)
            else:
                results = self._run_accumulate(sample, self._seed(0, 0))
        if not self.optimizer.replayable:  # it would count the update, so the sums are made anew
            self._sums = self._zeros()
            self._disarrange()
        elif not self._in_one_piece:
            results = self._run_apply(numbers)
        self.half_applied = False
        self.backend.to_host(results)

    def rehearse_optimizer(self) -> None:
        """Records the optimizer's graph, if it has one, in an update that it skips."""
        if isinstance(self._run_apply, Graphs):
            with self.keeping_loss_scale():
                self._run_apply(self._numbers(math.nan))
            self.half_applied = False
            self._disarrange()  # the graph's check proves nothing until an update is real

    @contextlib.contextmanager
    def keeping_loss_scale(self) -> Iterator[None]:
        before = self._scale.clone()
        try:
            yield
        finally:
            self._scale.copy_(before)

    @contextlib.contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        """Undoes what made-up batches do to a subclass's buffers, such as running statistics."""
        before = [(x, self.backend.to_host([x])[0].clone()) for x in self.objective.buffers()]
        yield
        for buffer, value in before:
            buffer.copy_(self.backend.upload(value))
            self.backend.finish_step()  # a replay takes only finished tensors

    @torch.no_grad()
    def restore(self, parts: Sequence[Tensor]) -> None:
        """Sets this process's part of each of the optimizer's weights, from the host."""
        for weight, value in zip(self.optimizer.weights, parts, strict=True):
            split = self.backend.drives_all_devices
            weight.part.copy_(self.parallel.place(value, weight.whole) if split else value)
        self.backend.finish_step()  # a replay takes only finished tensors

    def scale_loss_by(self, factor: float) -> None:
        self._scale[0] *= factor

    @contextlib.contextmanager
    def fixed_draws(self) -> Iterator[None]:
        """Gives the plain and the compiled step the same masks within the block.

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
    def gradients_of(self, samples: Sequence[Sample]) -> Iterator[dict[str, Tensor]]:
        """Lends this rank's gradients of some batches, by name, with no layer skipped."""
        self._arrange()
        model = self.network.w2v_model
        model.skips_dropped_layers = False
        try:
            with self._accumulating(more_to_come=True):
                for place, sample in enumerate(samples):
                    self._run_accumulate(sample, self._seed(0, place))
                pairs = zip(self.optimizer.weights, self._gradients.take(), strict=True)
                yield {weight.name: gradient for weight, gradient in pairs if gradient is not None}
        finally:
            model.skips_dropped_layers = self.skips_dropped_layers
            self._gradients.clear()
            self._sums.zero_()

    # The captured functions

    def _whole(self, sample: Sample, seed: Any, numbers: Tensor) -> list[Tensor]:
        outputs = self._accumulate(sample, seed)
        return [*self._apply(numbers), *outputs]

    def _accumulate(self, sample: Sample, seed: Any) -> list[Tensor]:
        """Adds a batch's gradients to the weights', and returns what it logged."""
        task, criterion, sample = self.objective.task, self.objective.criterion, with_sizes(sample)
        scale = self._scale[0] if self.settings.loss_scaling else None
        self._gradients.before_backward()
        with self.backend.seeded(seed), Backward(self.backend, self.settings.dtype, scale) as way:
            output = task.train_step(sample, self.parallel.wrapped, criterion, way, self._number)
        if not way.called:
            raise InputError(f"{place_of(task.train_step)} must call optimizer.backward(loss).")
        values = self._log(sample, output)
        self._sums.add_(values[:2])
        self._gradients.after_backward()
        return [values, *([output[2][CLIP_LOSSES].detach()] if CLIP_LOSSES in output[2] else [])]

    @torch.no_grad()
    def _validate(self, sample: Sample) -> list[Tensor]:
        task, sample = self.objective.task, with_sizes(sample)
        with self.backend.autocast(self.settings.dtype), self.rolled():
            output = task.valid_step(sample, self.objective.model, self.objective.criterion)
        if SCORES not in output[2]:
            raise InputError(
                f"{place_of(task.valid_step)} logs no {SCORES}, which the error rates need. Start "
                "from the logging output of super().valid_step."
            )
        return [self._log(sample, output), output[2][SCORES]]

    def _log(self, sample: Sample, output: StepOutput) -> Tensor:
        log = DeviceLog.of(output, sample, self.backend.device, type(self.objective.criterion))
        self._logged[self._key(sample)] = log.names
        return log.values

    @torch.no_grad()
    def _apply(self, numbers: Tensor) -> list[Tensor]:
        """Turns the gradients into an update, and clears them."""
        gradients = self._gradients.take()
        squared_norm = self.optimizer.squared_norm(gradients)
        sums, squared_norm = self.parallel.totals(self._sums, squared_norm)
        loss, size = sums.unbind()

        factor = numbers[0] / torch.where(size > 0, size, 1) / self._scale[0]
        norm = squared_norm.sqrt() * factor
        figures = torch.stack([loss, size, norm, self._scale[0]])
        is_finite = (norm.abs() < torch.inf) & (loss.abs() < torch.inf)
        if self.settings.clip_norm > 0:
            factor = factor * (self.settings.clip_norm / (norm + 1e-6)).clamp(max=1)
        self.half_applied = True
        self.optimizer.apply(gradients, numbers[1:], factor, is_finite)
        self._adjust_scale(is_finite)
        self._gradients.clear()
        self._sums.zero_()
        return [figures]

    def _adjust_scale(self, is_finite: Tensor) -> None:
        if scaling := self.settings.loss_scaling:
            streak = torch.where(is_finite, self._scale[1] + 1, 0)
            due = streak >= scaling.window
            scale = self._scale[0] * torch.where(is_finite, torch.where(due, 2.0, 1.0), 0.5)
            self._scale.copy_(torch.stack([scale.clamp(min=scaling.least), streak * ~due]))

    # Saving

    def state_dict(self) -> dict[str, Any]:
        """Returns the optimizer's state and the loss scale. All ranks call it."""
        scale = self._scale.tolist() if self.settings.loss_scaling else None
        return {"state": self.optimizer.state_dict(), "loss_scale": scale}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Takes what `state_dict` returned, before the first update."""
        self.optimizer.load_state_dict(saved["state"])
        if self.settings.loss_scaling and saved["loss_scale"]:
            self._scale = self.backend.upload(torch.tensor(saved["loss_scale"]))
