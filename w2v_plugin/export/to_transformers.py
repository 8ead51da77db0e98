"""Writes a folder for `AutoModelForCTC`, `AutoProcessor` and the speech pipeline.

For a model with bottleneck adapters, one language can also be written alone, in MMS's own form.
"""

from __future__ import annotations

import importlib.util
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from w2v_plugin.checkpoints import (
    MASK_EMBEDDING,
    Checkpoint,
    drop_weights,
    fingerprint,
    is_language_weight,
)
from w2v_plugin.checkpoints.from_transformers import special_tokens
from w2v_plugin.checkpoints.hub import (
    VOCABULARIES,
    adapter_file,
    local_folder,
)
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.encoders.families import converter_for
from w2v_plugin.encoders.mms import MmsArchitecture
from w2v_plugin.errors import InputError, how_to_install
from w2v_plugin.export.alphabets import alphabet_file, json_text, numbered_tokens
from w2v_plugin.text.vocabulary import Vocabulary

# The library reads these if they are there, in place of ours or on top of them.
_ALSO_READ = (
    "processor_config.json",
    "tokenizer.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "adapter.*",
)


def write(checkpoint: Checkpoint, vocabulary: Vocabulary, folder: Path) -> None:
    """Writes the model, its feature extractor and its tokenizer into an empty folder."""
    require_type(checkpoint)
    converter, weights = converter_for(checkpoint.architecture), checkpoint.weights
    alphabet = alphabet_file(vocabulary, converter.alphabet_file)
    tokens = alphabet.tokens
    if not converter.has_mask_embedding:
        reason = "transformers masks nothing in this family"
        weights = drop_weights(weights, MASK_EMBEDDING.__eq__, reason, "the export")
    config = {
        **converter.config(),
        "vocab_size": len(tokens),
        "pad_token_id": vocabulary.blank,
        "bos_token_id": tokens.index("<s>") if "<s>" in tokens else None,
        "eos_token_id": tokens.index("</s>") if "</s>" in tokens else None,
    }
    if "encoder_config" in config:  # Granite's encoder has the output layer
        config["encoder_config"]["vocab_size"] = len(tokens)
    if converter.names_its_blank:
        config["blank_token_id"] = vocabulary.blank
    if converter.has_mask_embedding:  # transformers has one exactly when this is above zero
        config["mask_time_prob"] = 0.05 if MASK_EMBEDDING in weights else 0.0
    write_json(folder / "config.json", config)
    _write_weights(folder / "model.safetensors", converter.their_weights(weights))

    audio = converter.feature_extractor(bool(checkpoint.normalize))
    audio.update(sampling_rate=checkpoint.sample_rate, processor_class=converter.processor)
    write_json(folder / "preprocessor_config.json", audio)
    tokenizer = {**alphabet.settings, "processor_class": converter.processor}
    if checkpoint.language:
        tokenizer["target_lang"] = checkpoint.language
        write_language(checkpoint, vocabulary, folder, folder)
    else:
        (folder / converter.alphabet_file).write_text(alphabet.content, encoding="utf-8")
    write_json(folder / "tokenizer_config.json", tokenizer)
    if "<blank>" in tokens:  # or Parakeet's processor takes it for a transducer, and keeps repeats
        write_json(folder / "processor_config.json", {"decoder_type": "ctc"})


def run(folder: Path, checkpoint: Checkpoint, probe: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Returns transformers' logits (frames, symbols), if its loading and spelling prove right."""
    from transformers import AutoModelForCTC, AutoProcessor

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


def require_library() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise InputError(
            "the export is checked with transformers, which is not installed. "
            + how_to_install("export")
        )


def require_type(checkpoint: Checkpoint) -> None:
    """Raises unless the installed transformers knows the family, and can compute its features."""
    import transformers

    converter = converter_for(checkpoint.architecture)
    kind = converter.config()["model_type"]
    try:
        transformers.CONFIG_MAPPING[kind]
        getattr(transformers, converter.feature_extractor(False)["feature_extractor_type"])()
    except (KeyError, ImportError):  # Parakeet's features once needed librosa
        raise InputError(
            "nothing was written, because this transformers is too old to check a model of the "
            f"type {kind}. Upgrade it: uv pip install --upgrade transformers"
        ) from None


def refuse_leftovers(staging: Path, folder: Path) -> None:
    """Raises if `folder` has another model's files, which would be loaded with those staged."""
    names = {file.name for pattern in _ALSO_READ for file in folder.glob(pattern)}
    if left := sorted(name for name in names if not (staging / name).exists()):
        raise InputError(
            f"{folder / left[0]} belongs to another model, and transformers would read it with "
            "this one. Remove it, or choose an empty folder."
        )


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json_text(content), encoding="utf-8")


