"""Tells the kinds of model apart."""

from __future__ import annotations

import os
import re
from pathlib import Path

from w2v_plugin.checkpoints.checkpoint import Checkpoint
from w2v_plugin.checkpoints.folders import hub_folder, local_folder
from w2v_plugin.checkpoints.from_fairseq import from_fairseq
from w2v_plugin.checkpoints.from_transformers import from_transformers
from w2v_plugin.checkpoints.native import HEADER, from_native
from w2v_plugin.checkpoints.pickles import read_pickle
from w2v_plugin.errors import InputError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_TRANSFORMERS_SUFFIXES = (".safetensors", ".bin", ".json")
_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", *_TRANSFORMERS_SUFFIXES)


def load_checkpoint(source: str | Path) -> Checkpoint:
    """Read one of our files, a fairseq file, a transformers folder or a hub name."""
    if not str(source):
        raise InputError("no model was given. Give a .pt file, a folder or a hub name.")
    path = Path(os.path.expanduser(source))
    if path.is_dir():
        return _load_folder(path)
    if path.exists():
        return _load_file(path)
    # A mistyped path should not be sent to the hub.
    if (
        _HUB_NAME.fullmatch(str(source))
        and path.suffix not in _FILE_SUFFIXES
        and not path.parent.is_dir()
    ):
        return from_transformers(hub_folder(str(source)), source)
    raise InputError(
        f"{path.absolute()}: no such file or folder. Give a .pt file, a transformers folder, "
        "or a hub name such as facebook/wav2vec2-base-960h."
    )


def _load_folder(path: Path) -> Checkpoint:
    if (path / "config.json").is_file():
        return from_transformers(local_folder(path), path)
    files = sorted(path.glob("*.pt"), key=lambda file: ("best" not in file.name, file.name))
    way_out = f"Name one of its files, such as {files[0]}." if files else "Check the path."
    raise InputError(f"{path}: it has no config.json, so it is no transformers folder. {way_out}")


def _load_file(path: Path) -> Checkpoint:
    if path.suffix in _TRANSFORMERS_SUFFIXES and path.with_name("config.json").is_file():
        raise InputError(f"{path}: this is part of a transformers model. Give {path.parent}.")
    state = read_pickle(path)
    if not isinstance(state, dict) or "model" not in state:
        raise InputError(
            f"{path}: it has no 'model' entry, so neither fairseq nor w2v_plugin wrote it. "
            "Bare weights need a transformers folder with their config.json."
        )
    return from_native(state, path) if HEADER in state else from_fairseq(state, path)
