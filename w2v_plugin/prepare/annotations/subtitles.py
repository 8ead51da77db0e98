"""SubRip and WebVTT.

pysubs2 is not used to cut the cues apart: it takes damaged times for text, and names no line.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from w2v_plugin.errors import InputError
from w2v_plugin.prepare.annotations.captions import clean_captions
from w2v_plugin.prepare.annotations.tiers import Cue

_STAMP = r"(?:(\d+):)?([0-5]?\d):([0-5]?\d)(?:[.,:](\d{1,3}))?"
_TIMING = re.compile(rf"{_STAMP}\s*-{{1,2}}>\s*{_STAMP}(\s.*)?")
_LIKE_TIMING = re.compile(r".*-->|\d+:\d+(:\d+)?[.,]\d{3}|\d\d:\d\d:[\d\W]*$")
_NO_CUE = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)\b")


def read_subtitles(text: str, path: Path) -> list[Cue]:
    return clean_captions(list(_cut(text, path)))


def _cut(text: str, path: Path) -> Iterator[Cue]:
    lines = [line.strip() for line in text.split("\n")] + [""]
    is_vtt = text.lstrip().startswith("WEBVTT") or path.suffix.lower() == ".vtt"
    cue, in_comment = None, False
    for index, line in enumerate(lines[:-1]):
        where, starts_block = f"{path}:{index + 1}", index == 0 or not lines[index - 1]
        if match := _TIMING.fullmatch(line):
            if cue:
                yield cue
            start, end = _seconds(*match.group(1, 2, 3, 4)), _seconds(*match.group(5, 6, 7, 8))
            cue, in_comment = Cue(start, end, "", index + 1), False
        elif not line:
            in_comment = False
        elif in_comment or (is_vtt and starts_block and _NO_CUE.match(line)):
            in_comment = True
        elif _LIKE_TIMING.match(line):
            raise InputError(
                f"{where}: cannot read the times in {line[:60]!r}. "
                "Write them as in 00:01:02,500 --> 00:01:04,000."
            )
        elif (line.isdecimal() or (is_vtt and starts_block)) and _is_before_times(lines, index):
            pass  # the cue's number or name
        elif cue is None or (starts_block and cue.text and _is_lost_cue(lines, index, cue)):
            raise InputError(f"{where}: this cue has no times. Add them, or remove the cue.")
        else:
            cue.text += f"{line}\n"
    if cue:
        yield cue


def _is_lost_cue(lines: list[str], index: int, before: Cue) -> bool:
    """Whether this block is a cue without its times, and not a second paragraph of `before`."""
    if lines[index].isdecimal():
        return True
    if not lines[before.line]:  # an empty line after every line
        return False
    following = (n for n in range(index, len(lines)) if _TIMING.fullmatch(lines[n]))
    number, next_number = lines[before.line - 2], lines[next(following, 0) - 1]
    return not (number.isdecimal() and next_number == str(int(number[:9]) + 1))


def _is_before_times(lines: list[str], index: int) -> bool:
    # Some editors leave an empty line after every line.
    is_number = lines[index].isdecimal() and (index == 0 or not lines[index - 1])
    follows_times = any(map(_TIMING.fullmatch, lines[max(index - 2, 0) : index]))
    ahead = lines[index + 1 : index + (3 if is_number and not follows_times else 2)]
    return _LIKE_TIMING.match(next(filter(None, ahead), "")) is not None


def _seconds(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> float:
    return 3600 * int(hours or 0) + 60 * int(minutes) + float(f"{seconds}.{fraction or 0}")
