"""A run's state as a checkpoint of plain data, the same in every mode."""

from __future__ import annotations

from typing import Any

from fairseq_cli import train
from omegaconf import OmegaConf

from w2v_plugin.checkpoints.native import HEADER, PREFIX, parse_header
from w2v_plugin.corpus.vocabulary import Vocabulary
from w2v_plugin.errors import InputError
from w2v_plugin.plugin.options import CRITERION
from w2v_plugin.plugin.task import StaticAudioFinetuningTask
from w2v_plugin.train.step import Step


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
    if saved.symbols != vocabulary.symbols:
        changed = sorted(set(saved.symbols) ^ set(vocabulary.symbols))
        raise InputError(
            f"{path} was trained with another dictionary "
            f"({'only one has ' + ' '.join(changed[:20]) if changed else 'the order differs'}), so "
            "it cannot be resumed. Restore the dictionary, or give this file as model.w2v_path "
            "with a new checkpoint.save_dir: shared symbols then keep their weights."
        )


def restore_optimizer(
    state: dict[str, Any], path: str, step: Step, scheduler: Any, with_schedule: bool
) -> int:
    """Returns the number of updates made. The weights came with the model."""
    history = state["optimizer_history"][-1]
    if history["optimizer_name"] != step.optimizer.name:
        raise InputError(
            f"{path} was trained with the optimizer {history['optimizer_name']}, not "
            f"{step.optimizer.name}. Set checkpoint.reset_optimizer=true to start that anew."
        )
    if "last_optimizer_state" in state:
        step.load_state_dict(state["last_optimizer_state"])
    if with_schedule:
        scheduler.load_state_dict(history["lr_scheduler_state"])
    vars(train.should_stop_early).update(state["extra_state"]["patience"])
    return history["num_updates"]
