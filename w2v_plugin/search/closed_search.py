"""Closed-vocabulary beam search, on flashlight's decoder: it writes only a lexicon's words.

The lexicon is a file, or else the language model's own words in the acoustic model's symbols.
It has no punctuation, so a model's marks count as blanks.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from w2v_plugin.errors import InputError
from w2v_plugin.search.greedy import (
    LEXICON,
    Search,
    Sentence,
    Span,
    join_spans,
    run_starts,
    spoken_runs,
)
from w2v_plugin.search.ngram_files import lm_extra, open_lm
from w2v_plugin.search.pieces import symbol_texts
from w2v_plugin.search.spelling import (
    FOREIGN,
    Alphabet,
    case_forms,
    check_spelt,
    symbol_ids,
    units_of,
)
from w2v_plugin.search.top_symbols import merged
from w2v_plugin.text.files import ENCODING_FLAG, read_text
from w2v_plugin.text.vocabulary import (
    SPACED,
    UNKNOWN,
    UNSPACED_SCRIPT,
    Vocabulary,
    join_symbols,
    written,
)

T = TypeVar("T")

_SYMBOLS_TRIED = 100  # in each frame, the likeliest first
_SCORE_MARGIN = 50.0  # a hypothesis so far behind the best is dropped
_HOMOPHONES = 6  # flashlight's limit on words with one spelling


class LexiconEntry(NamedTuple):
    """A word with one of its spellings."""

    word: str  # as the language model has it
    text: str  # as a transcript shows it, with a space if one always follows
    spelling: tuple[int, ...]


class LexiconSearch(Search):
    """Finds the words with the highest

        ln P(best path) + weight * log10 P_lm(words) + word_score * len(words).

    The scale is flashlight's, so weights that were tuned with fairseq carry over.
    """

    tuning_steps = ((1.0, 2.0), (0.5, 1.0), (0.25, 0.5))

    def __init__(
        self,
        vocabulary: Vocabulary,
        lm: Path,
        beam: int = LEXICON.beam,
        weight: float = LEXICON.weight,
        word_score: float = LEXICON.word_score,
        lexicon: Path | None = None,
        encoding: str | None = None,
    ) -> None:
        super().__init__(vocabulary, beam, weight, word_score)
        with lm_extra():
            from flashlight.lib.text.decoder import SmearingMode, Trie
            from flashlight.lib.text.decoder.kenlm import KenLM
            from flashlight.lib.text.dictionary import Dictionary

        def load(file: Path, words: list[str]) -> tuple[Any, list[LexiconEntry], list[str]]:
            entries = _lexicon_for(words, vocabulary, lexicon, encoding)
            names = list(dict.fromkeys([*(entry.word for entry in entries), UNKNOWN]))
            return KenLM(str(file), Dictionary(names)), entries, names

        (self._lm, entries, names), words = open_lm(Path(lm), load)
        texts = {entry.word: entry.text for entry in entries}
        check_spelt([] if lexicon else words, texts, Path(lexicon or lm))
        ids = {word: index for index, word in enumerate(names)}
        self._texts, self._unknown = list(texts.values()), ids[UNKNOWN]
        self.known_words = frozenset(text.strip() for text in self._texts)
        self.joins_words = not all(text.endswith(" ") for text in self._texts)
        has_pieces = vocabulary.post_process == "sentencepiece"
        self._separator = None if has_pieces else vocabulary.bar
        self._ends_on_letters = self.joins_words or has_pieces
        self._targets = None  # of each symbol's probability
        if self.variants:
            is_silent = self.variants.is_silent.copy()
            is_silent[[x for entry in entries for x in entry.spelling]] = False
            self._targets = np.where(is_silent, vocabulary.blank, np.arange(len(vocabulary)))
        # The decoder lets its silence pass between words for nothing, so no word may be spelt so.
        spelt_so = " " in self._texts
        self._silence = vocabulary.blank if self._separator is None or spelt_so else self._separator

        # An unfinished word is credited with the score of its likeliest ending.
        start = self._lm.start(False)
        scores = [self._lm.score(start, index)[1] for index in range(len(self._texts))]
        self._trie = Trie(len(self.vocabulary), self._silence)
        spelt: Counter[tuple[int, ...]] = Counter()
        for word, _, spelling in sorted(dict.fromkeys(entries), key=lambda e: -scores[ids[e.word]]):
            spelt[spelling] += 1
            if spelt[spelling] <= _HOMOPHONES:
                self._trie.insert(list(spelling), ids[word], scores[ids[word]])
        self._trie.smear(SmearingMode.MAX)

    def _search(self, log_probs: np.ndarray, margins: bool) -> Sentence:
        """Finds the words, with no `prior`: this language model has no score for a new word."""
        frames = len(log_probs)
        starts = np.arange(frames)
        if self._targets is not None:
            log_probs = merged(log_probs, self._targets)
        if self._ends_on_letters:
            # The decoder cannot repeat a word's last symbol, so a symbol's run becomes one frame.
            best = log_probs.argmax(1)
            starts = np.union1d(run_starts(best), np.flatnonzero(best == self.vocabulary.blank))
            log_probs = np.add.reduceat(log_probs, starts) / np.diff(starts, append=frames)[:, None]
        bounds = [*starts.tolist(), frames]
        path, ends = self._decode(log_probs)
        words = self._joined(self._entries(path, ends, log_probs), bounds)
        return Sentence(list(words), np.repeat(path, np.diff(bounds)))

    def _joined(self, entries: Iterable[Span], bounds: list[int]) -> Iterator[Span]:
        """Joins the entries that no space parts. `bounds` has each step's first frame."""
        parts: list[Span] = []
        for text, first, last, confidence, _ in entries:
            if text.startswith(" ") and parts:
                yield join_spans(parts)
                parts = []
            if text.strip():
                parts.append(Span(text.strip(), bounds[first], bounds[last], confidence))
            if text.endswith(" ") and parts:
                yield join_spans(parts) if parts[1:] else parts[0]
                parts = []
        if parts:
            yield join_spans(parts)

    def _decode(self, log_probs: np.ndarray) -> tuple[np.ndarray, list[int]]:
        """Returns the best path, and for each count of its frames the word that ends, or -1."""
        from flashlight.lib.text.decoder import CriterionType, LexiconDecoder, LexiconDecoderOptions

        frames, symbols = log_probs.shape
        blank = self.vocabulary.blank
        # Every spelling ends with the separator, which many models leave out after the last
        # word. One more frame offers it for nothing.
        emissions = np.full((frames + 1, symbols), -1e4, dtype=np.float32)
        emissions[:frames] = log_probs
        emissions[frames, [blank, self._silence]] = 0
        options = LexiconDecoderOptions(
            beam_size=self.beam,
            beam_size_token=min(symbols, _SYMBOLS_TRIED),
            beam_threshold=_SCORE_MARGIN,
            lm_weight=self.weight,
            word_score=self.word_score,
            unk_score=-math.inf,
            sil_score=0.0,
            log_add=False,
            criterion_type=CriterionType.CTC,
        )
        decoder = LexiconDecoder(
            options, self._trie, self._lm, self._silence, blank, self._unknown, [], False
        )
        best = decoder.decode(emissions.ctypes.data, frames + 1, symbols)[0]
        # The result starts one entry before the first frame.
        return np.array(best.tokens[1 : frames + 1], dtype=np.int64), best.words

    def _entries(self, path: np.ndarray, ends: list[int], log_probs: np.ndarray) -> Iterator[Span]:
        """Yields the language model's words, with a space where the path has one."""
        separators = path == self._separator
        path = np.where(separators, self.vocabulary.blank, path)
        scores = log_probs[np.arange(len(path)), path]
        start, texts = 0, symbol_texts(self.vocabulary)
        for stop, word in enumerate(ends):
            if word >= 0:
                runs = list(spoken_runs(path[start:stop], scores[start:stop], self.vocabulary))
                first, last = (runs[0][1], runs[-1][2]) if runs else (0, 0)
                confidence = min((run[3] for run in runs), default=0.0)
                begins_word = bool(runs) and texts[runs[0][0]].startswith(" ")
                space = " " * bool(begins_word or separators[start : start + first].any())
                yield Span(space + self._texts[word], start + first, start + last, confidence)
                start = stop


