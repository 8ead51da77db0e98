"""A plain mistake stops a run before its first update, and the setting that it names goes on."""

import re
import shutil

import pytest

from tests.plugin.helpers import column
from tests.plugin.test_reruns import message
from tests.support import RELEASES, train

SHORT = "optimization.max_update=2"


def setting(run):
    return re.search(r"task\.skip_checks=\S+", message(run))[0]


def shift_labels(data):
    lines = (data / "train.ltr").read_text().splitlines(keepends=True)
    (data / "train.ltr").write_text("".join(lines[1:] + lines[:1]))


def test_shifted_labels_and_a_short_dictionary_stop_the_run(corpus, pretrained, tmp_path):
    shift_labels(data := shutil.copytree(corpus, tmp_path / "data"))
    (data / "dict.ltr.txt").write_text((data / "dict.ltr.txt").read_text().replace("e 1\n", ""))
    run = train(data, pretrained["base"], tmp_path / "run", SHORT, check=False)
    assert "1 line earlier" in message(run) and "write <unk> for 'e'" in message(run)
    assert setting(run) == "task.skip_checks=label_order,dictionary"
    assert not run.logged("train_inner") and not list(run.save_dir.glob("*.pt"))


@pytest.mark.slow
def test_each_check_is_skipped_by_its_own_name(corpus, pretrained, tmp_path):
    shift_labels(data := shutil.copytree(corpus, tmp_path / "data"))
    arguments = data, pretrained["base"], tmp_path / "run", SHORT, "task.normalize=true"
    first = train(*arguments, check=False)
    assert "was trained with False" in message(first) and "task.normalize=null" in message(first)
    second = train(*arguments, setting(first), check=False)
    assert setting(second) == "task.skip_checks=label_order,normalize"
    third = train(*arguments, setting(second))
    assert column(third, "num_updates") == [1, 2] and third.state()["w2v_plugin"]["normalize"]


@pytest.mark.slow
def test_an_old_run_whose_labels_were_mended_goes_on(corpus, tmp_path):
    shutil.copy(RELEASES / "0.1/checkpoint_last.pt", tmp_path / "checkpoint_last.pt")
    data = shutil.copytree(corpus, tmp_path / "data")
    (data / "train.ltr").write_text((data / "train.ltr").read_text().replace("a", "b", 1))
    run = train(data, "gone.pt", tmp_path, cwd=tmp_path)  # the checkpoint's folder is `data`
    assert column(run, "num_updates") == [4]
