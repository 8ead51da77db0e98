import pytest

from tests.support import write_corpus, write_split


@pytest.fixture(scope="session")
def long_clips(tmp_path_factory):
    """A data folder whose training clips are longer than a block of attention."""
    folder = write_corpus(tmp_path_factory.mktemp("long"), valid=2)
    write_split(folder, "train", ["abcde|" * 3, "ab|", "edcba|" * 3, "cc|dd|"] * 12)
    return folder
