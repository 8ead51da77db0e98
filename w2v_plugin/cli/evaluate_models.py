"""The models of `w2v evaluate`: each one's options, its checks before the wait, and its turn."""

from __future__ import annotations

import argparse
import contextlib
import gc
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from w2v_plugin.audio.files import file_of
from w2v_plugin.checkpoints.seen import trained_clips, training_labels
from w2v_plugin.cli.evaluate_output import print_faults
from w2v_plugin.cli.recognition import choose_lm, load_recognizer
from w2v_plugin.corpus.provenance import Provenance
from w2v_plugin.corpus.split import MODEL_LABELLED, Split, load_held_out, role_of
from w2v_plugin.decode.acoustic import Progress
from w2v_plugin.decode.evaluation import (
    evaluate,
    references_of,
    worded_rows,
)
from w2v_plugin.decode.findings import ModelResult
from w2v_plugin.decode.recognizer import Recognizer
from w2v_plugin.decode.scoring import find_overlaps
from w2v_plugin.decode.tuning import rows_left_out_of_tuning, tune
from w2v_plugin.errors import InputError, printable
from w2v_plugin.progress import audio_progress, logging_above_bars
from w2v_plugin.text.vocabulary import PHONE_KINDS, SPACED, WORDS, Vocabulary, are_phones

logger = logging.getLogger(__name__)


def check_models(args: argparse.Namespace) -> list[ScoredModel]:
    """Returns MODEL and any OTHER, with every fault found that can be found before the wait.

    Only one is in memory at a time. OTHER is checked first, so that MODEL is loaded only once.
    """
    others = [_check_other(args)] if args.compare is not None else []
    model = ScoredModel(argparse.Namespace(**vars(args)))
    models = [model, *others]
    for warning in chain.from_iterable(split.warnings for split in model.splits.values()):
        logger.warning("%s", warning)
    for other in others:
        other.share_references(model)
    if style := model.references.style:
        logger.info(printable(style.describe()))
    if args.tune is not None:
        trained = frozenset().union(*(each.trained[args.tune] for each in models))
        for each in models:
            each.plan_tuning(trained)
    return models


def split_names_of(args: argparse.Namespace) -> list[str]:
    """Returns the splits that the command reads."""
    return [*dict.fromkeys(name for name in (args.split, args.tune) if name is not None)]


def _check_other(args: argparse.Namespace) -> ScoredModel:
    """Loads the model of --compare to find its faults now, and lets go of it until its turn."""
    own = {"model": args.compare, "blank": args.compare_blank, "language": args.compare_language}
    other = ScoredModel(argparse.Namespace(**vars(args) | own), is_other=True)
    other.unload()
    return other


@contextlib.contextmanager
def _blaming(other: str | None) -> Iterator[None]:
    """Words a model's faults as those of --compare, if it is the `other` one."""
    try:
        yield
    except InputError as error:
        if other is None:
            raise
        cause = re.sub(r"--(?=(blank|language)\b)", "--compare-", str(error))
        raise InputError(f"--compare {other}: {cause}") from None


