"""Reads any annotation file into tiers of timed cues, and parses SubRip, WebVTT and STM.

pysubs2 names no line in an error, and takes damaged times for text.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, product
from pathlib import Path

from w2v_plugin.errors import InputError
from w2v_plugin.prepare.cleaning import UNINTELLIGIBLE, without_html
from w2v_plugin.prepare.cues import Cue, Tier
from w2v_plugin.prepare.elan import read_elan
from w2v_plugin.prepare.textgrid import TextGridFile, refuse_binary

SUBTITLE_SUFFIXES = (".srt", ".vtt")
ANNOTATION_SUFFIXES = (*SUBTITLE_SUFFIXES, ".textgrid", ".eaf", ".stm")


def read_tiers(path: Path, text_of: Callable[[Path], str]) -> list[Tier]:
    """Reads a file in the format that its name ends in. `text_of` reads it as text."""
    suffix = path.suffix.lower()
    if suffix in SUBTITLE_SUFFIXES:
        return [Tier("", read_subtitles(text_of(path), path))]
    if suffix == ".stm":
        return read_stm(text_of(path), path)
    if suffix == ".eaf":
        return read_elan(path).tiers
    refuse_binary(path.read_bytes(), path)
    return TextGridFile(text_of(path), path).tiers


_STAMP = r"(?:(\d+):)?([0-5]?\d):([0-5]?\d)(?:[.,:](\d{1,3}))?"
_TIMING = re.compile(rf"{_STAMP}\s*-{{1,2}}>\s*{_STAMP}(\s.*)?")
_LIKE_TIMING = re.compile(r".*-->|\d+:\d+(:\d+)?[.,]\d{3}|\d\d:\d\d:[\d\W]*$")
_NO_CUE = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)\b")
_VOICE = re.compile(r"<v(?:\.[^\s>]*)?\s+([^>]*)>")
# What WebVTT adds to HTML's tags: voices, classes, languages and times.
_TAG = re.compile(r"</?[A-Za-z][^<>]*>|<\d[\d:.]*>")
_SIGNS = re.compile(r"[♪♫♬]|>>+|^[-\s]*#(?!\d)|#\s*$", re.MULTILINE)
# `ANA: `, `[Ana]: `, `>> ANA: ` and `Ana (on the radio): `.
_LABEL = re.compile(
    r"^[-\s>]*(?:\[([^\]\n]+)\]|([^\W\d][\w.,'’ -]{0,30}?))(?: ?[(\[][^)\]\n]*[)\]])?:(?:\s+|$)",
    re.MULTILINE,
)
# Parentheses hold speech too, so only these count as sounds.
_SOUND = re.compile(
    r"^[-\s]*\([^()]*\)|\([^()]*\b(applau|chuckl|cheer|clears|cough|cries|crying|gasp|groan|grunt"
    r"|inaudible|indistinct|laugh|music|scoff|scream|shout|sigh|sniff|sob|whisper)[^()]*\)",
    re.IGNORECASE | re.MULTILINE,
)


def read_subtitles(text: str, path: Path) -> list[Cue]:
    """Reads SubRip or WebVTT, less what is not spoken: tags, sounds, names and repeated lines."""
    from pysubs2 import SSAEvent

    cues = list(_subtitle_cues(text, path))
    for cue in cues:
        voices = {without_html(name.strip()) for name in _VOICE.findall(cue.text)}
        cue.speaker = " + ".join(sorted(voices))
        # It knows the {\an8} codes and the escapes that SubRip files have from SubStation.
        cue.text = SSAEvent(text=take_out(_TAG, without_html(cue.text), "")[0]).plaintext
    cues = _drop_repeated_lines(cues)
    _take_speakers(cues)
    for cue in cues:
        spoken, sounds = take_out(_SOUND, cue.text)
        cue.removed += (sound.strip("-\n ") for sound in sounds)
        cue.text = _SIGNS.sub(" ", spoken)
    return cues


def take_out(markup: re.Pattern[str], text: str, filler: str = " ") -> tuple[str, list[str]]:
    """Returns the text without the markup, and the markup that it had.

    Marks of unintelligible speech stay, since they show that the text is not all that was said.
    """
    removed = [match[0] for match in markup.finditer(text) if not UNINTELLIGIBLE.search(match[0])]
    return markup.sub(lambda match: filler if match[0] in removed else match[0], text), removed


def _subtitle_cues(text: str, path: Path) -> Iterator[Cue]:
    lines = [line.strip() for line in text.split("\n")] + [""]
    is_vtt = text.lstrip().startswith("WEBVTT") or path.suffix.lower() == ".vtt"
    cue, in_comment = None, False
    for index, line in enumerate(lines[:-1]):
        where, starts_block = f"{path}:{index + 1}", index == 0 or not lines[index - 1]
        if match := _TIMING.fullmatch(line):
            if cue:
                yield cue
            start = _stamp_seconds(*match.group(1, 2, 3, 4))
            end = _stamp_seconds(*match.group(5, 6, 7, 8))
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
    """Returns whether this block is a cue without times, and no second paragraph of `before`."""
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


def _stamp_seconds(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> float:
    return 3600 * int(hours or 0) + 60 * int(minutes) + float(f"{seconds}.{fraction or 0}")


def _drop_repeated_lines(cues: list[Cue]) -> list[Cue]:
    """Removes the lines that automatic and live captions show again above the next one."""
    lines = [[line.strip() for line in cue.text.splitlines() if line.strip()] for cue in cues]
    repeats = [
        next((n for n in range(len(shown), 0, -1) if shown[:n] == before[-n:]), 0)
        for before, shown in pairwise([[], *lines])
    ]
    # People repeat themselves too, but not in most cues and not above new words.
    rolls = any(0 < n < len(shown) for n, shown in zip(repeats, lines, strict=True))
    if not rolls or 2 * sum(map(bool, repeats)) <= len(cues):
        return cues
    for cue, shown, repeated in zip(cues, lines, repeats, strict=True):
        cue.text = "\n".join(shown[repeated:])
    cues[0].removed.append("lines that repeat the cue before")
    return [cue for cue, repeated in zip(cues, repeats, strict=True) if cue.text or not repeated]


def _take_speakers(cues: list[Cue]) -> None:
    """Takes speakers' names out of the text. One holds until the next, as subtitles have it."""
    names, speaker = _speaker_labels(cues), ""
    for cue in cues:
        found = [m for m in _LABEL.finditer(cue.text) if m[1] or m[2] in names]
        voices = [(match[1] or match[2]).strip() for match in found]
        cue.removed += (match[0].strip("->\n ") for match in found)
        for match in reversed(found):
            cue.text = cue.text[: match.start()] + cue.text[match.end() :]
        cue.speaker = cue.speaker or " + ".join(sorted(set(voices))) or speaker
        speaker = voices[-1] if voices else speaker


