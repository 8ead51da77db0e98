"""`w2v average`, `w2v export` and `w2v lm`, which each write one model."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from w2v_plugin.cli import add_blank_argument, add_encoding
from w2v_plugin.cli.prepare import add_cleaning
from w2v_plugin.decode.scoring import describe_unknown_words
from w2v_plugin.errors import EXAMPLES, MAX_ORDER, InputError, printable
from w2v_plugin.outputs import refuse_to_replace
from w2v_plugin.prepare import TextOptions


def add_average_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", type=Path, nargs="+", metavar="SOURCE", help="a run's folder, or checkpoints")
    add("out", type=Path, metavar="OUT.pt", help="the file to write")
    add("--overwrite", action="store_true", help="replace OUT.pt if it exists")
    which = parser.add_mutually_exclusive_group().add_argument
    which("--best", type=int, metavar="N", help="those with the best validation scores")
    which("--last", type=int, metavar="N", help="those with the most updates")


def run_average(args: argparse.Namespace) -> int:
    from w2v_plugin.checkpoints.average import average
    from w2v_plugin.run.save_dir import choose, distinct, list_checkpoints

    count = args.last if args.best is None else args.best
    if count is None and any(source.is_dir() for source in args.sources):
        raise InputError("say which of the folder's checkpoints to take: --best N or --last N.")
    if (len(args.sources) if count is None else count) < 2:
        raise InputError("an average needs 2 checkpoints or more, and then the file to write.")
    kept = list_checkpoints(args.sources)
    refuse_to_replace([args.out], overwrite=args.overwrite, sources=[x.path for x in kept])
    if count is not None:
        kept = choose(kept, count, by_score=args.best is not None)
    elif len(kept := distinct(kept)) < 2:
        raise InputError("those files are one checkpoint. Name different ones.")
    average([checkpoint.path for checkpoint in kept], args.out)
    print(f"Wrote {args.out}, the mean of:", *(f"  {checkpoint}" for checkpoint in kept), sep="\n")
    return 0


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a fine-tuned file, folder or hub name")
    add_blank_argument(parser)
    add("--language", metavar="CODE", help="the adapters to choose, or the name to give a file's")
    out = "the folder to write; for fairseq, also a file name that ends in .pt"
    add("out", metavar="OUT", type=Path, help=out)
    to = "the library that will load it, or only a language's small file for transformers"
    add("--to", required=True, choices=("transformers", "onnx", "fairseq", "mms-adapter"), help=to)
    add("--int8", action="store_true", help="for onnx: smaller, and faster on a CPU")
    add("--overwrite", action="store_true", help="replace an earlier export, with its README.md")


def run_export(args: argparse.Namespace) -> int:
    from w2v_plugin.export.write import export

    options = args.blank, args.language, args.int8, args.overwrite
    path, difference = export(args.model, args.out, args.to, *options)
    library = {"fairseq": "fairseq", "onnx": "onnxruntime"}.get(args.to, "transformers")
    # An export that differs by more is refused.
    verdict = "That is normal for 8-bit weights." if args.int8 else "That is only rounding."
    print(f"Wrote {path}. In {library} its logits are within {difference:.1e} of ours. {verdict}")
    return 0


def add_lm_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("texts", type=Path, nargs="+", metavar="TEXT", help="plain text, with a sentence a line")
    add("out", type=Path, metavar="OUT.arpa", help="the file to write")
    add("--order", type=int, choices=range(2, MAX_ORDER + 1), default=3, help="default: 3")
    add("--overwrite", action="store_true", help="replace OUT.arpa if it exists")
    add_encoding(parser)
    add_cleaning(parser.add_argument_group("cleaning the text, as in w2v prepare").add_argument)


def run_lm(args: argparse.Namespace) -> int:
    from w2v_plugin.prepare.report import Findings, describe_findings
    from w2v_plugin.search.kneser_ney import build_lm, read_sentences

    if args.out.is_dir() or args.out.suffix.lower() != ".arpa":  # a text, if OUT was forgotten
        raise InputError(f"{args.out}: the last name is the file to write, and must end in .arpa.")
    refuse_to_replace([args.out], overwrite=args.overwrite, sources=args.texts)
    options, findings = TextOptions(args.case, args.turkish_i, args.keep, args.replace), Findings()
    sentences = read_sentences(args.texts, options, args.encoding, findings)
    lm = build_lm(sentences, args.order, args.out)
    lines = [
        f"Wrote {args.out}: {lm.ngrams:,} n-grams of up to {lm.order} words, from {lm.sentences:,} "
        f"sentences with {lm.words:,} words, {lm.different_words:,} of them different.",
        f"It will lack about {lm.unknown_percent:.1f}% of the words in new text of the same kind.",
        f"  {describe_unknown_words(lm.unknown_percent)}",
        *describe_findings(findings, EXAMPLES),
        f"Next: w2v transcribe MODEL AUDIO --lm {shlex.quote(str(args.out))}",
    ]
    print(*map(printable, lines), sep="\n")
    return 0
