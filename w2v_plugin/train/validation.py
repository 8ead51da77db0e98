"""Counts the errors of a validation, from the scores that the network gives each frame.

Every clip counts once, with the text that recognition would give it: a long clip, or one with a
long silence, is decoded in the same parts, and one that cannot be heard has an empty hypothesis.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from w2v_plugin.batching.batch import Batch
from w2v_plugin.corpus.header_cache import in_batches
from w2v_plugin.corpus.selection import Part, ScoredSplit
from w2v_plugin.corpus.split import Split
from w2v_plugin.decode.scoring import Overlap, character_errors, edit_errors, word_errors
from w2v_plugin.decode.text_style import TextStyle
from w2v_plugin.decode.windows import Emissions, correct, cut, is_muted, join
from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.search.greedy import Search, collapse
from w2v_plugin.text.vocabulary import Vocabulary, join_symbols

_EXAMPLES = 3
_NOTHING = Emissions(np.empty(0, int), np.empty(0), None)


def for_scoring(
    split: Split,
    encoder: BaseArchitecture,
    rank: int = 0,
    ranks: int = 1,
    gather: Callable[[Any], list[Any]] = lambda item: [item],
) -> ScoredSplit:
    """Reads every clip, to find its parts or its fault. The ranks share the work and the result."""

    def parts_of_clip(clip: int) -> list[Part]:
        audio = split.audio_or_silence(clip)
        if clip in split.unreadable or not encoder.frames(len(audio)):
            return []
        parts = []
        for samples, start, _ in cut([audio], encoder):
            own = slice(start * encoder.hop, start * encoder.hop + len(samples))
            if encoder.frames(len(samples)):
                parts.append(Part(clip, start, own, is_muted(samples)))
        return [] if parts == [Part(clip, 0, slice(0, len(audio)), False)] else parts

    def read(clips: np.ndarray) -> list[Part]:
        return [part for clip in clips.tolist() for part in parts_of_clip(clip)]

    found = in_batches(read, np.arange(rank, len(split), ranks), f"{split.name}: reading", 16)
    parts: list[Part] = []
    for theirs, faults in gather(([part for some in found for part in some], split.unreadable)):
        parts += theirs
        split.unreadable.update(faults)
    return ScoredSplit(split, sorted(parts, key=lambda part: (part.clip, part.start)))


class Scorer:
    """Decodes validation batches, and counts their errors."""

    def __init__(self, vocabulary: Vocabulary, decoder: Search | None, phones: bool) -> None:
        self.vocabulary, self.decoder, self.phones = vocabulary, decoder, phones
        self.examples: list[tuple[str, str]] = []  # the first references and hypotheses
        # By clip and part, the outputs that wait for their clip's other parts.
        self.waiting: defaultdict[int, dict[int, Emissions]] = defaultdict(dict)
        self.overlaps: dict[str, Overlap] = {}  # by split
        self._styles: dict[str, TextStyle] = {}

    def scores(self, logits: Tensor) -> Tensor:
        """Returns the least of the logits that `counts` needs on the host."""
        return logits.float().log_softmax(-1) if self.decoder else logits.argmax(-1)

    def counts(self, batch: Batch, scores: Tensor) -> dict[str, int]:
        """Returns the errors of the clips whose text this batch completes."""
        split = batch.split
        assert isinstance(split, ScoredSplit)
        counts: Counter[str] = Counter()
        outputs = {x.clip: self._output(scores[x.row, x.frames].numpy()) for x in batch.places}
        for index in [*(index for row in batch.rows for index in row), *batch.unheard]:
            if split.in_parts[index]:  # it is here for its loss alone
                continue
            clip, output = split.clip_of(index), outputs.get(index, _NOTHING)
            if split.is_part[index]:
                self.waiting[clip][index] = output
                if len(self.waiting[clip]) < split.part_counts[clip]:
                    continue
                output = self._joined(split, self.waiting.pop(clip))
            counts.update(errors := self._errors(split.whole, clip, output))
            counts.update(clips=1, unreadable=output is _NOTHING and clip in split.whole.unreadable)
            if overlap := self.overlaps.get(split.name):
                counts.update(overlap.counts(clip, errors))
        return dict(counts)

    def _output(self, scores: np.ndarray) -> Emissions:
        """Copies a clip's scores, so that they do not keep their whole batch alive."""
        unused = np.zeros(len(scores), np.float32)
        if self.decoder:
            return Emissions(scores.argmax(-1), unused, scores.copy())
        return Emissions(scores.copy(), unused, None)

    def _joined(self, split: ScoredSplit, outputs: dict[int, Emissions]) -> Emissions:
        if any(output is _NOTHING for output in outputs.values()):
            return _NOTHING
        parts, windows = zip(*((split.parts[x], outputs[x]) for x in sorted(outputs)), strict=True)
        end = None
        for part, window in zip(parts, windows, strict=True):
            correct(window, self.vocabulary, part.muted, after_silence=part.start == end)
            end = part.start + len(window.best)
        return join(windows, [part.start for part in parts])

    def _reference(self, split: Split, clip: int) -> str:
        return join_symbols(split.symbols(clip), (split.speller or self.vocabulary).post_process)

    def _style(self, split: Split) -> TextStyle:
        if split.name not in self._styles:
            texts = (self._reference(split, clip) for clip in range(len(split)))
            self._styles[split.name] = TextStyle(texts)
        return self._styles[split.name]

    def _errors(self, split: Split, clip: int, output: Emissions) -> dict[str, int]:
        def scored(text: str) -> str:
            text = self._style(split)(text) if self.vocabulary.tokenizer else text
            return self.vocabulary.scored(text)

        reference = scored(self._reference(split, clip))
        labels, best, log_probs = split.labels(clip).tolist(), output.best, output.log_probs
        units = collapse(best, self.vocabulary.blank)
        greedy = text = scored(self.vocabulary.text(units))
        if self.decoder and log_probs is not None and not np.isnan(log_probs).any():
            text = scored(self.decoder.text(log_probs))
        if len(self.examples) < _EXAMPLES:
            self.examples.append((reference, text))
        words, characters = word_errors(reference, text), character_errors(reference, text)
        return {
            **({"phones": words.length} if self.phones else {}),
            "unit_errors": edit_errors(labels, units).count,
            "units": len(labels),
            "word_errors": words.count,
            "greedy_word_errors": word_errors(reference, greedy).count,
            "words": words.length,
            "character_errors": characters.count,
            "characters": characters.length,
            "blank_frames": int((best == self.vocabulary.blank).sum()),
            "frames": len(best),
        }