def _lexicon_for(
    words: list[str], vocabulary: Vocabulary, lexicon: Path | None, encoding: str | None
) -> list[LexiconEntry]:
    """Returns the lexicon: the file's, or else one of the language model's units or words."""
    if lexicon is not None:
        return _read_lexicon(lexicon, words, vocabulary, encoding)
    if units := units_of(words, vocabulary):
        ids = {written(x, vocabulary.post_process): n for x, n in symbol_ids(vocabulary).items()}
        return [LexiconEntry(unit, x, (ids[x],)) for unit, x in units.items() if x in ids]
    return _generate_lexicon(words, vocabulary)


def _generate_lexicon(words: Iterable[str], vocabulary: Vocabulary) -> list[LexiconEntry]:
    """Spells each word in whichever case the alphabet has; leaves out those that it cannot.

    In a script without spaces, a word needs no separator after it.
    """
    ids, alphabet = symbol_ids(vocabulary), Alphabet(vocabulary)
    if vocabulary.tokenizer:
        return _in_pieces(words, alphabet)
    separator = vocabulary.bar
    whole_words = vocabulary.post_process in SPACED
    unspaced = any(map(UNSPACED_SCRIPT.match, ids))
    letters = vocabulary.post_process == "letter" and (separator is not None or unspaced)
    if not (whole_words or letters):
        raise InputError(
            "Spellings can be generated only for letters with | between words, for pieces with "
            "their tokenizer, or for whole words. Give a lexicon that spells each word in this "
            "model's symbols, or leave out --no-open-vocabulary: the open search needs none."
        )
    entries = []
    for word in words:
        for text in case_forms(word, vocabulary):
            spelling = (ids.get(text, FOREIGN),) if whole_words else tuple(alphabet.spell(text))
            if FOREIGN in spelling:
                continue
            if whole_words:
                entries.append(LexiconEntry(word, f"{text} ", spelling))
            elif separator is None or (unspaced and UNSPACED_SCRIPT.search(text)):
                entries.append(LexiconEntry(word, text, spelling))
            else:
                entries.append(LexiconEntry(word, f"{text} ", (*spelling, separator)))
            break
    return entries


