"""Builds an n-gram language model from plain text, and writes it as ARPA.

The smoothing is interpolated modified Kneser-Ney (Chen and Goodman, 1998), in arrays:

    P(w | h) = (a(hw) - D[a(hw)]) / a(h.) + backoff(h) P(w | h without its first word)

a is a gram's count at the top order or after <s>, and otherwise the number of different words that
come before it. D has a value for each of 1, 2 and "3 or more" at each order, and backoff(h) is the
share that the discounts took from h. Single words back off to an equal share each, <unk> included.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import regex

from w2v_plugin.errors import MAX_TEXT_BYTES, InputError
from w2v_plugin.outputs import replacing
from w2v_plugin.prepare import TextOptions
from w2v_plugin.prepare.cleaning import cleaner_for
from w2v_plugin.prepare.report import Findings
from w2v_plugin.prepare.source import ONE_OF_SEVERAL
from w2v_plugin.search.ngram_marks import MARKS, NEVER
from w2v_plugin.text.files import NAME_THE_ENCODING, read_text
from w2v_plugin.text.vocabulary import PHONE_KINDS, UNSPACED_SCRIPT

UNKNOWN, START, END = range(len(MARKS))
_SENTENCE_MARK = regex.compile(r"</?s>")  # other toolkits want them in the text
_NOT_TEXT = {".ltr": "spaced letters", ".tsv": "a table", ".csv": "a table", ".arpa": "a model"}
_NOT_TEXT |= dict.fromkeys([".gz", ".bz2", ".xz", ".zst", ".zip"], "compressed")

_FALLBACK = (0.5, 1.0, 1.5)  # lmplz's, for a text too small to show its own discounts
_LINES = 1 << 16  # written at once


class LmSummary(NamedTuple):
    """The sizes of a built model and of its text."""

    ngrams: int
    order: int
    sentences: int
    words: int
    different_words: int
    unknown_percent: float  # of the words in new text of the same kind


def build_lm(text: Sentences, order: int, out: Path) -> LmSummary:
    """Estimates a model and writes it to `out`.

    By Good and Turing, new words will come as often as those that were seen once.
    """
    levels = estimate(text, order)
    with replacing(out) as temporary, temporary.open("w", encoding="utf-8") as file:
        write_arpa(levels, text.words, file)
    counts = np.bincount(text.tokens)
    per_word, sentences = counts[len(MARKS) :], int(counts[END])
    words = len(text.tokens) - 2 * sentences
    unknown = 100 * int((per_word == 1).sum() + counts[UNKNOWN]) / words
    ngrams = sum(len(level.words) for level in levels)
    return LmSummary(ngrams, len(levels), sentences, words, len(per_word), unknown)


class Sentences(NamedTuple):
    """A text as numbered words."""

    words: list[str]  # by number, with the marks first
    tokens: np.ndarray  # every sentence, from its START to its END


def read_sentences(
    paths: Sequence[Path], options: TextOptions, encoding: str | None, findings: Findings
) -> Sentences:
    """Reads a sentence from each line, cleaned as `w2v prepare` cleans transcripts.

    In a script without spaces, each character counts as a word.
    """
    _check_texts(paths)
    way_out = ONE_OF_SEVERAL if len(paths) > 1 else NAME_THE_ENCODING
    texts = [read_text(path, encoding, way_out=way_out).splitlines() for path in paths]
    clean = cleaner_for(list(chain(*texts)), options, findings)

    def cleaned(path: Path, lines: list[str]) -> Iterator[str]:
        name, has_phones = str(path), path.suffix[1:] in PHONE_KINDS
        for number, line in enumerate(lines, 1):
            text = _SENTENCE_MARK.sub(" ", line) if "<" in line else line
            if has_phones:
                yield clean.replace_in_phones(text)
            else:  # <unk> stands for a word, so its neighbours are not each other's
                yield clean.finish(clean.replace(text, f"{name}:{number}", [MARKS[UNKNOWN]]))

    return numbered(chain(*map(cleaned, paths, texts)), " and ".join(map(str, paths)))


def numbered(sentences: Iterable[str], source: str) -> Sentences:
    """Numbers the words of sentences that are clean already."""
    numbers: defaultdict[str, int] = defaultdict(lambda: len(numbers))
    numbers.update({mark: number for number, mark in enumerate(MARKS)})
    tokens = array("i")
    for text in sentences:
        if words := list(_words(text)):
            tokens.extend([START, *map(numbers.__getitem__, words), END])
    if not tokens:
        raise InputError(f"{source}: no words. Give a sentence a line.")
    return Sentences(list(numbers), np.asarray(tokens))


def _words(text: str) -> Iterator[str]:
    if not text.isascii():
        text = UNSPACED_SCRIPT.sub(r" \g<0> ", text)
    # KenLM takes <UNK> for its own mark too, and would then have it twice.
    return (word.lower() if word.lower() in MARKS else word for word in text.split())


def _check_texts(paths: Sequence[Path]) -> None:
    for path in paths:
        if not path.is_file():
            cause = "is not a file" if path.exists() else "does not exist"
        elif kind := _NOT_TEXT.get(path.suffix.lower()):
            cause = f"is {kind}, by its name"
        else:
            continue
        raise InputError(
            f"{path} {cause}. Give plain text with a sentence a line, such as a data folder's "
            "train.wrd."
        )
    if (size := sum(path.stat().st_size for path in paths)) > MAX_TEXT_BYTES:
        raise InputError(
            f"the text has {size / 1e6:,.0f} MB, over the limit of {MAX_TEXT_BYTES / 1e6:,.0f} MB "
            "that is counted in memory. Give a part of it, or use KenLM's lmplz."
        )


@dataclass
class Level:
    """The grams of one length. A gram is a number: its place in these arrays."""

    contexts: np.ndarray  # the gram without its last word, in the level below
    words: np.ndarray  # that last word
    suffixes: np.ndarray  # the gram without its first word, in the level below
    counts: np.ndarray  # `a` above
    probs: np.ndarray = field(init=False)
    backoffs: np.ndarray | None = None  # the top level has none


def estimate(sentences: Sentences, order: int) -> list[Level]:
    """Returns the smoothed n-grams of each length, the shortest first."""
    levels = _count(sentences, order)
    below = np.array([1 / (len(sentences.words) - 1)])  # <s> is never predicted
    for size, level in enumerate(levels):
        taken = _discounts(level.counts)[np.minimum(level.counts, 3)]
        totals = np.bincount(level.contexts, level.counts, len(below))
        spare = np.bincount(level.contexts, taken, len(below))
        backoffs = np.divide(spare, totals, out=np.ones(len(below)), where=totals > 0)
        probs = (level.counts - taken) / totals[level.contexts]
        probs += backoffs[level.contexts] * below[level.suffixes]
        level.probs = below = probs.astype(np.float32)
        if size:
            levels[size - 1].backoffs = backoffs.astype(np.float32)
    levels[0].probs[START] = 0
    return levels


def _count(sentences: Sentences, order: int) -> list[Level]:
    """Counts the n-grams of each length. It stops below `order` if no sentence is so long."""
    tokens, size = sentences.tokens, len(sentences.words)
    nothing = np.zeros(size, np.int32)
    levels = [Level(nothing, np.arange(size, dtype=np.int32), nothing, nothing)]
    ends = np.arange(len(tokens), dtype=np.int32)  # the places at which a gram of this length ends
    grams = tokens.copy()  # that gram, at each of these places
    opens = levels[0].words == START  # whether a gram starts with <s>
    while len(levels) < order and len(ends := ends[tokens[ends] != END] + 1):
        keys = grams[ends - 1].astype(np.int64) * size + tokens[ends]
        keys, numbers, counts = np.unique(keys, return_inverse=True, return_counts=True)
        suffixes = np.empty(len(keys), np.int32)
        suffixes[numbers] = grams[ends]
        grams[ends] = numbers
        below = levels[-1]
        below.counts = np.where(opens, below.counts, np.bincount(suffixes, minlength=len(opens)))
        below.counts = below.counts.astype(np.int32)
        contexts, words = (x.astype(np.int32) for x in np.divmod(keys, size))
        levels.append(Level(contexts, words, suffixes, counts.astype(np.int32)))
        opens = opens[contexts]
    return levels


def _discounts(counts: np.ndarray) -> np.ndarray:
    """Returns D for the counts 0, 1, 2 and more, from how many grams have each of 1 to 4."""
    n = np.bincount(np.minimum(counts, 5), minlength=6).astype(float)
    if n[1:4].all():
        k = np.arange(1, 4)
        found = k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[2:5] / n[1:4]
        if (found > 0).all():
            return np.array([0, *found])
    return np.array([0, *_FALLBACK])


def write_arpa(levels: Sequence[Level], words: Sequence[str], file: TextIO) -> None:
    names = np.array(words, object)
    file.write("\\data\\\n")
    file.writelines(f"ngram {n}={len(level.words)}\n" for n, level in enumerate(levels, 1))
    for size, level in enumerate(levels, 1):
        file.write(f"\n\\{size}-grams:\n")
        for start in range(0, len(level.words), _LINES):
            chunk = slice(start, start + _LINES)
            grams = np.arange(start, start + len(level.words[chunk]))
            parts: list[list[str]] = []
            for below in reversed(levels[:size]):
                parts.insert(0, names[below.words[grams]].tolist())
                grams = below.contexts[grams]
            columns = [_logs(level.probs[chunk]), map(" ".join, zip(*parts, strict=True))]
            if level.backoffs is not None:
                columns.append(_logs(level.backoffs[chunk]))
            file.write("\n".join(map("\t".join, zip(*columns, strict=True))) + "\n")
    file.write("\n\\end\\\n")


def _logs(probs: np.ndarray) -> Iterable[str]:
    logs = np.log10(np.maximum(probs.astype(float), 10**NEVER))
    return map("{:.6g}".format, np.minimum(logs, 0).tolist())
