"""Writes one language of a model with bottleneck adapters, in MMS's own form."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from w2v_plugin.checkpoints import to_transformers
from w2v_plugin.checkpoints.checkpoint import Checkpoint
from w2v_plugin.checkpoints.folders import read_json
from w2v_plugin.checkpoints.languages import (
    VOCABULARIES,
    adapter_file,
    fingerprint,
    is_a_languages_own,
)
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.checkpoints.tokenizer import special_tokens
from w2v_plugin.encoders.mms.config import MmsArchitecture
from w2v_plugin.errors import InputError
from w2v_plugin.text.vocabulary import Vocabulary


def path_in(folder: Path, checkpoint: Checkpoint, where: object, overwrite: bool) -> Path:
    """Where the file will lie. Refuses a model that the file would not reproduce."""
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
        if any(ours != theirs for ours, theirs in _marks(folder)):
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
    file = folder / VOCABULARIES
    alphabets = read_json(file if file.exists() else None)
    if not all(isinstance(alphabet, dict) for alphabet in alphabets.values()):
        raise InputError(
            f"{file} is one alphabet, not one for each language. Choose another folder."
        )
    return alphabets


def _marks(folder: Path) -> list[tuple[str, object]]:
    file = folder / "tokenizer_config.json"
    special = special_tokens(read_json(file if file.exists() else None))
    return [(ours, special[ours]) for ours in ("<pad>", "<unk>", "|")]


def write(checkpoint: Checkpoint, vocabulary: Vocabulary, staging: Path, out: Path) -> None:
    """The alphabet joins those that lie beside `out` already."""
    to_transformers.write_language(checkpoint, vocabulary, staging, _alphabets(out.parent))


def run(staging: Path, checkpoint: Checkpoint, probe: Tensor, vocabulary: Vocabulary) -> Tensor:
    """transformers' logits, after it has loaded the files into the bare encoder."""
    bare = {
        name: torch.zeros_like(weight) if is_a_languages_own(name) else weight
        for name, weight in checkpoint.weights.items()
    }
    files = list(staging.iterdir())
    with tempfile.TemporaryDirectory(dir=staging) as name:
        to_transformers.write(replace(checkpoint, weights=bare), vocabulary, Path(name))
        for file in files:
            Path(name, file.name).write_bytes(file.read_bytes())
        return to_transformers.run(Path(name), checkpoint, probe, vocabulary)
