"""The searches' speed, beside pyctcdecode's and the network's.

Each search runs at several beams, with the best of 12 settings on the validation clips. Times are
the median of three rounds on one thread. The nearest pairs, from before the last change to the open
search, were:

                      Our WER, seconds   pyctcdecode's
    The demo                33.2, 0.58      33.2, 0.27
    speechocean762          31.5, 8.0       32.9, 11.2

That lead does not hold for every network. With wav2vec2-base-960h as it is, 100 clips of
speechocean762 and beam 16, we had 45.2 in 2.7 s and pyctcdecode 43.1 in 2.0 s. The command has no
option for that model and slice.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.accuracy.emissions import Output, run_network
from benchmarks.accuracy.gains import corpora_of
from benchmarks.summary import spread, table
from w2v_plugin.decode.scoring import total
from w2v_plugin.search import SearchOptions

_ROUNDS = 3
_BEAMS = (16, 8, 4)  # weights are chosen at the first, which is our default
_PEER_BEAMS = (100, *_BEAMS)  # with its own default
_WEIGHTS = list(product((1.0, 1.5, 2.0, 2.5), (-2.0, -1.0, 0.0)))
_PEER_WEIGHTS = list(product((0.5, 1.0), (0.0, 1.5), (-10.0, -3.0, 0.0)))

Timed = tuple[list[str], float]  # the texts, and the seconds after loading


def _peers_python(out: Path) -> Path:
    """pyctcdecode pins numpy, so it has an environment of its own."""
    python, uv = out / "pyctcdecode/bin/python", Path(sys.executable).with_name("uv")
    if not python.exists():
        subprocess.run(
            [uv, "-q", "venv", "--python", sys.executable, python.parents[1]], check=True
        )
    subprocess.run([uv, "-q", "pip", "install", "-p", python, "pyctcdecode", "kenlm"], check=True)
    return python


def _peer(python: Path, output: Output, lm: Path, beam: int, weights: tuple[float, ...]) -> Timed:
    np.savez(arrays := lm.with_suffix(".npz"), *output.log_probs)
    vocabulary = output.vocabulary
    # It takes one blank, and the other marks never come.
    labels = [
        x if vocabulary.is_spoken(n) else chr(0xE000 + n) for n, x in enumerate(vocabulary.symbols)
    ]
    labels[vocabulary.blank] = ""
    arguments = json.dumps([labels, str(lm), str(arrays), beam, weights])
    script = Path(__file__).with_name("peer_search.py")
    return json.loads(subprocess.check_output([python, script, arguments]))


def _timed(options: SearchOptions, output: Output) -> Timed:
    search = options.search(output.vocabulary)
    began = time.perf_counter()
    return output.texts(search), time.perf_counter() - began


def _ours(output: Output, lm: Path, beam: int, weights: tuple[float, ...]) -> Timed:
    return _timed(SearchOptions(lm, None, beam, *weights), output)


def _best(
    search: Callable[..., Timed], valid: Output, lm: Path, choices: list[tuple[float, ...]]
) -> tuple[float, ...]:
    return min(
        choices, key=lambda x: total(valid.score(search(valid, lm, _BEAMS[0], x)[0]).words).count
    )


def speed(args: argparse.Namespace) -> None:
    """Ours at their defaults, then ours and pyctcdecode with their best weights on `valid`."""
    tuned = {
        "Open vocabulary, tuned": (_ours, _WEIGHTS, _BEAMS),
        "pyctcdecode, tuned": (partial(_peer, _peers_python(args.out)), _PEER_WEIGHTS, _PEER_BEAMS),
    }
    for corpus in corpora_of(args):
        lm, valid = corpus.lm("own"), corpus.outputs(corpus.baseline)[0]
        test = run_network(corpus.baseline, corpus.data, "test", args.device)
        print(f"The network took {test.seconds:.1f} s.")
        contenders: dict[str, Callable[[], Timed]] = {
            "Closed vocabulary": partial(_timed, SearchOptions(lm, open_vocabulary=False), test),
            "Open vocabulary": partial(_timed, SearchOptions(lm), test),
        }
        for name, (search, choices, beams) in tuned.items():
            print(f"{name}: {(best := _best(search, valid, lm, choices))}.")
            contenders |= {f"{name}, beam {n}": partial(search, test, lm, n, best) for n in beams}
        rounds = [[contender() for contender in contenders.values()] for _ in range(_ROUNDS)]
        rows = []
        for name, own in zip(contenders, zip(*rounds, strict=True), strict=True):
            rates = (f"{total(kind).percent:.1f}" for kind in test.score(own[0][0]))
            seconds = [x for _, x in own]
            share = statistics.median(seconds) / test.seconds
            rows.append([name, *rates, f"{spread(seconds):.2f}", f"{share:.0%}"])
        print()
        print(table(["Search", "WER", "CER", "Seconds", "Of the network's time"], rows), flush=True)
