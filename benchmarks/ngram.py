"""Builds a small n-gram model: interpolated Kneser-Ney, written as ARPA.

    python benchmarks/ngram.py TEXT ARPA

It holds everything in memory. For more than a few million words, use KenLM's `lmplz`.
"""

from __future__ import annotations

import argparse
import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

Gram = tuple[str, ...]

DISCOUNT = 0.75
START, END, UNKNOWN = "<s>", "</s>", "<unk>"


def write_arpa(sentences: Iterable[str], path: Path, order: int = 3) -> None:
    levels = _counts(sentences, order)
    levels[0].setdefault((UNKNOWN,), 0)
    chances: dict[Gram, float] = {(): 1 / len(levels[0])}
    backoffs: dict[Gram, float] = {}
    for counts in levels:
        totals: Counter[Gram] = Counter()
        spare: Counter[Gram] = Counter()
        for gram, count in counts.items():
            totals[gram[:-1]] += count
            spare[gram[:-1]] += count > 0
        backoffs |= {context: DISCOUNT * spare[context] / totals[context] for context in totals}
        for gram, count in counts.items():
            own = max(count - DISCOUNT, 0) / totals[gram[:-1]]
            chances[gram] = own + backoffs[gram[:-1]] * chances[gram[1:]]
    levels[0][START,] = 0
    chances[START,] = 1e-99

    lines = ["\\data\\", *(f"ngram {n}={len(grams)}" for n, grams in enumerate(levels, 1))]
    for n, grams in enumerate(levels, 1):
        lines += ["", f"\\{n}-grams:"]
        for gram in sorted(grams):
            backoff = f"\t{math.log10(backoffs[gram]):.6f}" if gram in backoffs else ""
            lines.append(f"{math.log10(chances[gram]):.6f}\t{' '.join(gram)}{backoff}")
    path.write_text("\n".join([*lines, "", "\\end\\", ""]), encoding="utf-8")


def _counts(sentences: Iterable[str], order: int) -> list[Counter[Gram]]:
    """Below the top order, a gram counts once for each word that comes before it."""
    levels: list[Counter[Gram]] = [Counter() for _ in range(order)]
    for sentence in sentences:
        words = (START, *sentence.split(), END)
        for stop in range(2, len(words) + 1):
            gram = words[max(stop - order, 0) : stop]
            levels[len(gram) - 1][gram] += 1
    for n in range(order - 1, 0, -1):
        levels[n - 1].update(gram[1:] for gram in levels[n])
    return levels


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Build a small n-gram model.")
    parser.add_argument("text", type=Path, help="one sentence a line")
    parser.add_argument("arpa", type=Path)
    parser.add_argument("--order", type=int, choices=range(2, 7), default=3)
    args = parser.parse_args()
    write_arpa(args.text.read_text(encoding="utf-8").splitlines(), args.arpa, args.order)
