"""The translated tokenizer, against sentencepiece itself."""

import io
import random

import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from w2v_plugin.checkpoints.from_sentencepiece import read_sentencepiece, to_tokenizer
from w2v_plugin.errors import InputError

_RANDOM = random.Random(0)
WORDS = ["".join(_RANDOM.choices("abcdefřžAB'", k=_RANDOM.randint(1, 8))) for _ in range(300)]
TEXTS = [" ".join(_RANDOM.choices(WORDS, k=5)) for _ in range(400)]
ODD = ["  ab   cd ", "a日本b c", "ﬁ ａ r\u030c", "a[x]b [x] [x]c", "ab\tcd", ""]


def trained(**options):
    usual = {"vocab_size": 400, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    file = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:200]), model_writer=file, **usual, **options
    )
    return file.getvalue()


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize(
    "options",
    [
        {"normalization_rule_name": "nmt_nfkc_cf", "bos_id": -1, "eos_id": -1},  # NeMo's
        {"byte_fallback": True, "user_defined_symbols": ["[x]"]},
        {"split_by_whitespace": False, "add_dummy_prefix": False},
    ],
)
def test_it_cuts_text_as_sentencepiece_does(kind, options):
    content = trained(model_type=kind, **options)
    ours = to_tokenizer(read_sentencepiece(content, "file"), "file")
    theirs = SentencePieceProcessor(model_proto=content)
    for text in *TEXTS, *ODD:
        ids = theirs.encode(text)
        assert ours.encode(text).ids == ids, text
        assert theirs.unk_id() in ids or ours.decode(ids) == theirs.decode(ids)


@pytest.mark.parametrize("options", [{"model_type": "word"}, {"treat_whitespace_as_suffix": True}])
def test_other_kinds_are_refused_by_name(options):
    with pytest.raises(InputError, match=f"file: a tokenizer with .*{next(iter(options))}"):
        to_tokenizer(read_sentencepiece(trained(**options), "file"), "file")
