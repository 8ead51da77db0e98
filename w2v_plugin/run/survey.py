"""Measures what a plan rests on: how well the model does already, and how fast the device is.

As a program, it prints the speed of the device that its argument names.
"""

from __future__ import annotations

import json
import logging
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from w2v_plugin.backends import open_backend
from w2v_plugin.checkpoints import Checkpoint
from w2v_plugin.corpus.split import Split
from w2v_plugin.decode.recognizer import Recognizer
from w2v_plugin.decode.scoring import character_errors, total, word_errors
from w2v_plugin.decode.text_style import TextStyle
from w2v_plugin.errors import InputError
from w2v_plugin.text.vocabulary import join_symbols, post_process_of_labels

_LONGEST_CLIP = 12  # seconds
_INPUTS, _OUTPUTS = 768, 3072  # of the product that is timed
_TIMED_SECONDS = 0.25


class Skill(NamedTuple):
    """A model's error rates on some clips, in per cent."""

    wer: float
    cer: float


class Speed(NamedTuple):
    """One device's rate in a large product, in the type that training would use."""

    flops: float
    is_host: bool
    device: str


def skill_of(model: Checkpoint, splits: Sequence[Split], seconds: float) -> Skill | None:
    """Transcribes so many seconds of clips on the CPU. Returns None if nothing can be scored."""
    if model.vocabulary is None or model.subclass:
        return None
    rate, references = model.sample_rate, []
    clips: list[np.ndarray] = []
    places = [(split, row) for split in splits for row in range(len(split))]
    shortest = min((int(split.samples.min()) for split in splits), default=0)
    longest = max(_LONGEST_CLIP * rate, 2 * shortest)
    for place in np.random.default_rng(0).permutation(len(places)):
        split, row = places[place]
        if sum(map(len, clips)) >= seconds * rate:
            break
        if split.samples[row] > longest or not split.symbols(row):
            continue
        audio = split.audio_or_silence(row)
        if row not in split.unreadable:
            kind = post_process_of_labels(split.alphabet, split.label_kind, model.vocabulary)
            references.append(join_symbols(split.symbols(row), kind))
            clips.append(audio)
    if not any(references):
        return None
    normalize = (
        model.architecture.usually_normalizes if model.normalize is None else model.normalize
    )
    backend = open_backend("cpu")
    half = bool(backend.native_types())
    recognizer = Recognizer(replace(model, normalize=normalize), [backend], half, None)
    texts = [x.text for x in recognizer.transcribe(clips, rate)]
    style = TextStyle(references) if model.vocabulary.tokenizer else str
    references, texts = ([style(x).casefold() for x in some] for some in (references, texts))
    counts = (total(map(count, references, texts)) for count in (word_errors, character_errors))
    return Skill(*(errors.percent for errors in counts))


def speed_of(device: str) -> Speed:
    """Times a recipe's device. An accelerator gets a process of its own, which then frees it."""
    if device == "cpu":
        return _time_products("cpu")
    command = [sys.executable, "-m", __name__, "xla" if device == "tpu" else "auto"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise InputError(f"The {device.upper()} could not be timed: {cause}")
    return Speed(*json.loads(result.stdout.strip().rpartition("\n")[2]))


@torch.no_grad()
def _time_products(name: str) -> Speed:
    backend = open_backend(name)
    dtype, _ = backend.choose_precision(torch.bfloat16)
    rows = 512 if backend.is_host else 8192
    x, weight = (torch.randn(n, _INPUTS).to(backend.device, dtype) for n in (rows, _OUTPUTS))
    times: list[float] = []
    while len(times) < 3 or sum(times[2:]) < _TIMED_SECONDS:  # the first calls compile
        start = time.perf_counter()
        _product = backend.kernels.linear(x, weight, None)  # XLA computes what is referred to
        backend.wait()
        times.append(time.perf_counter() - start)
    flops = 2 * rows * _INPUTS * _OUTPUTS / float(np.median(times[2:]))
    return Speed(flops, backend.is_host, backend.describe())


if __name__ == "__main__":
    logging.disable()
    try:
        print(json.dumps(_time_products(sys.argv[1])))
    except InputError as error:
        sys.exit(str(error))
