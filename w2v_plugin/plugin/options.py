"""The options of the task, the criterion and the model: stock's, and the few that we add."""

import argparse
from dataclasses import dataclass, field, replace
from typing import Any, Optional

from fairseq.criterions.ctc import CtcCriterionConfig
from fairseq.dataclass import FairseqDataclass
from fairseq.models.wav2vec.wav2vec2_asr import Wav2Vec2CtcConfig
from fairseq.optim import OPTIMIZER_REGISTRY
from fairseq.optim.lr_scheduler import FairseqLRScheduler, register_lr_scheduler
from fairseq.tasks.audio_finetuning import AudioFinetuningConfig
from omegaconf import II, OmegaConf

from w2v_plugin.corpus.checks import Check
from w2v_plugin.corpus.selection import MOST_LEFT_OUT
from w2v_plugin.errors import InputError
from w2v_plugin.run.published import PLANNED
from w2v_plugin.search import SearchOptions
from w2v_plugin.search.greedy import OPEN

TASK, CRITERION, MODEL = "static_audio_finetuning", "static_ctc", "static_wav2vec_ctc"
_COMPILE_WORDS = {  # with all that omegaconf takes for a boolean
    "auto": None,
    **dict.fromkeys(["true", "yes", "y", "on", "1"], True),
    **dict.fromkeys(["false", "no", "n", "off", "0"], False),
}

# omegaconf 2.0 reads these annotations, and does not know `X | None`.
# ruff: noqa: UP045


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class TaskConfig(AudioFinetuningConfig):
    labels: Any = field(default="ltr", metadata={"help": "ltr, phn and so on, or HuBERT's [ltr]"})
    label_dir: Optional[str] = _option(None, "folder of the labels and dictionary; default: data")
    pieces: Any = field(default=None, metadata={"help": "word pieces: own, a number to learn, 0"})
    max_bad_clips: int = _option(10, "clips that may fail to decode before the run saves and stops")
    skip_checks: Any = field(default=None, metadata={"help": "checks to go past: label_order"})
    round: Optional[int] = _option(None, "train on from save_dir's run, if its round is lower")
    max_left_out: float = _option(MOST_LEFT_OUT, "share of a training split that may be left out")
    normalize: Optional[bool] = _option(None, "standardise each clip; default: as the checkpoint")
    max_shapes: Optional[int] = _option(
        None, "batch shapes; default: 8, or where each is compiled 1 and more for outliers"
    )
    feature_cache_gb: Optional[float] = _option(
        None, "host memory a process for a frozen extractor's output; default: by what is free"
    )
    mix_weights: Any = field(default=None, metadata={"help": "each training split's share: 3,1"})
    mix_temperature: Optional[float] = _option(
        None, "give each training split a share in proportion to hours ** (1 / this)"
    )
    speed_factors: Any = field(default=None, metadata={"help": "to draw from: [0.9,1.0,1.1]"})
    gain_db: float = _option(0.0, "make each training clip up to so much louder or softer")
    noise_dir: Optional[str] = _option(None, "recordings to mix under the training clips")
    noise_prob: Optional[float] = _option(None, "the chance that a clip gets noise; default: 0.5")
    noise_snr_db: Any = field(default=None, metadata={"help": "clip over noise; default: [5,20]"})
    # HuBERT's task has these too.
    max_keep_size: Optional[int] = _option(None, "another name for max_sample_size")
    fine_tuning: bool = _option(True, "must stay true")
    label_rate: float = _option(-1.0, "must stay -1: labels are for whole clips")
    single_target: bool = _option(True, "not needed: there is one kind of labels")
    random_crop: bool = _option(False, "not needed: clips are never cropped")
    pad_audio: bool = _option(True, "not needed: clips are never cropped")


@dataclass
class CriterionConfig(CtcCriterionConfig):
    post_process: Optional[str] = _option(None, "how symbols make words; default: by the alphabet")
    wer_open_vocabulary: Optional[bool] = _option(None, "default: true, unless there is a lexicon")
    wer_lm_weight: Optional[float] = _option(None, "default: 1, or 2 in the closed search")
    wer_word_score: Optional[float] = _option(None, "default: -1")
    build_lm: bool = _option(False, "end with a language model of the training text, if it helps")


