"""Decides `model.compile=auto`: times the step's two forms, and keeps the faster.

They are plain and compiled, or on XLA rolled and unrolled. The second takes minutes to build, so
it is tried only in a run that may win them back. The times are remembered for the device, the model
and the shapes, and a later run of the same kind decides from them.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from w2v_plugin import __version__
from w2v_plugin.backends.kernel_checks import wanted_kernels
from w2v_plugin.batching.packed_split import PackedSplit, Steps
from w2v_plugin.errors import InputError
from w2v_plugin.host import cache_folder
from w2v_plugin.outputs import replacing
from w2v_plugin.train.kernels import choose_kernels, why_dense
from w2v_plugin.train.rehearsal import Workload, fall_back, first_fault, made_up_batches
from w2v_plugin.train.step import Step

logger = logging.getLogger("w2v_plugin")

_TIMED_BATCHES, _LEAST_SECONDS = 3, 1.0
_TRIAL_BATCHES = 20  # the work of checking and timing
# To build one shape's update on two cores: with Inductor, and for each unrolled layer with XLA.
_COMPILE_SECONDS, _UNROLL_SECONDS = 60.0, 12.0


class Length(NamedTuple):
    """What is left of a run."""

    updates: float  # in those that are timed; infinite without a limit
    batches_an_update: int
    seconds: float  # that `stop_time_hours` allows, or infinite


class Times(NamedTuple):
    """Seconds for the passes of one update, each on the same amount of audio."""

    usual: float
    specialised: float


class Decision(NamedTuple):
    winner: Workload | None  # in the specialised step's shapes, if that has won
    text: str  # for the plan


def decide(
    step: Step, work: Workload, length: Length, replan: Callable[[PackedSplit], PackedSplit]
) -> Decision:
    """Leaves the step specialised and rehearsed, or as it is. All ranks must call this, and agree.

    `replan` gives a split in the shapes that suit a compiled step.
    """
    usual, special = step.forms
    if reason := next(filter(None, step.parallel.gather(_why_not_tried(step, length))), None):
        return Decision(None, f"step: {usual}, as {reason}")
    path = _place_of(step, work, length)
    known = step.parallel.gather(_recall(path))[0]

    def told(times: Times) -> str:
        first, second = (f"{1000 * seconds:,.0f} ms" for seconds in times)
        remark = ", as measured before" if known else ""
        return f"; an update's passes take {first} {usual} and {second} {special}{remark}"

    if known and known.usual <= known.specialised:
        return Decision(None, f"step: {usual}{told(known)}")
    epoch = work.training.steps(0, shuffle=True)
    audio = float(epoch.frames.sum() / epoch.table.size) * length.batches_an_update  # in frames
    seconds = known.usual if known else audio * _seconds_a_frame(step, work, epoch)
    gain = 1 - known.specialised / known.usual if known else step.backend.compile_gain
    left = min(seconds * length.updates, length.seconds)
    cost = _compile_seconds(step, work) + _TRIAL_BATCHES * seconds / length.batches_an_update
    if gain * left < cost:
        why = f"{_minutes(left)} of updates would not repay {_minutes(cost)} of compiling"
        return Decision(None, f"step: {usual}, as {why}{told(known) if known else ''}")

    logger.info(f"trying the {special} step, which takes about {_minutes(cost)}")
    training, *validation = map(replan, work.splits)
    trial = work._replace(training=training, validation=validation)
    if set(trial.shapes) - set(work.shapes):
        choose_kernels(step.parallel, [*trial.shapes, *work.shapes], compiled=True)
    step.specialise(True)
    if fault := first_fault(step, trial):
        return Decision(None, fall_back(step, fault))
    if not (times := known):
        epoch = training.steps(0, shuffle=True)
        times = Times(seconds, audio * _seconds_a_frame(step, trial, epoch))
        if step.settings.rank == 0:
            _remember(path, times)
    step.specialise(wins := times.specialised < times.usual)
    return Decision(trial if wins else None, f"step: {step.forms[wins]}{told(times)}")


def _why_not_tried(step: Step, length: Length) -> str | None:
    """The reasons that need no timing."""
    gain = step.backend.compile_gain
    if not gain:
        return "compiling is not tried on this device"
    if wanted_kernels() == "plain" and not step.backend.compiles_shapes:
        return "W2V_KERNELS=plain asks"
    if step.settings.sharded and not step.backend.compiles_shapes:
        return "fully_sharded could not go on if compiling failed; model.compile=true tries it"
    if reason := not why_dense(step.parallel, False) and why_dense(step.parallel, True):
        return reason
    if gain * length.updates * length.batches_an_update < _TRIAL_BATCHES:
        return "the run is too short to repay compiling"
    return None


def _compile_seconds(step: Step, work: Workload) -> float:
    """Estimates the time to build the specialised step. A forward pass alone takes half as long."""
    updates = 1 + (len(work.phases) - 1) / 2
    if step.backend.compiles_shapes:  # validation stays rolled
        return _UNROLL_SECONDS * len(step.network.layers) * updates
    return _COMPILE_SECONDS * (updates + len(work.phases) * len(work.validation) / 2)


def _minutes(seconds: float) -> str:
    return f"{seconds / 60:,.1f} min"


def _seconds_a_frame(step: Step, work: Workload, epoch: Steps) -> float:
    """Times a few batches in an epoch's shapes. The slowest rank counts, and so does padding."""
    data = work.training
    shapes = [epoch.packing[batch][0] for batch in epoch.table[:_TIMED_BATCHES, 0]]
    step.prepare(work.phases[0])
    batches = made_up_batches(step, data, shapes)
    rounds: list[float] = []
    warm_up = 1 + step.backend.records_graphs  # one shape's check releases another's graph
    while sum(rounds[warm_up:]) < _LEAST_SECONDS:
        started = time.perf_counter()
        step.rehearse(batches)
        rounds.append(time.perf_counter() - started)
    step.release()
    frames = sum(shape.rows * shape.frames for shape in shapes) * (1 - data.padding(epoch))
    skipped = step.network.regularisation.layerdrop * step.skips_dropped_layers
    return max(step.parallel.gather(min(rounds))) * (1 - skipped) / frames


def _place_of(step: Step, work: Workload, length: Length) -> Path:
    """The file for these times. Its name is a hash of all that they depend on."""
    settings, network, data = step.settings, step.network, work.training
    facts = (
        (__version__, torch.__version__, wanted_kernels()),
        (step.backend.describe(), settings.devices, settings.dtype),
        (network.architecture, network.regularisation, network.proj.out_features, work.phases[0]),
        (data.shapes, data.cache is None, length.batches_an_update),
    )
    return (
        cache_folder("step-times-v1") / f"{hashlib.sha256(repr(facts).encode()).hexdigest()}.json"
    )


def _recall(path: Path) -> Times | None:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # they are measured again
        times = json.loads(path.read_bytes())
        return Times(*(float(times[name]) for name in Times._fields))
    return None


def _remember(path: Path, times: Times) -> None:
    try:
        with replacing(path) as temporary:
            temporary.write_text(json.dumps(times._asdict()))
    except InputError:
        logger.warning(
            f"the step will be timed again next time, as {path.parent} cannot be written. "
            "XDG_CACHE_HOME chooses another place."
        )
