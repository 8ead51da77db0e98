"""What `w2v prepare` tells the user: its progress, its findings, and what it wrote."""

from __future__ import annotations

import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TypeVar

from w2v_plugin.errors import InputError, printable
from w2v_plugin.host import map_ahead
from w2v_plugin.prepare import RATE, Clip, Item, Splits, grouped
from w2v_plugin.progress import counting

# A letter is rare below both limits: too few to learn, and far rarer than the alphabet's others.
_RARE_COUNT = 10
_RARE_SHARE = 0.02

Result = TypeVar("Result")


@dataclass
class Findings:
    """All that the user has to hear about, so that nothing is dropped or guessed in silence."""

    errors: list[str] = field(default_factory=list)  # broken clips: fatal without --skip-bad
    advice: list[str] = field(default_factory=list)  # what may mend the broken clips all at once
    # Cause -> places, for clips that are whole but of no use.
    left_out: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)
    # Heading -> items, for notes that the terminal shows in part and the log in full.
    lists: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    tags: dict[str, str] = field(default_factory=dict)  # words in brackets -> their first place
    markup: dict[str, str] = field(default_factory=dict)  # what was removed -> its first place
    guarded: list[Path] = field(default_factory=list)  # source files, which must not be replaced
    has_columns: bool = False  # whether the clips are rows of tables, already tested by --where

    def add(self, other: Findings) -> None:
        self.errors += other.errors
        self.advice += other.advice
        self.notes += other.notes
        self.markup = other.markup | self.markup
        self.guarded += other.guarded
        self.has_columns |= other.has_columns
        for mine, theirs in ((self.left_out, other.left_out), (self.lists, other.lists)):
            for heading, items in theirs.items():
                mine[heading] += items


def describe_findings(findings: Findings, limit: int) -> list[str]:
    """Returns the report's lines, which may still hold control characters from names."""
    # A note about one file can recur for thousands. They share the words before the colon.
    kinds = grouped((note.partition(": ")[0], note) for note in findings.notes)
    lines = [line for notes in kinds.values() for line in _cut_short(notes, limit)]
    lines += [f"{heading}: {first_few(items, limit)}" for heading, items in findings.lists.items()]
    if findings.markup:
        shown = first_few([f"{text} at {where}" for text, where in findings.markup.items()], limit)
        lines.append(f"Taken for markup, and removed wherever it stands: {shown}")
    if findings.tags:
        shown = first_few([f"{tag} at {where}" for tag, where in findings.tags.items()], limit)
        rule = option("--replace", f"{next(iter(findings.tags))}=")
        lines.append(
            f"Words in brackets are kept as speech: {shown}. "
            f"If they are not spoken, remove them: {rule}"
        )
    for cause, places in findings.left_out.items():
        lines.append(f"Left out {len(places)} ({cause}):")
        lines += indented(places, limit)
    return lines


def note_other_rates(clips: Sequence[Clip], findings: Findings) -> None:
    if others := sum(clip.rate != RATE for clip in clips):
        findings.notes.append(
            f"Not at 16 kHz: {count(others, 'clip')}. This plugin resamples as it reads; "
            "stock fairseq needs the copies that --convert writes."
        )


def describe_splits(splits: Splits) -> list[str]:
    """Returns a line for each split. `Destination` knows an earlier run's log by these lines."""
    width = max(map(len, splits))
    lines = []
    for name, clips in splits.items():
        minutes = sum(clip.seconds for clip in clips) / 60
        length = f"{minutes / 60:7.1f} h" if minutes >= 120 else f"{minutes:7.1f} min"
        speakers = len({clip.speaker for clip in clips} - {""})
        voices = f", {count(speakers, 'speaker')}" if speakers else ""
        lines.append(f"  {name:<{width}} {length}, {count(len(clips), 'clip')}{voices}")
    return lines


class Letters:
    """The corpus's symbols, with their counts and first places."""

    def __init__(self, clips: Sequence[Clip]) -> None:
        self.counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        for clip in clips:
            self.counts.update(clip.text)
            if len(self.counts) > len(self._first):
                self._first |= dict.fromkeys(self.counts.keys() - self._first.keys(), clip.where)
        self._digits = {s for s in self.counts if unicodedata.category(s) in ("Nd", "No")}
        self._with_digits = [c.where for c in clips if not self._digits.isdisjoint(c.text)]

    def describe(self, limit: int) -> list[str]:
        """Returns lines on the alphabet, then its digits, symbols and rare letters."""
        counts, alphabet = self.counts, sorted(self.counts.keys() - {" "})
        lines = [f"Alphabet ({len(alphabet)}): {first_few(alphabet, 12 * limit, ' ')}"]
        if places := self._with_digits:
            lines.append(
                f"Digits in {count(len(places), 'clip')}: {first_few(places, limit)}. "
                "A model learns numbers best when they are written as they are spoken."
            )
        mean = (counts.total() - counts[" "]) / max(len(alphabet), 1)
        threshold = max(1, min(_RARE_COUNT, _RARE_SHARE * mean))
        odd = [
            f"{symbol!r} {unicodedata.name(symbol, 'unnamed').lower()}: "
            f"{count(counts[symbol], 'time')}, first at {self._first[symbol]}"
            for symbol in sorted(alphabet, key=lambda symbol: (_is_letter(symbol), counts[symbol]))
            if symbol not in self._digits
            and (counts[symbol] <= threshold or not _is_letter(symbol))
        ]
        if odd:
            lines.append("Symbols and rare letters (--replace OLD=NEW changes them):")
            lines += indented(odd, 2 * limit)
        return lines


def as_text(lines: Sequence[str]) -> str:
    """Joins lines. Control characters within them, as from a file's name, become escapes."""
    return "\n".join(map(printable, lines))


def _cut_short(items: Sequence[str], limit: int) -> list[str]:
    return [*items[:limit], *[f"and {len(items) - limit} more"] * (len(items) > limit)]


def indented(items: Sequence[str], limit: int) -> list[str]:
    return [f"  {item}" for item in _cut_short(items, limit)]


def _is_letter(symbol: str) -> bool:
    return symbol in "'\u200c\u200d" or unicodedata.category(symbol)[0] in "LM"


def first_few(items: Sequence[str], limit: int = 3, separator: str = ", ") -> str:
    return separator.join(_cut_short(items, limit))


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def option(flag: str, value: str) -> str:
    """Returns the option as the user would type it into a shell."""
    return f"{flag}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}"


def in_parallel(
    job: Callable[[Item], Result],
    items: Iterable[Item],
    total: int,
    title: str,
    threads: int,
    ahead: int = 0,
    batch: int = 1,
) -> Iterator[Result | InputError]:
    """Yields each item's result or InputError in order, from threads and with a progress bar.

    A thread takes `batch` items at once, for jobs that are very short.
    """

    def attempt(item: Item) -> Result | InputError:
        try:
            return job(item)
        except InputError as error:
            return error.with_traceback(None)

    rest = iter(items)
    batches = iter(lambda: list(islice(rest, batch)), [])
    with counting(title, total, " files", logged=True) as progress:
        for results in map_ahead(lambda some: list(map(attempt, some)), batches, threads, ahead):
            progress.update(len(results))
            yield from results
