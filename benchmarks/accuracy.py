"""Checks recognition on real speech. docs/transcribe.md and docs/evaluate.md give the results.

    python benchmarks/accuracy.py parity
    python benchmarks/accuracy.py long
    python benchmarks/accuracy.py lm CHECKPOINT DATA

The first two exit with status 1 if the result is out of bounds.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from difflib import SequenceMatcher
from itertools import count
from pathlib import Path

import jiwer
import numpy as np
import soundfile
from ngram import write_arpa

from w2v_plugin.audio.reading import read_audio
from w2v_plugin.corpus.split import load_split
from w2v_plugin.corpus.vocabulary import join_symbols

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from prompts import fetch_prompts

RATE = 16000
CLOSE_CALL = 1e-2  # between transformers' top two logits
MEMORY_LIMIT = 3e9
WER_MARGIN = 2.0  # points by which the long recording may be worse than its clips apart
PAUSES = (0.2, 1.0)  # seconds between the clips of the long recording
W2V = [sys.executable, "-c", "from w2v_plugin.cli.main import main; raise SystemExit(main())"]


def english_prompts(args: argparse.Namespace) -> list[tuple[Path, str]]:
    """The prompts of up to a minute, with their text as LibriSpeech would write it."""
    prompts = [p for p in fetch_prompts("en", args.prompts) if soundfile.info(p[0]).duration <= 60]
    return [
        (path, " ".join(re.findall(r"[A-Z]+(?:'[A-Z]+)*", text.upper())))
        for path, text in prompts[: args.clips]
    ]


def parity(args: argparse.Namespace) -> bool:
    """Our batches against transformers on each clip alone, frame by frame."""
    import torch
    from transformers import AutoModelForCTC, AutoProcessor

    from w2v_plugin.decode.greedy import collapse
    from w2v_plugin.decode.recognizer import Recognizer

    prompts = english_prompts(args)
    clips = [read_audio(str(path), RATE) for path, _ in prompts]
    recognizer = Recognizer.load(args.model, device=args.device)
    ours = list(recognizer.acoustic.emissions([lambda c=c: [c] for c in clips], log_probs=True))
    vocabulary = recognizer.vocabulary
    processor = AutoProcessor.from_pretrained(args.model)
    model = AutoModelForCTC.from_pretrained(args.model).eval()
    frames = close = excused = wrong = same_texts = wrong_texts = 0
    largest = 0.0
    texts = []
    for clip, emissions in zip(clips, ours, strict=True):
        with torch.inference_mode():
            logits = model(**processor(clip, sampling_rate=RATE, return_tensors="pt")).logits[0]
        best, log_probs = emissions.best, emissions.log_probs
        first, second = logits.topk(2).values.numpy().T
        near, differs = first - second < CLOSE_CALL, logits.argmax(-1).numpy() != best
        frames += len(best)
        close += near.sum()
        excused += (differs & near).sum()
        wrong += (differs & ~near).sum()
        largest = max(largest, np.abs(logits.log_softmax(-1).numpy() - log_probs).max())
        texts.append(vocabulary.text(collapse(best, vocabulary.blank)))
        same = texts[-1].split() == processor.decode(logits.argmax(-1)).split()
        same_texts += same
        wrong_texts += not same and not differs.any()
    print(f"{len(clips)} clips, {sum(map(len, clips)) / RATE:.0f} s, {frames} frames")
    print(f"Same text as transformers: {same_texts} clips")
    print(f"Frames with the top two logits within {CLOSE_CALL}: {close}, of which {excused} differ")
    print(f"Other frames that differ: {wrong}")
    print(f"Largest difference in a log-probability: {largest:.1e}")
    print(f"WER {100 * jiwer.wer([text for _, text in prompts], texts):.2f}%")
    return not wrong and not wrong_texts


def long(args: argparse.Namespace) -> bool:
    """One long recording, made by joining clips, against the same clips apart."""
    prompts = english_prompts(args)
    apart, _ = transcribe(args, [path for path, _ in prompts])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "long.wav")
        order, bounds = join_clips([path for path, _ in prompts], path, 60 * args.minutes)
        began = time.monotonic()
        (whole,), memory = transcribe(args, [path])
        elapsed = time.monotonic() - began
    references = [prompts[clip][1] for clip in order]
    wer_apart = 100 * jiwer.wer(references, [apart[clip]["text"] for clip in order])
    wer_whole = 100 * jiwer.wer(" ".join(references), whole["text"])

    # Handing each word to the clip that holds its times costs errors only if times are wrong.
    placed: list[list[dict]] = [[] for _ in order]
    outside = 0
    for word in whole["words"]:
        index = max(np.searchsorted(bounds[:, 0], (word["start"] + word["end"]) / 2) - 1, 0)
        placed[index].append(word)
        outside += word["start"] < bounds[index, 0] - 0.04 or word["end"] > bounds[index, 1] + 0.04
    by_time = jiwer.process_words(references, [" ".join(w["word"] for w in p) for p in placed])
    shifts, right, mistaken = [], [], []
    for clip, start, words, reference in zip(order, bounds[:, 0], placed, references, strict=True):
        texts, alone = [word["word"] for word in words], apart[clip]["words"]
        for i, j in matches(texts, [word["word"] for word in alone]):
            shifts.append(abs(words[i]["start"] - start - alone[j]["start"]))
        correct = {i for i, _ in matches(texts, reference.split())}
        for i, word in enumerate(words):
            (right if i in correct else mistaken).append(word["confidence"])

    print(f"{len(order)} clips, {whole['duration']:.0f} s, in {elapsed:.0f} s")
    print(f"Peak memory {memory / 1e9:.2f} GB")
    print(f"WER apart {wer_apart:.2f}%, joined {wer_whole:.2f}%")
    print(f"WER with each word handed to a clip by its time {100 * by_time.wer:.2f}%")
    print(f"Words that reach over 40 ms outside a clip: {outside} of {len(whole['words'])}")
    median, most = np.percentile(shifts, [50, 99])
    print(f"Shift of a word's start from the clip alone: median {median:.3f} s, 99% {most:.3f} s")
    print(f"Mean confidence: right words {np.mean(right):.2f}, wrong {np.mean(mistaken):.2f}")
    return (
        memory < MEMORY_LIMIT
        and wer_whole - wer_apart <= WER_MARGIN
        and 100 * by_time.wer - wer_whole <= 0.5
        and outside <= 0.005 * len(whole["words"])
    )


def matches(ours: list[str], theirs: list[str]) -> list[tuple[int, int]]:
    blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    return [(i + k, j + k) for i, j, size in blocks for k in range(size)]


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


def transcribe(args: argparse.Namespace, paths: list[Path]) -> tuple[list[dict], int]:
    """The real command's records, and its peak resident memory in bytes."""
    options = ["--format", "jsonl", "--device", args.device]
    process = subprocess.Popen(
        [*W2V, "transcribe", args.model, *paths, *options], stdout=subprocess.PIPE
    )
    records = [json.loads(line) for line in process.stdout]
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("w2v transcribe failed")
    return records, usage.ru_maxrss * 1024


