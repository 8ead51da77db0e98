"""How strongly a model disbelieves a clip's text."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from w2v_plugin.corpus.vocabulary import SPACED
from w2v_plugin.decode.greedy import collapse
from w2v_plugin.decode.typed import FOREIGN, Alphabet

_FLOOR = -12.0  # a network is far surer of absent symbols than its errors warrant


def doubt(log_probs: np.ndarray, text: str, symbols: Sequence[str], alphabet: Alphabet) -> float:
    """ln P(what the model hears) - ln P(text), for each symbol of the longer of the two.

    `symbols` is the label line, which spells the text if the model has them all.
    A clip that is merely hard to hear scores low, as the model is unsure of its own reading too.
    The result is infinite if the text cannot fit into the frames.
    """
    vocabulary, ids = alphabet.vocabulary, alphabet.vocabulary.ids
    between = [] if alphabet.separator is None else [alphabet.separator]
    if (
        all(x in ids for x in symbols)
        and vocabulary.scored(vocabulary.text(ids[x] for x in symbols)) == text
    ):
        labels = [ids[symbol] for symbol in symbols]
    else:
        words = alphabet.write(text).split()
        labels = [x for word in words for x in (*alphabet.spell(word), *between) if x != FOREIGN]
    if not len(log_probs):
        return np.inf if labels else 0.0
    if vocabulary.post_process in SPACED and (bar := vocabulary.bar) is not None:
        # Between phones a bar is not scored, so it counts as a blank.
        labels, log_probs = [x for x in labels if x != bar], log_probs.copy()
        log_probs[:, vocabulary.blank] = np.logaddexp(*log_probs[:, [vocabulary.blank, bar]].T)
        log_probs[:, bar] = _FLOOR
    heard = collapse(log_probs.argmax(1), vocabulary.blank)
    scores = torch.from_numpy(np.maximum(log_probs, _FLOOR))[:, None]

    def loss(own: list[int]) -> float:
        target = torch.tensor([own], dtype=torch.long)
        frames, length = torch.tensor([[len(scores)], [len(own)]])
        return float(F.ctc_loss(scores, target, frames, length, vocabulary.blank, "sum"))

    # Models differ in whether a separator follows the last word.
    bare = labels[:-1] if labels[-1:] == between else labels
    least = min(loss(bare), loss(bare + between))
    return max(least - loss(heard), 0.0) / max(len(labels), len(heard), 1)
