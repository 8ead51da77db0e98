"""Chooses how the step runs: its kernels, the batch shapes that suit them, and whether to compile.

For `model.compile=auto` the step's two forms are timed, and the faster is kept. They are plain and
compiled, or on XLA rolled and unrolled. The second takes minutes to build, so it is tried only in a
run that may win them back. The times are remembered for the device, the model and the shapes, and a
later run of the same kind decides from them.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from w2v_plugin import __version__
from w2v_plugin.backends import Backend, flex
from w2v_plugin.backends.kernel_checks import Choice, check, largest_error, wanted_kernels
from w2v_plugin.batching.packed_split import PackedSplit, Steps
from w2v_plugin.batching.packing import Shape
from w2v_plugin.batching.shapes import Hardware
from w2v_plugin.ctc.packed import MOST_TRITON_LABELS
from w2v_plugin.ctc.triton_check import check_ctc
from w2v_plugin.errors import InputError, duration
from w2v_plugin.host import cache_folder
from w2v_plugin.nn.layers import SelfAttention
from w2v_plugin.outputs import replacing
from w2v_plugin.train.memory import MemoryModel
from w2v_plugin.train.parallel import Parallelism
from w2v_plugin.train.rehearsal import Workload, fall_back, first_fault, made_up_batches
from w2v_plugin.train.step import Step, allow_every_shape

logger = logging.getLogger("w2v_plugin")

_TUNED, _PLAIN = "flex attention", "SDPA with a dense mask"
_TIMED_BATCHES, _LEAST_SECONDS = 3, 1.0
_TRIAL_BATCHES = 20  # the work of checking and timing
# To build one shape's update on two cores: with Inductor, and for each unrolled layer with XLA.
_COMPILE_SECONDS, _UNROLL_SECONDS = 60.0, 12.0


def why_dense(parallel: Parallelism, compiled: bool) -> str | None:
    """Returns why flex attention is not even tried, if it is not."""
    backend, sizes = parallel.settings.backend, parallel.network.architecture
    if reason := backend.why_plain(products=True):
        return reason
    if parallel.network.regularisation.attention_dropout:
        return f"{_TUNED} has no dropout (model.attention_dropout)"
    if sizes.dim // sizes.heads < flex.LEAST_WIDTH:
        return f"{_TUNED} needs heads at least {flex.LEAST_WIDTH} wide"
    if compiled and not backend.kernels.compiles_flex:
        return f"{_TUNED} has no compiled backward pass on this device"
    return None


def hardware_for(
    parallel: Parallelism, training: bool, own_shapes: bool, compiled: bool
) -> tuple[Hardware, bool]:
    """Returns what shapes should suit, and whether each is compiled. All ranks call it.

    `own_shapes` says that the user has chosen their number.
    """
    settings, backend = parallel.settings, parallel.settings.backend
    kernels, stride = backend.kernels, parallel.network.architecture.stride
    in_blocks = all(parallel.gather(kernels.compiles_flex and not why_dense(parallel, compiled)))
    # A CPU's several plain shapes fill their batches, so the one that `auto` tries must too.
    few = not backend.is_host or (compiled and settings.compile is None)
    fills = training and few and not backend.compiles_shapes
    hardware = Hardware(backend.frame_multiple, in_step=backend.device_count(), fills_batches=fills)
    if in_blocks:
        hardware = replace(hardware, multiple=flex.BLOCK // stride, block=flex.BLOCK // stride)
    else:
        hardware = replace(hardware, attention_price=kernels.dense_attention_price)
    if training and backend.memory():
        limit = min(parallel.gather(backend.memory()))
        model = MemoryModel(parallel.network, settings)
        hardware = replace(hardware, fits=lambda shape: model.fits(shape, limit))
    compiles = backend.compiles_shapes or compiled or in_blocks
    # Where attention is dear, shorter rows for the shorter clips repay their compilation.
    if compiles and not own_shapes and hardware.attention_price == 1:
        hardware = replace(hardware, common_shapes=1)
    return hardware, compiles


def choose_kernels(parallel: Parallelism, shapes: Sequence[Shape], compiled: bool) -> list[str]:
    """Checks the tuned kernels on batches of these shapes, and returns the plan's lines."""
    settings, backend, network = parallel.settings, parallel.settings.backend, parallel.network
    if backend.kernels.own_names:
        return list(backend.kernels.own_names)
    lines = backend.tune(settings.dtype)
    within = {x for x in shapes if min(x.labels, x.frames) <= MOST_TRITON_LABELS}
    loss = check_ctc(backend.device, settings.dtype, network.proj.out_features, within)
    if reason := why_dense(parallel, compiled):
        attention = Choice(False, f"{_PLAIN}, as {reason}")
    else:
        strides = network.architecture.attention_strides
        sizes = [(x.rows, x.frames * stride) for x in shapes for stride in strides]
        layer = network.layers[0].get_submodule("self_attn")
        assert isinstance(layer, SelfAttention)
        attention = choose_attention(backend, layer, settings.dtype, sizes)
    return [f"loss: {loss.text}", f"attention: {attention.text}", *lines]


