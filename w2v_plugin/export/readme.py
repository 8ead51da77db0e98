"""Writes an export's README.md: what the model is, its files, its check, and how to run it.

It is a model card too. Each kind of folder has a `readme_KIND.md`, which fills `readme_base.md`.
"""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any

import jinja2

from w2v_plugin import __version__
from w2v_plugin.checkpoints.hub import hub_folder, is_hub_name, local_folder
from w2v_plugin.checkpoints.kept_lm import EXPORTED_FILES
from w2v_plugin.checkpoints.load import read_own_file
from w2v_plugin.checkpoints.onnx_folder import DESCRIPTION, GRAPH
from w2v_plugin.checkpoints.run_state import CorpusSize, RunState, error_rates
from w2v_plugin.checkpoints.seen import describe_seen
from w2v_plugin.corpus.split import MODEL_LABELLED
from w2v_plugin.encoders.families import FAMILIES
from w2v_plugin.errors import InputError
from w2v_plugin.export import to_sherpa, to_web
from w2v_plugin.export.distance import ExportDistance
from w2v_plugin.export.targets import StagedExport

logger = logging.getLogger(__name__)

_LICENCE_KEYS = ("license", "license_name", "license_link")
_MARKUP = re.compile(r"[\\`*_{}\[\]<>|#&!~$]")
_LM_RECORD, _LM = EXPORTED_FILES
_FILES = {  # by glob pattern
    "config.json": "The network's sizes",
    "model.safetensors": "Its weights",
    "adapter.*.safetensors": "The language's adapters and output layer",
    GRAPH: "The network, which gives logits of shape (1, frames, symbols)",
    f"{GRAPH}.data": "Its weights, which must stay beside it under this name",
    "preprocessor_config.json": "The settings of transformers' feature extractor",
    "processor_config.json": "Tells transformers' processor that this is a CTC model",
    "vocab.json": "The alphabet: each symbol's number",
    "tokenizer.json": "The alphabet, as a tokenizer",
    "tokenizer_config.json": "The tokenizer's settings",
    DESCRIPTION: "The architecture and the alphabet, for `w2v`",
    to_sherpa.TOKENS: "The alphabet for sherpa-onnx: the model's outputs, then further characters",
    to_sherpa.SEARCH: "The greedy search, which turns logits into the text",
    to_sherpa.SPELLER: "Hands that text to sherpa-onnx, a character at a time",
    _LM: "The language model, which holds much of the training text",
    _LM_RECORD: "Its tuned weights",
    to_web.MAIN: "The page",
    "w2v-part-*.js": "The model and ONNX Runtime, in parts",
    "*LICENSE*": "ONNX Runtime's licence, which must go with it",
}


def write_readme(kind: str, source: str, staged: StagedExport, distance: ExportDistance) -> None:
    """Writes README.md about the files that are staged."""
    checkpoint, folder = staged.checkpoint, staged.folder
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    text = templates.get_template(f"readme_{kind}.md").render(
        **_model_card(source, "transformers" if (folder / "config.json").exists() else None),
        version=__version__,
        family=FAMILIES[checkpoint.architecture.family].title,
        rate=checkpoint.sample_rate,
        frame_ms=1000 * checkpoint.architecture.hop / checkpoint.sample_rate,
        time_stamps=to_sherpa.has_time_stamps(staged.vocabulary),
        files={pattern: what for pattern, what in _FILES.items() if any(folder.glob(pattern))},
        lm_files=EXPORTED_FILES,
        distance=distance,
    )
    (folder / "README.md").write_text(text, encoding="utf-8")


def _model_card(source: str, library: str | None) -> dict[str, Any]:
    """Returns what our own file records of the model. Any other model counts as the base."""
    from huggingface_hub import ModelCardData

    state = read_own_file(source)
    run = RunState.of(state)
    base, revision = None if state else str(source), None
    if run.origin:
        base, revision = run.origin.get("first") or (run.origin["source"], run.origin["revision"])
    on_hub = bool(revision) or (not state and is_hub_name(source))
    # Any part of a local path, even the last, may name the user or their project.
    name = base and (base.partition("@")[0] if on_hub else "a local file or folder")
    licence = _licence(f"{name}@{revision}" if revision else base, on_hub) if base else {}
    if not licence:
        logger.warning("The base model's licence was not found. Add it to README.md to publish it.")

    averaged = run.averaged and f"the mean of {len(run.averaged)} checkpoints"
    facts = {
        "Base model": f"{name}, at commit {revision}" if revision else name,
        "Its licence": licence.get("license_name") or licence.get("license"),
        "Training data": "; ".join(map(_describe_corpus, run.corpora)),
        "Updates": averaged or run.num_updates,
    }
    rates = [rate.lower() for entry in run.validations.values() for rate in error_rates(entry)]
    data = ModelCardData(
        library_name=library,
        pipeline_tag="automatic-speech-recognition",
        base_model=name if on_hub else None,
        metrics=list(dict.fromkeys(rates)) or None,
        **licence,
    )
    return {
        "metadata": data.to_yaml(),
        "facts": {key: _escaped(value or "not recorded") for key, value in facts.items()},
        "scores": _score_lines(run, state),
    }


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
    guessed = ", partly model-labelled" * (MODEL_LABELLED in corpus["splits"].split(","))
    return f"{corpus['clips']:,} clips, {length}{guessed}"


def _score_lines(run: RunState, state: dict[str, Any]) -> list[str]:
    if not run.validations:
        return ["None were recorded for these weights. `w2v evaluate` measures them."]
    search = "by the greedy search"
    if state["cfg"]["criterion"].get("wer_kenlm_model"):
        search = "with an n-gram language model, which is not part of this folder"
    lines = [f"Of the original, on its run's validation data, {search}.", ""]
    for split, entry in run.validations.items():
        figures = ", ".join(f"{rate} {value:.2f}%" for rate, value in error_rates(entry).items())
        lines.append(f"- {_escaped(Path(split).name)}: {figures}; {describe_seen(entry, state)}")
    return lines
