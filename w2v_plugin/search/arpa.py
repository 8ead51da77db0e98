"""Reads an ARPA file from any tool, a run of lines at a time.

Compiled code parses the usual lines. It leaves the others to Python, which reads or refuses them.
"""

from __future__ import annotations

import bz2
import gzip
import logging
import lzma
import math
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby, islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from w2v_plugin.errors import MAX_ORDER, InputError
from w2v_plugin.search.compiled import compiled
from w2v_plugin.search.ngram_builder import TableBuilder
from w2v_plugin.search.ngram_marks import CONVERT, MARKS, NEVER, no_words
from w2v_plugin.search.ngrams import Ngrams
from w2v_plugin.search.word_hashes import WordIndex, hash_spans, hash_words
from w2v_plugin.text.files import stream_lines

logger = logging.getLogger(__name__)

_LINES = 1 << 13  # in a run
_HEADING = re.compile(rb"^[ \t]*\\(data\\|end\\|[1-9]\d{0,2}-grams:)[ \t]*$", re.MULTILINE)
_COUNT = re.compile(rb"ngram\s+(\d{1,3})\s*=\s*(\d{1,20})")
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_MISSING_MARKS = {b"<unk>": -100.0, b"<s>": NEVER, b"</s>": -1.0}  # the first is KenLM's
# Each mark in any case, as CMU's tools write them in capitals.
_SPELLINGS = {
    bytes(letters): mark
    for mark in map(str.encode, MARKS)
    for letters in product(*zip(mark, mark.upper(), strict=True))
}


class _Entries(NamedTuple):
    """N-grams of one length. Each array has a row for each."""

    text: bytes
    lines: np.ndarray
    starts: np.ndarray  # of the words in the text, the newest first
    stops: np.ndarray
    scores: np.ndarray  # the log10 probability and the back-off


