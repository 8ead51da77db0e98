"""`w2v average` and `w2v export`, which make one model file from others."""

from __future__ import annotations

import argparse
from pathlib import Path

from w2v_plugin.cli.transcribe import add_blank_argument
from w2v_plugin.errors import InputError
from w2v_plugin.outputs import refuse_to_replace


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
    add(
        "out",
        metavar="OUT",
        type=Path,
        help="the folder to write; for fairseq, also a file name that ends in .pt",
    )
    add(
        "--to",
        required=True,
        choices=("transformers", "onnx", "fairseq", "mms-adapter"),
        help="the library that will load it, or only a language's small file for transformers",
    )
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
