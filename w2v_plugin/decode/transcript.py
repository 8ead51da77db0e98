"""Transcripts and alignments, and the formats of plain text that they are written in.

Every format is written so that no terminal, spreadsheet or player takes its text for a command.
Subtitles are not written with pysubs2, which reads a cue's braces and backslashes as SubStation's
markup and has no escape for them.
"""

from __future__ import annotations

import html
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import InitVar, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from w2v_plugin.errors import UNPRINTABLE, printable
from w2v_plugin.text.vocabulary import UNSPACED_SCRIPT

JSON_FORMAT = 1
SUBTITLES = ("srt", "vtt")

_FORMULA_STARTS = ("=", "+", "-", "@", '"')
# SubRip has no escapes, so markup characters become their full-width twins.
_SUBRIP_MARKUP = re.compile(r"[<>{}\\]|&(?=#?\w+;)")
_FULL_WIDTH = 0xFEE0

LINE_WIDTH = 42  # columns, of which a Chinese, Japanese or Korean character takes two
LONGEST_CUE = 7.0  # seconds, as are the next two
PAUSE = 0.8
LINGER = 0.5


@dataclass(frozen=True)
class Word:
    """A word with its times in seconds.

    The confidence, from 0 to 1, ranks words by how likely they are right.
    """

    text: str
    start: float
    end: float
    confidence: float
    # In a script without spaces, the timed symbols at which subtitles may be cut. They are no
    # field, so `asdict` and comparisons see the four above.
    symbols: InitVar[tuple[Word, ...]] = field(default=(), kw_only=True)

    def __post_init__(self, symbols: tuple[Word, ...]) -> None:
        object.__setattr__(self, "symbols", symbols)


@dataclass(frozen=True)
class Transcript:
    """The text of one recording, its words with their times, and its length in seconds."""

    text: str
    words: tuple[Word, ...]
    duration: float

    def __str__(self) -> str:
        return self.text

    def spaced(self) -> Iterator[tuple[str, Word]]:
        """Yields each word, after what parts it from the one before: a space or nothing."""
        place = 0
        for word in self.words:
            found = self.text.find(word.text, place)
            yield " " * (found != place), word
            place = max(place, found + len(word.text))


@dataclass(frozen=True)
class AlignedWord(Word):
    """A word as it was typed. One that was not spoken has no length, and a confidence of 0."""

    spoken: bool


@dataclass(frozen=True)
class Alignment(Transcript):
    """A known text, with the start and end of each stretch of speech that it lacks."""

    words: tuple[AlignedWord, ...]
    extra: tuple[tuple[float, float], ...]


def render(kind: str, path: str, result: Transcript) -> str:
    """Returns the transcript or alignment of the recording at `path` in a command's `--format`."""
    if kind in SUBTITLES:
        return subrip(result) if kind == "srt" else webvtt(result)
    if kind == "jsonl":
        return json_line(path, result)
    if not isinstance(result, Alignment):
        return table_row(path, result.text)
    return ctm(path, result) if kind == "ctm" else word_table(result)


def table_row(path: str, *cells: object) -> str:
    """Returns a line of tab-separated cells, none of which a spreadsheet reads as a formula."""
    guarded = [_guarded(path, "./"), *(_guarded(str(cell), "'") for cell in cells)]
    return "\t".join(guarded) + "\n"


def _guarded(cell: str, prefix: str) -> str:
    return printable(prefix + cell if cell.lstrip().startswith(_FORMULA_STARTS) else cell)


def word_table(alignment: Alignment) -> str:
    """Returns a row for each word: start, end, confidence, text, and perhaps "not spoken"."""
    rows = []
    for word in alignment.words:
        cells = f"{word.start:.2f}", f"{word.end:.2f}", f"{word.confidence:.3f}", word.text
        rows.append(table_row(*cells) if word.spoken else table_row(*cells, "not spoken"))
    return "".join(rows)


def json_line(path: str, transcript: Transcript) -> str:
    """Returns one line of JSON, with the words and their times."""

    def rounded(**numbers: float) -> dict[str, Any]:
        return {name: round(number, 3) for name, number in numbers.items()}

    words = [
        {"word": word.text} | rounded(start=word.start, end=word.end, confidence=word.confidence)
        for word in transcript.words
    ]
    record: dict[str, Any] = {
        "format": JSON_FORMAT,
        "audio": path,
        "duration": round(transcript.duration, 3),
        "text": transcript.text,
        "words": words,
    }
    if isinstance(transcript, Alignment):
        for entry, word in zip(words, transcript.words, strict=True):
            entry["spoken"] = word.spoken
        record["extra"] = [rounded(start=start, end=end) for start, end in transcript.extra]
    line = json.dumps(record, ensure_ascii=False)
    return UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", line) + "\n"


