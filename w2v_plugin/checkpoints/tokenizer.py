"""The alphabet of a transformers model, from its tokenizer's files."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from w2v_plugin.checkpoints.blank import find_blank, named_blank
from w2v_plugin.checkpoints.checkpoint import Checkpoint, output_size
from w2v_plugin.checkpoints.folders import Folder, read_json
from w2v_plugin.checkpoints.pickles import fields
from w2v_plugin.encoders.families import renames_of
from w2v_plugin.encoders.settings import Settings
from w2v_plugin.errors import InputError
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, UNKNOWN, Vocabulary, choose_post_process

logger = logging.getLogger(__name__)

_SPECIAL_TOKENS = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "pad_token": "<pad>",
    "word_delimiter_token": "|",
}


def read_tokenizer(folder: Folder) -> dict[str, Any]:
    return read_json(folder("special_tokens_map.json")) | read_json(folder("tokenizer_config.json"))


def special_tokens(tokenizer: dict[str, Any]) -> dict[str, Any]:
    """What the tokenizer has for each of our special symbols."""
    tokens = {ours: tokenizer.get(key, ours) for key, ours in _SPECIAL_TOKENS.items()}
    return {ours: x.get("content") if isinstance(x, dict) else x for ours, x in tokens.items()}


def read_alphabet(
    folder: Folder, config: Settings, model: Checkpoint, wanted: str | int | None, where: object
) -> Vocabulary | None:
    """`wanted` is the user's choice of the blank."""
    outputs, renames = output_size(model.weights), renames_of(model.architecture)
    if not outputs or (path := folder(renames.alphabet_file)) is None:
        return None
    tokenizer = read_tokenizer(folder)
    if model.language:
        tokenizer["target_lang"] = model.language
    if path.name == "tokenizer.json":
        tokenizer["word_delimiter_token"] = " "
    tokens, special = _tokens(folder, path, tokenizer, outputs), special_tokens(tokenizer)

    phones = "Phoneme" in str(tokenizer.get("tokenizer_class"))
    renamed = {token: ours for ours, token in special.items() if isinstance(token, str)}
    if path.name == "tokenizer.json":  # its padding may be its blank, <s>, beside a <pad>
        renamed = {token: ours for token, ours in renamed.items() if token not in FAIRSEQ_SPECIALS}
    if "|" in tokens and "|" not in renamed and not phones:
        logger.warning("%s: its letter | is shown as ¦, as | separates words here.", where)
        renamed["|"] = "¦"
    if tokenizer.get("do_lower_case"):
        renamed = {**{token: token.lower() for token in tokens}, **renamed}
    symbols = [renamed.get(token, token) for token in tokens]

    if wanted is None and renames.names_its_blank:
        if (blank := config.get("blank_token_id", 0)) not in range(outputs):
            raise config.wrong("blank_token_id", f"one of the {outputs} outputs")
    elif wanted is None:
        blank = find_blank(model, tokens, _candidates(symbols, config, where), where)
    else:
        blank = named_blank(wanted, tokens, where)
    if symbols[blank] not in ("<s>", "<pad>"):
        symbols[blank] = "<s>" if "<pad>" in symbols else "<pad>"
    symbols, post_process = _with_marks(symbols)
    post_process = choose_post_process(symbols, "none" if phones else post_process)
    return Vocabulary(tuple(symbols), blank, post_process)


def _candidates(symbols: list[str], config: Settings, where: object) -> list[int]:
    """transformers decodes with the tokenizer's padding, and trains with the config's."""
    stated = config.get("pad_token_id", 0)
    padding = symbols.index("<pad>") if "<pad>" in symbols else stated
    if not 0 <= padding < len(symbols):
        raise config.wrong("pad_token_id", f"one of the {len(symbols)} outputs")
    if padding != stated:
        logger.warning(
            "%s: the tokenizer's blank is %d and config.json's is %d.", where, padding, stated
        )
    others = (n for n in (0, stated) if 0 <= n < len(symbols) and symbols[n] in FAIRSEQ_SPECIALS)
    return [padding, *(n for n in others if symbols[n] != UNKNOWN)]


def _with_marks(symbols: list[str]) -> tuple[list[str], str | None]:
    """Undoes an export, in which phones and pieces carry their spaces in place of their marks."""
    spoken = [s for s in symbols if s not in (*FAIRSEQ_SPECIALS, "|", " ")]

    def each(change: dict[str, str], rest: Callable[[str], str]) -> list[str]:
        return [change.get(s, s if s in FAIRSEQ_SPECIALS else rest(s)) for s in symbols]

    if spoken and all(s.endswith(" ") for s in spoken):
        return each({"|": "<SIL>"}, str.rstrip), "silence" if "|" in symbols else "none"
    if any(s.endswith(" ") for s in spoken):
        if "|" in symbols:  # only this kind has a mark that stands alone
            return each({"|": "_EOW"}, lambda s: s.replace(" ", "_EOW")), "_EOW"
        return each({}, lambda s: s[:-1] if s.endswith(" ") else s + "@@"), "subword_nmt"
    if any(s.startswith(" ") for s in spoken):
        return each({"|": "\u2581"}, lambda s: s.replace(" ", "\u2581")), "sentencepiece"
    return [s.replace(" ", "|") for s in symbols], None


def _tokens(folder: Folder, path: Path, tokenizer: dict[str, Any], outputs: int) -> list[str]:
    """The token of each output. Tokenizers often list a few more than the model has."""
    listed = read_json(path)
    if path.name == "tokenizer.json":
        listed = _whole_vocabulary(listed)
    elif isinstance(nested := listed.get(str(tokenizer.get("target_lang"))), dict):
        listed = nested
    added = read_json(folder("added_tokens.json"))
    if not listed or not all(type(index) is int for index in (*listed.values(), *added.values())):
        raise InputError(
            f"{path}: it must map each token to a number. If it has an alphabet for each "
            "language, set target_lang in tokenizer_config.json, or choose one with model.language "
            "or --language."
        )
    tokens = {
        int(index): str(fields(entry).get("content"))
        for index, entry in fields(tokenizer.get("added_tokens_decoder")).items()
        if index.isdecimal()
    }
    tokens.update({index: token for token, index in (*added.items(), *listed.items())})
    unnamed = sum(index not in tokens for index in range(outputs))
    if unnamed or len(listed) > outputs:
        logger.warning(
            "%s lists %d tokens for a model with %d outputs. Check that it belongs to this model.",
            *(path, len(listed), outputs),
        )
    return [tokens.get(index, f"<unused{index}>") for index in range(outputs)]


def _whole_vocabulary(saved: dict[str, Any]) -> dict[str, Any]:
    """In the tokenizers library's file, a unigram model lists its pieces with their scores."""
    listed = fields(saved.get("model")).get("vocab")
    try:
        if isinstance(listed, list):
            listed = {piece: index for index, (piece, _) in enumerate(listed)}
        return {**{x["content"]: x["id"] for x in saved.get("added_tokens", [])}, **fields(listed)}
    except (LookupError, TypeError, ValueError):
        return {}
