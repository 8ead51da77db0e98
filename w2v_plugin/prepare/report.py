"""Describes the prepared data, and what in it deserves a second look."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence

from w2v_plugin.prepare.clips import Clip, Findings, first_few
from w2v_plugin.prepare.recordings import RATE

# A letter is rare below both limits: too few to learn, and far rarer than the alphabet's others.
_RARE_COUNT = 10
_RARE_SHARE = 0.02
_BRACKETED = re.compile(r"\[[^\[\]]*\]|<[^<>]*>|\{[^{}]*\}")


def describe_splits(splits: Mapping[str, Sequence[Clip]]) -> list[str]:
    width = max(map(len, splits))
    lines = []
    for name, clips in splits.items():
        minutes = sum(clip.seconds for clip in clips) / 60
        length = f"{minutes / 60:7.1f} h" if minutes >= 120 else f"{minutes:7.1f} min"
        speakers = len({clip.speaker for clip in clips} - {""})
        voices = f", {_count(speakers, 'speaker')}" if speakers else ""
        lines.append(f"  {name:<{width}} {length}, {_count(len(clips), 'clip')}{voices}")
    return lines


def describe_text(clips: Sequence[Clip], limit: int) -> list[str]:
    """The alphabet, then its digits, symbols and rare letters, each with its first place."""
    counts: Counter[str] = Counter()
    first: dict[str, str] = {}
    for clip in clips:
        counts.update(clip.text)
        if len(counts) > len(first):
            first.update(dict.fromkeys(counts.keys() - first.keys(), clip.where))
    del counts[" "]
    alphabet = sorted(counts)
    lines = [f"Alphabet ({len(alphabet)}): {first_few(alphabet, 12 * limit, ' ')}"]

    digits = {symbol for symbol in alphabet if unicodedata.category(symbol) in ("Nd", "No")}
    if places := [clip.where for clip in clips if not digits.isdisjoint(clip.text)]:
        lines.append(
            f"Digits in {_count(len(places), 'clip')}: {first_few(places, limit)}. "
            "A model learns numbers best when they are written as they are spoken."
        )
    threshold = min(_RARE_COUNT, _RARE_SHARE * counts.total() / len(counts))
    odd = [
        f"{symbol!r} {unicodedata.name(symbol, 'unnamed').lower()}: "
        f"{_count(counts[symbol], 'time')}, first at {first[symbol]}"
        for symbol in sorted(alphabet, key=lambda symbol: (_is_letter(symbol), counts[symbol]))
        if symbol not in digits and (counts[symbol] <= max(1, threshold) or not _is_letter(symbol))
    ]
    if odd:
        lines.append("Symbols and rare letters (--replace OLD=NEW changes them):")
        lines.append("  " + first_few(odd, 2 * limit, "\n  "))
    return lines


def note_brackets(clips: Sequence[Clip], replaced: Sequence[str], findings: Findings) -> None:
    """Warns of tags such as [noise], whose letters would be taught as speech."""
    tags: dict[str, str] = {}
    for clip in clips:
        for tag in _BRACKETED.findall(clip.text):
            if tag not in replaced:
                tags.setdefault(tag, clip.where)
    if tags:
        shown = first_few([f"{tag} at {where}" for tag, where in tags.items()])
        findings.notes.append(
            f"Words in brackets are kept as speech: {shown}. "
            f"If they are not spoken, remove them: --replace '{next(iter(tags))}='"
        )


def note_other_rates(clips: Sequence[Clip], findings: Findings) -> None:
    if count := sum(clip.rate != RATE for clip in clips):
        findings.notes.append(
            f"Not at 16 kHz: {_count(count, 'clip')}. This plugin resamples as it reads; "
            "stock fairseq needs the copies that --convert writes."
        )


def describe_findings(findings: Findings, limit: int) -> list[str]:
    # A note about one file can recur for thousands. They share the words before the colon.
    kinds: dict[str, list[str]] = {}
    for note in findings.notes:
        kinds.setdefault(note.partition(": ")[0], []).append(note)
    lines = [first_few(notes, limit, "\n") for notes in kinds.values()]
    for cause, places in findings.left_out.items():
        lines.append(f"Left out {len(places)} ({cause}):")
        lines.append("  " + first_few(places, limit, "\n  "))
    return lines


def _is_letter(symbol: str) -> bool:
    return symbol in "'\u200c\u200d" or unicodedata.category(symbol)[0] in "LM"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
