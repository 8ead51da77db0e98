import os
import resource
import signal
import subprocess
import sys

import pytest
import torch

from tests.checkpoints.builders import assert_close, edit_state, our_output, write_finetuned
from w2v_plugin.checkpoints.load import load_checkpoint, load_model
from w2v_plugin.checkpoints.native import read_state, write_state
from w2v_plugin.errors import InputError


@pytest.fixture
def ours(tmp_path):
    write_finetuned(tmp_path / "stock.pt", "large")
    load_model(tmp_path / "stock.pt").save(tmp_path / "run" / "last.pt")
    return tmp_path / "run" / "last.pt"


def test_round_trip_as_plain_data(ours, tmp_path):
    assert_close(our_output(ours), our_output(tmp_path / "stock.pt"))
    new, old = load_checkpoint(ours), load_checkpoint(tmp_path / "stock.pt")
    assert (new.vocabulary, new.normalize) == (old.vocabulary, True)
    assert torch.load(ours, weights_only=True)["w2v_plugin"]["format"] == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header.update(format=4, architecture=None), "format 4.*Upgrade"),
        (lambda header: header.pop("vocabulary"), "header is damaged"),
        (lambda header: header["vocabulary"].update(blank=99), "header is damaged"),
        (lambda header: header["architecture"].update(heads=0), "header is damaged"),
    ],
)
def test_bad_headers(ours, change, message):
    edit_state(ours, lambda state: change(state["w2v_plugin"]))
    for read in (load_checkpoint, read_state):
        with pytest.raises(InputError, match=f"last.pt: .*{message}"):
            read(ours)


def test_only_our_files_resume(ours, tmp_path):
    assert set(read_state(ours)) == {"w2v_plugin", "model"}
    with pytest.raises(InputError, match="did not write this file"):
        read_state(tmp_path / "stock.pt")


def test_a_write_that_runs_out_of_room_keeps_the_old_file(ours):
    before = ours.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(InputError, match=r"last\.pt: could not be written \(File too large"):
            write_state({"model": torch.zeros(2**23)}, ours)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ours.read_bytes() == before
    assert os.listdir(ours.parent) == ["last.pt"]


def test_a_kill_keeps_the_old_file_and_the_next_save_tidies_up(ours):
    script = (
        "import os, sys; from w2v_plugin.checkpoints.native import write_state;"
        "os.fsync = lambda descriptor: os.kill(os.getpid(), 9); write_state({}, sys.argv[1])"
    )
    before = ours.read_bytes()
    assert subprocess.run([sys.executable, "-c", script, ours]).returncode == -signal.SIGKILL
    assert ours.read_bytes() == before
    assert len(os.listdir(ours.parent)) == 2
    write_state({}, ours.with_name("other.pt"))
    assert sorted(os.listdir(ours.parent)) == ["last.pt", "other.pt"]
