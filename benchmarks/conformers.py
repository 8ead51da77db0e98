"""Parakeet and Granite beside transformers, with their real weights, on the English prompts.

`conformer-gap` compares log-probabilities and texts with transformers' for each clip alone. The
clips are rounded to 16 bits, as in a file. Without that noise the upper bands of these telephone
prompts are empty, and Parakeet's features there are, in transformers, mostly fp32's rounding.

`conformer-training` trains every layer on short and long clips together, with the model's own
pieces. `conformer-transcription` goes from files to text, for a folder of clips and for one long
recording. Granite writes digits, which count as errors.

In `conformer-gap`, Granite's log-probabilities are within 1.1e-4 of transformers'. Parakeet's are
within 4.7e-3, or 6e-4 on transformers' own features.

In bf16, matrix products near the processor's peak rate take 70% of our time in transcription.
Training took 16.0 GB with Parakeet and 12.4 with Granite, against transformers' 13.6 and 14.3. Ours
includes the copy of the weights that undoes a collapse.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np
import soundfile

from benchmarks import speech
from benchmarks.accuracy.english import PAUSES, w2v
from benchmarks.bench import Bench
from benchmarks.encoders import speed_and_memory
from benchmarks.processes import interleave
from benchmarks.summary import Report, Run, Runs, contender_table, highest, ratio, spreads, table
from benchmarks.trainers import train
from benchmarks.training import TRANSFORMERS, checked
from w2v_plugin.doctor.speed import OURS, REGULARISATION

MODELS = {
    "Parakeet": "nvidia/parakeet-ctc-0.6b",
    "Granite": "ibm-granite/granite-speech-5.0-470m-turboctc",
}
_GAP_CLIPS, _TRANSCRIBED_CLIPS = 16, 100
_TRAINING_TOKENS = 640_000
_INT8 = "ONNX, int8"


def _prompts(bench: Bench, count: int) -> list[speech.Clip]:
    prompts = speech.read_prompts("en", bench.prompts)
    return [prompts[n] for n in np.linspace(0, len(prompts) - 1, count, dtype=int)]


def gap(bench: Bench) -> Report:
    clips = _prompts(bench, _GAP_CLIPS)
    clips += speech.join(clips)[:1]  # over one of Granite's blocks in every layer
    np.savez(path := bench.scratch / "gap.npz", *(np.round(x.wave * 2**15) / 2**15 for x in clips))
    runs = {
        name: bench.work("log_probs", bench.logs / f"{name}-gap.log", model=model, clips=str(path))
        for name, model in MODELS.items()
    }
    rows = [
        [name, way, f"{x['mean']:.1e}", f"{x['largest']:.1e}", str(x["other_texts"])]
        for name, run in runs.items()
        for way, x in run.get("gaps", {}).items()
    ]
    header = ["Model", "Contender", "Mean", "Largest", "Clips with another text"]
    note = f"{len(clips)} clips: the distance from transformers' log-probabilities in fp32."
    errors = [run["error"] for run in runs.values() if "error" in run]
    return Report("\n\n".join([note, table(header, rows), *errors]), runs)


def training(bench: Bench) -> Report:
    tokens = _TRAINING_TOKENS if bench.device == "cpu" else bench.max_tokens
    prompts = speech.read_prompts("en", bench.prompts)
    clips = speech.sample(prompts, tokens, 1 if bench.quick else 3)
    clips += speech.sample(speech.join(prompts), tokens, 1 if bench.quick else 2)
    data = speech.write_corpus(bench.scratch / "mixed", clips)
    epochs = 2 if bench.device == "cpu" else 4 if bench.quick else 20

    def ours(model: str, log: Path) -> Run:
        settings = {f"model.{key}": 0.0 for key in REGULARISATION if "length" not in key}
        settings |= {"optimization.max_epoch": epochs, "dataset.max_tokens": tokens}
        return checked(train(bench, OURS, Path(model), data, settings, log), len(clips))

    def theirs(model: str, log: Path) -> Run:
        inputs = {"model": model, "data": str(data), "bf16": bench.bf16, "epochs": epochs}
        run = bench.work(
            "transformers_training", log, max_tokens=tokens, regularisation={}, **inputs
        )
        return checked(run, len(clips))

    results, seconds = {}, sum(speech.lengths(clips)) / speech.RATE
    parts = [
        f"{len(clips)} clips, {seconds:.0f} s, max_tokens={tokens}, with no dropout or masks. "
        "transformers has length-sorted batches, and its features are computed beforehand."
    ]
    for name, model in MODELS.items():
        contenders = {OURS: partial(ours, model), TRANSFORMERS: partial(theirs, model)}
        runs = interleave(f"{name} training", contenders, bench.rounds, bench.logs)
        results[name] = {"audio_seconds": seconds, "runs": runs}
        parts += [f"{name}:", speed_and_memory(results[name], TRANSFORMERS)]
    return Report("\n\n".join(parts), results)


def _words(text: str) -> str:
    return " ".join("".join(x if x.isalnum() or x == "'" else " " for x in text.lower()).split())


def _transcription_table(runs: Runs, seconds: float, references: list[str]) -> str:
    import jiwer

    speed = spreads(runs, lambda run: seconds / run["seconds"])
    wer = spreads(runs, lambda run: 100 * jiwer.wer(references, [*map(_words, run["texts"])]))

    peer = highest(speed, (name for name in speed if name.startswith(TRANSFORMERS)))

    def cells(name: str) -> list[str]:
        return [f"{speed[name]:.1f}", ratio(speed, name, peer), f"{wer[name]:.2f}"]

    return contender_table(["Audio s/s", "Times the fastest peer", "WER"], runs, cells)


def transcription(bench: Bench) -> Report:
    clips = _prompts(bench, 12 if bench.quick else _TRANSCRIBED_CLIPS)
    texts = [_words(clip.letters) for clip in clips]
    folder = speech.write_corpus(bench.scratch / "clips", clips)
    pauses = np.random.default_rng(0).uniform(*PAUSES, len(clips)) * speech.RATE
    joined = np.concatenate(
        [np.pad(x.wave, (0, int(n))) for x, n in zip(clips, pauses, strict=True)]
    )
    (long := bench.scratch / "long").mkdir()
    soundfile.write(long / "joined.wav", joined.clip(-1, 1), speech.RATE)
    inputs = {
        "clips": (folder, sum(speech.lengths(clips)), texts),
        "one recording": (long, len(joined), [" ".join(texts)]),
    }
    theirs = {
        f"{TRANSFORMERS}, batches of {n / speech.RATE:g} s": {"way": "generate", "max_tokens": n}
        for n in (bench.max_tokens, 4 * bench.max_tokens)
    }
    shared = {"repeats": 1, "first": str(min(folder.glob("*.wav"))), "bf16": bench.bf16}
    parts, results = [], {}
    for name, model in MODELS.items():
        export = bench.scratch / name
        w2v(bench.logs / f"{name}-export.log", "export", model, export, "--to", "onnx", "--int8")
        peers = {OURS: None, **theirs, _INT8: {"way": "onnx", "export": str(export)}}
        for title, (files, samples, references) in inputs.items():
            work = partial(bench.work, "transcription", folder=str(files), model=model, **shared)
            contenders = {who: partial(work, peer=peer) for who, peer in peers.items()}
            runs = interleave(f"{name} {title}", contenders, bench.rounds, bench.logs)
            seconds, results[f"{name}, {title}"] = samples / speech.RATE, runs
            parts.append(f"{name}, {title} ({seconds:.0f} s):")
            parts.append(_transcription_table(runs, seconds, references))
    return Report("\n\n".join(parts), results)
