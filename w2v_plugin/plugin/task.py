"""The task: a data folder's splits and dictionary, cut into batches for a model."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fairseq.data import Dictionary
from fairseq.tasks import FairseqTask, register_task
from omegaconf import OmegaConf

from w2v_plugin.batching.batch import Batch
from w2v_plugin.batching.epochs import BadClips
from w2v_plugin.batching.packed_split import Batching, PackedSplit
from w2v_plugin.batching.shapes import MOST_SHAPES
from w2v_plugin.checkpoints import Checkpoint, normalizes
from w2v_plugin.checkpoints.native import HEADER, make_header, parse_header
from w2v_plugin.corpus.duplicates import describe_shared_sound
from w2v_plugin.corpus.folder_check import training_mistakes
from w2v_plugin.corpus.report import Check, Mistake, Report, describe_mistakes, skip_checks_setting
from w2v_plugin.corpus.split import Split, load_held_out, load_split, role_of
from w2v_plugin.errors import InputError
from w2v_plugin.plugin.iterator import EpochIterator
from w2v_plugin.plugin.options import TASK, TaskConfig, refuse_unsupported, skipped_checks
from w2v_plugin.text.labels import read_dictionary
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, Vocabulary
from w2v_plugin.train.validation import for_scoring

logger = logging.getLogger(__name__)

EAGER_SHAPES = 8
COMPILED_SHAPES = 3  # one for most clips, and two more if there are outliers


@register_task(TASK, dataclass=TaskConfig)
class StaticAudioFinetuningTask(FairseqTask):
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
        self.label_dir = Path(cfg.label_dir or cfg.data)
        self.origin: dict[str, Any] | None = None  # of the model that the run started from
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
    def vocabulary(self) -> Vocabulary:
        return read_dictionary(self.label_dir / f"dict.{self.labels}.txt")

    @functools.cached_property
    def target_dictionary(self) -> Dictionary:
        dictionary = Dictionary()
        for symbol in self.vocabulary.symbols[len(FAIRSEQ_SPECIALS) :]:
            dictionary.add_symbol(symbol, overwrite=True)
        return dictionary

    @property
    def source_dictionary(self) -> None:
        return None

    def adopt(self, start: Checkpoint, source: str) -> None:
        """Prepare audio as the starting model expects it."""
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

    def state_dict(self) -> dict[str, Any]:
        model = self.model_spec
        assert model is not None
        arguments = model.architecture, self.vocabulary, bool(model.normalize), model.sample_rate
        return {HEADER: make_header(*arguments, model.language, model.base)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.model_spec = parse_header(state_dict[HEADER], "the checkpoint")
        assert self.model_spec.vocabulary is not None
        self.vocabulary = self.model_spec.vocabulary

    def load_dataset(self, split: str, combine: bool = False, **_: Any) -> None:
        """Leaves the reading to `dataset`.

        fairseq calls this for `dataset.valid_subset` even when it will not validate, and such a
        run need not have that split.
        """

    def dataset(self, split: str, strict: bool = False) -> Split:
        """Reads a split once. With `strict`, as for training, an unreadable header is an error."""
        if split not in self.datasets:
            arguments = self.cfg.data, split, self.labels, self.vocabulary, self.cfg.sample_rate
            load = load_split if strict else load_held_out
            self.datasets[split] = load(*arguments, label_dir=self.label_dir)
            for warning in self.datasets[split].warnings:
                logger.warning(warning)
        return self.datasets[split]

    def refuse_mistakes(self, train: Sequence[Split], valid: Sequence[Split]) -> None:
        """Raises if a run's splits fail a check that `task.skip_checks` does not name."""
        found = [mistake for split in dict.fromkeys([*train, *valid]) for mistake in split.mistakes]
        found += training_mistakes(train, self.vocabulary)
        # A further set such as `train_small` is there to watch overfitting.
        watched = [split for split in valid[1:] if role_of(split.name) == "train"]
        data, held_out = Path(self.cfg.data), [split for split in valid if split not in watched]
        copies = describe_shared_sound(data, train, held_out)
        found += [Mistake(Check.SAME_SOUND, text) for text in copies]
        Report(errors=describe_mistakes(found, self.skipped_checks)).raise_errors()
        for text in copies + describe_shared_sound(data, train, watched):
            logger.warning(text)

    def batching(self, max_tokens: int | None, max_clips: int | None, **rest: Any) -> Batching:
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

    def get_batch_iterator(
        self,
        dataset: Split,
        max_tokens: int | None = None,
        max_sentences: int | None = None,
        num_shards: int = 1,
        shard_id: int = 0,
        num_workers: int = 0,
        **_: Any,
    ) -> EpochIterator:
        """Batches for scoring, as `fairseq-validate` asks for them."""
        # No length is known to fit, so a clip in parts has a loss only within `max_tokens`.
        sharing = {"devices": num_shards, "rank": shard_id}
        batching = self.batching(max_tokens, max_sentences, fitting_samples=1, **sharing)

        def note_faults(batch: Batch) -> Batch:
            self.bad_clips.note(dataset, batch.unreadable, scored=True)
            return batch

        scored = for_scoring(dataset, batching.encoder)
        self.bad_clips.note(dataset, sorted(dataset.unreadable.items()), scored=True)
        data = PackedSplit(dataset.name, scored, batching, training=False)
        return EpochIterator(data, 0, num_workers, note_faults)

    def train_step(self, *_: Any, **__: Any) -> None:
        raise InputError(f"{TASK} has its own trainer: start it with fairseq-hydra-train.")
