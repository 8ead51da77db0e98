"""Opens a language model as people have it: ARPA from any tool, a KenLM binary, or a folder.

KenLM takes one layout of ARPA only, and does not notice a word that is listed twice: its numbers
for the words then no longer match their scores. So other tools' files are rewritten for it.
"""

from __future__ import annotations

import bz2
import gzip
import logging
import lzma
import math
import mmap
import re
import shutil
import sys
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeVar

from w2v_plugin.errors import MAX_ORDER, InputError, how_to_install
from w2v_plugin.outputs import scratch
from w2v_plugin.search.ngram_marks import MARKS, NEVER
from w2v_plugin.text.files import NotText, decode, read_text, stream_lines
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS

if TYPE_CHECKING:
    from w2v_plugin.search.ngrams import Ngrams

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SECTION = re.compile(rb"\\(\d+)-grams:")
_COUNT = re.compile(rb"ngram\s+(\d+)\s*=\s*(\d+)")
_MARKS = {mark.encode() for mark in MARKS}
_MISSING_MARKS = {b"<s>": NEVER, b"</s>": -1.0}  # KenLM makes up <unk> itself

_MODEL_NAME = re.compile(r"[^.].*\.(arpa|lm|bin|binary|kenlm|klm|trie)(\.(gz|bz2|xz))?", re.I)
_KENLM = b"mmap lm "
_CONVERT = "A language model is UTF-8. Convert it, for example with `iconv -f cp1252 -t utf-8`."
_SPHINX = (b"Trie Language Model", b"Darpa Trigram LM")
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


def load_ngrams(source: Path) -> Ngrams:
    """Loads a language model."""
    import numpy as np

    from w2v_plugin.search.ngram_builder import TableBuilder
    from w2v_plugin.search.ngrams import Ngrams

    path = _find_model(source)
    levels = [list(x) for _, x in groupby(_entries(path), lambda entry: len(entry.words))]
    if not levels:
        raise InputError(f"{path} lists no words. `w2v lm` builds one from plain text.")
    weights = {b"<unk>": (-100.0, 0.0)}
    weights |= {x.words[0]: (x.score, x.backoff) for x in _unigrams(levels[0], path)}
    ids = {word: n for n, word in enumerate(weights)}
    counts = [sum(map(len, levels[n:])) for n in range(1, max(len(levels), 2))]
    builder = TableBuilder(np.array(list(weights.values())), counts)
    for level in levels[1:]:
        grams = np.array([[ids[word] for word in x.words[::-1]] for x in level], np.int32)
        builder.add(grams, np.array([(x.score, x.backoff) for x in level]))
    return Ngrams(builder.cells, builder.layout, {word.decode(): n for word, n in ids.items()})


def open_lm(source: Path, load: Callable[[Path, list[str]], T]) -> tuple[T, list[str]]:
    """Returns what `load` makes of a file that KenLM reads and of its words, and those words.

    KenLM's bindings do not list the words. A file that it takes as it is, is not copied.
    """
    path = _find_model(source)
    with path.open("rb") as file:
        head = file.read(32)
        if any(magic in head for magic in _SPHINX):
            raise InputError(
                f"{path} is in CMU Sphinx's binary format. Make ARPA of it first, with "
                "`sphinx_lm_convert -ofmt arpa`."
            )
        file.seek(0)
        binary = head.startswith(_KENLM)
        found = _binary_words(path, file) if binary else _plain_words(file)

    def load_with(file: Path, listed: list[str] | None) -> tuple[T, list[str]]:
        if not listed:
            raise InputError(
                f"{path} lists no words. Give an ARPA file, or a KenLM binary built without -v. "
                "`w2v lm` builds one from plain text."
            )
        words = [word for word in listed if word not in FAIRSEQ_SPECIALS]
        return load(file, words), words

    try:
        if binary or found:
            try:
                return load_with(path, found)
            except (RuntimeError, ValueError, OSError) as error:
                if binary or isinstance(error, InputError):
                    raise
        with scratch(Path(tempfile.gettempdir())) as folder:
            copy = folder / "lm.arpa"
            return load_with(copy, _as_text(_rewrite_arpa(path, copy)))
    except InputError:
        raise
    except (RuntimeError, ValueError, OSError) as error:
        # KenLM's own words follow the C++ function and the condition that failed.
        cause = re.sub(r"^.* threw \w+( because `.*?')?\.? ?", "", " ".join(str(error).split()))
        raise InputError(f"{path}: KenLM cannot load it. Build it again. ({cause})") from None


@contextmanager
def lm_extra() -> Iterator[None]:
    """Turns a failed import of the `lm` extra into the advice to install it."""
    try:
        yield
    except ImportError as error:
        where = " on Python 3.10 to 3.12: kenlm does not build on 3.13"
        raise InputError(
            f"A language model needs flashlight-text and kenlm ({error}). {how_to_install('lm')}"
            + (where if sys.version_info >= (3, 13) else "")
        ) from None


