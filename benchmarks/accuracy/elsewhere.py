"""The sherpa-onnx export beside `w2v transcribe`, on real speech.

Each English prompt is written at 16 kHz, as it is and 40 dB quieter, so that every program reads
the same samples. Omnilingual's loader is there for its time stamps. It rescales each clip, so only
the other two must give our text. With wav2vec2-base-960h and the first 100 prompts, that loader
gave our words for all as recorded, and for 75 quiet ones.
"""

from __future__ import annotations

import argparse
import operator
import os
import tempfile
from pathlib import Path

import soundfile

from benchmarks.accuracy.english import english_prompts, w2v
from benchmarks.speech import RATE
from benchmarks.summary import table
from w2v_plugin.audio.reading import read_audio

_GAINS = {"As recorded": 1.0, "40 dB quieter": 0.01}
_FILES = ("model.onnx", "search.onnx", "speller.onnx", "speller.onnx", "tokens.txt")


def elsewhere(args: argparse.Namespace) -> bool:
    """How many English prompts have our greedy text in sherpa-onnx, from the fp32 export."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read as the library loads
    from sherpa_onnx import OfflineRecognizer

    clips = [read_audio(str(path), RATE) for path, _ in english_prompts(args)]
    log = args.out / "elsewhere.log"
    with tempfile.TemporaryDirectory(dir=args.out) as scratch:
        folder, paths = Path(scratch, "export"), []
        for gain in _GAINS.values():
            for clip in clips:
                paths.append(Path(scratch, f"{len(paths)}.wav"))
                soundfile.write(paths[-1], gain * clip, RATE, "FLOAT")
        w2v(log, "export", args.model, folder, "--to", "sherpa-onnx", "--no-lm")

        def by_w2v(model: object, *options: str) -> list[str]:
            run = w2v(log, "transcribe", model, *paths, "--no-lm", "--format", "jsonl", *options)
            return [record["text"] for record in run["records"]]

        def by_sherpa(recognizer: OfflineRecognizer) -> list[str]:
            streams = [recognizer.create_stream() for _ in paths]
            for stream, path in zip(streams, paths, strict=True):
                stream.accept_waveform(RATE, soundfile.read(path, dtype="float32")[0])
            recognizer.decode_streams(streams)
            return [stream.result.text for stream in streams]

        ours = by_w2v(args.model, "--device", args.device, "--fp32")
        files = [str(folder / name) for name in _FILES]
        exact = {
            "sherpa-onnx": by_sherpa(OfflineRecognizer.from_moonshine(*files)),
            "`w2v transcribe` on the export": by_w2v(folder),
        }
        timed = by_sherpa(OfflineRecognizer.from_omnilingual_asr_ctc(files[0], files[-1]))
    texts = {**exact, "sherpa-onnx with time stamps": [" ".join(x.split()) for x in timed]}

    def counts(theirs: list[str]) -> list[str]:
        same, size = list(map(operator.eq, theirs, ours)), len(clips)
        return [f"{sum(same[n : n + size])} of {size}" for n in range(0, len(ours), size)]

    print(table(["Clips with our text", *_GAINS], ([x, *counts(texts[x])] for x in texts)))
    return all(theirs == ours for theirs in exact.values())
