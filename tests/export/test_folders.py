"""An export as a whole recogniser: its language model, its README, and what it replaces."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import torch

from tests.decode.models import Oracle, write_audio
from tests.decode.ngrams import write_arpa
from tests.decode.test_held_out import write_checkpoint, write_split
from tests.encoders import models
from w2v_plugin.checkpoints.kept_lm import EXPORTED_FILES, KeptLm, copy_kept_lm, lm_files
from w2v_plugin.errors import InputError
from w2v_plugin.export.distance import measure

slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("without_npm")
LM = set(EXPORTED_FILES)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A checkpoint whose run has kept a language model."""
    run = tmp_path_factory.mktemp("run")
    record, arpa = lm_files(run, "")
    write_arpa(arpa, {"A": -1, "AB": -1, "CA": -1, "BCB": -1.5})
    KeptLm("one", 0, True, 3.0, 0.0, "valid").write(record)
    return write_checkpoint(Oracle(run / "base"), run / "best one.pt", run="one")


@pytest.fixture
def export(w2v, model):
    def run(out, target, *options, source=model):
        if target in ("onnx", "sherpa-onnx", "web"):
            pytest.importorskip("sherpa_onnx" if "sherpa" in target else "onnxruntime")
        status, printed, error = w2v("export", source, out, "--to", target, *options)
        assert status == 0, error
        return printed

    return run


def names(folder):
    return set(os.listdir(folder))


def readme(folder):
    return (folder / "README.md").read_text("utf-8")


def assert_each_file_is_explained(folder):
    patterns = re.findall(r"^\| `(.+?)` \|", readme(folder).partition("## Files")[2], re.M)
    assert {x.name for p in patterns for x in folder.glob(p)} == names(folder) - {"README.md"}


@slow
@pytest.mark.parametrize("target", ["transformers", "onnx", "sherpa-onnx"])
def test_the_language_model_goes_along_unless_told(w2v, export, model, tmp_path, target):
    out, clip = tmp_path / "out", write_audio(tmp_path / "a.wav", 2)
    searched, greedy = (w2v("transcribe", model, clip, *x)[1] for x in ([], ["--no-lm"]))
    assert searched != greedy
    for words in (export(out, target), readme(out)):
        assert "much of the training text" in words and "--no-lm" in words
    assert w2v("transcribe", out, clip)[1] == searched
    assert_each_file_is_explained(out)

    for words in (export(out, target, "--no-lm", "--overwrite"), readme(out)):
        assert "training text" not in words
    assert w2v("transcribe", out, clip)[1] == greedy and not LM & names(out)


@slow
@pytest.mark.parametrize("target", ["web", "fairseq"])
def test_other_targets_get_none_and_say_so(export, tmp_path, target):
    assert "language model is not included" in export(tmp_path, target)
    assert not LM & names(tmp_path)


def test_another_language_of_an_mms_folder_gets_none(export, model, tmp_path):
    copy_kept_lm(model, source := models.write(tmp_path / "mms", "mms"))
    for language in ("eng", "tur"):
        export(tmp_path / language, "transformers", "--language", language, source=source)
    assert names(tmp_path / "eng") > LM and not LM & names(tmp_path / "tur")


def test_a_lost_language_model_stops_the_export_with_a_way_out(w2v, export, model, tmp_path):
    run = shutil.copytree(model.parent, tmp_path / "run")
    lm_files(run, "")[1].unlink()
    status, _, error = w2v("export", run / model.name, tmp_path / "out", "--to", "transformers")
    assert status == 1 and "add --no-lm" in error
    export(tmp_path / "out", "transformers", "--no-lm", source=run / model.name)


@slow
def test_overwriting_leaves_what_a_new_folder_gets(w2v, export, tmp_path):
    out = tmp_path / "out"
    export(out, "sherpa-onnx")
    for name in ("model.onnx.data", "preprocessor_config.json", "notes.txt"):
        (out / name).write_text("of a larger model, of w2v-BERT, and the user's")
    steps = ["onnx"], ["web"], ["web", "--int8"], ["sherpa-onnx"], ["transformers", "--no-lm"]
    for number, options in enumerate(steps):
        export(out, *options, "--overwrite")
        export(new := tmp_path / str(number), *options)
        assert names(out) == names(new) | {"notes.txt"}
        assert_each_file_is_explained(new)
    status, _, error = w2v("export", "any", out, "--to", "onnx", "--overwrite")
    assert status == 1 and "take it for a transformers model" in error


