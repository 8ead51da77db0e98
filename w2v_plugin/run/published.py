"""The recipes that others have published: where they lie, which suits a model, and their values."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

if TYPE_CHECKING:
    from w2v_plugin.encoders.architecture import BaseArchitecture

_PACKAGE = Path(__file__).resolve().parents[1]
_HOURS = {"10m": 1 / 6, "1h": 1, "10h": 10, "100h": 100, "960h": 960}
_BASE_WIDTH = 768

WORLD_SIZE = "distributed_training.distributed_world_size"
TIME = "optimization.stop_time_hours"
LIMITS = TIME, "optimization.max_update", "optimization.max_epoch"
AUTO, PLANNED = "auto", "planned"  # the recipe that a plan starts from, and its scheduler
ADAPTERS = "mms"  # the recipe that trains only adapters


def recipes() -> Path:
    """Returns the recipes' folder: inside the package from a wheel, and beside it in a checkout."""
    packaged = _PACKAGE / "recipes"
    return packaged if packaged.is_dir() else _PACKAGE.parent / "config"


def nearest_recipe(sizes: BaseArchitecture, hours: float, given: dict[str, Any]) -> str:
    """Returns the published recipe for a model, so many hours of speech and the user's options."""
    size = "large" if sizes.dim > _BASE_WIDTH else "base"
    has_adapters = sizes.family == "mms" or given.get("model.new_adapters")
    if has_adapters and given.get("model.adapters_only") is not False:
        return ADAPTERS  # its rate would wreck a whole encoder
    if sizes.family in ("wav2vec2", "mms"):
        return f"{size}_{min(_HOURS, key=lambda name: abs(math.log(_HOURS[name] / hours)))}"
    return f"wavlm_{size}" if sizes.family == "wavlm" else sizes.family


def settings_of(recipe: str) -> dict[str, Any]:
    """Returns a recipe's settings by `group.name`, with those of the shared files that it lists."""
    content = yaml.safe_load((recipes() / f"{recipe}.yaml").read_bytes())
    shared = [name for name in content.pop("defaults", ()) if isinstance(name, str)]
    settings = {f"{x}.{name}": value for x, own in content.items() for name, value in own.items()}
    for name in shared:  # as in hydra 1.0, these win
        settings |= settings_of(name)
    return settings
