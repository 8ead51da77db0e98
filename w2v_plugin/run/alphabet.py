"""Decides what a run's outputs are: the dictionary's symbols, or word pieces of their text."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from w2v_plugin.checkpoints import Checkpoint
from w2v_plugin.checkpoints.native import HEADER, parse_header
from w2v_plugin.corpus.selection import Reason, left_out
from w2v_plugin.corpus.split import AnySplit, Split, join
from w2v_plugin.errors import MAX_SYMBOLS, InputError
from w2v_plugin.run.resume import StartingPoint
from w2v_plugin.text.pieces import OWN, Transcripts, choose_pieces, crowded_share
from w2v_plugin.text.vocabulary import Vocabulary, choose_post_process

logger = logging.getLogger(__name__)

_MOST_CLIPS = 5000  # that pieces are chosen on
_MANY_CLIPS = 0.05  # that do not fit, which bad transcripts alone seldom cause


def checked_pieces(wanted: Any) -> str | int | None:
    """Returns the value of `task.pieces`, if it is one."""
    if wanted in (None, OWN) or (type(wanted) is int and 0 <= wanted <= MAX_SYMBOLS):
        return wanted
    raise InputError(
        f"task.pieces={wanted} must be {OWN} for the model's word pieces, a number of pieces to "
        f"learn (up to {MAX_SYMBOLS:,}), or 0 for the dictionary's symbols."
    )


def holds_pieces(state: Mapping[str, Any], where: object) -> bool:
    """Returns whether the content of a checkpoint file has a model of word pieces."""
    vocabulary = parse_header(state[HEADER], where).vocabulary if HEADER in state else None
    return bool(vocabulary and vocabulary.tokenizer)


def standing_choice(start: StartingPoint, wanted: str | int | None) -> tuple[bool, Any]:
    """Returns whether the run keeps the alphabet of one before it, and the `task.pieces` of it."""
    if (last := start.saved or start.previous) is None:
        return False, wanted
    then = last.config["task"].get("pieces")
    if wanted in (None, OWN, then) or (wanted == 0 and not holds_pieces(last.content, last.path)):
        return True, then
    if start.saved:
        was = "unset" if then is None else then
        raise InputError(
            f"{last.path} is from a run in which task.pieces was {was}, and now it is {wanted}. To "
            "resume that run, leave it out. For a new one, choose another checkpoint.save_dir."
        )
    return False, wanted


def choose_alphabet(
    model: Checkpoint,
    dictionary: Vocabulary,
    kind: str,
    train: Callable[[], Sequence[Split]],
    wanted: str | int | None,
    keeps: bool,
) -> Vocabulary:
    """Returns the outputs for this model and these labels. `train` reads the training splits.

    `wanted` is `task.pieces`, and `keeps` comes from `standing_choice`.
    """
    has_pieces = bool(model.vocabulary and model.vocabulary.tokenizer)
    are_letters = choose_post_process(dictionary.symbols, kind=kind) == "letter"
    if wanted and not are_letters:
        raise InputError(
            f"task.pieces={wanted} makes word pieces from letters, and the symbols of "
            f"dict.{kind}.txt are other units. Leave it out, or choose letters with task.labels."
        )
    if wanted == OWN and not has_pieces:
        raise InputError(
            f"task.pieces={OWN}, but the model has no word pieces. Leave it out, or give a number "
            "of pieces to learn."
        )
    if keeps:
        wanted = OWN if has_pieces else 0
    is_slow = model.architecture.needs_pieces
    if are_letters and (has_pieces or is_slow if wanted is None else wanted):
        clips = _sample(model, join(train()))
        pieces, reason = choose_pieces(model.vocabulary, dictionary, clips, wanted)
        logger.info(reason)
        if wanted == OWN and (share := crowded_share(pieces, dictionary, clips)) > _MANY_CLIPS:
            logger.warning(
                f"The model's word pieces crowd the frames of {share:.0%} of clips. To learn N new "
                "ones from this text, start a run or a round with task.pieces=N, such as 1024."
            )
        return pieces
    if is_slow:
        _warn_if_crowded(model, join(train()), kind)
    return dictionary


def _sample(model: Checkpoint, split: AnySplit) -> Transcripts:
    rows = np.random.default_rng(0).permutation(len(split))[:_MOST_CLIPS]
    frames = model.architecture.frames(split.samples[rows])
    return Transcripts([split.symbols(row) for row in rows.tolist()], frames)


def _warn_if_crowded(model: Checkpoint, split: AnySplit, kind: str) -> None:
    sizes = model.architecture
    crowded = len(left_out(split, sizes, None, None).get(Reason.IMPOSSIBLE, ()))
    if crowded > _MANY_CLIPS * len(split):
        logger.warning(
            f"The .{kind} labels of {crowded:,} of {len(split):,} clips do not fit this model's "
            f"{model.sample_rate / sizes.hop:g} frames a second. Take a model with more frames, "
            "such as wav2vec 2.0, or train from letters, which become word pieces unless "
            "task.pieces is 0."
        )
