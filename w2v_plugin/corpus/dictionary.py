"""fairseq's `dict.<labels>.txt`: a symbol on each line, with or without its count."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from w2v_plugin.corpus.report import Report, quoted
from w2v_plugin.corpus.textfile import LineFile, tidy
from w2v_plugin.corpus.vocabulary import FAIRSEQ_SPECIALS, Vocabulary
from w2v_plugin.errors import InputError
from w2v_plugin.limits import MAX_SYMBOLS

_COUNT = re.compile(r"-?\d[\d.,eE+]*")
_OVERWRITE = "#fairseq:overwrite"


def read_dictionary(path: str | Path, post_process: str = "letter") -> Vocabulary:
    """The symbols in fairseq's order: its four special ones, then those of the file."""
    report = Report()
    symbols = scan_dictionary(Path(path), report)
    report.raise_errors()
    return Vocabulary(symbols, blank=0, post_process=post_process)


def scan_dictionary(path: Path, report: Report) -> tuple[str, ...]:
    """The symbols of the good lines. Bad lines go to the report; an unreadable file raises."""
    if not path.exists():
        others = ", ".join(sorted(other.name for other in path.parent.glob("dict*.txt")))
        found = f"The folder has {others}. " if others else ""
        raise InputError(f"{path}: no such dictionary. {found}`w2v prepare` writes one.")
    symbols, first_lines = list(FAIRSEQ_SPECIALS), dict.fromkeys(FAIRSEQ_SPECIALS, 0)
    for entries, (number, line) in enumerate(_filled_lines(path), 1):
        if entries > MAX_SYMBOLS:
            raise InputError(
                f"{path}:{number}: over the limit of {MAX_SYMBOLS:,} symbols. "
                "List letters, phones or word pieces, not words."
            )
        written, *rest = line.split()
        symbol = tidy(written)
        # As in fairseq, such a line gets an output of its own, and the labels then mean that one.
        if overwrites := rest[-1:] == [_OVERWRITE]:
            rest.pop()
        if len(rest) > 1 or (rest and not _COUNT.fullmatch(rest[0])):
            problem = f"{quoted(line)} is not a symbol and its count. Symbols hold no spaces."
        elif not rest and line[0].isspace() and symbol.isdigit():
            problem = "a space cannot be a symbol. Write | between words, here and in the labels."
        elif symbol in FAIRSEQ_SPECIALS and not overwrites:
            problem = (
                f"{symbol} is there twice, as every dictionary starts with it. Delete the line."
            )
        elif symbol in first_lines and not overwrites:
            problem = (
                f"{quoted(symbol)} is there twice, first on line {first_lines[symbol]}. "
                "Delete one of the two lines."
            )
        else:
            first_lines[symbol] = number
            symbols.append(written if len(written) == 1 else symbol)  # NFC takes some letters apart
            continue
        report.errors.append(f"{path}:{number}: {problem}")
    if len(first_lines) == len(FAIRSEQ_SPECIALS):
        report.errors.append(f"{path}: has no symbols. Write one on each line.")
    return tuple(symbols)


def write_dictionary(path: str | Path, counts: Mapping[str, int]) -> None:
    """Writes the commonest symbol first, leaving out the special ones that reading adds."""
    symbols = sorted(set(counts) - set(FAIRSEQ_SPECIALS), key=lambda s: (-counts[s], s))
    if len(symbols) > MAX_SYMBOLS:
        raise InputError(f"{path}: {len(symbols):,} symbols are over the limit of {MAX_SYMBOLS:,}.")
    for symbol in symbols:
        if symbol.split() != [symbol]:
            raise InputError(f"{path}: the symbol {quoted(symbol)} is empty or holds a space.")
    Path(path).write_bytes("".join(f"{symbol} {counts[symbol]}\n" for symbol in symbols).encode())


def _filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    lines = (line for chunk in LineFile(path).scan() for line in chunk.split(b"\n")[:-1])
    for number, line in enumerate(lines, 1):
        if text := line.decode().rstrip():
            yield number, text
