"""A run's state as a checkpoint of plain data, the same in every mode."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from fairseq_cli import train
from omegaconf import OmegaConf

from w2v_plugin.checkpoints.judge import Judge
from w2v_plugin.checkpoints.native import HEADER, PREFIX, parse_header
from w2v_plugin.errors import InputError
from w2v_plugin.plugin.options import CRITERION, search_of
from w2v_plugin.plugin.task import StaticAudioFinetuningTask
from w2v_plugin.text.files import tidy
from w2v_plugin.text.vocabulary import Vocabulary
from w2v_plugin.train.step import Step


def judge_for(cfg: Any, task: StaticAudioFinetuningTask) -> Judge:
    options, split = cfg.checkpoint, cfg.dataset.valid_subset.split(",")[0]
    data = None if cfg.dataset.disable_validation else task.dataset(split)
    criterion = cfg.criterion
    decoding = [task.vocabulary.post_process, criterion.sentence_avg]
    if criterion.wer_kenlm_model:
        model = os.path.basename(criterion.wer_kenlm_model)
        search = search_of(criterion)
        decoding += [model, search.weight, search.word_score, *["open"] * search.is_open]
    maximize = options.maximize_best_checkpoint_metric
    judge = Judge(options.best_checkpoint_metric, maximize, split, decoding=str(decoding))
    if data is None:
        return judge
    assert task.model_spec is not None
    encoder = task.model_spec.architecture
    frames = encoder.frames(data.samples)
    return judge._replace(
        clips=data.fingerprint,
        steps=cfg.dataset.max_valid_steps,
        content=data.content,
        tokens=(int(frames.max()) + encoder.gap) * encoder.hop,
        unheard=len({*data.unreadable, *np.flatnonzero(frames <= 0).tolist()}),
    )


def gather_state(
    cfg: Any, task: StaticAudioFinetuningTask, step: Step, scheduler: Any, num_updates: int
) -> dict[str, Any]:
    """All ranks call this. Rank 0's result is whole."""
    weights = step.parallel.whole_weights()
    settings: Any = OmegaConf.to_container(cfg, resolve=True, enum_to_str=True)
    settings.pop("job_logging_cfg", None)
    state = {
        HEADER: task.state_dict()[HEADER],
        "cfg": settings,
        "model": {PREFIX + name: weight for name, weight in weights.items()},
        "task_state": task.state_dict(),
        "optimizer_history": [
            {
                "criterion_name": CRITERION,
                "optimizer_name": step.optimizer.name,
                "lr_scheduler_state": scheduler.state_dict(),
                "num_updates": num_updates,
            }
        ],
        # fairseq keeps the count for `checkpoint.patience` on this function, and does not save it.
        "extra_state": {"patience": dict(vars(train.should_stop_early))},
    }
    if not cfg.checkpoint.no_save_optimizer_state:
        state["last_optimizer_state"] = step.state_dict()
    return state


def check_dictionary(state: dict[str, Any], path: str, vocabulary: Vocabulary) -> None:
    saved = parse_header(state[HEADER], path).vocabulary
    assert saved is not None
    old, new = (list(map(tidy, x.symbols)) for x in (saved, vocabulary))
    if old != new:
        changed = sorted(set(old) ^ set(new))
        raise InputError(
            f"{path} was trained with another dictionary "
            f"({'only one has ' + ' '.join(changed[:20]) if changed else 'the order differs'}), so "
            "it cannot be resumed. Restore the dictionary, or give this file as model.w2v_path "
            "with a new checkpoint.save_dir: shared symbols then keep their weights."
        )


def restore_schedule(state: dict[str, Any], cfg: Any, scheduler: Any, same_judge: bool) -> None:
    """A scheduler that reacts to validation remembers its best score."""
    old, new = ((x["lr_scheduler"] or {}).get("_name") for x in (state["cfg"], cfg))
    if old == new:
        saved = state["optimizer_history"][-1]["lr_scheduler_state"]
        fresh = {} if same_judge else {"best": scheduler.state_dict().get("best")}
        scheduler.load_state_dict({**saved, **fresh})


def restore_optimizer(state: dict[str, Any], path: str, step: Step, same_judge: bool) -> int:
    """Returns the number of updates made. The weights came with the model."""
    history = state["optimizer_history"][-1]
    if history["optimizer_name"] != step.optimizer.name:
        raise InputError(
            f"{path} was trained with the optimizer {history['optimizer_name']}, not "
            f"{step.optimizer.name}. Set checkpoint.reset_optimizer=true to start that anew."
        )
    if "last_optimizer_state" in state:
        step.load_state_dict(state["last_optimizer_state"])
    if same_judge:
        vars(train.should_stop_early).update(state["extra_state"]["patience"])
    return history["num_updates"]
