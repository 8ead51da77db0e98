"""The criterion: the CTC loss of a packed batch. A loss of your own is a subclass of it."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fairseq import metrics
from fairseq.criterions import FairseqCriterion, register_criterion
from torch import Tensor

from w2v_plugin.corpus.split import Split
from w2v_plugin.ctc.packed import PackedTargets, packed_ctc_loss, symbols_written
from w2v_plugin.decode.scoring import find_overlaps
from w2v_plugin.errors import InputError
from w2v_plugin.plugin.options import (
    CRITERION,
    TASK,
    CriterionConfig,
    refuse_unsupported,
    search_of,
)
from w2v_plugin.plugin.task import StaticAudioFinetuningTask
from w2v_plugin.text.vocabulary import are_phones, choose_post_process
from w2v_plugin.train.objective import (
    CLIP_LOSSES,
    ERROR_COUNTS,
    WRITTEN,
    LogOutput,
    Sample,
    StepOutput,
)
from w2v_plugin.train.validation import Scorer

logger = logging.getLogger(__name__)


@register_criterion(CRITERION, dataclass=CriterionConfig)
class StaticCtcCriterion(FairseqCriterion):
    """CTC over packed rows. It also holds the `scorer`, which decodes in validation."""

    def __init__(self, cfg: CriterionConfig, task: Any) -> None:
        if not isinstance(task, StaticAudioFinetuningTask):
            raise InputError(f"The criterion {CRITERION} needs task._name={TASK}.")
        super().__init__(task)
        refuse_unsupported("criterion", cfg, CriterionConfig)
        self.cfg, self.sentence_avg = cfg, cfg.sentence_avg
        post_process = choose_post_process(
            task.vocabulary.symbols, cfg.post_process, task.labels, meant=True
        )
        if task.vocabulary.tokenizer:
            post_process = task.vocabulary.post_process
            if cfg.post_process not in (None, "letter", post_process):
                raise InputError(
                    f"criterion.post_process={cfg.post_process} does not suit word pieces of "
                    "letters. Leave it out or, to keep the labels' own units, set task.pieces=0."
                )
        elif cfg.post_process not in (None, post_process):
            logger.warning(
                f"criterion.post_process={cfg.post_process} would run this alphabet's symbols "
                f"together, as it has no | between words: using {post_process}"
            )
        self.vocabulary = task.vocabulary = replace(task.vocabulary, post_process=post_process)
        if (decoder := search_of(cfg).search(self.vocabulary)) and task.model_spec:
            decoder.steps = task.architecture.steps
        self.scorer = Scorer(self.vocabulary, decoder, are_phones(self.vocabulary, task.labels))

    def forward(self, model: Any, sample: Sample, reduce: bool = True) -> StepOutput:
        """Returns the summed loss, the sample size that it is divided by, and what to log."""
        return self.ctc(model.get_logits(model(**sample["net_input"])), sample)

    def ctc(self, logits: Tensor, sample: Sample) -> StepOutput:
        """Returns what `forward` does, for (frames, rows, symbols) logits."""
        losses = self.clip_losses(logits.transpose(0, 1), sample["target"])
        loss, size = losses.sum(), sample["nsentences" if self.sentence_avg else "ntokens"]
        logging_output = {
            "loss": loss.detach(),
            "nll_loss": loss.detach(),
            "sample_size": size,
            "ntokens": sample["ntokens"],
            "nsentences": sample["nsentences"],
            WRITTEN: symbols_written(logits.transpose(0, 1), sample["target"]),
            CLIP_LOSSES: losses.detach(),  # to name the clips whose loss is not finite
        }
        return loss, size, logging_output

    def clip_losses(self, logits: Tensor, targets: PackedTargets) -> Tensor:
        """Returns (rows, slots) losses in fp32, for (rows, frames, symbols) logits.

        No clip here is impossible to align, so an infinite loss is a fault.
        """
        return packed_ctc_loss(logits, targets, normalize=True)

    def find_seen_sentences(self, train: Sequence[Split], valid: Sequence[Split]) -> None:
        """Tells the scorer which validation sentences the training text or the LM has too."""
        texts = [self.task.label_dir / f"{split.name}.{self.task.labels}" for split in train]
        self.scorer.overlaps = find_overlaps(valid, self.vocabulary, texts, self.scorer.decoder)

    @staticmethod
    def reduce_metrics(logging_outputs: list[LogOutput]) -> None:
        """Logs the losses of some batches in bits, as stock does."""

        def total(name: str) -> float:
            return sum(log[name] for log in logging_outputs)

        size, tokens = total("sample_size"), total("ntokens")
        ctc = total("nll_loss" if all("nll_loss" in log for log in logging_outputs) else "loss")
        # Without weight, the NaN shows only if no clip of a validation has a loss.
        unit = math.nan if not size and ERROR_COUNTS in logging_outputs[0] else math.log(2)
        metrics.log_scalar("loss", total("loss") / unit / (size or 1), size, round=3)
        metrics.log_scalar("nll_loss", ctc / unit / (tokens or 1), tokens, round=3)
        metrics.log_scalar("ntokens", round(tokens))
        metrics.log_scalar("nsentences", round(total("nsentences")))

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True
