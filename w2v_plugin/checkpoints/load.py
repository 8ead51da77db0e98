"""Loads a model from a file of ours, fairseq, fairseq2 or NeMo, a transformers folder or the hub.

`load_checkpoint` gives plain data, and `read_architecture` only the sizes. `load_model` gives an
`nn.Module` for a training loop of one's own, and `Changes` reshapes a model before fine-tuning.
"""

from __future__ import annotations

import glob
import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from w2v_plugin.checkpoints import (
    Checkpoint,
    build_network,
    check_code,
    checked_weights,
    drop_weights,
    is_language_weight,
    no_such_language,
    normalizes,
    require_vocabulary,
    with_base,
)
from w2v_plugin.checkpoints.from_fairseq import fairseq_architecture, from_fairseq
from w2v_plugin.checkpoints.from_fairseq2 import fairseq2_architecture, from_fairseq2, is_fairseq2
from w2v_plugin.checkpoints.from_nemo import from_nemo, nemo_architecture
from w2v_plugin.checkpoints.from_transformers import from_transformers, read_config
from w2v_plugin.checkpoints.hub import (
    NEMO_SUFFIX,
    TRANSFORMERS_SUFFIXES,
    ModelFolder,
    hub_folder,
    is_hub_name,
    local_folder,
)
from w2v_plugin.checkpoints.native import (
    HEADER,
    PREFIX,
    from_native,
    make_header,
    parse_header,
    upgraded,
    write_state,
)
from w2v_plugin.checkpoints.onnx_folder import find_graph, refuse_onnx
from w2v_plugin.checkpoints.pickles import fields, read_pickle
from w2v_plugin.encoders.architecture import BaseArchitecture, Wav2VecArchitecture
from w2v_plugin.encoders.families import FAMILIES
from w2v_plugin.encoders.mms import MmsArchitecture
from w2v_plugin.encoders.network import checkpoint_layers
from w2v_plugin.encoders.w2v_bert import OUTPUT_ADAPTER, BertArchitecture
from w2v_plugin.errors import InputError
from w2v_plugin.nn.regularisation import Regularisation
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, Vocabulary, choose_post_process

logger = logging.getLogger(__name__)


def load_checkpoint(
    source: str | Path,
    blank: str | int | None = None,
    language: str | None = None,
    *,
    shared: bool = False,
) -> Checkpoint:
    """Returns the model at `source`, with its weights checked.

    `blank` names the blank of a transformers model, by its token or its number.
    `language` chooses among its adapters. With `shared`, only the encoder that they share matters,
    so no language or alphabet of theirs is read.
    """
    folder, file, revision = _locate(source)
    if file is None:
        model = from_transformers(folder, blank, language, shared)
        model = replace(model, has_language_model=bool(folder.language_model))
    else:
        if blank is not None:
            raise InputError(f"{file} records its blank. Leave model.blank or --blank out.")
        model = _from_file(file, folder)
        if language not in (None, model.language):
            raise no_such_language(str(language), filter(None, [model.language]), file)
    if blank is not None and model.vocabulary is None:
        raise InputError(f"{source} has no alphabet, and so no blank. Leave that setting out.")
    return replace(model, revision=revision)


def _from_file(path: Path, folder: ModelFolder) -> Checkpoint:
    if path.suffix == NEMO_SUFFIX:
        return from_nemo(path)
    state = _read_model_file(path)
    if HEADER in state:
        return from_native(state, path)
    return from_fairseq2(state, path, folder) if is_fairseq2(state) else from_fairseq(state, path)


def read_architecture(source: str | Path) -> BaseArchitecture:
    """Returns the family and sizes of any model that `load_checkpoint` takes.

    No weight is read or checked, and the warnings are left to the full load. Weights are fetched
    only where the whole model is one file.
    """
    folder, file, _ = _locate(source)
    if file is None:
        return read_config(folder)[1].architecture
    if file.suffix == NEMO_SUFFIX:
        return nemo_architecture(file)
    state = _read_model_file(file, weights=False)
    if HEADER in state:
        return parse_header(state[HEADER], file).architecture
    if is_fairseq2(state):
        return fairseq2_architecture(state, file)
    return fairseq_architecture(state, file)[0]


