"""NIST's segment time marks (STM), as in TED-LIUM."""

from __future__ import annotations

import re
from pathlib import Path

from w2v_plugin.errors import InputError
from w2v_plugin.prepare.annotations.tiers import Cue

_TIME = r"(\d+(?:\.\d*)?)"
_LINE = re.compile(rf"(\S+)\s+\S+\s+(\S+)\s+{_TIME}\s+{_TIME}(?:\s+<\S*,\S*>)?(?:\s+(.*))?")
_GAP = "ignore_time_segment_in_scoring"
# `dog(2)` is the word's second pronunciation.
_VARIANT = re.compile(r"(?<=\S)\(\d\)")


def read_stm(text: str, path: Path) -> list[Cue]:
    cues, recordings = [], set()
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith(";;"):
            continue
        if not (match := _LINE.fullmatch(line)):
            raise InputError(f"{path}:{number}: write `RECORDING CHANNEL SPEAKER START END words`.")
        recording, speaker, start, end, words = match.groups("")
        recordings.add(recording)
        if len(recordings) > 1:
            raise InputError(
                f"{path}:{number}: the line is for another recording. Give each a file of its own."
            )
        if words.lower() != _GAP:
            cues.append(Cue(float(start), float(end), _VARIANT.sub("", words), number, speaker))
    return cues
