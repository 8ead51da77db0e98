"""An alphabet as transformers' tokenizers read it: a vocab.json, or a tokenizer.json.

transformers' CTC blank is the tokenizer's padding token.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from w2v_plugin.text.vocabulary import UNKNOWN, Vocabulary, written


class AlphabetFile(NamedTuple):
    content: str
    tokens: list[str]  # of each output
    settings: dict[str, Any]  # for tokenizer_config.json


def alphabet_file(vocabulary: Vocabulary, name: str) -> AlphabetFile:
    """Returns the file of this name. Word pieces keep their own tokenizer.json."""
    if name != "tokenizer.json":
        content, tokens = json_text(numbered_tokens(vocabulary)), _tokens(vocabulary)
        kind = {"tokenizer_class": "Wav2Vec2CTCTokenizer", "word_delimiter_token": "|"}
    else:
        content, tokens = (_own_tokenizer if vocabulary.tokenizer else _fused)(vocabulary)
        kind = {"tokenizer_class": "ParakeetTokenizer"}
    settings = {
        **kind,
        "pad_token": tokens[vocabulary.blank],
        "unk_token": UNKNOWN,
        "bos_token": "<s>" if "<s>" in tokens else None,
        "eos_token": "</s>" if "</s>" in tokens else None,
        "clean_up_tokenization_spaces": False,
    }
    return AlphabetFile(content, tokens, settings)


def numbered_tokens(vocabulary: Vocabulary) -> dict[str, int]:
    """Returns the content of vocab.json."""
    return {token: index for index, token in enumerate(_tokens(vocabulary))}


def json_text(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def _tokens(vocabulary: Vocabulary, space: str = "|") -> list[str]:
    """Returns each output's token. A space alone becomes `space`, unless that is a token too.

    The blank is <pad>, so the blank and fairseq's <pad> trade names. transformers joins tokens with
    nothing between them, so a piece carries its own space.
    """
    blank = vocabulary.symbols[vocabulary.blank]
    swap = {"<pad>": blank, blank: "<pad>"}
    tokens = [
        written(x, vocabulary.post_process) if vocabulary.is_spoken(index) else swap.get(x, x)
        for index, x in enumerate(vocabulary.symbols)
    ]
    return tokens if space in tokens else [space if token == " " else token for token in tokens]


def _fused(vocabulary: Vocabulary) -> tuple[str, list[str]]:
    """Returns a tokenizer that joins tokens with nothing between them, and its tokens."""
    tokens = _tokens(vocabulary, " ")
    numbered = {token: index for index, token in enumerate(tokens)}
    content = {
        "version": "1.0",
        "added_tokens": [],
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": numbered, "merges": [], "unk_token": UNKNOWN},
    }
    return json_text(content), tokens


def _own_tokenizer(vocabulary: Vocabulary) -> tuple[str, list[str]]:
    """Returns the pieces' tokenizer and its tokens. It gains any last outputs that it lacks."""
    assert vocabulary.tokenizer
    tokenizer = Tokenizer.from_str(vocabulary.tokenizer)
    added = tokenizer.add_special_tokens(list(vocabulary.symbols[tokenizer.get_vocab_size() :]))
    tokens = [tokenizer.id_to_token(n) or x for n, x in enumerate(vocabulary.symbols)]
    return tokenizer.to_str() if added else vocabulary.tokenizer, tokens
