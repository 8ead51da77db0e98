"""Measures how strongly a model disbelieves a clip's label, to find the wrong ones."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from rapidfuzz.distance import Levenshtein

from w2v_plugin.search.greedy import collapse, run_starts
from w2v_plugin.search.spelling import FOREIGN, Alphabet
from w2v_plugin.search.top_symbols import expanded, merged
from w2v_plugin.text.vocabulary import SPACED

_FLOOR = -12.0  # a network is far surer of absent symbols than its errors warrant
_LARGEST_TABLE = 25_000_000  # frames times states, of which torch's CTC holds a table
_BAND_LABELS = 250  # labels on each side of a band
_BAND_FRAMES = 128  # frames, after which the band moves on


def label_mismatch(
    log_probs: np.ndarray, text: str, symbols: Sequence[str], alphabet: Alphabet
) -> float:
    """Returns how strongly the model disbelieves a clip's text: the `doubt` that is reported.

    It is ln P(what the model hears) - ln P(text), for each symbol of the longer of the two. A clip
    that is merely hard to hear scores low, as the model is unsure of its own reading too. The
    result is infinite if the text cannot fit into the frames.

    `symbols` is the label line, which spells the text if the model has them all and no tokenizer.
    The case and punctuation of a model of pieces do not count.
    """
    vocabulary, ids = alphabet.vocabulary, alphabet.vocabulary.ids
    log_probs, variants = expanded(log_probs, len(vocabulary)), alphabet.variants
    between = [] if alphabet.separator is None or alphabet.has_pieces else [alphabet.separator]
    known = not (vocabulary.tokenizer or variants) and all(symbol in ids for symbol in symbols)
    if known and vocabulary.scored(vocabulary.text(ids[x] for x in symbols)) == text:
        labels = [ids[symbol] for symbol in symbols]
    else:
        own = {}
        if alphabet.has_pieces:  # a word's spelling leaves out a lone space
            targets = variants.usual.copy() if variants else np.arange(len(vocabulary))
            own = alphabet.spellings_in(targets[collapse(log_probs.argmax(1), vocabulary.blank)])
            if variants:
                targets[variants.is_silent] = vocabulary.blank
            if alphabet.separator is not None:
                targets[alphabet.separator] = vocabulary.blank
            log_probs = merged(log_probs, targets)
        words = alphabet.plain(alphabet.write(text)).split()
        spelt = (own.get(word) or alphabet.spell_usually(word) for word in words)
        labels = [x for word in spelt for x in (*word, *between) if x != FOREIGN]
    if not len(log_probs):
        return np.inf if labels else 0.0
    if vocabulary.post_process in SPACED and (bar := vocabulary.bar) is not None:
        # Between phones a bar is not scored, so it counts as a blank.
        labels, log_probs = [x for x in labels if x != bar], log_probs.copy()
        log_probs[:, vocabulary.blank] = np.logaddexp(*log_probs[:, [vocabulary.blank, bar]].T)
        log_probs[:, bar] = _FLOOR
    heard = collapse(log_probs.argmax(1), vocabulary.blank)
    # Models differ in whether a separator follows the last word.
    bare = labels[:-1] if between and labels[-1:] == between else labels
    loss = partial(_ctc_loss, log_probs, blank=vocabulary.blank)
    excess = min(loss(bare), loss(bare + between)) - loss(heard)
    return max(excess, 0.0) / max(len(labels), len(heard), 1)


def _ctc_loss(log_probs: np.ndarray, labels: list[int], blank: int) -> float:
    """Returns CTC's loss: over all paths for a short clip, and over a band for a long one."""
    if len(log_probs) * (2 * len(labels) + 1) > _LARGEST_TABLE:
        return _banded_loss(log_probs, labels, blank)
    scores = torch.from_numpy(np.maximum(log_probs, _FLOOR))[:, None]
    frames, length = torch.tensor([[len(scores)], [len(labels)]])
    target = torch.tensor([labels], dtype=torch.long)
    return float(F.ctc_loss(scores, target, frames, length, blank, "sum"))


def _banded_loss(log_probs: np.ndarray, labels: list[int], blank: int) -> float:
    """Runs CTC's forward pass a row of states at a time, near those of `_band_centre`."""
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    leaps = np.full(len(states), -np.inf)  # over a blank, between two labels that differ
    leaps[3::2][states[3::2] != states[1:-2:2]] = 0
    centre = _band_centre(log_probs.argmax(1), labels, blank)
    row = np.full(2 + len(states), -np.inf)  # after two states that nothing reaches
    row[2] = 0
    for begin in range(0, len(log_probs), _BAND_FRAMES):
        block = log_probs[begin : begin + _BAND_FRAMES]
        first = 2 * max(centre[begin] - _BAND_LABELS, 0)
        stop = min(2 * (centre[begin + len(block)] + _BAND_LABELS) + 1, len(states))
        band, allowed = row[first : stop + 2], leaps[first:stop]
        band[:2] = -np.inf
        for scores in np.maximum(block[:, states[first:stop]], _FLOOR):
            band[2:] = (
                np.logaddexp(np.logaddexp(band[2:], band[1:-1]), band[:-2] + allowed) + scores
            )
    return -float(np.logaddexp(*row[-2:]))


def _band_centre(best: np.ndarray, labels: list[int], blank: int) -> np.ndarray:
    """Returns (T + 1,) counts of the labels done after each frame, on a path that CTC allows.

    The path, if there is any, follows the fewest edits between the labels and what is heard.
    """
    times = run_starts(best)
    times = times[best[times] != blank]
    matches = Levenshtein.editops(labels, best[times].tolist()).as_matching_blocks()
    pairs = [(times[x.b + n] + 0.5, x.a + n) for x in matches for n in range(x.size)]
    at, done = np.array([(0, 0), *pairs, (len(best), len(labels))]).T
    # The fewest frames for so many labels, as a repeated one needs a blank first.
    needed = np.cumsum([0, *(1 + (np.diff(labels, prepend=-1) == 0))])
    frames = np.arange(len(best) + 1)
    used = np.maximum(np.interp(frames, at, needed[done.astype(int)]), needed[-1] - frames[::-1])
    return np.searchsorted(needed, np.minimum.accumulate(used - frames) + frames)
