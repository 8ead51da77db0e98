import torch

from w2v_plugin.cli import checkup
from w2v_plugin.cli.main import main


def test_a_sound_machine(device, capsys):
    kind = {"cpu": "cpu", "cuda": "gpu", "xla": "tpu"}[device.type]
    status, report = main(["doctor", "--device", kind]), capsys.readouterr().out
    assert status == 0, report
    assert "fairseq 0.12.2" in report and "ms a step" in report and "against float64" in report
    assert ("0 host fallbacks" in report) == (kind == "tpu")


def test_a_wrong_loss_and_a_failed_run_are_faults(monkeypatch, capsys):
    monkeypatch.setattr(checkup, "ctc_loss", lambda *x: 1.001 * torch.nn.functional.ctc_loss(*x))
    monkeypatch.setattr(checkup, "_TRAIN", "raise SystemExit('no driver')")
    assert main(["doctor", "--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert "FAULT loss" in report and "FAULT training" in report and "no driver" in report
