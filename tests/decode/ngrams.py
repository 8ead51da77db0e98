"""Small language models, and sketches of a network's output."""

import numpy as np

from w2v_plugin.text.vocabulary import Vocabulary

LETTERS = Vocabulary(("<s>", "|", "a", "b", "c"))


def hear(frames, vocabulary=LETTERS):
    """Log-probabilities from a sketch: `.` is a blank, and `ab` a frame of 60% a and 40% b."""
    chances = np.full((len(frames.split()), len(vocabulary)), 1e-9)
    for row, frame in zip(chances, frames.split(), strict=True):
        ids = [vocabulary.blank if s == "." else vocabulary.symbols.index(s) for s in frame]
        row[ids] = [0.6, 0.4] if len(ids) == 2 else 1
    return np.log(chances)


def write_arpa(path, unigrams, bigrams=None):
    """Takes log10 probabilities. Nothing backs off at a cost, so scores are easy to add by hand."""
    unigrams = {"<unk>": -5.0, "<s>": -99.0, "</s>": -1.0, **unigrams}
    bigrams = {"<s> </s>": -1.0, **(bigrams or {})}
    lines = ["\\data\\", f"ngram 1={len(unigrams)}", f"ngram 2={len(bigrams)}", "", "\\1-grams:"]
    lines += [f"{score}\t{word}\t0" for word, score in unigrams.items()]
    lines += ["", "\\2-grams:", *(f"{score}\t{pair}" for pair, score in bigrams.items())]
    path.write_text("\n".join([*lines, "", "\\end\\", ""]), encoding="utf-8")
    return path