def _find_model(source: Path) -> Path:
    if source.is_file():
        return source
    names, fetch = _folder_files(str(source))
    models = list(filter(_MODEL_NAME.fullmatch, names))
    # A binary loads faster than the ARPA file that it was made from.
    if len({name.partition(".")[0] for name in models}) == 1:
        models = sorted(models, key=lambda name: ".arpa" in name)[:1]
    if len(models) > 1:
        raise InputError(f"{source} holds {' and '.join(models)}. Name one of them.")
    if not models or (path := fetch(models[0])) is None:
        cause = "holds no language model" if source.is_dir() else "no such file"
        raise InputError(
            f"{source}: {cause}. Give an ARPA file or a KenLM binary, which `w2v lm` builds."
        )
    if "unigrams.txt" in names:
        fetch("unigrams.txt")
    if "attrs.json" in names:
        logger.info(
            f"Using {path}. The weights in attrs.json are for pyctcdecode's search, and are not "
            "used: `w2v evaluate --tune` finds ours."
        )
    return path


def _folder_files(source: str) -> tuple[list[str], Callable[[str], Path | None]]:
    """Returns the names of the files in a folder, here or on the hub, and a way to get each."""
    # These import torch, which `w2v lm` and the commands' help do not wait for.
    from w2v_plugin.checkpoints.hub import LANGUAGE_MODEL, hub_folder
    from w2v_plugin.checkpoints.load import is_hub_name

    name = source.removesuffix(f"/{LANGUAGE_MODEL}")
    if is_hub_name(name) and not _MODEL_NAME.fullmatch(name):
        hub = hub_folder(name)[0]
        hub("config.json")  # by which the cached copy is found when the hub is not available
        return hub.language_model, lambda file: hub(f"{LANGUAGE_MODEL}/{file}")
    folder = Path(source) / LANGUAGE_MODEL
    folder = folder if folder.is_dir() else folder.parent
    return sorted(x.name for x in folder.glob("*")), folder.joinpath


def _binary_words(path: Path, file: IO[bytes]) -> list[str] | None:
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        # The words close the file, each ended by a zero byte, and <unk> is the first.
        start = data.rfind(b"<unk>\0")
        words = data[start:].split(b"\0")[:-1] if start >= 0 else []
    if not words and (listed := path.with_name("unigrams.txt")).is_file():
        words = read_text(listed, way_out=_CONVERT).encode().split()
    if (texts := _as_text(words)) is None:
        word = next(word for word in words if _as_text([word]) is None)
        raise InputError(f"{path}: the word {word!r} is not UTF-8. Build it again from UTF-8 text.")
    return texts


def _as_text(words: list[bytes]) -> list[str] | None:
    """Returns the words as text, or None unless all are UTF-8."""
    try:  # after a newline, the first word cannot be taken for a byte order mark
        return decode(b"\n".join([b"", *words]), Path()).split("\n")[1:]
    except NotText:
        return None


def _lines(path: Path) -> Iterator[bytes]:
    """Yields an ARPA file's lines in UTF-8, with blank ones for the comments before its data."""
    with path.open("rb") as file:
        head = file.read(8)
    unpack = next((x for magic, x in _UNPACKERS.items() if head.startswith(magic)), open)
    try:
        with unpack(path, "rb") as file:
            head = file.read(1 << 16)
            file.seek(start := head.find(b"\n\\data\\") + 1)
            yield from [b"\n"] * (comments := head.count(b"\n", 0, start))
            yield from stream_lines(file, path, _CONVERT, comments + 1)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Copy it again.") from None


def _plain_words(lines: Iterable[bytes]) -> list[str] | None:
    """Returns the words of a file whose start is as KenLM wants it, or else None."""
    words, inside = [], False
    for line in lines:
        if b"\r" in line or b"\0" in line:
            return None
        if line.startswith(b"\\") and inside:
            break
        if inside and line.strip():
            fields = line.rstrip(b"\n").split(b"\t")
            if len(fields) < 2 or fields[1].split() != fields[1:2]:
                return None
            words.append(_mark(fields[1]))
        inside |= line == b"\\1-grams:\n"
    # A word that is not UTF-8 gives None too, so that rewriting the file names its line.
    return _as_text(words) if len(set(words)) == len(words) else None


def _mark(word: bytes) -> bytes:
    """Puts <s>, </s> and <unk> in lower case, as CMU's tools write them in capitals."""
    return word.lower() if word[:1] == b"<" and word.lower() in _MARKS else word


class _ArpaEntry(NamedTuple):
    line: int
    score: float
    words: list[bytes]
    backoff: float


