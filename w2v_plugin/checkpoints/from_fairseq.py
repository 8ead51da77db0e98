"""Reads fairseq's pre-trained and fine-tuned files, old and new, without fairseq."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from w2v_plugin.checkpoints.checkpoint import (
    PRETRAINING,
    Checkpoint,
    checked_weights,
    output_size,
    without,
)
from w2v_plugin.checkpoints.pickles import fields, first_text, read_pickle
from w2v_plugin.checkpoints.published import published_architecture
from w2v_plugin.encoders.renames import plain_weight_norm
from w2v_plugin.encoders.settings import Settings, unsupported
from w2v_plugin.encoders.wav2vec2.config import STANDARD_CONVOLUTIONS, Architecture
from w2v_plugin.errors import InputError
from w2v_plugin.text.labels import read_dictionary
from w2v_plugin.text.vocabulary import POST_PROCESSES, Vocabulary, choose_post_process

logger = logging.getLogger(__name__)

_PRETRAINED = ("wav2vec2", "hubert")
_FINETUNED = ("wav2vec_ctc", "hubert_ctc")
_PRETRAINING_ONLY = re.compile(
    r"w2v_model\.(quantizer|project_q|final_proj|target_glu|label_embs_concat|_ema)(\.|$)"
)
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True)
class _Config:
    """A run's settings. Old files have one flat `args` in place of the sections of `cfg`."""

    name: str
    model: Settings
    task: Settings
    criterion: Settings

    @classmethod
    def parse(cls, saved: Any, where: Path) -> _Config:
        top = fields(saved)
        nested = bool(fields(top.get("model")))
        model, task, criterion = (
            Settings(fields(top.get(section)) if nested else top, where)
            for section in ("model", "task", "criterion")
        )
        return cls(model.get("_name", "") or model.get("arch", ""), model, task, criterion)

    @classmethod
    def of(cls, state: Any, where: Path) -> _Config:
        state = fields(state)
        return cls.parse(fields(state.get("args")) or state.get("cfg"), where)


def fairseq_architecture(state: dict[str, Any], path: Path) -> tuple[Architecture, str | None]:
    """Returns the encoder's architecture, and a warning if that had to be assumed."""
    config = _Config.of(state, path)
    if config.name not in _PRETRAINED + _FINETUNED:
        raise unsupported(
            path, f"the architecture {config.name or 'that this file leaves unnamed'}"
        )
    if encoder := _encoder_config(config, path) if config.name in _FINETUNED else config:
        return _architecture(encoder), None
    weights = _renamed(fields(state["model"]), finetuned=True)
    used = {name: x for name, x in weights.items() if not _PRETRAINING_ONLY.match(name)}
    return published_architecture(used, path, config.model.get("w2v_path", ""))


def from_fairseq(state: dict[str, Any], path: Path) -> Checkpoint:
    architecture, warning = fairseq_architecture(state, path)
    config = _Config.of(state, path)
    weights = _renamed(fields(state["model"]), config.name in _FINETUNED)
    weights = without(weights, _PRETRAINING_ONLY.match, PRETRAINING, path)
    if warning:
        logger.warning("%s", warning)
    weights = checked_weights(weights, architecture, None, path)

    vocabulary = None
    if outputs := output_size(weights):
        _fold_blank_weight(weights, config.model)
        vocabulary = _vocabulary(state, config, outputs, path)
    if vocabulary is not None:
        kind = first_text(config.task.values.get("labels"))
        post_process = choose_post_process(vocabulary.symbols, vocabulary.post_process, kind)
        vocabulary = replace(vocabulary, post_process=post_process)
    # The model's own `normalize` is often just a reference to the task's.
    source = config.model if config.task.values.get("normalize") is None else config.task
    normalize = source.get("normalize", False)
    rate = config.task.size("sample_rate", 16000)
    return Checkpoint(architecture, weights, vocabulary, normalize, rate)


def _renamed(saved: dict[str, Any], finetuned: bool) -> dict[str, Any]:
    weights = {}
    for name, value in saved.items():
        name = name.removeprefix("w2v_encoder.") if finetuned else f"w2v_model.{name}"
        attention, fused, kind = name.partition(".in_proj_")
        if fused and isinstance(value, Tensor) and value.ndim:
            for part, third in zip("qkv", value.tensor_split(3), strict=True):
                weights[f"{attention}.{part}_proj.{kind}"] = third
        else:
            weights[plain_weight_norm(name)] = value
    return weights


