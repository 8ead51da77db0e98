"""Checks fairseq's configuration, and turns it into the typed settings of the step and the loop."""

from __future__ import annotations

import logging
import math
import os
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from fairseq.dataclass.configs import FairseqConfig
from fairseq.optim import OPTIMIZER_REGISTRY
from omegaconf import OmegaConf

from w2v_plugin.backends import Backend, open_backend
from w2v_plugin.batching.augmentation import Augmentation, read_noise
from w2v_plugin.checkpoints.run_state import BestMetric
from w2v_plugin.corpus.selection import Mix
from w2v_plugin.corpus.split import split_names
from w2v_plugin.errors import InputError, counted
from w2v_plugin.host import Share, share_of, this_host
from w2v_plugin.plugin.options import (
    CRITERION,
    REFUSED,
    CriterionConfig,
    compile_of,
    items_of,
    refuse_unsupported,
    search_of,
)
from w2v_plugin.plugin.subclasses import REGISTRIES, checked_class, users_classes, why_uncaptured
from w2v_plugin.run.global_batch import GlobalBatch
from w2v_plugin.run.options import DataOptions, RunOptions, Schedule
from w2v_plugin.run.published import PLANNED
from w2v_plugin.train.settings import LossScaling, StepSettings

logger = logging.getLogger(__name__)


_STRATEGIES = {
    "pytorch_ddp": "pytorch_ddp",
    "c10d": "pytorch_ddp",
    "legacy_ddp": "pytorch_ddp",  # fairseq's recipes name it, for LayerDrop
    "no_c10d": "pytorch_ddp",
    "fully_sharded": "fully_sharded",
}
_SHARDABLE_OPTIMIZERS = ("adam", "sgd", "nag", "adagrad", "adadelta", "adamax")
_ERROR_RATES = ("wer", "raw_wer", "uer", "cer", "per")
_SCORES = ("loss", "nll_loss", *_ERROR_RATES)
_SPEEDS = 0.5, 2.0
_MOST_GAIN = 60.0
_NOISE_CHANCE = 0.5
_SNR = 5.0, 20.0

Options = TypeVar("Options")


class Launch(NamedTuple):
    """What the launch has found out, which every rank gets beside the configuration."""

    global_batch: GlobalBatch
    began: float  # when the command was given, by `time.time`
    fixed_workers: bool = True  # the user has set `dataset.num_workers`
    logging: dict[str, Any] | None = None  # for `dictConfig`


def typed(kind: type[Options], *groups: Any, **others: Any) -> Options:
    """Fills a dataclass with `others`, and with the options of the same names in these groups."""
    names = [x.name for x in fields(kind) if x.name not in others]  # type: ignore[arg-type]
    return kind(**{x: next(y[x] for y in groups if x in y.keys()) for x in names}, **others)  # noqa: SIM118


def loader_threads(wanted: int, fixed: bool, cores: int) -> int:
    """Returns the loader's threads for a rank of so many cores. Two hide a wait for the disk."""
    return wanted if fixed else min(wanted, max(2, cores - 1))


def compute_threads(cores: int, loaders: int) -> int:
    """Returns torch's threads for a rank that feeds an accelerator: the cores that are left."""
    return max(1, cores - loaders)


def _take_share_of_host(cfg: Any, launch: Launch, backend: Backend) -> Share:
    """Fits this rank's threads to its share of the node's cores. All ranks call it."""
    everyone = [own := this_host()]
    if torch.distributed.is_initialized():
        everyone *= torch.distributed.get_world_size()
        torch.distributed.all_gather_object(everyone, own)
    share = share_of(own, everyone)
    loaders = loader_threads(cfg.dataset.num_workers, launch.fixed_workers, share.cores)
    cfg.dataset.num_workers = loaders
    if "OMP_NUM_THREADS" not in os.environ:
        # A CPU's loader is mostly asleep, as the step is so much slower.
        threads = share.cores if backend.is_host else compute_threads(share.cores, loaders)
        torch.set_num_threads(min(threads, torch.get_num_threads()))
    return share


def _subclasses(cfg: Any) -> list[type]:
    return users_classes(checked_class(x, getattr(cfg[x], "_name", None)) for x in REGISTRIES)


