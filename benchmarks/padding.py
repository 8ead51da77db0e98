"""The share of frames that belong to no clip in the shapes that XLA gets.

The figures cover five packings, with the last batch:

    max_tokens                                3200000   320000
    507 short clips                              6.7%     7.2%
    73 long clips                               13.6%    29.0%
    20,000 single words, and one of 15 s        11.1%     7.3%
    The short clips 20 times, and one of 120 s   1.8%

The first two corpora fill few large batches, so the last one weighs much. At 320000 no two long
clips fit a batch.
"""

from __future__ import annotations

import numpy as np

from benchmarks import speech
from benchmarks.bench import Bench
from benchmarks.summary import Report, spread, table
from w2v_plugin.batching.packing import Packing, pack
from w2v_plugin.batching.shapes import Hardware, plan_shapes
from w2v_plugin.encoders.architecture import Wav2VecArchitecture

_EPOCHS = 5


def padding(packing: Packing, frames: np.ndarray) -> float:
    """Over all batches, the last included. The gap after each clip counts as padding."""
    shapes = (packing[batch][0] for batch in range(len(packing)))
    return float(1 - frames.sum() / sum(shape.rows * shape.frames for shape in shapes))


def run(bench: Bench) -> Report:
    model, rows, raw = Wav2VecArchitecture(), [], {}
    corpora = {
        name: model.frames(np.array(speech.lengths(clips))) for name, clips in bench.corpora.items()
    }
    corpora["one word each, made up"] = np.random.default_rng(0).integers(10, 30, 20_000)
    corpora["the same and one of 15 s"] = np.append(corpora["one word each, made up"], 749)
    corpora["short x 20 and one of 120 s"] = np.append(np.tile(corpora["short"], 20), 5999)
    hardware = Hardware(multiple=128, common_shapes=1)  # as on XLA
    for corpus, frames in corpora.items():
        for max_tokens in (3_200_000, 320_000):
            if frames.max() >= (budget := max_tokens // model.hop):
                continue
            labels = frames // 4
            shapes = plan_shapes(frames, labels, budget, model, 3, hardware=hardware)
            packings = [pack(frames, labels, shapes, model.gap, seed) for seed in range(_EPOCHS)]
            shares = [padding(packing, frames) for packing in packings]
            raw[f"{corpus} {max_tokens}"] = {"shapes": shapes, "padding": shares}
            written = ", ".join("{} x {} x {}".format(*shape) for shape in shapes)
            rows.append(
                [f"{corpus} ({len(frames):,})", str(max_tokens), written, f"{spread(shares):.1%}"]
            )
    header = ["Clips", "max_tokens", "Rows x frames x clips", "Padding"]
    return Report(f"XLA's shapes, over {_EPOCHS} packings.\n\n{table(header, rows)}", raw)
