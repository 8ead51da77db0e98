"""Training runs that differ from the demo's recipe in one thing each."""

from __future__ import annotations

import shutil
import subprocess
import sys
from pathlib import Path

from w2v_plugin.run.command import PROGRAM, setting

BASELINE = "baseline"
# The baseline keeps these checkpoints, with their scores, to be averaged.
_CHECKPOINTS = ("dataset.validate_after_updates=50", "checkpoint.save_interval_updates=10")


def variants(noise: Path) -> dict[str, list[str]]:
    return {
        BASELINE: [],
        "another seed": ["common.seed=2"],
        "speed": ["task.speed_factors=[0.9,1.0,1.1]"],
        "gain": ["task.gain_db=10"],
        "noise": [setting("task.noise_dir", noise)],
    }


def train(data: Path, name: str, overrides: list[str], device: str) -> Path:
    """The run's folder, beside `data`. A run that has finished is not made again."""
    folder = data.with_name(name.replace(" ", "-"))
    if not folder.exists():
        unfinished = folder.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        command = [str(Path(sys.executable).with_name(PROGRAM)), "--user-dir", "w2v_plugin"]
        command += ["--config-name", "demo", f"device={device}", setting("task.data", data)]
        command += [
            setting("checkpoint.save_dir", unfinished),
            setting("hydra.run.dir", unfinished),
        ]
        command += ["checkpoint.no_save_optimizer_state=true", *overrides]
        command += _CHECKPOINTS if name == BASELINE else ["dataset.disable_validation=true"]
        subprocess.run(command, stdout=sys.stderr, check=True)
        unfinished.rename(folder)
    return folder
