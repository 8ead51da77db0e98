"""The ONNX exports beside transformers and our PyTorch, on the CPU with the same threads.

Each contender goes from samples to text. Some English prompts are timed in interleaved rounds,
which give the ratios. transformers runs them both singly and in sorted, padded batches, and the
faster way stands for it. One pass over all the prompts then gives the error rates.
"""

from __future__ import annotations

import argparse
import operator
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jiwer
import numpy as np
import torch

from benchmarks.accuracy.english import english_prompts, w2v
from benchmarks.speech import RATE
from benchmarks.summary import Spread, ratio, spread, table
from w2v_plugin.audio.reading import read_audio
from w2v_plugin.decode.recognizer import Recognizer

Transcriber = Callable[[list[np.ndarray]], list[str]]

_ROUNDS = 3
_TIMED = 5  # batches
_BATCH = 8  # clips at most
_PADDING = 1.2  # a batch's longest clip over its shortest, at most
_PRECISIONS = {"transformers, fp32": torch.float32, "transformers, bf16": torch.bfloat16}


def onnx(args: argparse.Namespace) -> None:
    """Speed, size and error rates of the ONNX exports, beside transformers and PyTorch."""
    prompts = english_prompts(args)
    clips, references = [read_audio(str(x), RATE) for x, _ in prompts], [x for _, x in prompts]
    contenders: dict[str, Transcriber] = {}
    sizes: dict[str, int] = {}
    for name, dtype in _PRECISIONS.items():
        ways, size = _transformers(args.model, dtype)
        for way, transcribe in ways.items():
            contenders[f"{name}, {way}"], sizes[f"{name}, {way}"] = transcribe, size
    contenders["PyTorch, fp32"] = _ours(args.model, bf16=False)
    with tempfile.TemporaryDirectory(dir=args.out) as scratch:
        for name, options in (("ONNX, fp32", ()), ("ONNX, int8", ("--int8",))):
            folder = Path(scratch, name)
            w2v(args.out / "export.log", "export", args.model, folder, "--to", "onnx", *options)
            contenders[name] = _ours(folder)
            sizes[name] = sum(file.stat().st_size for file in folder.iterdir())
        speeds = _speeds(contenders, _sample(clips))
        rivals = [
            max((way for way in speeds if way.startswith(name)), key=speeds.__getitem__)
            for name in _PRECISIONS
        ]
        ours = [name for name in contenders if not name.startswith("transformers")]
        passes = {name: _timed(contenders[name], clips) for name in (*rivals, *ours)}

    def row(name: str) -> list[str]:
        cells = [name, f"{sizes[name] / 1e6:.0f}" if name in sizes else "", f"{speeds[name]:.1f}"]
        cells += [ratio(speeds, name, rival) for rival in rivals]
        if name in passes:
            own, speed = passes[name]
            same = sum(map(operator.eq, own, passes["PyTorch, fp32"][0]))
            cells += [f"{speed:.1f}", f"{same} of {len(own)}"]
            cells += [f"{100 * rate(references, own):.2f}" for rate in (jiwer.wer, jiwer.cer)]
        return cells

    header = [f"Threads: {torch.get_num_threads()}", "MB", "Audio s/s", "Over fp32", "Over bf16"]
    header += ["Audio s/s, all prompts", "PyTorch's text", "WER", "CER"]
    print(table(header, map(row, contenders)))


def _sample(clips: list[np.ndarray]) -> list[np.ndarray]:
    """Returns whole batches from short clips to long, so that batching pays as it does on all."""
    batches = _batches(list(map(len, clips)), _BATCH)
    chosen = {len(batches) * (2 * n + 1) // (2 * _TIMED) for n in range(_TIMED)}
    return [clips[index] for number in sorted(chosen) for index in batches[number]]


def _timed(transcribe: Transcriber, clips: list[np.ndarray]) -> tuple[list[str], float]:
    """Returns the texts, and the seconds of audio transcribed in a second."""
    began = time.perf_counter()
    return transcribe(clips), sum(map(len, clips)) / RATE / (time.perf_counter() - began)


def _speeds(contenders: dict[str, Transcriber], clips: list[np.ndarray]) -> dict[str, Spread]:
    """Returns each contender's seconds of audio a second, after one clip to warm it up."""
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    for transcribe in contenders.values():
        transcribe(clips[-1:])
    for name in [*contenders] * _ROUNDS:
        speeds[name].append(_timed(contenders[name], clips)[1])
    return {name: spread(own) for name, own in speeds.items()}


def _ours(model: str | Path, **options: Any) -> Transcriber:
    recognizer = Recognizer.load(model, device="cpu", **options)
    return lambda clips: [transcript.text for transcript in recognizer.transcribe(clips, RATE)]


def _transformers(name: str, dtype: torch.dtype) -> tuple[dict[str, Transcriber], int]:
    """Returns transformers' ways to transcribe in that precision, and its weights' bytes."""
    from transformers import AutoModelForCTC, AutoProcessor

    processor = AutoProcessor.from_pretrained(name)
    model = AutoModelForCTC.from_pretrained(name, dtype=dtype).eval()

    @torch.inference_mode()
    def transcribe(clips: list[np.ndarray], most: int) -> list[str]:
        texts: dict[int, str] = {}
        for batch in _batches(list(map(len, clips)), most):
            audio = [clips[index] for index in batch]
            inputs = processor(audio, sampling_rate=RATE, padding=True, return_tensors="pt")
            best = model(**inputs.to(dtype)).logits.argmax(-1)
            texts.update(zip(batch, processor.batch_decode(best), strict=True))
        return [" ".join(texts[index].split()) for index in range(len(clips))]

    ways: dict[str, Transcriber] = {
        "single": lambda clips: transcribe(clips, 1),
        "batched": lambda clips: transcribe(clips, _BATCH),
    }
    return ways, sum(weight.nbytes for weight in model.parameters())


def _batches(lengths: list[int], most: int) -> list[list[int]]:
    """Groups the indices of clips of similar length."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        last = batches[-1] if batches else []
        if 0 < len(last) < most and lengths[index] <= _PADDING * lengths[last[0]]:
            last.append(index)
        else:
            batches.append([index])
    return batches
