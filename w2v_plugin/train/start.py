"""What happens once before a run's first update, with what can fail soonest first."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from w2v_plugin.backends.base import Program
from w2v_plugin.batching.epochs import Epochs
from w2v_plugin.batching.packed_split import PackedSplit
from w2v_plugin.train import plan
from w2v_plugin.train.compiling import Length, decide
from w2v_plugin.train.features import Features
from w2v_plugin.train.kernels import choose_kernels
from w2v_plugin.train.rehearsal import Workload, rehearse
from w2v_plugin.train.step import Step

_FROZEN_SHARE = 1 / 3  # of an update's work, when only the output layer has a backward pass


def start(
    step: Step,
    features: Features,
    loaders: Sequence[Epochs],
    validate: Program,
    schedule: plan.Schedule,
    done: int,
    replan: Callable[[PackedSplit], PackedSplit] | None,
) -> None:
    """Plans and checks a run that has made `done` updates. The first loader is for training.

    With `replan`, which `compiling.decide` takes, it is still open which form the step takes.
    """
    (training, *validation), backend = (x.data for x in loaders), step.backend
    left = schedule.updates_left(loaders[0], done)
    frozen = min(left, max(0, schedule.freeze_updates - done))
    phases = [False] * (left > frozen or not frozen) + [True] * bool(frozen)
    work = Workload(training, validation, phases, validate)

    cached = features.choose(work.splits)
    plan.show_plan(step, loaders[0], schedule, bool(frozen))
    plan.show_validation_plan(validation, schedule)
    plan.show(cached)
    plan.show(choose_kernels(step.parallel, work.shapes, step.compiled))
    if step.settings.compile is None and not replan:
        plan.show([f"step: {step.forms[step.specialised]}, as before the resume"])
    if backend.reports_full_memory or backend.compiles_shapes or step.compiled:
        plan.show(rehearse(step, work))
    peak = backend.peak_memory()
    if replan:
        updates = left if phases[0] else left - (1 - _FROZEN_SHARE) * frozen
        length = Length(updates, schedule.batches_an_update, schedule.most_seconds or math.inf)
        winner, text = decide(step, work, length, replan)
        plan.show([text])
        for loader, data in zip(loaders, winner.splits if winner else (), strict=False):
            peak = backend.peak_memory()
            if data.shapes != loader.data.shapes:
                loader.reshape(data)
                plan.show_shapes(data)
    if backend.reports_full_memory:
        without = "" if step.optimizer.replayable else f", without {step.optimizer.name}'s state"
        plan.show([f"every step was rehearsed, and took {(peak or 0) / 1e9:.1f} GB{without}"])
    plan.show(step.describe())
    for data in work.splits:
        features.fill(data, loaders[0].workers, peak or 0)
