"""Reads a transformers model without transformers."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from w2v_plugin.checkpoints.checkpoint import PRETRAINING, Checkpoint, checked_weights, without
from w2v_plugin.checkpoints.folders import Folder, read_json
from w2v_plugin.checkpoints.languages import (
    VOCABULARIES,
    adapter_file,
    check_code,
    is_a_languages_own,
    no_such_language,
)
from w2v_plugin.checkpoints.pickles import fields, read_pickle
from w2v_plugin.checkpoints.tokenizer import read_alphabet, read_tokenizer
from w2v_plugin.encoders.families import FAMILIES
from w2v_plugin.encoders.mms.renames import MmsRenames
from w2v_plugin.encoders.renames import Renames
from w2v_plugin.encoders.settings import Settings, unsupported
from w2v_plugin.errors import InputError

logger = logging.getLogger(__name__)

_OTHER_HEADS = ("Classification", "XVector")
_PRETRAINING_ONLY = ("quantizer.", "project_q.", "project_hid.")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def from_transformers(
    folder: Folder, where: object, blank: str | int | None, language: str | None, shared: bool
) -> Checkpoint:
    config, renames = read_config(folder, where)
    # transformers 5 nests these settings in the processor's file, and reads that first.
    values = fields(read_json(folder("processor_config.json")).get("feature_extractor"))
    audio = Settings(values or read_json(folder("preprocessor_config.json")), where)
    normalize, rate = renames.read_normalize(audio), audio.size("sampling_rate", 16000)

    own: dict[str, Any] = {}
    has_languages = isinstance(renames, MmsRenames)
    if has_languages and not shared:
        language, own = _read_language(folder, renames, language, where)
    elif language is not None:
        raise InputError(
            f"{where}: it has no language adapters to choose {language} from. Leave the language "
            "out or, to train new ones, add model.new_adapters=true."
        )
    saved = _read_weights(folder, where)
    saved = without(saved, lambda name: name.startswith(_PRETRAINING_ONLY), PRETRAINING, where)
    weights = {renames.our_name(name): value for name, value in saved.items()}
    if own:
        if not all(name in weights and weights[name].equal(x) for name, x in own.items()):
            logger.info("%s: the adapter file of %s replaces the model's own.", where, language)
        weights = {name: x for name, x in weights.items() if not is_a_languages_own(name)} | own
    weights = checked_weights(weights, renames.architecture, None, where)
    model = Checkpoint(renames.architecture, weights, None, normalize, rate, language=language)
    if has_languages and shared:
        return model
    return replace(model, vocabulary=read_alphabet(folder, config, model, blank, where))


def read_config(folder: Folder, where: object) -> tuple[Settings, Renames]:
    """Returns config.json, and the family's renames, which hold the architecture."""
    if (path := folder("config.json")) is None:
        raise InputError(
            f"{where}: it has no config.json, so it is no transformers model. "
            "If it holds a fairseq .pt file, download that and give its path."
        )
    config = Settings(read_json(path), f"{where}/config.json")
    kind = next((x.renames for x in FAMILIES.values() if x.renames.recognises(config)), None)
    if kind is None:
        name = config.get("model_type", "") or "without a model_type"
        raise unsupported(where, f"the architecture {name}")
    if config.values.get("auto_map"):
        raise unsupported(where, "a model that brings its own code (auto_map in config.json)")
    for name in config.get("architectures", [""]):
        if str(name).endswith(_OTHER_HEADS):
            raise unsupported(where, f"the architecture {name}")
    return config, kind(kind.read(config))


def _read_language(
    folder: Folder, renames: Renames, wanted: str | None, where: object
) -> tuple[str | None, dict[str, Any]]:
    """The language, and its weights unless they are those in the model's large file."""
    usual = Settings(read_tokenizer(folder), where).get("target_lang", "") or None
    known = [code for code, x in read_json(folder(VOCABULARIES)).items() if isinstance(x, dict)]
    if wanted is None:
        if usual not in known:
            return usual, {}
        wanted = str(usual)  # the tokenizer's, which need not be the one in the large file
        if len(known) > 1:
            logger.warning(
                "%s: its adapters for %s are loaded. Choose among its %d languages with "
                "model.language or --language.",
                *(where, usual, len(known)),
            )
    if check_code(wanted) not in known:
        raise no_such_language(wanted, known, where)
    if path := folder(adapter_file(wanted)) or folder(adapter_file(wanted, "bin")):
        own = {renames.our_name(name): value for name, value in _read_tensors(path).items()}
        if not own or not all(map(is_a_languages_own, own)):
            raise InputError(f"{path}: it must hold adapters and an output layer. Fetch it again.")
        return wanted, own
    if wanted != usual:
        raise InputError(f"{where}: {adapter_file(wanted)} is missing. Fetch it into the folder.")
    return wanted, {}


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