def _write_weights(path: Path, weights: dict[str, Tensor]) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors makes its file private, whatever the umask
    try:
        save_file(weights, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise InputError(f"{path.name}: could not be written ({error}).") from None
    path.chmod(mode)


# One language of a model with bottleneck adapters


def language_path(folder: Path, checkpoint: Checkpoint, where: object, overwrite: bool) -> Path:
    """Returns where the language's file will lie. Refuses a model that it would not reproduce."""
    whole = "Export the whole model with --to transformers."
    if not isinstance(checkpoint.architecture, MmsArchitecture):
        raise InputError(f"{where}: it has no bottleneck adapters. {whole}")
    encoder = fingerprint(checkpoint.weights)
    if checkpoint.base not in (None, encoder):
        raise InputError(
            f"{where}: its encoder was trained or cut down too, so its adapters do not fit the "
            f"model that it started from. {whole}"
        )
    if checkpoint.language is None:
        raise InputError(f"{where}: its language has no name yet. Give one, as in --language tur.")
    if (folder / "config.json").exists():
        host = load_checkpoint(folder, shared=True)
        if (host.architecture, fingerprint(host.weights)) != (checkpoint.architecture, encoder):
            raise InputError(
                f"{folder} holds another model than the one that these adapters were trained on. "
                "Choose an empty folder."
            )
        special = special_tokens(local_folder(folder).json("tokenizer_config.json"))
        if any(special[ours] != ours for ours in ("<pad>", "<unk>", "|")):
            raise InputError(
                f"{folder}: its tokenizer does not use <pad>, <unk> and |. Choose an empty folder."
            )
    if checkpoint.language in _alphabets(folder) and not overwrite:
        raise InputError(
            f"{folder / VOCABULARIES} has {checkpoint.language} already. Choose another folder, or "
            "another name with --language, or add --overwrite to replace that language."
        )
    return folder / adapter_file(checkpoint.language)


def _alphabets(folder: Path) -> dict[str, Any]:
    """Returns the alphabets that the folder has already, by language."""
    file, alphabets = folder / VOCABULARIES, local_folder(folder).json(VOCABULARIES)
    if not all(isinstance(alphabet, dict) for alphabet in alphabets.values()):
        raise InputError(
            f"{file} is one alphabet, not one for each language. Choose another folder."
        )
    return alphabets


def write_language(
    checkpoint: Checkpoint, vocabulary: Vocabulary, staging: Path, folder: Path
) -> None:
    """Writes the adapters and output layer, and the alphabet after those that `folder` has."""
    assert checkpoint.language
    own = {name: x for name, x in checkpoint.weights.items() if is_language_weight(name)}
    renamed = converter_for(checkpoint.architecture).their_weights(own)
    _write_weights(staging / adapter_file(checkpoint.language), renamed)
    alphabets = {**_alphabets(folder), checkpoint.language: numbered_tokens(vocabulary)}
    write_json(staging / VOCABULARIES, alphabets)


def run_language(
    staging: Path, checkpoint: Checkpoint, probe: Tensor, vocabulary: Vocabulary
) -> Tensor:
    """Returns transformers' logits, after it has loaded the language into the bare encoder."""
    bare = {
        name: torch.zeros_like(weight) if is_language_weight(name) else weight
        for name, weight in checkpoint.weights.items()
    }
    files = list(staging.iterdir())
    with tempfile.TemporaryDirectory(dir=staging) as name:
        write(replace(checkpoint, weights=bare), vocabulary, Path(name))
        for file in files:
            shutil.copy(file, name)
        return run(Path(name), checkpoint, probe, vocabulary)
