"""The two corpora: the demo's prompts, and clips of 10 to 16 s joined from them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from examples.prompts import Language, fetch_prompts
from w2v_plugin.audio.reading import read_audio
from w2v_plugin.text.labels import write_dictionary

RATE = 16000
_LONGEST_PROMPT = 15 * RATE  # as in the demo
_JOINED = 10 * RATE, 16 * RATE


class Clip(NamedTuple):
    wave: np.ndarray
    letters: str  # with a bar after each word


def read_prompts(language: Language, folder: Path) -> list[Clip]:
    clips = []
    for path, text in fetch_prompts(language, folder):
        letters = "".join(word + "|" for word in re.findall(r"[\w']+", text.lower()))
        clips.append(Clip(read_audio(str(path), RATE), letters))
    return [clip for clip in clips if len(clip.wave) <= _LONGEST_PROMPT]


def join(prompts: Sequence[Clip]) -> list[Clip]:
    """Each clip takes prompts in a random order, while they fit under a length drawn for it."""
    random = np.random.default_rng(0)
    waiting, joined = random.permutation(len(prompts)).tolist(), []
    while waiting:
        room, taken = random.integers(*_JOINED, endpoint=True), []
        for index in waiting:
            if len(prompts[index].wave) <= room:
                room -= len(prompts[index].wave)
                taken.append(index)
        waiting = [index for index in waiting if index not in taken]
        if taken:
            waves, letters = zip(*(prompts[index] for index in taken), strict=True)
            joined.append(Clip(np.concatenate(waves), "".join(letters)))
    return [clip for clip in joined if len(clip.wave) >= _JOINED[0]]


def lengths(clips: Sequence[Clip]) -> list[int]:
    return [len(clip.wave) for clip in clips]


def sorted_batches(sizes: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Longest first, and each within `max_tokens` once padded, as fairseq makes them."""
    batches: list[list[int]] = []
    for clip in sorted(range(len(sizes)), key=lambda clip: -sizes[clip]):
        if not batches or (len(batches[-1]) + 1) * sizes[batches[-1][0]] > max_tokens:
            batches.append([])
        batches[-1].append(clip)
    return batches


def sample(clips: Sequence[Clip], max_tokens: int, count: int) -> list[Clip]:
    """The clips of so many length-sorted batches, evenly spaced through the corpus.

    Clips drawn one by one would differ widely in length, and so cost the peers padding that they
    do not have on a whole corpus.
    """
    batches = sorted_batches(lengths(clips), max_tokens)
    places = {int((number + 0.5) * len(batches) / count) for number in range(count)}
    return [clips[clip] for place in sorted(places) for clip in batches[place]]


def write_corpus(
    folder: Path,
    train: Sequence[Clip],
    valid: Sequence[Clip] = (),
    copies: int = 1,
    symbols: int = 0,
) -> Path:
    """A data folder of 16 kHz files that every contender reads.

    `copies` repeats the rows, and `symbols` fills the dictionary up with unused ones.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for split, clips in (("train", train), ("valid", valid)):
        rows, labels = "", ""
        for number, clip in enumerate(clips):
            soundfile.write(folder / f"{number:04}-{split}.wav", clip.wave.clip(-1, 1), RATE)
            rows += f"{number:04}-{split}.wav\t{len(clip.wave)}\n"
            labels += " ".join(clip.letters) + "\n"
        if clips:
            (folder / f"{split}.tsv").write_text(f"{folder}\n{rows * copies}", encoding="utf-8")
            (folder / f"{split}.ltr").write_text(labels * copies, encoding="utf-8")
    counts = Counter("".join(clip.letters for clip in (*train, *valid)))
    counts.update(chr(0x4E00 + number) for number in range(symbols - len(counts)))
    write_dictionary(folder / "dict.ltr.txt", counts)
    return folder