@dataclass
class ModelConfig(Wav2Vec2CtcConfig):
    compile: Any = field(default="auto", metadata={"help": "the step: true, false, auto if faster"})
    blank: Optional[str] = _option(None, "w2v_path's blank or its number; default: by its output")
    keep_layers: Optional[int] = _option(None, "keep so many of the lowest layers; default: all")
    freeze_layers: int = _option(0, "do not train so many of the lowest layers, or what is beneath")
    new_weights_lr: Optional[float] = _option(None, "peak rate of the output layer and adapters")
    bias_lr_scale: float = _option(1.0, "the rate of biases and norms, as a multiple of the rest's")
    lowest_lr_scale: float = _option(1.0, "the lowest layer's rate, as a multiple of the top one's")
    add_adapter: Optional[bool] = _option(
        None, "w2v-BERT's, at half the frame rate; default: as is"
    )
    conv_dropout: float = _option(0.0, "dropout after w2v-BERT's convolution blocks")
    language: Optional[str] = _option(None, "the MMS adapters to load, or the name of new ones")
    new_adapters: bool = _option(False, "start bottleneck adapters, in MMS or a large wav2vec 2.0")
    adapters_only: Optional[bool] = _option(
        None, "train only adapters and the output layer; default: true with bottleneck adapters"
    )
    normalize: Optional[bool] = II("task.normalize")
    require_same_masks: bool = _option(False, "must stay false: each clip gets its own count")


@dataclass
class PlannedConfig(FairseqDataclass):
    warmup_steps: int = _option(20, "updates in which the rate rises to optimization.lr")


@register_lr_scheduler(PLANNED, dataclass=PlannedConfig)
class PlannedSchedule(FairseqLRScheduler):
    """Holds the peak rate. The loop warms up to it and anneals from it: see `run.pace`."""


_SEQ2SEQ = "It is for sequence-to-sequence models; validation reports wer, uer and cer without it."
_SPANS = "Spans have one length and may overlap, as in every published recipe: that has one shape."
_FROM_CHECKPOINT = "The network's sizes come from model.w2v_path."
_BLANK = "The saved model would then decode differently outside fairseq."
_ONE_TRAINER = "It needs fairseq's own trainer, which this task replaces."

# Options that must keep their defaults, and why.
REFUSED: dict[str, dict[str, str]] = {
    "task": {
        "fine_tuning": "This task only fine-tunes.",
        "label_rate": "CTC takes labels for whole clips, not for frames.",
        "binarized_dataset": "The .tsv manifest is read directly, and quickly.",
        "num_batch_buckets": "Clips are packed, not bucketed: set task.max_shapes.",
        "precompute_mask_indices": "Masks are drawn on the device.",
        "inferred_w2v_config": "Masks are drawn on the device.",
        "eval_wer_config": _SEQ2SEQ,
        "text_compression_level": "Labels are held compactly already.",
        **dict.fromkeys(
            ["autoregressive", "eval_wer", "eval_wer_tokenizer", "eval_wer_post_process"], _SEQ2SEQ
        ),
        **dict.fromkeys(
            [name for name in AudioFinetuningConfig.__dataclass_fields__ if "bleu" in name],
            _SEQ2SEQ,
        ),
    },
    "criterion": {
        "wer_args": "Set wer_kenlm_model, wer_lexicon, wer_lm_weight and wer_word_score instead."
    },
    "model": {
        **dict.fromkeys(["mask_selection", "mask_other", "no_mask_overlap"], _SPANS),
        **dict.fromkeys(["mask_channel_selection", "mask_channel_other"], _SPANS),
        **dict.fromkeys(["no_mask_channel_overlap", "mask_min_space"], _SPANS),
        "mask_channel_min_space": _SPANS,
        "require_same_masks": "It would thin every clip's masks to the shortest clip's count.",
        **dict.fromkeys(["conv_feature_layers", "encoder_embed_dim", "w2v_args"], _FROM_CHECKPOINT),
        **dict.fromkeys(["blank_weight", "blank_mode"], _BLANK),
        "offload_activations": "Use model.checkpoint_activations=true.",
        "min_params_to_wrap": "Every layer is checkpointed and sharded on its own.",
    },
    "common": {
        "model_parallel_size": "Use distributed_training.ddp_backend=fully_sharded.",
        "quantization_config_path": _ONE_TRAINER,
        "fp16_scale_tolerance": "The loss scale is halved at every overflow.",
        "empty_cache_freq": "The batch shapes are fixed, so memory does not fragment.",
    },
    "distributed_training": {
        "pipeline_model_parallel": "Use distributed_training.ddp_backend=fully_sharded.",
        "zero_sharding": "Use distributed_training.ddp_backend=fully_sharded.",
        "cpu_offload": "It is fairscale's, and sharding here is torch's FSDP2.",
        "use_sharded_state": "A checkpoint is one file, so that any mode can resume it.",
        "ddp_comm_hook": "Gradients are averaged in fp32.",
        "heartbeat_timeout": "A rank that fails ends the job without it.",
    },
    "dataset": {
        "combine_valid_subsets": "List the splits in dataset.valid_subset, with commas.",
        "grouped_shuffling": "Clips are packed and shuffled anew each epoch.",
        "curriculum": "Clips are packed and shuffled anew each epoch.",
    },
    "optimization": {
        "use_bmuf": _ONE_TRAINER,
        "skip_remainder_batch": "Every clip is seen once an epoch; the last batch is padded.",
    },
    "checkpoint": {
        "write_checkpoints_asynchronously": "A save must be whole before it replaces the last one.",
        "checkpoint_shard_count": "A checkpoint is one file, so that any mode can resume it.",
        "optimizer_overrides": "The optimizer's settings always come from the configuration.",
    },
    "ema": {"store_ema": _ONE_TRAINER},
}


