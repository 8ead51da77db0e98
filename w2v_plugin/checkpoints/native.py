"""Our own format: fairseq's layout as plain data, with a header that makes it stand alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from w2v_plugin.checkpoints import Checkpoint, check_code, checked_weights
from w2v_plugin.checkpoints.pickles import fields, read_pickle
from w2v_plugin.checkpoints.upgrade import FORMAT, HEADER, upgrade
from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.encoders.families import FAMILIES
from w2v_plugin.errors import InputError
from w2v_plugin.outputs import replacing
from w2v_plugin.text.vocabulary import Vocabulary

PREFIX = "w2v_encoder."
_EARLIER = "Use an earlier checkpoint."


def make_header(
    architecture: BaseArchitecture,
    vocabulary: Vocabulary,
    normalize: bool,
    sample_rate: int,
    language: str | None = None,
    base: str | None = None,
    extras: Sequence[str] = (),
    subclass: str | None = None,
) -> dict[str, Any]:
    """Returns the header that makes a checkpoint stand alone. See `Checkpoint` for the fields."""
    return {
        "format": FORMAT,
        "family": architecture.family,
        "architecture": architecture.to_dict(),
        "vocabulary": {
            "symbols": list(vocabulary.symbols),
            "blank": int(vocabulary.blank),
            "post_process": str(vocabulary.post_process),
            "tokenizer": vocabulary.tokenizer,
        },
        "normalize": bool(normalize),
        "sample_rate": int(sample_rate),
        "language": language,
        "base": base,
        "extras": list(extras),
        "subclass": subclass,
    }


@contextlib.contextmanager
def _reading(where: object, way_out: str = _EARLIER) -> Iterator[None]:
    """Names the file in any error that its header or its run's state causes."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise InputError(f"{where}: its header is damaged ({error!r}). {way_out}") from None


def upgraded(state: dict[str, Any], where: object, way_out: str = _EARLIER) -> dict[str, Any]:
    """Returns one of our checkpoints in today's format, whichever release wrote it."""
    with _reading(where, way_out):
        if (version := state[HEADER]["format"]) > FORMAT:
            raise InputError(
                f"it has format {version}, and this w2v_plugin reads up to {FORMAT}. "
                "Upgrade w2v_plugin."
            )
        return upgrade(state)


def parse_header(header: Any, where: object, way_out: str = _EARLIER) -> Checkpoint:
    """Returns the model that a header describes, with no weights."""
    header = upgraded({HEADER: header}, where, way_out)[HEADER]
    with _reading(where, way_out):
        alphabet = header["vocabulary"]
        symbols, tokenizer = tuple(alphabet["symbols"]), alphabet.get("tokenizer")
        vocabulary = Vocabulary(symbols, alphabet["blank"], alphabet["post_process"], tokenizer)
        if tokenizer is not None:
            vocabulary.encode("")  # raises if it is damaged
        if not all(isinstance(symbol, str) for symbol in vocabulary.symbols):
            raise ValueError("a symbol is not text")
        if vocabulary.blank not in range(len(vocabulary)) or header["sample_rate"] < 1:
            raise ValueError("the blank or the sample rate is out of range")
        if (family := header["family"]) not in FAMILIES:
            raise InputError(f"this w2v_plugin has no family {family}. Upgrade w2v_plugin.")
        architecture = FAMILIES[family].architecture.from_dict(header["architecture"])
        model = Checkpoint(architecture, {}, vocabulary, header["normalize"], header["sample_rate"])
        language = header["language"] and check_code(header["language"])
        return replace(model, language=language, base=header["base"], subclass=header["subclass"])


def from_native(state: dict[str, Any], where: object) -> Checkpoint:
    """Returns the model in one of our files."""
    state = upgraded(state, where)
    model, saved = parse_header(state[HEADER], where), dict(fields(state.get("model")))
    assert model.vocabulary is not None
    with _reading(where):
        extras = {name: saved.pop(name).clone() for name in state[HEADER]["extras"]}
    weights = {name.removeprefix(PREFIX): value for name, value in saved.items()}
    weights = checked_weights(weights, model.architecture, len(model.vocabulary), where)
    return replace(model, weights=weights, extras=extras)


def read_state(path: str | Path) -> dict[str, Any]:
    """Returns everything in one of our files, upgraded and memory-mapped."""
    state = read_pickle(Path(path))
    if not isinstance(state, dict) or HEADER not in state:
        raise InputError(
            f"{path}: w2v_plugin did not write this file, so it cannot be resumed. To start from "
            "its weights, give it as model.w2v_path and choose another checkpoint.save_dir."
        )
    parse_header(state[HEADER], path)
    return upgraded(state, path)


def write_state(state: dict[str, Any], path: str | Path) -> None:
    """Saves so that `path` is at every moment either the old file or the whole new one."""
    with replacing(Path(path)) as temporary, temporary.open("wb") as file:
        torch.save(state, file)
