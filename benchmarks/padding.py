"""The share of frames that belong to no clip when every batch has one shape."""

from __future__ import annotations

import numpy as np

from benchmarks import speech
from benchmarks.bench import Bench
from benchmarks.summary import Report, spread, table
from w2v_plugin.batching.packing import Packing, pack
from w2v_plugin.batching.shapes import plan_shapes
from w2v_plugin.encoders.wav2vec2.config import Architecture

_EPOCHS = 5


def padding(packing: Packing, frames: np.ndarray, batches: int) -> float:
    """In the first so many batches. The gap after each clip counts as padding."""
    used = sum(frames[packing.clips_of(batch)].sum() for batch in range(batches))
    shapes = (packing[batch][0] for batch in range(batches))
    return float(1 - used / sum(shape.rows * shape.frames for shape in shapes))


def run(bench: Bench) -> Report:
    model, rows, raw = Architecture(), [], {}
    for corpus, clips in bench.corpora.items():
        frames = model.frames(np.array(speech.lengths(clips)))
        labels = np.array([len(clip.letters) for clip in clips])
        for max_tokens in (3_200_000, 320_000):
            shapes = plan_shapes(frames, labels, max_tokens // model.hop, model, max_shapes=1)
            packings = [pack(frames, labels, shapes, model.gap, seed) for seed in range(_EPOCHS)]
            shares = {
                key: [padding(packing, frames, len(packing) - aside) for packing in packings]
                for key, aside in (("last_aside", 1), ("all", 0))
            }
            raw[f"{corpus} {max_tokens}"] = {"shape": shapes[0], **shares}
            setting = [f"{corpus} ({len(clips)})", str(max_tokens), "{} x {}".format(*shapes[0])]
            rows.append([*setting, *(f"{spread(values):.1%}" for values in shares.values())])
    header = ["Clips", "max_tokens", "Rows x frames", "Padding, last batch aside", "With it"]
    return Report(f"One shape, over {_EPOCHS} packings.\n\n{table(header, rows)}", raw)