def choose_attention(
    backend: Backend, layer: SelfAttention, dtype: torch.dtype, shapes: Iterable[tuple[int, int]]
) -> Choice:
    """Checks flex for these rows and frames. It is compiled for each, and serves no other."""
    wide = {shape for shape in shapes if shape[1] > flex.BLOCK}
    if not wide:
        return Choice(False, f"{_PLAIN}, as no row is longer than {flex.BLOCK} frames")
    allow_every_shape()
    error = functools.partial(_attention_error, backend, layer, dtype)
    choice = check(_TUNED, _PLAIN, lambda: max(map(error, wide)), tolerance=0.03)
    backend.kernels.flex_shapes = frozenset(wide if choice.tuned else ())
    return choice


def _attention_error(
    backend: Backend, layer: SelfAttention, dtype: torch.dtype, shape: tuple[int, int]
) -> float:
    """Returns the worst row's error, with clips of about 300 frames.

    It is of the result, with gradients and without, and of the gradients, a bias's included.
    """
    kernels, generator = backend.kernels, torch.Generator().manual_seed(0)
    starts = torch.rand(shape, generator=generator) < 1 / 300
    starts[0, flex.BLOCK // 2] = True
    segments = backend.upload(2 * starts.cumsum(1))
    leaves: list[Tensor] = []

    def draw(*sizes: int) -> Tensor:
        leaves.append(backend.upload(torch.randn(sizes, generator=generator)).requires_grad_())
        return leaves[-1]

    heads = layer.heads, layer.q_proj.out_features // layer.heads
    query, key, value = (draw(*shape, *heads).to(dtype) for _ in range(3))
    upstream = backend.upload(torch.randn(query.shape, generator=generator)).to(dtype)
    with backend.autocast(dtype):
        bias = layer.random_bias(*shape, draw)
        found = kernels.attend_in_blocks(query, key, value, flex.blocks_of(segments), bias)
        with torch.no_grad():
            inferred = kernels.attend_in_blocks(query, key, value, flex.blocks_of(segments), bias)
        if bias is None:
            mask = kernels.attention_mask(segments, dtype)
            expected = kernels.attend(query, key, value, mask, 0.0)
        else:
            expected = kernels.attend_biased(query, key, value, segments, 0.0, bias)

    def rows(mixed: Tensor, inferred: Tensor) -> list[Tensor]:
        gradients = torch.autograd.grad(mixed, leaves, upstream, retain_graph=True)
        by_row = [mixed.detach(), inferred.detach(), *gradients[:3]]
        return [*itertools.chain.from_iterable(by_row), *gradients[3:]]

    return largest_error(rows(found, inferred), rows(expected, expected))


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
        why = f"{duration(left)} of updates would not repay {duration(cost)} of compiling"
        return Decision(None, f"step: {usual}, as {why}{told(known) if known else ''}")

    logger.info(f"trying the {special} step, which takes about {duration(cost)}")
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
    """Returns a reason to keep the usual step that needs no timing, if there is one."""
    gain = step.backend.compile_gain
    if not gain:
        return "compiling is not tried on this device"
    if wanted_kernels() == "plain" and not step.backend.compiles_shapes:
        return "W2V_KERNELS=plain asks"
    if step.settings.sharded and not step.backend.compiles_shapes:
        return "fully_sharded could not go on if compiling failed; model.compile=true tries it"
    if reason := not why_dense(step.parallel, False) and why_dense(step.parallel, True):
        return reason
    few = gain * length.updates * length.batches_an_update < _TRIAL_BATCHES
    if few or gain * length.seconds < min(
        _COMPILE_SECONDS, _UNROLL_SECONDS * len(step.network.layers)
    ):
        return "the run is too short to repay compiling"
    return None


def _compile_seconds(step: Step, work: Workload) -> float:
    """Estimates the time to build the specialised step. A forward pass alone takes half as long."""
    updates = 1 + (len(work.phases) - 1) / 2
    if step.backend.compiles_shapes:  # validation stays rolled
        return _UNROLL_SECONDS * len(step.network.layers) * updates
    return _COMPILE_SECONDS * (updates + len(work.phases) * len(work.validation) / 2)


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
    """Returns the file for these times. Its name is a hash of all that they depend on."""
    settings, network, data = step.settings, step.network, work.training
    facts = (
        (__version__, torch.__version__, wanted_kernels()),
        (step.backend.describe(), settings.devices, settings.dtype),
        (network.architecture, network.regularisation, network.proj.out_features),
        work.always_frozen,
        [type(x).__qualname__ for x in (step.objective.task, *step.objective.modules)],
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
