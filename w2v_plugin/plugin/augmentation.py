"""The options that vary the training clips."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from w2v_plugin.batching.augmentation import Augmentation, read_noise
from w2v_plugin.errors import InputError
from w2v_plugin.plugin.options import items_of

_SPEEDS = 0.5, 2.0
_MOST_GAIN = 60.0
_NOISE_CHANCE = 0.5
_SNR = 5.0, 20.0


def augmentation_of(task: Any) -> Augmentation:
    """Reads the noise too."""
    speeds = _numbers(task, "speed_factors", "[0.9,1.0,1.1]") or (1.0,)
    if not all(_SPEEDS[0] <= speed <= _SPEEDS[1] for speed in speeds):
        raise InputError(
            f"task.speed_factors={task.speed_factors} must each be from {_SPEEDS[0]:g} to "
            f"{_SPEEDS[1]:g}, where 1 is the clip's own speed, as in [0.9,1.0,1.1]."
        )
    if not 0 <= task.gain_db <= _MOST_GAIN:
        raise InputError(
            f"task.gain_db={task.gain_db:g} must be from 0 to {_MOST_GAIN:g}. It is the most by "
            "which a clip is made louder or softer."
        )
    if not task.noise_dir:
        for name in ("noise_prob", "noise_snr_db"):
            if task[name] is not None:
                raise InputError(f"task.{name} needs task.noise_dir, a folder of recordings.")
        return Augmentation(speeds, task.gain_db)
    chance = _NOISE_CHANCE if task.noise_prob is None else task.noise_prob
    if not 0 < chance <= 1:
        raise InputError(
            f"task.noise_prob={chance:g} must be above 0 and at most 1. For no noise, leave "
            "task.noise_dir out."
        )
    snr = _numbers(task, "noise_snr_db", "[5,20]") or _SNR
    if len(snr) > 2 or snr[0] > snr[-1]:
        raise InputError(
            f"task.noise_snr_db={task.noise_snr_db} must be one ratio, or the lowest and then the "
            "highest, as in [5,20]."
        )
    try:
        folder = Path(task.noise_dir).expanduser()
        noise = read_noise(folder, task.sample_rate, chance, (snr[0], snr[-1]))
    except InputError as error:
        raise InputError(f"task.noise_dir: {error}") from None
    return Augmentation(speeds, task.gain_db, noise)


def _numbers(task: Any, name: str, example: str) -> tuple[float, ...]:
    """From a list, one number, or text with commas."""
    if (given := task[name]) is None:
        return ()
    try:
        numbers = tuple(map(float, items_of(given)))
    except ValueError:
        numbers = (math.nan,)
    if not all(map(math.isfinite, numbers)):
        raise InputError(f"task.{name}={given} must be numbers, such as {example}.")
    return numbers
