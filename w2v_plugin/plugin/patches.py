"""Every patch to fairseq's commands and to hydra. Runs of other tasks go on to the stock code."""

from __future__ import annotations

import argparse
import difflib
import functools
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import Any

from fairseq import utils
from fairseq.dataclass.configs import FairseqConfig
from fairseq.optim import OPTIMIZER_REGISTRY
from fairseq.registry import REGISTRIES
from hydra._internal import utils as hydra_utils
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.types import OverrideType
from hydra.errors import CompactHydraException
from omegaconf import OmegaConf, open_dict
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from w2v_plugin.errors import InputError
from w2v_plugin.host import use_utf8
from w2v_plugin.plugin import subclasses
from w2v_plugin.plugin.launch import launch
from w2v_plugin.plugin.options import TASK, legacy_defaults
from w2v_plugin.run.command import SUBSETS, Result, quote_commas, setting
from w2v_plugin.run.published import recipes

REPLACEABLE = ("optimizer", "lr_scheduler")  # groups whose options depend on their `_name`
_PHASES = ("warmup_steps", "hold_steps", "decay_steps")  # of tri_stage


def patch_command(command: ModuleType) -> None:
    """Applies the patches. The start-up hook calls it as one of fairseq's commands is imported."""
    _wrap(utils, "import_user_module", subclasses.import_user_dir)
    if command.__name__ == "fairseq_cli.hydra_train":
        _wrap(command, "cli_main", add_user_dir_flag)
        _wrap(hydra_utils, "run_and_report", show_real_error)
        _wrap(ConfigLoaderImpl, "_apply_overrides_to_config", apply_overrides)
        _wrap(command, "_hydra_main", use_our_loop)


def _wrap(owner: Any, name: str, patch: Callable[..., Any]) -> None:
    """Replaces a function by `patch`, which gets the stock one as its first argument."""
    stock = getattr(owner, name)
    if getattr(stock, "func", None) is not patch:
        setattr(owner, name, functools.partial(patch, stock))


def use_our_loop(stock: Callable[..., float], cfg: Any, **kwargs: Any) -> float:
    """Runs our task, or a subclass, in our own loop. Returns the best score, for a sweeper."""
    return (
        launch(cfg)
        if subclasses.is_ours(getattr(cfg.task, "_name", None))
        else stock(cfg, **kwargs)
    )


def add_user_dir_flag(stock: Callable[[], None]) -> None:
    """Teaches `fairseq-hydra-train` the flag `--user-dir`, and where the recipes are."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flags in (["--user-dir"], ["--config-dir", "-cd"], ["--config-name", "-cn"]):
        parser.add_argument(*flags)
    known, words = parser.parse_known_args(sys.argv[1:])
    keyed = [word.partition("=")[2] for word in words if word.startswith("common.user_dir=")]
    if user_dirs := [name for name in (known.user_dir, *keyed) if name]:
        use_utf8("fairseq-hydra-train")
        words = quote_commas(words)
        recipe = recipes() / f"{str(known.config_name).removesuffix('.yaml')}.yaml"
        if not known.config_dir and (any(map(subclasses.names_us, user_dirs)) or recipe.exists()):
            known.config_dir = str(recipes())
        if known.config_dir == str(recipes()):  # they have these as settings, not as hydra's groups
            groups = "|".join([*REPLACEABLE, *subclasses.REGISTRIES])
            words = [re.sub(rf"^\+?({groups})=(?=\w)", r"\1._name=", x) for x in words]
    if known.user_dir:
        named = known.user_dir == subclasses.PACKAGE.name
        path = known.user_dir if named else os.path.abspath(known.user_dir)
        # Hydra takes its overrides in one run of words only.
        first = next(
            (n for n, word in enumerate(words) if "=" in word and word[0] != "-"), len(words)
        )
        words.insert(first, setting("common.user_dir", path))
    given = {"--config-dir": known.config_dir, "--config-name": known.config_name}
    sys.argv[1:] = [*(f"{flag}={value}" for flag, value in given.items() if value), *words]
    stock()


def show_real_error(stock: Callable[..., Any], job: Callable[[], Any]) -> Any:
    """Prints a job's error. Hydra 1.0's own printer fails on Python 3.10 and later."""
    try:
        return job()
    except KeyboardInterrupt:  # before there was anything to save
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        if (message := _message_of(error)) is None:
            traceback.print_exc()
        Result(error=message).report()
        sys.exit(1)


def _message_of(error: Exception) -> str | None:
    """Returns what to tell the user, if their input has caused the error."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, ConfigKeyError):
        cause = cause.__cause__
    if key := getattr(cause, "full_key", None):  # of a YAML file, which fairseq's own groups lack
        return unknown_option(key)
    if isinstance(error, OSError) and error.filename:
        way_out = "Start in a folder that you may write to, or set hydra.run.dir for the log."
        by_hydra = str(error.filename).startswith(("outputs", "multirun"))
        return f"{error.filename}: {error.strerror}. {way_out * by_hydra}"
    if isinstance(error, (InputError, CompactHydraException, OmegaConfBaseException)):
        detail = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else ""
        return f"{error}\n{detail}".rstrip()
    return None


