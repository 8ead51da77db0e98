"""Made-up clips with the lengths of LibriSpeech's."""

from __future__ import annotations

import string
from pathlib import Path

import numpy as np
import soundfile

RATE = 16000
LONGEST = 17.4  # seconds
_LETTERS = [*string.ascii_lowercase, "'", "|"]
_LETTERS_A_SECOND = 14.5
# A peer pays once for each new shape, which a long run does not notice. So lengths are few.
_FILES = 16
_COPIES = 1250  # 70 hours, so that an epoch outlasts a measurement


def clip_lengths(count: int) -> np.ndarray:
    """In samples. As in train-clean-100, the mean is 12.7 s, and most clips last 12 to 17 s."""
    random = np.random.default_rng(0)
    full, short = random.normal(14.6, 1.2, count), random.uniform(2, 13.6, count)
    seconds = np.where(random.random(count) < 0.72, full, short).clip(max=LONGEST)
    return (RATE * seconds).astype(int)


def write_corpus(folder: Path) -> None:
    """Noise in FLAC files, with random letters. Speed does not depend on what is said."""
    folder.mkdir()
    random, rows, labels = np.random.default_rng(0), "", ""
    sizes = np.sort(clip_lengths(1000 * _FILES)).reshape(_FILES, -1).mean(1).astype(int)
    for number, size in enumerate(sizes):
        soundfile.write(folder / f"{number}.flac", random.normal(0, 0.05, size), RATE)
        rows += f"{number}.flac\t{size}\n"
        labels += " ".join(random.choice(_LETTERS, int(_LETTERS_A_SECOND * size / RATE))) + "\n"
    (folder / "train.tsv").write_text(f"{folder}\n{rows * _COPIES}", encoding="utf-8")
    (folder / "train.ltr").write_text(labels * _COPIES)
    (folder / "dict.ltr.txt").write_text("".join(f"{letter} 1\n" for letter in _LETTERS))
