"""The options that a data folder was made with, which go on applying as it grows.

They are the first line of `clips.jsonl`. A folder without one shows some of them in its labels.
"""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from w2v_plugin.corpus.manifest import CONVERTED
from w2v_plugin.corpus.provenance import PROVENANCE, WAY_OUT
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import CASES, Clip, Options, SourceOptions, TextOptions
from w2v_plugin.prepare.cleaning import Cleaner, has_turkish_i
from w2v_plugin.prepare.report import option

_HELD_OUT = re.compile(r"^Held out (\d+)%.* as valid, by (\w+), with seed (-?\d+)\.", re.MULTILINE)


@dataclass
class Settings:
    text: TextOptions
    split: dict[str, Any] | None = None  # as from `split_settings`; None if they are not known
    sources: dict[str, str] = field(default_factory=dict)  # label -> absolute path
    divided: list[str] = field(default_factory=list)  # sources whose name was not taken for a split
    convert: bool = False
    is_inferred: bool = False

    def stored(self) -> dict[str, Any]:
        rules = [
            {"old": old, "new": new} if isinstance(old, str) else {"regex": old.pattern, "new": new}
            for old, new in self.text.replace
        ]
        text = {**vars(self.text), "replace": rules}
        others = {name: value for name, value in vars(self).items() if name != "is_inferred"}
        return {**others, "text": text}

    def label_of(self, source: Path) -> str:
        """Returns a source's short name. One within an earlier source has the name of that."""
        path = Path(os.path.abspath(source))
        for label, known in self.sources.items():
            if path.is_relative_to(known):
                return label
        tails = (str(Path(*path.parts[-n:])) for n in range(1, len(path.parts)))
        label = next((tail for tail in tails if tail not in self.sources), str(path))
        self.sources[label] = str(path)
        return label


def parse_settings(folder: Path, header: dict[str, Any], clips: Sequence[Clip]) -> Settings:
    """Returns the settings in the header of a folder's record, or else those that `clips` show."""
    if "text" not in header:
        convert = all(os.path.basename(os.path.dirname(clip.audio)) == CONVERTED for clip in clips)
        return Settings(_infer([clip.text for clip in clips]), convert=convert, is_inferred=True)
    try:
        text = header["text"]
        rules = tuple(
            (re.compile(rule["regex"]) if "regex" in rule else str(rule["old"]), str(rule["new"]))
            for rule in text["replace"]
        )
        if text["case"] not in CASES or text["turkish_i"] not in (True, False, None):
            raise ValueError("an unknown `case` or `turkish_i`")
        options = TextOptions(text["case"], text["turkish_i"], str(text["keep"]), rules)
        sources = {label: os.fspath(path) for label, path in dict(header["sources"]).items()}
        split = None if header["split"] is None else dict(header["split"])
        return Settings(options, split, sources, list(header["divided"]), bool(header["convert"]))
    except (KeyError, TypeError, ValueError, re.error) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"{folder / PROVENANCE}:1: the options are damaged ({cause}). {WAY_OUT}"
        ) from None


def _infer(texts: Sequence[str]) -> TextOptions:
    letters = "".join(sorted(set().union(*texts)))
    lower, upper = (sum(map(test, letters)) for test in (str.islower, str.isupper))
    case = "keep" if lower and upper else "upper" if upper else "lower"
    clean = Cleaner(TextOptions("keep"), turkish_i=False)
    marks = (x for x in letters if unicodedata.category(x)[0] == "P")
    keep = "".join(mark for mark in marks if clean(f"a{mark}b") != f"a{mark}b")
    return TextOptions(case, has_turkish_i(texts) or None, keep)


def split_settings(options: Options, sources: Sequence[SourceOptions]) -> dict[str, Any]:
    """Returns the options that were given for dividing the clips."""
    columns = sorted({source.split_column for source in sources if source.split_column})
    given = asdict(options.split) | {"separate_speakers": options.separate_speakers}
    given |= {"split_column": columns or None}
    return {name: value for name, value in given.items() if not (value is None or value is False)}


def logged_split_settings(log: str, given: dict[str, Any]) -> dict[str, Any]:
    """Returns the seed that a run's log names, and the `given` options that it does not rule out.

    The share in the log is the one that came out, which is at least half of the one asked for.
    """
    if not (held := _HELD_OUT.findall(log)):
        return given
    shares, units, seeds = zip(*held, strict=True)
    asked = given.get("valid_share")
    is_ruled_out = {
        "valid_share": asked is not None and not 0 < 50 * asked <= max(map(int, shares)) + 1,
        "ignore_speakers": "speaker" in units,
    }
    possible = {name: value for name, value in given.items() if not is_ruled_out.get(name)}
    return possible | {"seed": int(seeds[0])}


def continued(earlier: TextOptions, given: TextOptions) -> TextOptions:
    """Returns the earlier options, with those that are `given` in their place and after them."""
    return TextOptions(
        given.case or earlier.case,
        earlier.turkish_i if given.turkish_i is None else given.turkish_i,
        given.keep or earlier.keep,
        (*earlier.replace, *(rule for rule in given.replace if rule not in earlier.replace)),
    )


def refuse_conflicts(
    folder: Path, earlier: Settings, given: TextOptions, clips: Sequence[Clip]
) -> None:
    """Raises if a text option would spell new clips otherwise than the folder's `clips`."""

    def refusal(flag: str, cause: str) -> InputError:
        return InputError(
            f"{flag} would spell new clips otherwise than those in {folder}: {cause}. Drop the "
            f"option, or apply it to all clips in a new folder: w2v prepare {folder} SOURCE NEW"
        )

    text = earlier.text
    if given.case and given.case != text.case:
        raise refusal(f"--case {given.case}", f"those have --case {text.case}")
    if given.turkish_i is not None and text.turkish_i not in (None, given.turkish_i):
        flags = {True: "--turkish-i", False: "--no-turkish-i"}
        raise refusal(flags[given.turkish_i], f"those have {flags[not given.turkish_i]}")
    # Labels cannot show a mark that would have been kept, but never occurred.
    is_wider = earlier.is_inferred and set(given.keep) > set(text.keep)
    if given.keep and set(given.keep) != set(text.keep) and not is_wider:
        kept = option("--keep", text.keep) if text.keep else "no --keep"
        raise refusal(option("--keep", given.keep), f"those have {kept}")
    for old, new in (rule for rule in given.replace if rule not in text.replace):
        flag = f"Replacing {getattr(old, 'pattern', old)!r} by {new!r}"
        if old in (rules := dict(text.replace)):
            raise refusal(flag, f"those have {rules[old]!r} for it")
        clean = Cleaner(replace(text, replace=((old, new),)), turkish_i=False)
        if clip := next((c for c in clips if clean.replace_in_phones(c.text) != c.text), None):
            raise refusal(flag, f"{clip.where} would change too")
