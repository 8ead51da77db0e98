"""An export tells nobody about the user's machine, in its bytes or by telemetry."""

import base64
import os
import subprocess
import sys
import sysconfig

import pytest

from tests.decode.ngrams import write_arpa
from tests.encoders import models
from tests.support import ROOT, train, write_corpus
from w2v_plugin.checkpoints.kept_lm import KeptLm, lm_files
from w2v_plugin.checkpoints.load import read_own_file
from w2v_plugin.checkpoints.run_state import RunState

MARKER = "zqmarker"

# Runs a program until it first imports onnxruntime, and prints what the library would find.
UNTIL_IT_LOADS = """
import os, runpy, sys

def watch(event, arguments):
    if event == "import" and arguments[0].partition(".")[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)

sys.addaudithook(watch)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def setting_as_it_loads(*command):
    pytest.importorskip("onnxruntime")
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    words = [sys.executable, "-c", UNTIL_IT_LOADS, *command]
    return subprocess.check_output(words, env=env, text=True).strip()


def test_the_example_switches_telemetry_off():
    assert setting_as_it_loads(ROOT / "examples/onnx_transcribe.py", "served", "a.wav") == "1"


@pytest.mark.slow
def test_the_export_switches_telemetry_off(tmp_path):
    command = os.path.join(sysconfig.get_path("scripts"), "w2v"), "export"
    model = models.write(tmp_path / "model", "xls_r")
    assert setting_as_it_loads(*command, model, tmp_path / "out", "--to", "onnx") == "1"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """By the kind of model, a checkpoint with the marker in every path and in the user's name."""
    home = tmp_path_factory.mktemp(MARKER)
    data, user = write_corpus(home / f"{MARKER}-data"), dict.fromkeys(("USER", "LOGNAME"), MARKER)
    checkpoints = {}
    for kind in ("xls_r", "mms"):
        base = models.write(home / f"{MARKER}-{kind}", kind)
        run = train(
            data, base, home / f"{MARKER}-run-{kind}", "optimization.max_update=2", env=user
        )
        checkpoints[kind] = (run.save_dir / "checkpoint_best.pt").rename(
            home / f"{MARKER}{kind}.pt"
        )
        record, arpa = lm_files(home, kind)
        write_arpa(arpa, {"A": -1, "AB": -1, "CA": -1, "BCB": -1.5})
        name = RunState.of(read_own_file(checkpoints[kind])).run
        KeptLm(name, 2, True, 1, 0, str(data / "valid")).write(record)
    return checkpoints


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "target"),
    [
        ("xls_r", "transformers"),
        ("xls_r", "fairseq"),
        ("xls_r", "onnx"),
        ("xls_r", "onnx --int8"),
        ("xls_r", "sherpa-onnx"),
        ("xls_r", "web"),
        ("mms", "mms-adapter"),
    ],
)
@pytest.mark.usefixtures("without_npm")
def test_no_byte_of_an_export_is_a_path(w2v, runs, tmp_path, monkeypatch, kind, target):
    if "onnx" in target or target == "web":
        pytest.importorskip("sherpa_onnx" if "sherpa" in target else "onnxruntime")
    for name in ("USER", "LOGNAME"):
        monkeypatch.setenv(name, MARKER)
    out = tmp_path / f"{MARKER}-out"
    assert w2v("export", runs[kind], out, "--to", *target.split())[0] == 0
    private = MARKER, str(ROOT), sys.prefix, "site-packages", tmp_path.name, "w2v-partial"
    files = {path.name: path.read_bytes() for path in out.iterdir()}
    assert len(files) > 1
    assert ("tuned_lm.json" in files) == (target not in ("fairseq", "web", "mms-adapter"))
    for name in (name for name in files if name.startswith("w2v-part")):
        files[name] = base64.b64decode(files[name].split(b'"')[1])
    assert not [(name, x) for name in files for x in private if x.encode() in files[name]]
