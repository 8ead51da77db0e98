"""Holding known texts against speech: aligning an hour, and finding wrong labels.

The hour is 1,179 joined English prompts. The mismatched text lacks the first 100 clips and 5% of
the others, and has 100 unspoken prompts in the middle and one before 5% of the clips. A word may
pass its clip's ends by 40 ms. With that text, 99.95% of spoken words lay in their own clip, 0.05%
were flagged as not spoken, and 98.15% of the clips without text were reported.

`suspects` spoils 50 of 504 texts, and counts them among the first 50 clips of each list.
`--suspects` found 25 of 25 swapped texts and 13 of 25 wrong words, and `--worst` 18 and 1.

With the exact text, the hour aligned in 293 s, with every word inside its own clip. With the
mismatched one, 99.31% of unspoken words were flagged.
"""

from __future__ import annotations

import argparse
import csv
import random
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.accuracy.english import english_prompts, join_clips, w2v
from benchmarks.summary import table

_SLACK = 0.04  # seconds
_MISMATCHED = 0.05  # of the clips, of each kind
_GAP = 100  # clips in a row that the text lacks, and then that the speech lacks


def align(args: argparse.Namespace) -> None:
    """Prompts joined into one recording, with their exact text and with one that does not match."""
    prompts, draw = english_prompts(args), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        audio, text = Path(folder, "long.wav"), Path(folder, "long.txt")
        order, bounds = join_clips([path for path, _ in prompts], audio, 60 * args.minutes)
        exact = [(place, prompts[clip][1]) for place, clip in enumerate(order)]
        loose, gap = [], min(_GAP, len(order) // 10)
        for place, line in exact[gap:]:
            unspoken = gap if place == len(order) // 2 else int(draw.random() < _MISMATCHED)
            loose += [(None, other) for _, other in draw.sample(prompts, unspoken)]
            loose += [(place, line)] * (draw.random() >= _MISMATCHED)
        columns = []
        for lines in (exact, loose):
            text.write_text("\n".join(line.capitalize() + "." for _, line in lines if line))
            options = "--format", "jsonl", "--device", args.device, "--fp32"
            run = w2v(args.out / "align.log", "align", args.model, audio, text, *options)
            costs = {
                "Seconds": f"{run['wall']:.0f}",
                "Peak memory": f"{run['memory'] / 1e9:.2f} GB",
            }
            columns.append(costs | _judge(run["records"][0], lines, bounds))
    print(f"{len(order)} clips, {bounds[-1, 1]:.0f} s\n")
    rows = ([name, *(column[name] for column in columns)] for name in columns[0])
    print(table(["", "Exact text", "Mismatched text"], rows))


def _judge(record: dict, lines: list[tuple[int | None, str]], bounds: np.ndarray) -> dict[str, str]:
    places = [place for place, line in lines for _ in line.split()]
    words = list(zip(record["words"], places, strict=True))
    inside = [
        x["spoken"] and bounds[n, 0] - _SLACK <= x["start"] and x["end"] <= bounds[n, 1] + _SLACK
        for x, n in words
        if n is not None
    ]
    lacking = set(range(len(bounds))) - {place for place, _ in lines}
    reported = [
        any(x["start"] < bounds[n, 1] and x["end"] > bounds[n, 0] for x in record["extra"])
        for n in lacking
    ]
    return {
        "Spoken words inside their own clip": _share(inside),
        "Spoken words flagged as not spoken": _share(
            [not x["spoken"] for x, n in words if n is not None]
        ),
        "Unspoken words flagged": _share([not x["spoken"] for x, n in words if n is None]),
        "Clips without text reported": _share(reported),
    }


def _share(flags: list[bool]) -> str:
    return f"{np.mean(flags):.2%} of {len(flags):,}" if flags else ""


def suspects(args: argparse.Namespace) -> None:
    """Gives some prompts another's text or one wrong word, and ranks all by `--suspects`."""
    prompts, draw = english_prompts(args), random.Random(0)
    texts, words = [text for _, text in prompts], " ".join(text for _, text in prompts).split()
    size = round(_MISMATCHED * len(prompts))
    spoilt = draw.sample([n for n, text in enumerate(texts) if text], 2 * size)
    for clip in spoilt[:size]:
        texts[clip] = draw.choice([text for _, text in prompts if text != texts[clip]])
    for clip in spoilt[size:]:
        own = texts[clip].split()
        own[draw.randrange(len(own))] = draw.choice([word for word in words if word not in own])
        texts[clip] = " ".join(own)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "valid.tsv").write_text("/\n" + "".join(f"{path}\n" for path, _ in prompts))
        Path(folder, "valid.wrd").write_text("".join(f"{text}\n" for text in texts))
        options = "--labels", "wrd", "--suspects", 1, "--device", args.device, "--fp32"
        listed = Path(folder, "hypotheses")
        w2v(
            args.out / "evaluate.log",
            "evaluate",
            args.model,
            folder,
            *options,
            "--hypotheses",
            listed,
        )
        rows = list(csv.DictReader(listed.read_text().splitlines(), delimiter="\t"))
    errors = [
        sum(int(x[kind]) for kind in ("substitutions", "deletions", "insertions")) for x in rows
    ]
    cells = []
    for name, keys in (("`--suspects`", [float(x["doubt"]) for x in rows]), ("`--worst`", errors)):
        first = set(np.argsort(keys, kind="stable")[-2 * size :].tolist())
        cells.append(
            [name, *(f"{len(first & {*own})} of {size}" for own in (spoilt[:size], spoilt[size:]))]
        )
    print(
        table(
            [f"The first {2 * size} of {len(rows)} clips by", "Another text", "One wrong word"],
            cells,
        )
    )
