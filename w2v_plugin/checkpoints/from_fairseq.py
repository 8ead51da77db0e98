"""Reads fairseq's pre-trained and fine-tuned files, old and new, without fairseq."""

from __future__ import annotations

import ast
import logging
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from w2v_plugin.checkpoints import (
    NOT_FOR_CTC,
    Checkpoint,
    check_shapes,
    checked_weights,
    drop_weights,
    output_size,
)
from w2v_plugin.checkpoints.pickles import fields, first_text, read_pickle
from w2v_plugin.encoders.architecture import STANDARD_CONVOLUTIONS, Wav2VecArchitecture
from w2v_plugin.encoders.conversion import ForeignConfig, plain_weight_norm, unsupported
from w2v_plugin.errors import InputError
from w2v_plugin.text.labels import read_dictionary
from w2v_plugin.text.vocabulary import POST_PROCESSES, Vocabulary, choose_post_process

logger = logging.getLogger(__name__)

_PRETRAINED = ("wav2vec2", "hubert")
_FINETUNED = ("wav2vec_ctc", "hubert_ctc")
_PRETRAINING_ONLY = re.compile(
    r"w2v_model\.(quantizer|project_q|final_proj|target_glu|label_embs_concat|_ema)(\.|$)"
)
_MAX_LAYERS = 64  # of convolutions
_MAX_EXPRESSION = 2000  # characters that describe them
ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_accurate", "relu": "relu"}  # ours to fairseq's
_MEANINGS = {"gelu_fast": "gelu_tanh", **{theirs: ours for ours, theirs in ACTIVATIONS.items()}}

# The fields of `Wav2VecArchitecture` that are positive whole numbers, each with its key in fairseq.
SIZE_KEYS = {
    "dim": "encoder_embed_dim",
    "ffn_dim": "encoder_ffn_embed_dim",
    "layers": "encoder_layers",
    "heads": "encoder_attention_heads",
    "pos_kernel": "conv_pos",
    "pos_groups": "conv_pos_groups",
}

_LARGE = Wav2VecArchitecture(dim=1024, ffn_dim=4096, layers=24, heads=16)
_PRE_NORM = replace(_LARGE, extractor_norm="layer", pre_norm=True)
PUBLISHED = {
    "wav2vec 2.0 or HuBERT base": Wav2VecArchitecture(),
    "wav2vec 2.0 large (LibriSpeech)": _LARGE,
    "large (LV-60, XLSR-53, XLS-R or MMS 300M, HuBERT)": _PRE_NORM,
    "XLS-R or MMS 1B, or HuBERT extra large": replace(_PRE_NORM, dim=1280, ffn_dim=5120, layers=48),
    "XLS-R 2B": replace(_PRE_NORM, dim=1920, ffn_dim=7680, layers=48),
}


def from_fairseq(state: dict[str, Any], path: Path) -> Checkpoint:
    """Returns the model in the content of a fairseq file."""
    architecture, warning = fairseq_architecture(state, path)
    config = _RunConfig.of(state, path)
    weights = _renamed(fields(state["model"]), config.name in _FINETUNED)
    weights = drop_weights(weights, _PRETRAINING_ONLY.match, NOT_FOR_CTC, path)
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


class _RunConfig:
    """A run's settings. Old files have one flat `args` in place of the sections of `cfg`."""

    def __init__(self, saved: Any, where: Path) -> None:
        top = fields(saved)
        nested = bool(fields(top.get("model")))
        self.model, self.task, self.criterion = (
            ForeignConfig(fields(top.get(section)) if nested else top, where)
            for section in ("model", "task", "criterion")
        )
        self.name = self.model.get("_name", "") or self.model.get("arch", "")

    @classmethod
    def of(cls, state: Any, where: Path) -> _RunConfig:
        state = fields(state)
        return cls(fields(state.get("args")) or state.get("cfg"), where)


def _renamed(saved: dict[str, Any], finetuned: bool) -> dict[str, Any]:
    """Returns the weights under our names, with old files' fused projections split."""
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


def _fold_blank_weight(weights: dict[str, Tensor], model: ForeignConfig) -> None:
    """Moves into the output layer what fairseq does to the blank's logit after it."""
    if amount := model.get("blank_weight", 0.0):
        weight, bias = weights["proj.weight"], weights["proj.bias"]  # copies of the file's
        if model.choice("blank_mode", "add", {"add": "add", "set": "set"}) == "set":
            weight[0], bias[0] = 0, 0
        bias[0] += amount


# The architecture


def fairseq_architecture(
    state: dict[str, Any], path: Path
) -> tuple[Wav2VecArchitecture, str | None]:
    """Returns the encoder's architecture, and a warning if that had to be assumed."""
    config = _RunConfig.of(state, path)
    if config.name not in _PRETRAINED + _FINETUNED:
        name = config.name or "that this file leaves unnamed"
        raise unsupported(path, f"the architecture {name}")
    if encoder := _encoder_config(config, path) if config.name in _FINETUNED else config:
        return _architecture(encoder), None
    weights = _renamed(fields(state["model"]), finetuned=True)
    used = {name: x for name, x in weights.items() if not _PRETRAINING_ONLY.match(name)}
    return _published_architecture(used, path, config.model.get("w2v_path", ""))


