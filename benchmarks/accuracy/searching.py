"""The searches' speed, beside pyctcdecode's, and what a language model adds to `transcribe`.

There are three cases: the demo's recipe on each corpus, and the English model as it is on
speechocean762. The language model is a trigram model of the training text. Each search has three
weights, which are chosen on the validation clips at beam 16: ours as `evaluate --tune` does it, and
pyctcdecode's from 36 settings. Times are for the test clips, after loading, and are the median of
three rounds on one thread.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.accuracy.emissions import Output, output_of
from benchmarks.accuracy.gains import corpora_of
from benchmarks.summary import spread, table
from w2v_plugin.corpus.split import load_split
from w2v_plugin.decode.scoring import total
from w2v_plugin.decode.tuning import walk_downhill
from w2v_plugin.search import SearchOptions
from w2v_plugin.search.greedy import OPEN, Weights

_ENGLISH_MODEL = "facebook/wav2vec2-base-960h"
_ROUNDS = 3
_BEAMS = (100, 16, 8, 4)  # pyctcdecode's default, and ours
_PEER_WEIGHTS = list(product((0.3, 0.5, 0.75, 1.0), (-1.5, 0.0, 1.5), (-10.0, -5.0, -2.0)))

Timed = tuple[list[str], float]  # the texts, and the seconds


def _peers_python(out: Path) -> Path:
    """pyctcdecode pins numpy, so it has an environment of its own."""
    python, uv = out / "pyctcdecode/bin/python", Path(sys.executable).with_name("uv")
    if not python.exists():
        subprocess.run(
            [uv, "-q", "venv", "--python", sys.executable, python.parents[1]], check=True
        )
    subprocess.run([uv, "-q", "pip", "install", "-p", python, "pyctcdecode", "kenlm"], check=True)
    return python


def _peer(python: Path, output: Output, lm: Path, trials: list[tuple[int, Weights]]) -> list[Timed]:
    np.savez(arrays := lm.with_suffix(".npz"), *output.log_probs)
    vocabulary = output.vocabulary
    # It takes one blank, and the other marks never come.
    labels = [
        x if vocabulary.is_spoken(n) else chr(0xE000 + n) for n, x in enumerate(vocabulary.symbols)
    ]
    labels[vocabulary.blank] = ""
    arguments = json.dumps([labels, str(lm), str(arrays), trials])
    script = Path(__file__).with_name("peer_search.py")
    return json.loads(subprocess.check_output([python, script, arguments]))


def _ours(output: Output, options: SearchOptions) -> Timed:
    search = options.search(output.vocabulary)
    search.text(output.log_probs[0])  # loads the compiled code
    began = time.perf_counter()
    return output.texts(search), time.perf_counter() - began


def _errors(output: Output, texts: list[str]) -> list[int]:
    return [total(kind).count for kind in output.score(texts)]


def _cases(args: argparse.Namespace) -> Iterator[tuple[Path, Output, Output]]:
    """Yields each case's language model, and the network's output on `valid` and `test`."""
    for corpus in corpora_of(args):
        lm = corpus.lm("own")
        yield lm, *corpus.outputs(corpus.baseline)
        if corpus.language == "English":
            print(f"\n## {_ENGLISH_MODEL} as it is\n")
            names = "valid", "test"
            valid, test = (output_of(_ENGLISH_MODEL, corpus.data, x, args.device) for x in names)
            lower = replace(test.vocabulary, symbols=tuple(map(str.lower, test.vocabulary.symbols)))
            yield lm, valid._replace(vocabulary=lower), test._replace(vocabulary=lower)


def speed(args: argparse.Namespace) -> None:
    """The open search beside pyctcdecode, each with its best weights on `valid`."""
    python = _peers_python(args.out)
    for case in _cases(args):
        _compare(python, *case)


def _compare(python: Path, lm: Path, valid: Output, test: Output) -> None:
    search = SearchOptions(lm).search(valid.vocabulary)
    weights = walk_downhill(
        search, cache(lambda x: _errors(valid, valid.texts(search.reweighted(x))))
    )
    tried = _peer(python, valid, lm, [(OPEN.beam, x) for x in _PEER_WEIGHTS])
    _, theirs = min(zip((_errors(valid, x) for x, _ in tried), _PEER_WEIGHTS, strict=True))
    print(f"Our weights are {weights}, and pyctcdecode's {theirs}.\n")

    tuned = SearchOptions(lm, None, None, *weights[:2], new_word_score=weights[2])
    ours = {f"Ours, beam {n}": replace(tuned, beam=n) for n in _BEAMS}
    ours["Ours, not tuned"] = SearchOptions(lm)
    ours["Closed, not tuned"] = SearchOptions(lm, open_vocabulary=False)
    peers = {f"pyctcdecode, beam {n}": (n, theirs) for n in _BEAMS}
    rounds = [
        [*(_ours(test, x) for x in ours.values()), *_peer(python, test, lm, [*peers.values()])]
        for _ in range(_ROUNDS)
    ]
    results = dict(zip([*ours, *peers], zip(*rounds, strict=True), strict=True))
    medians = {name: statistics.median(x for _, x in own) for name, own in results.items()}
    rows = []
    for name, own in results.items():
        rates = (f"{total(kind).percent:.1f}" for kind in test.score(own[0][0]))
        peer = medians.get(name.replace("Ours", "pyctcdecode")) if "Ours" in name else None
        ratio = f"{peer / medians[name]:.1f}" if peer else ""
        rows.append([name, *rates, f"{spread([x for _, x in own]):.3f}", ratio])
    print(table(["Search", "WER", "CER", "Seconds", "Times as fast"], rows), flush=True)


def overhead(args: argparse.Namespace) -> None:
    """The whole of `w2v transcribe` on the test clips, with and without --lm, turn by turn."""
    for corpus in corpora_of(args):
        split = load_split(corpus.data, "test", "ltr", None)
        command = [Path(sys.executable).with_name("w2v"), "transcribe", _ENGLISH_MODEL]
        command += [*map(split.location, range(len(split))), "--device", args.device]
        seconds: dict[tuple, list[float]] = {("--no-lm",): [], ("--lm", corpus.lm("own")): []}
        for flags in [*seconds] * _ROUNDS:
            began = time.perf_counter()
            subprocess.run([*command, *flags], capture_output=True, check=True)
            seconds[flags].append(time.perf_counter() - began)
        plain, searched = seconds.values()
        longer = statistics.median(searched) / statistics.median(plain) - 1
        print(f"{spread(plain):.1f} s without, and {spread(searched):.1f} s with: {longer:+.1%}.")
