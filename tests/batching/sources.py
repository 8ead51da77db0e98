"""A data folder of two sources, as `w2v prepare A B OUT` lays it out."""

import numpy as np

from tests.support import LETTERS, tiny_architecture, write_split
from w2v_plugin.batching.packed_split import Batching, PackedSplit
from w2v_plugin.corpus.selection import Mix
from w2v_plugin.corpus.split import join, load_split
from w2v_plugin.text.labels import read_dictionary

SIZES = {"train_a": 24, "train_b": 5, "valid_a": 5, "valid_b": 3}


def write_sources(folder):
    """Source a says one word with a, b and c, and source b says two with d and e."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for seed, (name, count) in enumerate(SIZES.items()):
        letters, words = ("abc", 1) if name.endswith("a") else ("de", 2)
        texts = [
            "".join("".join(rng.choice([*letters], rng.integers(2, 5))) + "|" for _ in range(words))
            for _ in range(count)
        ]
        write_split(folder, name, texts, seed)
    for union in ("train", "valid"):
        for suffix, header in (("tsv", 1), ("ltr", 0)):
            a, b = ((folder / f"{union}_{x}.{suffix}").read_text().splitlines(True) for x in "ab")
            (folder / f"{union}.{suffix}").write_text("".join(a + b[header:]))
    (folder / "dict.ltr.txt").write_text("".join(f"{symbol} 1\n" for symbol in LETTERS))
    return folder


def mixed(folder, names=("train_a", "train_b"), weights=None, temperature=None, **limits):
    vocabulary = read_dictionary(folder / "dict.ltr.txt")
    split = join([load_split(folder, name, "ltr", vocabulary) for name in names])
    limits = {"max_tokens": 64000, "max_clips": None, "max_shapes": 1, **limits}
    batching = Batching(tiny_architecture(), False, mix=Mix(weights, temperature), **limits)
    return PackedSplit(split.name, split, batching, True)
