"""Runs every kind of step that a run will make before it starts, as some are hours away.

That is each shape's update and each shape's validation, with the encoder frozen and not. So all
is built now, and the memory is known to last. A compiled step must also agree with the plain one.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from w2v_plugin.backends.base import NotBuilt
from w2v_plugin.backends.kernel_checks import (
    errors_of_each,
    excess,
    first_line,
    largest_error,
    warn_of_fallback,
)
from w2v_plugin.batching.augmentation import Take, samples_at
from w2v_plugin.batching.batch import Batch, collate_audio, collate_targets, lay_out
from w2v_plugin.batching.packed_split import PackedSplit
from w2v_plugin.batching.packing import Shape, pack
from w2v_plugin.errors import InputError
from w2v_plugin.nn.layout import Layout, PackedAudio
from w2v_plugin.train.memory import MemoryModel
from w2v_plugin.train.objective import Sample
from w2v_plugin.train.step import Step

_LOGITS_TOLERANCE = 0.1  # of their norm
# A weight's gradient may be off by this share of its norm, and by so many times what rounding does.
# In bf16, sound compiled steps had median errors of 2% to 9%, and up to 63% in the worst weight.
_TOLERANCE, _BF16_TOLERANCE, _ROUNDINGS = 0.02, 0.2, 4
_TRIES = 3  # batches, of which one must pass
_MARGIN = 0.95  # a smaller budget gets other shapes, which may need a little more a frame
_SHORTER = 0.9  # the next limit on a clip's length, over a length that has not fitted
_RESCALINGS, _LARGEST_GRADIENT = 6, 2**13  # an eighth of what fp16 holds
_SAMPLE = 500  # clips, whose lengths and labels fill the made-up batches
_OUT_OF_MEMORY = "ran out of memory"


class TooLarge(InputError):
    """An update has run out of memory."""


class ClipTooLong(TooLarge):
    """An update has run out of memory on a clip that has a batch of its own."""

    def __init__(self, message: str, samples: int) -> None:
        super().__init__(message)
        self.samples = samples  # a limit that leaves this clip out


class Workload(NamedTuple):
    """What a run will ask of its step."""

    training: PackedSplit
    validation: Sequence[PackedSplit]
    phases: Sequence[int]  # the first update of each, the latest first: a freeze is a phase
    always_frozen: bool

    @property
    def splits(self) -> list[PackedSplit]:
        return [self.training, *self.validation]

    @property
    def shapes(self) -> list[Shape]:
        return [shape for data in self.splits for shape in data.shapes]


class Fault(NamedTuple):
    text: str  # follows the name of what failed
    data: PackedSplit
    shape: Shape


def rehearse(step: Step, work: Workload) -> list[str]:
    """Drops whatever fails, down to the plain step, and returns the plan's lines on that.

    It changes no weight. All ranks must call it, and end with the same kind of step.
    """
    lines, kernels = [], step.backend.kernels
    while fault := first_fault(step, work):
        if fault.text == _OUT_OF_MEMORY and (step.settings.compile or not step.specialised):
            raise _advice(step, fault)
        if step.specialised:
            lines.append(fall_back(step, fault))
        else:
            warn_of_fallback(f"flex attention {fault.text}", "with SDPA")
            kernels.flex_shapes = frozenset()
            lines.append("attention: SDPA with a dense mask after all, as flex failed in the step")
    return lines


def fall_back(step: Step, fault: Fault) -> str:
    """Gives the specialised step up, and returns the plan's line."""
    usual, special = step.forms
    warn_of_fallback(f"the {special} step {fault.text}", f"with the {usual} one")
    step.specialise(False)
    step.half_applied = False
    return f"step: {usual}, as the {special} one failed its check"


def first_fault(step: Step, work: Workload) -> Fault | None:
    """Rehearses all steps, the largest first, until one fails on any rank."""
    step.backend.forget_peak()
    model, data = MemoryModel(step.network, step.settings), work.training
    shapes = sorted(data.shapes, key=lambda x: -model.estimate(x, data.cache is not None).total)
    for number in work.phases:
        if text := _on_all_ranks(step, functools.partial(step.prepare, number)):
            return Fault(text, data, shapes[0])
        for shape in shapes:
            if text := _on_all_ranks(step, functools.partial(_update, step, data, shape)):
                return Fault(text, data, shape)
        if text := _on_all_ranks(step, step.rehearse_optimizer):
            return Fault(text, data, shapes[0])
        # In each phase, as compiled code is built anew when other weights are trained.
        for split in work.validation:
            for shape in split.shapes:
                validation = functools.partial(_validation, step, number, split, shape)
                if text := _on_all_ranks(step, validation):
                    return Fault(text, split, shape)
    return None


def _in_lockstep(step: Step) -> bool:
    """Whether ranks exchange weights within a step, so that none can fail or try again alone."""
    return step.settings.sharded and not step.backend.drives_all_devices


def _on_all_ranks(step: Step, action: Callable[[], str | None]) -> str | None:
    """Returns the first rank's fault, if any has one."""
    text = _fault_of(step, action)
    if text and _in_lockstep(step):
        return text  # the others wait for this rank's weights, and cannot be told
    return next(filter(None, step.parallel.gather(text)), None)


