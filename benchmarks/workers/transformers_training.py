"""Fine-tunes with transformers at its best: length-sorted batches, its default sdpa, fused AdamW.

A bare loop, so `Trainer`'s bookkeeping is not charged to it. Base models get no attention mask, as
its documentation advises. Filterbanks are computed only once, as in its tutorial.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoFeatureExtractor, AutoModelForCTC, AutoTokenizer

from benchmarks.speech import RATE, sorted_batches
from w2v_plugin.backends import Backend, open_backend
from w2v_plugin.corpus.split import load_split
from w2v_plugin.host import map_ahead
from w2v_plugin.text.labels import read_dictionary

_NAMES = {
    "mask_prob": "mask_time_prob",
    "mask_length": "mask_time_length",
    "mask_channel_prob": "mask_feature_prob",
    "mask_channel_length": "mask_feature_length",
    "dropout": "hidden_dropout",
    "conv_dropout": "conformer_conv_dropout",
}


def _load(model: str, symbols: int, regularisation: dict[str, float]) -> Any:
    network = AutoModelForCTC.from_pretrained(
        model,
        ctc_loss_reduction="sum",
        pad_token_id=0,
        feat_proj_dropout=0.0,
        **{_NAMES.get(name, name): value for name, value in regularisation.items()},
    )
    # A new output layer, as the others have. A published model may lack the mask embedding.
    network.config.vocab_size = symbols
    network.lm_head = torch.nn.Linear(network.config.hidden_size, symbols)
    torch.nn.init.uniform_(network.base_model.masked_spec_embed)
    if network.main_input_name == "input_values":
        network.freeze_feature_encoder()
    return network.train()


def _load_with_pieces(model: str) -> Any:
    """Keeps the model's own output layer, and switches its dropout off."""
    config = AutoConfig.from_pretrained(model, ctc_loss_reduction="sum")
    sizes = config.encoder_config
    sizes.update({name: 0.0 for name in sizes.to_dict() if "drop" in name})
    return AutoModelForCTC.from_pretrained(model, config=config, dtype=torch.float32).train()


class Loop:
    def __init__(
        self,
        model: str,
        data: Path,
        backend: Backend,
        dtype: torch.dtype,
        regularisation: dict[str, float],
    ) -> None:
        torch.manual_seed(1)
        np.random.seed(1)
        self.backend, self.dtype = backend, dtype
        vocabulary = read_dictionary(data / "dict.ltr.txt")
        self.split = load_split(data, "train", "ltr", vocabulary)
        self.extractor = AutoFeatureExtractor.from_pretrained(model)
        if hasattr(AutoConfig.from_pretrained(model), "encoder_config"):
            network, tokenizer = _load_with_pieces(model), AutoTokenizer.from_pretrained(model)
            self.labels = lambda clip: tokenizer.encode(vocabulary.text(self.split.labels(clip)))
        else:
            network, self.labels = _load(model, len(vocabulary), regularisation), self.split.labels
        self.network = network.to(backend.device)
        self.filterbanks: dict[tuple[int, ...], Any] = {}
        weights = [weight for weight in self.network.parameters() if weight.requires_grad]
        fused = not backend.compiles_shapes
        self.optimizer = torch.optim.AdamW(weights, 3e-7, (0.9, 0.98), weight_decay=0, fused=fused)

    def _load(self, clips: list[int]) -> dict[str, torch.Tensor]:
        split = self.split
        if (inputs := self.filterbanks.get(tuple(clips))) is None:
            waves = [soundfile.read(split.location(clip), dtype="float32")[0] for clip in clips]
            inputs = self.extractor(waves, sampling_rate=RATE, padding=True, return_tensors="pt")
            if "input_features" in inputs:
                self.filterbanks[tuple(clips)] = inputs
        labels = [torch.tensor(self.labels(clip), dtype=torch.long) for clip in clips]
        batch = {**inputs, "labels": pad_sequence(labels, batch_first=True, padding_value=-100)}
        return {name: self.backend.upload(tensor) for name, tensor in batch.items()}

    def epoch(self, max_tokens: int) -> Iterator[tuple[list[int], torch.Tensor]]:
        """Each update's clips and loss. An accelerator's batches are loaded ahead, as ours are."""
        batches = sorted_batches(self.split.samples, max_tokens)
        batches = [batches[index] for index in np.random.permutation(len(batches))]
        loaded = map_ahead(self._load, batches, 0 if self.backend.is_host else 6)
        for clips, batch in zip(batches, loaded, strict=True):
            with self.backend.autocast(self.dtype):
                loss = self.network(**batch).loss
            (loss / len(clips)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.backend.finish_step()
            yield clips, loss.detach()


def measure(
    model: str,
    data: str,
    device: str,
    bf16: bool,
    max_tokens: int,
    epochs: int,
    regularisation: dict[str, float],
) -> dict[str, Any]:
    backend, dtype = open_backend(device), torch.bfloat16 if bf16 else torch.float32
    loop, results = Loop(model, Path(data), backend, dtype, regularisation), []
    for _ in range(epochs):
        start, clips = time.perf_counter(), len(loop.split)
        losses = [loss for _, loss in loop.epoch(max_tokens)]
        backend.wait()
        seconds = time.perf_counter() - start
        loss = float(sum(losses)) / clips / np.log(2)  # fairseq logs bits a clip
        results.append({"seconds": seconds, "updates": len(losses), "clips": clips, "loss": loss})
    return {"epochs": results}
