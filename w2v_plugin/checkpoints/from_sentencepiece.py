"""Reads a SentencePiece model, and translates it to a tokenizer.json that cuts text alike."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from w2v_plugin.errors import InputError


def read_sentencepiece(content: bytes, where: object) -> Any:
    """Returns the `ModelProto` in the content of a .model file."""
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    try:
        SentencePieceProcessor().LoadFromSerializedProto(content)  # checks more than protobuf does
    except Exception:  # its kind differs between versions
        raise InputError(
            f"{where}: this is no SentencePiece model, or it is damaged. "
            "Fetch it again; in a git clone, run `git lfs pull`."
        ) from None
    return sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]


def to_tokenizer(model: Any, where: object) -> Tokenizer:
    """Returns a tokenizer with the pieces and ids of a BPE or unigram `ModelProto`."""
    trained, spec = model.trainer_spec, model.normalizer_spec
    for name, is_set in {
        "a model_type other than bpe or unigram": trained.model_type
        not in (trained.BPE, trained.UNIGRAM),
        "treat_whitespace_as_suffix=true": trained.treat_whitespace_as_suffix,
        "escape_whitespaces=false": not spec.escape_whitespaces,
    }.items():
        if is_set:
            raise InputError(
                f"{where}: a tokenizer with {name} is not supported. Use a model whose word pieces "
                "mark the start of a word."
            )
    ids = {x.piece: index for index, x in enumerate(model.pieces)}
    scores: dict[int, dict[str, float]] = defaultdict(dict)  # by kind of piece
    for piece in model.pieces:
        scores[piece.type][piece.piece] = piece.score
    kinds = model.SentencePiece
    (unknown,), whole = scores[kinds.UNKNOWN], scores[kinds.USER_DEFINED]  # these are never cut
    if trained.model_type == trained.UNIGRAM:
        scored = [(x.piece, x.score) for x in model.pieces]
        tokenizer = Tokenizer(models.Unigram(scored, ids[unknown], trained.byte_fallback))
    else:
        bpe = models.BPE(
            ids,
            _merges(scores[kinds.NORMAL]),
            unk_token=unknown,
            fuse_unk=True,
            byte_fallback=trained.byte_fallback,
            ignore_merges=bool(whole),
        )
        tokenizer = Tokenizer(bpe)

    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps += normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")
    tokenizer.normalizer = normalizers.Sequence(steps)

    prefix = "always" if spec.add_dummy_prefix else "never"
    cuts: list[Any] = [pre_tokenizers.Metaspace("\u2581", prefix, trained.split_by_whitespace)]
    if whole:
        pattern = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        cuts.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(cuts)
    spaces = decoders.Metaspace("\u2581", prefix)
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), spaces])
    return tokenizer


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """Returns BPE's merges in order. SentencePiece joins the pair that makes the best piece."""
    best_first = sorted(scores, key=scores.__getitem__, reverse=True)
    pairs = ((piece[:n], piece[n:]) for piece in best_first for n in range(len(piece) - 1, 0, -1))
    return [(left, right) for left, right in pairs if left in scores and right in scores]
