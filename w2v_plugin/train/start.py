"""What happens once before a run's first update, with what can fail soonest first."""

from __future__ import annotations

from collections.abc import Sequence

from w2v_plugin.batching.batches import PackedSplit
from w2v_plugin.batching.epochs import Epochs
from w2v_plugin.train import plan
from w2v_plugin.train.features import Features
from w2v_plugin.train.kernels import choose_kernels
from w2v_plugin.train.rehearsal import rehearse
from w2v_plugin.train.step import Step


def start(
    step: Step,
    features: Features,
    epochs: Epochs,
    validation: Sequence[PackedSplit],
    schedule: plan.Schedule,
    frozen: bool,
) -> None:
    splits = [epochs.data, *validation]
    cached = features.choose(splits)
    plan.show_plan(step, epochs, schedule, frozen)
    plan.show_validation_plan(validation, schedule)
    plan.show(cached)
    shapes = [(shape.rows, shape.frames) for data in splits for shape in data.shapes]
    plan.show(choose_kernels(step.parallel, shapes))
    if step.backend.reports_full_memory:
        never_unfreezes = frozen and 0 < schedule.max_update <= schedule.freeze_updates
        plan.show(rehearse(step, epochs.data, frozen=never_unfreezes))
    for data in splits:
        features.fill(data, epochs.workers)
