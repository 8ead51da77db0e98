"""What a person sees of a run: in a terminal, and in the picture."""

import contextlib
import os
import pty
import re
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.image import imread

from tests.plugin.helpers import column
from tests.support import environment, train, train_command
from w2v_plugin.checkpoints.run_state import History
from w2v_plugin.run.progress import draw


def in_terminal(command, cwd):
    """The terminal states no size, as in many containers."""
    reader, writer = pty.openpty()
    words, output = list(map(str, command)), b""
    with subprocess.Popen(words, stdout=writer, stderr=writer, env=environment(), cwd=cwd) as run:
        os.close(writer)
        with contextlib.suppress(OSError):
            while block := os.read(reader, 4096):
                output += block
    os.close(reader)
    assert run.returncode == 0, output.decode()
    return output.decode()


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_the_file_gets_the_log(corpus, pretrained, tmp_path):
    options = "optimization.max_update=12", "dataset.validate_interval_updates=4"
    shown = in_terminal(train_command(corpus, pretrained["base"], tmp_path, *options), tmp_path)
    log = (tmp_path / "hydra/hydra_train.log").read_text()
    assert re.search(r"update \d+/12 \|.*\| \d\d:\d\d left, loss [\d.]+, CER [\d.]+%", shown)
    assert "plan: device" in shown and "next: w2v evaluate" in shown
    assert f"the whole log is in {tmp_path}/hydra/hydra_train.log" in shown
    for detail in ("'_name'", '"valid_cer"', "begin validation"):
        assert detail in log and detail not in shown
    assert "\r" not in log


@pytest.mark.slow
def test_a_typed_log_format_is_obeyed_in_a_terminal(corpus, pretrained, tmp_path):
    command = train_command(corpus, pretrained["base"], tmp_path, "common.log_format=json")
    assert '"valid_cer"' in in_terminal(command, tmp_path)


@pytest.mark.slow
def test_the_history_and_its_picture_go_on_after_a_resume(corpus, pretrained, tmp_path):
    runs, pictures = [], []
    for end in (3, 5):
        runs.append(train(corpus, pretrained["base"], tmp_path, f"optimization.max_update={end}"))
        pictures.append(imread(tmp_path / "curves.png"))
    history = runs[1].state()["extra_state"]["history"]
    updates, bits, sizes, rates = np.array(history["points"]).T
    assert updates.tolist() == [1, 2, 3, 4, 5]
    for found, key in ((bits / sizes, "loss"), (rates, "lr")):
        assert found == pytest.approx([x for run in runs for x in column(run, key)], rel=1e-4)
    logged = [runs[0].logged("valid", at_start=True)[0]["cer"]]
    logged += [x for run in runs for x in column(run, "cer", "valid")]
    assert [x["cer"] for x in history["validations"]] == pytest.approx(logged, rel=1e-4)
    assert pictures[0].shape == pictures[1].shape and (pictures[0] != pictures[1]).any()


@pytest.mark.parametrize("loss", [0.0, np.inf, np.nan])
def test_a_run_whose_updates_were_all_skipped_is_drawn(tmp_path, loss):
    history = History()
    history.add_validation(3, "_dev$1$", {"loss": loss, "wer": 100, "cer": 100, "blanks": 100})
    draw(history, tmp_path / "curves.png")
    assert imread(tmp_path / "curves.png").shape[:2] == (800, 800)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(1, 6000), st.integers(1, 7))
def test_a_long_history_stays_small_and_loses_no_update(count, interval):
    history = History()
    for n in range(1, count + 1):
        history.add_updates(n * interval, float(n), 2, 0.1)
    updates, bits, sizes, _ = np.array(history.points).T
    assert len(updates) <= 1010 and updates[-1] == count * interval and (np.diff(updates) > 0).all()
    assert (bits.sum(), sizes.sum()) == (count * (count + 1) / 2, 2 * count)
