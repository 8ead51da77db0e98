"""The English prompts, apart and joined into one recording, and the real command."""

from __future__ import annotations

import argparse
import json
import random
import re
import sys
from itertools import count
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.processes import execute
from benchmarks.summary import Run
from examples.prompts import fetch_prompts
from w2v_plugin.errors import InputError

PAUSES = (0.2, 1.0)  # seconds between the clips of the long recording
_LIMIT = 3600  # seconds a command


def english_prompts(args: argparse.Namespace) -> list[tuple[Path, str]]:
    """The prompts of up to a minute, with their text as LibriSpeech would write it."""
    prompts = [
        p for p in fetch_prompts("en", args.out / "prompts") if soundfile.info(p[0]).duration <= 60
    ]
    return [
        (path, " ".join(re.findall(r"[A-Z]+(?:'[A-Z]+)*", text.upper())))
        for path, text in prompts[: args.clips]
    ]


def join_clips(paths: list[Path], target: Path, seconds: float) -> tuple[list[int], np.ndarray]:
    """Writes shuffled clips with pauses between; returns their order, and their start and end."""
    draw = random.Random(0)
    rate = soundfile.info(paths[0]).samplerate
    order, bounds = [], []
    with soundfile.SoundFile(target, "w", rate, 1, "PCM_16") as file:
        for clip in (c for _ in count() for c in draw.sample(range(len(paths)), len(paths))):
            if file.frames >= seconds * rate:
                break
            start = file.frames
            file.write(soundfile.read(paths[clip], dtype="int16")[0])
            order.append(clip)
            bounds.append((start / rate, file.frames / rate))
            file.write(np.zeros(round(draw.uniform(*PAUSES) * rate), np.int16))
    return order, np.array(bounds)


def w2v(log: Path, *words: object) -> Run:
    """The command's `wall` time, its peak `memory` and the `records` that it printed as JSON."""
    run = execute(
        [str(Path(sys.executable).with_name("w2v")), *map(str, words)], log, {}, limit=_LIMIT
    )
    if "error" in run:
        raise InputError(f"`w2v {words[0]}` {run['error']}")
    lines = log.read_text(encoding="utf-8").split("\n")
    return {**run, "records": [json.loads(line) for line in lines if line.startswith("{")]}
