"""The options of a model and of its search, which `transcribe`, `align` and `evaluate` share."""

from __future__ import annotations

import argparse
import gc
import logging
import os
import re
import shlex
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from w2v_plugin.cli import add_blank_argument, add_encoding
from w2v_plugin.errors import InputError
from w2v_plugin.host import DEVICE_NAMES
from w2v_plugin.search.greedy import HOT_WORD_SCORE, LEXICON, OPEN
from w2v_plugin.search.hot_words import read_hot_words

if TYPE_CHECKING:
    from w2v_plugin.checkpoints.kept_lm import KeptLm
    from w2v_plugin.decode.recognizer import Recognizer

logger = logging.getLogger(__name__)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint, a folder, a hub name or an ONNX export")
    devices = f"auto, {', '.join(DEVICE_NAMES)}, or one of several, as gpu:1 (default: auto)"
    add("--device", type=_device, default="auto", help=devices)
    add_blank_argument(parser)
    add("--language", metavar="CODE", help="the adapters of an MMS model, as tur")
    letters = "write only these letters, as in a-zäöüß, or those of this text file"
    add("--alphabet", metavar="LETTERS|FILE", help=letters)
    add = parser.add_mutually_exclusive_group().add_argument
    half = "always multiply in half precision (default: for much audio, after a check)"
    add("--bf16", action="store_const", const=True, help=half)
    add("--fp32", dest="bf16", action="store_const", const=False, help="never use half precision")


def _device(name: str) -> str:
    if name not in ("auto", *DEVICE_NAMES) and not re.fullmatch(r"(gpu|cuda|tpu|xla):[0-9]+", name):
        raise argparse.ArgumentTypeError(
            f"invalid choice: {name!r} (choose from auto, {', '.join(DEVICE_NAMES)}, gpu:N, tpu:N)"
        )
    return name


def add_search_arguments(
    parser: argparse.ArgumentParser, text_files: str = "--alphabet, --hot-words and --lexicon files"
) -> None:
    def defaults(name: str) -> str:
        return f"default: {getattr(OPEN, name):g}, or {getattr(LEXICON, name):g} if closed"

    add = parser.add_argument_group("language model").add_argument
    add(
        "--lm",
        type=Path,
        metavar="FILE",
        help="an ARPA file, a KenLM binary, or their folder (default: the one that training kept)",
    )
    add("--no-lm", action="store_true", help="do not use the one that training kept")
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
    add(
        "--new-word-score",
        type=float,
        metavar="X",
        help="for each letter that no known word has there (default: 0)",
    )
    add = parser.add_argument_group("names and terms to favour").add_argument
    add("--hot-word", action="append", default=[], metavar="PHRASE", help="repeatable")
    add("--hot-words", type=Path, metavar="FILE", help="with one on each line")
    add("--hot-word-score", type=float, metavar="X", help=f"a letter (default: {HOT_WORD_SCORE:g})")
    add_encoding(parser, text_files)
    parser.set_defaults(encoded_files=text_files)


def alphabet_file(args: argparse.Namespace) -> Path | None:
    """Returns --alphabet if it names a file."""
    return Path(args.alphabet) if args.alphabet and os.path.exists(args.alphabet) else None


def load_model(args: argparse.Namespace, **search: Any) -> Recognizer:
    """Loads the model that the options of `add_model_arguments` name."""
    from w2v_plugin.backends import has_tpu
    from w2v_plugin.decode.recognizer import Recognizer

    names = "device", "bf16", "blank", "language", "alphabet"
    model = {name: getattr(args, name) for name in names}
    model["encoding"] = args.encoding if alphabet_file(args) or search.get("lexicon") else None
    # Looking for garbage again and again while Numba loads would take a quarter of a second.
    gc.disable()
    try:
        recognizer = Recognizer.load(args.model, **model, **search)
    finally:
        gc.enable()
    # A process keeps a TPU until it ends, so only a command takes one unasked.
    if args.device == "auto" and has_tpu():
        recognizer.acoustic.spare_device = "tpu"
    return recognizer


def choose_lm(args: argparse.Namespace) -> KeptLm | None:
    """Fills in `args.lm` and its weights from the language model that training has kept."""
    from w2v_plugin.checkpoints.kept_lm import find_kept_lm

    if args.no_lm and args.lm is not None:
        raise InputError("--lm and --no-lm contradict each other. Leave one of them out.")
    if args.no_lm or args.lm is not None:
        return None
    if not (found := find_kept_lm(args.model, args.language)):
        return None
    args.lm, kept = found
    if args.open_vocabulary is not False and args.lexicon is None:
        given = args.lm_weight, args.word_score, args.new_word_score
        args.lm_weight, args.word_score, args.new_word_score = kept.weights(given)
    logger.info(f"Using the language model {args.lm}. To leave it out, add --no-lm.")
    return kept


def load_recognizer(args: argparse.Namespace, encoding_is_used: bool = False) -> Recognizer:
    """Loads the model with the search that the options ask for.

    `encoding_is_used` says that the command has read files of its own with --encoding.
    """
    if args.open_vocabulary is False and args.lm is None:
        raise InputError("--no-open-vocabulary keeps to a language model's words. Give --lm.")
    if args.encoding and not (
        args.hot_words or args.lexicon or alphabet_file(args) or encoding_is_used
    ):
        raise InputError(f"--encoding is for {args.encoded_files}. Drop it.")
    listed = read_hot_words(args.hot_words, args.encoding) if args.hot_words else ()
    weights = "lm_weight", "word_score", "new_word_score", "hot_word_score"
    search = {
        name: getattr(args, name) for name in ("lexicon", "beam", "open_vocabulary", *weights)
    }
    search["lm"] = args.lm or False
    recognizer = load_model(args, hot_words=[*args.hot_word, *listed], **search)
    if recognizer.has_language_model and args.lm is None and not args.no_lm:
        folder = shlex.quote(f"{args.model.rstrip('/')}/language_model")
        logger.info(f"The model has a language model. To use it: --lm {folder}")
    return recognizer


def clock(seconds: float) -> str:
    """Returns a length of time as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))
