"""Cuts a long recording and its untimed text into clips, with a recogniser's alignment.

Each word, and each stretch of speech that the text lacks, ends up either in one clip or in the
report. No clip is over the limit, and none reaches into what the report calls left out.
"""

from __future__ import annotations

import operator
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from w2v_plugin.audio.reading import read_header
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import Clip, TimeFormat
from w2v_plugin.prepare.report import Findings, in_parallel

USUAL_SECONDS = 15.0  # the longest clip
# Of the pause on each side, at most. A last sound goes on well after a model has written it.
_BEFORE, _AFTER = 0.25, 0.5
_SPARE = 0.05  # seconds under the limit, as a clip that all but fills its recording is taken whole
_SENTENCE_END = 0.5  # a pause there counts as so much longer
_ENDINGS = tuple(".!?…。！？।؟")
_PAUSE = 0.6  # seconds
_NUMBER = re.compile(r"[\W_]*(\d|$)")  # or a sign: what starts with no letter


class TimedWord(NamedTuple):
    """A word of the text, or speech that it lacks. A word that was not spoken has no length."""

    text: str  # as typed, with the space after it; none for such speech
    start: float
    end: float
    usable: bool


# From a recording and its text, in order of time.
Aligner = Callable[[str, str], Sequence[TimedWord]]


def timed_words(alignment: Any) -> list[TimedWord]:
    """Returns what an `Aligner` does, from the result of `Recognizer.align`."""
    spaces = [*(before for before, _ in alignment.spaced()), ""][1:]
    pairs = zip(alignment.words, spaces, strict=True)
    words = [TimedWord(x.text + space, x.start, x.end, x.spoken) for x, space in pairs]
    words += [TimedWord("", start, end, False) for start, end in alignment.extra]
    return sorted(words, key=lambda word: (word.start, word.end))


def cut_long(
    clips: Sequence[Clip],
    align: Aligner,
    rules: Callable[[str], str],
    longest: float,
    findings: Findings,
) -> list[Clip]:
    """Replaces each whole recording of over `longest` seconds by its parts.

    The user's `rules` bring a text closer to the speech, so they come first.
    """

    def cut(clip: Clip) -> list[Clip]:
        if clip.span or clip.embedded or clip.excluded or not clip.text.strip():
            return [clip]
        header = read_header(clip.audio)
        if (seconds := header.samples / header.rate) <= longest:
            return [clip]
        if header.channels > 1 and (clip.channel is not None or clip.named_channel):
            raise InputError(
                f"the text is that of one channel of {clip.audio}, and --align hears them all. "
                "Save each channel as a file of its own, or mix them with --channel '*=all'."
            )
        return _clips(clip, align(clip.audio, rules(clip.text)), seconds, longest, findings)

    result = []
    for clip, parts in zip(clips, in_parallel(cut, clips, len(clips), "Aligning", 0), strict=True):
        if isinstance(parts, InputError):
            findings.errors.append(f"{clip.where}: {parts}")
        else:
            result += parts
    if len(result) == len(clips) and all(map(operator.is_, result, clips)):
        findings.notes.append(f"--align cut nothing: no whole recording is over {longest:g} s.")
    return result


def _clips(
    whole: Clip, parts: Sequence[TimedWord], seconds: float, longest: float, findings: Findings
) -> list[Clip]:
    if 2 * sum(len(x.text) for x in parts if x.usable) < sum(len(x.text) for x in parts):
        heading = "Under half of the text was found; check that it and the model fit"
        findings.lists[heading].append(whole.where)
    sounds = [part for part in parts if part.end > part.start]
    lone = set(_lone_numbers(sounds))

    def fault(part: TimedWord) -> str:
        if not part.usable:
            return "text that was not spoken" if part.text else "speech that the text lacks"
        if part in lone:
            return "a number alone between pauses, whose speech cannot be checked"
        return f"a word of over {room:g} s" if part.end - part.start > room else ""

    clips, room = [], max(longest - _SPARE, 0)
    cutter = Cutter(sounds, seconds, room)
    for cause, group in groupby(parts, fault):
        run = list(group)
        if cause:
            findings.left_out[cause] += _places(whole, run)
        elif any(word.end > word.start for word in run):
            for words, start, end in cutter.pieces(run):
                text = "".join(word.text for word in words).strip()
                where = f"{whole.where} {_when(start, end)}"
                clip = replace(whole, text=text, replaced=True, where=where)
                clip.span, clip.timing = (start, end), TimeFormat(whole.where)
                clips.append(clip)
    return clips


