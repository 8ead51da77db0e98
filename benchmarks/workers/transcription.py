"""From the files of a folder to their texts."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import soundfile
import torch

from benchmarks.speech import RATE, sorted_batches
from w2v_plugin.backends import open_backend
from w2v_plugin.doctor.speed import timed

Transcriber = Callable[[list[Path]], list[str]]


def _ours(model: str, device: str, bf16: bool | None) -> Transcriber:
    from w2v_plugin.decode.recognizer import Recognizer

    device = "cuda:0" if device == "cuda" else device  # one GPU, as the peers have
    recognizer = Recognizer.load(model, device=device, bf16=bf16)
    return lambda paths: [transcript.text for transcript in recognizer.transcribe(paths)]


def _transformers(
    model: str, device: str, bf16: bool, attention: str, max_tokens: int
) -> Transcriber:
    """With `max_tokens` at 0, one clip at a time."""
    from transformers import AutoModelForCTC, AutoProcessor

    backend = open_backend(device)
    place, dtype = backend.device, torch.float32
    if bf16:  # fp16 on a GPU that only emulates bf16, as ours has
        dtype = next(iter(backend.native_types()), torch.bfloat16)
    processor = AutoProcessor.from_pretrained(model)
    network = AutoModelForCTC.from_pretrained(model, attn_implementation=attention).to(place).eval()

    def transcribe(paths: list[Path]) -> list[str]:
        waves = [soundfile.read(path, dtype="float32")[0] for path in paths]
        texts = [""] * len(paths)
        # One autocast for all clips, so that the weights are cast once.
        with torch.no_grad(), backend.autocast(dtype):
            for clips in sorted_batches([len(wave) for wave in waves], max_tokens):
                audio = [waves[clip] for clip in clips]
                inputs = processor(
                    audio=audio, sampling_rate=RATE, padding=True, return_tensors="pt"
                )
                best = network(**inputs.to(place)).logits.argmax(-1).cpu()
                for clip, text in zip(clips, processor.batch_decode(best), strict=True):
                    texts[clip] = " ".join(text.split())
        return texts

    return transcribe


def measure(
    folder: str, peer: dict[str, Any] | None, repeats: int, **common: Any
) -> dict[str, Any]:
    """Times the folder's files, `repeats` times over, after a warm-up on one."""
    paths = sorted(Path(folder).glob("*.wav"))
    transcribe = _transformers(**common, **peer) if peer else _ours(**common)
    warm_up = timed(lambda: transcribe(paths[:1]))
    start = time.perf_counter()
    texts = transcribe(paths * repeats)[: len(paths)]
    return {"seconds": time.perf_counter() - start, "warm_up": warm_up, "texts": texts}