def apply_overrides(stock: Callable[[Any, Any], None], overrides: Sequence[Any], cfg: Any) -> None:
    """Applies the command line's settings, knowing which options exist, the user dir's included.

    hydra knows only the keys that a YAML file happens to list, so it wants a plus before some real
    options, and takes any made-up one that has a plus.
    """
    given = {x.key_or_group: x.value() for x in overrides if not x.is_delete()}
    task, user_dir = (
        _name_of("task", cfg, given),
        getattr(_settings(cfg, "common"), "user_dir", None),
    )
    user_dir = given.get("common.user_dir", user_dir)
    if task and (subclasses.is_ours(task) or task not in subclasses.REGISTRIES["task"].classes):
        subclasses.load_user_dir(user_dir)
    if not subclasses.is_ours(task):
        stock(overrides, cfg)
        return
    for group in subclasses.REGISTRIES:  # under another name, a recipe's keys would be unknown
        if chosen := _name_of(group, cfg, given):
            subclasses.checked_class(group, chosen)
    known = _options(cfg, given)
    for group in REPLACEABLE:
        if f"{group}._name" in given:
            _check_name(group, given[f"{group}._name"])
    before = {group: _name_of(group, cfg, {}) for group in REPLACEABLE}
    for override in overrides:
        key = override.key_or_group
        group, _, name = key.partition(".")
        if key in SUBSETS and isinstance(names := override.value(), list):
            override._value = ",".join(map(str, names))  # these options are text
        if (
            override.is_delete()
            and name in (known.get(group) or ())
            and name not in _settings(cfg, group)
        ):
            continue  # it has its default already
        if override.is_delete() or override.is_hydra_override() or override.get_subject_package():
            stock([override], cfg)
        elif _is_option(key, known):
            override.type = OverrideType.CHANGE
            with open_dict(cfg):
                if name and cfg.get(group) is None:
                    cfg[group] = {}
                stock([override], cfg)
        elif override.is_add() and _is_users_own(key, known, cfg):
            stock([override], cfg)
        else:
            raise InputError(unknown_option(key, known))
    for group, old in before.items():
        if old != _name_of(group, cfg, {}):
            _drop_foreign(cfg, group, known[group])
    _mix_phases(cfg, given)
    for group, names in known.items():  # those that a YAML file lists
        if names is not None and (unknown := set(_settings(cfg, group)) - names):
            raise InputError(unknown_option(f"{group}.{min(unknown)}", known))


def unknown_option(key: str, known: Mapping[str, Any] | None = None) -> str:
    """Returns the message for it. Without `known`, it suggests options that every run has."""
    nearest = _nearest(key, known or _options(OmegaConf.create(), {}))
    advice = f"The nearest are {', '.join(nearest)}." if nearest else "See docs/training.md."
    return f"There is no option {key}. {advice}"


