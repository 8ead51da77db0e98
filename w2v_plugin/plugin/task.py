"""The task: a data folder's splits and dictionary, and the hooks that the loop calls."""

from __future__ import annotations

import functools
import logging
from collections import Counter, UserDict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from fairseq import metrics
from fairseq.data import Dictionary
from fairseq.data.iterators import CountingIterator
from fairseq.tasks import FairseqTask, register_task
from omegaconf import OmegaConf
from torch import Tensor, nn

from w2v_plugin.backends import backend_of
from w2v_plugin.batching.batch import Batch
from w2v_plugin.batching.epochs import BadClips, Epochs
from w2v_plugin.batching.packed_split import Batching, PackedSplit
from w2v_plugin.batching.shapes import MOST_SHAPES
from w2v_plugin.checkpoints import Checkpoint, drop_weights, normalizes
from w2v_plugin.checkpoints.native import HEADER, make_header, parse_header
from w2v_plugin.checkpoints.run_state import Origin
from w2v_plugin.corpus.checks import Check, Mistake, Report, describe_mistakes, skip_checks_setting
from w2v_plugin.corpus.duplicates import describe_shared_sound
from w2v_plugin.corpus.folder_check import training_mistakes
from w2v_plugin.corpus.split import Split, load_held_out, load_split, role_of
from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.errors import InputError
from w2v_plugin.plugin.options import TASK, TaskConfig, refuse_unsupported, skipped_checks
from w2v_plugin.run.alphabet import checked_pieces, choose_alphabet
from w2v_plugin.run.data import EAGER_SHAPES
from w2v_plugin.text.labels import read_dictionary
from w2v_plugin.text.pieces import Speller
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, Vocabulary, choose_post_process
from w2v_plugin.train.objective import (
    ERROR_COUNTS,
    SCORES,
    WRITTEN,
    DeviceLog,
    LogOutput,
    Sample,
    StepOutput,
    place_of,
    read_logs,
    with_sizes,
)
from w2v_plugin.train.validation import for_scoring

logger = logging.getLogger(__name__)

# Each rate, in per cent, with the counts that it divides.
_RATES = {
    "uer": ("unit_errors", "units"),
    "wer": ("word_errors", "words"),
    "raw_wer": ("greedy_word_errors", "words"),
    "per": ("word_errors", "phones"),
    "cer": ("character_errors", "characters"),
    "unseen_wer": ("unseen_word_errors", "unseen_words"),
    "unseen_cer": ("unseen_character_errors", "unseen_characters"),
    "blanks": ("blank_frames", "frames"),
}
# The counts that are shown as sums, with their names in the log.
_SUMS = {
    "seen_sentences": "seen_sentences",
    "unseen_sentences": "unseen_sentences",
    "clips": "clips_scored",
    "unreadable": "clips_not_scored",
}
_KNOWN = {"loss", "nll_loss", "sample_size", "ntokens", "nsentences", WRITTEN, ERROR_COUNTS}


def overrides(kind: type, base: type, method: str) -> bool:
    """Returns whether a subclass of `base`, or a class that it mixes in, defines the method."""
    return any(method in vars(x) for x in kind.__mro__ if x not in base.__mro__)


def _ours(kind: type) -> type:
    """Returns the class of this package that `kind` is, or derives from."""
    return next(x for x in kind.__mro__ if x.__module__.startswith(f"{__package__}."))


class _StockSample(UserDict[str, Any]):
    """A sample for `fairseq-validate`. It would turn the named tuples in a dict into plain ones."""

    batch: Batch


class _StockEpochs(Epochs):
    def next_epoch_itr(self, **_: Any) -> CountingIterator:
        return CountingIterator(self.next_epoch(), total=len(self.steps))


