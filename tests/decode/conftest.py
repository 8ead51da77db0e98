import pytest

from tests.decode.models import Oracle
from tests.decode.ngrams import write_arpa


@pytest.fixture(scope="session")
def oracle(tmp_path_factory):
    return Oracle(tmp_path_factory.mktemp("model"))


@pytest.fixture
def lm(tmp_path):
    pytest.importorskip("flashlight.lib.text.decoder.kenlm")
    return write_arpa(tmp_path / "lm.arpa", {"a": -1, "ab": -1, "ca": -1, "bcb": -1.5})
