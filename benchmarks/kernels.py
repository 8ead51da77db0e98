"""What can be said of the GPU's kernels without one: their builds, and the work that they skip.

`builds` compiles the Triton kernels for sm_75, sm_80, sm_90 and sm_100, and does not run them. With
Triton 3.5 they take 24 to 68 registers a thread for up to 1,000 labels a row, and up to 128 for
4,095. Only that last size spills, by 8 bytes on sm_75.

`blocks` counts flex attention's blocks of 128 x 128 frames over an epoch at max_tokens=3200000. It
skips 47% for the short clips, 74% for the long ones, and 81% for LibriSpeech's lengths.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import processes, speech
from benchmarks.bench import Bench
from benchmarks.summary import Report, table
from w2v_plugin.backends import flex
from w2v_plugin.batching.batch import lay_out
from w2v_plugin.batching.packing import pack
from w2v_plugin.batching.shapes import Hardware, plan_shapes
from w2v_plugin.doctor.timing import clip_lengths
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.errors import InputError
from w2v_plugin.nn.layout import Layout

TARGETS = [75, 80, 90, 100]
CASES = [["bfloat16", 400, 32], ["float16", 1000, 10_000], ["float32", 4095, 32]]
_BUDGET = 10_000  # frames, as in the base recipes


def build_all(cases: list[list[Any]], log: Path) -> list[dict[str, Any]]:
    arguments = {"cases": cases, "targets": TARGETS}
    run = processes.work("builds", arguments, log, environment={"TRITON_INTERPRET": "0"})
    if "error" in run:
        raise InputError(f"Building the kernels {run['error']}")
    return run["builds"]


def builds(bench: Bench) -> Report:
    found, rows = build_all(CASES, bench.logs / "builds.log"), []
    for first in range(0, len(found), len(TARGETS)):
        own = found[first : first + len(TARGETS)]
        cells = [f"{x['registers']}, {x['spilled']}" for x in own]
        rows.append([own[0]["kernel"], *map(str, own[0]["case"]), *cells])
    header = ["Kernel", "Logits", "Labels", "Symbols", *(f"sm_{sm}" for sm in TARGETS)]
    return Report(f"Registers and spilled bytes a thread.\n\n{table(header, rows)}", {"all": found})


def _blocks(frames: np.ndarray) -> dict[str, Any]:
    model, hardware = (
        Wav2VecArchitecture(),
        Hardware(flex.BLOCK, common_shapes=1, block=flex.BLOCK, fills_batches=True),
    )
    shapes = plan_shapes(frames, frames // 4, _BUDGET, model, 3, hardware=hardware)
    packing, computed, everything = pack(frames, frames // 4, shapes, model.gap, 0), 0, 0
    for batch in range(len(packing)):
        shape, rows = packing[batch]
        placed = lay_out([frames[row].tolist() for row in rows], shape, model)
        segments = Layout.of(*map(torch.from_numpy, placed), shape.frames).segments()
        mixed, listed, full, *_ = flex.blocks_of(segments).lists
        computed += int(mixed.sum() + full.sum())
        everything += listed.numel()
    needed = float((frames**2).sum() / (everything * flex.BLOCK**2))
    return {"shapes": shapes, "skipped": 1 - computed / everything, "most": 1 - needed}


def skipped_blocks(bench: Bench) -> Report:
    lengths = {name: np.array(speech.lengths(clips)) for name, clips in bench.corpora.items()}
    lengths["LibriSpeech's lengths, made up"] = clip_lengths(2000)
    raw = {
        name: _blocks(Wav2VecArchitecture().frames(samples)) for name, samples in lengths.items()
    }
    rows = [
        [
            name,
            ", ".join("{} x {} x {}".format(*shape) for shape in found["shapes"]),
            f"{found['skipped']:.0%}",
            f"{found['most']:.0%}",
        ]
        for name, found in raw.items()
    ]
    header = ["Clips", "Rows x frames x clips", "Blocks skipped", "Pairs that no clip needs"]
    return Report(f"One epoch in a GPU's shapes, {_BUDGET} frames.\n\n{table(header, rows)}", raw)
