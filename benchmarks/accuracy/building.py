"""`w2v lm` beside KenLM's `lmplz`.

The text is Debian's `dict-gcide`, `dict-wn` and `dict-foldoc`, of which KenLM scores one held-out
line in 200. `lmplz` gets the text already cleaned, and our time includes the cleaning. On 10.4
million words and a Xeon, both gave a perplexity of 134.21 at order 3 and 103.18 at order 5. We took
49 and 74 s in about 1.1 GB, and `lmplz` 12 and 23 s in under 0.5 GB.
"""

from __future__ import annotations

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.accuracy import debian
from benchmarks.accuracy.english import w2v
from benchmarks.processes import execute
from benchmarks.summary import Run, table
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import TextOptions
from w2v_plugin.prepare.report import Findings
from w2v_plugin.search.kneser_ney import END, read_sentences

_SIZES = ((1000, 3), (10_000_000, 3), (10_000_000, 5))  # words, and the order
_HELD_OUT = 200  # one line in so many


def _cleaned(path: Path) -> list[str]:
    words, tokens = read_sentences([path], TextOptions(), None, Findings())
    lines = np.split(np.array(words, object)[tokens], np.flatnonzero(tokens == END)[:-1] + 1)
    return [" ".join(line[1:-1]).replace("<unk>", "unk") for line in lines]


def _cells(run: Run, arpa: Path, held_out: list[str]) -> list[str]:
    import kenlm

    if "error" in run:
        raise InputError(f"lmplz {run['error']}")
    model = kenlm.Model(str(arpa))
    tokens = sum(len(line.split()) + 1 for line in held_out)
    perplexity = 10 ** -(sum(map(model.score, held_out)) / tokens)
    return [f"{perplexity:.2f}", f"{run['wall']:.1f}", f"{run['memory'] / 1e9:.2f}"]


def lm(args: argparse.Namespace) -> None:
    """Perplexity, time and memory on Debian's dictionaries. `lmplz` has to be on the PATH."""
    if not (lmplz := shutil.which("lmplz")):
        raise InputError("lmplz was not found. Build it from kenlm's source package, with CMake.")
    lines, rows = debian.dictionaries(args.out), []
    with tempfile.TemporaryDirectory(dir=args.out) as name:
        raw, clean, arpa, log = (Path(name, x) for x in ("raw.txt", "clean.txt", "lm.arpa", "log"))
        raw.write_text("\n".join(lines[::_HELD_OUT]))
        held_out = _cleaned(raw)
        del lines[::_HELD_OUT]
        sizes = np.cumsum([len(line.split()) for line in lines])
        for words, order in _SIZES:
            raw.write_text("\n".join(lines[: np.searchsorted(sizes, words) + 1]))
            clean.write_text("".join(f"{line}\n" for line in _cleaned(raw)))
            arpa.unlink(missing_ok=True)
            ours = _cells(w2v(log, "lm", raw, arpa, "--order", order), arpa, held_out)
            command = [lmplz, "-o", order, "-S", "1G", "-T", name, "--discount_fallback"]
            run = execute([*map(str, [*command, "--text", clean, "--arpa", arpa])], log, {})
            count = f"{len(clean.read_text().split()):,}"
            rows.append([count, str(order), *ours, *_cells(run, arpa, held_out)])
    figures = [f"{who} {x}" for who in ("Our", "lmplz's") for x in ("perplexity", "seconds", "GB")]
    print(table(["Words", "Order", *figures], rows))
