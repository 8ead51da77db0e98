"""The CTC criterion: the loss of a packed batch and, in validation, its error rates."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

from fairseq.criterions import FairseqCriterion, register_criterion
from torch import Tensor, nn

from w2v_plugin.backends import backend_of
from w2v_plugin.batching.batch import Batch
from w2v_plugin.errors import InputError
from w2v_plugin.plugin.meters import log_losses
from w2v_plugin.plugin.options import (
    CRITERION,
    TASK,
    CriterionConfig,
    refuse_unsupported,
    search_of,
)
from w2v_plugin.plugin.task import StaticAudioFinetuningTask
from w2v_plugin.text.vocabulary import are_phones, choose_post_process
from w2v_plugin.train.step import clip_losses
from w2v_plugin.train.validation import Scorer

logger = logging.getLogger(__name__)


@register_criterion(CRITERION, dataclass=CriterionConfig)
class StaticCtcCriterion(FairseqCriterion):
    def __init__(self, cfg: CriterionConfig, task: Any) -> None:
        if not isinstance(task, StaticAudioFinetuningTask):
            raise InputError(f"The criterion {CRITERION} needs task._name={TASK}.")
        super().__init__(task)
        refuse_unsupported("criterion", cfg, CriterionConfig)
        self.sentence_avg = cfg.sentence_avg
        post_process = choose_post_process(
            task.vocabulary.symbols, cfg.post_process, task.labels, meant=True
        )
        if cfg.post_process not in (None, post_process):
            logger.warning(
                f"criterion.post_process={cfg.post_process} would run this alphabet's symbols "
                f"together, as it has no | between words: using {post_process}"
            )
        self.vocabulary = task.vocabulary = replace(task.vocabulary, post_process=post_process)
        decoder = search_of(cfg).search(self.vocabulary)
        self.scorer = Scorer(self.vocabulary, decoder, are_phones(self.vocabulary, task.labels))

    def forward(
        self, model: nn.Module, sample: Batch, reduce: bool = True
    ) -> tuple[Tensor, int, dict[str, Any]]:
        """The summed loss, this process's sample size, and what to log."""
        logits = model(sample.audio)["encoder_out"].transpose(0, 1)
        losses = clip_losses(logits, sample.targets)
        loss = losses.sum()
        if self.training:  # nothing is read from the device
            size = sample.totals.clips if self.sentence_avg else sample.totals.labels
            return loss, size, {"clip_losses": losses.detach()}
        log = self.log(sample, *backend_of(loss.device).to_host([loss, self.scorer.scores(logits)]))
        return loss, log["sample_size"], log

    def log(self, batch: Batch, loss: Tensor, scores: Tensor) -> dict[str, Any]:
        """What to log of a validation batch, from its results on the host."""
        counts = self.scorer.counts(batch, scores)
        size = counts["nsentences" if self.sentence_avg else "ntokens"]
        return {"loss": float(loss), "sample_size": size, **counts}

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[dict[str, Any]]) -> None:
        log_losses(logging_outputs)

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True
