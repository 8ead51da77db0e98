"""Fine-tunes for a given time as Hugging Face's tutorial for the base model does, and saves.

The settings are those of "Fine-Tune Wav2Vec2 for English ASR" (von Platen, 2021), whose schedule is
scaled to the time. Three departures favour it on a CPU, where its own settings would make a few
dozen updates with a new output layer: batches have 8 clips and not 32, letters that the model knows
keep their outputs, and a bare loop with fused AdamW neither validates nor recomputes activations.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCTC, AutoProcessor, Wav2Vec2CTCTokenizer
from transformers.trainer_pt_utils import LengthGroupedSampler

from benchmarks.speech import RATE
from w2v_plugin.backends import open_backend
from w2v_plugin.corpus.split import load_split

_CLIPS, _PEAK, _DECAY, _CLIP_NORM = 8, 1e-4, 0.005, 1.0
_WARM_SHARE = 1000 / 4350  # of its updates
_SAVING_SECONDS = 2.0


def _load(model: str, symbols: list[str], old: dict[str, int]) -> Any:
    network = AutoModelForCTC.from_pretrained(model, ctc_loss_reduction="mean", pad_token_id=0)
    head = torch.nn.Linear(network.config.hidden_size, len(symbols))
    rows = {symbol.lower(): row for symbol, row in old.items()}
    with torch.no_grad():
        for place, symbol in enumerate(symbols):
            if (row := rows.get(symbol)) is not None:
                head.weight[place] = network.lm_head.weight[row]
                head.bias[place] = network.lm_head.bias[row]
    network.lm_head, network.config.vocab_size = head, len(symbols)
    torch.nn.init.uniform_(network.base_model.masked_spec_embed)  # the published model lacks it
    network.freeze_feature_encoder()
    return network.train()


def _batches(lengths: list[int]) -> Iterator[list[int]]:
    while True:
        order = list(LengthGroupedSampler(_CLIPS, lengths=lengths))
        yield from (order[first : first + _CLIPS] for first in range(0, len(order), _CLIPS))


def measure(model: str, data: str, out: str, seed: int, deadline: float) -> dict[str, Any]:
    """`deadline` is by `time.time`."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    backend, split = open_backend("cpu"), load_split(data, "train", "ltr", None)
    dtype, _ = backend.choose_precision(torch.bfloat16)
    processor, symbols = (
        AutoProcessor.from_pretrained(model),
        ["<pad>", "<unk>", *sorted(split.alphabet)],
    )
    ids = {symbol: number for number, symbol in enumerate(symbols)}
    network = _load(model, symbols, processor.tokenizer.get_vocab())
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    groups = [
        {"params": [x for x in weights if (x.dim() > 1) == decays], "weight_decay": _DECAY * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    start, updates = time.time(), 0
    for clips in _batches(split.samples.tolist()):
        if (done := (time.time() - start) / (deadline - _SAVING_SECONDS - start)) >= 1:
            break
        for group in optimizer.param_groups:
            group["lr"] = _PEAK * min(done / _WARM_SHARE, (1 - done) / (1 - _WARM_SHARE))
        waves = [soundfile.read(split.location(clip), dtype="float32")[0] for clip in clips]
        inputs = processor.feature_extractor(
            waves, sampling_rate=RATE, padding=True, return_tensors="pt"
        )
        labels = [torch.tensor([ids[x] for x in split.symbols(clip)]) for clip in clips]
        with backend.autocast(dtype):
            loss = network(**inputs, labels=pad_sequence(labels, True, -100)).loss
        loss.backward()
        if torch.nn.utils.clip_grad_norm_(weights, _CLIP_NORM).isfinite():
            optimizer.step()
        optimizer.zero_grad()
        updates += 1
    network.save_pretrained(out)
    processor.feature_extractor.save_pretrained(out)
    (vocabulary := Path(out, "vocab.json")).write_text(json.dumps(ids), "utf-8")
    Wav2Vec2CTCTokenizer(str(vocabulary), bos_token=None, eos_token=None).save_pretrained(out)
    return {"updates": updates}
