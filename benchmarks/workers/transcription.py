"""From the files of a folder to their texts."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch

from benchmarks.speech import RATE, sorted_batches
from examples.onnx_transcribe import read_spellings
from w2v_plugin.backends import open_backend
from w2v_plugin.doctor.speed import timed

Transcriber = Callable[[list[Path]], list[str]]
_CHUNK = 30 * RATE


def _ours(model: str, device: str, bf16: bool | None) -> Transcriber:
    from w2v_plugin.decode.recognizer import Recognizer

    device = "cuda:0" if device == "cuda" else device  # one GPU, as the peers have
    recognizer = Recognizer.load(model, device=device, bf16=bf16)
    return lambda paths: [transcript.text for transcript in recognizer.transcribe(paths)]


def _onnx(model: str, export: str, **_: Any) -> Transcriber:
    """One clip at a time, and a long recording in our windows."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read as the library loads
    import onnxruntime

    from w2v_plugin.checkpoints.load import read_architecture
    from w2v_plugin.decode.windows import Emissions, cut, join

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(Path(export, "model.onnx"), options)
    sizes, spellings = read_architecture(model), read_spellings(Path(export, "vocab.json"))

    def transcribe(path: Path) -> str:
        windows = list(cut([soundfile.read(path, dtype="float32")[0]], sizes))
        paths = (session.run(None, {"audio": x.audio[None]})[0][0].argmax(-1) for x in windows)
        best = join([Emissions(x, x, None) for x in paths], [x.start for x in windows]).best
        return b"".join(spellings[x] for x, _ in groupby(best.tolist())).decode(errors="replace")

    return lambda paths: list(map(transcribe, paths))


def _generate(model: str, device: str, bf16: bool, max_tokens: int) -> Transcriber:
    """As the cards of Parakeet and Granite show, with weights in bf16 and in sorted batches.

    A long recording is cut into chunks with no overlap, which is quickest.
    """
    from transformers import AutoModelForCTC, AutoProcessor

    place, dtype = open_backend(device).device, torch.bfloat16 if bf16 else torch.float32
    processor = AutoProcessor.from_pretrained(model)
    network = AutoModelForCTC.from_pretrained(model, dtype=dtype).to(place)

    def transcribe(paths: list[Path]) -> list[str]:
        waves = [soundfile.read(path, dtype="float32")[0] for path in paths]
        parts = [np.array_split(wave, math.ceil(len(wave) / _CHUNK)) for wave in waves]
        chunks, texts = [chunk for own in parts for chunk in own], {}
        for batch in sorted_batches([len(chunk) for chunk in chunks], max_tokens):
            inputs = processor([chunks[n] for n in batch], sampling_rate=RATE).to(place, dtype)
            found = processor.batch_decode(network.generate(**inputs), skip_special_tokens=True)
            texts.update(zip(batch, found, strict=True))
        ordered = (texts[n] for n in sorted(texts))
        return [" ".join(islice(ordered, len(own))) for own in parts]

    return transcribe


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
    folder: str, peer: dict[str, Any] | None, repeats: int, first: str = "", **common: Any
) -> dict[str, Any]:
    """Times the folder's files, `repeats` times over, after a warm-up on one, or on `first`."""
    paths = sorted(Path(folder).glob("*.wav"))
    ways = {"logits": _transformers, "generate": _generate, "onnx": _onnx}
    transcribe = ways[peer.pop("way", "logits")](**common, **peer) if peer else _ours(**common)
    warm_up = timed(lambda: transcribe([Path(first) if first else paths[0]]))
    start = time.perf_counter()
    texts = transcribe(paths * repeats)[: len(paths)]
    return {"seconds": time.perf_counter() - start, "warm_up": warm_up, "texts": texts}