class ScoredModel:
    """One model to score, with its own copy of the options and its own reading of the splits."""

    def __init__(self, args: argparse.Namespace, is_other: bool = False) -> None:
        own = [f"{x} {value}" for x in ("language", "blank") if (value := getattr(args, x))]
        self.args, self.name = args, args.model + f" ({', '.join(own)})" * bool(own)
        with _blaming(args.model if is_other else None):
            self.kept = choose_lm(args)
            if args.tune is not None and args.lm is None:
                raise InputError(
                    f"--tune chooses the weights of a language model, and {args.model} is used "
                    "without one. Give one with --lm."
                )
            recognizer = load_recognizer(args)
        self._recognizer: Recognizer | None = recognizer
        self.vocabulary, rate = recognizer.vocabulary, recognizer.sample_rate
        self.labels = labels = args.labels or _usual_labels(args, self.vocabulary)
        self.splits = {
            x: load_held_out(args.data, x, labels, None, rate) for x in split_names_of(args)
        }
        self.references = references_of(self.splits[args.split], recognizer)
        self.phones = are_phones(self.vocabulary, labels)
        kinds = [labels] if self.phones else [labels, WORDS, "ltr"]
        self.training = training_labels(args.model, args.data, kinds)
        self.overlaps = find_overlaps(
            [*self.splits.values()], self.vocabulary, self.training, recognizer.decoder
        )
        clips = trained_clips(args.model)
        self.trained = {name: clips.rows_in(x, args.data) for name, x in self.splits.items()}
        self._trained_on = self._not_tuned_on = frozenset[int]()  # rows of the split of --tune

    def unload(self) -> None:
        """Frees the network for the other model's sake, even from a cycle of references."""
        self._recognizer = None
        gc.collect()

    def sources(self) -> Iterator[str | Path]:
        """Yields the files that are known to be read only once the model is loaded."""
        yield from filter(None, [self.args.lm, *self.training])
        for name, split in self.splits.items():
            yield self.args.data / f"{name}.{self.labels}"
            yield from (file_of(split.location(row)) for row in range(len(split)))

    def trains_on_split(self) -> bool:
        """Returns whether the scored split is for training, by its name or by the checkpoint."""
        name, data = self.args.split, self.args.data
        named = any(path.stem == name and path.parent.samefile(data) for path in self.training)
        return named or role_of(name) == "train" or name == MODEL_LABELLED

    def share_references(self, model: ScoredModel) -> None:
        """Takes the other model's references, or raises if it would be scored on other text."""
        if style := model.references.style or self.references.style:
            for each in (self, model):
                each.references = each.references.in_style(style, each.vocabulary)
        if self.phones != model.phones or not self.references.agree_with(model.references):
            ours, theirs = (
                f"{x.name} on the {'phones' if x.phones else 'words'} of {x.args.split}.{x.labels}"
                for x in (self, model)
            )
            raise InputError(
                f"The models would be scored on different references: {theirs}, and {ours}. Name "
                "labels that both read alike, as in --labels wrd, or evaluate each by itself."
            )
        self.references = self.references.in_form_of(model.vocabulary)

    def plan_tuning(self, trained: frozenset[int]) -> None:
        """Chooses the clips to tune on, or raises if too few are new. `trained` rows never are."""
        scored, tuned = self.args.split, self.args.tune
        prompts = 2 * len(self.overlaps[scored].rows) > len(self.splits[scored])
        seen, self._trained_on = self.overlaps[tuned].rows, trained
        self._not_tuned_on = rows_left_out_of_tuning(self.splits[tuned], seen, prompts, trained)

    def score(self, provenance: Sequence[Provenance | None], doubts: bool) -> ModelResult:
        """Tunes the search if that was asked for, and scores the split."""
        args, split = self.args, self.splits[self.args.split]
        self._recognizer, caveats = self._recognizer or load_recognizer(args), []
        if args.tune is not None:
            self._tune(self._recognizer, self.splits[args.tune])
        if args.tune == args.split:
            caveats.append("The weights were tuned on the scored clips, which flatters the model.")
        elif args.tune is None and self.kept and self.kept.tuned_on == args.split:
            caveats.append(
                f"The language model's weights were tuned on {args.split}, which flatters it a "
                "little."
            )
        for caveat in (caveats := list(map(self._named, caveats))):
            print(caveat)
        with _progress(self._named("Evaluating"), split) as progress:
            scores = evaluate(
                self._recognizer, split, progress, doubts, self.references, provenance
            )
        return ModelResult(
            name=self.name,
            evaluation=scores,
            trained=self.trained[args.split],
            overlap=self.overlaps[args.split],
            training_text=self.training,
            lm=args.lm,
            has_hot_words=bool(args.hot_word or args.hot_words),
            caveats=caveats,
        )

    def _tune(self, recognizer: Recognizer, split: Split) -> None:
        """Gives the recognizer the weights that suit the split's new sentences, and prints them."""
        left_out, trained = self._not_tuned_on, self._trained_on
        with _progress(self._named("Tuning"), split, left_out) as progress:
            tuning = tune(recognizer, split, progress, left_out, report=logger.info)
        decoder = recognizer.decoder = tuning.search
        weights = f"--lm-weight {decoder.weight:g} --word-score {decoder.word_score:g}"
        if decoder.new_word_score or self.args.new_word_score is not None:
            weights += f" --new-word-score {decoder.new_word_score:g}"
        print(self._named(f"Tuned on {split.name}: {weights}"))
        if trained:
            count = f"{len(trained):,} of {len(split):,}"
            print(f"Clips left out of the tuning, as they were trained on: {count}")
        if known := left_out - trained:
            print(
                "Sentences left out of the tuning, as they are also in the training text or the "
                f"language model: {len(known):,} of {len(split):,}"
            )
        elif seen := self.overlaps[split.name].rows - trained:
            new = len(worded_rows(split) - trained - seen)
            print(
                f"Sentences new to the training text and the language model: {new:,} of "
                f"{len(split) - len(trained):,}. That is too few to tune on, so all were used. The "
                "weights suit these sentences, and not new ones."
            )
        faults = [fault for row, fault in sorted(split.unreadable.items()) if row not in left_out]
        print_faults(faults, " in the tuning")

    def _named(self, line: str) -> str:
        """Puts the model's name before a line, if there are two models."""
        return line if self.args.compare is None else f"{printable(self.name)}: {line}"


@contextlib.contextmanager
def _progress(
    title: str, split: Split, left_out: frozenset[int] = frozenset()
) -> Iterator[Progress]:
    samples = split.samples.sum() - split.samples[[*left_out]].sum()
    with logging_above_bars(), audio_progress(title, float(samples) / split.sample_rate) as bar:
        yield bar.update


def _usual_labels(args: argparse.Namespace, vocabulary: Vocabulary) -> str:
    """Returns the default --labels: phones for a model of phones that has no lexicon."""
    kinds = PHONE_KINDS if vocabulary.post_process in SPACED and args.lexicon is None else ()
    return next((x for x in kinds if (args.data / f"{args.split}.{x}").exists()), "ltr")