def _encoder_config(config: _Config, path: Path) -> _Config | None:
    """The pre-training settings, which a fine-tuned file either holds or only points to."""
    if held := fields(config.model.values.get("w2v_args")):
        return _Config.parse(held, path)
    pointer = Path(config.model.get("w2v_path", ""))
    for candidate in (path.parent / pointer.name, pointer):
        if os.path.isfile(candidate):
            found = _Config.of(read_pickle(candidate, weights=False), candidate)
            if found.name not in _FINETUNED:  # both runs may have saved a checkpoint_best.pt
                return found
    return None


def _architecture(config: _Config) -> Architecture:
    model = config.model
    if config.name not in _PRETRAINED:
        raise unsupported(model.where, f"the encoder {config.name or 'without a name'}")
    model.require(
        layer_type="transformer", pos_conv_depth=1, quantize_input=False, crop_seq_to_multiple=1
    )
    convolutions = model.convolutions("conv_feature_layers", str(list(STANDARD_CONVOLUTIONS)))
    dim = model.size("encoder_embed_dim", 768)
    return model.architecture(
        Architecture,
        conv_layers=convolutions,
        extractor_norm=model.choice(
            "extractor_mode", "default", {"default": "group", "layer_norm": "layer"}
        ),
        conv_bias=model.get("conv_bias", False),
        project=not convolutions or convolutions[-1][0] != dim,
        dim=dim,
        ffn_dim=model.size("encoder_ffn_embed_dim", 3072),
        layers=model.size("encoder_layers", 12),
        heads=model.size("encoder_attention_heads", 12),
        pre_norm=model.get("layer_norm_first", False),
        activation=model.choice("activation_fn", "gelu", _ACTIVATIONS),
        pos_kernel=model.size("conv_pos", 128),
        pos_groups=model.size("conv_pos_groups", 16),
    )


def _fold_blank_weight(weights: dict[str, Tensor], model: Settings) -> None:
    """fairseq adjusts the blank's logit after the output layer; the layer can do it itself."""
    if amount := model.get("blank_weight", 0.0):
        weight, bias = weights["proj.weight"].clone(), weights["proj.bias"].clone()
        if model.choice("blank_mode", "add", {"add": "add", "set": "set"}) == "set":
            weight[0], bias[0] = 0, 0
        bias[0] += amount
        weights.update({"proj.weight": weight, "proj.bias": bias})


def _vocabulary(
    state: dict[str, Any], config: _Config, outputs: int, path: Path
) -> Vocabulary | None:
    criterion = config.criterion
    post_process = criterion.get("post_process", "") or criterion.get("remove_bpe", "") or "letter"
    if post_process not in POST_PROCESSES:
        raise criterion.wrong("post_process", f"one of {', '.join(POST_PROCESSES)}")
    saved = fields(fields(state.get("task_state")).get("target_dictionary")).get("symbols")
    if isinstance(saved, list) and len(saved) == outputs:
        return Vocabulary(tuple(map(str, saved)), 0, post_process)

    for files in _dictionaries(config.task, path):
        fitting = {}
        for file in files:
            try:
                vocabulary = read_dictionary(file, post_process)
            except InputError as error:
                logger.warning("Not used as the alphabet of %s: %s", path, error)
                continue
            if len(vocabulary) == outputs:
                fitting[vocabulary] = file
            else:
                logger.warning(
                    "%s gives %d symbols, but %s has %d outputs, so it is not used.",
                    *(file, len(vocabulary), path, outputs),
                )
        if len(fitting) > 1:
            raise InputError(
                f"{path}: its alphabet could be {' or '.join(map(str, fitting.values()))}. "
                "Keep only the right one there."
            )
        for vocabulary, file in fitting.items():
            logger.info("%s: the alphabet comes from %s", path, file)
            return vocabulary
    return None


def _dictionaries(task: Settings, path: Path) -> Iterator[list[Path]]:
    """Groups of equally likely dictionary files, the likeliest first."""
    name = f"dict.{first_text(task.values.get('labels')) or 'ltr'}.txt"
    if os.path.isfile(path.parent / name):
        yield [path.parent / name]
    yield sorted(file for file in path.parent.glob("dict.*.txt") if file.name != name)
    for key in ("label_dir", "data"):  # HuBERT keeps its labels apart
        folder = first_text(task.values.get(key))
        # os.path.isfile, unlike Path's, is also False in someone else's unreadable home.
        if folder and os.path.isfile(file := Path(folder, name)):
            yield [file]
