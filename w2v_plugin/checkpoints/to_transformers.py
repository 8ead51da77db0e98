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

from w2v_plugin.checkpoints.checkpoint import MASK_EMBEDDING, Checkpoint, without
from w2v_plugin.checkpoints.languages import VOCABULARIES, adapter_file, is_a_languages_own
from w2v_plugin.encoders.families import renames_of
from w2v_plugin.errors import InputError, how_to_install
from w2v_plugin.text.vocabulary import UNKNOWN, Vocabulary, written

# The library reads these if they are there, in place of ours or on top of them.
_ALSO_READ = (
    "processor_config.json",
    "tokenizer.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "adapter.*",
)


def require_library() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise InputError(
            "the export is checked with transformers, which is not installed. "
            + how_to_install("export")
        )


def require_type(checkpoint: Checkpoint) -> None:
    from transformers import CONFIG_MAPPING

    if (kind := renames_of(checkpoint.architecture).config()["model_type"]) not in CONFIG_MAPPING:
        raise InputError(
            "nothing was written, because this transformers is too old to check a model of the "
            f"type {kind}. Upgrade it: uv pip install --upgrade transformers"
        )


def write(checkpoint: Checkpoint, vocabulary: Vocabulary, folder: Path) -> None:
    renames, tokens = renames_of(checkpoint.architecture), _tokens(vocabulary)
    weights = checkpoint.weights
    if not renames.has_mask_embedding:
        reason = "transformers masks nothing in this family"
        weights = without(weights, MASK_EMBEDDING.__eq__, reason, "the export")
    config = {
        **renames.config(),
        "vocab_size": len(tokens),
        "pad_token_id": vocabulary.blank,
        "bos_token_id": tokens.index("<s>") if "<s>" in tokens else None,
        "eos_token_id": tokens.index("</s>") if "</s>" in tokens else None,
    }
    if renames.names_its_blank:
        config["blank_token_id"] = vocabulary.blank
    if renames.has_mask_embedding:  # transformers has one exactly when this is above zero
        config["mask_time_prob"] = 0.05 if MASK_EMBEDDING in weights else 0.0
    _write_json(folder / "config.json", config)
    _write_weights(folder / "model.safetensors", renames.their_weights(weights))

    audio = renames.feature_extractor(bool(checkpoint.normalize))
    audio.update(sampling_rate=checkpoint.sample_rate, processor_class=renames.processor)
    _write_json(folder / "preprocessor_config.json", audio)
    tokenizer = {
        "tokenizer_class": "Wav2Vec2CTCTokenizer",
        "pad_token": "<pad>",
        "unk_token": UNKNOWN,
        "bos_token": "<s>" if "<s>" in tokens else None,
        "eos_token": "</s>" if "</s>" in tokens else None,
        "word_delimiter_token": "|",
        "clean_up_tokenization_spaces": False,
        "processor_class": renames.processor,
    }
    if checkpoint.language:
        tokenizer["target_lang"] = checkpoint.language
        write_language(checkpoint, vocabulary, folder, {})
    elif renames.alphabet_file == "tokenizer.json":
        tokenizer["tokenizer_class"] = "ParakeetTokenizer"
        del tokenizer["word_delimiter_token"]
        _write_json(folder / renames.alphabet_file, _whole_tokenizer(tokens))
    else:
        write_vocabulary(vocabulary, folder / renames.alphabet_file)
    _write_json(folder / "tokenizer_config.json", tokenizer)


def refuse_leftovers(staging: Path, folder: Path) -> None:
    """Raises if `folder` has another model's files, which would be loaded with those staged."""
    names = {file.name for pattern in _ALSO_READ for file in folder.glob(pattern)}
    if left := sorted(name for name in names if not (staging / name).exists()):
        raise InputError(
            f"{folder / left[0]} belongs to another model, and transformers would read it with "
            "this one. Remove it, or choose an empty folder."
        )


def write_vocabulary(vocabulary: Vocabulary, path: Path) -> None:
    _write_json(path, _numbered(_tokens(vocabulary)))


def write_language(
    checkpoint: Checkpoint, vocabulary: Vocabulary, folder: Path, others: dict[str, Any]
) -> None:
    """Its adapters and output layer, and its alphabet after those of `others`."""
    assert checkpoint.language
    own = {name: x for name, x in checkpoint.weights.items() if is_a_languages_own(name)}
    renamed = renames_of(checkpoint.architecture).their_weights(own)
    _write_weights(folder / adapter_file(checkpoint.language), renamed)
    alphabets = {**others, checkpoint.language: _numbered(_tokens(vocabulary))}
    _write_json(folder / VOCABULARIES, alphabets)


def run(folder: Path, checkpoint: Checkpoint, probe: Tensor, vocabulary: Vocabulary) -> Tensor:
    """transformers' logits (frames, symbols), once its loading and its spelling prove right."""
    from transformers import AutoModelForCTC, AutoProcessor

    require_type(checkpoint)
    model, report = AutoModelForCTC.from_pretrained(folder, output_loading_info=True)
    if checkpoint.language:
        model.load_adapter(checkpoint.language)
    processor = AutoProcessor.from_pretrained(folder)
    spoken = [index for index in range(len(vocabulary)) if vocabulary.is_spoken(index)]
    path = [label for index in spoken for label in (index, index, vocabulary.blank)]
    faults = [f"{kind} {sorted(names)[:3]}" for kind, names in report.items() if names]
    if processor.decode(path).split() != vocabulary.text(spoken).split():
        faults.append("its tokenizer spells the alphabet differently")
    if faults:
        raise InputError(
            f"nothing was written, because transformers misreads it: {'; '.join(faults)}. "
            "Please report this, with the output of `w2v doctor`."
        )
    rate = checkpoint.sample_rate
    inputs = processor(audio=probe.numpy(), sampling_rate=rate, return_tensors="pt")
    with torch.no_grad():
        return model.eval()(**inputs).logits[0]


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _write_weights(path: Path, weights: dict[str, Tensor]) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors makes its file private, whatever the umask
    try:
        save_file(weights, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise InputError(f"{path.name}: could not be written ({error}).") from None
    path.chmod(mode)


def _numbered(tokens: list[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}


def _whole_tokenizer(tokens: list[str]) -> dict[str, Any]:
    """In the tokenizers library's form: a token for each character, joined with nothing between."""
    spelt = _numbered([" " if token == "|" else token for token in tokens])
    return {
        "version": "1.0",
        "added_tokens": [],
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": spelt, "merges": [], "unk_token": UNKNOWN},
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
