"""The notebook's copies on a drive that is full, unreadable or lost in the middle of a copy."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch

from tests.test_notebook import BEST, LAST, Cells


@pytest.fixture
def cells(tmp_path):
    return Cells(tmp_path).execute("drive")


def training(cells):
    return cells["kept_on_drive"](cells["local"] / "checkpoints")


def here(cells, name):
    return cells["local"] / "checkpoints" / name


@pytest.mark.parametrize("whole,cut", [(BEST, LAST), (LAST, BEST)])
@pytest.mark.parametrize("size", [None, 0, 500])
def test_a_copy_that_was_cut_short_gives_way_to_the_other(cells, whole, cut, size):
    results = cells["results"]
    torch.save(torch.arange(100), results / whole)
    if size is not None:
        (results / cut).write_bytes((results / whole).read_bytes()[:size])
    with training(cells):
        assert torch.load(here(cells, cut)).tolist() == list(range(100))
    assert (results / cut).read_bytes() == (results / whole).read_bytes()


@pytest.mark.parametrize("whole,cut", [(BEST, LAST), (LAST, BEST)])
def test_a_full_drive_keeps_its_one_whole_checkpoint(cells, monkeypatch, whole, cut):
    def fill_up(source, target):
        Path(target).write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    torch.save(1, cells["results"] / whole)
    (cells["results"] / cut).write_bytes(b"PK")
    with pytest.raises(cells["Stop"], match="make room"), training(cells):
        for name in (BEST, LAST):
            torch.save(2, here(cells, name))
            os.utime(here(cells, name), (9, 9))
        monkeypatch.setattr(shutil, "copyfile", fill_up)
    assert torch.load(cells["results"] / whole) == 1

    monkeypatch.undo()
    with training(cells):
        pass
    assert [torch.load(cells["results"] / name) for name in (BEST, LAST)] == [2, 2]


def test_a_checkpoint_that_cannot_be_read_is_not_taken_for_none(cells):
    (cells["results"] / LAST).mkdir()  # opening it fails, as on a drive with an outage
    with pytest.raises(cells["Stop"], match="could not be fetched"), training(cells):
        pytest.fail("trained from the start")


def test_no_training_starts_while_the_drive_is_disconnected(cells):
    cells["results"].rmdir()
    with pytest.raises(cells["Stop"], match="not connected"), training(cells):
        pytest.fail("trained from the start")


def test_checkpoints_that_come_after_a_failed_start_are_fetched(cells):
    with training(cells):
        pass
    torch.save(1, cells["results"] / LAST)
    with training(cells):
        assert torch.load(here(cells, LAST)) == 1


def test_a_rerun_leaves_the_same_copy_alone(cells):
    with training(cells):
        torch.save(1, here(cells, LAST))
    os.utime(cells["results"] / LAST, (9, 9))
    with training(cells):
        pass
    assert (cells["results"] / LAST).stat().st_mtime == 9