def read_own_file(source: str | Path) -> dict[str, Any]:
    """Returns all that a model's file holds if we wrote it, and for any other model nothing."""
    path = Path(os.path.expanduser(source))
    is_pickle = path.is_file() and path.suffix != NEMO_SUFFIX and not find_graph(path)
    state = fields(read_pickle(path, weights=False)) if is_pickle else {}
    return upgraded(state, source) if HEADER in state else {}


def model_files(source: str | Path) -> list[Path]:
    """Returns the local files that make up a model, which no command that reads it may replace."""
    path = Path(os.path.expanduser(source))
    if graph := find_graph(path):
        return [*graph.parent.glob(f"{glob.escape(graph.name)}*"), *graph.parent.glob("*.json")]
    if not path.is_dir():
        return [path, *path.parent.glob("*.model")]  # an Omnilingual file's tokenizer
    parts = [file for file in path.iterdir() if file.suffix in (*TRANSFORMERS_SUFFIXES, ".model")]
    return [*parts, *(path / name for name in local_folder(path).published_files)]


def _locate(source: str | Path) -> tuple[ModelFolder, Path | None, str | None]:
    """Returns the model's folder, its one file unless it is transformers', and any hub commit."""
    if not str(source):
        raise InputError("no model was given. Give a .pt or .nemo file, a folder or a hub name.")
    if is_hub_name(source):
        folder, revision = hub_folder(str(source))
        return folder, _published_file(folder), revision
    path = Path(os.path.expanduser(source))
    if not path.exists():
        raise InputError(
            f"{path.absolute()}: no such file or folder. Give a .pt or .nemo file, a transformers "
            "folder, or a hub name such as facebook/wav2vec2-base-960h."
        )
    refuse_onnx(source)
    if not path.is_dir():
        return local_folder(path.parent), path, None
    folder = local_folder(path)
    if (file := _published_file(folder)) or folder("config.json"):
        return folder, file, None
    files = sorted(path.glob("*.pt"), key=lambda file: ("best" not in file.name, file.name))
    way_out = f"Name one of its files, such as {files[0]}." if files else "Check the path."
    raise InputError(f"{path}: it has no config.json, so it is no transformers folder. {way_out}")


def _published_file(folder: ModelFolder) -> Path | None:
    """Returns the folder's one .nemo or Omnilingual file, unless it holds a transformers model."""
    if "config.json" in folder.names or not (names := folder.published_files):
        return None
    if len(names) > 1:
        raise InputError(
            f"{folder.where}: it holds several models ({', '.join(names)}). "
            "Give the path of one of them, on this machine."
        )
    return folder(names[0])


def _read_model_file(path: Path, weights: bool = True) -> dict[str, Any]:
    if path.suffix in TRANSFORMERS_SUFFIXES and path.with_name("config.json").is_file():
        raise InputError(f"{path}: this is part of a transformers model. Give {path.parent}.")
    state = read_pickle(path, weights=weights)
    if not isinstance(state, dict) or not ("model" in state or is_fairseq2(state)):
        raise InputError(
            f"{path}: it has no 'model' entry, so neither fairseq nor w2v_plugin wrote it. "
            "Bare weights need a transformers folder with their config.json."
        )
    return state


# The model as a module


def load_model(
    source: str | Path,
    symbols: Sequence[str] | None = None,
    regularisation: Regularisation | None = None,
    *,
    blank: str | int | None = None,
    language: str | None = None,
) -> CtcModel:
    """Returns any supported checkpoint as an `nn.Module` on the CPU, in evaluation mode.

    With `symbols`, the outputs are fairseq's four special symbols, of which the first is the
    blank, and then those symbols; the ones that the checkpoint also has keep their weights.
    `regularisation` sets the masking and dropout that act after `train()`.
    `blank` names a transformers model's blank, which is otherwise found from its output.
    `language` chooses among an MMS model's adapters.
    """
    vocabulary = None if symbols is None else _vocabulary(symbols)
    checkpoint = load_checkpoint(source, blank, language)
    if vocabulary is None:
        vocabulary = require_vocabulary(checkpoint, source)
    elif checkpoint.architecture.needs_pieces and vocabulary.post_process == "letter":
        logger.warning(
            f"{source} has too few frames for the letters of most speech, whose loss is then "
            "infinite. Leave symbols out, and make labels with model.vocabulary.encode(text)."
        )
    return CtcModel(checkpoint, vocabulary, normalizes(checkpoint, source), regularisation).eval()


