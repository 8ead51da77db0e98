"""How strongly a model disbelieves a label, for each kind of alphabet."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.decode.ngrams import LETTERS, hear
from w2v_plugin.decode import suspect_labels
from w2v_plugin.decode.suspect_labels import label_mismatch
from w2v_plugin.search.spelling import Alphabet
from w2v_plugin.text.vocabulary import Vocabulary

PIECES = Vocabulary(("<s>", "▁un", "do", "▁und", "o"), post_process="sentencepiece")
PHONES = Vocabulary(("<s>", "|", "sh", "ih", "p"), post_process="none")


@pytest.mark.parametrize(
    ("vocabulary", "frames", "text", "symbols", "expected"),
    [
        (LETTERS, "a b | c", "AB C", "A B | C |", 0),
        (LETTERS, "a b | c |", "ab c", "ab c", 0),
        (LETTERS, "a bc", "ac", "a c", math.log(0.6 / 0.4) / 2),
        (LETTERS, "a b", "abc", "a b c |", math.inf),
        (PIECES, "a b", "undo", "▁un do", 0),
        (PIECES, "a b", "undo", "▁und o", 12),
        (PHONES, "a | b c |", "sh ih p", "sh ih p", 0),
        (PHONES, "a | b c |", "sh ih p", "sh | ih p |", 0),
    ],
)
def test_doubt(vocabulary, frames, text, symbols, expected):
    log_probs = hear(frames, Vocabulary(("<s>", *"abcd")) if vocabulary is PIECES else LETTERS)
    found = label_mismatch(log_probs, text, symbols.split(), Alphabet(vocabulary))
    assert found == pytest.approx(expected, abs=1e-3)


SYLLABLES = Vocabulary(("<s>", *"abcdefgh"), post_process="none")


def speech(count):
    """Labels, and unsure log-probabilities that have each of them and then a blank."""
    draw = np.random.default_rng(0)
    labels = draw.integers(1, 9, count)
    path = np.stack([labels, 0 * labels], 1).ravel()
    scores = torch.tensor(draw.normal(size=(len(path), 9)) + 8 * np.eye(9)[path])
    return labels.tolist(), scores.log_softmax(1).clamp(min=-12)


def doubt_of(log_probs, labels):
    symbols = [SYLLABLES.symbols[n] for n in labels]
    return label_mismatch(
        log_probs.float().numpy(), " ".join(symbols), symbols, Alphabet(SYLLABLES)
    )


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: [1 if n % 9 == 0 else label for n, label in enumerate(x)],
        lambda x: x[:300] + x[500:],
        lambda x: x[:400] + x[:200][::-1] + x[400:],
        lambda x: x[::-1],
        lambda x: x + x[:600],
        lambda x: x * 3,
    ],
    ids=["wrong letters", "a lost part", "an added part", "another text", "tight", "too long"],
)
def test_a_long_clip_gets_torchs_value_without_its_table(monkeypatch, spoil):
    heard, log_probs = speech(900)
    labels = spoil(heard)
    ours, theirs = (
        float(F.ctc_loss(log_probs, torch.tensor(x), [1800], [len(x)], reduction="sum"))
        for x in (labels, heard)
    )
    monkeypatch.setattr(suspect_labels, "_LARGEST_TABLE", 100_000)
    monkeypatch.delattr(F, "ctc_loss")
    expected = (ours - theirs) / max(len(labels), len(heard))
    assert doubt_of(log_probs, labels) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_no_table_grows_with_frames_times_labels(monkeypatch):
    """Torch's would take 256 MB here, and tracemalloc does not see it, so its size is asked."""
    labels, log_probs = speech(4000)
    real = F.ctc_loss

    def small_only(scores, target, *rest):
        assert 8 * len(scores) * target.numel() < 200e6
        return real(scores, target, *rest)

    monkeypatch.setattr(F, "ctc_loss", small_only)
    tracemalloc.start()
    try:
        found, peak = doubt_of(log_probs, labels), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found == pytest.approx(0, abs=1e-3) and peak < 20e6
