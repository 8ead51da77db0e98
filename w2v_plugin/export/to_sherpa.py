"""Adds to an ONNX folder what sherpa-onnx needs to give our greedy text.

sherpa-onnx has one CTC loader that takes samples, Omnilingual's. It always scales a clip to unit
variance, which changes what a model hears, and it prints every space and control token. Its loader
for Moonshine leaves the samples alone, and chains graphs of our choice. So there `model.onnx` is
the preprocessor, the encoder is the greedy search and spells the whole text, and the decoder hands
that out a character at a time.

`tokens.txt` begins with the model's outputs, so Omnilingual's loader, which has time stamps, reads
the folder too. The characters that are no output come after them.
"""

from __future__ import annotations

import importlib.util
import re
from pathlib import Path

import numpy as np
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from w2v_plugin.checkpoints import Checkpoint
from w2v_plugin.checkpoints.onnx_folder import GRAPH
from w2v_plugin.errors import InputError
from w2v_plugin.search.pieces import LOOSE_BYTES, symbol_texts
from w2v_plugin.text.vocabulary import SPACED, Vocabulary, written

TOKENS, SEARCH, SPELLER = "tokens.txt", "search.onnx", "speller.onnx"

_RATE = 16000  # it resamples all audio to this
_SPACE = "\u2581"  # which it reads as a space at the start of a token, and only there
_END = 2  # the number that ends Moonshine's text
_ROOM = 8  # Moonshine's text also ends at 0.144 tokens for each step of the encoder's output
# Tokens whose highest byte is 0xC6, as with Hausa's ƙ, are taken for byte-level BPE and garbled.
_HIGH_BYTES = "\ufffd"

# `table` has a row of token numbers for each output, filled up with -1. A space is kept if it is
# the first after a character, and then dropped again if it ends the text.
_SEARCH = """
search (float[1, frames, {outputs}] logits, int32[1] length) => (float[1, steps] text)
<int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] last = {{-1}}, int64[1] none = {{-1}},
 int64[1] space = {{{space}}}, int64[1] end = {{{end}}}, int64[1] room = {{{room}}}>
{{
    rows = Squeeze(logits, zero)
    best = ArgMax<axis = 1, keepdims = 0>(rows)
    delayed = Concat<axis = 0>(none, best)
    before = Slice(delayed, zero, last)
    repeats = Equal(best, before)
    starts = Not(repeats)
    labels = Compress(best, starts)
    spellings = Gather(table, labels)
    filled = Reshape(spellings, last)
    real = Greater(filled, none)
    spelt = Compress(filled, real)

    spaced = Concat<axis = 0>(space, spelt)
    left = Slice(spaced, zero, last)
    is_space = Equal(spelt, space)
    follows_space = Equal(left, space)
    doubled = And(is_space, follows_space)
    single = Not(doubled)
    tidy = Compress(spelt, single)

    count = Shape(tidy)
    final = Slice(tidy, last, count)
    trails = Equal(final, space)
    ending = Where(trails, end, final)
    body = Slice(tidy, zero, last)
    spare = Mul(count, room)
    padding = Add(spare, room)
    ends = Expand(end, padding)
    whole = Concat<axis = 0>(body, ending, ends)
    batch = Unsqueeze(whole, zero)
    text = Cast<to = 1>(batch)
}}
"""
_SPELLER = """
speller (int32[1, 1] previous, float[1, steps] text, int32[1] step)
    => (float[1, 1, {tokens}] scores)
<int32 one = {{1}}, float tokens = {{{tokens}.0}}, float[2] off_on = {{0.0, 1.0}}>
{{
    place = Sub(step, one)
    token = Gather<axis = 1>(text, place)
    scores = OneHot(token, tokens, off_on)
}}
"""


def require_library() -> None:
    if importlib.util.find_spec("sherpa_onnx") is None:
        raise InputError(
            "the export is checked with sherpa-onnx, which is not installed. "
            "Install it: uv pip install sherpa-onnx"
        )


