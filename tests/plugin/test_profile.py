"""`common.profile` traces a few real updates."""

import json

import pytest

from tests.support import train


@pytest.mark.parametrize(
    "length,traced",
    [
        (["optimization.max_update=8"], 3),
        (["optimization.max_update=2"], 2),
        (["optimization.max_epoch=1", "optimization.update_freq=[99]"], 1),
    ],
)
def test_the_trace_holds_whole_updates(corpus, pretrained, tmp_path, length, traced):
    run = train(corpus, pretrained["base"], tmp_path, "common.profile=true", *length)
    assert run.output.count(f"wrote a trace of {traced} updates to {tmp_path}/profile") == 1
    events = json.loads((tmp_path / "profile/rank0/trace.json").read_text())["traceEvents"]
    names = [event.get("name") for event in events]
    assert names.count("aten::_foreach_norm") == traced and "aten::_ctc_loss" in names


@pytest.mark.slow
def test_xla_writes_its_own_profilers_trace(xla, corpus, pretrained, tmp_path):
    train(corpus, pretrained["base"], tmp_path, "common.profile=true", "device=tpu")
    (trace,) = (tmp_path / "profile/rank0").rglob("*.xplane.pb")
    assert trace.stat().st_size > 1000
