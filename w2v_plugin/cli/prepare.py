"""`w2v prepare`: from corpora as they are to manifests, labels and a dictionary."""

from __future__ import annotations

import argparse
import re
import sys
import unicodedata
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from w2v_plugin import prepare
from w2v_plugin.cli import add_encoding, channel_choice, recording_choice
from w2v_plugin.errors import InputError

if TYPE_CHECKING:
    from w2v_plugin.prepare.long_recordings import Aligner

_Add = Callable[..., argparse.Action]
_REPEATABLE = ("tier", "where", "recording", "channel")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    source = "a corpus's folder, or one table, list of texts, Parquet file or annotation file"
    add("sources", type=Path, nargs="+", metavar="SOURCE", help=f"{source}; several are merged")
    add("out", type=Path, metavar="OUT", help="the folder to write: a new or empty one")
    earlier = parser.add_mutually_exclusive_group().add_argument
    grow = "grow the data folder OUT; its clips keep their splits, and its symbols their numbers"
    earlier("--add", action="store_true", help=grow)
    earlier("--overwrite", action="store_true", help="replace what an earlier run wrote in OUT")
    add("--skip-bad", action="store_true", help="leave out broken clips, and list them")
    add("--convert", action="store_true", help="copy the audio into OUT as 16 kHz mono FLAC")
    align = "cut recordings of over --max-seconds (or 15) and their texts, with this recogniser"
    add("--align", metavar="MODEL", help=align)
    _add_reading(parser.add_argument_group("reading the sources"))
    add_cleaning(parser.add_argument_group("cleaning the text").add_argument)
    parser.set_defaults(case="")
    _add_filters(parser.add_argument_group("leaving clips out; each is listed").add_argument)
    _add_splitting(parser.add_argument_group("dividing into splits").add_argument)


def _add_reading(group: argparse._ArgumentGroup) -> None:
    from w2v_plugin.prepare.layouts import LAYOUTS

    scope = "the options of this group that follow are for this source only"
    choose = partial(group.add_argument, dest="scope", action=_ChooseSource)
    choose("--for", type=Path, metavar="SOURCE", help=scope)
    add = partial(group.add_argument, action=_ForSource)
    layouts = [layout.name for layout in LAYOUTS]
    add("--layout", choices=layouts, help="default: recognised from the files")
    for role in ("audio", "text", "speaker", "split", "start", "end", "duration"):
        other = "" if role in ("audio", "text") else ", or `none`"
        add(f"--{role}-column", metavar="COLUMN", help=f"its name, or its number from 1{other}")
    add("--time-unit", choices=prepare.TIME_UNITS, help="default: as the names and the values show")
    add("--tier", metavar="NAME", help="of TextGrid and ELAN files; * is a wildcard; repeatable")
    recording = "which of several linked recordings a tier or speaker is cut from; repeatable"
    add("--recording", type=recording_choice, metavar="TIER=FILE", help=recording)
    channel = "cut a speaker, tier or named channel from left, right, a number from 1, or all"
    add("--channel", type=channel_choice, metavar="NAME=SIDE", help=f"{channel}; repeatable")
    add("--audio-root", type=Path, metavar="FOLDER", help="where the audio is")
    add("--audio-files", metavar="PATTERN", help="use only such recordings, as in '*_mic1.flac'")
    add("--text-files", metavar="PATTERN", help="use only such texts, as in '*.original.txt'")
    speaker = "its group finds the speaker in the audio's path"
    add("--speaker-pattern", type=_pattern, metavar="REGEX", help=speaker)
    where = "keep only such rows; also != < <= > >=; repeatable"
    add("--where", type=_condition, metavar="COLUMN=VALUE", help=where)
    add_encoding(group, action=_ForSource)


def add_cleaning(add: _Add) -> None:
    """Adds the options of `TextOptions`, which `w2v lm` shares."""
    add("--case", choices=prepare.CASES, default="lower", help="default: lower")
    turkish = "pair I with dotless i when changing case (default: as the text suggests)"
    add("--turkish-i", action=argparse.BooleanOptionalAction, help=turkish)
    add("--keep", type=_marks, default="", metavar="MARKS", help="punctuation to keep")
    plain = "replace text before the other steps; NEW may be empty; repeatable"
    add("--replace", type=_replacement, action="append", default=[], metavar="OLD=NEW", help=plain)
    add(
        "--replace-regex",
        dest="replace",
        action=_RegexReplacement,
        nargs=2,
        metavar=("REGEX", "NEW"),
        help=r"the same by regular expression; \1 in NEW is the first group",
    )


