"""Our own format: fairseq's layout as plain data, with a header that makes it stand alone."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from w2v_plugin.checkpoints import Checkpoint, check_code, checked_weights
from w2v_plugin.checkpoints.pickles import fields, first_text, read_pickle
from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.encoders.families import FAMILIES
from w2v_plugin.errors import InputError
from w2v_plugin.outputs import replacing
from w2v_plugin.text.vocabulary import Vocabulary, choose_post_process

FORMAT = 2  # format 1 lacks the family, which is wav2vec2, and `language` and `base`
HEADER = "w2v_plugin"
PREFIX = "w2v_encoder."


def make_header(
    architecture: BaseArchitecture,
    vocabulary: Vocabulary,
    normalize: bool,
    sample_rate: int,
    language: str | None = None,
    base: str | None = None,
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "family": architecture.family,
        "architecture": architecture.to_dict(),
        "vocabulary": {
            "symbols": list(vocabulary.symbols),
            "blank": int(vocabulary.blank),
            "post_process": str(vocabulary.post_process),
        },
        "normalize": bool(normalize),
        "sample_rate": int(sample_rate),
        "language": language,
        "base": base,
    }


def parse_header(header: Any, where: object) -> Checkpoint:
    """What the header describes, with no weights."""
    try:
        if header["format"] > FORMAT:
            raise InputError(
                f"it has format {header['format']}, and this w2v_plugin reads up to {FORMAT}. "
                "Upgrade w2v_plugin."
            )
        alphabet = header["vocabulary"]
        vocabulary = Vocabulary(
            tuple(alphabet["symbols"]), alphabet["blank"], alphabet["post_process"]
        )
        if not all(isinstance(symbol, str) for symbol in vocabulary.symbols):
            raise ValueError("a symbol is not text")
        if vocabulary.blank not in range(len(vocabulary)) or header["sample_rate"] < 1:
            raise ValueError("the blank or the sample rate is out of range")
        family = header["family"] if header["format"] > 1 else "wav2vec2"
        if family not in FAMILIES:
            raise InputError(f"this w2v_plugin has no family {family}. Upgrade w2v_plugin.")
        architecture = FAMILIES[family].architecture.from_dict(header["architecture"])
        model = Checkpoint(architecture, {}, vocabulary, header["normalize"], header["sample_rate"])
        language = header.get("language")
        return replace(model, language=language and check_code(language), base=header.get("base"))
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise InputError(
            f"{where}: its header is damaged ({error!r}). Use an earlier checkpoint."
        ) from None


def from_native(state: dict[str, Any], where: object) -> Checkpoint:
    model_spec = parse_header(state[HEADER], where)
    assert model_spec.vocabulary is not None
    weights = {
        name.removeprefix(PREFIX): value for name, value in fields(state.get("model")).items()
    }
    weights = checked_weights(weights, model_spec.architecture, len(model_spec.vocabulary), where)
    # Release 0.1 recorded `letter` for phones and word pieces too, unless it was told otherwise.
    kind = first_text(fields(fields(state.get("cfg")).get("task")).get("labels"))
    alphabet = model_spec.vocabulary
    meant = state[HEADER]["format"] > 1 or "judge" in fields(state.get("extra_state"))
    post_process = choose_post_process(alphabet.symbols, alphabet.post_process, kind, meant)
    return replace(
        model_spec, weights=weights, vocabulary=replace(alphabet, post_process=post_process)
    )


def read_state(path: str | Path) -> dict[str, Any]:
    """Everything in one of our files, memory-mapped."""
    state = read_pickle(Path(path))
    if not isinstance(state, dict) or HEADER not in state:
        raise InputError(
            f"{path}: w2v_plugin did not write this file, so it cannot be resumed. To start from "
            "its weights, give it as model.w2v_path and choose another checkpoint.save_dir."
        )
    parse_header(state[HEADER], path)
    return state


def write_state(state: dict[str, Any], path: str | Path) -> None:
    """Save so that `path` is at every moment either the old file or the whole new one."""
    with replacing(Path(path)) as temporary, temporary.open("wb") as file:
        torch.save(state, file)
