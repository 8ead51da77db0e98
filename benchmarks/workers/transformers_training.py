"""Fine-tunes with transformers at its best: length-sorted batches, sdpa and fused AdamW.

A bare loop, so `Trainer`'s bookkeeping is not charged to it. There is no attention mask, as its
documentation advises for base models.
"""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoFeatureExtractor, AutoModelForCTC

from benchmarks.speech import RATE, sorted_batches
from w2v_plugin.backends import open_backend
from w2v_plugin.corpus.dictionary import read_dictionary
from w2v_plugin.corpus.split import load_split

_NAMES = {
    "mask_prob": "mask_time_prob",
    "mask_length": "mask_time_length",
    "mask_channel_prob": "mask_feature_prob",
    "mask_channel_length": "mask_feature_length",
    "dropout": "hidden_dropout",
}


def _load(model: str, symbols: int, regularisation: dict[str, float]) -> Any:
    network = AutoModelForCTC.from_pretrained(
        model,
        attn_implementation="sdpa",
        ctc_loss_reduction="sum",
        pad_token_id=0,
        feat_proj_dropout=0.0,
        **{_NAMES.get(name, name): value for name, value in regularisation.items()},
    )
    # A new output layer, as the others have. A published model may lack the mask embedding.
    network.config.vocab_size = symbols
    network.lm_head = torch.nn.Linear(network.config.hidden_size, symbols)
    torch.nn.init.uniform_(network.base_model.masked_spec_embed)
    network.freeze_feature_encoder()
    return network.train()


def measure(
    model: str,
    data: str,
    device: str,
    bf16: bool,
    max_tokens: int,
    epochs: int,
    regularisation: dict[str, float],
) -> dict[str, Any]:
    torch.manual_seed(1)
    np.random.seed(1)
    backend = open_backend(device)
    place, dtype = backend.device, torch.bfloat16 if bf16 else torch.float32
    vocabulary = read_dictionary(Path(data) / "dict.ltr.txt")
    split = load_split(Path(data), "train", "ltr", vocabulary)
    extractor = AutoFeatureExtractor.from_pretrained(model)
    network = _load(model, len(vocabulary), regularisation).to(place)
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 3e-7, (0.9, 0.98), weight_decay=0, fused=device != "xla")

    def update(clips: list[int]) -> torch.Tensor:
        waves = [soundfile.read(split.location(clip), dtype="float32")[0] for clip in clips]
        inputs = extractor(waves, sampling_rate=RATE, padding=True, return_tensors="pt")
        labels = [torch.tensor(split.labels(clip), dtype=torch.long) for clip in clips]
        targets = pad_sequence(labels, batch_first=True, padding_value=-100)
        with backend.autocast(dtype):
            loss = network(**inputs.to(place), labels=targets.to(place)).loss
        (loss / len(clips)).backward()
        optimizer.step()
        optimizer.zero_grad()
        backend.finish_step()
        return loss.detach()

    batches, results = sorted_batches(split.samples, max_tokens), []
    for _ in range(epochs):
        start = time.perf_counter()
        losses = [update(batches[index]) for index in np.random.permutation(len(batches))]
        backend.wait()
        seconds = time.perf_counter() - start
        loss = float(sum(losses)) / len(split) / np.log(2)  # fairseq logs bits a clip
        results.append(
            {"seconds": seconds, "updates": len(batches), "clips": len(split), "loss": loss}
        )
    return {"epochs": results}
