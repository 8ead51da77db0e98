"""What a run says last: where its best model is, how good it is, and what to type next."""

from __future__ import annotations

import logging
import os
import shlex
from pathlib import Path
from typing import Any

from w2v_plugin.checkpoints.judge import judge_of
from w2v_plugin.checkpoints.record import own_validations, updates_of
from w2v_plugin.checkpoints.seen import describe_seen
from w2v_plugin.corpus.report import counted
from w2v_plugin.plugin.run_data import forget_other_scores
from w2v_plugin.plugin.task import StaticAudioFinetuningTask
from w2v_plugin.train.history import describe
from w2v_plugin.train.progress import Progress
from w2v_plugin.train.save_dir import RESULT_VARIABLE, SaveDir, read_whole

logger = logging.getLogger("w2v_plugin")


def summarise(
    cfg: Any, folder: SaveDir, task: StaticAudioFinetuningTask, progress: Progress
) -> None:
    lines, result = [], None
    if skipped := task.bad_clips.faults:
        lines.append(f"{counted(len(skipped), 'clip')} could not be decoded: see the warnings")
    if cfg.checkpoint.no_save:
        lines.append("nothing was saved, as checkpoint.no_save is set")
    elif best := read_whole(folder.best):
        forget_other_scores(best, task.datasets.values())
        lines += _best(best, folder)
        result = folder.best
    elif last := read_whole(folder.last):
        lines.append(f"last checkpoint: {folder.last}, at update {updates_of(last)}, not validated")
        result = folder.last
    if result:
        lines += _next(cfg, result, task)
        if wanted := os.environ.get(RESULT_VARIABLE):
            Path(wanted).write_bytes(os.fsencode(result))
    if progress.picture and progress.picture.exists():
        lines.insert(0, f"curves: {progress.picture}")
    for line in lines:
        logger.info(line)


def _best(state: dict[str, Any], folder: SaveDir) -> list[str]:
    extra, update = state["extra_state"], updates_of(state)
    metric = state["cfg"]["checkpoint"]["best_checkpoint_metric"]
    own = [describe(entry) for entry in own_validations(state).values()]
    scores = "; ".join(own) or f"{metric} {extra['val_loss']:g}"
    judge = f"{metric} on {judge_of(state).split}" if len(own) > 1 else metric
    lines = [f"best checkpoint by {judge}: {folder.best}, at update {update}", f"scores: {scores}"]
    return lines + [f"{x}: {describe_seen(y, state)}" for x, y in own_validations(state).items()]


def _next(cfg: Any, model: object, task: StaticAudioFinetuningTask) -> list[str]:
    lines = [f"next: {shlex.join(['w2v', 'transcribe', str(model), 'RECORDING'])}"]
    if not cfg.dataset.disable_validation and task.label_dir.samefile(cfg.task.data):
        split = cfg.dataset.valid_subset.split(",")[0]
        words = ["w2v", "evaluate", str(model), cfg.task.data, "--split", split]
        words += ["--labels", task.labels] * (task.labels != "ltr")
        lines.insert(0, f"next: {shlex.join(words)}")
    return lines
