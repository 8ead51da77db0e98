"""The CTC criterion: the loss of a packed batch and, in validation, its error rates."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import editdistance
from fairseq import metrics
from fairseq.criterions import FairseqCriterion, register_criterion
from torch import Tensor, nn

from w2v_plugin import devices
from w2v_plugin.ctc.packed import PackedTargets, packed_ctc_loss
from w2v_plugin.data.batches import Batch
from w2v_plugin.data.vocabulary import join_symbols
from w2v_plugin.decode.greedy import collapse
from w2v_plugin.errors import InputError
from w2v_plugin.plugin.options import CRITERION, TASK, CriterionConfig, refuse_unsupported
from w2v_plugin.plugin.task import StaticAudioFinetuningTask

_EXAMPLES = 3
# Each rate, in per cent, with the counts that it divides.
_RATES = {
    "uer": ("unit_errors", "units"),
    "wer": ("word_errors", "words"),
    "raw_wer": ("greedy_word_errors", "words"),
    "cer": ("character_errors", "characters"),
    "blanks": ("blank_frames", "frames"),
}


def clip_losses(logits: Tensor, targets: PackedTargets) -> Tensor:
    """(rows, slots) losses in fp32. No clip here is impossible, so an infinite one is a fault."""
    return packed_ctc_loss(logits.float().log_softmax(-1), targets)


@register_criterion(CRITERION, dataclass=CriterionConfig)
class StaticCtcCriterion(FairseqCriterion):
    def __init__(self, cfg: CriterionConfig, task: Any) -> None:
        if not isinstance(task, StaticAudioFinetuningTask):
            raise InputError(f"The criterion {CRITERION} needs task._name={TASK}.")
        super().__init__(task)
        refuse_unsupported("criterion", cfg, CriterionConfig)
        self.sentence_avg = cfg.sentence_avg
        self.vocabulary = task.vocabulary = replace(task.vocabulary, post_process=cfg.post_process)
        self.clip_losses = clip_losses
        self.examples: list[tuple[str, str]] = []  # the first references and hypotheses
        self.decoder = None
        if cfg.wer_kenlm_model:
            from w2v_plugin.decode.lm import BeamDecoder

            self.decoder = BeamDecoder(
                self.vocabulary,
                Path(cfg.wer_kenlm_model),
                weight=cfg.wer_lm_weight,
                word_score=cfg.wer_word_score,
                lexicon=Path(cfg.wer_lexicon) if cfg.wer_lexicon else None,
            )
        elif cfg.wer_lexicon:
            raise InputError("criterion.wer_lexicon needs criterion.wer_kenlm_model as well.")

    def forward(
        self, model: nn.Module, sample: Batch, reduce: bool = True
    ) -> tuple[Tensor, int, dict[str, Any]]:
        """The summed loss, this process's sample size, and what to log."""
        logits = model(sample.audio, keys=sample.keys)["encoder_out"].transpose(0, 1)
        losses = self.clip_losses(logits, sample.targets)
        loss = losses.sum()
        if self.training:  # nothing is read from the device
            size = sample.totals.clips if self.sentence_avg else sample.totals.labels
            return loss, size, {"clip_losses": losses.detach()}
        scores = logits.float().log_softmax(-1) if self.decoder else logits.argmax(-1)
        del logits, losses  # XLA would keep whatever is alive at the end of the graph
        devices.replicate(scores)
        devices.finish_step(loss.device)
        total, scores = devices.to_host([loss, scores])
        log = {"loss": float(total), **self._score(sample, scores)}
        log["sample_size"] = size = int(log["nsentences" if self.sentence_avg else "ntokens"])
        return loss, size, log

    def _score(self, batch: Batch, scores: Tensor) -> dict[str, int]:
        model = self.task.described.architecture
        split, counts = batch.split, Counter({"unscored": batch.unscored})
        spans = [(clip, scores[0, :0]) for clip in batch.frameless]
        for row, clips in zip(scores, batch.rows, strict=True):
            start = 0
            for clip in clips:
                frames = int(model.frames(split.samples[clip]))
                spans.append((clip, row[start : start + frames]))
                start += frames + model.gap
        counts.update(nsentences=0, ntokens=0)
        for clip, span in spans:
            labels = split.labels(clip).tolist()
            if 0 < len(span) >= len(labels) + split.repeats[clip]:
                counts.update(nsentences=1, ntokens=len(labels))
            reference = join_symbols(split.symbols(clip), self.vocabulary.post_process)
            counts.update(self._errors(reference, labels, span))
        return dict(counts)

    def _errors(self, reference: str, labels: list[int], span: Tensor) -> dict[str, int]:
        best = (span.argmax(-1) if self.decoder else span).numpy()
        units = collapse(best, self.vocabulary.blank)
        greedy = text = self.vocabulary.text(units)
        if self.decoder and len(span):
            text = self.decoder.text(span.numpy())
        if len(self.examples) < _EXAMPLES:
            self.examples.append((reference, text))
        words = reference.split()
        return {
            "unit_errors": editdistance.eval(units, labels),
            "units": len(labels),
            "word_errors": editdistance.eval(text.split(), words),
            "greedy_word_errors": editdistance.eval(greedy.split(), words),
            "words": len(words),
            "character_errors": editdistance.eval(text, reference),
            "characters": len(reference),
            "blank_frames": int((best == self.vocabulary.blank).sum()),
            "frames": len(best),
        }

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[dict[str, Any]]) -> None:
        """Losses are in bits, as stock's are."""
        total: Counter[str] = Counter()
        for log in logging_outputs:
            total.update(log)
        bits, size, tokens = total["loss"] / math.log(2), total["sample_size"], total["ntokens"]
        metrics.log_scalar("loss", bits / max(size, 1), size, round=3)
        metrics.log_scalar("nll_loss", bits / max(tokens, 1), tokens, round=3)
        metrics.log_scalar("ntokens", tokens)
        metrics.log_scalar("nsentences", total["nsentences"])
        for rate, (part, whole) in _RATES.items():
            if whole in total:
                metrics.log_scalar_sum(f"_{rate}_part", total[part])
                metrics.log_scalar_sum(f"_{rate}_whole", total[whole])
                metrics.log_derived(rate, lambda meters, rate=rate: _percentage(meters, rate))
        if total["unscored"]:
            metrics.log_scalar_sum("clips_not_scored", total["unscored"])

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True


def _percentage(meters: Any, rate: str) -> float:
    return round(100 * meters[f"_{rate}_part"].sum / max(meters[f"_{rate}_whole"].sum, 1), 3)
