import functools
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.support import tiny_architecture
from w2v_plugin.backends import backend_of
from w2v_plugin.cli.main import main
from w2v_plugin.doctor import checks, speed, timing
from w2v_plugin.doctor.timing import clip_lengths, training_flops


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("xla", marks=pytest.mark.slow), "cuda"], indirect=True
)
def test_a_sound_machine(device, capsys):
    kind = {"cpu": "cpu", "cuda": "gpu", "xla": "tpu"}[device.type]
    status, report = main(["doctor", "--device", kind]), capsys.readouterr().out
    assert status == 0, report
    assert "fairseq 0.12.2" in report and "ms a step" in report and "against float64" in report
    assert re.search(r"ok +run +device \d+ x .*\nok +run +precision ", report)
    assert ("0 host fallbacks" in report) == (kind == "tpu")


def test_a_wrong_loss_and_a_failed_run_are_faults(monkeypatch, capsys):
    monkeypatch.setattr(checks, "ctc_loss", lambda *x: 1.001 * torch.nn.functional.ctc_loss(*x))
    monkeypatch.setattr(checks, "_TRAIN", "raise SystemExit('no driver')")
    assert main(["doctor", "--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert "FAULT loss" in report and "FAULT training" in report and "no driver" in report


def test_a_fallback_in_the_run_is_a_fault(monkeypatch, capsys):
    train = (
        "from w2v_plugin.backends.kernel_checks import warn_of_fallback as warn;"
        "from w2v_plugin.run import loop;"
        "loop.plan_and_check = lambda *_: (warn('flex failed', 'with SDPA'), exit(3));"
    )
    monkeypatch.setattr(checks, "_TRAIN", train + checks._TRAIN)
    assert main(["doctor", "--device", "cpu"]) == 1
    assert "FAULT kernels   flex failed\n" in capsys.readouterr().out


def test_a_kernel_that_a_run_would_replace_is_a_fault(tuned, monkeypatch, capsys):
    from w2v_plugin.ctc import triton_check, triton_loss

    gradient, kind = triton_loss._gradient, "cpu" if tuned.type == "cpu" else "gpu"
    monkeypatch.setattr(triton_loss, "_gradient", lambda *x: 1.001 * gradient(*x))
    monkeypatch.setattr(triton_check, "_choose", functools.cache(triton_check._choose.__wrapped__))
    monkeypatch.setattr(checks, "_check_training", lambda *_: [])
    assert main(["doctor", "--device", kind]) == 1
    report = capsys.readouterr().out
    assert "FAULT kernels   torch's CTC, as the Triton CTC is off by 1e-03" in report
    assert "ok    kernels   flex attention" in report and "ok    loss" in report


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cpu", "tpu"])
def test_speed(kind, monkeypatch, capsys, request):
    if kind == "tpu":
        request.getfixturevalue("xla")
    monkeypatch.setattr(
        speed, "SIZES", replace(tiny_architecture(), dim=128)
    )  # for the channel mask
    monkeypatch.setitem(speed.SECONDS, kind, 0.5)
    status, report = main(["doctor", "--speed", "--device", kind]), capsys.readouterr().out
    assert status == 0, report
    line = r"ok +(\w+) +([\d,.]+) audio-seconds a second, \d+% of the matmul rate, peak memory \d"
    speeds = {name: float(x.replace(",", "")) for name, x in re.findall(line, report)}
    assert re.search("verdict +(Good|Fair|Low): .* Memory has room", report)
    if kind == "tpu":
        assert list(speeds) == ["ours"] and "does not run on XLA" in report
    else:
        ratio = float(re.search(r"ratio +(\S+) times", report)[1])
        assert ratio == pytest.approx(speeds["ours"] / speeds["stock"], abs=0.02)


def test_speed_gives_up_at_its_time_limit(monkeypatch, capsys):
    monkeypatch.setattr(speed, "_LIMIT", 0.1)
    assert main(["doctor", "--speed", "--device", "cpu"]) == 1
    assert "FAULT device    not finished after 0 s" in capsys.readouterr().out


@pytest.mark.parametrize(
    "ours,memory,verdict,ratio",
    [
        (50, 9, "Good: the device is kept busy. An hour of audio takes 72.0 s. Memory has", "Good"),
        (20, 9, "Fair: the device could do more. An hour of audio takes 3 minutes.", "Fine"),
        (5, 15, "Low: most of .* takes 12 minutes. Memory is nearly full", "Poor"),
    ],
)
def test_the_speed_says_whether_it_is_good(w2v, monkeypatch, ours, memory, verdict, ratio):
    """The device could do 100 audio-seconds a second, and stock does 20."""
    machine = {"device": "GPU", "precision": "bf16", "max_tokens": 1, "matmul": 100, "memory": 16}
    runs = (speed.Timing(1, 1.0, audio, audio, memory)._asdict() for audio in (ours, 20))
    results = iter([machine, *runs])
    monkeypatch.setattr(speed.Trial, "_execute", lambda *_: (next(results), ""))
    status, report, _ = w2v("doctor", "--speed", "--device", "cpu")
    assert status == 0 and re.search(f"verdict +{verdict}", report), report
    assert f"{ours / 20:.2f} times the speed of stock fairseq. {ratio}: " in report


@pytest.mark.parametrize("device_type", ["cpu", "meta"])
def test_the_stopwatch_counts_what_follows_the_warm_up(monkeypatch, device_type):
    """On an accelerator, the new shape of update 12 belongs to that."""
    now, sizes, backend = [0.0], tiny_architecture(), backend_of(torch.device(device_type))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    clock = timing.Stopwatch(backend, sizes, 5, list)
    for update in range(1, 99):
        now[0] += 100 if update in (1, 12) else 2
        if timed := clock.count([16000, 8000], update == 12):
            break
    assert update == (4 if backend.is_host else 15) and timed[:3] == (3, 6, 4.5)
    assert timed.flops == 3 * training_flops(sizes, [16000, 8000], cached=False)


def test_the_made_up_clips_have_librispeechs_mean_length():
    """train-clean-100 has 28,539 clips in 100.6 hours."""
    assert clip_lengths(20_000).mean() / 16000 == pytest.approx(100.6 * 3600 / 28_539, rel=0.01)
