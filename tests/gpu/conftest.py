"""These tests use a GPU if there is one, and else Triton's interpreter and eager flex attention."""

import pytest
import torch

from tests.gpu.pretend import hasten_interpreter
from tests.support import write_corpus, write_split
from w2v_plugin.backends import kernels_for


@pytest.fixture
def tuned(monkeypatch):
    """A device on which the tuned kernels are wanted."""
    pytest.importorskip("triton")
    monkeypatch.setenv("W2V_KERNELS", "triton")
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu":
        hasten_interpreter()
        # From 2.10 flex refuses gradients on a CPU, though eagerly it computes them.
        monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    monkeypatch.setattr(kernels_for(torch.empty(0, device=device)), "flex_shapes", frozenset())
    return device


@pytest.fixture(scope="session")
def long_clips(tmp_path_factory):
    """A data folder whose training clips are longer than a block of attention."""
    folder = write_corpus(tmp_path_factory.mktemp("long"), valid=2)
    write_split(folder, "train", ["abcde|" * 3, "ab|", "edcba|" * 3, "cc|dd|"] * 12)
    return folder