@pytest.mark.parametrize(
    ("target", "other"), [("transformers", "model.onnx"), ("onnx", "search.onnx")]
)
def test_a_users_files_with_the_names_of_other_exports_stay(export, tmp_path, target, other):
    own = [tmp_path / name for name in ("index.html", "tokens.txt", "tuned_lm.arpa", other)]
    for file in own:
        file.write_text("mine")
    for _ in range(2):  # beside an earlier export too
        export(tmp_path, target, "--overwrite", "--no-lm")
        assert {file.read_text() for file in own} == {"mine"}


def test_an_option_of_another_target_is_refused(w2v, tmp_path):
    command = "export", "lost", tmp_path, "--to", "transformers"
    assert "--int8 is for --to onnx or sherpa-onnx or web." in w2v(*command, "--int8")[2]
    assert "--web-runtime is for --to web." in w2v(*command, "--web-runtime", "a.tgz")[2]


@slow
@pytest.mark.parametrize("target", ["transformers", "onnx"])
@pytest.mark.parametrize("kind", ["mms", "w2v_bert", "omnilingual", "parakeet", "granite"])
def test_the_readmes_program_prints_our_text(w2v, export, run_readme, tmp_path, kind, target):
    source, out = models.write(tmp_path / "model", kind), tmp_path / "out"
    printed = export(out, target, source=source)
    assert_each_file_is_explained(out)
    assert "only rounding" in printed and printed.splitlines()[1] in readme(out)
    ours = w2v("transcribe", source, write_audio(out / "speech.wav", 1.005))[1]
    (theirs,) = run_readme(out)
    if target == "transformers":  # it prints these, which only a random model gives
        theirs = re.sub("</?s>|<pad>", "", theirs)
    assert theirs.split() == ours.partition("speech.wav")[2].split() != []


@slow
def test_the_readmes_command_serves_the_page(export, tmp_path):
    export(tmp_path, "web")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command = re.search(r"```sh\npython3 (.*)\n", readme(tmp_path))[1].replace("8000", port)
    address = re.search(r"<(http://127.*?)>", readme(tmp_path))[1].replace("8000", port)
    direct, page = urllib.request.build_opener(urllib.request.ProxyHandler({})), None
    with subprocess.Popen([sys.executable, *command.split()], cwd=tmp_path) as server:
        try:
            while page is None and server.poll() is None:
                try:
                    with direct.open(address) as response:
                        page = response.read()
                except urllib.error.URLError:
                    time.sleep(0.1)
        finally:
            server.terminate()
    assert page == (tmp_path / "index.html").read_bytes()


@slow
@pytest.mark.parametrize("target", ["onnx", "web"])
def test_the_commands_that_score_int8_run(w2v, export, tmp_path, target):
    clips = [write_audio(tmp_path / f"data/{n}.wav", 1, n) for n in range(3)]
    data = write_split(clips, ["AB", "CA", "B"])
    (out := tmp_path / "my model").mkdir()
    (out / "model.onnx").write_text("of another model")
    printed = export(out, target, "--int8", "--overwrite")
    assert "noise does not show" in printed and "only rounding" not in printed
    for line in re.findall(r"^  w2v (.*)", printed, re.M):
        status, out, error = w2v(*(data if x == "DATA" else x for x in shlex.split(line)))
        assert status == 0, error
    assert "my model" in out and "CER" in out


def test_the_distance_counts_frames_and_bounds_probabilities(tmp_path):
    ours = torch.tensor([[0.51, 0.49], [0.9, 0.1], [0.2, 0.8]]).log()
    theirs = torch.tensor([[0.48995, 0.51005], [0.9, 0.1], [0.21, 0.79]]).log()
    said = measure(theirs + 7, ours, "it", True, tmp_path).describe()[0]
    assert "in 2 of 3 frames" in said and "within 2.01 percentage points" in said
    assert "in all 3 frames" in measure(ours, ours, "it", False, tmp_path).describe()[0]
    for wrong, int8 in ((theirs, False), (ours.flip(1), True), (ours[:2], True)):
        with pytest.raises(InputError, match="differ from ours"):
            measure(wrong, ours, "it", int8, tmp_path)
