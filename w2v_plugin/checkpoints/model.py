"""The model for people who write their own training loop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from w2v_plugin.checkpoints.checkpoint import (
    Checkpoint,
    checked_weights,
    normalizes,
    require_vocabulary,
)
from w2v_plugin.checkpoints.languages import with_base
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.checkpoints.native import HEADER, PREFIX, make_header, write_state
from w2v_plugin.checkpoints.network import build_network
from w2v_plugin.errors import InputError
from w2v_plugin.nn.regularisation import Regularisation
from w2v_plugin.nn.transforms import checkpoint_layers
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, Vocabulary, choose_post_process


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
        """Logits (batch, frames, symbols), and the number of frames of each clip (batch,).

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
        """Write a file that every `w2v` command and `model.w2v_path` take."""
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


def load_model(
    source: str | Path,
    symbols: Sequence[str] | None = None,
    regularisation: Regularisation | None = None,
    *,
    blank: str | int | None = None,
    language: str | None = None,
) -> CtcModel:
    """Any supported checkpoint as an `nn.Module` on the CPU, in evaluation mode.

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


def _standardised(source: Tensor, padding_mask: Tensor | None) -> Tensor:
    """Zero mean and unit variance over each clip's own samples, as fairseq's datasets give."""
    source = source.float()
    padding = torch.zeros_like(source, dtype=torch.bool) if padding_mask is None else padding_mask
    count = (~padding).sum(1, keepdim=True).clamp(min=1)
    mean = source.masked_fill(padding, 0).sum(1, keepdim=True) / count
    centred = (source - mean).masked_fill(padding, 0)
    return centred * torch.rsqrt(centred.square().sum(1, keepdim=True) / count + 1e-5)
