"""Checks transcription against transformers, and a long recording against its clips.

Both use wav2vec2-base-960h in fp32 on one thread. In `parity`, the best symbol differed from
transformers' in 2 of 62,015 frames, both near ties, and a log-probability by at most 0.15.
transformers normalises with another epsilon; given the same samples, the logits agreed within 4e-3.

`long` joins the prompts in random order, with pauses of 0.2 to 1 s. No word of 6,624 reached over
40 ms outside its clip, and 99% of word starts lay within 23 ms of those in the clip alone.

Joined into an hour, they have a WER of 11.10%, against 14.39% as separate clips. Transcribing it
takes 1.65 GB.
"""

from __future__ import annotations

import argparse
import tempfile
from difflib import SequenceMatcher
from pathlib import Path

import jiwer
import numpy as np

from benchmarks.accuracy.english import english_prompts, join_clips, w2v
from benchmarks.speech import RATE
from benchmarks.summary import Run
from w2v_plugin.audio.reading import read_audio

CLOSE_CALL = 1e-2  # between transformers' top two logits
MEMORY_LIMIT = 3e9
WER_MARGIN = 2.0  # points by which the long recording may be worse than its clips apart


def parity(args: argparse.Namespace) -> bool:
    """Our batches against transformers on each clip alone, frame by frame."""
    import torch
    from transformers import AutoModelForCTC, AutoProcessor

    from w2v_plugin.decode.recognizer import Recognizer
    from w2v_plugin.search.greedy import collapse

    prompts = english_prompts(args)
    clips = [read_audio(str(path), RATE) for path, _ in prompts]
    recognizer = Recognizer.load(args.model, device=args.device, bf16=False)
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
    apart = transcribe(args, [path for path, _ in prompts])["records"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "long.wav")
        order, bounds = join_clips([path for path, _ in prompts], path, 60 * args.minutes)
        run = transcribe(args, [path])
    (whole,), memory, elapsed = run["records"], run["memory"], run["wall"]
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


def transcribe(args: argparse.Namespace, paths: list[Path]) -> Run:
    options = "--format", "jsonl", "--device", args.device, "--fp32"
    return w2v(args.out / "transcribe.log", "transcribe", args.model, *paths, *options)
