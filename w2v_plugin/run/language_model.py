"""Ends a run with a language model of its training text, which is kept if it helps."""

from __future__ import annotations

import logging
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from w2v_plugin.backends import open_backend
from w2v_plugin.checkpoints import require_vocabulary
from w2v_plugin.checkpoints.kept_lm import KeptLm, lm_files
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.corpus.split import Split
from w2v_plugin.decode.recognizer import Recognizer
from w2v_plugin.decode.tuning import Tuning, rows_left_out_of_tuning, tune
from w2v_plugin.errors import counted
from w2v_plugin.run.save_dir import SaveDir, copy_checkpoint, read_run
from w2v_plugin.search import SearchOptions
from w2v_plugin.search.kneser_ney import build_lm, numbered
from w2v_plugin.text.vocabulary import join_symbols
from w2v_plugin.train.step import Step

logger = logging.getLogger("w2v_plugin")

_ORDER = 3
_AUDIO_A_SECOND = 8.0  # seconds of validation audio to tune on, for each second of time
_LEAST_AUDIO, _MOST_AUDIO = 30.0, 600.0


def add_language_model(
    folder: SaveDir, step: Step, train: Sequence[Split], valid: Split, seconds: float
) -> None:
    """Builds a model and tunes it for the best checkpoint in about so many seconds, once.

    The checkpoint is whole without it, so a failure is only a warning.
    """
    state, (record, arpa) = read_run(folder.best).state, lm_files(folder.path, folder.suffix)
    try:
        kept = KeptLm.read(record) if record.exists() else None
        if not kept or (kept.run, kept.update) != (state.run, state.num_updates):
            with tempfile.TemporaryDirectory() as scratch:
                built = Path(scratch, arpa.name)
                tuning = _build_and_tune(folder.best, built, step, train, valid, seconds)
                if helped := _helps(tuning):
                    copy_checkpoint(built, arpa)
            weight, word, new_word = tuning.search.weights
            kept = KeptLm(state.run, state.num_updates, helped, weight, word, valid.name, new_word)
            kept.write(record)
            logger.info(f"language model: {_describe(tuning, valid.name)}")
    except Exception as error:  # a full device too
        logger.warning(f"no language model was made: {error}")
        return
    if kept.helped:
        logger.info(f"language model: `w2v transcribe` and `evaluate` will use {arpa}")
    else:
        arpa.unlink(missing_ok=True)
        logger.info("language model: it did not help, and is not kept")


def _build_and_tune(
    checkpoint: Path, arpa: Path, step: Step, train: Sequence[Split], valid: Split, seconds: float
) -> Tuning:
    deadline, vocabulary = time.monotonic() + seconds, step.objective.task.vocabulary
    texts = (
        vocabulary.text(split.labels(row).tolist())  # in the pieces' letter case
        if split.speller
        else join_symbols(split.symbols(row), vocabulary.post_process)
        for split in train
        for row in range(len(split))
    )
    build_lm(numbered(texts, "the training text"), _ORDER, arpa)
    # XLA would compile for the shapes of a few clips.
    backend = open_backend("cpu") if step.backend.compiles_shapes else step.backend
    # An installation's first search compiles, which would leave a short run no time to tune.
    began, search = time.monotonic(), SearchOptions(arpa).search(vocabulary)
    assert search is not None
    search.text(np.zeros((1, len(vocabulary))))
    deadline += time.monotonic() - began
    half = step.settings.dtype in backend.native_types()
    require_vocabulary(model := load_checkpoint(checkpoint), checkpoint)
    recognizer = Recognizer(model, [backend], half, search)
    seen = step.objective.criterion.scorer.overlaps[valid.name].rows
    left_out = rows_left_out_of_tuning(valid, seen, prompts=True)
    rows = np.random.default_rng(0).permutation(sorted({*range(len(valid))} - left_out))
    audio = np.clip(_AUDIO_A_SECOND * seconds, _LEAST_AUDIO, _MOST_AUDIO) * valid.sample_rate
    beyond = rows[valid.samples[rows].cumsum().searchsorted(audio) + 1 :]
    return tune(recognizer, valid, None, {*left_out, *beyond.tolist()}, deadline)


def _helps(tuning: Tuning) -> bool:
    (words, characters), (greedy_words, greedy_characters) = tuning.errors, tuning.greedy_errors
    return words.count < greedy_words.count and characters.count <= greedy_characters.count


def _describe(tuning: Tuning, split: str) -> str:
    changes = (
        f"{name} {old.percent:.1f}% to {new.percent:.1f}%"
        for name, old, new in zip(("WER", "CER"), tuning.greedy_errors, tuning.errors, strict=True)
    )
    return f"tuned on {counted(tuning.clips, 'clip')} of {split}, it takes {' and '.join(changes)}"
