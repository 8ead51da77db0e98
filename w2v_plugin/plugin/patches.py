"""Every patch to fairseq and hydra. Runs of other tasks pass through to the stock code."""

from __future__ import annotations

import argparse
import functools
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from fairseq import checkpoint_utils, utils
from fairseq.distributed import utils as distributed_utils
from fairseq.logging import progress_bar
from hydra._internal import utils as hydra_utils
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.errors import CompactHydraException
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from w2v_plugin.errors import InputError
from w2v_plugin.host import use_utf8
from w2v_plugin.plugin.launch import launch
from w2v_plugin.plugin.overrides import REPLACEABLE, apply_overrides, quote_commas, unknown_option
from w2v_plugin.plugin.setup import is_ours, set_up
from w2v_plugin.plugin.trainer import StaticTrainer

logger = logging.getLogger(__name__)

PACKAGE = Path(__file__).resolve().parents[1]
_TRAINING_TAGS = ("train", "train_inner")


def recipes() -> Path:
    """Inside the package when it came from a wheel, and beside it in a checkout."""
    packaged = PACKAGE / "recipes"
    return packaged if packaged.is_dir() else PACKAGE.parent / "config"


def _wrap(owner: Any, name: str, patch: Callable[..., Any]) -> None:
    """Replace a function by `patch`, which gets the stock one as its first argument."""
    stock = getattr(owner, name)
    if getattr(stock, "func", None) is not patch:
        setattr(owner, name, functools.partial(patch, stock))


def _names_us(user_dir: str | None) -> bool:
    return user_dir is not None and os.path.basename(os.path.normpath(user_dir)) == PACKAGE.name


def accept_installed_package(stock: Callable[..., None], args: Any) -> None:
    """Stock takes a user dir for a path, and looks for it after hydra has changed directory."""
    user_dir = getattr(args, "user_dir", None)
    if not _names_us(user_dir):
        stock(args)
    elif user_dir and user_dir != PACKAGE.name and Path(user_dir).resolve() != PACKAGE:
        logger.warning(f"using the installed w2v_plugin in {PACKAGE}, not {user_dir}")


def add_user_dir_flag(stock: Callable[[], None]) -> None:
    """Stock `fairseq-hydra-train` rejects `--user-dir`, and does not know where the recipes are."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--user-dir")
    parser.add_argument("--config-dir", "-cd")
    known, words = parser.parse_known_args(sys.argv[1:])
    keyed = [word.partition("=")[2] for word in words if word.startswith("common.user_dir=")]
    if any(map(_names_us, [known.user_dir, *keyed])):
        use_utf8("fairseq-hydra-train")
        words = quote_commas(words)
        known.config_dir = known.config_dir or str(recipes())
        if known.config_dir == str(recipes()):  # they have these as settings, not as hydra's groups
            words = [
                re.sub(rf"^\+?({'|'.join(REPLACEABLE)})=(?=\w)", r"\1._name=", x) for x in words
            ]
    if known.user_dir:
        named = known.user_dir == PACKAGE.name
        override = (
            f"common.user_dir='{known.user_dir if named else os.path.abspath(known.user_dir)}'"
        )
        # Hydra takes its overrides in one run of words only.
        first = next(
            (n for n, word in enumerate(words) if "=" in word and word[0] != "-"), len(words)
        )
        words.insert(first, override)
    sys.argv[1:] = [*(["--config-dir", known.config_dir] if known.config_dir else []), *words]
    stock()


def show_real_error(stock: Callable[..., Any], job: Callable[[], Any]) -> Any:
    """Hydra 1.0's error printer itself fails on Python 3.10 and later, and hides the message."""
    try:
        return job()
    except KeyboardInterrupt:  # before there was anything to save
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        if key := _unknown_key(error):
            print(f"error: {unknown_option(key)}", file=sys.stderr)
        elif isinstance(error, OSError) and error.filename:
            way_out = "Start in a folder that you may write to, or set hydra.run.dir for the log."
            by_hydra = str(error.filename).startswith(("outputs", "multirun"))
            print(
                f"error: {error.filename}: {error.strerror}. {way_out * by_hydra}", file=sys.stderr
            )
        elif isinstance(error, (InputError, CompactHydraException, OmegaConfBaseException)):
            cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else ""
            print(f"error: {error}\n{cause}".rstrip(), file=sys.stderr)
        else:
            traceback.print_exc()
        sys.exit(1)


def _unknown_key(error: BaseException | None) -> str | None:
    """The key, if a YAML file has one that fairseq's own groups lack."""
    while error is not None and not isinstance(error, ConfigKeyError):
        error = error.__cause__
    return getattr(error, "full_key", None)


