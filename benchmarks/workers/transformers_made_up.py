"""`transformers_training`'s loop on a `Trial`'s clips, with a random base model."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
from transformers import Wav2Vec2Config, Wav2Vec2FeatureExtractor, Wav2Vec2ForCTC
from transformers.utils import logging

from benchmarks.workers.transformers_training import Loop
from w2v_plugin.backends import open_backend
from w2v_plugin.doctor.speed import REGULARISATION
from w2v_plugin.doctor.timing import Stopwatch
from w2v_plugin.encoders.architecture import Wav2VecArchitecture

_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def measure(
    folder: str, device: str, seconds: float, precision: str, max_tokens: int
) -> dict[str, Any]:
    logging.disable_progress_bar()
    model, backend = Path(folder, "transformers"), open_backend(device)
    Wav2Vec2ForCTC(Wav2Vec2Config()).save_pretrained(model)
    Wav2Vec2FeatureExtractor().save_pretrained(model)
    loop = Loop(str(model), Path(folder, "data"), backend, _TYPES[precision], REGULARISATION)
    clock = Stopwatch(backend, Wav2VecArchitecture(), seconds, backend.wait)
    while True:
        for clips, loss in loop.epoch(max_tokens):
            sizes = loop.split.samples[clips].tolist()
            if timing := clock.count(sizes, (len(sizes), max(sizes))):
                if not math.isfinite(loss):
                    raise FloatingPointError(f"the loss is {loss}")
                return timing._asdict()
