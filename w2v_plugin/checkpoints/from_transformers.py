"""Reads a transformers model without transformers."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from w2v_plugin.checkpoints.checkpoint import Checkpoint, checked_weights, unsupported
from w2v_plugin.checkpoints.folders import Folder, read_json
from w2v_plugin.checkpoints.pickles import fields, read_pickle
from w2v_plugin.checkpoints.settings import Settings
from w2v_plugin.checkpoints.tokenizer import read_alphabet
from w2v_plugin.encoders.wav2vec2.config import STANDARD_CONVOLUTIONS, Architecture
from w2v_plugin.encoders.wav2vec2.renames import our_name
from w2v_plugin.errors import InputError

_MODEL_TYPES = ("wav2vec2", "hubert")
_OTHER_HEADS = ("Classification", "XVector")
_PRETRAINING_ONLY = ("quantizer.", "project_q.", "project_hid.")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
}


def from_transformers(folder: Folder, where: object, blank: str | int | None = None) -> Checkpoint:
    if (path := folder("config.json")) is None:
        raise InputError(
            f"{where}: it has no config.json, so it is no transformers model. "
            "If it holds a fairseq .pt file, download that and give its path."
        )
    config = Settings(read_json(path), f"{where}/config.json")
    model_type = _model_type(config, where)
    architecture = _architecture(config, model_type)
    weights = {
        our_name(name, architecture, model_type): value
        for name, value in _read_weights(folder, where).items()
        if not name.startswith(_PRETRAINING_ONLY)
    }
    weights = checked_weights(weights, architecture, None, where)

    # transformers 5 nests these settings in the processor's file, and reads that first.
    values = fields(read_json(folder("processor_config.json")).get("feature_extractor"))
    values = values or read_json(folder("preprocessor_config.json"))
    audio = Settings(values, where)
    normalize = audio.get("do_normalize", True) if values else None
    rate = audio.size("sampling_rate", 16000)
    model = Checkpoint(architecture, weights, None, normalize, rate)
    return replace(model, vocabulary=read_alphabet(folder, config, model, blank, where))


def _model_type(config: Settings, where: object) -> str:
    model_type = config.get("model_type", "")
    if model_type not in _MODEL_TYPES:
        raise unsupported(where, f"the architecture {model_type or 'without a model_type'}")
    if config.values.get("auto_map"):
        raise unsupported(where, "a model that brings its own code (auto_map in config.json)")
    for name in config.get("architectures", [""]):
        if str(name).endswith(_OTHER_HEADS):
            raise unsupported(where, f"the architecture {name}")
    if config.values.get("adapter_attn_dim"):
        raise unsupported(where, "fine-tuned MMS, with its language adapters (adapter_attn_dim),")
    config.require(add_adapter=False, conv_pos_batch_norm=False, feat_extract_activation="gelu")
    return model_type


def _architecture(config: Settings, model_type: str) -> Architecture:
    columns = [
        config.sizes(key, [layer[column] for layer in STANDARD_CONVOLUTIONS])
        for column, key in enumerate(("conv_dim", "conv_kernel", "conv_stride"))
    ]
    if len({len(column) for column in columns}) > 1:
        raise config.wrong("conv_dim", "as long as conv_kernel and conv_stride")
    return config.architecture(
        conv_layers=tuple(zip(*columns, strict=True)),
        extractor_norm=config.get("feat_extract_norm", "group"),
        conv_bias=config.get("conv_bias", False),
        feature_norm=model_type != "hubert" or config.get("feat_proj_layer_norm", True),
        dim=config.size("hidden_size", 768),
        ffn_dim=config.size("intermediate_size", 3072),
        layers=config.size("num_hidden_layers", 12),
        heads=config.size("num_attention_heads", 12),
        pre_norm=config.get("do_stable_layer_norm", False),
        activation=config.choice("hidden_act", "gelu", _ACTIVATIONS),
        pos_kernel=config.size("num_conv_pos_embeddings", 128),
        pos_groups=config.size("num_conv_pos_embedding_groups", 16),
        norm_eps=config.get("layer_norm_eps", 1e-5),
    )


def _read_weights(folder: Folder, where: object) -> dict[str, Any]:
    for name in _WEIGHT_FILES:
        if path := folder(name):
            return _read_tensors(path)
        if index := folder(f"{name}.index.json"):
            weights = {}
            shards = fields(read_json(index).get("weight_map")).values()
            for shard in sorted(set(map(str, shards))):
                if Path(shard).name != shard or (path := folder(shard)) is None:
                    raise InputError(
                        f"{index}: the shard {shard} is not beside it. Fetch the model again."
                    )
                weights.update(_read_tensors(path))
            return weights
    raise InputError(
        f"{where}: it has neither {' nor '.join(_WEIGHT_FILES)}, whole or in shards. "
        "Fetch the model again, or save it with save_pretrained."
    )


def _read_tensors(path: Path) -> dict[str, Any]:
    if path.suffix != ".safetensors":
        return fields(read_pickle(path))
    try:
        return dict(load_file(path))
    except SafetensorError as error:
        raise InputError(
            f"{path}: the file is damaged or cut short ({error}). "
            "Fetch it again; in a git clone, run `git lfs pull`."
        ) from None
