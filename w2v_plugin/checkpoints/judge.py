"""What a checkpoint's score was measured on, and so which other scores it can be compared with."""

from __future__ import annotations

import os
from typing import Any, NamedTuple


class Judge(NamedTuple):
    """All that must be the same for two validation scores to be compared."""

    metric: str
    maximize: bool
    split: str
    # Older checkpoints lack some of these, and a run that does not validate has no clips.
    clips: str | None = None  # the split's fingerprint
    decoding: str | None = None
    content: str | None = None  # the split's, which leaves names out
    # A judge without `content` passed over the clips without frames, and those over its `tokens`.
    tokens: int | None = None  # of the smallest batch that holds any clip that is scored
    unheard: int = 0  # clips that are unreadable, or too short for a frame
    steps: int | None = None  # dataset.max_valid_steps

    def has_other_clips(self, old: Judge) -> bool:
        """Whether the two splits differ, by the best record that both have."""
        for now, then in ((self.content, old.content), (self.clips, old.clips)):
            if now and then:
                return now != then
        return bool(self.clips) and self.split != old.split

    def differs_from(self, old: Judge) -> str | None:
        if (self.metric, self.maximize) != (old.metric, old.maximize):
            now, then = (f"{'highest' if x.maximize else 'lowest'} {x.metric}" for x in (self, old))
            return f"best_checkpoint_metric asks for the {now}, and it had the {then}"
        if self.has_other_clips(old):
            if self.split != old.split:
                return f"it was scored on {old.split}, not on {self.split}"
            return f"the clips or labels of {self.split} have changed"
        had_long = old.tokens and (self.tokens or 0) > old.tokens
        if not old.content and (had_long or self.unheard):
            return f"its score left out the long or unreadable clips of {self.split}"
        if self.clips and self.steps != old.steps:
            return "dataset.max_valid_steps has changed"
        if old.decoding not in (None, self.decoding):
            return "the criterion's settings have changed"
        return None


def judge_of(state: dict[str, Any]) -> Judge:
    dataset = state["cfg"]["dataset"]
    limits = {
        "tokens": dataset.get("max_tokens_valid", dataset.get("max_tokens")),
        "steps": dataset.get("max_valid_steps"),
    }
    if recorded := state["extra_state"].get("judge"):
        return Judge(**limits | recorded)
    options, split = state["cfg"]["checkpoint"], dataset["valid_subset"].split(",")[0]
    maximize = options["maximize_best_checkpoint_metric"]
    criterion, decoding = state["cfg"]["criterion"], None
    if model := criterion.get("wer_kenlm_model"):  # such a run had only the closed search
        usual = [criterion.get("post_process") or "letter", criterion["sentence_avg"]]
        weights = criterion["wer_lm_weight"], criterion["wer_word_score"]
        decoding = str([*usual, os.path.basename(model), *weights])
    return Judge(options["best_checkpoint_metric"], maximize, split, None, decoding, **limits)
