"""`w2v train` and `finetune` are fronts to `fairseq-hydra-train`."""

import _thread
import io
import re
import shlex
import shutil
import sys
from dataclasses import replace

import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.plugin.helpers import distance
from tests.support import BIN, execute, tiny_architecture
from w2v_plugin import InputError, finetune
from w2v_plugin.checkpoints.native import HEADER, make_header, write_state
from w2v_plugin.cli.main import main
from w2v_plugin.cli.train_command import setting
from w2v_plugin.corpus.vocabulary import Vocabulary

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
    assert "base_10m" in words and distance(front.state(), again.state()) == 0
    assert front.state("checkpoint_best.pt")["optimizer_history"][-1]["num_updates"] == 2


@pytest.mark.parametrize(
    "hours,amount", [(0.3, "10m"), (0.5, "1h"), (3, "1h"), (4, "10h"), (40, "100h"), (400, "960h")]
)
def test_the_recipe_follows_the_hours(pretrained, tmp_path, capsys, hours, amount):
    import soundfile

    soundfile.write(tmp_path / "a.flac", [0.0] * 360_000, 1000 * 4)  # 90 s
    for name, clips in (("train", round(40 * hours)), ("dev", 1)):
        (tmp_path / f"{name}.tsv").write_text(".\n" + "a.flac\n" * clips)
    (tmp_path / "dict.phn.txt").touch()
    words = ["train", str(tmp_path), "--dry-run", "--device", "xla", "--out", str(tmp_path)]
    assert main([*words, "--model", str(pretrained["base"])]) == 0
    shown = capsys.readouterr().out.split()
    assert {f"base_{amount}", "device=tpu", "dataset.valid_subset=dev", "task.labels=phn"} <= {
        *shown
    }


def test_a_wide_model_gets_a_large_recipe_even_when_its_first_file_is_gone(
    corpus, tmp_path, capsys
):
    header = make_header(replace(tiny_architecture(), dim=1024), Vocabulary(("a",)), True, 16000)
    write_state({HEADER: header, "optimizer_history": []}, tmp_path / "checkpoint_last.pt")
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


@pytest.mark.slow
def test_in_a_notebook_an_interrupt_saves_and_a_second_call_resumes(
    corpus, pretrained, tmp_path, monkeypatch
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
        until(100000)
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
