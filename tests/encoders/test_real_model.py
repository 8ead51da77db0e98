"""Published models, each a download of 1 to 2.5 GB."""

import numpy as np
import pytest

from benchmarks.conformers import MODELS
from benchmarks.encoders import BERT
from benchmarks.workers import hidden_states, log_probs
from tests.encoders.test_numbers import clip_rows
from tests.support import speak


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_hidden_states_equal_transformers(where, request):
    if where == "cuda":
        request.getfixturevalue("cuda")
    found = hidden_states.gaps(BERT, clip_rows()[1][:2], where)["gaps"]
    assert found["w2v_plugin, fp32"][1] < 2e-3
    assert 0 < found["w2v_plugin, bf16"][0] < 1.5 * found["transformers, bf16"][0]


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", "cuda"])
@pytest.mark.parametrize("model", MODELS)
def test_log_probabilities_equal_transformers(model, where, request):
    if where == "cuda":
        request.getfixturevalue("cuda")
    rng = np.random.default_rng(0)
    clips = [speak("abcde", rng)[:size] for size in (12_000, 9_119)]
    clips = [clip + rng.normal(0, 0.01, len(clip)).astype(np.float32) for clip in clips]
    found = log_probs.gaps(MODELS[model], clips, where)["gaps"]
    assert found["w2v_plugin, alone, fp32"]["largest"] < 2e-3
    assert found["w2v_plugin, packed, fp32"]["largest"] < 2e-3
    assert 0 < found["w2v_plugin, packed, bf16"]["mean"] < 2 * found["transformers, bf16"]["mean"]
