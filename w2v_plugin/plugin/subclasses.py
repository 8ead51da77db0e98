"""Finds the task, criterion and model that a run names, which may be subclasses in a user dir."""

from __future__ import annotations

import argparse
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from fairseq import criterions, models, tasks, utils

from w2v_plugin.errors import InputError
from w2v_plugin.plugin.criterion import StaticCtcCriterion
from w2v_plugin.plugin.model import StaticWav2VecCtc
from w2v_plugin.plugin.options import CRITERION, MODEL, TASK
from w2v_plugin.plugin.task import StaticAudioFinetuningTask, overrides
from w2v_plugin.train.objective import place_of

logger = logging.getLogger(__name__)

PACKAGE = Path(__file__).resolve().parents[1]
_PACKED = "Clips are packed by the run. Override load_dataset or make_sample."


class Registry(NamedTuple):
    """One of fairseq's registries, with our entry in it."""

    name: str
    base: type
    classes: dict[str, type]
    options: dict[str, type]
    unused: dict[str, str]  # fairseq's methods that our loop never calls, and the way out


REGISTRIES = {
    "task": Registry(
        TASK,
        StaticAudioFinetuningTask,
        tasks.TASK_REGISTRY,
        tasks.TASK_DATACLASS_REGISTRY,
        {
            **dict.fromkeys(["get_batch_iterator", "filter_indices_by_size"], _PACKED),
            **dict.fromkeys(["can_reuse_epoch_itr", "has_sharded_data"], _PACKED),
            "max_positions": "Set task.max_sample_size.",
            "optimizer_step": "Change the gradients in train_step, or register an optimizer.",
            "aggregate_logging_outputs": "Override reduce_metrics.",
        },
    ),
    "criterion": Registry(
        CRITERION,
        StaticCtcCriterion,
        criterions.CRITERION_REGISTRY,
        criterions.CRITERION_DATACLASS_REGISTRY,
        {"aggregate_logging_outputs": "Override reduce_metrics."},
    ),
    "model": Registry(
        MODEL,
        StaticWav2VecCtc,
        models.MODEL_REGISTRY,
        models.MODEL_DATACLASS_REGISTRY,
        {
            "get_normalized_probs": "The loss normalises the logits itself. Override get_logits.",
            "get_targets": "Override the task's make_sample.",
            "max_positions": "Set task.max_sample_size.",
        },
    ),
}


def names_us(user_dir: str | None) -> bool:
    return user_dir is not None and os.path.basename(os.path.normpath(user_dir)) == PACKAGE.name


def import_user_dir(stock: Callable[[Any], None], args: Any) -> None:
    """Stands in for fairseq's `import_user_module`, which takes our package's name for a path.

    A subclass that is registered without options of its own gets its parent's.
    """
    user_dir = getattr(args, "user_dir", None)
    if not names_us(user_dir):
        stock(args)
    elif user_dir and user_dir != PACKAGE.name and Path(user_dir).resolve() != PACKAGE:
        logger.warning(f"using the installed w2v_plugin in {PACKAGE}, not {user_dir}")
    for registry in REGISTRIES.values():
        options = {registry.classes.get(name): x for name, x in registry.options.items()}
        for name, kind in registry.classes.items():
            if issubclass(kind, registry.base):
                registry.options[name] = next(options[x] for x in kind.__mro__ if x in options)


def load_user_dir(user_dir: str | None) -> None:
    """Imports a user dir that is named relative to the working directory."""
    if user_dir and not names_us(user_dir):
        if not os.path.exists(user_dir):
            raise InputError(
                f"There is no user dir {os.path.abspath(user_dir)}. Give the folder whose "
                "__init__.py registers your classes."
            )
        import_user_dir(utils.import_user_module, argparse.Namespace(user_dir=user_dir))


def is_ours(task: str | None) -> bool:
    """Returns whether the task of this name is ours, or a subclass of it."""
    return issubclass(tasks.TASK_REGISTRY.get(task, object), StaticAudioFinetuningTask)


def checked_class(group: str, name: str | None) -> type:
    """Returns the class of this name, if a run can use all of it."""
    registry = REGISTRIES[group]
    if name and name not in registry.classes and name not in models.ARCH_MODEL_REGISTRY:
        known = sorted(x for x, y in registry.classes.items() if issubclass(y, registry.base))
        raise InputError(
            f"There is no {group} {name}. Choose one of {', '.join(known)}, or give the folder "
            "that registers it as --user-dir."
        )
    kind = registry.classes.get(str(name), object)
    if not issubclass(kind, registry.base):
        raise InputError(
            f"The task {TASK} makes packed batches: set {group}._name={registry.name}, or name a "
            f"subclass of {registry.base.__name__}."
        )
    if not issubclass(own := registry.options[str(name)], usual := registry.options[registry.name]):
        raise InputError(f"{place_of(own)} must be a subclass of {usual.__name__}.")
    for method, way_out in registry.unused.items():
        if overrides(kind, registry.base, method):
            raise InputError(f"{place_of(getattr(kind, method))} would never be called. {way_out}")
    return kind


def users_classes(classes: Iterable[type]) -> list[type]:
    return [x for x in classes if all(x is not registry.base for registry in REGISTRIES.values())]


def why_uncaptured(subclasses: Iterable[type]) -> str | None:
    """Returns why the step's Python must run for every batch, if it must.

    A replay repeats what the first call did, and nothing can tell whether a subclass's code would
    have done otherwise. So each class has to promise that itself, and inherits no promise.
    """
    for kind in subclasses:
        if not vars(kind).get("replayable"):
            return f"{place_of(kind)} does not set replayable = True (docs/extending.md)"
    return None