def ctm(path: str, alignment: Alignment) -> str:
    """Returns NIST's CTM, whose fields hold no space, and whose words all have a length."""
    name = printable(re.sub(r"\s|^;", "_", Path(path).stem))
    return "".join(
        f"{name} 1 {x.start:.2f} {x.end - x.start:.2f} {printable(x.text)} {x.confidence:.3f}\n"
        for x in alignment.words
        if x.end > x.start
    )


def subrip(transcript: Transcript) -> str:
    """Returns the subtitles as an .srt file."""
    blocks = []
    for number, (start, end, lines) in enumerate(cues(transcript), 1):
        text = "\n".join(map(printable, lines))
        text = _SUBRIP_MARKUP.sub(lambda found: chr(ord(found[0]) + _FULL_WIDTH), text)
        blocks.append(f"{number}\n{timestamp(start, ',')} --> {timestamp(end, ',')}\n{text}\n\n")
    return "".join(blocks)


def webvtt(transcript: Transcript) -> str:
    """Returns the subtitles as a .vtt file."""
    blocks = ["WEBVTT\n\n"]
    for start, end, lines in cues(transcript):
        text = html.escape("\n".join(map(printable, lines)), quote=False)
        blocks.append(f"{timestamp(start, '.')} --> {timestamp(end, '.')}\n{text}\n\n")
    return "".join(blocks)


def timestamp(seconds: float, point: str = ".") -> str:
    """Returns a time as subtitles and ELAN show it: 00:01:02.500."""
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    whole, fraction = divmod(milliseconds, 1000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{whole:02}{point}{fraction:03}"


class WordPiece(NamedTuple):
    """What is never cut: a word, or a letter of one that has to be."""

    text: str
    start: float
    end: float
    confidence: float
    before: str  # a space, or nothing


def cues(transcript: Transcript) -> Iterator[tuple[float, float, list[str]]]:
    """Yields each cue's start, end and one or two lines. It lingers a moment if there is room."""
    groups: list[list[WordPiece]] = []
    for before, word in transcript.spaced():
        if isinstance(word, AlignedWord) and not word.spoken:
            continue
        first, *rest = pieces_of(word)
        for piece in (first._replace(before=before), *rest):
            if groups and _fits(groups[-1], piece):
                groups[-1].append(piece)
            else:
                groups.append([piece])
    limits = [*(group[0].start for group in groups[1:]), transcript.duration]
    for group, limit in zip(groups, limits, strict=False):
        yield group[0].start, min(group[-1].end + LINGER, limit), _lines(group)


def pieces_of(word: Word) -> list[WordPiece]:
    """Returns the word whole, or its letters if it is an unspaced run that no cue can hold."""
    parts = word.symbols  # type: ignore[attr-defined]
    whole = _width(word.text) <= LINE_WIDTH and word.end - word.start <= LONGEST_CUE
    if not UNSPACED_SCRIPT.search(word.text) or (
        whole and all(b.start - a.end < PAUSE for a, b in pairwise(parts))
    ):
        return [WordPiece(word.text, word.start, word.end, word.confidence, " ")]
    pieces: list[WordPiece] = []
    for part in parts or _spread(word):
        if pieces and _belong_together(pieces[-1].text[-1], part.text[0]):
            pieces[-1] = pieces[-1]._replace(text=pieces[-1].text + part.text, end=part.end)
        else:
            before = "" if pieces else " "
            pieces.append(WordPiece(part.text, part.start, part.end, part.confidence, before))
    return pieces


def _spread(word: Word) -> Iterator[Word]:
    """Yields the letters of a word whose symbols have no times, at an even pace."""
    step = (word.end - word.start) / len(word.text)
    for n, letter in enumerate(word.text):
        yield Word(letter, word.start + n * step, word.start + (n + 1) * step, word.confidence)


def _belong_together(last: str, first: str) -> bool:
    """Returns whether no cut may fall here: before a mark, or inside a Latin name or number."""
    return unicodedata.category(first)[0] in "MP" or (last + first).isascii()


def _fits(cue: Sequence[WordPiece], piece: WordPiece) -> bool:
    return (
        piece.start - cue[-1].end < PAUSE
        and piece.end - cue[0].start <= LONGEST_CUE
        and len(_lines([*cue, piece])) <= 2
    )


def _lines(pieces: Iterable[WordPiece]) -> list[str]:
    lines: list[str] = []
    for piece in pieces:
        if lines and _width(longer := lines[-1] + piece.before + piece.text) <= LINE_WIDTH:
            lines[-1] = longer
        else:
            lines.append(piece.text)
    return lines


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in text)