def _name_of(group: str, cfg: Any, given: Mapping[str, Any]) -> str | None:
    return given.get(f"{group}._name") or getattr(_settings(cfg, group), "_name", None)


def _settings(cfg: Any, group: str) -> Any:
    node = None if OmegaConf.is_missing(cfg, group) else cfg.get(group)
    return node if node is not None and OmegaConf.is_dict(node) else {}


def _check_name(group: str, name: str | None) -> None:
    names = sorted(REGISTRIES[group]["registry"])
    if name not in names:
        raise InputError(f"There is no {group} {name}. Choose one of {', '.join(names)}.")


def _options(cfg: Any, given: Mapping[str, Any]) -> dict[str, set[str] | None]:
    """Returns each group's options, or None where a later check will refuse its name."""
    known: dict[str, set[str] | None] = {}
    for group in fields(FairseqConfig):
        name = _name_of(group.name, cfg, given)
        if ours := subclasses.REGISTRIES.get(group.name):
            schema: Any = ours.options.get(name or (TASK if group.name == "task" else ""))
        elif group.name in REGISTRIES:
            schema = REGISTRIES[group.name]["dataclass_registry"].get(name)
        else:
            schema = group.default
        known[group.name] = {x.name for x in fields(schema)} if is_dataclass(schema) else None
        if group.name == "optimizer" and schema is None and name in OPTIMIZER_REGISTRY:
            known["optimizer"] = {"_name", "lr", *legacy_defaults(str(name))}
    return known


def _is_option(key: str, known: Mapping[str, set[str] | None]) -> bool:
    group, *rest = key.split(".")
    names = known.get(group)
    return group in known and (not rest or names is None or rest[0] in names)


def _is_users_own(key: str, known: Mapping[str, Any], cfg: Any) -> bool:
    """Returns whether a key outside fairseq's groups names a run, or feeds an interpolation."""
    if key.partition(".")[0] in known:
        return False
    return "${" + key in str(OmegaConf.to_container(cfg)) or not _nearest(key, known, cutoff=0.9)


def _nearest(key: str, known: Mapping[str, Any], cutoff: float = 0.6) -> list[str]:
    """Returns like options, by their last part above all: people often mistake the group."""

    def likeness(first: str, second: str) -> float:
        return difflib.SequenceMatcher(None, first, second).ratio()

    group, _, name = key.rpartition(".")
    found = [
        (own + 0.2 * likeness(group, other), f"{other}.{option}")
        for other, options in known.items()
        for option in options or ()
        if (own := likeness(name, option)) >= cutoff
    ]
    return [option for _, option in sorted(found, reverse=True)[:3]]


def _drop_foreign(cfg: Any, group: str, names: set[str] | None) -> None:
    """Drops the file's settings for an optimizer or scheduler that was replaced."""
    if names is not None:
        with open_dict(cfg[group]):
            for name in cfg[group].keys() - names:
                del cfg[group][name]


def _mix_phases(cfg: Any, given: Mapping[str, Any]) -> None:
    """Honours a typed phase length, which tri_stage would ignore beside the file's `phase_ratio`.

    The other phases share the remaining updates in their ratio.
    """
    schedule = _settings(cfg, "lr_scheduler")
    ratios = schedule.phase_ratio if "phase_ratio" in schedule else None
    fixed = [name for name in _PHASES if f"lr_scheduler.{name}" in given]
    if not ratios or not fixed:
        return
    if "lr_scheduler.phase_ratio" in given:
        raise InputError(f"Set lr_scheduler.phase_ratio or lr_scheduler.{fixed[0]}, but not both.")
    free = {name: ratio for name, ratio in zip(_PHASES, ratios, strict=True) if name not in fixed}
    left = cfg.optimization.max_update - sum(int(schedule[name]) for name in fixed)
    with open_dict(schedule):
        schedule.phase_ratio = None
        for name, ratio in free.items():
            schedule[name] = max(1, round(left * ratio / (sum(free.values()) or 1)))