def _encoder_config(config: _RunConfig, path: Path) -> _RunConfig | None:
    """Returns the pre-training settings, which a fine-tuned file holds or only points to."""
    if held := fields(config.model.values.get("w2v_args")):
        return _RunConfig(held, path)
    pointer = Path(config.model.get("w2v_path", ""))
    for candidate in (path.parent / pointer.name, pointer):
        if os.path.isfile(candidate):
            found = _RunConfig.of(read_pickle(candidate, weights=False), candidate)
            if found.name not in _FINETUNED:  # both runs may have saved a checkpoint_best.pt
                return found
    return None


def _architecture(config: _RunConfig) -> Wav2VecArchitecture:
    model = config.model
    if config.name not in _PRETRAINED:
        raise unsupported(model.where, f"the encoder {config.name or 'without a name'}")
    model.require(
        layer_type="transformer", pos_conv_depth=1, quantize_input=False, crop_seq_to_multiple=1
    )
    convolutions = parse_convolutions(model)
    sizes = {
        ours: model.size(key, getattr(Wav2VecArchitecture, ours)) for ours, key in SIZE_KEYS.items()
    }
    norm = model.choice("extractor_mode", "default", {"default": "group", "layer_norm": "layer"})
    return model.architecture(
        Wav2VecArchitecture,
        conv_layers=convolutions,
        extractor_norm=norm,
        conv_bias=model.get("conv_bias", False),
        project=not convolutions or convolutions[-1][0] != sizes["dim"],
        pre_norm=model.get("layer_norm_first", False),
        activation=model.choice("activation_fn", "gelu", _MEANINGS),
        **sizes,
    )


def parse_convolutions(model: ForeignConfig) -> tuple[tuple[int, int, int], ...]:
    """Parses an expression like `[(512, 10, 5)] + [(512, 3, 2)] * 4`, which fairseq evals."""
    text = model.get("conv_feature_layers", str(list(STANDARD_CONVOLUTIONS))).strip()
    try:
        if len(text) > _MAX_EXPRESSION:
            raise ValueError("too long")
        return tuple(_layers(ast.parse(text, mode="eval").body))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        expected = f"up to {_MAX_LAYERS} (channels, taps, stride) in lists joined by + and *"
        raise model.wrong("conv_feature_layers", expected) from None


def _layers(node: ast.expr) -> list[tuple[int, int, int]]:
    match node:
        case ast.BinOp(left, ast.Add(), right):
            layers = _layers(left) + _layers(right)
        case ast.BinOp(part, ast.Mult(), ast.Constant(int(times))) | ast.BinOp(
            ast.Constant(int(times)), ast.Mult(), part
        ):
            layers = _layers(part) * min(times, _MAX_LAYERS + 1)
        case _:
            layers = [(dim, taps, stride) for dim, taps, stride in ast.literal_eval(node)]
    if len(layers) > _MAX_LAYERS or not all(
        type(size) is int and size > 0 for layer in layers for size in layer
    ):
        raise ValueError("not a list of convolutions")
    return layers


def _published_architecture(
    weights: Mapping[str, Any], path: Path, pointer: str
) -> tuple[Wav2VecArchitecture, str]:
    """Returns the published encoder that has these weights' sizes, and a warning that says so.

    A fine-tuned file may describe its encoder only by a path on someone else's machine. Weights do
    not show the strides, the heads or the order of the norms, so only an exact match is accepted.
    """
    conv_bias = "w2v_model.feature_extractor.conv_layers.0.0.bias" in weights
    way_out = f"put that file beside this one, named {Path(pointer).name or 'as in w2v_path'}"
    for name, published in PUBLISHED.items():
        architecture = replace(published, conv_bias=conv_bias)
        try:
            check_shapes(weights, architecture, None, path)
        except InputError:
            continue
        return architecture, (
            f"{path}: its pre-trained file {pointer} is not here. The weights have the sizes of "
            f"{name}, so that is assumed. If it was pre-trained with other settings, {way_out}."
        )
    raise InputError(
        f"{path}: its encoder is described only in the pre-trained file {pointer}, which is not "
        f"here, and its weights match no published model that is supported. To load it, {way_out}."
    )


# The alphabet


def _vocabulary(
    state: dict[str, Any], config: _RunConfig, outputs: int, path: Path
) -> Vocabulary | None:
    """Returns the alphabet that the file holds, or else the likeliest dictionary of its size."""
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
        for vocabulary, file in fitting.items():  # the only one
            logger.info("%s: the alphabet comes from %s", path, file)
            return vocabulary
    return None


def _dictionaries(task: ForeignConfig, path: Path) -> Iterator[list[Path]]:
    """Yields groups of equally likely dictionary files, the likeliest first."""
    name = f"dict.{first_text(task.values.get('labels')) or 'ltr'}.txt"
    if os.path.isfile(path.parent / name):
        yield [path.parent / name]
    yield sorted(file for file in path.parent.glob("dict.*.txt") if file.name != name)
    for key in ("label_dir", "data"):  # HuBERT keeps its labels apart
        folder = first_text(task.values.get(key))
        # os.path.isfile, unlike Path's, is also False in someone else's unreadable home.
        if folder and os.path.isfile(file := Path(folder, name)):
            yield [file]
