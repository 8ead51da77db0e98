"""How strongly a model disbelieves a clip's text."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F

from w2v_plugin.decode.greedy import collapse
from w2v_plugin.decode.typed import FOREIGN, Alphabet

_FLOOR = -12.0  # a network is far surer of absent symbols than its errors warrant


def doubt(log_probs: np.ndarray, text: str, alphabet: Alphabet) -> float:
    """ln P(what the model hears) - ln P(text), for each symbol of the longer of the two.

    A clip that is merely hard to hear scores low, as the model is unsure of its own reading too.
    The result is infinite if the text cannot fit into the frames.
    """
    vocabulary = alphabet.vocabulary
    between = [] if alphabet.separator is None else [alphabet.separator]
    words = alphabet.write(text).split()
    labels = [x for word in words for x in (*alphabet.spell(word), *between) if x != FOREIGN]
    if not len(log_probs):
        return np.inf if labels else 0.0
    heard = collapse(log_probs.argmax(1), vocabulary.blank)
    scores = torch.from_numpy(np.maximum(log_probs, _FLOOR))[:, None]

    def loss(symbols: list[int]) -> float:
        target = torch.tensor([symbols], dtype=torch.long)
        frames, length = torch.tensor([[len(scores)], [len(symbols)]])
        return float(F.ctc_loss(scores, target, frames, length, vocabulary.blank, "sum"))

    # Models differ in whether a separator follows the last word.
    least = min(loss(labels), loss(labels[: len(labels) - len(between)]))
    return max(least - loss(heard), 0.0) / max(len(labels), len(heard), 1)
