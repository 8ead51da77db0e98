"""Finds which output of a transformers model is the CTC blank.

transformers' blank is the padding token, and fairseq's is `<s>`, its first symbol. A model that was
converted from fairseq and one that was trained in transformers with the same alphabet have the same
config files, so only the weights tell them apart.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from w2v_plugin.checkpoints.checkpoint import Checkpoint
from w2v_plugin.checkpoints.network import build_network
from w2v_plugin.errors import InputError
from w2v_plugin.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_PROBE_FRAMES = 100
_CLEARLY = 10  # times as probable


def named_blank(wanted: str | int, tokens: Sequence[str], where: object) -> int:
    """The output that the user named, by its number or its token."""
    text = str(wanted)
    if text.isdecimal() and int(text) < len(tokens):
        return int(text)
    if text in tokens:
        return tokens.index(text)
    raise InputError(
        f"{where}: the blank {text!r} is none of its outputs. Give a number from 0 to "
        f"{len(tokens) - 1}, or a token such as {tokens[0]!r}."
    )


def find_blank(
    model: Checkpoint, tokens: Sequence[str], candidates: Sequence[int], where: object
) -> int:
    """The first candidate, unless the model clearly prefers another.

    No label holds a special token, so a trained model gives weight only to the one that is blank.
    """
    stated, *others = dict.fromkeys(candidates)
    if not others:
        return stated
    shares = _shares(replace(model, vocabulary=Vocabulary(tuple(tokens))))
    rival = max(others, key=shares.__getitem__)
    blank = rival if shares[rival] > max(_CLEARLY * shares[stated], 1 / len(tokens)) else stated
    logger.log(
        logging.INFO if blank == stated else logging.WARNING,
        "%s: the blank is output %d, %s. Without speech the model gives its padding token %s "
        "%.1f%% and %s %.1f%%. To choose another, give its number as model.blank or --blank.",
        *(where, blank, tokens[blank], tokens[stated], 100 * shares[stated]),
        *(tokens[rival], 100 * shares[rival]),
    )
    return blank


@torch.no_grad()
def _shares(model: Checkpoint) -> list[float]:
    """Each output's mean probability on bursts of noise."""
    sizes = model.architecture
    with torch.random.fork_rng([]):  # building draws from the run's seed
        network = build_network(model).eval()
    samples = sizes.receptive_field + (_PROBE_FRAMES - 1) * sizes.hop
    noise = torch.randn(samples, generator=torch.Generator().manual_seed(0))
    loudness = torch.linspace(0, 4 * torch.pi, samples).sin().clamp(min=0.01)
    logits, _ = network.on_padded((noise * loudness)[None], None)
    return logits[0].softmax(-1).mean(0).tolist()
