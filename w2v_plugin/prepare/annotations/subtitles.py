"""SubRip and WebVTT. pysubs2 reads each cue; they are cut apart here, to know their lines."""

from __future__ import annotations

import html
import re
from collections.abc import Iterator
from pathlib import Path

from w2v_plugin.errors import InputError
from w2v_plugin.prepare.annotations.tiers import Cue

_STAMP = r"(?:(\d+):)?([0-5]?\d):([0-5]?\d)(?:[.,:](\d{1,3}))?"
_TIMING = re.compile(rf"{_STAMP}\s*-{{1,2}}>\s*{_STAMP}(\s.*)?")
_LIKE_TIMING = re.compile(r".*-->|\d+:\d+(:\d+)?[.,]\d|\d\d:\d\d:")
_NO_CUE = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)\b")
_VOICE = re.compile(r"<v(?:\.[^\s>]*)?\s+([^>]*)>")
_WORD_STAMP = re.compile(r"<\d[\d:.]*>")
_RUBY = re.compile(r"<rt>.*?(</rt>|(?=</ruby>))")
# `ANA: `, `[Ana]: ` and `>> ANA: `. A capitalised word is a name only if it recurs.
_LABEL = re.compile(r"^[-\s>]*(?:\[([^\]\n]+)\]|([^\W\d][\w.'’ -]{0,30})):(?:\s+|$)", re.MULTILINE)
_SOUND = re.compile(r"\([^()a-z]*[A-Z][^()a-z]*\)|^[-\s]*\([^()]*\)\s*$|[♪♫♬]|>>+", re.MULTILINE)


def read_subtitles(text: str, path: Path) -> list[Cue]:
    cues = list(_cut(text, path))
    if _WORD_STAMP.search(text):
        cues = list(_unroll(cues))
    for cue in cues:
        voices = {html.unescape(name.strip()) for name in _VOICE.findall(cue.text)}
        cue.speaker = " + ".join(sorted(voices))
        cue.text = _plain(cue.text)
    _take_labels(cues)
    for cue in cues:
        cue.text = _SOUND.sub(" ", cue.text)
    return cues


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
        elif cue is None or (starts_block and line.isdecimal() and cue.text):
            raise InputError(f"{where}: this cue has no times. Add them, or remove the cue.")
        else:
            cue.text += f"{line}\n"
    if cue:
        yield cue


def _is_before_times(lines: list[str], index: int) -> bool:
    # Some editors leave an empty line after every line.
    is_number = lines[index].isdecimal() and (index == 0 or not lines[index - 1])
    follows_times = any(map(_TIMING.fullmatch, lines[max(index - 2, 0) : index]))
    ahead = lines[index + 1 : index + (3 if is_number and not follows_times else 2)]
    return _LIKE_TIMING.match(next(filter(None, ahead), "")) is not None


def _seconds(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> float:
    return 3600 * int(hours or 0) + 60 * int(minutes) + float(f"{seconds}.{fraction or 0}")


def _plain(text: str) -> str:
    from pysubs2 import SSAEvent

    # WebVTT's tags, and the {\an8} codes that SubRip files have from SubStation.
    text = re.sub(r"</?[A-Za-z][^<>]*>", "", _RUBY.sub("", _WORD_STAMP.sub("", text)))
    return html.unescape(SSAEvent(text=text).plaintext)


def _unroll(cues: list[Cue]) -> Iterator[Cue]:
    """YouTube's automatic captions repeat each line above the next one."""
    last = ""
    for cue in cues:
        lines = cue.text.splitlines()
        if lines and _plain(lines[0]).split() == last.split():
            del lines[0]
        if lines:
            last, cue.text = _plain(lines[-1]), "\n".join(lines)
            yield cue


def _take_labels(cues: list[Cue]) -> None:
    """Takes speakers' names out of the text. One holds until the next, as subtitles have it."""
    labels = [match[2] for cue in cues for match in _LABEL.finditer(cue.text) if match[2]]
    # Where nearly every cue starts with a label, as in a meeting's captions, all are names.
    is_habit = len(labels) > max(1, 0.7 * len(cues))
    seen: set[str] = set()
    names = set()
    for label in labels:
        is_name_like = label.istitle() and len(label.split()) <= 3
        if (
            label.isupper()
            or (is_name_like and label in seen)
            or (is_habit and not label.islower())
        ):
            names.add(label)
        seen.add(label)
    speaker = ""
    for cue in cues:
        found = [m for m in _LABEL.finditer(cue.text) if m[1] or m[2] in names]
        voices = [(match[1] or match[2]).strip() for match in found]
        for match in reversed(found):
            cue.text = cue.text[: match.start()] + cue.text[match.end() :]
        cue.speaker = cue.speaker or " + ".join(sorted(set(voices))) or speaker
        speaker = voices[-1] if voices else speaker