@register_task(TASK, dataclass=TaskConfig)
class StaticAudioFinetuningTask(FairseqTask):
    """Fine-tunes on a data folder in fairseq's layout, in batches of packed clips."""

    def __init__(self, cfg: TaskConfig) -> None:
        super().__init__(cfg)
        refuse_unsupported("task", cfg, TaskConfig)
        if cfg.max_shapes is not None and not 1 <= cfg.max_shapes <= MOST_SHAPES:
            raise InputError(f"task.max_shapes={cfg.max_shapes} must be from 1 to {MOST_SHAPES}.")
        if (cfg.feature_cache_gb or 0) < 0:
            raise InputError("task.feature_cache_gb must not be negative; 0 turns the cache off.")
        if cfg.max_bad_clips < 0:
            raise InputError("task.max_bad_clips must not be negative; 0 stops at the first.")
        self.bad_clips = BadClips(cfg.max_bad_clips)
        self.skipped_checks = skipped_checks(cfg)
        if not 0 <= cfg.max_left_out <= 1:
            raise InputError(
                f"task.max_left_out={cfg.max_left_out:g} must be a share, from 0 to 1."
            )
        self.data_dir, self.label_dir = Path(cfg.data), Path(cfg.label_dir or cfg.data)
        self.training_splits: Sequence[str] = ()  # in which an unreadable header is an error
        self.pieces = checked_pieces(cfg.pieces)
        self.keeps_alphabet = False  # as the run goes on from another
        self.network_weights: set[str] = set()  # the names that the model has without a subclass
        self.added_weights: dict[str, Tensor] = {}  # a subclass's, in the model to start from
        self.origin: Origin | None = None  # of the model that the run started from
        self.origin_has_alphabet = False
        # What the model is, without weights: from a saved task state, or else from `adopt`.
        self.model_spec: Checkpoint | None = None

    @functools.cached_property
    def labels(self) -> str:
        given = self.cfg.labels
        kinds = list(given) if OmegaConf.is_list(given) else [given]
        if len(kinds) != 1 or not kinds[0]:
            raise InputError(f"task.labels={given} must be one extension of label files: ltr.")
        return str(kinds[0])

    @functools.cached_property
    def dictionary(self) -> Vocabulary | None:
        """The label files' symbols, unless a saved task of word pieces does without them."""
        return read_dictionary(self.label_dir / f"dict.{self.labels}.txt")

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        """The model's outputs: the dictionary's symbols, unless `adopt` chooses word pieces."""
        assert self.dictionary is not None
        return self.dictionary

    @functools.cached_property
    def target_dictionary(self) -> Dictionary:
        dictionary = Dictionary()
        for symbol in self.vocabulary.symbols[len(FAIRSEQ_SPECIALS) :]:
            dictionary.add_symbol(symbol, overwrite=True)
        return dictionary

    @property
    def source_dictionary(self) -> None:
        return None

    # The model

    @property
    def architecture(self) -> BaseArchitecture:
        """The model's family and sizes, once it is built."""
        assert self.model_spec is not None, "build the model first"
        return self.model_spec.architecture

    def adopt(self, start: Checkpoint, source: str) -> None:
        """Prepares audio as the starting model expects it, and chooses the outputs."""
        if start.sample_rate != self.cfg.sample_rate:
            raise InputError(
                f"{source} takes {start.sample_rate} Hz audio, but task.sample_rate is "
                f"{self.cfg.sample_rate}. Set it to {start.sample_rate}: files are resampled."
            )
        normalize = normalizes(start, source) if self.cfg.normalize is None else self.cfg.normalize
        if normalize and not start.architecture.has_extractor:
            raise InputError(
                f"task.normalize=true does not suit {source}: its filterbanks are standardised "
                "over each clip already. Leave the setting out."
            )
        if start.normalize not in (None, normalize):
            finding = f"task.normalize={normalize}, but {source} was trained with {start.normalize}"
            if Check.NORMALIZE not in self.skipped_checks:
                raise InputError(
                    f"{finding}, so it would hear audio on another scale than it knows. Set "
                    "task.normalize=null to follow the checkpoint. To keep your value, add "
                    f"{skip_checks_setting([Check.NORMALIZE], self.skipped_checks)}"
                )
            logger.warning(finding)
        self.model_spec = replace(start, weights={}, normalize=normalize)
        self.origin_has_alphabet = start.vocabulary is not None
        assert self.dictionary is not None
        self.vocabulary = choose_alphabet(
            start,
            self.dictionary,
            self.labels,
            lambda: [self.dataset(name) for name in self.training_splits or ["train"]],
            self.pieces,
            self.keeps_alphabet,
        )
        self.__dict__.pop("target_dictionary", None)

    def take_model(self, model: nn.Module) -> None:
        """Notes what a subclass has added to the model, and loads what the start has of it."""
        kind, state = type(model), model.state_dict()
        if self.model_spec is None or (lost := self.network_weights - state.keys()):
            fault = f"has no weight {min(lost)}" if self.model_spec else "has no network"
            raise InputError(
                f"{place_of(kind)} {fault}, so its checkpoints could not be read. Call the "
                "parent's build_model, and add modules without renaming those of w2v_encoder."
            )
        added = {name: x for name, x in state.items() if name not in self.network_weights}
        saved = self.added_weights
        fitting = {x: y for x, y in saved.items() if x in added and added[x].shape == y.shape}
        unfit = saved.keys() - fitting.keys()
        drop_weights(saved, unfit.__contains__, "this model lacks some of them", "model.w2v_path")
        nn.Module.load_state_dict(model, fitting, strict=False)
        # Nothing can tell what a subclass has done to the network, so it has to say.
        makers = [kind] * (kind is not _ours(kind))
        makers += [type(self)] * overrides(type(self), _ours(type(self)), "build_model")
        silent = next((x for x in makers if not vars(x).get("keeps_logits")), None)
        if silent:
            logger.warning(
                f"{place_of(silent)} may change the logits, so `w2v transcribe`, `evaluate` and "
                "`export` will refuse its checkpoints. If it does not, set keeps_logits = True."
            )
        subclass = silent.__name__ if silent else None
        self.model_spec = replace(self.model_spec, extras=added, subclass=subclass)

    def state_dict(self) -> dict[str, Any]:
        model = self.model_spec
        assert model is not None
        arguments = model.architecture, self.vocabulary, bool(model.normalize), model.sample_rate
        return {
            HEADER: make_header(
                *arguments, model.language, model.base, list(model.extras), model.subclass
            )
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.model_spec = parse_header(state_dict[HEADER], "the checkpoint")
        assert self.model_spec.vocabulary is not None
        self.vocabulary = self.model_spec.vocabulary
        self.dictionary = None if self.vocabulary.tokenizer else self.vocabulary

    # The data

    def load_dataset(self, split: str, combine: bool = False, **_: Any) -> None:
        """Reads a split's manifest and labels into `datasets[split]`."""
        arguments = self.cfg.data, split, self.labels, self.dictionary, self.cfg.sample_rate
        load = load_split if split in self.training_splits else load_held_out
        self.datasets[split] = load(*arguments, label_dir=self.label_dir)
        for warning in self.datasets[split].warnings:
            logger.warning(warning)

    def dataset(self, split: str) -> Split:
        """Returns a split, which is read at the first call."""
        if split not in self.datasets:
            self.load_dataset(split)
        if not isinstance(found := self.datasets.get(split), Split):
            raise InputError(
                f"{place_of(self.load_dataset)} must leave in datasets[{split!r}] a split that "
                "the parent's load_dataset has read. Clips are packed from its manifest."
            )
        if self.vocabulary.tokenizer and not found.speller:
            symbols = self.dictionary.symbols if self.dictionary else found.alphabet
            post_process = choose_post_process(symbols, kind=self.labels)
            found.use_pieces(Speller(self.vocabulary, symbols, post_process))
        return found

    def refuse_mistakes(self, train: Sequence[Split], valid: Sequence[Split]) -> None:
        """Raises if a run's splits fail a check that `task.skip_checks` does not name."""
        found = [mistake for split in dict.fromkeys([*train, *valid]) for mistake in split.mistakes]
        found += training_mistakes(train, self.dictionary or self.vocabulary)
        # A further set such as `train_small` is there to watch overfitting.
        watched = [split for split in valid[1:] if role_of(split.name) == "train"]
        data, held_out = self.data_dir, [split for split in valid if split not in watched]
        copies = describe_shared_sound(data, train, held_out)
        found += [Mistake(Check.SAME_SOUND, text) for text in copies]
        Report(errors=describe_mistakes(found, self.skipped_checks)).raise_errors()
        for text in copies + describe_shared_sound(data, train, watched):
            logger.warning(text)

    def batching(self, max_tokens: int | None, max_clips: int | None, **rest: Any) -> Batching:
        """Returns how to cut a split up for this model. `rest` are `Batching`'s other fields."""
        model, cfg = self.model_spec, self.cfg
        assert model is not None, "build the model first"
        rest["max_shapes"] = cfg.max_shapes or rest.get("max_shapes", EAGER_SHAPES)
        return Batching(
            model.architecture,
            bool(model.normalize),
            max_tokens,
            max_clips,
            min_samples=cfg.min_sample_size,
            max_samples=min(filter(None, (cfg.max_sample_size, cfg.max_keep_size)), default=None),
            **rest,
        )

    def make_sample(self, batch: Batch) -> Sample:
        """Returns what the criterion gets of a batch. The step adds `ntokens` and `nsentences`."""
        return {"net_input": {"source": batch.audio}, "target": batch.targets}

    def get_batch_iterator(
        self,
        dataset: Split,
        max_tokens: int | None = None,
        max_sentences: int | None = None,
        num_shards: int = 1,
        shard_id: int = 0,
        num_workers: int = 0,
        **_: Any,
    ) -> Epochs:
        """Returns batches for scoring, as `fairseq-validate` asks for them."""
        # No length is known to fit, so a clip in parts has a loss only within `max_tokens`.
        sharing = {"devices": num_shards, "rank": shard_id}
        batching = self.batching(max_tokens, max_sentences, fitting_samples=1, **sharing)

        def finish(batch: Batch) -> Any:
            self.bad_clips.note(dataset, batch.unreadable, scored=True)
            sample = _StockSample(with_sizes(self.make_sample(batch)))
            sample.batch = batch
            return sample

        scored = for_scoring(dataset, batching.encoder)
        self.bad_clips.note(dataset, sorted(dataset.unreadable.items()), scored=True)
        data = PackedSplit(dataset.name, scored, batching, training=False)
        return _StockEpochs(data, 0, num_workers, finish)

    # The hooks of the loop, beside fairseq's `begin_epoch` and `begin_valid_epoch`

    def train_step(
        self,
        sample: Sample,
        model: Any,
        criterion: Any,
        optimizer: Any,
        update_num: int,
        ignore_grad: bool = False,
    ) -> StepOutput:
        """Computes a batch's loss and adds its gradients. `optimizer` has only `backward`."""
        if isinstance(sample, _StockSample):
            raise InputError(f"{TASK} has its own loop: start it with fairseq-hydra-train.")
        loss, sample_size, logging_output = criterion(model, sample)
        optimizer.backward(0 * loss if ignore_grad else loss)
        return loss, sample_size, logging_output

    @torch.no_grad()
    def valid_step(self, sample: Sample, model: Any, criterion: Any) -> StepOutput:
        """Computes a batch's loss, and logs the model's frame scores for the error rates."""
        inputs, calls = sample["net_input"], []
        with model.register_forward_hook(lambda _, *call: calls.append(call), with_kwargs=True):
            loss, sample_size, logging_output = criterion(model, sample)
        # The criterion's own call serves, if it was made with the sample as it is.
        fitting = (
            result
            for _, given, result in calls
            if all(given.get(name) is value for name, value in inputs.items())
        )
        logits = model.get_logits(next(fitting, None) or model(**inputs))
        scores = criterion.scorer.scores(logits.transpose(0, 1))
        output = loss, sample_size, {**logging_output, SCORES: scores}
        if not isinstance(sample, _StockSample):
            return output
        to_host = backend_of(loss.device).to_host
        (log,) = read_logs([DeviceLog.of(output, sample, loss.device, type(criterion))], to_host)
        counts = criterion.scorer.counts(sample.batch, *to_host([scores]))
        return loss, log["sample_size"], log | {ERROR_COUNTS: counts}

    def post_validate(self, model: Any, stats: dict[str, Any], meters: Any) -> None:
        """Is called after each validation split. What it adds to `stats` is logged."""

    def reduce_metrics(self, logging_outputs: list[LogOutput], criterion: Any) -> None:
        """Logs the losses and error rates of some batches, and the mean of any other value.

        A subclass with a `reduce_metrics` of its own logs its other values itself.
        """
        criterion.reduce_metrics(logging_outputs)
        total: Counter[str] = Counter()
        for log in logging_outputs:
            total.update(log.get(ERROR_COUNTS, {}))
        for rate, (part, whole) in _RATES.items():
            if whole in total:
                metrics.log_scalar_sum(f"_{rate}_part", total[part])
                metrics.log_scalar_sum(f"_{rate}_whole", total[whole])
                metrics.log_derived(rate, functools.partial(_percentage, rate))
        for count, name in _SUMS.items():
            if total.get(count) or (count in total and count == name):
                metrics.log_scalar_sum(name, total[count])
        others = sorted(set().union(*logging_outputs) - _KNOWN)
        kinds = type(self), type(criterion)
        if others and not any(overrides(x, _ours(x), "reduce_metrics") for x in kinds):
            for name in others:
                values = [log[name] for log in logging_outputs if name in log]
                metrics.log_scalar(name, sum(values) / len(values), len(values), priority=30)


def _percentage(rate: str, meters: Any) -> float:
    return round(100 * meters[f"_{rate}_part"].sum / max(meters[f"_{rate}_whole"].sum, 1), 3)
