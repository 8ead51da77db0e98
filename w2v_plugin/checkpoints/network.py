"""Puts a checkpoint's weights into a network, possibly for another alphabet."""

from __future__ import annotations

import contextlib
import logging
import unicodedata

from w2v_plugin.checkpoints.checkpoint import (
    MASK_EMBEDDING,
    OUTPUT_LAYER,
    Checkpoint,
    SkipInitialisation,
    require_vocabulary,
)
from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.nn.regularisation import Regularisation
from w2v_plugin.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_LISTED = 20


def build_network(
    checkpoint: Checkpoint,
    vocabulary: Vocabulary | None = None,
    regularisation: Regularisation | None = None,
) -> CtcNetwork:
    """A network with the checkpoint's weights. What the checkpoint lacks comes from the seed."""
    if vocabulary is None:
        vocabulary = require_vocabulary(checkpoint, "the checkpoint")
    as_it_is = vocabulary == checkpoint.vocabulary and regularisation is None
    with SkipInitialisation() if as_it_is else contextlib.nullcontext():
        network = CtcNetwork(checkpoint.architecture, len(vocabulary), regularisation)
    initial = network.state_dict()
    weights = {**initial, **checkpoint.weights}
    if MASK_EMBEDDING not in checkpoint.weights and regularisation is not None:
        logger.info("The checkpoint has no mask embedding, so that starts from the seed.")
    if vocabulary != checkpoint.vocabulary:
        rows = shared_rows(checkpoint.vocabulary, vocabulary) if checkpoint.vocabulary else {}
        for name in OUTPUT_LAYER:
            weights[name] = initial[name].clone()
            if rows:
                weights[name][list(rows)] = checkpoint.weights[name][list(rows.values())]
        logger.info(_describe(checkpoint, vocabulary, rows))
    network.load_state_dict(weights)
    return network


def shared_rows(old: Vocabulary, new: Vocabulary) -> dict[int, int]:
    """For each output of `new` that `old` also has, its row in `old`."""
    others = [(symbol, row) for row, symbol in enumerate(old.symbols) if row != old.blank]
    exact = dict(others)  # of a symbol that is there twice, labels mean the later
    folded = {_fold(symbol): row for symbol, row in reversed(others)}
    rows = {new.blank: old.blank}
    for index, symbol in enumerate(new.symbols):
        if index == new.blank:
            continue
        if symbol == old.symbols[old.blank] and not new.is_spoken(index):
            # fairseq's blank is <s> and transformers' is <pad>: the two trade places.
            symbol = new.symbols[new.blank]
        if (row := exact.get(symbol, folded.get(_fold(symbol)))) is not None:
            rows[index] = row
    return rows


def _fold(symbol: str) -> str:
    return unicodedata.normalize("NFC", symbol).casefold()


def _describe(checkpoint: Checkpoint, vocabulary: Vocabulary, rows: dict[int, int]) -> str:
    if not rows:
        known = OUTPUT_LAYER[0] not in checkpoint.weights
        cause = "has no output layer" if known else "does not name its outputs"
        return f"The checkpoint {cause}, so all {len(vocabulary)} outputs start from the seed."
    fresh = [symbol for index, symbol in enumerate(vocabulary.symbols) if index not in rows]
    text = f"{len(rows)} of {len(vocabulary)} outputs keep the checkpoint's weights."
    if unused := len(checkpoint.weights[OUTPUT_LAYER[0]]) - len(set(rows.values())):
        text += f" Its other {unused:,} are dropped."
    if fresh:
        more = f" and {len(fresh) - _LISTED} more" if len(fresh) > _LISTED else ""
        text += f" These start from the seed: {' '.join(fresh[:_LISTED])}{more}"
    return text
