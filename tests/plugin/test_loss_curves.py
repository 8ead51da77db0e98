"""A change that should not move the numbers gives the stored loss curve, in every mode.

After a change that should move them: `python -m tests.plugin.test_loss_curves`.
"""

import json
import tempfile
from pathlib import Path

import pytest

from tests.plugin.helpers import NO_RANDOMNESS, column, on_xla
from tests.support import train, write_corpus, write_pretrained

STORED = Path(__file__).with_name("loss_curves.json")
MODES = {"eager": "device=cpu", "compiled": "model.compile=true", "xla": "device=tpu"}
# An update is a whole epoch and draws nothing, so the packer and the generators are free to change.
SETTINGS = (
    *NO_RANDOMNESS,
    "optimization.update_freq=[64]",
    "optimization.max_update=10",
    "optimization.lr=[0.01]",
    "optimization.clip_norm=100",
    "optimizer.weight_decay=0.1",
    "model.freeze_finetune_updates=2",
    "dataset.validate_interval=5",
)


def curves(mode, corpus, model, folder):
    run = train(corpus, model, folder, *SETTINGS, MODES[mode], **on_xla(1))
    return {
        "loss": column(run, "loss"),
        "gnorm": column(run, "gnorm"),
        "valid_loss": column(run, "loss", "valid"),
    }


@pytest.mark.parametrize("mode", MODES)
def test_the_stored_curve_is_reproduced(corpus, pretrained, tmp_path, mode, request):
    if mode == "xla":
        request.getfixturevalue("xla")
    found = curves(mode, corpus, pretrained["base"], tmp_path)
    for name, stored in json.loads(STORED.read_text())[mode].items():
        assert found[name] == pytest.approx(stored, rel=1e-3), name  # processors round differently


if __name__ == "__main__":
    import tests.conftest  # noqa: F401  (it keeps XLA on the CPU)

    with tempfile.TemporaryDirectory() as name:
        inputs = write_corpus(Path(name, "data")), write_pretrained(Path(name, "base.pt"))
        made = {mode: curves(mode, *inputs, Path(name, mode)) for mode in MODES}
    lines = (f' "{mode}": {json.dumps(values)}' for mode, values in made.items())
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
