"""Tells the kinds of model apart."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from w2v_plugin.checkpoints.checkpoint import Checkpoint
from w2v_plugin.checkpoints.folders import Folder, hub_folder, local_folder
from w2v_plugin.checkpoints.from_fairseq import fairseq_architecture, from_fairseq
from w2v_plugin.checkpoints.from_transformers import from_transformers, read_config
from w2v_plugin.checkpoints.languages import no_such_language
from w2v_plugin.checkpoints.native import HEADER, from_native, parse_header
from w2v_plugin.checkpoints.pickles import read_pickle
from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.errors import InputError

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(@\S+)?", re.ASCII)
_TRANSFORMERS_SUFFIXES = (".safetensors", ".bin", ".json")
_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", *_TRANSFORMERS_SUFFIXES)


def load_checkpoint(
    source: str | Path,
    blank: str | int | None = None,
    language: str | None = None,
    *,
    shared: bool = False,
) -> Checkpoint:
    """Read one of our files, a fairseq file, a transformers folder or a hub name.

    `blank` names the blank of a transformers model, by its token or its number.
    `language` chooses among its adapters. With `shared`, only the encoder that they share matters,
    so no language or alphabet of theirs is read.
    """
    where, folder, revision = _locate(source)
    if folder is not None:
        model = from_transformers(folder, where, blank, language, shared)
        model = replace(model, revision=revision, has_language_model=bool(folder.language_model))
    else:
        if blank is not None:
            raise InputError(f"{where} records its blank. Leave model.blank or --blank out.")
        state = _read_model_file(path := Path(where))
        model = from_native(state, path) if HEADER in state else from_fairseq(state, path)
        if language not in (None, model.language):
            raise no_such_language(str(language), filter(None, [model.language]), path)
    if blank is not None and model.vocabulary is None:
        raise InputError(f"{source} has no alphabet, and so no blank. Leave that setting out.")
    return model


def read_architecture(source: str | Path) -> BaseArchitecture:
    """Returns the family and sizes of any model that `load_checkpoint` takes.

    No weight is fetched, read or checked, and the warnings are left to the full load.
    """
    where, folder, _ = _locate(source)
    if folder is not None:
        return read_config(folder, where)[1].architecture
    state = _read_model_file(path := Path(where), weights=False)
    if HEADER in state:
        return parse_header(state[HEADER], path).architecture
    return fairseq_architecture(state, path)[0]


def is_hub_name(source: str | Path) -> bool:
    """A mistyped path should not be sent to the hub."""
    match = _HUB_NAME.fullmatch(str(source))
    if match is None:
        return False
    name = Path(match[1])
    return name.suffix not in _FILE_SUFFIXES and not name.parent.is_dir()


def model_files(source: str | Path) -> list[Path]:
    """Returns the local files that make up a model, which no command that reads it may replace."""
    path = Path(os.path.expanduser(source))
    if path.is_dir():
        return [file for file in path.iterdir() if file.suffix in _TRANSFORMERS_SUFFIXES]
    return [path]


def _locate(source: str | Path) -> tuple[str | Path, Folder | None, str | None]:
    """Returns the model's name or path, its folder unless it is one file, and any hub commit."""
    if not str(source):
        raise InputError("no model was given. Give a .pt file, a folder or a hub name.")
    if is_hub_name(source):
        return source, *hub_folder(str(source))
    path = Path(os.path.expanduser(source))
    if not path.exists():
        raise InputError(
            f"{path.absolute()}: no such file or folder. Give a .pt file, a transformers folder, "
            "or a hub name such as facebook/wav2vec2-base-960h."
        )
    if not path.is_dir():
        return path, None, None
    if (path / "config.json").is_file():
        return path, local_folder(path), None
    files = sorted(path.glob("*.pt"), key=lambda file: ("best" not in file.name, file.name))
    way_out = f"Name one of its files, such as {files[0]}." if files else "Check the path."
    raise InputError(f"{path}: it has no config.json, so it is no transformers folder. {way_out}")


def _read_model_file(path: Path, weights: bool = True) -> dict[str, Any]:
    if path.suffix in _TRANSFORMERS_SUFFIXES and path.with_name("config.json").is_file():
        raise InputError(f"{path}: this is part of a transformers model. Give {path.parent}.")
    state = read_pickle(path, weights=weights)
    if not isinstance(state, dict) or "model" not in state:
        raise InputError(
            f"{path}: it has no 'model' entry, so neither fairseq nor w2v_plugin wrote it. "
            "Bare weights need a transformers folder with their config.json."
        )
    return state