def _add_filters(add: _Add) -> None:
    for bound in ("min", "max"):
        add(f"--{bound}-seconds", type=_positive, metavar="S", help="of a clip")
    for bound in ("min", "max"):
        add(f"--{bound}-letters-per-second", type=_positive, metavar="N", help="of a clip")
    for flag, which in (("--drop-matching", "leave out"), ("--only-matching", "keep only")):
        text = f"{which} texts that have a match as they are written; repeatable"
        add(flag, type=_pattern, action="append", default=[], metavar="REGEX", help=text)
    add("--drop-overlaps", action="store_true", help="leave out parts that overlap in time")


def _add_splitting(add: _Add) -> None:
    share = "to hold out of a source with no validation split (default: 0.1, up to 3000 clips)"
    add("--valid-share", type=_share, metavar="SHARE", help=share)
    add("--seed", type=int, help="picks the clips to hold out (default: 0)")
    add("--ignore-speakers", action="store_true", help="let a speaker be in several splits")
    separate = "take the same speaker id in two sources for two people"
    add("--separate-speakers", action="store_true", help=separate)


def run(args: argparse.Namespace) -> int:
    from w2v_plugin.prepare import pipeline

    given = {k: tuple(v) if isinstance(v, list) else v for k, v in vars(args).items()}

    def build(kind: Any) -> Any:
        return kind(**{field.name: given[field.name] for field in fields(kind)})

    given |= {"text": build(prepare.TextOptions), "split": build(prepare.SplitOptions)}
    given |= {"filters": build(prepare.FilterOptions)}
    align = None if args.align is None else _aligner(args.align)
    report = pipeline.prepare(_sources(args), args.out, build(prepare.Options), align)
    # The alphabet may hold letters that the terminal's encoding lacks.
    encoding = sys.stdout.encoding or "utf-8"
    print(report.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _aligner(model: str) -> Aligner:
    from w2v_plugin.decode.recognizer import Recognizer
    from w2v_plugin.prepare.long_recordings import timed_words

    recognizer = Recognizer.load(model, lm=False)
    return lambda audio, text: timed_words(recognizer.align(audio, text))


def _sources(args: argparse.Namespace) -> list[tuple[Path, prepare.SourceOptions]]:
    """Returns each source with its reading options: the common ones, and those after its --for."""
    places = [path.resolve() for path in args.sources]
    if len(set(places)) < len(places):
        raise InputError("a source is given twice. Give each once.")
    if args.separate_speakers and len(places) == 1 and not args.add:
        raise InputError("--separate-speakers is for several sources. Drop it.")
    scoped = getattr(args, "scoped", {})
    for scope in scoped:
        if scope is not None and scope not in places:
            raise InputError(f"--for {scope} is none of the sources. Write it as the source is.")
    return [
        (path, prepare.SourceOptions(**scoped.get(None, {}) | scoped.get(place, {})))
        for path, place in zip(args.sources, places, strict=True)
    ]


class _ChooseSource(argparse.Action):
    """Makes the reading options after `--for SOURCE` apply to that source only."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: Any = None) -> None:
        namespace.scope = value.resolve()
        vars(namespace).setdefault("scoped", {}).setdefault(namespace.scope, {})


class _ForSource(argparse.Action):
    """Stores an option under the source of the last `--for`, or under None before any."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: Any = None) -> None:
        scoped = vars(namespace).setdefault("scoped", {})
        given = scoped.setdefault(namespace.scope, {})
        if self.dest in _REPEATABLE:
            value = (*given.get(self.dest, scoped.get(None, {}).get(self.dest, ())), value)
        given[self.dest] = value


class _RegexReplacement(argparse.Action):
    """Checks a --replace-regex, and adds it to the list that it shares with --replace."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: Any = None) -> None:
        try:
            old = _pattern(value[0])
            old.sub(value[1], "")
        except (argparse.ArgumentTypeError, re.error, IndexError) as error:
            raise argparse.ArgumentError(self, str(error)) from None
        namespace.replace = [*namespace.replace, (old, value[1])]


def _pattern(word: str) -> re.Pattern[str]:
    try:
        return re.compile(unicodedata.normalize("NFC", word))
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{word!r} is not a regular expression: {error}") from None


def _condition(word: str) -> prepare.Condition:
    if not (match := re.fullmatch(r"\s*(.+?)\s*(!=|<=|>=|==?|<|>)\s*(.*?)\s*", word)):
        raise argparse.ArgumentTypeError("write COLUMN=VALUE, or such as 'up_votes>=2' in quotes")
    if match[2][0] in "<>":
        _number(match[3])
    value = unicodedata.normalize("NFC", match[3])
    return prepare.Condition(match[1], match[2].replace("==", "="), value)


def _positive(word: str) -> float:
    if not _number(word) > 0:
        raise argparse.ArgumentTypeError("give a number above 0")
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


def _number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{word!r} is not a number") from None
