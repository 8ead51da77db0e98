"""How likely a word's letters are, for the words that a language model lacks.

This is an n-gram model of letters with Witten-Bell smoothing, in which each word counts once. It is
stored in back-off form on a trie, each of whose nodes is an n-gram.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from w2v_plugin.search.compiled import compiled
from w2v_plugin.search.trie import NO_NODE, ROOT, Arcs, Trie, child, code_points

EDGE = np.int64(ord("\n"))  # before and after a word

_CONTEXT = 3  # letters
_SPELLING_WORDS = 30_000  # the commonest; more take longer and teach little
_FEW_WORDS = 100  # with so many, a letter's own frequency counts half, and the usual one half
_SMOOTHING = 4.0  # times Witten and Bell's weight for a shorter context, as the words may be few

_GRAM = np.dtype(
    [
        ("score", np.float64),  # of its last letter; the root's is that of any letter
        ("backoff", np.float64),  # for a letter that never followed it
        ("by_chance", np.float64),  # of its last letter
        ("shorter", np.int64),  # itself without its first letter
        ("context", np.int64),  # the part of it that bears on the next letter
    ]
)


class SpellingModel(NamedTuple):
    arcs: Arcs
    grams: np.ndarray
    start: int  # the context of a word's first letter


def learn_spelling(words: Sequence[str], chances: np.ndarray, letters: int) -> SpellingModel:
    """Takes words with their probabilities in running text, and the number of letters there are."""
    commonest, edge = np.argsort(-chances, kind="stable")[:_SPELLING_WORDS], chr(EDGE)
    ended = [words[index] + edge for index in commonest.tolist()]
    padded = (edge * _CONTEXT + word for word in ended)
    longest = Counter(x[n : n + _CONTEXT + 1] for x in padded for n in range(len(x) - _CONTEXT))
    counts = Counter({edge * size: 0 for size in range(_CONTEXT + 1)})
    for gram, count in longest.items():
        for start in range(len(gram)):
            counts[gram[start:]] += count
    trie = Trie.of_texts(list(counts))
    nodes = dict(zip(counts, trie.ends.tolist(), strict=True))
    grams, seen = np.zeros(len(trie), _GRAM), np.zeros(len(trie))
    seen[trie.ends] = list(counts.values())
    grams["shorter"][trie.ends] = [nodes[gram[1:]] for gram in counts]
    grams["context"][trie.ends] = [nodes[gram[-_CONTEXT:]] for gram in counts]

    kinds = np.maximum(_SMOOTHING * np.bincount(trie.parents, seen > 0, len(trie)), 1)
    totals = np.bincount(trie.parents, seen, len(trie)) + kinds
    shares = np.full(len(trie), 1 / (letters + 1))
    for level in trie.levels:
        before, lower = trie.parents[level], shares[grams["shorter"][level]]
        shares[level] = (seen[level] + kinds[before] * lower) / totals[before]
    grams["score"], grams["backoff"] = np.log10(shares), np.log10(kinds / totals)

    alphabet, places = np.unique(code_points("".join(ended)), return_inverse=True)
    running = np.bincount(places, np.repeat(chances[commonest], list(map(len, ended))))
    running = running / running.sum()
    trust, logs = len(words) / (len(words) + _FEW_WORDS), np.log10(running)
    logs = trust * logs + (1 - trust) * (running @ logs)
    grams["by_chance"][1:] = logs[np.searchsorted(alphabet, trie.arcs.labels[1:])]
    return SpellingModel(trie.arcs, grams, nodes[edge * _CONTEXT])


@compiled
def next_letter(model: SpellingModel, context: int, letter: int) -> tuple[float, float, int]:
    """Scores a letter, or `EDGE` for the word's end, and returns the context after it too.

    The scores are log10: this model's, and that of the letter's frequency in running text.
    """
    score, node = 0.0, context
    while True:
        found = child(model.arcs, node, letter)
        if found != NO_NODE:
            gram = model.grams[found]
            return score + gram.score, gram.by_chance, gram.context
        own = model.grams[node]
        score += own.backoff
        if node == ROOT:  # a letter that no word has is as rare by both measures
            return score + own.score, own.backoff + own.score, ROOT
        node = own.shorter
