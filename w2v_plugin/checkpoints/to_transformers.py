"""Writes a folder for `AutoModelForCTC`, `AutoProcessor` and the speech pipeline."""

from __future__ import annotations

import importlib.util
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from w2v_plugin.checkpoints.checkpoint import MASK_EMBEDDING, Checkpoint
from w2v_plugin.corpus.vocabulary import UNKNOWN, Vocabulary, written
from w2v_plugin.encoders.wav2vec2.renames import transformers_name
from w2v_plugin.errors import InputError

_ACTIVATIONS = {"gelu_tanh": "gelu_new"}


def require_library() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise InputError(
            "the export is checked with transformers, which is not installed. "
            "Install the extra: uv pip install 'w2v_plugin[export]'"
        )


def write(checkpoint: Checkpoint, vocabulary: Vocabulary, folder: Path) -> None:
    architecture = checkpoint.architecture
    # The two differ only in that HuBERT can do without the norm after the extractor.
    model_type = "wav2vec2" if architecture.feature_norm else "hubert"
    weights = dict(checkpoint.weights)
    if not architecture.project:  # transformers always projects
        weights["w2v_model.post_extract_proj.weight"] = torch.eye(architecture.dim)
        weights["w2v_model.post_extract_proj.bias"] = torch.zeros(architecture.dim)
    renamed = {
        transformers_name(name, architecture, model_type): value.contiguous()
        for name, value in weights.items()
    }
    try:
        save_file(renamed, folder / "model.safetensors", metadata={"format": "pt"})
    except SafetensorError as error:
        raise InputError(f"{folder.parent}: could not be written ({error}).") from None

    tokens = _tokens(vocabulary)
    processor = {"processor_class": "Wav2Vec2Processor"}
    files = {
        "config.json": _config(checkpoint, model_type, tokens, vocabulary.blank),
        "vocab.json": {token: index for index, token in enumerate(tokens)},
        "tokenizer_config.json": {
            "tokenizer_class": "Wav2Vec2CTCTokenizer",
            "pad_token": "<pad>",
            "unk_token": UNKNOWN,
            "bos_token": "<s>" if "<s>" in tokens else None,
            "eos_token": "</s>" if "</s>" in tokens else None,
            "word_delimiter_token": "|",
            "clean_up_tokenization_spaces": False,
            **processor,
        },
        "preprocessor_config.json": {
            "feature_extractor_type": "Wav2Vec2FeatureExtractor",
            "feature_size": 1,
            "sampling_rate": checkpoint.sample_rate,
            "do_normalize": checkpoint.normalize,
            "padding_value": 0.0,
            "return_attention_mask": architecture.extractor_norm == "layer",
            **processor,
        },
    }
    for name, content in files.items():
        text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
        (folder / name).write_text(text, encoding="utf-8")
    # safetensors makes its file private, whatever the umask.
    (folder / "model.safetensors").chmod((folder / "config.json").stat().st_mode)


def run(folder: Path, probe: Tensor, sample_rate: int, vocabulary: Vocabulary) -> Tensor:
    """transformers' logits (frames, symbols), once its loading and its spelling prove right."""
    from transformers import AutoModelForCTC, AutoProcessor

    model, report = AutoModelForCTC.from_pretrained(folder, output_loading_info=True)
    processor = AutoProcessor.from_pretrained(folder)
    spoken = [index for index in range(len(vocabulary)) if vocabulary.is_spoken(index)]
    path = [label for index in spoken for label in (index, index, vocabulary.blank)]
    faults = [f"{kind} {sorted(names)[:3]}" for kind, names in report.items() if names]
    if processor.decode(path).split() != vocabulary.text(spoken).split():
        faults.append("its tokenizer spells the alphabet differently")
    if faults:
        raise InputError(
            f"{folder.parent}: not written, because transformers misreads it: {'; '.join(faults)}. "
            "Please report this, with the output of `w2v doctor`."
        )
    inputs = processor(audio=probe.numpy(), sampling_rate=sample_rate, return_tensors="pt")
    with torch.no_grad():
        return model.eval()(**inputs).logits[0]


def _config(
    checkpoint: Checkpoint, model_type: str, tokens: list[str], blank: int
) -> dict[str, Any]:
    architecture = checkpoint.architecture
    channels, taps, strides = zip(*architecture.conv_layers, strict=True)
    return {
        "model_type": model_type,
        "architectures": ["HubertForCTC" if model_type == "hubert" else "Wav2Vec2ForCTC"],
        **({"feat_proj_layer_norm": False} if model_type == "hubert" else {}),
        "conv_dim": channels,
        "conv_kernel": taps,
        "conv_stride": strides,
        "conv_bias": architecture.conv_bias,
        "feat_extract_norm": architecture.extractor_norm,
        "hidden_size": architecture.dim,
        "intermediate_size": architecture.ffn_dim,
        "num_hidden_layers": architecture.layers,
        "num_attention_heads": architecture.heads,
        "do_stable_layer_norm": architecture.pre_norm,
        "hidden_act": _ACTIVATIONS.get(architecture.activation, architecture.activation),
        "num_conv_pos_embeddings": architecture.pos_kernel,
        "num_conv_pos_embedding_groups": architecture.pos_groups,
        "layer_norm_eps": architecture.norm_eps,
        # transformers has a mask embedding exactly when this is above zero.
        "mask_time_prob": 0.05 if MASK_EMBEDDING in checkpoint.weights else 0.0,
        "vocab_size": len(tokens),
        "pad_token_id": blank,
        "bos_token_id": tokens.index("<s>") if "<s>" in tokens else None,
        "eos_token_id": tokens.index("</s>") if "</s>" in tokens else None,
    }


def _tokens(vocabulary: Vocabulary) -> list[str]:
    """transformers' blank is <pad>, so the blank and fairseq's <pad> trade names."""
    blank = vocabulary.symbols[vocabulary.blank]
    swap = {"<pad>": blank, blank: "<pad>"}
    return [
        _spelling(symbol, vocabulary.post_process)
        if vocabulary.is_spoken(index)
        else swap.get(symbol, symbol)
        for index, symbol in enumerate(vocabulary.symbols)
    ]


def _spelling(symbol: str, post_process: str) -> str:
    """transformers joins tokens with nothing between them, so a piece carries its own space."""
    share = written(symbol, post_process)
    return "|" if share == " " else share
