import pytest

from tests.data.folders import Folder


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "data")