def lm(args: argparse.Namespace) -> bool:
    """Builds a trigram model from the training text, less some clips on which it is then tuned."""
    train = load_split(args.data, "train", "ltr", None)
    held_out = load_split(args.data, args.split, "ltr", None)
    texts = [join_symbols(train.symbols(i), "letter") for i in range(len(train))]
    # By text, so that a sentence that was recorded twice is not on both sides.
    distinct = sorted(set(texts))
    aside = set(random.Random(0).sample(distinct, max(len(distinct) // 5, 1)))
    kept = [text for text in texts if text not in aside]
    chosen = {
        "tuning": (train, [i for i, text in enumerate(texts) if text in aside]),
        args.split: (held_out, range(len(held_out))),
    }
    words = " ".join(kept).split()
    print(f"Language model: {len(kept)} sentences, {len(words)} words, {len(set(words))} distinct")
    print(f"Set aside for tuning: {len(texts) - len(kept)} clips", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_arpa(kept, folder / "lm.arpa")
        for title, (split, clips) in chosen.items():
            rows = [f"{os.path.abspath(split.location(i))}\t{split.samples[i]}\n" for i in clips]
            labels = [" ".join(split.symbols(i)) + "\n" for i in clips]
            (folder / f"{title}.tsv").write_text("/\n" + "".join(rows), encoding="utf-8")
            (folder / f"{title}.ltr").write_text("".join(labels), encoding="utf-8")
        command = [*W2V, "evaluate", args.checkpoint, folder, "--split", args.split]
        options = ["--lm", folder / "lm.arpa", "--tune", "tuning", "--device", args.device]
        return subprocess.run([*command, *options]).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description="Check recognition on real speech.")
    commands = parser.add_subparsers(required=True)
    for check in (parity, long, lm):
        command = commands.add_parser(check.__name__, help=check.__doc__)
        command.set_defaults(check=check)
        command.add_argument("--device", default="auto")
        if check is lm:
            command.add_argument("checkpoint")
            command.add_argument("data", type=Path)
            command.add_argument("--split", default="valid", help="the held-out split")
            continue
        command.add_argument("--model", default="facebook/wav2vec2-base-960h")
        command.add_argument("--prompts", type=Path, default=Path("runs/prompts"))
        command.add_argument("--clips", type=int, help="use only so many prompts")
        if check is long:
            command.add_argument("--minutes", type=float, default=60)
    args = parser.parse_args()
    return 0 if args.check(args) else 1


if __name__ == "__main__":
    sys.exit(main())
