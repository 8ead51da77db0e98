"""Maps a KenLM binary into memory: format version 5, in any of its six kinds.

The file has a header, the words' hashes, the n-grams and, unless it was built with -v, the words.
It stores no offsets: each part's size follows from the counts. Compiled code checks no bounds, so
this module makes sure that all the parts lie within the file. The format has no checksum, so damage
that leaves the structure whole can only change scores.
"""

from __future__ import annotations

import logging
import mmap
import struct
from pathlib import Path

import numpy as np

from w2v_plugin.errors import MAX_ORDER, InputError
from w2v_plugin.search import ngrams
from w2v_plugin.search.compiled import compiled
from w2v_plugin.search.ngram_marks import CONVERT, MARKS, no_words
from w2v_plugin.search.ngrams import BACKOFF, POINTER, PROB, SIGN, SLOTS, WORD, Ngrams, trie_field
from w2v_plugin.search.word_hashes import WordIndex, hash_words
from w2v_plugin.text.files import decode

logger = logging.getLogger(__name__)

_MAGIC = b"mmap lm http://kheafield.com/code format version 5\n"
# The numbers show the byte order and the sizes of the machine that wrote the file.
_PREAMBLE = struct.pack("<56s3f3IQ", _MAGIC, 0, 1, -0.5, 1, 2**32 - 1, 0, 1)
_WITH_REST, _TRIE, _QUANTISED, _ARRAY, _QUANTISED_ARRAY = range(1, 6)  # 0 is plain probing
_SAMPLE = 100_000  # of a trie's records of each order, whose children are checked
_BLOCK = 1 << 16  # of a hash table's slots, checked at a time


