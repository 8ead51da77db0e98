"""A model's output on a split, computed once, and the errors of a search on it."""

from __future__ import annotations

import pickle
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from w2v_plugin.corpus.split import load_split
from w2v_plugin.decode.recognizer import Recognizer
from w2v_plugin.decode.scoring import Errors, character_errors, word_errors
from w2v_plugin.search.greedy import Search, collapse
from w2v_plugin.text.vocabulary import Vocabulary, join_symbols


class Scores(NamedTuple):
    """For each clip."""

    words: list[Errors]
    characters: list[Errors]


class Output(NamedTuple):
    vocabulary: Vocabulary
    references: list[str]
    log_probs: list[np.ndarray]
    seconds: float  # that the network took

    def texts(self, search: Search | None = None) -> list[str]:
        if search is not None:
            return list(map(search.text, self.log_probs))
        paths = (collapse(clip.argmax(1), self.vocabulary.blank) for clip in self.log_probs)
        return list(map(self.vocabulary.text, paths))

    def score(self, texts: list[str]) -> Scores:
        kinds = word_errors, character_errors
        return Scores._make(list(map(kind, self.references, texts)) for kind in kinds)


def run_network(model: Path | str, data: Path, name: str, device: str) -> Output:
    recognizer = Recognizer.load(model, device=device, bf16=False)
    split = load_split(data, name, "ltr", None)
    sources = (partial(lambda clip: [split.audio(clip)], clip) for clip in range(len(split)))
    began = time.perf_counter()
    log_probs = [x.log_probs for x in recognizer.acoustic.emissions(sources, log_probs=True)]
    seconds = time.perf_counter() - began
    references = [join_symbols(split.symbols(clip), "letter") for clip in range(len(split))]
    return Output(recognizer.vocabulary, references, log_probs, seconds)


def output_of(model: Path | str, data: Path, name: str, device: str) -> Output:
    """Kept beside the model, or beside the data for one from the hub."""
    beside = model if isinstance(model, Path) else data.with_name(Path(model).name)
    kept = beside.with_suffix(f".{name}.pickle")
    if not kept.exists():
        kept.write_bytes(pickle.dumps(run_network(model, data, name, device)))
    return pickle.loads(kept.read_bytes())
