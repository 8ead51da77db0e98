"""The two corpora on which error rates are compared, each as `train`, `valid` and `test`.

The network trains on the first, every choice is made on the second, and the third is only scored.
"""

from __future__ import annotations

import csv
import random
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path

from examples.prompts import MAX_SECONDS, choose_splits, fetch_prompts
from w2v_plugin.cli.main import main
from w2v_plugin.corpus.split import load_split
from w2v_plugin.errors import InputError

TEXT = "text.txt"  # the corpus's own text for a language model, with no sentence that is held out
_SLICE = {"train": 300, "valid": 120, "test": 300}

Row = tuple[str, str, str]  # audio, text and split


def demo(out: Path, prompts: Path, *flags: str) -> Path:
    """`test` is the demo's held-out split. `valid` is taken from its training split in that way."""
    if not (out / TEXT).exists():
        clips = fetch_prompts("it", prompts)
        first = choose_splits([text for _, text in clips])
        rest = [clip for clip, split in zip(clips, first, strict=True) if split == "train"]
        second = choose_splits([text for _, text in rest])
        rows = [(*x, "test") for x, split in zip(clips, first, strict=True) if split == "valid"]
        rows += [(*x, split) for x, split in zip(rest, second, strict=True)]
        prepare(rows, out, *flags)
        _write_text(_lines(out / "train.wrd"), out)
    return out


def speechocean(out: Path, source: Path) -> Path:
    """Seeded samples of three splits that share no speaker. The text is all of the first one's."""
    if not (out / TEXT).exists():
        whole = out.with_name("whole")
        w2v("prepare", source, whole, "--overwrite")
        rows: list[Row] = []
        for name, size in _SLICE.items():
            split, texts = load_split(whole, name, "ltr", None), _lines(whole / f"{name}.wrd")
            chosen = sorted(random.Random(0).sample(range(len(split)), size))
            rows += [(split.location(clip), texts[clip], name) for clip in chosen]
        prepare(rows, out)
        held_out = {text for _, text, split in rows if split != "train"}
        _write_text((x for x in _lines(whole / "train.wrd") if x not in held_out), out)
    return out


def prepare(rows: list[Row], out: Path, *flags: str) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    table = out.with_suffix(".csv")
    with table.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("audio", "text", "split"), *rows])
    w2v("prepare", table, out, "--max-seconds", MAX_SECONDS, "--overwrite", *flags)


def w2v(*words: object) -> None:
    with redirect_stdout(sys.stderr):
        status = main([str(word) for word in words])
    if status:
        raise InputError(f"`w2v {words[0]}` failed.")


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()


def _write_text(lines: Iterable[str], out: Path) -> None:
    (out / TEXT).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
