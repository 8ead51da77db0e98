"""Time and memory from a data folder to the first epoch's batches, beside stock fairseq.

    python benchmarks/loading.py [--rows 280000 2800000] [--labels ltr|phn|wp] [--repeats 3]

The rows imitate LibriSpeech's paths, lengths and amount of text; no audio exists or is opened.
Each measurement has its own process and starts after the imports. Memory is the growth of the
peak resident size, read from /proc, so this needs Linux. 2.8 million rows take 1.2 GB of disk.

It leaves out our header check, which fairseq does not make. On a Xeon, 280,000 rows took us 1.9 s
and 48 MB, and stock fairseq 4.1 s and 169 MB.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

RATE = 16000
MAX_TOKENS = 3_200_000  # samples a batch, as in fairseq's base_100h recipe
LETTERS = string.ascii_uppercase
# The symbols of each kind of label, and how many LibriSpeech has in a second.
KINDS = {
    "ltr": (["|", *LETTERS, "'"], 14.5),
    "phn": ([a + b for a in LETTERS[:10] for b in ("", "H", "Y1", "W0")], 10.0),
    "wp": ([m + a + b for m in ("\u2581", "") for a in LETTERS for b in LETTERS], 4.0),
}


def write_corpus(folder: Path, rows: int, kind: str) -> None:
    random = np.random.default_rng(0)
    symbols, per_second = KINDS[kind]
    weights = 1 / np.arange(1, len(symbols) + 1)
    text = random.choice(symbols, 100_000, p=weights / weights.sum()).tolist()
    # Most LibriSpeech clips last 11 to 17 s, and the others from 1.5 s up.
    seconds = np.where(
        random.random(rows) < 0.75,
        random.triangular(10.5, 15, 17.2, rows),
        random.uniform(1.5, 12, rows),
    )
    counts = (seconds * per_second * random.uniform(0.8, 1.2, rows)).astype(int)
    starts = random.integers(len(text) - counts.max(), size=rows)
    with (
        open(folder / "train.tsv", "w", encoding="utf-8") as manifest,
        open(folder / f"train.{kind}", "w", encoding="utf-8") as labels,
    ):
        print(folder, file=manifest)
        for row, (length, start, count) in enumerate(zip(seconds, starts, counts, strict=True)):
            speaker, chapter = 100 + row // 120, 100_000 + row // 40
            name = f"{speaker}/{chapter}/{speaker}-{chapter}-{row % 40:04}.flac"
            manifest.write(f"{name}\t{int(length * RATE)}\n")
            labels.write(" ".join(text[start : start + count]) + "\n")
    dictionary = "".join(f"{symbol} 1\n" for symbol in symbols)
    (folder / f"dict.{kind}.txt").write_text(dictionary, encoding="utf-8")


def import_plugin() -> Callable[[Path, str], int]:
    from w2v_plugin.batching.packing import pack
    from w2v_plugin.batching.shapes import plan_shapes
    from w2v_plugin.corpus.selection import left_out
    from w2v_plugin.corpus.split import Clips, load_split
    from w2v_plugin.encoders.architecture import Wav2VecArchitecture
    from w2v_plugin.text.labels import read_dictionary

    def as_listed(manifest: Any, rate: int, _: object) -> Clips:
        return Clips(manifest, manifest.counts, rate)

    def load(folder: Path, kind: str) -> int:
        architecture = Wav2VecArchitecture()
        vocabulary = read_dictionary(folder / f"dict.{kind}.txt")
        with mock.patch("w2v_plugin.corpus.split.measure_clips", as_listed):  # there is no audio
            split = load_split(folder, "train", kind, vocabulary)
        kept = np.ones(len(split), bool)
        for indices in left_out(split, architecture, None, MAX_TOKENS).values():
            kept[indices] = False
        frames, labels = architecture.frames(split.samples[kept]), split.label_counts[kept]
        shapes = plan_shapes(frames, labels, MAX_TOKENS // architecture.hop, architecture)
        return len(pack(frames, labels, shapes, architecture.gap, seed=1).clips)

    return load


def import_fairseq() -> Callable[[Path, str], int]:
    from fairseq.data import data_utils_fast  # noqa: F401 (else imported while batching)
    from fairseq.tasks.audio_finetuning import AudioFinetuningConfig, AudioFinetuningTask
    from fairseq.utils import resolve_max_positions
    from omegaconf import OmegaConf

    def load(folder: Path, kind: str) -> int:
        """The calls that fairseq's trainer makes before its first batch."""
        config = OmegaConf.structured(
            AudioFinetuningConfig(
                data=str(folder), labels=kind, num_batch_buckets=0, tpu=False, autoregressive=False
            )
        )
        task = AudioFinetuningTask.setup_task(config)
        task.load_dataset("train", config)
        batches = task.get_batch_iterator(
            task.dataset("train"),
            max_tokens=MAX_TOKENS,
            max_positions=resolve_max_positions(task.max_positions(), MAX_TOKENS),
            ignore_invalid_inputs=True,
            required_batch_size_multiple=8,
        )
        return sum(map(len, batches.frozen_batches))

    return load


LOADERS = {"w2v_plugin": import_plugin, "fairseq": import_fairseq}


def megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024 / 1e6


def measure_here(loader: str, folder: Path, kind: str) -> None:
    load = LOADERS[loader]()
    before, start = megabytes("VmRSS"), time.perf_counter()
    clips = load(folder, kind)
    print(json.dumps([time.perf_counter() - start, megabytes("VmHWM") - before, clips]))


def measure(loader: str, folder: Path, kind: str, rows: int) -> tuple[float, float]:
    command = [sys.executable, __file__, "--labels", kind, "--measure", loader, str(folder)]
    output = subprocess.check_output(command, env={**os.environ, "PYTHONUTF8": "1"})
    seconds, memory, clips = json.loads(output.splitlines()[-1])
    if clips != rows:
        raise SystemExit(f"{loader} batched {clips} of {rows} clips")
    return seconds, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[280_000, 2_800_000])
    parser.add_argument("--labels", choices=KINDS, default="ltr")
    parser.add_argument("--repeats", type=int, default=3, help="runs to take the median of")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure_here(args.measure[0], Path(args.measure[1]), args.labels)
        return
    print("| Rows | w2v_plugin | fairseq | Time ratio | Memory ratio |\n|---|---|---|---|---|")
    for rows in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(Path(folder), rows, args.labels)
            runs = [
                [measure(loader, Path(folder), args.labels, rows) for loader in LOADERS]
                for _ in range(args.repeats)
            ]
        ours, stock = np.median(runs, axis=0)
        cells = [f"{seconds:.1f} s, {memory:,.0f} MB" for seconds, memory in (ours, stock)]
        cells += [f"{ratio:.2f}" for ratio in ours / stock]
        print(f"| {rows:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
