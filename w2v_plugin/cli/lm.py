"""`w2v lm TEXT... OUT.arpa`"""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from w2v_plugin.cli import add_encoding
from w2v_plugin.cli.prepare import add_cleaning
from w2v_plugin.decode.scoring import describe_unknown_words
from w2v_plugin.errors import MAX_ORDER, InputError, printable
from w2v_plugin.outputs import refuse_to_replace
from w2v_plugin.prepare import TextOptions

_EXAMPLES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("texts", type=Path, nargs="+", metavar="TEXT", help="plain text, with a sentence a line")
    add("out", type=Path, metavar="OUT.arpa", help="the file to write")
    add("--order", type=int, choices=range(2, MAX_ORDER + 1), default=3, help="default: 3")
    add("--overwrite", action="store_true", help="replace OUT.arpa if it exists")
    add_encoding(parser)
    add_cleaning(parser.add_argument_group("cleaning the text, as in w2v prepare").add_argument)


def run(args: argparse.Namespace) -> int:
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
        *describe_findings(findings, _EXAMPLES),
        f"Next: w2v transcribe MODEL AUDIO --lm {shlex.quote(str(args.out))}",
    ]
    print(*map(printable, lines), sep="\n")
    return 0