def check_config(cfg: Any) -> None:
    """Refuses the options that a run cannot honour, before anything is loaded."""
    subclassed = _subclasses(cfg)
    for group in REFUSED.keys() - REGISTRIES.keys():
        refuse_unsupported(group, cfg[group], FairseqConfig.__dataclass_fields__[group].default)
    mix_of(cfg)
    backend = str(cfg.distributed_training.ddp_backend)
    if backend not in _STRATEGIES:
        raise InputError(f"ddp_backend={backend} is not supported. Use {', '.join(_STRATEGIES)}.")
    optimizer = getattr(cfg.optimizer, "_name", None)
    if optimizer is None:
        raise InputError("The configuration names no optimizer. Add optimizer._name: adam.")
    if optimizer not in OPTIMIZER_REGISTRY or optimizer == "composite":
        known = ", ".join(sorted(OPTIMIZER_REGISTRY.keys() - {"composite"}))
        raise InputError(f"The optimizer {optimizer} is not supported. Use one of {known}.")
    if backend == "fully_sharded" and optimizer not in _SHARDABLE_OPTIMIZERS:
        raise InputError(
            f"The optimizer {optimizer} needs whole weights, and fully_sharded gives it parts. "
            f"Use one of {', '.join(_SHARDABLE_OPTIMIZERS)}."
        )
    if getattr(cfg.lr_scheduler, "phase_ratio", None) and cfg.optimization.max_update < 2:
        raise InputError("lr_scheduler.phase_ratio divides optimization.max_update: set 2 or more.")
    schedule = _schedule_of(cfg)
    if schedule.warmup_steps is not None and schedule.disable_validation and not schedule.has_limit:
        raise InputError(
            f"The scheduler {PLANNED} ends a run by its validation, and that is turned off. Set "
            "optimization.max_update, max_epoch or stop_time_hours."
        )
    if cfg.criterion.build_lm and (schedule.disable_validation or cfg.checkpoint.no_save):
        raise InputError(
            "criterion.build_lm tunes a language model on the validation split, and keeps it with "
            "the checkpoints. Set it to false, or validate and save."
        )
    for name in ("bias_lr_scale", "lowest_lr_scale"):
        if not 0 < cfg.model[name] < math.inf:
            raise InputError(f"model.{name}={cfg.model[name]} must be above 0.")
    if cfg.dataset.max_tokens is None and cfg.dataset.batch_size is None:
        raise InputError("Set dataset.max_tokens, the audio samples in one device's batch.")
    if compile_of(cfg.model) and cfg.common.tpu:
        raise InputError("model.compile is for CPU and GPU: XLA compiles the step already.")
    if cfg.checkpoint.best_checkpoint_metric not in _SCORES and not subclassed:
        raise InputError(f"checkpoint.best_checkpoint_metric must be one of {', '.join(_SCORES)}.")


def _wanted_type(common: Any) -> torch.dtype:
    if common.bf16 or common.memory_efficient_bf16:
        return torch.bfloat16
    half = common.fp16 or common.memory_efficient_fp16 or common.amp
    return torch.float16 if half else torch.float32


def _loss_scaling(common: Any, recipe: GlobalBatch) -> LossScaling:
    window = common.fp16_scale_window or 2**14 // recipe.devices // recipe.update_freq[0]
    least = max(common.threshold_loss_scale or 0, common.min_loss_scale)
    return LossScaling(float(common.fp16_init_scale), least, window)


def step_settings(cfg: Any, launch: Launch) -> StepSettings:
    """Opens the devices, and returns the step's settings. All ranks call it.

    It leaves in `cfg` the devices and threads that the run really has.
    """
    distributed, common, subclasses = cfg.distributed_training, cfg.common, _subclasses(cfg)
    backend = open_backend(
        "xla" if common.tpu else "cpu" if common.cpu else "auto", for_training=True
    )
    if backend.drives_all_devices:
        distributed.distributed_world_size = backend.device_count()
    common.tpu = cfg.task.tpu = distributed.tpu = False  # or fairseq's tools would look for one
    dtype, change = backend.choose_precision(_wanted_type(common))
    if change:
        logger.info(change)
    backend.why_plain()  # refuses a W2V_KERNELS that cannot be had
    scaling = _loss_scaling(common, launch.global_batch) if dtype == torch.float16 else None
    return StepSettings(
        backend=backend,
        dtype=dtype,
        devices=distributed.distributed_world_size,
        rank=torch.distributed.get_rank() if torch.distributed.is_initialized() else 0,
        host_memory=_take_share_of_host(cfg, launch, backend).memory,
        strategy=_STRATEGIES[str(distributed.ddp_backend)],
        compile=compile_of(cfg.model),
        seed=common.seed,
        accumulates=launch.global_batch.accumulates_on(distributed.distributed_world_size),
        clip_norm=cfg.optimization.clip_norm,
        loss_scaling=scaling,
        bucket_cap_mb=distributed.bucket_cap_mb,
        gradient_as_bucket_view=distributed.gradient_as_bucket_view,
        reshard_after_forward=not distributed.no_reshard_after_forward,
        subclassed=bool(subclasses),
        uncaptured=why_uncaptured(subclasses),
    )


