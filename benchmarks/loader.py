"""The loader alone on FLAC: its rate on one and two cores, and how long an update waits for it.

The clips are the long ones as 16-bit FLAC, in updates of 8 batches, behind a stand-in step that
takes 1.5 times as long as the loader. On a Xeon, one core loaded 1,646 s of audio a second and two
1,204 each. The longest waits were 2.9 and 6.6 ms.
"""

from __future__ import annotations

import functools
import os
from pathlib import Path

import numpy as np
import soundfile

from benchmarks import processes, speech
from benchmarks.bench import Bench
from benchmarks.summary import Report, contender_table, spread

_COPIES = 8  # of each clip in the manifest


def write_corpus(folder: Path, clips: list[speech.Clip]) -> Path:
    """Writes a data folder of 16-bit FLAC files at 16 kHz."""
    speech.write_corpus(folder, clips, copies=_COPIES)
    for path in folder.glob("*.wav"):
        soundfile.write(path.with_suffix(".flac"), *soundfile.read(path, dtype=np.int16))
    manifest = folder / "train.tsv"
    manifest.write_text(manifest.read_text("utf-8").replace(".wav\t", ".flac\t"), "utf-8")
    return folder


def run(bench: Bench) -> Report:
    folder = write_corpus(bench.scratch / "flac", bench.corpora["long"])
    work = functools.partial(bench.work, "loader", data=str(folder), updates=3 - 2 * bench.quick)
    contenders = {
        f"{cores} core{'s' * (cores > 1)}": functools.partial(work, cores=cores)
        for cores in range(1, min(2, len(os.sched_getaffinity(0))) + 1)
    }
    runs = processes.interleave("loader", contenders, bench.rounds, bench.logs)
    figures = ("rate", ",.0f"), ("cpu_rate", ",.0f"), ("wait_ms", ".1f")

    def cells(name: str) -> list[str]:
        return [format(spread(run[key] for run in runs[name]), form) for key, form in figures]

    header = ["Audio s a second and core", "Audio s a CPU second", "Longest wait an update, ms"]
    text = (
        "Clips of 10 to 16 s, in a base recipe's updates of 8 batches. The wait is for all 8, "
        "behind a step that is 1.5 times as slow as the loader."
    )
    return Report(f"{text}\n\n{contender_table(header, runs, cells)}", runs)
