"""The benchmarks' arithmetic, on figures that can be worked out on paper."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import hlo, training, transcription, xla
from benchmarks.learning import contenders, curves
from benchmarks.trainers import read_log
from w2v_plugin.doctor.speed import OURS, STOCK
from w2v_plugin.doctor.timing import forward_flops
from w2v_plugin.encoders.architecture import Wav2VecArchitecture


def rows(table):
    lines = [line for line in table.splitlines() if line.startswith("|")][2:]
    cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {name: rest for name, *rest in cells}


def trained(*seconds, updates=4):
    epochs = [{"seconds": time, "updates": updates} for time in seconds]
    return {"wall": 7 + sum(seconds), "epochs": epochs}


def test_speed_leaves_out_the_first_epoch_and_is_set_against_the_faster_peer():
    runs = {
        OURS: [trained(9, 4, 6), trained(9, 6, 6), trained(9, 2, 4)],
        training.UNCACHED: [trained(9, 9, 9), {"error": "failed: no memory"}],
        STOCK: [trained(21, 20, 20)],
        training.TRANSFORMERS: [trained(15, 15, 15, updates=5)],
    }
    result = {"audio_seconds": 60, "runs": runs, "epoch_flops": dict.fromkeys(runs, 300)}
    table = training.speed_table(result, matmul_rate=100)
    assert rows(table) == {
        OURS: ["12.00 (10.00 to 20.00)", "3.00", "15.0", "60%", "4.0 (3.0 to 6.0)", "7"],
        training.UNCACHED: ["failed: no memory", "", "", "", "", ""],
        STOCK: ["3.00", "0.75", "15.0", "15%", "1.0", "7"],
        training.TRANSFORMERS: ["4.00", "1.00", "12.0", "20%", "0.0", "7"],
    }
    assert "differs by 25%" in table


def test_epochs_are_read_from_the_log():
    log = """\
[2025-01-31 23:59:50,000][fairseq_cli.train][INFO] - Start iterating over samples
[2025-01-31 23:59:58,250][fairseq_cli.train][INFO] - end of epoch 1 (average epoch stats below)
[2025-01-31 23:59:58,300][train][INFO] - {"train_num_updates": "4"}
[2025-01-31 23:59:59,000][fairseq_cli.train][INFO] - Start iterating over samples
[2025-02-01 00:00:05,500][fairseq_cli.train][INFO] - end of epoch 2 (average epoch stats below)
[2025-02-01 00:00:05,600][train][INFO] - {"train_num_updates": "9"}
"""
    epochs = [{"seconds": 8.25, "updates": 4}, {"seconds": 6.5, "updates": 5}]
    assert read_log(log)["epochs"] == epochs


def test_only_a_peer_that_finished_gives_a_ratio():
    ours = {OURS: [{"wall": 20}, {"wall": 26}, {"wall": 40}]}
    assert "is 10.00 times" in xla.verdict({**ours, STOCK: [{"wall": 260}]})
    assert "no ratio" in xla.verdict({**ours, STOCK: [{"error": "late", "limit": 600}]})
    assert "no ratio" in xla.verdict({**ours, STOCK: [{"error": "failed"}]})


def test_a_faster_peer_with_another_text_does_not_count():
    def heard(seconds, *texts):
        return [{"seconds": seconds, "wall": 30, "memory": 1e9, "texts": texts}]

    runs = {
        OURS: heard(5, "A", "B"),
        transcription.REFERENCE: heard(20, "A", "B"),
        "same": heard(10, "A", "B"),
        "other": heard(4, "A", "C"),
    }
    found = rows(transcription.speed_table(runs, audio_seconds=100))
    assert found[OURS][:3] == ["20.0", "2.00", "0"]
    assert found["other"][:3] == ["25.0", "2.50", "1"]


def test_the_operations_are_those_that_torch_counts_in_transformers():
    transformers = pytest.importorskip("transformers")
    config = transformers.Wav2Vec2Config(attn_implementation="eager")
    with torch.device("meta"):
        model = transformers.Wav2Vec2Model(config).eval()
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 160_000, device="meta"))
    extractor, encoder = forward_flops(Wav2VecArchitecture(), 160_000)
    assert extractor == sum(counter.get_flop_counts()["Wav2Vec2Model.feature_extractor"].values())
    # transformers computes one frame more of the positional convolution, and drops it.
    assert extractor + encoder == pytest.approx(counter.get_total_flops(), rel=1e-4)


def test_a_programs_operations_are_counted():
    program = """
  %a = bf16[2,3,4]{2,1,0} parameter(0)
  %b.1 = bf16[5,4]{1,0} parameter(1)
  %c = f32[2,3,5]{2,1,0} dot(%a, %b.1), lhs_contracting_dims={2}, rhs_contracting_dims={1}
  %d = f32[2,3,5]{2,1,0} exponential(%c)
  ROOT %e = f32[2]{0} reduce(%d, %zero), dimensions={1,2}, to_apply=%add
"""
    assert hlo.operations(program) == (2 * 2 * 3 * 5 * 4, 30 + 30)


def test_the_time_to_an_error_rate_is_read_off_the_curve():
    def runs(name, allowed, *cers):
        same = {"corpus": "c", "contender": name, "minutes": allowed, "wall": 57 * (allowed or 5)}
        return [{**same, "cer": cer} for cer in cers]

    measured = [*runs(OURS, 1, 40), *runs(OURS, 4, 20), *runs(OURS, 16, 9, 10, 12)]
    measured += [*runs(contenders.DEMO, None, 50), *runs(STOCK, 16, 100)]
    measured += runs(contenders.TRANSFORMERS, 16, 20, 30, 30)
    measured += runs(contenders.SELF_TRAINED, 16, 6, 8, 9)
    assert rows(curves.report(measured).split("\n\n")[1])["c"] == [
        "at most 0.20",
        "0.12 (0.12 to 0.25)",
        "0.33 (0.30 to 0.60)",
        "0.80 (0.50 to 1.00)",
        "0.95 to 0.95",
    ]
    assert curves.minutes_to_reach([(1, 40), (4, 20)], 19) == float("inf")
