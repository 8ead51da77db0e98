import math

import pytest

from tests import support
from tests.prepare import sources

DEFAULT = sources.common_voice


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(layout, marks=() if layout is DEFAULT else pytest.mark.slow)
        for layout in sources.LAYOUTS
    ],
)
def test_each_layout_trains(layout, tmp_path, out, prepare):
    prepare(layout(tmp_path / "source"))
    model = support.write_pretrained(tmp_path / "pretrained.pt")
    run = support.train(out, model, tmp_path / "run", "optimization.max_update=6")
    losses = [line["loss"] for line in run.logged("train_inner")]
    assert len(losses) == 6
    assert all(0 < loss < math.inf for loss in losses)
    assert math.isfinite(run.logged("valid")[-1]["wer"])
    symbols = len((out / "dict.ltr.txt").read_text(encoding="utf-8").splitlines())
    assert len(run.state()["model"]["w2v_encoder.proj.bias"]) == symbols + 4
