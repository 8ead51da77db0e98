"""Every patch to fairseq's commands and to hydra. Runs of other tasks go on to the stock code."""

from __future__ import annotations

import argparse
import functools
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from fairseq import utils
from hydra._internal import utils as hydra_utils
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.errors import CompactHydraException
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from w2v_plugin.errors import InputError
from w2v_plugin.host import use_utf8
from w2v_plugin.plugin.launch import launch, recipes
from w2v_plugin.plugin.overrides import REPLACEABLE, apply_overrides, unknown_option
from w2v_plugin.plugin.subclasses import PACKAGE, REGISTRIES, import_user_dir, is_ours, names_us
from w2v_plugin.run.command import Result, quote_commas, setting


def patch_command(command: ModuleType) -> None:
    """Applies the patches. The start-up hook calls it as one of fairseq's commands is imported."""
    _wrap(utils, "import_user_module", import_user_dir)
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
    return launch(cfg) if is_ours(getattr(cfg.task, "_name", None)) else stock(cfg, **kwargs)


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
        if not known.config_dir and (any(map(names_us, user_dirs)) or recipe.exists()):
            known.config_dir = str(recipes())
        if known.config_dir == str(recipes()):  # they have these as settings, not as hydra's groups
            groups = "|".join([*REPLACEABLE, *REGISTRIES])
            words = [re.sub(rf"^\+?({groups})=(?=\w)", r"\1._name=", x) for x in words]
    if known.user_dir:
        named = known.user_dir == PACKAGE.name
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
