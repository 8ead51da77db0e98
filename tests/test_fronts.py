"""`w2v train` and `finetune` are fronts to `fairseq-hydra-train`."""

import _thread
import io
import re
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.batching.sources import write_sources
from tests.plugin.helpers import distance
from tests.support import BIN, execute, tiny_architecture
from w2v_plugin import InputError, finetune
from w2v_plugin.checkpoints.native import HEADER, make_header, write_state
from w2v_plugin.checkpoints.run_state import RunState
from w2v_plugin.cli.main import main
from w2v_plugin.corpus.split import load_split
from w2v_plugin.run.command import setting
from w2v_plugin.text.labels import read_dictionary

SMALL = {"dataset.max_tokens": 64000, "distributed_training.distributed_world_size": 1}


@pytest.mark.slow
def test_the_printed_command_is_the_same_run(corpus, pretrained, tmp_path):
    data = shutil.copytree(corpus, tmp_path / "it's, é")
    command = [BIN / "w2v", "train", data, "optimization.max_update=2", "--device", "cpu"]
    command += ["--model", pretrained["base"], *(f"{k}={v}" for k, v in SMALL.items())]
    front = execute(command, tmp_path / "checkpoints", cwd=tmp_path)
    program, *words = shlex.split(re.search(r"^\$ (.*)", front.output, re.M)[1])
    (tmp_path / "again").mkdir()
    again = execute([BIN / program, *words], tmp_path / "again/checkpoints", cwd=tmp_path / "again")
    assert "auto" in words and distance(front.state(), again.state()) == 0
    assert front.state("checkpoint_best.pt")["optimizer_history"][-1]["num_updates"] == 2


@pytest.mark.parametrize(
    "hours,amount", [(0.3, "10m"), (0.5, "1h"), (3, "1h"), (4, "10h"), (40, "100h"), (400, "960h")]
)
def test_a_published_recipe_follows_the_hours(pretrained, tmp_path, capsys, hours, amount):
    import soundfile

    soundfile.write(tmp_path / "a.flac", [0.0] * 360_000, 1000 * 4)  # 90 s
    for name, clips in (("train", round(40 * hours)), ("dev", 1)):
        (tmp_path / f"{name}.tsv").write_text(".\n" + "a.flac\n" * clips)
    (tmp_path / "dict.phn.txt").touch()
    words = ["train", str(tmp_path), "--dry-run", "--device", "xla", "--out", str(tmp_path)]
    words += ["lr_scheduler.final_lr_scale=0.1"] * (hours < 30)  # which no plan has
    assert main([*words, "--model", str(pretrained["base"])]) == 0
    shown = capsys.readouterr().out.split()
    assert {f"base_{amount}", "device=tpu", "dataset.valid_subset=dev", "task.labels=phn"} <= {
        *shown
    }


@pytest.mark.parametrize(
    "words,minutes",
    [
        (["dataset.train_subset=a,b"], 6),
        (["+dataset.train_subset='a, b'"], 6),
        ([setting("dataset.train_subset", ["b", "é"])], 12),
        (["--train-splits", "b, é", "--multirun"], 12),
        (["dataset.train_subset=a,b", "--multirun"], 1.5),
        (["dataset.train_subset=[a,b],[a,'é']", "--multirun"], 6),
    ],
)
def test_the_hours_are_those_of_all_training_splits(pretrained, tmp_path, capsys, words, minutes):
    import soundfile

    soundfile.write(tmp_path / "a.flac", [0.0] * 360_000, 1000 * 4)  # 90 s
    for name, clips in {"a": 1, "b": 3, "é": 5, "valid": 2}.items():
        (tmp_path / f"{name}.tsv").write_text(".\n" + "a.flac\n" * clips)
        (tmp_path / f"{name}.ltr").write_text("a |\n" * clips)
    (tmp_path / "dict.ltr.txt").touch()
    command = ["train", str(tmp_path), "--dry-run", "--device", "cpu", "--out", str(tmp_path)]
    assert main([*command, "--model", str(pretrained["base"]), *words]) == 0
    assert capsys.readouterr().out.startswith(f"{minutes:.1f} minutes of speech")


def test_the_advice_for_merged_sources_is_one_run_of_a_sweep(tmp_path, capsys):
    words = ["train", str(write_sources(tmp_path)), "--model", "m.pt", "--recipe", "demo"]
    assert main([*words, "--device", "cpu", "--multirun", "--dry-run"]) == 0
    advised = shlex.split(" ".join(re.findall(r", add (.*)", capsys.readouterr().out)))
    parsed = OverridesParser.create().parse_overrides(advised)
    assert [override.is_sweep_override() for override in parsed] == [False] * 3


