"""Plain text as numbered words, cleaned as `w2v prepare` cleans transcripts."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import regex

from w2v_plugin.errors import InputError
from w2v_plugin.limits import MAX_TEXT_BYTES
from w2v_plugin.prepare import TextOptions
from w2v_plugin.prepare.cleaning import cleaner_for
from w2v_plugin.prepare.report import Findings
from w2v_plugin.prepare.source import ONE_OF_SEVERAL
from w2v_plugin.text.files import NAME_THE_ENCODING, read_text
from w2v_plugin.text.vocabulary import PHONE_KINDS, UNSPACED_SCRIPT

MARKS = ("<unk>", "<s>", "</s>")
UNKNOWN, START, END = range(len(MARKS))
_SENTENCE_MARK = regex.compile(r"</?s>")  # other toolkits want them in the text
_NOT_TEXT = {".ltr": "spaced letters", ".tsv": "a table", ".csv": "a table", ".arpa": "a model"}
_NOT_TEXT |= dict.fromkeys([".gz", ".bz2", ".xz", ".zst", ".zip"], "compressed")


class Sentences(NamedTuple):
    words: list[str]  # by number, with the marks first
    tokens: np.ndarray  # every sentence, from its START to its END


def read_sentences(
    paths: Sequence[Path], options: TextOptions, encoding: str | None, findings: Findings
) -> Sentences:
    """A line is a sentence. In a script without spaces, each character counts as a word."""
    _check(paths)
    way_out = ONE_OF_SEVERAL if len(paths) > 1 else NAME_THE_ENCODING
    texts = [read_text(path, encoding, way_out=way_out).splitlines() for path in paths]
    clean = cleaner_for(list(chain(*texts)), options, findings)
    numbers: defaultdict[str, int] = defaultdict(lambda: len(numbers))
    numbers.update({mark: number for number, mark in enumerate(MARKS)})
    tokens = array("i")
    for path, lines in zip(paths, texts, strict=True):
        name, has_phones = str(path), path.suffix[1:] in PHONE_KINDS
        for number, line in enumerate(lines, 1):
            text = _SENTENCE_MARK.sub(" ", line) if "<" in line else line
            if has_phones:
                text = clean.replace_in_phones(text)
            else:  # <unk> stands for a word, so its neighbours are not each other's
                text = clean.finish(clean.replace(text, f"{name}:{number}", [MARKS[UNKNOWN]]))
            if words := list(_words(text)):
                tokens.extend([START, *map(numbers.__getitem__, words), END])
    if not tokens:
        raise InputError(f"{' and '.join(map(str, paths))}: no words. Give a sentence a line.")
    return Sentences(list(numbers), np.asarray(tokens))


def _words(text: str) -> Iterator[str]:
    if not text.isascii():
        text = UNSPACED_SCRIPT.sub(r" \g<0> ", text)
    # KenLM takes <UNK> for its own mark too, and would then have it twice.
    return (word.lower() if word.lower() in MARKS else word for word in text.split())


def _check(paths: Sequence[Path]) -> None:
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
