"""The options and the progress bar that `transcribe`, `evaluate` and `align` share."""

from __future__ import annotations

import argparse
import io
import logging
import re
import shlex
import sys
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from w2v_plugin.cli.arguments import add_encoding
from w2v_plugin.decode.search.base import HOT_WORD_SCORE, LEXICON, OPEN
from w2v_plugin.device_names import DEVICE_NAMES
from w2v_plugin.errors import InputError

if TYPE_CHECKING:
    from w2v_plugin.decode.recognizer import Recognizer

logger = logging.getLogger(__name__)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint, a folder or a hub name")
    parser.add_argument(
        "--device",
        type=_device,
        default="auto",
        help=f"auto, {', '.join(DEVICE_NAMES)}, or one of several, as gpu:1 (default: auto)",
    )
    add_blank_argument(parser)
    parser.add_argument("--language", metavar="CODE", help="the adapters of an MMS model, as tur")
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--bf16",
        action="store_const",
        const=True,
        help="always multiply in half precision (default: for much audio, after a check)",
    )
    add("--fp32", dest="bf16", action="store_const", const=False, help="never use half precision")


def _device(name: str) -> str:
    if name not in ("auto", *DEVICE_NAMES) and not re.fullmatch(r"(gpu|cuda|tpu|xla):[0-9]+", name):
        raise argparse.ArgumentTypeError(
            f"invalid choice: {name!r} (choose from auto, {', '.join(DEVICE_NAMES)}, gpu:N, tpu:N)"
        )
    return name


def add_search_arguments(parser: argparse.ArgumentParser) -> None:
    def defaults(name: str) -> str:
        return f"default: {getattr(OPEN, name):g}, or {getattr(LEXICON, name):g} if closed"

    add = parser.add_argument_group("language model").add_argument
    add("--lm", type=Path, metavar="FILE", help="an ARPA file, a KenLM binary, or their folder")
    add(
        "--open-vocabulary",
        action=argparse.BooleanOptionalAction,
        help="spell out the words that the language model lacks (the default), or write only its "
        "own: the closed search",
    )
    add("--lexicon", type=Path, metavar="FILE", help="the only words to write, with spellings")
    add("--beam", type=int, metavar="N", help=defaults("beam"))
    add("--lm-weight", type=float, metavar="X", help=defaults("weight"))
    add("--word-score", type=float, metavar="X", help=defaults("word_score"))
    add = parser.add_argument_group("names and terms to favour").add_argument
    add("--hot-word", action="append", default=[], metavar="PHRASE", help="repeatable")
    add("--hot-words", type=Path, metavar="FILE", help="with one on each line")
    add("--hot-word-score", type=float, metavar="X", help=f"a letter (default: {HOT_WORD_SCORE:g})")
    add_encoding(parser, "--hot-words and --lexicon files")


def add_blank_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--blank",
        metavar="TOKEN",
        help="a transformers model's blank, or its number (default: found from the model's output)",
    )


def load_model(args: argparse.Namespace, **search: Any) -> Recognizer:
    from w2v_plugin.backends import has_tpu
    from w2v_plugin.decode.recognizer import Recognizer

    model = {name: getattr(args, name) for name in ("device", "bf16", "blank", "language")}
    recognizer = Recognizer.load(args.model, **model, **search)
    # A process keeps a TPU until it ends, so only a command takes one unasked.
    if args.device == "auto" and has_tpu():
        recognizer.acoustic.spare_device = "tpu"
    return recognizer


def load_recognizer(args: argparse.Namespace) -> Recognizer:
    """With the search that the options ask for."""
    if args.open_vocabulary is False and args.lm is None:
        raise InputError("--no-open-vocabulary keeps to a language model's words. Give --lm.")
    names = "lm", "lexicon", "beam", "lm_weight", "word_score", "open_vocabulary", "hot_word_score"
    if args.encoding and not (args.hot_words or args.lexicon):
        raise InputError("--encoding is for the files of --hot-words and --lexicon. Drop it.")
    listed = _read_hot_words(args.hot_words, args.encoding) if args.hot_words else ()
    search = {name: getattr(args, name) for name in names}
    search["encoding"] = args.encoding if args.lexicon else None
    recognizer = load_model(args, hot_words=[*args.hot_word, *listed], **search)
    if recognizer.has_language_model and args.lm is None:
        folder = shlex.quote(f"{args.model.rstrip('/')}/language_model")
        logger.info(f"The model has a language model. To use it: --lm {folder}")
    return recognizer


def _read_hot_words(path: Path, encoding: str | None) -> list[str]:
    from w2v_plugin.text.files import read_text

    phrases = [line.strip() for line in read_text(path, encoding).split("\n")]
    for number, phrase in enumerate(phrases, 1):
        if re.search(r"\S\s*[,;\t]\s*[^\s,;]", phrase):
            raise InputError(
                f"{path}:{number}: {phrase[:80]!r} looks like several hot words, or one with a "
                "weight. Put one word or phrase on each line, with no comma, semicolon or tab."
            )
    if not (phrases := [phrase for phrase in phrases if phrase.strip(",;")]):
        raise InputError(f"{path} holds no hot word. Put one word or phrase on each line.")
    return phrases


def set_output_encoding(kind: str) -> None:
    """Every format but the plain table is UTF-8, in any locale."""
    if kind != "text" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


def progress_bar(title: str, seconds: float | None = None) -> tqdm:
    """Counts seconds of audio, on standard error if that is a terminal."""
    if seconds:
        layout = "{desc}: {percentage:3.0f}% |{bar}| {elapsed}, {remaining} to go"
    else:
        layout = "{desc}: {n:.0f} s of audio in {elapsed}{postfix}"
    # Rounding in the sum must not carry the count past the total, which tqdm would then drop.
    total = seconds + 1e-3 if seconds else None
    return tqdm(desc=title, total=total, bar_format=layout, disable=None, leave=False)


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
