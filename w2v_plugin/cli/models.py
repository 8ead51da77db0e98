"""`w2v average`, `w2v export` and `w2v lm`, which each write one model."""

from __future__ import annotations

import argparse
import os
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
    from w2v_plugin.checkpoints.onnx_folder import refuse_onnx
    from w2v_plugin.run.save_dir import SaveDir, choose, distinct, list_checkpoints

    for source in args.sources:
        if not SaveDir(str(source), "").files():  # a run's folder may hold an export too
            refuse_onnx(source)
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
    to = "the library that will load it, a web page, or only a language's file for transformers"
    targets = "transformers", "onnx", "sherpa-onnx", "web", "fairseq", "mms-adapter"
    add("--to", required=True, choices=targets, help=to)
    add("--int8", action="store_true", help="for onnx, sherpa-onnx and web: smaller and faster")
    no_lm = "leave out the tuned language model, which holds much of the training text"
    add("--no-lm", action="store_true", help=no_lm)
    runtime = "for web: the package onnxruntime-web, as a file or folder (default: npm fetches it)"
    add("--web-runtime", type=Path, metavar="PACKAGE", help=runtime)
    add("--overwrite", action="store_true", help="replace an earlier export, with its README.md")


def run_export(args: argparse.Namespace) -> int:
    from w2v_plugin.export.targets import ExportOptions
    from w2v_plugin.export.write import export

    done = export(ExportOptions(*(getattr(args, name) for name in ExportOptions._fields)))
    guide = " Its README.md says how to run it." if done.path.is_dir() else ""
    lines = [f"Wrote {done.path}.{guide}", *done.distance.describe()]
    if args.int8:
        lines += ["To compare the two on your own speech, with your data folder as DATA:"]
        lines += [f"  {shlex.join(command)}" for command in _comparing_commands(args)]
    if done.has_lm and done.holds_lm:
        lines.append(
            "It includes the tuned language model, which `w2v` will use. That holds much of the "
            "training text, and anyone with the folder can read it. --no-lm leaves it out."
        )
    elif done.has_lm:
        lines.append(
            f"The tuned language model is not included, as --to {args.to} has no use for one. "
            "Expect the text of `w2v transcribe --no-lm`."
        )
    print(*map(printable, lines), sep="\n")
    return 0


def _comparing_commands(args: argparse.Namespace) -> list[list[str]]:
    """Returns the commands that score an int8 export beside its original, both greedily."""
    from w2v_plugin.checkpoints.onnx_folder import find_graph

    model, out, commands = [args.model], str(args.out), []
    if args.blank is not None:
        model += ["--blank", args.blank]
    # For a file, --language only gave the export a name.
    if args.language is not None and not os.path.isfile(os.path.expanduser(args.model)):
        model += ["--language", args.language]
    # `w2v` runs neither a page nor a graph beside another model, so the weights are exported again.
    if args.to == "web" or not find_graph(out):
        out = f"{os.path.abspath(out)}-onnx"
        commands.append(["w2v", "export", model[0], out, *model[1:], "--to", "onnx", "--int8"])
    return [
        *commands,
        ["w2v", "evaluate", model[0], "DATA", *model[1:], "--compare", out, "--no-lm"],
    ]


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