def read_arpa(path: Path) -> Ngrams:
    stated: dict[int, int] = {}
    builder = None
    for size, runs in groupby(_runs(path, stated), lambda run: run.starts.shape[1]):
        if size == 1:
            words, scores = _unigrams(runs, path)
            builder, ids = TableBuilder(scores), {word.decode(): n for n, word in enumerate(words)}
            numbers = [*range(len(words)), *(ids[mark.decode()] for mark in _SPELLINGS.values())]
            index = WordIndex(hash_words([*words, *_SPELLINGS]), np.array(numbers))
        elif builder:
            # A wrong count must not claim all the memory.
            expected = min(stated.get(size, 0), path.stat().st_size // 4)
            for run in runs:
                builder.add(_numbers(run, index, path), run.scores, expected)
    if not builder:
        raise no_words(path)
    return Ngrams(*builder.finish(), ids)


def _unigrams(runs: Iterable[_Entries], path: Path) -> tuple[list[bytes], np.ndarray]:
    """Returns the words, with <unk> first and all the marks among them, and their scores.

    Of a repeated word it keeps the first entry, unless that is a copy of <s>'s placeholder. A
    popular recipe adds a second </s> in that way.
    """
    words: list[bytes] = []
    parts = []
    for run in runs:
        spans = map(slice, run.starts[:, 0].tolist(), run.stops[:, 0].tolist())
        words += [_SPELLINGS.get(word, word) for word in map(run.text.__getitem__, spans)]
        parts.append((run.lines, run.scores))
    lines, scores = map(np.concatenate, zip(*parts, strict=True))
    kept: dict[bytes, int] = {}
    repeats = []
    for row, word in enumerate(words):
        if (first := kept.setdefault(word, row)) != row:
            repeats.append((first, row))
            if not NEVER < scores[first, 0] < 0:
                kept[word] = row
    if repeats:
        first, again = repeats[0]
        rest = f" {len(repeats) - 1} more entries repeat a word." if repeats[1:] else ""
        logger.warning(
            f"{path}:{lines[again]}: {words[first].decode()} is also on line {lines[first]}. The "
            f"entry on line {lines[kept[words[first]]]} is used.{rest}"
        )
    kept = {mark: row for row, mark in enumerate(_MISSING_MARKS, len(words))} | kept
    made_up = np.array([(score, 0) for score in _MISSING_MARKS.values()], np.float32)
    return list(kept), np.concatenate([scores, made_up])[list(kept.values())]


def _numbers(run: _Entries, index: WordIndex, path: Path) -> np.ndarray:
    """Returns the numbers of each n-gram's words."""
    starts, stops, hashes = run.starts.ravel(), run.stops.ravel(), np.empty(run.starts.size, "u8")
    hash_spans(np.frombuffer(run.text, np.uint8), starts, stops, hashes)
    numbers = index.numbers(hashes)
    if numbers[at := numbers.argmin()] < 0:
        raise InputError(
            f"{path}:{run.lines[at // run.starts.shape[1]]}: "
            f"{run.text[starts[at] : stops[at]].decode()!r} is not among the 1-grams. Build the "
            "model again."
        )
    return numbers.reshape(run.starts.shape)


def _runs(path: Path, stated: dict[int, int]) -> Iterator[_Entries]:
    """Yields the n-grams up to the highest order that we use, and fills in the stated counts."""
    found: Counter[int] = Counter()
    size = None  # among the comments; it is 0 among the counts
    for number, heading, text in _parts(path):
        if size is None:
            size = 0 if heading == b"data\\" else None
        elif heading == b"end\\":
            break
        elif heading:
            before, size = size, int(heading[:-7]) if heading != b"data\\" else 0
            if size < before:
                raise InputError(
                    f"{path}:{number}: \\{heading.decode()} comes after the {before}-grams. Put "
                    "the sections in rising order, or build the model again."
                )
        elif not size:
            for n, line in enumerate(text.split(b"\n"), number):
                if count := _COUNT.fullmatch(line.strip()):
                    stated[int(count[1])] = int(count[2])
                elif line.strip():
                    raise _bad_line(path, n, line, "ngram N=COUNT")
        elif size > MAX_ORDER:
            found[size] += sum(1 for line in text.split(b"\n") if line.strip())
        elif len((run := _parse(text, size, path, number)).lines):
            found[size] += len(run.lines)
            yield run
    else:
        if found != Counter(stated):
            raise InputError(f"{path} is cut off: it has no \\end\\ line. Copy or build it again.")
    for n in sorted(stated):
        if stated[n] != found[n]:
            logger.warning(f"{path} states {stated[n]} {n}-grams, and has {found[n]}")
    if size and size > MAX_ORDER:
        logger.warning(f"{path} has {size}-grams. Those up to {MAX_ORDER} are used.")


def _parts(path: Path) -> Iterator[tuple[int, bytes, bytes]]:
    """Yields a line number, and the heading or the run of other lines that starts there."""
    with path.open("rb") as file:
        head = file.read(8)
    unpack = next((x for magic, x in _UNPACKERS.items() if head.startswith(magic)), open)
    try:
        with unpack(path, "rb") as file:
            head = file.read(1 << 16)
            file.seek(start := head.find(b"\n\\data\\") + 1)  # comments may be in any encoding
            number = head.count(b"\n", 0, start) + 1
            lines = stream_lines(file, path, CONVERT, number)
            while text := b"".join(islice(lines, _LINES)):
                for n, part in enumerate(_HEADING.split(text) if b"\\" in text else [text]):
                    yield (number, part, b"") if n % 2 else (number, b"", part)
                    number += part.count(b"\n")
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Copy it again.") from None


def _parse(text: bytes, size: int, path: Path, first_line: int) -> _Entries:
    text += b"\n"
    most = text.count(b"\n")
    lines, scores = np.empty(most, np.int64), np.zeros((most, 2), np.float32)
    starts, stops = np.empty((2, most, size), np.int64)
    count = _scan(np.frombuffer(text, np.uint8), lines, starts, stops, scores)
    lines, scores = lines[:count], scores[:count]
    if len(unusual := np.flatnonzero(~np.isfinite(scores[:, 0] + scores[:, 1]))):
        texts = text.split(b"\n")
        scores[unusual] = [
            _scores(texts[n], size, path, first_line + n) for n in lines[unusual].tolist()
        ]
    np.maximum(scores, NEVER, out=scores)
    np.minimum(scores[:, 0], 0, out=scores[:, 0])  # IRSTLM rounds some to just above 0
    return _Entries(text, lines + first_line, starts[:count], stops[:count], scores)


@compiled
def _scan(
    text: np.ndarray, lines: np.ndarray, starts: np.ndarray, stops: np.ndarray, scores: np.ndarray
) -> int:
    """Fills a row for each line that is not blank, and returns their number.

    The text must end in a newline. A score is NaN unless it is a short plain decimal, in a line
    with the right number of fields.
    """
    size, row, line, field, at = starts.shape[1], 0, 0, 0, 0
    while at < len(text):
        start = at
        while text[at] > 32 or not (text[at] == 32 or 9 <= text[at] <= 13):
            at += 1
        if at > start:
            if 0 < field <= size:
                starts[row, size - field], stops[row, size - field] = start, at
            elif field <= size + 1:
                negative, value, scale, point = text[start] == 45, 0.0, 1.0, False
                for n in range(start + negative, at):
                    if 48 <= text[n] <= 57:
                        value = 10 * value + (text[n] - 48)
                        scale *= 10.0 if point else 1.0
                    elif text[n] == 46 and not point and n + 1 < at:
                        point = True
                    else:
                        value = np.nan
                if at == start + negative or at - start > 30:
                    value = np.nan
                scores[row, 1 if field else 0] = (-value if negative else value) / scale
            field += 1
        if text[at] == 10:
            if field:
                if not size < field <= size + 2:
                    scores[row, 0] = np.nan
                lines[row] = line
                row += 1
            line, field = line + 1, 0
        at += 1
    return row


def _scores(line: bytes, size: int, path: Path, number: int) -> tuple[float, float]:
    fields = line.split()
    try:
        score, backoff = float(fields[0]), float(fields[-1]) if len(fields) > size + 1 else 0.0
        if len(fields) - size not in (1, 2) or math.isnan(score) or not backoff < 1e38:
            raise ValueError
    except ValueError:
        form = f"a score, {size} word(s) and perhaps a back-off"
        raise _bad_line(path, number, line, form) from None
    return min(max(score, NEVER), 0.0), max(backoff, NEVER)


def _bad_line(path: Path, number: int, line: bytes, form: str) -> InputError:
    return InputError(
        f"{path}:{number}: expected {form}, not {line.strip().decode()[:80]!r}. Mend the line, or "
        "build the model again."
    )
