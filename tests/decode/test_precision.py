"""The choice of half precision, on a pretended GPU."""

import numpy as np
import pytest
import torch

from tests.decode.devices import pretend_gpus
from tests.decode.models import noise, write_audio
from w2v_plugin import Recognizer
from w2v_plugin.decode import batch_plans, replicas

FP32, FP16 = torch.float32, torch.float16
CLIPS = [noise(2.4, seed) for seed in range(6)]  # a batch each


@pytest.fixture
def types(monkeypatch):
    """Gives the type of each batch so far. Four of `CLIPS` repay the check."""
    launches = pretend_gpus(monkeypatch, 1, half=FP16)
    monkeypatch.setattr(batch_plans, "_WIDTHS", (128,))
    monkeypatch.setattr(batch_plans, "DEVICE_BATCH", 128)
    monkeypatch.setattr(replicas, "_DEVICE_CHECK_FRAMES", 300)
    monkeypatch.setattr(replicas, "_LEAST_SYMBOLS", 30)
    return lambda: [dtype for _, dtype, _ in launches]


def spoil(recognizer, change):
    """Changes the logits in half precision alone."""
    recognizer.acoustic.replicas.network.register_forward_hook(
        lambda _, __, logits: logits if logits.dtype == FP32 else change(logits)
    )


def test_the_disagreement_is_the_probability_moved_for_each_symbol():
    exact = np.log([[0.2, 0.7, 0.1], [0.8, 0.1, 0.1]])
    found = np.log([[0.2, 0.4, 0.4], [0.7, 0.2, 0.1]])
    assert replicas.disagreement(found, exact, blank=0) == pytest.approx((0.3 + 0.1) / 1.0)


def test_a_sound_model_goes_on_in_half_precision(oracle, types):
    recognizer = Recognizer.load(oracle.folder, device="gpu")
    outputs = list(recognizer.acoustic.emissions([lambda c=c: [c] for c in CLIPS], True))
    assert types() == [FP32, *[FP16] * 6]
    for clip, output in zip(CLIPS, outputs, strict=True):
        np.testing.assert_allclose(
            np.exp(output.log_probs), np.exp(oracle.log_probs(clip)), atol=0.02
        )


def test_short_calls_stay_in_fp32_until_together_they_repay_the_check(oracle, types):
    recognizer = Recognizer.load(oracle.folder, device="gpu")
    for clip in CLIPS[:5]:
        recognizer.transcribe(clip, 16000)
    assert types() == [FP32] * 4 + [FP16] * 2


@pytest.mark.parametrize("change", [lambda x: 0.8 * x, lambda x: x * 1e5], ids=["off", "overflow"])
def test_a_model_that_fails_the_check_stays_in_fp32(oracle, types, change):
    recognizer = Recognizer.load(oracle.folder, device="gpu")
    spoil(recognizer, change)
    assert [x.text for x in recognizer.transcribe(CLIPS, 16000)] == [oracle.text(x) for x in CLIPS]
    assert types() == [FP32, FP16, *[FP32] * 5]


def test_a_batch_without_speech_decides_nothing(oracle, types):
    recognizer = Recognizer.load(oracle.folder, device="gpu")
    recognizer.acoustic.replicas.network.register_forward_hook(
        lambda _, __, logits: logits + 30 * (torch.arange(8) == 0) * (len(types()) <= 2)
    )
    recognizer.transcribe(CLIPS, 16000)
    assert types() == [FP32] * 3 + [FP16] * 4


@pytest.mark.parametrize("bf16", [None, True])
def test_a_later_overflow_is_redone_in_fp32(oracle, types, bf16):
    recognizer = Recognizer.load(oracle.folder, device="gpu", bf16=bf16)
    recognizer.transcribe(CLIPS[:4], 16000)
    before = len(types())
    spoil(recognizer, lambda logits: logits * 1e5)
    for clip in CLIPS[:4]:
        assert recognizer.transcribe(clip, 16000).text == oracle.text(clip)
    assert types()[before:] == [FP16, FP32] * 3 + ([FP16, FP32] if bf16 else [FP32])


@pytest.mark.parametrize(("flag", "dtype"), [("--fp32", FP32), ("--bf16", FP16)])
def test_a_flag_sets_the_type_without_a_check(oracle, types, w2v, tmp_path, flag, dtype):
    paths = [write_audio(tmp_path / f"{n}.wav", 2.4, n) for n in range(6)]
    assert w2v("transcribe", oracle.folder, *paths, "--device", "gpu:0", flag)[0] == 0
    assert types() == [dtype] * 6