def _vocabulary(symbols: Sequence[str]) -> Vocabulary:
    own = [symbol for symbol in symbols if symbol not in FAIRSEQ_SPECIALS]
    if not own:
        raise InputError("symbols is empty. List the alphabet, or pass None for the model's own.")
    for symbol, count in Counter(own).items():
        if not isinstance(symbol, str) or symbol.split() != [symbol]:
            raise InputError(f"the symbol {symbol!r} is not text without spaces. A space is '|'.")
        if count > 1:
            raise InputError(f"symbols has {symbol!r} {count} times. List each symbol once.")
    return Vocabulary((*FAIRSEQ_SPECIALS, *own), 0, choose_post_process(own))


class CtcModel(nn.Module):
    """A network with its alphabet and its audio settings, for padded batches."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        vocabulary: Vocabulary,
        normalize: bool,
        regularisation: Regularisation | None,
    ) -> None:
        super().__init__()
        self.w2v_encoder = build_network(checkpoint, vocabulary, regularisation)
        if self.w2v_encoder.regularisation.checkpoint_activations:
            checkpoint_layers(self.w2v_encoder.layers)
        self._architecture = checkpoint.architecture
        self._adapters = checkpoint.language, with_base(checkpoint).base
        self.vocabulary = vocabulary
        self.normalize = normalize
        self.sample_rate = checkpoint.sample_rate

    def forward(self, source: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns logits (batch, frames, symbols), and the frames of each clip (batch,).

        `source` (batch, samples) is audio at `sample_rate`, as decoded. `padding_mask` has the
        same shape and is True after each clip's end.
        """
        if source.ndim != 2 or not source.is_floating_point():
            raise InputError(
                f"source must be floating-point audio of shape (batch, samples), "
                f"not {source.dtype} of shape {tuple(source.shape)}."
            )
        if source.shape[1] < self._architecture.receptive_field:
            raise InputError(
                f"source has {source.shape[1]} samples a clip, and one frame needs "
                f"{self._architecture.receptive_field}. Pad the batch, or leave such clips out."
            )
        if padding_mask is not None and (
            padding_mask.shape != source.shape or padding_mask.dtype != torch.bool
        ):
            raise InputError(
                f"padding_mask must be bool of shape {tuple(source.shape)}, True on padding, "
                f"not {padding_mask.dtype} of shape {tuple(padding_mask.shape)}."
            )
        if self.normalize:
            source = _standardised(source, padding_mask)
        return self.w2v_encoder.on_padded(source, padding_mask)

    def save(self, path: str | Path) -> None:
        """Writes a file that every `w2v` command and `model.w2v_path` take."""
        saved = self.w2v_encoder.state_dict()
        if any(value.numel() == 0 for value in saved.values()):
            raise InputError(
                f"{path}: the weights are sharded. Save inside "
                "`with deepspeed.zero.GatheredParameters(model.parameters())`."
            )
        weights = checked_weights(saved, self._architecture, len(self.vocabulary), path)
        header = make_header(
            self._architecture, self.vocabulary, self.normalize, self.sample_rate, *self._adapters
        )
        named = {PREFIX + name: value for name, value in weights.items()}
        write_state({HEADER: header, "model": named}, path)


def _standardised(source: Tensor, padding_mask: Tensor | None) -> Tensor:
    """Scales each clip's own samples to zero mean and unit variance, as fairseq's datasets do."""
    source = source.float()
    padding = torch.zeros_like(source, dtype=torch.bool) if padding_mask is None else padding_mask
    count = (~padding).sum(1, keepdim=True).clamp(min=1)
    mean = source.masked_fill(padding, 0).sum(1, keepdim=True) / count
    centred = (source - mean).masked_fill(padding, 0)
    return centred * torch.rsqrt(centred.square().sum(1, keepdim=True) / count + 1e-5)


