"""The ONNX exports beside PyTorch.

The 504 English prompts are transcribed one at a time, and one in 8 is timed. On 2 Xeon cores:

                 Audio s/s   Clips with PyTorch's text     WER    CER
    PyTorch            5.7                               14.49   4.32
    ONNX               7.3                         504   14.49   4.32
    ONNX, int8         8.7                         396   14.85   4.51

int8 gains little there: the convolutions stay fp32, and that processor has no VNNI instructions.
"""

from __future__ import annotations

import argparse
import operator
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jiwer
import numpy as np

from benchmarks.accuracy.english import english_prompts, w2v
from benchmarks.speech import RATE
from benchmarks.summary import spread, table
from w2v_plugin.audio.reading import read_audio
from w2v_plugin.decode.recognizer import Recognizer
from w2v_plugin.search.greedy import collapse

_ROUNDS = 3
_TIMED = 8  # one clip in so many


def onnx(args: argparse.Namespace) -> None:
    """Text, size and speed on the English prompts, one clip at a time on the CPU."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read as the library loads
    import onnxruntime

    prompts = english_prompts(args)
    clips, references = [read_audio(str(x), RATE) for x, _ in prompts], [x for _, x in prompts]
    recognizer = Recognizer.load(args.model, device="cpu", bf16=False)
    vocabulary = recognizer.vocabulary

    def served(folder: Path) -> Callable[[np.ndarray], str]:
        session = onnxruntime.InferenceSession(folder / "model.onnx")
        return lambda clip: vocabulary.text(
            collapse(session.run(None, {"audio": clip[None]})[0][0].argmax(1), vocabulary.blank)
        )

    contenders = {"PyTorch": lambda clip: recognizer.transcribe(clip, RATE).text}
    sizes = {"PyTorch": ""}
    with tempfile.TemporaryDirectory(dir=args.out) as scratch:
        for name, options in (("ONNX", ()), ("ONNX, int8", ("--int8",))):
            folder = Path(scratch, name)
            w2v(args.out / "export.log", "export", args.model, folder, "--to", "onnx", *options)
            contenders[name] = served(folder)
            sizes[name] = f"{sum(file.stat().st_size for file in folder.iterdir()) / 1e6:.0f}"
    texts = {name: list(map(transcribe, clips)) for name, transcribe in contenders.items()}
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    for name in [*contenders] * _ROUNDS:
        began = time.perf_counter()
        for clip in clips[::_TIMED]:
            contenders[name](clip)
        speeds[name].append(sum(map(len, clips[::_TIMED])) / RATE / (time.perf_counter() - began))
    rows = (
        [
            name,
            sizes[name],
            f"{spread(speeds[name]):.1f}",
            f"{sum(map(operator.eq, own, texts['PyTorch']))} of {len(own)}",
            *(f"{100 * rate(references, own):.2f}" for rate in (jiwer.wer, jiwer.cer)),
        ]
        for name, own in texts.items()
    )
    print(table(["", "MB", "Audio s/s", "PyTorch's text", "WER", "CER"], rows))
