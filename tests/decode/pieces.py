"""Word pieces like Granite's: with capitals, punctuation, digits, bytes and a control token."""

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers

from w2v_plugin.text.vocabulary import piece_vocabulary

_MERGES = ["▁ a", "▁ A", "▁ c", "▁ C", "▁ b", "▁c a", "▁C a", "b a", "▁ca b", "▁cab ba", "▁ д"]
_SINGLE = ["<unk>", "<|nospeech|>", "<0xC5>", "<0x99>", "<0xA1>", "▁", *"abcABC,.-'дé7٧"]
SYMBOLS = [*_SINGLE, *(merge.replace(" ", "") for merge in _MERGES)]
TOKENIZER = Tokenizer(
    models.BPE(
        {symbol: index for index, symbol in enumerate(SYMBOLS)},
        [tuple(merge.split()) for merge in _MERGES],
        unk_token="<unk>",
        byte_fallback=True,
    )
)
TOKENIZER.normalizer = normalizers.Sequence(
    [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
)
TOKENIZER.decoder = decoders.Sequence(
    [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
)
TOKENIZER.add_special_tokens(SYMBOLS[:2])
CASED = piece_vocabulary(TOKENIZER.to_str(), len(SYMBOLS), 0)


def hear(sketch, vocabulary=CASED):
    """Log-probabilities from a sketch: `_` is a blank, and `x/y` a frame of 60% x and 40% y."""
    chances = np.full((len(sketch.split()), len(vocabulary)), 1e-9, np.float32)
    for row, frame in zip(chances, sketch.split(), strict=True):
        ids = [0 if symbol == "_" else vocabulary.ids[symbol] for symbol in frame.split("/")]
        row[ids] = [0.6, 0.4] if len(ids) == 2 else 1
    return np.log(chances)


def decoded(path):
    """The text of a symbol for each frame, by the tokenizers library."""
    labels = [int(x) for x, before in zip(path, [-1, *path], strict=False) if x != before]
    return " ".join(TOKENIZER.decode(labels).split())
