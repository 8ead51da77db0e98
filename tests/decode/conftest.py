import shutil

import pytest

from tests.decode.exports import export
from tests.decode.models import Oracle
from tests.decode.ngrams import write_arpa
from tests.decode.test_held_out import write_checkpoint
from w2v_plugin.checkpoints.kept_lm import KeptLm, lm_files


@pytest.fixture(scope="session")
def oracle(tmp_path_factory):
    return Oracle(tmp_path_factory.mktemp("model"))


@pytest.fixture
def lm(tmp_path):
    return write_arpa(tmp_path / "lm.arpa", {"a": -1, "ab": -1, "ca": -1, "bcb": -1.5})


@pytest.fixture(scope="session")
def kept_checkpoint(oracle, tmp_path_factory):
    """The oracle's weights, from a run that has kept a language model."""
    record, arpa = lm_files(folder := tmp_path_factory.mktemp("run"), "")
    KeptLm("one", 0, True, 3.0, 0.5, "valid").write(record)
    write_arpa(arpa, {"a": -1, "ab": -1, "ca": -1, "bcb": -1.5})
    return write_checkpoint(oracle, folder / "kept.pt", run="one")


@pytest.fixture(scope="session")
def served(kept_checkpoint, tmp_path_factory):
    pytest.importorskip("onnxruntime")
    return export(kept_checkpoint, tmp_path_factory.mktemp("served"))


@pytest.fixture
def served_copy(served, tmp_path):
    return shutil.copytree(served, tmp_path / "copy")