def refuse_unsupported(group: str, cfg: Any, schema: Any) -> None:
    """Raises if an option of this group that we cannot honour has left its default."""
    defaults = OmegaConf.structured(schema)
    for name, reason in REFUSED[group].items():
        value, default = getattr(cfg, name), defaults[name]
        if value != default and str(value) != str(default):
            raise InputError(f"{group}.{name}={value} is not supported. {reason}")


def skipped_checks(task: Any) -> set[Check]:
    """Returns the checks that `task.skip_checks` names."""
    names = [] if task.skip_checks is None else items_of(task.skip_checks)
    try:
        return {Check(name.strip()) for name in names}
    except ValueError:
        raise InputError(
            f"task.skip_checks={','.join(names)} must name checks, with commas between them. "
            f"There are {', '.join(check.value for check in Check)}."
        ) from None


def compile_of(model: Any) -> Optional[bool]:
    """Returns `model.compile`, with None for auto."""
    word = str(model.compile).strip().lower()
    if word not in _COMPILE_WORDS:
        raise InputError(f"model.compile={model.compile} must be auto, true or false.")
    return _COMPILE_WORDS[word]


def items_of(given: Any) -> list[str]:
    """Returns the items of an option that is a list, or text with commas."""
    return [str(item) for item in given] if OmegaConf.is_list(given) else str(given).split(",")


def search_of(criterion: Any) -> SearchOptions:
    """Returns how validation decodes."""
    if not criterion.wer_kenlm_model:
        for name in ("wer_lexicon", "wer_open_vocabulary"):
            if getattr(criterion, name):
                raise InputError(f"criterion.{name} needs criterion.wer_kenlm_model as well.")
        return SearchOptions()
    lm, lexicon = criterion.wer_kenlm_model, criterion.wer_lexicon or None
    search = SearchOptions(lm, lexicon, open_vocabulary=criterion.wer_open_vocabulary)
    stock = CtcCriterionConfig.wer_lm_weight, CtcCriterionConfig.wer_word_score
    usual = (OPEN.weight, OPEN.word_score) if search.is_open else stock
    weight, word_score = criterion.wer_lm_weight, criterion.wer_word_score
    return replace(
        search,
        weight=usual[0] if weight is None else weight,
        word_score=usual[1] if word_score is None else word_score,
    )


def legacy_defaults(optimizer: str) -> dict[str, Any]:
    """Returns the options of an optimizer from before hydra, such as `sgd`, which has flags."""
    parser = argparse.ArgumentParser()
    OPTIMIZER_REGISTRY[optimizer].add_args(parser)
    return vars(parser.parse_args([]))