def _in_pieces(words: Iterable[str], alphabet: Alphabet) -> list[LexiconEntry]:
    """Spells each word as the tokenizer does, and with capitals too if the model writes them.

    In a script without spaces, a word is also spelt as it is after another.
    """
    vocabulary, forms = alphabet.vocabulary, []
    for word in words:
        if text := next(filter(alphabet.can_write, case_forms(word, vocabulary)), None):
            cases = (text.lower(), text.capitalize(), text.upper()) if alphabet.variants else ()
            writable = filter(alphabet.can_write, dict.fromkeys([text, *cases]))
            forms += [(word, text, form) for form in writable]
    spellings = vocabulary.encode_all([form for _, _, form in forms])
    entries: list[LexiconEntry] = []
    for (word, text, form), spelling in zip(forms, spellings, strict=True):
        if UNSPACED_SCRIPT.search(text):
            ways = spelling, vocabulary.encode_inside(form)
            entries += (LexiconEntry(word, text, tuple(way)) for way in ways if way)
        elif spelling:
            entries.append(LexiconEntry(word, f"{text} ", tuple(spelling)))
    return entries


def _read_lexicon(
    path: Path, words: Iterable[str], vocabulary: Vocabulary, encoding: str | None
) -> list[LexiconEntry]:
    """Reads fairseq's format: on each line a word, then its symbols. Case is matched both ways."""
    known = _by_any_case({vocabulary.respell(word): word for word in words})
    ids = _by_any_case(symbol_ids(vocabulary))
    entries = []
    way_out = f"Save the file as UTF-8. `transcribe` and `evaluate` also take {ENCODING_FLAG}."
    for number, line in enumerate(read_text(path, encoding, way_out=way_out).split("\n"), 1):
        if not line.strip():
            continue
        word, *symbols = map(vocabulary.respell, line.split())
        if not symbols:
            raise InputError(f"{path}:{number}: {word!r} has no spelling. Write: WORD W O R D |")
        found = [ids.get(symbol, ids.get(symbol.lower(), -1)) for symbol in symbols]
        if -1 in found:
            raise InputError(
                f"{path}:{number}: the model has no symbol {symbols[found.index(-1)]!r}. "
                "Remove the line, or spell the word in the model's symbols."
            )
        spelling = tuple(found)
        spelt = join_symbols((vocabulary.symbols[i] for i in spelling), vocabulary.post_process)
        text = spelt if spelt.lower() == word.lower() else word
        lm_word = known.get(word, known.get(word.lower(), word))
        entries.append(LexiconEntry(lm_word, f"{text} ", spelling))
    return entries


def _by_any_case(table: dict[str, T]) -> dict[str, T]:
    """Adds the lower-case form of each key, without hiding a key that is there already."""
    return {**{key.lower(): value for key, value in table.items()}, **table}
