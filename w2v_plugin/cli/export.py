"""`w2v export`: write a model for transformers, onnxruntime or stock fairseq."""

from __future__ import annotations

import argparse
from pathlib import Path

from w2v_plugin.cli.transcribe import add_blank_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a fine-tuned file, folder or hub name")
    add_blank_argument(parser)
    parser.add_argument(
        "--language", metavar="CODE", help="the adapters to choose, or the name to give a file's"
    )
    parser.add_argument(
        "out",
        metavar="OUT",
        type=Path,
        help="the folder to write; for fairseq, also a file name that ends in .pt",
    )
    parser.add_argument(
        "--to",
        required=True,
        choices=("transformers", "onnx", "fairseq", "mms-adapter"),
        help="the library that will load it, or only a language's small file for transformers",
    )
    parser.add_argument(
        "--int8", action="store_true", help="for onnx: smaller, and faster on a CPU"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an earlier export, with its README.md"
    )


def run(args: argparse.Namespace) -> int:
    from w2v_plugin.checkpoints.export import export

    options = args.blank, args.language, args.int8, args.overwrite
    path, difference = export(args.model, args.out, args.to, *options)
    library = {"fairseq": "fairseq", "onnx": "onnxruntime"}.get(args.to, "transformers")
    print(f"Wrote {path}. In {library} its logits are within {difference:.1e} of ours.")
    return 0
