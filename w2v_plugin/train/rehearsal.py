"""Runs the largest step of a run before it starts, as that step may otherwise be hours away."""

from __future__ import annotations

import gc

import numpy as np
import torch

from w2v_plugin.backends.tuning import excess, first_line, largest_error, warn_of_fallback
from w2v_plugin.batching.batches import PackedSplit
from w2v_plugin.batching.collate import collate_audio, collate_targets
from w2v_plugin.batching.packing import Shape
from w2v_plugin.ctc.packed import PackedTargets
from w2v_plugin.errors import InputError
from w2v_plugin.nn.layout import Layout, PackedAudio
from w2v_plugin.train.memory import MemoryModel
from w2v_plugin.train.step import Step

_TOLERANCE = 0.1  # of the logits' norm
_MARGIN = 0.95  # a smaller budget gets other shapes, which may need a little more a frame


def rehearse(step: Step, data: PackedSplit, frozen: bool) -> list[str]:
    """Changes no weight, and returns the plan's lines. All ranks must call this."""
    model = MemoryModel(step.network, step.settings)
    largest = max(data.shapes, key=lambda x: model.estimate(x, data.cache is not None).total)
    if step.settings.sharded:
        # Ranks exchange weights in a step, so one that has failed cannot try again or tell them.
        if not _fits(step, data, largest, frozen):
            raise _too_large(step, data, largest, largest.rows // 2, tried=False)
    else:
        rows = largest.rows
        while rows and not _fits(step, data, largest._replace(rows=rows), frozen):
            rows = 3 * rows // 4
        if (rows := min(step.parallel.gather(rows))) < largest.rows:
            raise _too_large(step, data, largest, rows, tried=True)
    peak = f"{(step.backend.peak_memory() or 0) / 1e9:.1f} GB"
    if not step.optimizer.replayable:
        peak += f", without the state of {step.optimizer.name}"
    lines = [f"the largest step was rehearsed, and took {peak}", *step.describe()]
    step.release()
    return lines


def _fits(step: Step, data: PackedSplit, shape: Shape, frozen: bool) -> bool:
    gc.collect()  # a failed try's tensors
    step.backend.forget_peak()
    try:
        step.prepare(frozen)
        audio, targets = step.upload_rows(*_made_up_batch(step, data, shape))
        if step.compiled and not step.settings.sharded:
            _check_compiled(step, audio, shape)
        step.rehearse(audio, targets)
    except torch.OutOfMemoryError:
        return False
    except torch._dynamo.exc.TorchDynamoException as error:
        if not step.compiled or step.settings.sharded:
            raise
        _stop_compiling(step, f"failed ({first_line(error)})")
    else:
        return True
    return _fits(step, data, shape, frozen)


def _stop_compiling(step: Step, fault: str) -> None:
    warn_of_fallback(f"model.compile {fault}", "uncompiled")
    step.set_compiled(False)


@torch.no_grad()
def _check_compiled(step: Step, audio: PackedAudio, shape: Shape) -> None:
    """By the logits, without masks, which the compiler draws in its own way.

    A real model's gradient can differ by half between two sound ways of rounding to bf16.
    """
    used, results = Layout.of(audio.starts, audio.lengths, shape.frames).used, []
    step.network.eval()
    try:
        for compiled in (False, True):
            step.set_compiled(compiled)
            with step.backend.autocast(step.settings.dtype):
                results.append([torch.where(used[..., None], step.network(audio), 0)])
    finally:
        step.network.train()
        step.set_compiled(True)
    if fault := excess(largest_error(results[1], results[0]), _TOLERANCE):
        _stop_compiling(step, fault)


def _made_up_batch(
    step: Step, data: PackedSplit, shape: Shape
) -> tuple[PackedAudio, PackedTargets]:
    """Rows full of noise, in two clips where they may be. Memory depends on the shape alone."""
    random, encoder = np.random.default_rng(0), data.batching.encoder
    clips = min(2, shape.slots, shape.frames // (1 + encoder.gap))
    frames = shape.frames // clips - encoder.gap
    size = (frames - 1) * encoder.hop + encoder.receptive_field
    waves = 0.1 * random.standard_normal((shape.rows, clips, size), np.float32)
    audio = collate_audio([list(row) for row in waves], shape, encoder, normalize=False)
    count = min(shape.labels // clips, frames // 2)
    labels = random.integers(1, step.network.proj.out_features, (shape.rows, clips, count))
    targets = collate_targets([list(row) for row in labels], audio, shape)
    if data.cache is not None:
        noise = random.standard_normal((shape.rows, shape.frames, data.cache.width), np.float32)
        features = torch.from_numpy(noise).to(data.cache.dtype)
        audio = PackedAudio(None, audio.starts, audio.lengths, features=features)
    return audio, targets


def _too_large(step: Step, data: PackedSplit, shape: Shape, rows: int, tried: bool) -> InputError:
    ways = []
    if rows:
        frames = max(int(_MARGIN * rows * shape.frames), shape.frames)
        factor = -(-shape.rows * shape.frames // frames)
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
    return InputError(
        f"The {step.backend.describe()} ran out of memory in a rehearsal of the largest step, "
        f"{shape.rows} x {shape.frames} frames{'' if rows or not tried else ', even with one row'}"
        f". No update was made. To go on, {'; or '.join(ways)}."
    )
