"""Brings a checkpoint that an earlier release wrote to today's format.

Every reader calls `upgrade` first, so nothing else knows the old formats.

| Format | Release | What the next one added |
|---|---|---|
| 1 | 0.1 | The encoder's family, and adapters' `language` and `base` |
| 2 | 0.2 | A subclass's weights, and a `RunState` with every field |
"""

from __future__ import annotations

import os
from typing import Any

from w2v_plugin.checkpoints.pickles import fields, first_text
from w2v_plugin.text.vocabulary import choose_post_process

FORMAT = 3
HEADER = "w2v_plugin"
RESETS = ("reset_optimizer", "reset_lr_scheduler", "reset_meters", "reset_dataloader")


def upgrade(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the checkpoint in today's format. It shares its tensors with `state`."""
    header = state[HEADER]
    if header["format"] >= FORMAT:
        return state
    state = {**state, HEADER: _header(state)}
    if "task_state" in state:
        state["task_state"] = {HEADER: state[HEADER]}
    if "optimizer_history" in state and "extra_state" in state:
        state["extra_state"] = _run_state(state)
    return state


def _header(state: dict[str, Any]) -> dict[str, Any]:
    header = {"family": "wav2vec2", "language": None, "base": None, **state[HEADER]}
    # Release 0.1 recorded `letter` for phones and word pieces too, unless it was told otherwise.
    chosen = header["format"] > 1 or "judge" in fields(state.get("extra_state"))
    labels = first_text(fields(fields(state.get("cfg")).get("task")).get("labels"))
    old = header["vocabulary"]
    post_process = choose_post_process(tuple(old["symbols"]), old["post_process"], labels, chosen)
    vocabulary = {**old, "post_process": post_process}
    return {**header, "format": FORMAT, "vocabulary": vocabulary, "extras": [], "subclass": None}


def _run_state(state: dict[str, Any]) -> dict[str, Any]:
    old, options = dict(state["extra_state"]), state["cfg"]["checkpoint"]
    corpora = [*old.pop("earlier_corpora", ()), old.pop("corpus", None)]
    new = {
        # Release 0.1 recorded only the settings.
        "resets": [name for name in RESETS if options.get(name)],
        **old,
        "num_updates": state["optimizer_history"][-1]["num_updates"],
        "corpora": [corpus for corpus in corpora if corpus],
        "best_metric": _best_metric(state["cfg"], old.get("judge")),
    }
    new.pop("judge", None)
    if not old.get("restored") and options["restore_file"] != "checkpoint_last.pt":
        new["restored"] = {"path": options["restore_file"], "content": ""}
    if origin := old.get("origin"):
        new["origin"] = {"changes": {}, **origin}
    if step := old.get("step"):
        new["step"] = {"basis" if key == "for" else key: value for key, value in step.items()}
    return new


def _best_metric(cfg: dict[str, Any], recorded: dict[str, Any] | None) -> dict[str, Any]:
    """Completes the record of how a run was scored, from its configuration."""
    dataset, options, criterion = cfg["dataset"], cfg["checkpoint"], cfg["criterion"]
    decoding = None
    if model := criterion.get("wer_kenlm_model"):  # such a run had only the closed search
        usual = [criterion.get("post_process") or "letter", criterion["sentence_avg"]]
        weights = criterion["wer_lm_weight"], criterion["wer_word_score"]
        decoding = str([*usual, os.path.basename(model), *weights])
    return {
        "metric": options["best_checkpoint_metric"],
        "maximize": options["maximize_best_checkpoint_metric"],
        "split": dataset["valid_subset"].split(",")[0],
        "decoding": decoding,
        "tokens": dataset.get("max_tokens_valid", dataset.get("max_tokens")),
        "steps": dataset.get("max_valid_steps"),
        **(recorded or {}),
    }
