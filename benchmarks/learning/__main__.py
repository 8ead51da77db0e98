"""Measures the held-out CER that each way of fine-tuning reaches in so many minutes on the CPU.

Every point is a whole run that was planned for its time, with its start and its saving. All models
are scored by the same greedy search, on a split that no run has seen. `contenders.py` says what
each one does, and `corpora.py` on what. With the defaults it takes about a day. Results are kept
in --out, and a second call makes only the runs that this code and this kind of processor lack.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.conformers import MODELS
from benchmarks.learning import corpora, curves
from benchmarks.learning.contenders import CONTENDERS, DEMO, OURS, PEERS, SELF_TRAINED, Task
from benchmarks.processes import ROOT
from benchmarks.summary import Run
from w2v_plugin.backends import open_backend
from w2v_plugin.backends.base import type_name
from w2v_plugin.corpus.split import load_held_out
from w2v_plugin.decode.evaluation import evaluate
from w2v_plugin.decode.recognizer import Recognizer
from w2v_plugin.errors import InputError


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/learning"), help="default: %(default)s")
    add("--model", default="facebook/wav2vec2-base-960h")
    names = *corpora.NAMES, *corpora.FEW_LABELS
    add("--corpora", nargs="+", choices=names, default=names)
    add("--mboshi", type=Path, metavar="FOLDER", help="a clone of that corpus")
    add("--speechocean", type=Path, metavar="FOLDER", help="a clone of speechocean762")
    add("--contenders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    minutes = [0.5, 0.75, 1.5, 3, 15]
    add("--minutes", nargs="+", type=float, default=minutes, help="of our runs; 0 sets no limit")
    add("--peer-minutes", nargs="+", type=float, default=[3, 15])
    add("--large-minutes", nargs="+", type=float, default=[3, 15], help="of Parakeet and Granite")
    add("--few-minutes", nargs="+", type=float, default=[5, 20], help="with 10 labelled minutes")
    add("--seeds", type=int, default=3, help="with 0, it only reports")
    add("--split", choices=("test", "valid"), default="test", help="tune on valid only")
    return parser.parse_args()


def wanted_runs(args: argparse.Namespace) -> Iterator[Run]:
    """Yields a seed's runs together, so that a change in the machine's speed touches them all."""
    lengths = {OURS: args.minutes, DEMO: [None], **dict.fromkeys(PEERS, args.peer_minutes)}
    lengths |= dict.fromkeys(MODELS, args.large_minutes)
    few = {OURS: args.few_minutes, SELF_TRAINED: [max(args.few_minutes)]}
    for seed in range(1, args.seeds + 1):
        for corpus in args.corpora:
            for name in args.contenders:
                for minutes in (few if corpus in corpora.FEW_LABELS else lengths).get(name, ()):
                    yield {"corpus": corpus, "contender": name, "minutes": minutes, "seed": seed}


def source_digest() -> str:
    """Returns a digest of the package and its recipes, on which our contenders' results rest."""
    files = sorted([*ROOT.glob("w2v_plugin/**/*.py"), *ROOT.glob("config/**/*.yaml")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


def scores(model: str | Path, corpus: str, data: Path, args: argparse.Namespace) -> Run:
    """Returns the error rates. A run on accented English is also scored on general English."""
    recognizer = Recognizer.load(model, device="cpu", lm=False)
    found = evaluate(recognizer, load_held_out(data, args.split, "ltr", None))
    rates = {"cer": found.characters.percent, "wer": found.words.percent}
    if corpus == corpora.ACCENTED:
        general = load_held_out(corpora.general_english(args.out), args.split, "ltr", None)
        rates["general_wer"] = evaluate(recognizer, general).words.percent
    return rates


def measure(wanted: Run, args: argparse.Namespace, earlier: list[Run]) -> Run:
    corpus, name = wanted["corpus"], wanted["contender"]
    source = args.speechocean if corpus == corpora.ACCENTED else args.mboshi
    data = corpora.prepared(corpus, args.out, source)
    log = args.out / "logs" / ("-".join(map(str, wanted.values())).replace(" ", "-") + ".log")
    with tempfile.TemporaryDirectory(dir=args.out) as scratch:
        task = Task(args.model, data, wanted["seed"], wanted["minutes"], Path(scratch), log)
        run, model = CONTENDERS[name](task)
        if "error" not in run:
            run |= scores(model, corpus, data, args)
    if name in (OURS, *MODELS):
        known = (
            x.get("before") for x in earlier if (x["corpus"], x["contender"]) == (corpus, name)
        )
        run["before"] = next(known, None) or scores(
            MODELS.get(name, args.model), corpus, data, args
        )
    return run


def main() -> None:
    args, backend = parse_arguments(), open_backend("cpu")
    args.out = args.out.resolve()
    args.out.mkdir(parents=True, exist_ok=True)
    machine = f"{backend.describe()} in {type_name(backend.choose_precision(torch.bfloat16)[0])}"
    setting, record = (
        {"machine": machine, "model": args.model, "split": args.split},
        args.out / "runs.jsonl",
    )
    record.touch()
    stored = map(json.loads, record.read_text("utf-8").splitlines())
    runs = [run for run in stored if setting.items() <= run.items() and "error" not in run]
    source = {"source": source_digest()}
    runs = [run for run in runs if run["contender"] in PEERS or source.items() <= run.items()]
    for wanted in wanted_runs(args):
        if not any(wanted.items() <= run.items() for run in runs):
            runs.append(run := setting | source | wanted | measure(wanted, args, runs))
            with record.open("a", encoding="utf-8") as file:
                print(json.dumps(run), file=file)
            print(json.dumps(run), file=sys.stderr)
    print(f"{args.model} on the {machine}, scored on {args.split}\n\n{curves.report(runs)}")
    if drawn := [run for run in runs if "error" not in run and run["corpus"] in corpora.NAMES]:
        title = f"Fine-tuning {args.model}, {' and '.join(MODELS)} on a {machine}"
        curves.draw(drawn, title, args.out / "learning.svg")


if __name__ == "__main__":
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(str(error))
