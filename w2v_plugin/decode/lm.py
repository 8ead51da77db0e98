"""Beam search with an n-gram model over words, on flashlight's decoder."""

from __future__ import annotations

import copy
import logging
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from w2v_plugin.corpus.vocabulary import UNKNOWN, Vocabulary
from w2v_plugin.decode.greedy import path_words, spoken_runs
from w2v_plugin.decode.lexicon import generate_lexicon, lm_words, read_lexicon, word_separator
from w2v_plugin.decode.transcript import Span
from w2v_plugin.errors import InputError

logger = logging.getLogger(__name__)

DEFAULT_BEAM = 100
DEFAULT_WEIGHT = 2.0
DEFAULT_WORD_SCORE = 0.0

_SYMBOLS_TRIED = 100  # in each frame, the likeliest first
_SCORE_MARGIN = 50.0  # a hypothesis so far behind the best is dropped
_LONGEST_SEARCH = 3000  # frames; the decoder keeps the whole beam of every frame
_HOMOPHONES = 6  # flashlight's limit on words with one spelling


class BeamDecoder:
    """Finds the words with the highest

        ln P(best path) + weight * log10 P_lm(words) + word_score * len(words).

    The scale is flashlight's, so weights that were tuned with fairseq carry over.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        lm: Path,
        beam: int = DEFAULT_BEAM,
        weight: float = DEFAULT_WEIGHT,
        word_score: float = DEFAULT_WORD_SCORE,
        lexicon: Path | None = None,
    ) -> None:
        if beam < 1:
            raise InputError(f"The beam is {beam}. It must be 1 or more.")
        if not (0 <= weight < math.inf and math.isfinite(word_score)):
            raise InputError(
                f"The LM weight is {weight} and the word score {word_score}. "
                "Both must be finite, and the weight 0 or more."
            )
        self.vocabulary = vocabulary
        self.beam, self.weight, self.word_score = beam, weight, word_score
        self._separator = word_separator(vocabulary)
        self._silence = vocabulary.blank if self._separator is None else self._separator
        self._load(Path(lm), lexicon)

    def _load(self, lm: Path, lexicon: Path | None) -> None:
        try:
            from flashlight.lib.text.decoder import SmearingMode, Trie
            from flashlight.lib.text.decoder.kenlm import KenLM
            from flashlight.lib.text.dictionary import Dictionary
        except ImportError as error:
            where = " on Python 3.10 to 3.12: kenlm does not build on 3.13"
            raise InputError(
                "A language model needs flashlight-text and kenlm. Install this package with its "
                f"`lm` extra{where if sys.version_info >= (3, 13) else ''}. ({error})"
            ) from None
        words = lm_words(lm)
        if lexicon is not None:
            entries = read_lexicon(Path(lexicon), words, self.vocabulary)
        else:
            entries = generate_lexicon(words, self.vocabulary)
        if not entries:
            raise InputError(
                f"{lexicon or lm} holds no word that the model's symbols can spell. "
                "Build it from text in the model's alphabet."
            )
        if lexicon is None and (unspelt := set(words) - {entry.word for entry in entries}):
            logger.warning(
                "%s: %d of %d words have letters that the model lacks and are left out, such as %s",
                *(lm, len(unspelt), len(words), ", ".join(sorted(unspelt)[:3])),
            )
        texts = {entry.word: entry.text for entry in entries}
        ids = {word: index for index, word in enumerate({**texts, UNKNOWN: UNKNOWN})}
        self._texts = list(texts.values())
        self._unknown = ids[UNKNOWN]
        try:
            self._lm = KenLM(str(lm), Dictionary(list(ids)))
        except (RuntimeError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"{lm}: KenLM cannot load it. Build it again. ({cause})") from None

        # An unfinished word is credited with the score of its likeliest ending.
        start = self._lm.start(False)
        scores = [self._lm.score(start, index)[1] for index in range(len(self._texts))]
        self._trie = Trie(len(self.vocabulary), self._silence)
        spelt: dict[tuple[int, ...], int] = {}
        for word, _, spelling in sorted(dict.fromkeys(entries), key=lambda e: -scores[ids[e.word]]):
            spelt[spelling] = spelt.get(spelling, 0) + 1
            if spelt[spelling] <= _HOMOPHONES:
                self._trie.insert(list(spelling), ids[word], scores[ids[word]])
        self._trie.smear(SmearingMode.MAX)

    @property
    def known_words(self) -> frozenset[str]:
        """Every word that a transcript can hold."""
        return frozenset(self._texts)

    def reweighted(self, weight: float, word_score: float) -> BeamDecoder:
        """A decoder with other weights that shares this one's language model."""
        other = copy.copy(self)
        other.weight, other.word_score = weight, word_score
        return other

    def text(self, log_probs: np.ndarray) -> str:
        """The best words for one clip's log-probabilities, of shape (frames, symbols)."""
        return " ".join(word.text for word in self.words(log_probs))

    def words(self, log_probs: np.ndarray) -> list[Span]:
        if log_probs.ndim != 2 or log_probs.shape[1] != len(self.vocabulary):
            raise ValueError(f"expected (frames, {len(self.vocabulary)}), not {log_probs.shape}")
        words = []
        start = 0
        while start < len(log_probs):
            stop = start + self._next_pause(log_probs[start:])
            for text, first, last, confidence, _ in self._search(log_probs[start:stop]):
                words.append(Span(text, start + first, start + last, confidence))
            start = stop
        return words

    def _next_pause(self, log_probs: np.ndarray) -> int:
        """Where to end one search: in the longest pause of the last half that it can hold."""
        if len(log_probs) <= _LONGEST_SEARCH:
            return len(log_probs)
        # Looking further shows whether a silence at the limit lies inside a word.
        ahead = log_probs[: 2 * _LONGEST_SEARCH]
        words = path_words(ahead.argmax(1), ahead.max(1), self.vocabulary)
        limits = (_LONGEST_SEARCH // 2, _LONGEST_SEARCH)
        starts = np.clip([0, *(word.stop for word in words)], *limits)
        stops = np.clip([*(word.start for word in words), len(ahead)], *limits)
        longest = np.argmax(stops - starts)
        return int(starts[longest] + stops[longest]) // 2

    def _search(self, log_probs: np.ndarray) -> Iterator[Span]:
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
        # The result starts one entry before the first frame, and marks where each word ends.
        path = np.array(best.tokens[1 : frames + 1], dtype=np.int64)
        path[path == self._silence] = blank
        scores = emissions[np.arange(len(path)), path]
        start = 0
        for stop, word in enumerate(best.words):
            if word >= 0:
                runs = list(spoken_runs(path[start:stop], scores[start:stop], self.vocabulary))
                first, last = (runs[0][1], runs[-1][2]) if runs else (0, 0)
                confidence = min((run[3] for run in runs), default=0.0)
                yield Span(self._texts[word], start + first, start + last, confidence)
                start = stop