def test_a_flag_and_its_setting_are_not_both_taken(corpus, capsys):
    words = ["train", str(corpus), "--model", "m.pt", "--dry-run", "--mix-temperature", "2"]
    assert main([*words, "+task.mix_temperature=3"]) == 1
    assert "task.mix_temperature is set by --mix-temperature already" in capsys.readouterr().err
    for flag, message in (("1,x", "is not numbers with commas"), ("1,2", "not allowed with")):
        with pytest.raises(SystemExit):
            main([*words, "--mix-weights", flag])
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_both_fronts_mix_splits_as_a_user_types_them(pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, options = write_sources(tmp_path / "data"), {**SMALL, "optimization.max_update": 2}
    command = [BIN / "w2v", "train", data, "--model", pretrained["base"], "--device", "cpu"]
    command += ["--train-splits", "train_a,train_b", "--mix-weights", "1,3"]
    command += ["--valid-splits", "valid_b,valid_a", *(f"{k}={v}" for k, v in options.items())]
    typed = execute(command, tmp_path / "checkpoints", cwd=tmp_path)
    assert re.search(r"train_b has .* 75.0% of the audio", typed.output)
    options |= {"dataset.train_subset": ["train_a", "train_b"], "task.mix_weights": [0.25, 0.75]}
    options |= {"dataset.valid_subset": "valid_b, valid_a"}
    called = torch.load(
        finetune(data, pretrained["base"], out="py", device="cpu", overrides=options)
    )
    assert distance(called, typed.state()) == 0
    assert called["extra_state"]["history"] == typed.state()["extra_state"]["history"]


def follow(advice, data, model, folder, capsys):
    """Runs the command that `w2v train` prints when it is given these words."""
    words = ["train", str(data), "--model", str(model), "--device", "cpu", "--out", str(folder)]
    words += ["optimization.max_update=2", *(f"{k}={v}" for k, v in SMALL.items()), "--dry-run"]
    main(words)
    advised = shlex.split(" ".join(re.findall(advice, "".join(capsys.readouterr()))))
    assert main([*words, *advised]) == 0
    program, *words = shlex.split(re.search(r"^\$ (.*)", capsys.readouterr().out, re.M)[1])
    return execute([BIN / program, *words], folder)


@pytest.mark.slow
def test_the_advice_for_merged_sources_works(pretrained, tmp_path, capsys):
    data = write_sources(tmp_path / "data")
    run = follow(r", add (.*)", data, pretrained["base"], tmp_path, capsys)
    shares = dict(re.findall(r"mix: (\w+) has .* ([\d.]+)% of the audio", run.output))
    assert float(shares["train_b"]) == pytest.approx(38.7, abs=1)  # it has 28% of the hours
    assert all(run.logged(split) for split in ("valid", "valid_a", "valid_b"))


@pytest.mark.slow
def test_the_advice_for_a_folder_without_validation_works(corpus, pretrained, tmp_path, capsys):
    data = shutil.copytree(corpus, tmp_path / "data", ignore=shutil.ignore_patterns("valid*"))
    run = follow(r"or add (\S+)\.", data, pretrained["base"], tmp_path, capsys)
    assert "at update 2, not validated" in run.output


def test_a_wide_model_gets_a_large_recipe_even_when_its_first_file_is_gone(
    corpus, tmp_path, capsys
):
    vocabulary = read_dictionary(corpus / "dict.ltr.txt")
    header = make_header(replace(tiny_architecture(), dim=1024), vocabulary, True, 16000)
    data = {"train": [load_split(corpus, "train", "ltr", None).identity], "valid": {}}
    run = RunState(train_iterator={"epoch": 1}, data=data).stored()
    write_state({HEADER: header, "model": {}, **run}, tmp_path / "checkpoint_last.pt")
    main(["train", str(corpus), "--model", "gone.pt", "--dry-run", "--out", str(tmp_path)])
    assert "--config-name large_10m" in capsys.readouterr().out


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.text(st.sampled_from("ae1.-_/@ ,'\"é[]=$:"), min_size=1) | st.sampled_from(["null", "1e3"])
)
def test_hydra_reads_text_back_as_it_was(text):
    assert OverridesParser.create().parse_override(setting("key", text)).value() == text


class Notebook(io.StringIO):
    """Interrupts the kernel when it has been shown a validation."""

    def write(self, text):
        if text.startswith("update 2: valid"):
            _thread.interrupt_main()
        return super().write(text)


@pytest.fixture
def interruptible():
    """After a script's `&` pytest ignores SIGINT, and `interrupt_main` would do nothing."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.slow
def test_in_a_notebook_an_interrupt_saves_and_a_second_call_resumes(
    corpus, pretrained, tmp_path, monkeypatch, interruptible
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    monkeypatch.setattr(sys, "stdout", cell := Notebook())
    options = {**SMALL, "dataset.validate_interval_updates": 2, "optimization.lr": [0.001]}

    def until(update):
        overrides = {**options, "optimization.max_update": update}
        return finetune(
            corpus, pretrained["base"], recipe="demo", device="cpu", overrides=overrides
        )

    with pytest.raises(KeyboardInterrupt):
        until(500)
    done = torch.load("checkpoints/checkpoint_last.pt")["optimizer_history"][-1]["num_updates"]
    assert f"saving at update {done}" in cell.getvalue() and " left, loss " in cell.getvalue()
    assert until(done + 1).samefile("checkpoints/checkpoint_best.pt")
    assert f"checkpoint_last.pt at update {done}\n" in cell.getvalue()


def test_a_bad_setting_raises_its_message(corpus, pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"^There is no option model\.mask_probb\. The nearest"):
        finetune(corpus, pretrained["base"], overrides=["model.mask_probb=1"])
    with pytest.raises(InputError, match="set by --model already"):
        finetune(corpus, pretrained["base"], overrides={"model.w2v_path": "x"})
    with pytest.raises(InputError, match="makes one run"):
        finetune(corpus, pretrained["base"], overrides=["--multirun"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options,expected",
    [
        ({"hydra.run.dir": "run"}, "run/checkpoints/checkpoint_best.pt"),
        ({"dataset.disable_validation": True}, "checkpoints/checkpoint_last.pt"),
        ({"checkpoint.no_save": True}, None),
    ],
)
def test_the_result_is_this_runs_own(corpus, pretrained, tmp_path, monkeypatch, options, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/checkpoint_best-other.pt").touch()
    overrides = {**SMALL, **options, "optimization.max_update": 2}
    found = finetune(corpus, pretrained["base"], recipe="demo", device="cpu", overrides=overrides)
    assert (found and found.resolve()) == (expected and tmp_path / expected)


def test_the_clock_of_a_timed_run_starts_before_torch_is_imported():
    code = "import sys, w2v_plugin.cli.train; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