# Changes before fine-tuning


@dataclass(frozen=True, kw_only=True)
class Changes:
    """Fewer layers, or new adapters, for a model to fine-tune. Each field is a `model.` option."""

    keep_layers: int | None = None
    add_adapter: bool | None = None
    new_adapters: bool = False
    language: str | None = None  # whose adapters to load, or the name of the new ones

    def given(self) -> dict[str, object]:
        """Returns the options that are set."""
        usual = asdict(Changes())
        return {key: value for key, value in asdict(self).items() if value is not usual[key]}

    def load(self, source: str, blank: str | None) -> Checkpoint:
        """Loads the model for `apply`."""
        language = None if self.new_adapters else self.language
        return load_checkpoint(source, blank, language, shared=self.new_adapters)

    def apply(self, model: Checkpoint, where: object) -> Checkpoint:
        """Returns the changed model. New weights are left out, for `build_network` to draw."""
        if self.new_adapters:
            model = _with_new_bottlenecks(model, self.language, where)
        model = with_base(model)
        if self.add_adapter is not None:
            model = _with_adapter(model, self.add_adapter, where)
        if self.keep_layers is not None:
            model = _with_lowest_layers(model, self.keep_layers, where)
        return model


def _with_lowest_layers(model: Checkpoint, count: int, where: object) -> Checkpoint:
    layers = model.architecture.layers
    if not 1 <= count <= layers:
        raise InputError(
            f"model.keep_layers={count}, but {where} has {layers} layers. Give 1 to {layers}."
        )
    if count < layers and not model.architecture.can_drop_layers:
        raise InputError(
            f"model.keep_layers does not suit {where}, whose middle layer has a task of its own. "
            "To train fewer layers, set model.freeze_layers."
        )
    above = tuple(f"w2v_model.encoder.layers.{n}." for n in range(count, layers))
    logger.info(f"{where}: model.keep_layers={count} keeps {count} of its {layers} layers")
    weights = {name: x for name, x in model.weights.items() if not name.startswith(above)}
    return replace(model, architecture=replace(model.architecture, layers=count), weights=weights)


def _with_adapter(model: Checkpoint, wanted: bool, where: object) -> Checkpoint:
    sizes = model.architecture
    if not isinstance(sizes, BertArchitecture):
        if wanted:
            raise InputError(
                f"model.add_adapter is for w2v-BERT, and {where} is "
                f"{FAMILIES[sizes.family].title}. Leave it out; for bottleneck adapters, set "
                "model.new_adapters=true."
            )
        return model
    if wanted == bool(sizes.adapter_layers):
        return model
    if wanted:
        logger.info("A new adapter halves the frame rate, and starts from the seed.")
    reason = "model.add_adapter=false"
    weights = drop_weights(model.weights, lambda x: x.startswith(OUTPUT_ADAPTER), reason, where)
    return replace(model, architecture=replace(sizes, adapter_layers=int(wanted)), weights=weights)


def _with_new_bottlenecks(model: Checkpoint, language: str | None, where: object) -> Checkpoint:
    sizes, model = model.architecture, replace(model, language=language and check_code(language))
    if isinstance(sizes, MmsArchitecture):
        reason = "model.new_adapters=true starts a language anew"
        weights = drop_weights(model.weights, is_language_weight, reason, where)
        return replace(model, weights=weights, vocabulary=None, base=None)
    try:
        if type(sizes) is not Wav2VecArchitecture:
            title = FAMILIES[sizes.family].title
            raise InputError(f"transformers has no such adapters for {title}")
        adapted = MmsArchitecture(**asdict(sizes))
    except InputError as error:
        raise InputError(
            f"model.new_adapters does not suit {where}: {error}. To train fewer weights, set "
            "model.freeze_layers."
        ) from None
    logger.info("New adapters follow each layer, and start as the identity.")
    return replace(model, architecture=adapted)
