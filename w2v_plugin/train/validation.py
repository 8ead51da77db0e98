"""A validation's loss and error counts, and what the user is told of them.

Every clip counts once, with the text that recognition would give it: a long clip, or one with a
long silence, is decoded in the same parts, and one that cannot be heard has an empty hypothesis.
"""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from w2v_plugin.backends.base import Program
from w2v_plugin.batching.batch import Batch
from w2v_plugin.corpus.header_cache import in_batches
from w2v_plugin.corpus.selection import Part, ScoredSplit
from w2v_plugin.corpus.split import Split
from w2v_plugin.ctc.packed import PackedTargets
from w2v_plugin.decode.scoring import Overlap, character_errors, edit_errors, word_errors
from w2v_plugin.decode.windows import Emissions, correct, cut, is_muted, join
from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.errors import printable
from w2v_plugin.nn.layout import PackedAudio
from w2v_plugin.search.greedy import Search, collapse
from w2v_plugin.text.vocabulary import Vocabulary, join_symbols
from w2v_plugin.train.step import Step

logger = logging.getLogger("w2v_plugin")

_EXAMPLES = 3
_BLANK_ROUNDS = 2  # validations in a row with nothing but blanks before that is explained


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
    def __init__(self, vocabulary: Vocabulary, decoder: Search | None, phones: bool) -> None:
        self.vocabulary, self.decoder, self.phones = vocabulary, decoder, phones
        self.examples: list[tuple[str, str]] = []  # the first references and hypotheses
        # By clip and part, the outputs that wait for their clip's other parts.
        self.waiting: defaultdict[int, dict[int, Emissions]] = defaultdict(dict)
        self.overlaps: dict[str, Overlap] = {}  # by split

    def scores(self, logits: Tensor) -> Tensor:
        """The least of the logits that `counts` needs on the host."""
        return logits.float().log_softmax(-1) if self.decoder else logits.argmax(-1)

    def counts(self, batch: Batch, scores: Tensor) -> dict[str, int]:
        """The sizes of the batch's loss, and the errors of the clips whose text it completes."""
        split = batch.split
        assert isinstance(split, ScoredSplit)
        with_loss = [place.clip for place in batch.places if place.has_loss]
        counts = Counter(
            nsentences=len(with_loss), ntokens=int(split.label_counts[with_loss].sum())
        )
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
            reference = join_symbols(split.symbols(clip), self.vocabulary.post_process)
            labels = split.labels(clip).tolist()
            counts.update(errors := self._errors(self.vocabulary.scored(reference), labels, output))
            counts.update(clips=1, unreadable=output is _NOTHING and clip in split.whole.unreadable)
            if overlap := self.overlaps.get(split.name):
                counts.update(overlap.counts(clip, errors))
        return dict(counts)

    def _output(self, scores: np.ndarray) -> Emissions:
        """A copy, so that it does not keep its whole batch alive."""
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

    def _errors(self, reference: str, labels: list[int], output: Emissions) -> dict[str, int]:
        best, log_probs = output.best, output.log_probs
        units = collapse(best, self.vocabulary.blank)
        greedy = text = self.vocabulary.scored(self.vocabulary.text(units))
        if self.decoder and log_probs is not None and not np.isnan(log_probs).any():
            text = self.vocabulary.scored(self.decoder.text(log_probs))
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


def capture_validation(step: Step, scorer: Scorer) -> Program:
    """From a batch's audio and targets to its summed loss and its scores, on the device."""

    @torch.no_grad()
    def validate(audio: PackedAudio, targets: PackedTargets) -> list[Tensor]:
        with step.backend.autocast(step.settings.dtype), step.rolled():
            logits = step.network(audio)
            return [step.clip_losses(logits, targets).sum(), scorer.scores(logits)]

    return step.backend.capture(validate, list(step.network.parameters()))


class ValidationReporter:
    """Shows a few transcripts after each validation, and explains a model that says nothing."""

    def __init__(self, scorer: Scorer, splits: Iterable[str]) -> None:
        self.examples, self.silent_rounds = scorer.examples, dict.fromkeys(splits, 0)

    def report(self, split: str, blanks: float, frozen_until: int | None) -> None:
        """`blanks` is their share of the frames, in per cent. One split of several is named."""
        several = len(self.silent_rounds) > 1
        label = f"{split} " * several
        for place, (reference, hypothesis) in enumerate(self.examples):
            extra = {"file_only": place > 0}
            logger.info(f"{label}reference:  {printable(reference)}", extra=extra)
            logger.info(f"{label}hypothesis: {printable(hypothesis)}", extra=extra)
        self.examples.clear()
        self.silent_rounds[split] = self.silent_rounds[split] + 1 if blanks >= 99.9 else 0
        if self.silent_rounds[split] == _BLANK_ROUNDS:
            advice = (
                "If it lasts, lower optimization.lr, and check that the text matches the audio."
            )
            if frozen_until:
                advice = f"The encoder is frozen until update {frozen_until}."
            logger.warning(
                f"the model gives only blanks{f' on {split}' * several}, so WER stays at 100. A "
                "new output layer often does for its first hundreds or thousands of updates, "
                f"while the loss falls. {advice}"
            )
