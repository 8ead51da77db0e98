"""examples/finetune.ipynb: in a real kernel from top to bottom, and some cells on their own."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from tests.environments import interpreter, needs_uv, uv
from tests.export.pages import runtime  # noqa: F401
from tests.support import ROOT, speak
from w2v_plugin import Recognizer

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

NOTEBOOK = ROOT / "examples/finetune.ipynb"
RECORDINGS, RESULTS = 'Ana\'s "field" $notes', "l'été \"1\"/it's here"
BEST, LAST = "checkpoint_best.pt", "checkpoint_last.pt"

# The drive's files lie in `cloud`, and are under the mount point only while it is mounted.
COLAB = {
    "__init__.py": "",
    "drive.py": """
import os
def mount(point):
    global mounted
    os.makedirs(point)
    os.symlink(os.environ["CLOUD"], mounted := os.path.join(point, "MyDrive"))
def flush_and_unmount():
    os.unlink(mounted)
    os.rmdir(os.path.dirname(mounted))
""",
    "files.py": """
import os, shutil
def download(file):
    shutil.copy(file, os.environ["DOWNLOADS"])
""",
}


def read_notebook(**settings):
    """Returns the notebook with other values in its settings cell, which must have their names."""
    notebook = nbformat.read(NOTEBOOK, 4)
    (cell,) = (cell for cell in notebook.cells if cell.id == "settings")
    for name, value in settings.items():
        (line,) = re.findall(rf"^{name} = .*", cell.source, re.M)
        cell.source = cell.source.replace(line, f"{name} = {value!r}")
    return notebook


def record(folder, numbers):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        rng = np.random.default_rng(number)
        words = ["".join(rng.permutation(list("abcde"))[:3]) for _ in range(2)]
        soundfile.write(folder / f"{number}.wav", speak("|".join(words) + "|", rng), 16000)
        (folder / f"{number}.txt").write_text(" ".join(words))


def updates_in(checkpoint):
    return torch.load(checkpoint, weights_only=True)["optimizer_history"][-1]["num_updates"]


class Colab:
    """A drive that lasts, and machines that do not."""

    def __init__(self, folder, model, monkeypatch):
        self.folder, self.cloud, self.disk = folder, folder / "cloud", folder / "machine"
        self.results, self.downloads = self.cloud / RESULTS, folder / "downloads"
        self.python, self.skipped = sys.executable, {"install"}
        self.settings = {
            "RECORDINGS": RECORDINGS,
            "RESULTS": RESULTS,
            "MODEL": "Ana's model.pt",
            "DRIVE": str(self.disk / "drive/MyDrive"),
            "LOCAL": str(self.disk / "work"),
            "COPY_MINUTES": 0.002,
        }
        record(self.cloud / RECORDINGS, range(30))
        shutil.copyfile(model, self.cloud / self.settings["MODEL"])
        for made in (self.downloads, folder / "site/google/colab", folder / "kernels/colab"):
            made.mkdir(parents=True)
        for name, code in COLAB.items():
            (folder / "site/google/colab" / name).write_text(code)
        for name, path in {
            "CLOUD": self.cloud,
            "DOWNLOADS": self.downloads,
            "PYTHONPATH": folder / "site",
            "JUPYTER_PATH": folder,
            "IPYTHONDIR": self.disk / "ipython",
            "XDG_CACHE_HOME": self.disk / "cache",
        }.items():
            monkeypatch.setenv(name, str(path))

    def run_all(self, ending=None, last_cell="download", **settings):
        """Runs the notebook on an empty disk, and returns each cell's output.

        `ending` is a signal for the kernel's processes, once the drive has a run to resume.
        """
        shutil.rmtree(self.disk, ignore_errors=True)
        self.disk.mkdir()
        argv = [str(self.python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        spec = {"argv": argv, "display_name": "Colab", "language": "python"}
        (self.folder / "kernels/colab/kernel.json").write_text(json.dumps(spec))
        notebook = read_notebook(**self.settings | settings)
        end = [cell.id for cell in notebook.cells].index(last_cell) + 1
        notebook.cells = [cell for cell in notebook.cells[:end] if cell.id not in self.skipped]
        resources = {"metadata": {"path": self.disk}}
        client = nbclient.NotebookClient(
            notebook, kernel_name="colab", resources=resources, timeout=1800
        )
        over = threading.Event()
        if ending:
            threading.Thread(target=self._end, args=(client, ending, over)).start()
        errors = {
            signal.SIGKILL: pytest.raises(nbclient.exceptions.DeadKernelError),
            signal.SIGINT: pytest.raises(nbclient.exceptions.CellExecutionError, match="Stopped"),
        }
        try:
            with errors.get(ending, contextlib.nullcontext()):
                client.execute()
        finally:
            over.set()
        return {
            cell.id: "".join(output.get("text", "") for output in cell.get("outputs", []))
            for cell in notebook.cells
        }

    def _end(self, client, ending, over):
        while not over.wait(0.05):
            if (self.results / LAST).exists():
                group = client.km.provisioner.pgid
                os.killpg(group, signal.SIGSTOP)  # so that no copy starts after the check
                if whole := all(zipfile.is_zipfile(self.results / x) for x in (BEST, LAST)):
                    os.killpg(group, ending)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(group, signal.SIGCONT)
                if whole:
                    return

    def downloaded(self, kind="onnx"):
        (file,) = self.downloads.iterdir()
        assert file.read_bytes() == (self.results / f"recogniser-{kind}.zip").read_bytes()
        shutil.unpack_archive(file, self.folder / "unpacked")
        return self.folder / "unpacked/recogniser"


@pytest.fixture
def colab(tmp_path, pretrained, monkeypatch):
    return Colab(tmp_path, pretrained["base"], monkeypatch)


def options(updates, rate=0.01):
    """Returns TRAIN_OPTIONS with which the tiny model learns its clips by heart in 400 updates."""
    return (
        f"optimization.max_update={updates} optimization.lr=[{rate}] model.keep_layers=2 "
        "model.freeze_layers=0 model.bias_lr_scale=1 model.dropout=0 model.mask_prob=0 "
        "model.mask_channel_prob=0 dataset.max_tokens=200000 optimization.update_freq=[1] "
        "model.compile=false common.bf16=false dataset.validate_interval_updates=50"
    )


def test_a_short_run_ends_with_a_recogniser(colab):
    untrained = options(2, rate=1e-9)  # or it would write only blanks
    shown = colab.run_all(TRAIN_OPTIONS=f"{untrained} criterion.build_lm=false")
    assert updates_in(colab.results / LAST) == 2 and re.search(r"CER +\d", shown["evaluate"])
    text = re.search(r"held-out clip: (.+)", shown["transcribe"])[1]
    name, heard = re.search(r"/(\d+)-\w+\.flac\t(.*)", shown["transcribe"]).groups()
    assert text == (colab.cloud / RECORDINGS / f"{name}.txt").read_text()
    recognizer = Recognizer.load(colab.downloaded())
    assert heard and recognizer.transcribe(colab.cloud / RECORDINGS / f"{name}.wav").text == heard


def kill_and_resume(colab, new_machine):
    """Loses a machine in mid-training, and checks what Run all on the next one leads to."""
    by_heart = f"{options(400)} --valid-splits train"
    colab.settings |= {"TRAIN_OPTIONS": by_heart, "TRY_ON": f"{RECORDINGS}/0.wav"}
    new_machine()
    before = colab.run_all(ending=signal.SIGKILL)
    saved = updates_in(colab.results / LAST)
    assert 0 < saved < 400 and "$ w2v prepare" in before["prepare"]

    new_machine()
    with (colab.results / LAST).open("rb") as earlier:
        after = colab.run_all()
        assert os.fstat(earlier.fileno()).st_nlink == 1  # or it would lie in the drive's trash
    assert "$ w2v prepare" not in after["prepare"]
    assert re.search(rf"resuming \S+{LAST} at update {saved}\n", after["train"])
    assert re.search(r"\rupdate \d+/400 \|", after["train"])
    scored = [int(x) for x in re.findall(r"update (\d+): train", after["train"])]
    assert scored == list(range(saved + 50, 401, 50))
    assert updates_in(colab.results / LAST) == 400
    assert re.search(r"CER +\d", after["evaluate"]) and "0.wav\t" in after["transcribe"]
    assert (colab.results / "checkpoint_lm.json").exists()
    recognizer, clips = (
        Recognizer.load(colab.downloaded()),
        (colab.cloud / RECORDINGS).glob("*.wav"),
    )
    right = [recognizer.transcribe(x).text == x.with_suffix(".txt").read_text() for x in clips]
    assert sum(right) >= 15  # of the 27 that it was trained on


@pytest.mark.slow
def test_run_all_resumes_after_a_kill(colab):
    kill_and_resume(colab, new_machine=lambda: None)


@needs_uv
@pytest.mark.slow
@pytest.mark.parametrize("version,pin", [("3.12", "==2.11.0"), ("3.13", "")])
def test_from_top_to_bottom_without_venv_or_make(colab, version, pin, tmp_path, monkeypatch):
    ask = [interpreter(version), "-c", "import sys; print(sys.base_prefix, end='')"]
    if not isinstance(ask[0], Path):
        pytest.skip(f"needs pyenv's Python {version}, to copy")
    original, prefix = subprocess.check_output(ask, text=True), tmp_path / "python"
    colab.python, colab.skipped = prefix / "bin/python", set()
    packages, torches = prefix / f"lib/python{version}/site-packages", []

    def new_machine():
        shutil.rmtree(prefix, ignore_errors=True)
        left_out = shutil.ignore_patterns("venv", "ensurepip", "test", "*.a", "*.opt-?.pyc")
        shutil.copytree(original, prefix, symlinks=True, ignore=left_out)
        assert subprocess.run([colab.python, "-c", "import venv"], capture_output=True).returncode
        # Like Colab's image, it has a torch that must stay and an omegaconf that must not.
        image = "ipykernel", f"torch{pin}", f"torchaudio{pin}", "omegaconf>=2.3"
        uv("pip", "install", "--python", colab.python, *image)
        torches[:] = packages.glob("torch-*")

    (programs := tmp_path / "bin").mkdir()
    for program in Path("/usr/bin").iterdir():
        if not re.fullmatch(r"g?make|uvx?|python.*|pip.*", program.name):
            (programs / program.name).symlink_to(program)
    monkeypatch.setenv("PATH", str(programs))
    source = colab.cloud / "Ana's source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "outputs"))
    is_zip = version == "3.13"
    colab.settings["SOURCE"] = source.name + ".zip" * is_zip
    if is_zip:
        shutil.make_archive(source, "zip", colab.cloud, source.name)
    try:
        kill_and_resume(colab, new_machine)
        assert torches and list(packages.glob("torch-*")) == torches
        assert (packages / "w2v_plugin_hook.pth").exists()
    finally:
        shutil.rmtree(prefix, ignore_errors=True)  # gigabytes


@pytest.mark.slow
def test_the_stop_button_more_time_and_more_recordings(colab):
    endless = options(10**6)
    stopped = colab.run_all(ending=signal.SIGINT, TRAIN_OPTIONS=endless)
    saved = updates_in(colab.results / LAST)
    assert f"saving at update {saved};" in stopped["train"] and not stopped["export"]

    # The run has had its time by now, and so ends. It goes on when it is given more.
    spent = torch.load(colab.results / LAST, weights_only=True)["extra_state"]
    short = f"{spent['training_time']:.2f}s"
    colab.run_all(last_cell="train", TRAIN_OPTIONS=endless, TIME=short)
    ended = updates_in(colab.results / LAST)
    longer = colab.run_all(last_cell="train", TRAIN_OPTIONS=options(ended + 20), TIME="2h")
    assert f"at update {ended}\n" in longer["train"]
    assert updates_in(colab.results / LAST) == ended + 20

    with zipfile.ZipFile(colab.results / "data.zip") as data:
        held_out = data.read("valid.wrd")
    record(colab.cloud / RECORDINGS, range(30, 45))
    grown = colab.run_all(last_cell="train", TRAIN_OPTIONS=options(10))
    assert "round 2 trains on from" in grown["train"] and updates_in(colab.results / LAST) == 10
    with zipfile.ZipFile(colab.results / "data.zip") as data:
        assert data.read("valid.wrd") == held_out
        assert len((data.read("train.wrd") + held_out).splitlines()) == 45
    assert sorted(x.name for x in colab.results.rglob("*.pt")) == [BEST, LAST]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind,file", [("onnx", "*.arpa"), ("sherpa-onnx", "tokens.txt"), ("web", "index.html")]
)
def test_each_kind_of_export(request, colab, kind, file):
    if kind == "web":
        request.getfixturevalue("runtime")  # which skips without npm or its registry
    noise = options(2, rate=1e-9)  # which any language model improves
    shown = colab.run_all(TRAIN_OPTIONS=noise, EXPORT=kind)
    assert "Without the language model" in shown["evaluate"]
    assert list(colab.downloaded(kind).glob(file))


# Single cells, in this process


class Cells(dict):
    """The notebook's variables on a machine like Kaggle's, whose drive is a plain folder."""

    def __init__(self, folder, **settings):
        (folder / "kept/recordings").mkdir(parents=True, exist_ok=True)
        places = {"DRIVE": str(folder / "kept"), "LOCAL": str(folder / "work")}
        self._code = {x.id: x.source for x in read_notebook(**places | settings).cells}
        self.execute("settings", "helpers")

    def execute(self, *cells):
        for cell in cells:
            exec(self._code[cell], self)
        return self


def test_the_notebook_is_valid_and_stores_no_outputs():
    nbformat.validate(notebook := read_notebook())
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_a_failing_command_stops_the_notebook_and_shows_why(tmp_path, capsys):
    cells = Cells(tmp_path).execute("drive")
    with pytest.raises(cells["Stop"], match="status 1"):
        cells.execute("prepare")  # of no recordings
    assert f"w2v prepare: {tmp_path}/kept/recordings" in capsys.readouterr().out
    assert not list(cells["results"].iterdir())


@pytest.mark.parametrize(
    "setting,value",
    [
        ("RECORDINGS", "recording"),
        ("RESULTS", "recordings/results"),
        ("TRY_ON", "new.wav"),
        ("DRIVE", "content/MyDrive"),
        ("SOURCE", "w2v_plugin"),
        ("SOURCE", ""),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, monkeypatch, setting, value):
    monkeypatch.setitem(sys.modules, "google.colab", None)  # also where there is a real one
    monkeypatch.chdir(tmp_path)
    cells = Cells(tmp_path, **{setting: value})
    cells["run"] = lambda *words, **_: pytest.fail(f"ran {words}")
    with pytest.raises(cells["Stop"], match=setting):
        cells.execute("drive", "install")


@pytest.mark.parametrize("has_libtpu", [False, True])
def test_a_git_url_is_installed_with_the_machines_extras(tmp_path, monkeypatch, has_libtpu):
    (repository := tmp_path / "repository").mkdir()
    (repository / "_w2v_plugin_hook.py").touch()
    git = ["git", "-C", repository, "-c", "user.name=Ana", "-c", "user.email=ana@example.org"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    cells, noted = Cells(tmp_path, SOURCE=repository.as_uri()).execute("drive"), []
    run = cells["run"]
    cells["run"] = lambda *x, cwd=None: run(*x) if x[0] == "git" else noted.append((x, cwd))
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", lambda name: has_libtpu and name == "libtpu")
        cells.execute("install")
    words, folder = noted[-1]
    wanted = (".[onnx,tpu]", "torchvision") if has_libtpu else (".[onnx]",)
    assert words[-len(wanted) :] == wanted and (folder / "_w2v_plugin_hook.py").exists()


@pytest.mark.parametrize("words", ["--out mine", "--unlabelled more"])
def test_checkpoints_cannot_be_sent_past_the_drive(tmp_path, words):
    cells = Cells(tmp_path, TRAIN_OPTIONS=words).execute("drive")
    with pytest.raises(cells["Stop"], match="TRAIN_OPTIONS"):
        cells.execute("train")