def run_options(cfg: Any, launch: Launch, task: Any, criterion: Any) -> RunOptions:
    """Returns the loop's options, once the task and the criterion are built."""
    dataset, checkpoint, valid = cfg.dataset, cfg.checkpoint, valid_splits(cfg)
    dataset.valid_subset = ",".join(valid)
    if checkpoint.best_checkpoint_metric == "per" and not criterion.scorer.phones:
        raise InputError("best_checkpoint_metric=per is for labels of phones. Use wer or cer.")
    decoding = [task.vocabulary.post_process, cfg.criterion.sentence_avg]
    if lm := cfg.criterion.wer_kenlm_model:
        search = search_of(cfg.criterion)
        decoding += [os.path.basename(lm), search.weight, search.word_score]
        decoding += ["open"] * search.is_open
    if checkpoint.best_checkpoint_metric not in _ERROR_RATES and cfg.criterion._name != CRITERION:
        own = cfg.criterion.keys() - {option.name for option in fields(CriterionConfig)}
        decoding += [cfg.criterion._name, {name: cfg.criterion[name] for name in sorted(own)}]
    metric = checkpoint.best_checkpoint_metric, checkpoint.maximize_best_checkpoint_metric
    steps = None if dataset.disable_validation else dataset.max_valid_steps
    data = typed(
        DataOptions,
        dataset,
        cfg.task,
        train_splits=train_splits(cfg),
        valid_splits=[] if dataset.disable_validation else valid,
        global_batch=launch.global_batch,
        mix=mix_of(cfg),
        augmentation=augmentation_of(cfg.task),
    )
    config: Any = OmegaConf.to_container(cfg, resolve=True, enum_to_str=True)
    return RunOptions(
        schedule=_schedule_of(cfg),
        data=data,
        best_metric=BestMetric(*metric, valid[0], decoding=str(decoding), steps=steps),
        profile=cfg.common.profile,
        builds_lm=cfg.criterion.build_lm,
        began=launch.began,
        validation_seed=dataset.fixed_validation_seed,
        config=config,
    )


def _schedule_of(cfg: Any) -> Schedule:
    planned = getattr(cfg.lr_scheduler, "_name", None) == PLANNED
    groups = cfg.optimization, cfg.dataset, cfg.checkpoint, cfg.common, cfg.model
    return typed(
        Schedule, *groups, warmup_steps=cfg.lr_scheduler.get("warmup_steps", 0) if planned else None
    )


def train_splits(cfg: Any) -> list[str]:
    return split_names("dataset.train_subset", cfg.dataset.train_subset or "")


def valid_splits(cfg: Any) -> list[str]:
    return split_names("dataset.valid_subset", cfg.dataset.valid_subset or "")


def mix_of(cfg: Any) -> Mix:
    """Returns the training splits' shares."""
    names, weights, temperature = train_splits(cfg), cfg.task.mix_weights, cfg.task.mix_temperature
    if weights is None and temperature is None:
        return Mix()
    if weights is not None and temperature is not None:
        raise InputError("Set task.mix_weights or task.mix_temperature, but not both.")
    if len(names) == 1:
        raise InputError(
            f"task.mix_{'temperature' if weights is None else 'weights'} mixes several splits, "
            f"but dataset.train_subset names only {names[0]}. Name more, with commas, or leave "
            "the option out."
        )
    if weights is not None:
        return Mix(weights=_weights(weights, names))
    if not temperature > 0:  # NaN too
        raise InputError(
            f"task.mix_temperature={temperature:g} must be above 0. At 1 the splits share an epoch "
            "by their hours, and a higher one brings their shares closer together."
        )
    return Mix(temperature=temperature)


def _weights(given: Any, names: list[str]) -> list[float]:
    words = items_of(given)
    setting = f"task.mix_weights={','.join(words)}"
    try:
        weights = [float(word) for word in words]
    except ValueError:
        example = ",".join(["3", *["1"] * (len(names) - 1)])
        raise InputError(
            f"{setting} must be numbers, in the order of dataset.train_subset, such as {example}."
        ) from None
    if len(weights) != len(names):
        raise InputError(
            f"{setting} has {counted(len(weights), 'weight')}, but dataset.train_subset names "
            f"{len(names)} splits: {', '.join(names)}. Give one for each, in that order."
        )
    for name, weight in zip(names, weights, strict=True):
        if not 0 < weight < math.inf:
            raise InputError(
                f"{setting} gives {name} the weight {weight:g}, which must be finite and above 0. "
                "To leave a split out, take it out of dataset.train_subset."
            )
    return weights


def augmentation_of(task: Any) -> Augmentation:
    """Returns how the training clips are varied. It reads the noise too."""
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
    """Reads an option that is a list, one number, or text with commas."""
    if (given := task[name]) is None:
        return ()
    try:
        numbers = tuple(map(float, items_of(given)))
    except ValueError:
        numbers = (math.nan,)
    if not all(map(math.isfinite, numbers)):
        raise InputError(f"task.{name}={given} must be numbers, such as {example}.")
    return numbers