class Cutter:
    """Cuts a recording of so many seconds, whose `sounds` are in order, into pieces at pauses."""

    def __init__(self, sounds: Sequence[TimedWord], seconds: float, longest: float) -> None:
        self._starts, self._ends = [x.start for x in sounds], [x.end for x in sounds]
        self._seconds, self._longest = seconds, longest

    def pieces(
        self, run: Sequence[TimedWord]
    ) -> Iterator[tuple[Sequence[TimedWord], float, float]]:
        """Yields each piece's words, start and end, with as much of the pauses around as fits."""
        starts, ends = self._starts, self._ends
        for words in _divide(run, self._longest - _BEFORE - _AFTER):
            heard = [word for word in words if word.end > word.start]
            start, end = heard[0].start, heard[-1].end
            before, after = bisect_right(ends, start) - 1, bisect_left(starts, end)
            earliest = (ends[before] + start) / 2 if before >= 0 else 0
            latest = (starts[after] + end) / 2 if after < len(starts) else self._seconds
            share = min((self._longest - (end - start)) / (_BEFORE + _AFTER), 1)
            yield words, max(start - share * _BEFORE, earliest), min(end + share * _AFTER, latest)


def _lone_numbers(sounds: Sequence[TimedWord]) -> Iterator[TimedWord]:
    """Yields the parts between two pauses wherever none of them is a word in letters."""
    cuts = [n for n, (a, b) in enumerate(pairwise(sounds), 1) if b.start - a.end >= _PAUSE - 1e-6]
    for first, stop in pairwise([0, *cuts, len(sounds)]):
        if all(_NUMBER.match(part.text) for part in sounds[first:stop]):
            yield from sounds[first:stop]


def _divide(words: Sequence[TimedWord], longest: float) -> Iterator[Sequence[TimedWord]]:
    """Yields pieces, each ending at the best pause that leaves it over a third of `longest`."""
    sounding = [n for n, word in enumerate(words) if word.end > word.start]
    first = begin = 0  # among the sounding words, and among all

    def quality_of_cut(place: int) -> tuple[bool, float]:
        last, following = words[sounding[place - 1]], words[sounding[place]]
        ending = last.text.rstrip(" \n\"'”’»)").endswith(_ENDINGS)
        pause = following.start - last.end + _SENTENCE_END * ending
        return following.start - words[sounding[first]].start > longest / 3, pause

    ends = [words[n].end for n in sounding]
    while True:
        limit = words[sounding[first]].start + longest
        if (stop := max(bisect_right(ends, limit), first + 1)) >= len(ends):
            break
        first = max(range(first + 1, stop + 1), key=quality_of_cut)
        yield words[begin : sounding[first]]
        begin = sounding[first]
    yield words[begin:]


def _places(whole: Clip, parts: Sequence[TimedWord]) -> list[str]:
    """Names a run of words, or each stretch of speech without text, for the report."""
    if text := "".join(part.text for part in parts).strip():
        return [f"{whole.where} {_when(parts[0].start, parts[-1].end)}: {text!r}"]
    return [f"{whole.audio} {_when(part.start, part.end)}" for part in parts]


def _when(start: float, end: float) -> str:
    return f"from {start:.2f} to {end:.2f} s" if end > start else f"at {start:.2f} s"
