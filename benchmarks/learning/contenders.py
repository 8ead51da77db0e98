"""The ways to fine-tune. Each is a process of its own, timed from its start to its exit."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import processes
from benchmarks.conformers import MODELS
from benchmarks.learning.corpora import UNLABELLED
from benchmarks.models import write_pretrained
from benchmarks.summary import Run
from benchmarks.trainers import read_log
from w2v_plugin.backends import open_backend
from w2v_plugin.checkpoints.load import read_architecture
from w2v_plugin.corpus.split import load_clips
from w2v_plugin.doctor.speed import OURS, STOCK, training_arguments
from w2v_plugin.run.command import PROGRAM, setting
from w2v_plugin.run.published import nearest_recipe, settings_of

DEMO, SELF_TRAINED, TRANSFORMERS = "demo recipe", "self-trained", "transformers"
PEERS = TRANSFORMERS, STOCK

_BIN = Path(sys.executable).parent
_LIMIT = 4 * 3600.0
_STOCK_TOKENS, _STOCK_TRIALS = 320_000, 10


class Task(NamedTuple):
    model: str
    data: Path
    seed: int
    minutes: float | None  # None leaves the length to the recipe
    scratch: Path
    log: Path


Trained = tuple[Run, Path]  # the process's results, and its model


def _execute(task: Task, program: str, *words: object) -> Run:
    command = [str(word) for word in (_BIN / program, *words)]
    return processes.execute(command, task.log, {}, limit=_LIMIT)


def _ours(task: Task, *words: str) -> Trained:
    seed, logs = f"common.seed={task.seed}", setting("hydra.run.dir", task.scratch / "hydra")
    flags = "--model", task.model, "--device", "cpu", "--out", task.scratch
    run = _execute(task, "w2v", "train", task.data, *flags, *words, seed, logs)
    return run, task.scratch / "checkpoint_best.pt"


def planned(task: Task) -> Trained:
    """`w2v train` with no option but the time, which includes validation and the language model."""
    return _ours(task, *(["--time", f"{task.minutes:g}m"] if task.minutes else []))


def planned_from(model: str, task: Task) -> Trained:
    """The same from another model."""
    return planned(task._replace(model=model))


def self_trained(task: Task) -> Trained:
    """The same with `--unlabelled`. The time includes both runs and the labelling."""
    folder = task.data.with_name(UNLABELLED)
    return _ours(task, "--time", f"{task.minutes:g}m", "--unlabelled", str(folder))


def demo(task: Task) -> Trained:
    """The recipe `demo`, for the time that its 120 updates need.

    Its settings are release 0.2's, but new letters now start from their nearest known ones.
    """
    return _ours(task, "--recipe", "demo")


def transformers(task: Task) -> Trained:
    assert task.minutes
    arguments = {"model": task.model, "data": str(task.data), "out": str(task.scratch)}
    timing = {"seed": task.seed, "deadline": time.time() + 60 * task.minutes}
    run = processes.work(
        "transformers_tutorial", arguments | timing, task.log, environment={}, limit=_LIMIT
    )
    return run, task.scratch


def stock(task: Task) -> Trained:
    """Stock fairseq with the published recipe for the corpus's hours, scaled to the time.

    Its phases, the frozen one too, keep their shares of the updates, which a trial run counts
    beforehand. An update has 20 s of audio and not 1,600 s, of which a CPU would make a handful.
    fairseq fine-tunes a pre-trained encoder, so the output layer is new. It does not validate.
    """
    assert task.minutes
    hours = load_clips(task.data, "train", 16000).samples.sum() / 16000 / 3600
    recipe = settings_of(nearest_recipe(read_architecture(task.model), hours, {}))
    frozen = recipe["model.freeze_finetune_updates"] / recipe["optimization.max_update"]
    write_pretrained(encoder := task.scratch / "pretrained.pt", task.model)
    names = "optimization.lr", "model.mask_prob", "model.mask_channel_prob", "model.layerdrop"
    settings = {
        **{name: recipe[name] for name in names},
        "common.cpu": True,
        "common.bf16": bool(open_backend("cpu").native_types()),
        "common.seed": task.seed,
        "common.log_interval": 1,
        "dataset.max_tokens": _STOCK_TOKENS,
        "dataset.num_workers": 0,
        "checkpoint.no_epoch_checkpoints": True,
        "checkpoint.save_interval": 1_000_000,
        "checkpoint.no_save_optimizer_state": True,
    }

    def train(updates: int, frozen: int, saves: bool) -> Run:
        own = {"optimization.max_update": updates, "model.freeze_finetune_updates": frozen}
        own["checkpoint.no_save"] = not saves
        words = training_arguments(STOCK, encoder, task.data, task.scratch, settings | own)
        return _execute(task, PROGRAM, *words)

    if "error" in (trial := train(2 * _STOCK_TRIALS + 1, _STOCK_TRIALS + 1, saves=False)):
        return trial, task.scratch
    marks = [when for _, when in read_log(task.log.read_text("utf-8"))["marks"]]
    first, middle, last = marks[0], marks[_STOCK_TRIALS], marks[-1]
    each = (frozen * (middle - first) + (1 - frozen) * (last - middle)) / _STOCK_TRIALS
    updates = round((60 * task.minutes - (trial["wall"] - (last - first))) / each)
    run = train(updates, round(frozen * updates), saves=True)
    return run, task.scratch / "checkpoints/checkpoint_last.pt"


CONTENDERS: dict[str, Callable[[Task], Trained]] = {
    OURS: planned,
    **{name: partial(planned_from, model) for name, model in MODELS.items()},
    SELF_TRAINED: self_trained,
    DEMO: demo,
    TRANSFORMERS: transformers,
    STOCK: stock,
}