def _rewrite_arpa(where: Path, target: Path) -> list[bytes]:
    """Writes the same model in KenLM's layout, and returns its words."""
    counts, words = [], []
    with tempfile.TemporaryFile(dir=target.parent) as body:
        for size, entries in groupby(_entries(where), lambda entry: len(entry.words)):
            kept: Iterable[_ArpaEntry] = entries
            if size == 1:
                kept = _unigrams(kept, where)
                words = [entry.words[0] for entry in kept]
            known, count = {*words, b"<unk>"}, 0
            body.write(b"\n\\%d-grams:\n" % size)
            for line, score, gram, backoff in kept:
                if not known.issuperset(gram):
                    word = next(x for x in gram if x not in known).decode()
                    raise InputError(
                        f"{where}:{line}: {word!r} is not among the 1-grams. Build the model again."
                    )
                body.write(b"%r\t%b" % (score, b" ".join(gram)))
                body.write(b"\t%r\n" % backoff if backoff else b"\n")
                count += 1
            counts.append(count)
        if len(counts) == 1:  # KenLM needs two orders
            body.write(b"\n\\2-grams:\n%r\t</s> <s>\n" % NEVER)
            counts.append(1)
        body.seek(0)
        with target.open("wb") as file:
            file.write(arpa_header(counts).encode())
            shutil.copyfileobj(body, file)
            file.write(b"\n\\end\\\n")
    return words


def arpa_header(counts: Iterable[int]) -> str:
    return "\\data\\\n" + "".join(f"ngram {n}={count}\n" for n, count in enumerate(counts, 1))


def _entries(where: Path) -> Iterator[_ArpaEntry]:
    """Yields the n-grams, less those above KenLM's highest order. Comments may come first."""
    stated: dict[int, int] = {}
    found: Counter[int] = Counter()
    size, top, started = 0, MAX_ORDER, False
    for number, line in enumerate(_lines(where), 1):
        text = line.strip()
        if not started:
            started = text == b"\\data\\"
        elif text == b"\\end\\":
            break
        elif section := _SECTION.fullmatch(text):
            size = int(section[1])
            top = min(MAX_ORDER, max((n for n in stated if stated[n]), default=MAX_ORDER))
        elif not size and (count := _COUNT.fullmatch(text)):
            stated[int(count[1])] = int(count[2])
        elif text:
            found[size] += 1
            if size <= MAX_ORDER:
                yield _entry(text, size, size < top, where, number)
    else:
        if started and found != Counter(stated):
            raise InputError(f"{where} is cut off: it has no \\end\\ line. Copy or build it again.")
    for n in sorted(stated):
        if stated[n] != found[n]:
            logger.warning(f"{where} states {stated[n]} {n}-grams, and has {found[n]}")
    if size > MAX_ORDER:
        logger.warning("%s has %d-grams. KenLM uses those up to %d.", where, size, MAX_ORDER)


def _entry(text: bytes, size: int, backs_off: bool, where: Path, number: int) -> _ArpaEntry:
    fields = text.split()
    try:
        if not size or len(fields) - size not in (1, 2):
            raise ValueError
        score, backoff = float(fields[0]), float(fields[-1]) if len(fields) > size + 1 else 0.0
        if math.isnan(score) or not backoff < math.inf:
            raise ValueError
    except ValueError:
        form = f"a score, {size} word(s) and perhaps a back-off" if size else "ngram N=COUNT"
        raise InputError(
            f"{where}:{number}: expected {form}, not {text.decode()[:80]!r}. Mend the line, or "
            "build the model again."
        ) from None
    # IRSTLM rounds some scores to just above 0.
    score, backoff = min(max(score, NEVER), 0.0), max(backoff, NEVER) * backs_off
    return _ArpaEntry(number, score, list(map(_mark, fields[1 : size + 1])), backoff)


def _unigrams(entries: Iterable[_ArpaEntry], where: Path) -> list[_ArpaEntry]:
    """Keeps one entry of each word: the first, unless that is a copy of <s>'s placeholder.

    A popular recipe adds a second </s> in that way.
    """
    kept: dict[bytes, _ArpaEntry] = {}
    repeats = []
    for entry in entries:
        first = kept.setdefault(entry.words[0], entry)
        if first is not entry:
            repeats.append((first, entry))
            if not NEVER < first.score < 0:
                kept[entry.words[0]] = entry
    if repeats:
        first, again = repeats[0]
        word = first.words[0]
        rest = f" {len(repeats) - 1} more entries repeat a word." if repeats[1:] else ""
        logger.warning(
            f"{where}:{again.line}: {word.decode()} is also on line {first.line}. The entry on "
            f"line {kept[word].line} is used.{rest}"
        )
    for mark, score in _MISSING_MARKS.items():
        kept.setdefault(mark, _ArpaEntry(0, score, [mark], 0.0))
    return list(kept.values())
