"""What `w2v evaluate` has found, and which clips count. The terminal and the page both show it.

A clip that any of the models was trained on is left out of every rate and table. Only where that
would leave nothing, or the split is meant for training, do all clips count, with a warning.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path

from w2v_plugin.decode.breakdown import ClipGroup, LetterTable, group_clips
from w2v_plugin.decode.comparison import RateDifference, compare_rate, describe_winner
from w2v_plugin.decode.evaluation import Evaluation
from w2v_plugin.decode.scoring import Overlap
from w2v_plugin.decode.transcript import table_row
from w2v_plugin.errors import counted

ROLES = ("model", "other")  # what tables call the two models, as the command line does
_COLUMNS = ("words", "substitutions", "deletions", "insertions", "reference", "hypothesis")


@dataclass(frozen=True)
class ModelResult:
    """One model's scores for every clip of a split, and what it knew of them before."""

    name: str
    evaluation: Evaluation
    trained: frozenset[int]  # the rows that it was trained on
    overlap: Overlap
    training_text: Sequence[Path]
    lm: Path | None
    has_hot_words: bool
    caveats: Sequence[str]  # on how its search was tuned

    @property
    def aids(self) -> str:
        """Names what its search had beyond greedy search."""
        given = {"language model": self.lm, "hot words": self.has_hot_words}
        return " and ".join(name for name, value in given.items() if value)

    @property
    def search(self) -> str:
        """Names its language model, which may differ from that of the other model."""
        lm = f"language model {self.lm}" if self.lm else "no language model"
        return lm + ", hot words" * self.has_hot_words


@dataclass(frozen=True)
class SplitFindings:
    """The results on one split of a model, and perhaps of another that it is compared with."""

    split: str
    is_training_split: bool
    models: Sequence[ModelResult]

    @cached_property
    def _trained(self) -> frozenset[int]:
        return frozenset().union(*(model.trained for model in self.models))

    @cached_property
    def is_held_out(self) -> bool:
        """Whether the rates are those of clips that were kept from training."""
        rest = self.models[0].evaluation.without(self._trained).clips
        return not self.is_training_split and any(not clip.fault for clip in rest)

    @cached_property
    def scores(self) -> list[Evaluation]:
        """Each model's scores on the clips that count."""
        left_out = self._trained if self.is_held_out else frozenset()
        return [model.evaluation.without(left_out) for model in self.models]

    @cached_property
    def groups(self) -> dict[str, list[ClipGroup]]:
        """The speakers and the sources, each only if there are several."""
        keys = "speaker", "source"
        return {key: groups for key in keys if (groups := group_clips(self.scores, key))}

    @cached_property
    def letters(self) -> LetterTable:
        return LetterTable(self.scores[0])

    @cached_property
    def differences(self) -> list[RateDifference]:
        """The comparison of each rate. It is empty for a single model."""
        return [
            compare_rate(name, clips, other.errors[name])
            for other in self.scores[1:]
            for name, clips in self.scores[0].errors.items()
        ]

    def describe_winner(self) -> str:
        return describe_winner(self.differences, *(model.name for model in self.models))

    def describe_trained(self) -> str | None:
        """Says which clips were left out as trained on, or why the score is not a held-out one."""
        clips = self.models[0].evaluation.clips
        who = " or ".join(dict.fromkeys(model.name for model in self.models if model.trained))
        who = who if len(self.models) > 1 else "the model"
        share = f"{who} was trained on {len(self._trained):,} of its {counted(len(clips), 'clip')}"
        if not self.is_held_out:
            cause = "is a training split" if self.is_training_split else "has no new clip"
            cause += f", and {share}" * bool(self._trained)
            return f"This is not a held-out score: {self.split} {cause}."
        if not self._trained:
            return None
        return (
            f"{self.split} is only partly held out: {share}. Every rate and table leaves those "
            f"out. The first is {clips[min(self._trained)].where}."
        )

    def describe_overlap(self) -> Iterator[str]:
        """Yields how many of the scored sentences each model may know by heart."""
        rows = {clip.row for clip in self.scores[0].clips}
        for model in self.models:
            whose = f"{model.name}: " * (len(self.models) > 1)
            in_training, in_lm = model.overlap.in_training, model.overlap.in_lm
            if in_training is None:
                yield (
                    f"{whose}The training text was not found, so the sentences are not compared "
                    "with it."
                )
            else:
                place = f"the training text ({', '.join(map(str, model.training_text))})"
                count = f"{len(in_training & rows):,} of {len(rows):,}"
                yield f"{whose}Sentences also in {place}: {count}"
            if in_lm is not None:
                count = f"{len(in_lm & rows):,} of {len(rows):,}"
                yield f"{whose}Sentences also in the language model: {count}"
            elif model.lm is not None:
                yield (
                    f"{whose}The language model's n-grams are too short to show which sentences it "
                    "was given."
                )
        seen = frozenset().union(*(model.overlap.rows for model in self.models)) & rows
        if not seen:
            return
        rest = [scores.without(seen) for scores in self.scores]
        if not rest[0].words.length:
            yield "No other sentence is left, so there is no rate without them."
            return
        figures = {name: [f"{x.rates[name]:.2f}%" for x in rest] for name in rest[0].rates}
        rates = ", ".join(f"{name} {' against '.join(x)}" for name, x in figures.items())
        yield f"Without them: {rates} on {counted(len(rest[0].clips), 'clip')}"
        yield "  That is the better guide to new speech, as a model can know a sentence by heart."

    def table(self, doubts: bool) -> Iterator[str]:
        """Yields the lines of `--hypotheses`: a header, then the result of every clip."""
        first, *others = self.models
        places = {"training": first.overlap.in_training or (), "lm": first.overlap.in_lm or ()}
        header = [*_COLUMNS, *["doubt"] * doubts, "seen", "unreadable"]
        header += ["speaker", "source", "place", "trained", *["other_hypothesis"] * len(others)]
        yield table_row("audio", *header)
        for row, clip in enumerate(first.evaluation.clips):
            cells = [*astuple(clip.words), clip.reference, clip.hypothesis]
            cells += ["" if clip.doubt is None else f"{clip.doubt:.3f}"] * doubts
            seen = (place for place, rows in places.items() if row in rows)
            trained = (ROLES[n] for n, model in enumerate(self.models) if row in model.trained)
            cells += [",".join(seen), clip.fault or "", clip.speaker, clip.source, clip.where]
            cells += [",".join(trained), *(x.evaluation.clips[row].hypothesis for x in others)]
            yield table_row(clip.location, *cells)