def _speaker_labels(cues: list[Cue]) -> set[str]:
    """Returns the words before colons that the file shows to be names. Speech has colons too."""
    labels = Counter(m[2] for cue in cues for m in _LABEL.finditer(cue.text) if m[2])
    if labels.total() > max(2, 0.7 * len(cues)):  # as in a meeting's captions
        return set(labels)
    is_shouted = not any(map(str.islower, "".join(cue.text for cue in cues)))
    short = {label for label in labels if len(label.split()) <= 3} - {"OK", "I"}
    capitals = {
        label
        for label in short
        if label.isupper() and (not is_shouted or " " not in label or labels[label] > 1)
    }
    recurring = {label for label in short if label.istitle() and labels[label] > 1}
    return capitals | (recurring if len(recurring) > 1 else set())


_STM_TIME = r"(\d+(?:\.\d*)?)"
_STM_LINE = re.compile(
    rf"(\S+)\s+(\S+)\s+(\S+)\s+{_STM_TIME}\s+{_STM_TIME}(?:\s+<\S*,\S*>)?(?:\s+(.*))?"
)
_SIDES = {"a": "1", "b": "2"}
_GAP = "ignore_time_segment_in_scoring"
# `dog(2)` is the word's second pronunciation.
_VARIANT = re.compile(r"(?<=\S)\(\d\)")


def read_stm(text: str, path: Path) -> list[Tier]:
    """Reads NIST's segment time marks: a tier for each channel, named after its recording."""
    tiers: dict[tuple[str, str], Tier] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith(";;"):
            continue
        if not (match := _STM_LINE.fullmatch(line)):
            raise InputError(f"{path}:{number}: write `RECORDING CHANNEL SPEAKER START END words`.")
        recording, channel, speaker, start, end, words = match.groups("")
        tier = tiers.setdefault((recording, channel), Tier(recording, channel=channel))
        if words.lower() != _GAP:
            words = _VARIANT.sub("", words)
            tier.cues.append(Cue(float(start), float(end), words, number, speaker))
    return list(tiers.values())


def are_versions(one: Sequence[Tier], other: Sequence[Tier]) -> bool:
    """Returns whether two STM files cover mostly the same time on some channel of a recording.

    One speaker's few words may all fall within another's turns, so where the speakers differ, most
    of both tiers must be covered.
    """
    for a, b in product(one, other):
        if len({_SIDES.get(side, side) for side in (a.channel.lower(), b.channel.lower())}) == 1:
            seconds = _covered_seconds(a.cues), _covered_seconds(b.cues)
            shared = sum(seconds) - _covered_seconds(a.cues + b.cues)
            is_apart = {cue.speaker for cue in a.cues}.isdisjoint(cue.speaker for cue in b.cues)
            if shared > (max(seconds) if is_apart else min(seconds)) / 2:
                return True
    return False


def _covered_seconds(cues: Sequence[Cue]) -> float:
    """Returns the time that at least one of the cues covers."""
    total = reached = 0.0
    for cue in sorted(cues, key=lambda cue: cue.start):
        total += max(0.0, cue.end - max(cue.start, reached))
        reached = max(reached, cue.end)
    return total
