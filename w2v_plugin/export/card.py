"""The model card of an export: what the model came from, what it learnt from, and how it scores."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any

from w2v_plugin import __version__
from w2v_plugin.checkpoints.hub import hub_folder, local_folder
from w2v_plugin.checkpoints.load import is_hub_name, read_own_file
from w2v_plugin.checkpoints.run_state import CorpusSize, RunState, error_rates
from w2v_plugin.checkpoints.seen import describe_seen
from w2v_plugin.errors import InputError

logger = logging.getLogger(__name__)

_LICENCE_KEYS = ("license", "license_name", "license_link")
_MARKUP = re.compile(r"[\\`*_{}\[\]<>|#&!~$]")
_USE = """```python
from transformers import pipeline

print(pipeline("automatic-speech-recognition", model="THIS_FOLDER")("speech.wav")["text"])
```
"""


def write_card(source: str | Path, folder: Path) -> None:
    """Writes README.md from what our own file records. Any other model counts as the base."""
    from huggingface_hub import ModelCardData

    state = read_own_file(source)
    run = RunState.of(state)
    base, revision = None if state else str(source), None
    if run.origin:
        base, revision = run.origin["source"], run.origin["revision"]
    on_hub = bool(revision) or (not state and is_hub_name(source))
    # Any part of a local path, even the last, may name the user or their project.
    name = base and (base.partition("@")[0] if on_hub else "a local file or folder")
    licence = _licence(f"{name}@{revision}" if revision else base, on_hub) if base else {}
    if not licence:
        logger.warning("The base model's licence was not found. Add it to README.md to publish it.")

    facts = {
        "Base model": f"{name}, at commit {revision}" if revision else name,
        "Its licence": licence.get("license_name") or licence.get("license"),
        "Training data": "; ".join(map(_describe_corpus, run.corpora)),
        "Updates": f"the mean of {len(run.averaged)} checkpoints"
        if run.averaged
        else run.num_updates,
    }
    scores = {split: error_rates(entry) for split, entry in run.validations.items()}
    data = ModelCardData(
        library_name="transformers",
        pipeline_tag="automatic-speech-recognition",
        base_model=name if on_hub else None,
        metrics=[*dict.fromkeys(rate.lower() for x in scores.values() for rate in x)] or None,
        **licence,
    )
    lines = ["---", data.to_yaml(), "---", "", "# A CTC speech recogniser", ""]
    lines += [f"Exported by w2v_plugin {__version__}.", "", "| | |", "|---|---|"]
    lines += [f"| {key} | {_escaped(value or 'not recorded')} |" for key, value in facts.items()]
    lines += ["", "## Scores", "", *_score_lines(scores, state), "", "## Use", "", _USE]
    (folder / "README.md").write_text("\n".join(lines), encoding="utf-8")


def _escaped(value: object) -> str:
    """Returns Markdown that shows the value as it is."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(str(value).split()))


def _licence(base: str, on_hub: bool) -> dict[str, Any]:
    """Returns the licence in the base model's own card, if that can be had."""
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    try:
        card = (hub_folder(base)[0] if on_hub else local_folder(Path(base)))("README.md")
        found = (card and metadata_load(card)) or {}
    except (InputError, ValueError, YAMLError):
        return {}
    return {key: found[key] for key in _LICENCE_KEYS if found.get(key)}


def _describe_corpus(corpus: CorpusSize) -> str:
    minutes = corpus["seconds"] / 60
    length = f"{minutes / 60:,.1f} hours" if minutes >= 60 else f"{minutes:.1f} minutes"
    return f"{corpus['clips']:,} clips, {length}"


def _score_lines(scores: dict[str, dict[str, float]], state: dict[str, Any]) -> list[str]:
    if not scores:
        return ["None were recorded for these weights. `w2v evaluate` measures them."]
    search = "by the greedy search"
    if state["cfg"]["criterion"].get("wer_kenlm_model"):
        search = "with an n-gram language model, which is not part of this folder"
    lines = [f"On the run's validation data, {search}.", ""]
    for split, rates in scores.items():
        figures = ", ".join(f"{rate} {value:.2f}%" for rate, value in rates.items())
        seen = describe_seen(RunState.of(state).validations[split], state)
        lines.append(f"- {_escaped(Path(split).name)}: {figures}; {seen}")
    return lines