def run_our_way(stock: Callable[..., float], cfg: Any, **kwargs: Any) -> float:
    """For `common.profile` stock starts CUDA's profiler, which fails without a GPU.

    It also gives a sweeper the mean of all validations, where it means the best.
    """
    if not is_ours(cfg):
        return stock(cfg, **kwargs)
    kwargs["profile"], cfg.common.profile = cfg.common.profile, False
    mean = stock(cfg, **kwargs)
    return getattr(checkpoint_utils.save_checkpoint, "best", mean)


def launch_our_way(stock: Callable[..., None], cfg: Any, main: Any, **kwargs: Any) -> None:
    """Stock spawns TPU processes with functions that are gone, and insists on absent GPUs.

    It also counts the ranks only after it is too late to rescale `update_freq`.
    """
    if is_ours(cfg):
        cfg.common.profile = kwargs.get("profile", cfg.common.profile)
        launch(cfg, recipes())
    else:
        stock(cfg, main, **kwargs)


def use_our_trainer(stock: Callable[[Any], None], cfg: Any) -> None:
    """Wraps the last call before seeding starts XLA's runtime, after which SPMD would crash."""
    from fairseq import trainer
    from fairseq_cli import train

    stock(cfg)
    train.Trainer = (
        functools.partial(StaticTrainer, *set_up(cfg)) if is_ours(cfg) else trainer.Trainer
    )


def save_at_every_end(stock: Callable[..., Any], cfg: Any, trainer: Any, *rest: Any) -> Any:
    """Stock saves nothing after an error, and gives a finished run one more update.

    It would also resume without the validation that the run was stopped in.
    """
    if not isinstance(trainer, StaticTrainer):
        return stock(cfg, trainer, *rest)
    if trainer.finished:
        logger.info("this run has reached optimization.max_update; raise it to train further")
        scores, stops = [None], True
    else:
        with trainer.saves.rescuing():
            trainer.start()
            impatient = trainer.saves.redo_validation()
            scores, stops = ([None], True) if impatient else stock(cfg, trainer, *rest)
    if stops:
        trainer.saves.finish()
    return scores, stops


def after_each_update(stock: Callable[..., Any], cfg: Any, trainer: Any, *rest: Any) -> Any:
    """Stock ignores signals, and the best score unless a save is due.

    It would also end an epoch with updates that are not yet read back, and not validate at a save
    interval that falls on an epoch's end.
    """
    if not isinstance(trainer, StaticTrainer):
        return stock(cfg, trainer, *rest)
    trainer.after_update()
    *others, ends_epoch = rest
    scores, stops = stock(cfg, trainer, *others, ends_epoch and not trainer.saves.at_interval)
    trainer.saves.keep_if_best(scores[0])
    trainer.log_counters()  # those of validating and saving belong to this epoch
    if not stops:  # only now, so that a validation that is due has begun, and a rerun repeats it
        trainer.saves.stop_if_signalled()
    return scores, stops


def save_our_way(
    stock: Callable[..., None], cfg: Any, trainer: Any, epoch_itr: Any, val_loss: float | None
) -> None:
    """Stock's copies are not atomic, and it prunes any file whose name fits.

    It also keeps no file for an interval at an epoch's end, and too few of the best.
    """
    if isinstance(trainer, StaticTrainer):
        trainer.saves.save(val_loss)
    else:
        stock(cfg, trainer, epoch_itr, val_loss)


def keep_boards_apart(stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """In TensorBoard, stock draws a validation on the split `train` into the training's curves."""
    bar = stock(*arguments, **options)
    if isinstance(bar, progress_bar.TensorboardProgressBarWrapper):
        write = bar._log_to_tensorboard

        def write_apart(stats: Any, tag: str | None = None, step: int | None = None) -> None:
            ours = "blanks" in stats  # which only our validation has
            write(stats, f"valid_on_{tag}" if ours and tag in _TRAINING_TAGS else tag, step)

        bar._log_to_tensorboard = write_apart
    return bar


def patch_training() -> None:
    """Applied when the plugin is imported, in spawned ranks too."""
    from fairseq_cli import train

    _wrap(utils, "import_user_module", accept_installed_package)
    _wrap(train, "add_defaults", use_our_trainer)
    _wrap(train, "train", save_at_every_end)
    _wrap(train, "validate_and_save", after_each_update)
    _wrap(checkpoint_utils, "save_checkpoint", save_our_way)
    _wrap(progress_bar, "progress_bar", keep_boards_apart)


def patch_command(command: ModuleType) -> None:
    """Applied by the start-up hook when one of fairseq's commands is imported."""
    if command.__name__ == "fairseq_cli.hydra_train":
        _wrap(command, "cli_main", add_user_dir_flag)
        _wrap(command, "_hydra_main", run_our_way)
        _wrap(hydra_utils, "run_and_report", show_real_error)
        _wrap(ConfigLoaderImpl, "_apply_overrides_to_config", apply_overrides)
        _wrap(distributed_utils, "call_main", launch_our_way)
