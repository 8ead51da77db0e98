"""Apple's GPU. Most tests dress the CPU as one, which shows our own logic and nothing of Metal."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.decode.models import Oracle, noise
from tests.plugin.helpers import NO_RANDOMNESS, column
from tests.support import train
from w2v_plugin import InputError, Recognizer, backends
from w2v_plugin.backends import best_present, mps, open_backend
from w2v_plugin.backends.mps import Mps, MpsKernels
from w2v_plugin.ctc import ctc_loss, packed

on_a_mac = pytest.mark.skipif(not Mps.present(), reason="needs Apple's GPU")


def forget_the_check():
    Mps.fault.cache_clear()
    backends._mps_works.cache_clear()


def pretend_mac(patch=setattr):
    """From now on `mps` is the CPU, without the kernels that Apple's GPU lacks."""
    patch(torch.cuda, "is_available", lambda: False)
    patch(torch.backends.mps, "is_available", lambda: True)
    patch(mps, "_DEVICE", torch.device("cpu", 0))
    patch(torch, "_fused_adamw_", None)
    patch(backends, "has_tpu", lambda: False)
    for name in ("synchronize", "empty_cache", "recommended_max_memory", "driver_allocated_memory"):
        patch(torch.mps, name, mock.create_autospec(getattr(torch.mps, name), return_value=10**10))


@pytest.fixture
def mac(monkeypatch):
    pretend_mac(monkeypatch.setattr)
    forget_the_check()
    yield
    forget_the_check()


def test_a_mac_chooses_its_gpu_under_every_name(mac):
    assert best_present() == "mps"
    assert {type(open_backend(name)) for name in ("auto", "gpu", "mps")} == {Mps}
    assert open_backend().choose_precision(torch.bfloat16)[0] == torch.float16


def missing(y):
    raise NotImplementedError("The operator is not currently implemented for the MPS device")


@pytest.mark.parametrize(
    ("kernel", "spoil", "words"),
    [
        ("put", missing, "failed in fp32"),
        ("convolve", lambda y: y * (torch.arange(y.shape[1]) < 2**15)[:, None], "in fp32 is off"),
        ("take", lambda y: 2 * y - y.detach(), "in fp32 is off"),
        ("linear", lambda y: y * 1e6 if y.dtype == torch.float16 else y, "in fp16 is off"),
    ],
    ids=["missing", "long", "gradient", "half"],
)
def test_a_gpu_that_fails_the_check_gives_way_to_the_cpu(
    mac, monkeypatch, caplog, kernel, spoil, words
):
    sound = getattr(MpsKernels, kernel)
    monkeypatch.setattr(MpsKernels, kernel, lambda *x, **named: spoil(sound(*x, **named)))
    assert best_present() == "cpu" and open_backend().is_host
    assert caplog.text.count("Going on with the CPU") == 1 and words in caplog.text
    with pytest.raises(InputError, match=words):
        open_backend("mps")


def test_the_check_draws_no_random_number_of_the_process(mac):
    before = torch.get_rng_state()
    with torch.inference_mode():
        assert Mps.fault() is None
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("command", ["doctor", "train data --model m", "transcribe m ."])
def test_mps_is_refused_where_there_is_none(w2v, monkeypatch, tmp_path, command):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").touch()
    status, _, errors = w2v(*command.split(), "--device", "mps")
    assert status == 1 and "no Apple GPU" in errors


def test_attention_drops_its_weights():
    torch.manual_seed(0)
    query, key = torch.randn(2, 1, 16, 2, 16)
    value = torch.eye(16)[None, :, None].expand(1, 16, 2, 16)
    mask = Mps.kernels.attention_mask((torch.arange(16) > 5)[None], torch.float32)
    found = Mps.kernels.attend(query, key, value, mask, 0.25).transpose(1, 2)
    weights = F.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (query, key, value)), mask
    )
    torch.testing.assert_close(found, weights * (found > 0) / 0.75)
    assert 0.15 < (found[weights > 0] == 0).float().mean() < 0.35


class WithoutCtc(torch.Tensor):
    """Has no CTC kernel until it is moved to the host."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        assert function is not torch._ctc_loss
        result = super().__torch_function__(function, types, arguments, options)
        return result.as_subclass(torch.Tensor) if function is torch.Tensor.cpu else result


def test_the_loss_goes_through_the_host(monkeypatch):
    monkeypatch.setattr(packed, "backend_of", Mps)
    log_probs = torch.randn(1, 9, 4).log_softmax(-1).requires_grad_()
    targets = [torch.tensor([x]) for x in ([1, 2], [2], [0], [8])]
    function = packed.native_loss_and_gradient._init_fn
    loss, gradient = function(log_probs.detach().as_subclass(WithoutCtc), targets, 0, False)
    expected = F.ctc_loss(log_probs.transpose(0, 1), targets[0], [8], [2], reduction="sum")
    torch.testing.assert_close(loss.sum(), expected)
    torch.testing.assert_close(gradient, *torch.autograd.grad(expected, log_probs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prelude", "half"),
    [
        ("mps", pretend_mac, False),
        *(pytest.param("gpu", None, x, marks=on_a_mac) for x in (False, True)),
    ],
)
def test_a_mac_trains_as_the_cpu_does(corpus, pretrained, tmp_path, name, prelude, half):
    inputs, options = (corpus, pretrained["base"]), (*NO_RANDOMNESS, "optimization.clip_norm=5")
    expected = train(*inputs, tmp_path / "cpu", *options)
    own = f"device={name}", f"common.bf16={half}", "common.fp16_init_scale=1"
    run = train(*inputs, tmp_path / "mac", *options, *own, prelude=prelude)
    assert "1 x Apple GPU" in run.output and ("using fp16" in run.output) == half
    assert column(run, "loss") == pytest.approx(
        column(expected, "loss"), rel=3e-2 if half else 1e-3
    )


@on_a_mac
def test_the_real_gpu_passes_the_check_and_transcribes_as_transformers_does(tmp_path):
    assert Mps.fault() is None
    oracle, clips = Oracle(tmp_path), [noise(1 + seed, seed) for seed in range(4)]
    transcripts = Recognizer.load(tmp_path, device="mps", bf16=False).transcribe(clips, 16000)
    assert [x.text for x in transcripts] == [oracle.text(clip) for clip in clips]


@on_a_mac
def test_the_real_gpu_gives_the_loss_and_gradient_of_the_cpu():
    logits, targets = torch.randn(50, 2, 8), torch.randint(1, 8, (2, 10))
    results = []
    for function, x in ((ctc_loss, logits.to("mps")), (F.ctc_loss, logits)):
        loss = function(x.requires_grad_().log_softmax(-1), targets, [50, 30], [10, 4])
        results.append([y.cpu() for y in (loss, *torch.autograd.grad(loss, x))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