class _Binary:
    """Steps through a file's parts, and refuses it as soon as one does not fit."""

    def __init__(self, path: Path) -> None:
        self.path, self.at = path, 0
        with path.open("rb") as file:
            self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.cells = np.frombuffer(self.data, np.uint32, len(self.data) // 4)

    def require(self, condition: object, cause: str) -> None:
        if not condition:
            raise InputError(
                f"{self.path}: cannot load this KenLM binary, as {cause}. Copy or build it again."
            )

    def skip(self, size: int) -> int:
        """Passes a part of so many bytes, and returns its start."""
        self.require(self.at + size <= len(self.data), "it is cut off or its header is damaged")
        self.at += size
        return self.at - size

    def unpack(self, form: str) -> tuple:
        return struct.unpack_from(form, self.data, self.skip(struct.calcsize(form)))

    def rows(self, count: int, width: int) -> np.ndarray:
        start = self.skip(4 * count * width) // 4
        return self.cells[start : start + count * width].reshape(count, width)


def read_binary(path: Path) -> Ngrams:
    file = _Binary(path)
    (preamble,) = file.unpack(f"{len(_PREAMBLE)}s")
    file.require(b"incomplete" not in preamble, "build_binary did not finish it")
    file.require(preamble == _PREAMBLE, "it is not in format version 5, little-endian")
    order, room, kind, has_words, version = file.unpack("<B3xfI?3xI")
    counts = file.unpack(f"<{order}Q4x")
    file.require(
        order > 1 and kind <= _QUANTISED_ARRAY and version == (kind >= _TRIE) and 1 <= room < 1e6,
        "its header is damaged",
    )
    layout, index = (
        _trie(file, counts, kind) if kind >= _TRIE else _probing(file, counts, kind, room)
    )
    if order > MAX_ORDER:
        logger.warning(f"{path} has {order}-grams. Those up to {MAX_ORDER} are used.")
    ids = _own_words(file, index, layout[0, SLOTS]) if has_words else _listed_words(path, index)
    # KenLM takes a missing <s> or </s> for <unk>, which is not among the hashes.
    numbers = index.numbers(hash_words([mark.encode() for mark in MARKS])).clip(0).tolist()
    return Ngrams(file.cells, layout[:MAX_ORDER], dict(zip(MARKS, numbers, strict=True)) | ids)


def _probing(
    file: _Binary, counts: tuple[int, ...], kind: int, room: float
) -> tuple[np.ndarray, WordIndex]:
    """Returns the layout of hash tables. Rest costs, a third score in each slot, are not used."""
    slots = [max(n + 1, int(np.float32(room) * np.float32(n))) for n in counts]
    version, size = file.unpack("<II")
    vocabulary = file.rows(slots[0], 3)
    hashes, numbers = vocabulary[:, :2].copy().view(np.uint64)[:, 0], vocabulary[:, 2]
    hashes, numbers = hashes[hashes != 0], numbers[hashes != 0]
    file.require(
        version == 0
        and 0 < size <= counts[0] + 1
        and np.array_equal(np.sort(numbers), np.arange(1, size)),
        "its vocabulary is damaged",
    )
    scores = 3 if kind == _WITH_REST else 2
    layout = [(file.at // 4, size, scores)]
    file.require(_are_scores(file.rows(counts[0] + 1, scores)[:size]), "its 1-grams are damaged")
    for n in range(2, len(counts) + 1):
        layout.append((file.at // 4, slots[n - 1], 2 + (scores if n < len(counts) else 1)))
        table, used = file.rows(*layout[-1][1:]), 0
        for start in range(0, len(table), _BLOCK):
            block = table[start : start + _BLOCK]
            used += int(np.count_nonzero(block[:, 0] | block[:, 1]))
            file.require(_are_scores(block[:, 2:]), f"its {n}-grams are damaged")
        file.require(counts[n - 1] <= used < len(table), f"its {n}-grams are damaged")
    order = np.argsort(numbers)  # KenLM finds the first entry of a repeated word
    return np.array(layout, np.int64), WordIndex(hashes[order], numbers[order])


def _are_scores(cells: np.ndarray) -> bool:
    """Returns whether the columns can be probabilities and, if there is a second, back-offs."""
    scores = cells.view(np.float32)
    return not np.isnan(scores[:, 0]).any() and bool((scores[:, 1:2] < ngrams.SCORE_LIMIT).all())


def _trie(file: _Binary, counts: tuple[int, ...], kind: int) -> tuple[np.ndarray, WordIndex]:
    (size,) = file.unpack("<Q")
    file.require(size < counts[0] and max(counts) < 1 << 33, "its header is damaged")
    hashes = file.rows(counts[0], 2)[:size].copy().view(np.uint64)[:, 0]
    file.require((hashes[:-1] <= hashes[1:]).all(), "its vocabulary is damaged")
    layout = np.zeros((len(counts), ngrams.TRIE_COLUMNS), np.int64)
    word_bits = counts[0].bit_length()
    layout[1:, WORD + 1] = word_bits
    if kind in (_QUANTISED, _QUANTISED_ARRAY):
        version, prob_bits, backoff_bits = file.unpack("<3B5x")
        file.require(version == 2 and max(prob_bits, backoff_bits) <= 25, "its header is damaged")
        for n, row in enumerate(layout[1:], 2):
            prob_table, backoff_bits = file.skip(4 << prob_bits), backoff_bits * (n < len(counts))
            row[PROB : PROB + 3] = word_bits + backoff_bits, prob_bits, prob_table // 4
            if n < len(counts):
                row[BACKOFF : BACKOFF + 3] = (
                    word_bits,
                    backoff_bits,
                    file.skip(4 << backoff_bits) // 4,
                )
    else:
        layout[1:, PROB : PROB + 2] = word_bits, 31  # with no sign
        layout[1:-1, BACKOFF : BACKOFF + 2] = word_bits + 31, 32
    layout[0, :3] = 8 * file.skip(16 * (counts[0] + 2)), size + 1, 128
    layout[0, PROB : POINTER + 3] = 0, 32, 0, 32, 32, 0, 64, 33, 0
    for n, row in enumerate(layout[1:], 2):
        row[POINTER] = word_bits + row[PROB + 1] + row[BACKOFF + 1]
        if n < len(counts):
            row[POINTER + 1] = counts[n].bit_length()
            if kind in (_ARRAY, _QUANTISED_ARRAY):
                _pointer_table(file, row, counts[n - 1], counts[n])
        width = int(row[POINTER] + row[POINTER + 1])
        # One more record ends the last one's children, and 8 bytes of padding follow.
        row[:3] = 8 * file.skip(((counts[n - 1] + 1) * width + 7) // 8 + 8), counts[n - 1], width
    layout.flags.writeable = False
    unigrams = ngrams.unigram_cells(file.cells, layout)
    file.require(_are_scores(unigrams), "its 1-grams are damaged")
    for level in range(1, len(counts)):
        whole = _is_sorted(file.cells, layout, level, 1 + counts[level - 1] // _SAMPLE)
        file.require(whole, f"its {level + 1}-grams are damaged")
    # Of a repeated word's entries, the one that counts is the one that longer n-grams use.
    pointers = np.append(unigrams[1:, 2], counts[1] & 0xFFFFFFFF)
    order = np.lexsort([unigrams[1:, 1] == SIGN, pointers[:-1] == pointers[1:]])
    return layout, WordIndex(hashes[order], order + 1)


def _pointer_table(file: _Binary, row: np.ndarray, count: int, children: int) -> None:
    """Passes the table of an order's pointers, which takes as many high bits as saves most room."""
    first = file.at
    version, most = file.unpack("<2B")
    file.require(version == 0, "its pointers are damaged")
    bits = children.bit_length()
    taken = min(
        range(min(bits, most) + 1), key=lambda n: 64 * (children >> bits - n) - (count + 1) * n
    )
    size = (children >> bits - taken) + 1
    file.skip(8 * size + 13)  # the rest of an 8-byte header, and room to align it
    row[POINTER + 1 : POINTER + 4] = bits - taken, 2 * ((first + 7) // 8 + 1), size


@compiled
def _is_sorted(cells: np.ndarray, layout: np.ndarray, level: int, step: int) -> bool:
    """Returns whether the children of every `step`th parent are in place, and sorted by word."""
    parents, end = layout[level - 1, SLOTS], 0
    for parent in range(0, parents, step):
        start = trie_field(cells, layout, level - 1, parent, np.int64(POINTER))
        stop = trie_field(cells, layout, level - 1, parent + 1, np.int64(POINTER))
        if not end <= start <= stop <= layout[level, SLOTS]:
            return False
        end, before = stop, 0
        for record in range(start, stop):
            word = trie_field(cells, layout, level, record, np.int64(WORD))
            if not before <= word < layout[0, SLOTS]:
                return False
            before = word if word else 1
    return trie_field(cells, layout, level - 1, parents, np.int64(POINTER)) == layout[level, SLOTS]


def _own_words(file: _Binary, index: WordIndex, size: int) -> dict[str, int]:
    """Returns the numbers of the words that close the file, each ended by a zero byte."""
    *words, rest = file.data[file.at :].split(b"\0")
    file.require(len(words) == size and not rest, "its words are cut off or damaged")
    numbers = index.numbers(hash_words(words[1:]))
    file.require(words[0] == b"<unk>" and (numbers > 0).all(), "its words are damaged")
    try:
        return dict(zip(map(bytes.decode, words[1:]), numbers.tolist(), strict=True))
    except UnicodeDecodeError as error:
        raise InputError(
            f"{file.path}: the word {error.object!r} is not UTF-8. Build it again from UTF-8 text."
        ) from None


def _listed_words(path: Path, index: WordIndex) -> dict[str, int]:
    """Returns the numbers of the words in the unigrams.txt beside the binary."""
    listed = path.with_name("unigrams.txt")
    if not listed.is_file():
        raise no_words(path)
    text = decode(listed.read_bytes(), listed, way_out=CONVERT)
    words = [word for word in text.encode().split() if word.decode().lower() not in MARKS]
    numbers = index.numbers(hash_words(words)).tolist()
    ids = {word.decode(): n for word, n in zip(words, numbers, strict=True) if n > 0}
    if not ids:
        raise InputError(f"{listed} has no word of {path.name}. Give that model's own list.")
    if lacking := numbers.count(-1):
        logger.warning(
            f"{listed}: {path.name} lacks {lacking} of these words, such as "
            f"{words[numbers.index(-1)].decode()!r}. They are left out."
        )
    return ids