def _fault_of(step: Step, action: Callable[[], str | None]) -> str | None:
    try:
        return action()
    except torch.OutOfMemoryError:
        text = _OUT_OF_MEMORY
    except Exception as error:  # compilers and drivers raise errors of every kind
        if _in_lockstep(step) or not (step.specialised or step.backend.kernels.flex_shapes):
            raise
        text = f"failed ({first_line(error)})"
        if step.backend.compiles_shapes and not isinstance(error, NotBuilt):
            raise InputError(  # it had been given the weights' own buffers
                f"The unrolled step {text}. No update was made. To keep the layers rolled, set "
                "model.compile=false."
            ) from error
    gc.collect()  # the failed try's tensors
    return text


def _update(step: Step, data: PackedSplit, shape: Shape) -> str | None:
    compared = step.compiled and not step.settings.sharded
    batches = made_up_batches(step, data, [shape] * (_TRIES if compared else 1))
    if compared:
        # A fault of the compiler shows on every batch, and unlucky rounding seldom does.
        for batch in batches:
            if not (fault := _gradient_fault(step, batch)):
                break
        else:
            return fault
    # A second batch runs beside the gradients of the first.
    twice = step.settings.accumulates and step.backend.reports_full_memory
    step.rehearse(batches[:1] * (1 + twice))
    return None


def _validation(step: Step, number: int, data: PackedSplit, shape: Shape) -> str | None:
    step.prepare(number)  # a run validates beside the gradients' buffer,
    step.release()  # but not beside the graphs
    (sample,) = made_up_batches(step, data, [shape])
    audio = sample["net_input"]["source"]
    step.objective.set_training(False)
    try:
        step.validate(sample)
        if not step.compiled or step.settings.sharded:
            return None
        used = Layout.of(audio.starts, audio.lengths, shape.frames).used
        with torch.no_grad(), step.backend.autocast(step.settings.dtype):
            found = step.network(audio)[used]
            with _uncompiled(step):
                expected = step.network(audio)[used]
    finally:
        step.objective.set_training(True)
    return excess(largest_error([found], [expected]), _LOGITS_TOLERANCE)


def _gradient_fault(step: Step, batch: Sample) -> str | None:
    """Compares every weight's gradient with the plain step's, under the same masks.

    Some weights of a real model get very different gradients from two sound ways of rounding. How
    different is measured, by the plain step on an input that is nudged by one rounding.
    """
    with step.fixed_draws(), step.keeping_loss_scale():
        with _uncompiled(step):
            expected = _gradients_in_range(step, batch)

            def errors(batch: Sample) -> Tensor:
                with step.gradients_of([batch]) as gradients:
                    found = (gradients.get(name, 0 * x) for name, x in expected.items())
                    return errors_of_each(found, list(expected.values()))

            dtype = step.settings.dtype
            least = _BF16_TOLERANCE if dtype == torch.bfloat16 else _TOLERANCE
            allowed = least + _ROUNDINGS * errors(_nudged(batch, dtype))
        found = errors(batch)
    worst = int((found / allowed).nan_to_num(0).argmax())
    fault = excess(float(found[worst]), float(allowed[worst]))
    return fault and f"{fault}, in the gradient of {list(expected)[worst]}"


def _gradients_in_range(step: Step, batch: Sample) -> dict[str, Tensor]:
    """Returns host gradients. In fp16 it first lowers the loss scale until none can overflow."""
    for _ in range(_RESCALINGS):
        with step.gradients_of([batch]) as gradients:
            copies = {name: x.to("cpu", copy=True) for name, x in gradients.items()}
        in_range = all(x.abs().max() < _LARGEST_GRADIENT for x in copies.values())
        if in_range or not step.settings.loss_scaling:
            break
        step.scale_loss_by(1 / 64)
    return copies


@contextlib.contextmanager
def _uncompiled(step: Step) -> Iterator[None]:
    step.set_compiled(False)
    try:
        yield
    finally:
        step.set_compiled(True)


def _nudged(batch: Sample, dtype: torch.dtype) -> Sample:
    audio = batch["net_input"]["source"]
    name = "samples" if audio.features is None else "features"
    values, size = getattr(audio, name), max(torch.finfo(dtype).eps, 2**-10)  # or TF32's
    signs = torch.randn(values.shape, generator=torch.Generator().manual_seed(0)).sign()
    audio = audio._replace(**{name: (values * (1 + size * signs.to(values))).to(values)})
    return {**batch, "net_input": {**batch["net_input"], "source": audio}}


