"""`w2v prepare`: from a corpus as it is to manifests, labels and a dictionary."""

from __future__ import annotations

import argparse
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from w2v_plugin.prepare.options import Options, SplitOptions, TableOptions, TextOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        type=Path,
        metavar="SOURCE",
        help="a CSV, TSV or JSON Lines table or its folder, a LibriSpeech tree, a Kaldi folder, "
        "or a folder of audio files with .txt files beside them",
    )
    add("out", type=Path, metavar="OUT", help="the folder to write")
    add("--overwrite", action="store_true", help="replace files that OUT already holds")
    add("--skip-bad", action="store_true", help="leave out broken clips, and list them")
    add("--max-seconds", type=_seconds, metavar="S", help="leave out longer clips, and list them")
    add("--convert", action="store_true", help="copy the audio into OUT as 16 kHz mono FLAC")

    add = parser.add_argument_group("reading the source").add_argument
    column = {"audio": "", "text": "", "speaker": ", or `none`", "split": ", or `none`"}
    for role, other in column.items():
        add(f"--{role}-column", metavar="COLUMN", help=f"its name, or its number from 1{other}")
    add("--audio-root", type=Path, metavar="FOLDER", help="where relative audio paths start")
    add("--encoding", metavar="NAME", help="of text that is not Unicode, such as cp1251")

    add = parser.add_argument_group("cleaning the text").add_argument
    add("--case", choices=("lower", "upper", "keep"), default="lower", help="default: lower")
    add(
        "--turkish-i",
        action=argparse.BooleanOptionalAction,
        help="pair I with dotless i when changing case (default: as the text suggests)",
    )
    add("--keep", type=_marks, default="", metavar="MARKS", help="punctuation to keep")
    add(
        "--replace",
        type=_replacement,
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="replace text before the other steps; NEW may be empty; can be repeated",
    )

    add = parser.add_argument_group("where the source has no validation split").add_argument
    add(
        "--valid-share",
        type=_share,
        metavar="SHARE",
        help="of the clips to hold out (default: 0.1, up to 3000 clips)",
    )
    add("--seed", type=int, help="picks the clips to hold out (default: 0)")
    add("--ignore-speakers", action="store_true", help="let a speaker be in both splits")


def run(args: argparse.Namespace) -> int:
    from w2v_plugin.prepare.pipeline import prepare

    values = vars(args) | {"replace": tuple(args.replace)}

    def build(kind: Any) -> Any:
        return kind(**{field.name: values[field.name] for field in fields(kind)})

    values |= {"table": build(TableOptions), "text": build(TextOptions)}
    values |= {"split": build(SplitOptions)}
    report = prepare(args.source, args.out, build(Options))
    # The alphabet may hold letters that the terminal's encoding lacks.
    encoding = sys.stdout.encoding or "utf-8"
    print(report.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{word!r} is not a number") from None


def _seconds(word: str) -> float:
    if not _number(word) > 0:
        raise argparse.ArgumentTypeError("give a number of seconds above 0")
    return float(word)


def _share(word: str) -> float:
    if not 0 <= _number(word) < 1:
        raise argparse.ArgumentTypeError("give a share from 0 to below 1, such as 0.1 for 10%")
    return float(word)


def _marks(word: str) -> str:
    if "|" in word:
        raise argparse.ArgumentTypeError("| cannot be kept: it ends words in the labels")
    return word


def _replacement(word: str) -> tuple[str, str]:
    # The search starts at the second character, so that `==equals` replaces the sign itself.
    cut = word.find("=", 1)
    if cut < 0:
        raise argparse.ArgumentTypeError("write OLD=NEW, such as '&= and '")
    return word[:cut], word[cut + 1 :]
