"""The command lines on which the plugin and stock fairseq do the same work."""

from __future__ import annotations

from pathlib import Path
from typing import Any

OURS, STOCK = "w2v_plugin", "stock fairseq"

# The base_100h recipe's, but for LayerDrop, which would make a short run's time a matter of luck.
REGULARISATION = {
    "mask_prob": 0.65,
    "mask_length": 10,
    "mask_channel_prob": 0.5,
    "mask_channel_length": 64,
    "activation_dropout": 0.1,
    "attention_dropout": 0.0,
    "dropout": 0.0,
    "final_dropout": 0.0,
    "layerdrop": 0.0,
}


def arguments(
    trainer: str, model: Path, data: Path, scratch: Path, settings: dict[str, Any]
) -> list[str]:
    """For `fairseq-hydra-train`. Nothing is saved, or validated unless `settings` ask for it."""
    everything = {
        "task.data": f"'{data}'",
        "model.w2v_path": f"'{model}'",
        "hydra.run.dir": f"'{scratch / 'hydra'}'",
        "checkpoint.save_dir": f"'{scratch / 'checkpoints'}'",
        "checkpoint.no_save": True,
        # Never reached: at a log step on XLA, stock asks for a memory figure that is gone.
        "common.log_interval": 1_000_000,
        "dataset.valid_subset": "train",  # fairseq opens it even when it does not validate
        "dataset.disable_validation": True,
        "distributed_training.distributed_world_size": 1,
        "optimization.update_freq": [1],
        **{f"model.{key}": value for key, value in REGULARISATION.items()},
        **settings,
    }
    if trainer == STOCK:
        recipe = ["--config-dir", str(Path(__file__).parent), "--config-name", "stock"]
    else:
        recipe = ["--user-dir", "w2v_plugin", "--config-name", "base_100h"]
    return [*recipe, *(f"{key}={value}" for key, value in everything.items())]