def refuse_unfit(checkpoint: Checkpoint, vocabulary: Vocabulary, source: str | Path) -> None:
    """Raises if sherpa-onnx would not give this model's text."""
    has_bytes = any(len(token) > 1 for spelling in _spellings(vocabulary) for token in spelling)
    every_byte = "".join(map("<0x{:02X}>".format, range(256)))
    reason = None
    if checkpoint.sample_rate != _RATE:
        reason = f"gives a model {_RATE} Hz, and this one takes {checkpoint.sample_rate} Hz"
    elif any(_SPACE in written(x, vocabulary.post_process) for x in vocabulary.symbols):
        reason = f"writes {_SPACE} as a space, and in this alphabet it is a letter"
    elif has_bytes and every_byte not in "".join(vocabulary.symbols):
        reason = "joins byte pieces such as <0xC5> only if the alphabet has all 256, in order"
    if reason:
        raise InputError(f"{source}: sherpa-onnx {reason}. Use --to onnx.")


def write(vocabulary: Vocabulary, folder: Path) -> None:
    """Writes the tokens and the two small graphs, beside a `model.onnx` that takes audio."""
    import onnx

    spellings = _spellings(vocabulary)
    tokens = _output_tokens(vocabulary)
    tokens += [_HIGH_BYTES] * max(1, _END + 1 - len(tokens))
    numbers = {token: number for number, token in enumerate(tokens) if number != _END}
    for token in sorted({_SPACE}.union(*spellings) - numbers.keys()):
        numbers[token] = len(tokens)
        tokens.append(token)
    lines = (f"{token} {number}\n" for number, token in enumerate(tokens))
    (folder / TOKENS).write_text("".join(lines), encoding="utf-8")

    table = np.full((len(vocabulary), max(1, *map(len, spellings))), -1, np.int64)
    for row, spelling in zip(table, spellings, strict=True):
        row[: len(spelling)] = [numbers[token] for token in spelling]
    sizes = {"outputs": len(table), "tokens": len(tokens), "space": numbers[_SPACE]}
    search, speller = (
        onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["": 17]>' + text.format(**sizes, end=_END, room=_ROOM)
        )
        for text in (_SEARCH, _SPELLER)
    )
    search.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(search, folder / SEARCH)
    onnx.save(speller, folder / SPELLER)


def check(folder: Path, vocabulary: Vocabulary, probe: Tensor, logits: Tensor) -> None:
    """Raises unless sherpa-onnx loads the folder, and gives the probe the text of these logits.

    It has an ONNX Runtime of its own, whose rounding may tip a few frames of noise over.
    """
    from sherpa_onnx import OfflineRecognizer

    files = (str(folder / name) for name in (GRAPH, SEARCH, SPELLER, SPELLER, TOKENS))
    try:
        recognizer = OfflineRecognizer.from_moonshine(*files)
    except RuntimeError as error:
        raise InputError(
            f"nothing was written, because sherpa-onnx cannot load it ({error}). "
            "Upgrade it: uv pip install --upgrade sherpa-onnx"
        ) from None
    stream = recognizer.create_stream()
    stream.accept_waveform(_RATE, probe.numpy())
    recognizer.decode_stream(stream)
    ours = vocabulary.text(logits.argmax(-1).unique_consecutive().tolist()).replace("\ufffd", "")
    allowed = len(ours) // 4 + max(map(len, _spellings(vocabulary)))
    if Levenshtein.distance(stream.result.text, ours) > allowed:
        raise InputError(
            "nothing was written, because sherpa-onnx gives another text than ours. "
            "Please report this, with the output of `w2v doctor`."
        )


def has_time_stamps(vocabulary: Vocabulary) -> bool:
    """Whether Omnilingual's loader can spell the alphabet: no token has a space but at its head."""
    return not any(_SPACE in token[1:] for token in _output_tokens(vocabulary))


def _spellings(vocabulary: Vocabulary) -> list[list[str]]:
    """Returns each output's share of the text, as characters, or as a byte that is none."""
    return [
        [symbol] if LOOSE_BYTES.fullmatch(text) else list(re.sub(r"\s", _SPACE, text))
        for symbol, text in zip(vocabulary.symbols, symbol_texts(vocabulary), strict=True)
    ]


def _output_tokens(vocabulary: Vocabulary) -> list[str]:
    """Returns each output's token for Omnilingual's loader, whose blank is <blk>."""

    def token(number: int, symbol: str) -> str:
        if number == vocabulary.blank:
            return "<blk>"
        if vocabulary.is_spoken(number):
            symbol = written(symbol, vocabulary.post_process)
            symbol = " " + symbol[:-1] if vocabulary.post_process in SPACED else symbol
        return re.sub(r"\s", _SPACE, symbol) or "</s>"  # which it leaves out

    return [token(number, symbol) for number, symbol in enumerate(vocabulary.symbols)]
