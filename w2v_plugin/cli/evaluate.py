"""`w2v evaluate MODEL DATA --split NAME`"""

from __future__ import annotations

import argparse
import os
from itertools import chain
from pathlib import Path

from w2v_plugin.cli.recognition import add_model_arguments, add_search_arguments, alphabet_file
from w2v_plugin.corpus.provenance import PROVENANCE, provenance_of
from w2v_plugin.errors import InputError
from w2v_plugin.outputs import refuse_to_replace, replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_search_arguments(parser)
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="the folder of manifests")
    add("--split", default="valid", metavar="NAME", help="default: valid")
    add("--labels", metavar="SUFFIX", help="of the label files (default: ltr, or phn for phones)")
    add("--worst", type=int, default=5, metavar="N", help="clips to show (default: 5)")
    suspects = "list the clips whose text the model most disbelieves, to find wrong labels"
    add("--suspects", type=int, default=0, metavar="N", help=suspects)
    add("--hypotheses", type=Path, metavar="FILE", help="write every clip's result as a table")
    add("--report", type=Path, metavar="FILE.html", help="write a page of tables, clips and audio")
    add("--overwrite", action="store_true", help="replace that table or page if it exists")
    add("--tune", metavar="SPLIT", help="first choose the language model's weights on this split")
    about = (
        "The language model's options, --tune, --alphabet and the hot words apply to both models."
    )
    add = parser.add_argument_group("comparison", about).add_argument
    add(
        "--compare", metavar="OTHER", help="a second model, to test against MODEL on the same clips"
    )
    add("--compare-blank", metavar="TOKEN", help="as --blank, for OTHER")
    add("--compare-language", metavar="CODE", help="as --language, for OTHER")


def run(args: argparse.Namespace) -> int:
    from w2v_plugin.cli.evaluate_models import check_models
    from w2v_plugin.cli.evaluate_output import print_findings
    from w2v_plugin.decode.findings import SplitFindings
    from w2v_plugin.decode.report_page import render_page

    outputs = _check(args)
    model, *others = models = check_models(args)
    sources = chain.from_iterable(x.sources() for x in models)
    refuse_to_replace(outputs, overwrite=True, sources=sources)
    provenance = provenance_of(model.splits[args.split], args.data)
    doubts = args.suspects > 0 or args.report is not None
    results = [model.score(provenance, doubts)]
    for other in others:
        model.unload()
        results.append(other.score(provenance, doubts=False))
    findings = SplitFindings(args.split, any(x.trains_on_split() for x in models), results)
    try:
        if args.hypotheses:
            _write(args.hypotheses, "".join(findings.table(args.suspects > 0)), args.overwrite)
        if args.report:
            _write(args.report, render_page(findings, args.worst, args.suspects), args.overwrite)
    finally:  # a full disk does not cost the score too
        closed = args.open_vocabulary is False and not args.lexicon
        print_findings(findings, args.worst, args.suspects, closed)
    return 0


def _check(args: argparse.Namespace) -> list[Path]:
    """Refuses the options that would fail after the wait, and returns the files to write."""
    from w2v_plugin.checkpoints.load import model_files
    from w2v_plugin.cli.evaluate_models import split_names_of
    from w2v_plugin.decode.report_page import require_mp3

    for name in ("worst", "suspects"):
        if getattr(args, name) < 0:
            raise InputError(f"--{name} is {getattr(args, name)}. It must be 0 or more.")
    for name in ("blank", "language"):
        if args.compare is None and getattr(args, f"compare_{name}") is not None:
            raise InputError(f"--compare-{name} is for the model of --compare. Leave it out.")
    outputs = {name: path for name in ("hypotheses", "report") if (path := getattr(args, name))}
    if args.overwrite and not outputs:
        raise InputError("--overwrite is for the file of --hypotheses or --report. Leave it out.")
    for name, path in outputs.items():
        if not path.exists() and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise InputError(
                f"--{name} {path}: give a file name in a folder that exists and can be written."
            )
    if len({*map(os.path.realpath, outputs.values())}) < len(outputs):
        raise InputError(f"--hypotheses and --report are both {args.report}. Give two names.")
    if args.report:
        require_mp3()
    models = [file for name in (args.model, args.compare) if name for file in model_files(name)]
    manifests = [args.data / f"{name}.tsv" for name in split_names_of(args)]
    sources = [*models, *manifests, args.data / PROVENANCE, args.lm, args.lexicon, args.hot_words]
    sources.append(alphabet_file(args))
    refuse_to_replace(outputs.values(), overwrite=args.overwrite, sources=filter(None, sources))
    return list(outputs.values())


def _write(path: Path, text: str, overwrite: bool) -> None:
    refuse_to_replace([path], overwrite=overwrite)  # it may have been made since the start
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