def made_up_batches(step: Step, data: PackedSplit, shapes: Sequence[Shape]) -> list[Sample]:
    """Makes a batch of noise for each shape, in the lengths and with the labels of real clips."""
    random, encoder, batches = np.random.default_rng(0), data.batching.encoder, []
    for shape in shapes:
        frames = data.frames_at(np.arange(len(data.split)), data.speeds.max(0))
        fitting = data.packed & (frames + encoder.gap <= shape.frames)
        fitting &= data.is_lone == (lone := shape in data.lone_shapes)
        fitting &= data.label_counts <= shape.labels
        if lone:  # the longest, as the memory of torch's loss follows the real length
            fitting &= frames == frames[fitting].max()
        shape = shape._replace(rows=shape.rows * step.backend.device_count())
        clips = random.choice(np.flatnonzero(fitting), _SAMPLE)
        sizes = frames[clips], data.label_counts[clips]
        packing = pack(*sizes, [shape], encoder.gap, 0, data.batching.max_clips)
        _, chosen = packing[int(random.integers(len(packing))) // 2]  # the last ones are not full
        rows = [clips[row].tolist() for row in chosen]
        audio = _noise([frames[row].tolist() for row in rows], shape, data, random)
        labels = [[data.split.labels(x) if data.has_loss[x] else None for x in row] for row in rows]
        targets = collate_targets(labels, audio, shape)
        places = data.places([[Take(x, int(frames[x]), 1.0, (0, 0)) for x in row] for row in rows])
        rows += [[] for _ in range(shape.rows - len(rows))]
        batch = Batch(audio, targets, rows, places, [], data.split)
        batches.append(step.sample_of(step.upload(batch)))
    return batches


def _noise(
    rows: list[list[int]], shape: Shape, data: PackedSplit, random: np.random.Generator
) -> PackedAudio:
    encoder = data.batching.encoder
    if data.cache is None:
        sizes = [[(n - 1) * encoder.hop + encoder.receptive_field for n in row] for row in rows]
        waves = [[0.1 * random.standard_normal(n, np.float32) for n in row] for row in sizes]
        return collate_audio(waves, shape, encoder, normalize=False)
    noise = random.standard_normal((shape.rows, shape.frames, data.cache.width), np.float32)
    starts, lengths = map(torch.from_numpy, lay_out(rows, shape, encoder))
    return PackedAudio(None, starts, lengths, features=torch.from_numpy(noise).to(data.cache.dtype))


def _advice(step: Step, fault: Fault) -> InputError:
    """Returns the error for a step that does not fit, after trying fewer rows."""
    _, data, shape = fault
    if shape in data.lone_shapes:
        return _too_long(step, data, shape)
    if not data.training:
        return InputError(
            f"The {step.backend.describe()} ran out of memory in a rehearsal of validating on "
            f"{data.name}, {shape.rows} x {shape.frames} frames. No update was made. To go on, set "
            "dataset.max_tokens_valid to less than "
            f"{shape.rows * shape.frames * data.batching.encoder.hop}."
        )
    if _in_lockstep(step):
        return _too_large(step, data, shape, shape.rows // 2, tried=False)
    rows = 3 * shape.rows // 4
    while rows and _on_all_ranks(
        step, functools.partial(_update, step, data, shape._replace(rows=rows))
    ):
        rows = 3 * rows // 4
    return _too_large(step, data, shape, rows, tried=True)


def _too_long(step: Step, data: PackedSplit, shape: Shape) -> InputError:
    """Returns `ClipTooLong` if the run can go on without the longest training clips."""
    lone = samples_at(data.split.samples[data.is_lone], data.speeds[:, data.is_lone])
    longest = min(int(lone.max()), shape.frames * data.batching.encoder.hop)
    problem = (
        f"{step.backend.describe()} ran out of memory in a rehearsal with one clip of "
        f"{longest / data.split.sample_rate:.1f} s from {data.name}"
    )
    if data.training and not _in_lockstep(step):
        return ClipTooLong(f"the {problem}", int(_SHORTER * longest))
    way = f"set task.max_sample_size={int(_SHORTER * longest)} or model.checkpoint_activations=true"
    if not data.training:
        way = "cut its long clips, or name another split in dataset.valid_subset"
    return InputError(f"The {problem}. No update was made. To go on, {way}.")


def _too_large(step: Step, data: PackedSplit, shape: Shape, rows: int, tried: bool) -> TooLarge:
    ways = []
    if rows:
        frames = max(int(_MARGIN * rows * shape.frames), shape.frames)
        # The user's settings describe the recipe's batches, which the run may have resized.
        recipes = (data.batching.max_tokens or 0) // data.batching.encoder.hop
        frames = min(frames, recipes or frames)
        factor = -(-(recipes or shape.rows * shape.frames) // frames)
        ways.append(
            f"{'set' if tried else 'try'} dataset.max_tokens={frames * data.batching.encoder.hop}"
            f"{', which fits,' if tried else ''} and multiply optimization.update_freq by "
            f"{factor} to keep at least the same batch"
        )
    if not step.network.regularisation.checkpoint_activations:
        ways.append("set model.checkpoint_activations=true")
    if step.settings.devices > 1 and not step.settings.sharded:
        ways.append("set distributed_training.ddp_backend=fully_sharded")
    if not rows:
        ways.append("leave the longest clips out with task.max_sample_size")
    return TooLarge(
        f"The {step.backend.describe()} ran out of memory in a rehearsal of the largest step, "
        f"{shape.rows} x {shape.frames} frames{'' if rows or not tried else ', even with one row'}"
        f". No update was made. To go on, {'; or '.join(ways)}."
    )
