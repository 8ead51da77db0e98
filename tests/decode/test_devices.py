"""An accelerator's shapes, and recognition on several devices."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from tests.decode.devices import pretend_gpus
from tests.decode.models import noise, write_audio
from tests.support import ROOT, environment
from w2v_plugin import InputError, Recognizer, backends
from w2v_plugin.backends.cuda import Cuda
from w2v_plugin.decode import acoustic, batch_plans, replicas
from w2v_plugin.decode.batch_plans import fixed_batches

CLIPS = [noise(0.9 + 0.02 * seed, seed) for seed in range(26)]


@pytest.fixture
def small_batches(monkeypatch):
    """One row of 128 frames, which two of `CLIPS` fill at most."""
    monkeypatch.setattr(batch_plans, "_WIDTHS", (128,))
    monkeypatch.setattr(batch_plans, "DEVICE_BATCH", 128)


@pytest.mark.parametrize(
    ("frames", "most_padding"),
    [
        (np.random.default_rng(0).lognormal(4.5, 0.7, 900).astype(int) + 1, 0.1),
        (np.random.default_rng(0).integers(550, 800, 150), 0.15),
        (np.full(100, 1000), 0.07),
        (np.random.default_rng(0).integers(1, 3001, 70), 0.15),
    ],
    ids=["prompts", "sentences", "windows", "any"],
)
def test_a_pool_gets_few_shapes_and_little_padding(frames, most_padding):
    plan = fixed_batches(frames, 1, 8192)
    placed = [clip for _, rows in plan for row in rows for clip in row]
    assert sorted(placed) == list(range(len(frames)))
    for shape, rows in plan:
        assert len(rows) <= shape.rows and shape.rows * shape.frames <= 8192
        assert all(len(x) <= shape.slots and (frames[x] + 1).sum() <= shape.frames for x in rows)
    assert len({shape for shape, _ in plan}) <= 5
    assert frames.sum() > (1 - most_padding) * sum(x.rows * x.frames for x, _ in plan)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_clip_alone_gets_one_row_that_is_not_much_longer(stride):
    sizes = [*range(1, 3000 // stride, 37), 3000 // stride]
    shapes = [fixed_batches(np.array([size]), 1, 8192, stride)[0][0] for size in sizes]
    assert {shape.rows for shape in shapes} == {1} and len(set(shapes)) == 9
    assert all(n < x.frames <= max(128, 2 * n) for n, x in zip(sizes, shapes, strict=True))


def test_every_gpu_gets_batches_and_the_texts_keep_their_order(oracle, monkeypatch, small_batches):
    launches = pretend_gpus(monkeypatch, 3)
    copies, copy_to = [], replicas._copy_to
    monkeypatch.setattr(replicas, "_copy_to", lambda *x: copies.append(x[1].index) or copy_to(*x))
    recognizer = Recognizer.load(oracle.folder, device="gpu")
    recognizer.transcribe(CLIPS[:4], 16000)
    assert not copies and {gpu for gpu, *_ in launches} == {0}
    for _ in range(2):
        launches.clear()
        texts = [x.text for x in recognizer.transcribe(CLIPS, 16000)]
        assert [gpu for gpu, *_ in launches[:6]] == [0, 1, 2, 0, 1, 2]
    assert texts == [oracle.text(clip) for clip in CLIPS]
    assert copies == [1, 2] and len({shape for *_, shape in launches}) == 1


@pytest.mark.parametrize(("device", "rank", "gpu"), [("cuda:1", None, 1), ("gpu", "0", 0)])
def test_a_gpu_that_was_chosen_works_alone(oracle, monkeypatch, small_batches, device, rank, gpu):
    launches = pretend_gpus(monkeypatch, 3)
    if rank:
        monkeypatch.setenv("LOCAL_RANK", rank)
    Recognizer.load(oracle.folder, device=device).transcribe(CLIPS, 16000)
    assert {used for used, *_ in launches} == {gpu}


def test_a_full_gpu_is_named_and_left_idle(oracle, monkeypatch, small_batches, caplog):
    launches = pretend_gpus(monkeypatch, 3)

    def copy_to(network, device):
        if device.index == 1:
            raise torch.OutOfMemoryError("out of memory")
        return network

    monkeypatch.setattr(replicas, "_copy_to", copy_to)
    Recognizer.load(oracle.folder, device="gpu").transcribe(CLIPS, 16000)
    assert {gpu for gpu, *_ in launches} == {0, 2} and ":1 stays idle" in caplog.text


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("out of memory"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_a_gpu_with_room_for_the_weights_alone_is_given_up(
    oracle, monkeypatch, small_batches, caplog, error
):
    launches = pretend_gpus(monkeypatch, 3)

    def launch(replica, *arguments, usual=replicas._Replica.launch):
        if replica.backend.device.index == 1:
            raise error
        return usual(replica, *arguments)

    monkeypatch.setattr(replicas._Replica, "launch", launch)
    found, alone = (
        Recognizer.load(oracle.folder, device=x).transcribe(CLIPS, 16000) for x in ("gpu", "gpu:0")
    )
    assert [x.text for x in found] == [x.text for x in alone]
    assert {gpu for gpu, *_ in launches} == {0, 2} and caplog.text.count(":1 stays idle") == 1


def test_a_copy_lies_on_its_device_and_leaves_the_network_where_it_was(oracle):
    network = Recognizer.load(oracle.folder, device="cpu").acoustic.replicas.network
    copy = replicas._copy_to(network, torch.device("meta"))
    assert {x.device.type for x in copy.state_dict().values()} == {"meta"}
    assert {x.device.type for x in network.state_dict().values()} == {"cpu"}


def test_a_clip_that_overflows_spoils_no_other_in_a_packed_batch(oracle, monkeypatch):
    pretend_gpus(monkeypatch, 1)
    clips = [noise(0.5), np.sign(noise(0.5)) * np.float32(3e38), noise(0.5, 1)]
    with np.errstate(over="ignore"):
        first, wild, last = Recognizer.load(oracle.folder, device="gpu").stream(clips, 16000)
    assert isinstance(wild, InputError)
    assert [first.text, last.text] == [oracle.text(clips[0]), oracle.text(clips[2])]


def test_tf32_is_off_in_the_network_and_as_it_was_afterwards(oracle, monkeypatch, request):
    pretend_gpus(monkeypatch, 1)
    settings, seen = (torch.backends.cudnn.conv, torch.backends.cuda.matmul), []
    for setting in settings:
        request.addfinalizer(partial(setattr, setting, "fp32_precision", setting.fp32_precision))
        setting.fp32_precision = "tf32"
    recognizer = Recognizer.load(oracle.folder, device="gpu", bf16=False)
    recognizer.acoustic.replicas.network.register_forward_hook(
        lambda *_: seen.extend(x.fp32_precision for x in settings)
    )
    recognizer.transcribe(noise(1), 16000)
    assert seen == ["ieee", "ieee"] and [x.fp32_precision for x in settings] == ["tf32", "tf32"]


def test_plain_kernels_train_without_tf32(monkeypatch):
    monkeypatch.setenv("W2V_KERNELS", "plain")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    Cuda(torch.device("cuda")).tune(torch.float32)
    assert not torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("ids", "libtpu", "chosen", "expected"),
    [
        ("0x1ae0 0x0063", True, None, True),
        ("0x1ae0 0x0042", True, None, False),  # Google's network card
        ("0x8086 0x0063", True, None, False),
        ("0x1ae0 0x0063", False, None, False),
        ("0x1ae0 0x0063", True, "CPU", False),
    ],
)
def test_a_tpu_needs_a_chip_and_libtpu(tmp_path, monkeypatch, ids, libtpu, chosen, expected):
    (tmp_path / "unreadable").mkdir()
    (folder := tmp_path / "0000:00:04.0").mkdir()
    for name, value in zip(("vendor", "device"), ids.split(), strict=True):
        (folder / name).write_text(f"{value}\n")
    monkeypatch.setattr("w2v_plugin.backends._PCI_DEVICES", tmp_path)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: libtpu and name == "libtpu")
    monkeypatch.setenv("PJRT_DEVICE", chosen or "")
    assert (backends.best_present() == "xla") == expected


@pytest.mark.parametrize(("files", "busy"), [(1, False), (3, False), (3, True)])
def test_a_command_takes_a_tpu_only_for_much_audio(
    oracle, w2v, tmp_path, monkeypatch, caplog, files, busy
):
    opened = []

    def open_tpu(name):
        opened.append(name)
        if busy:
            raise RuntimeError("Device or resource busy")
        return backends.open_backends("cpu")

    monkeypatch.setattr(backends, "has_tpu", lambda: True)
    monkeypatch.setattr(acoustic, "open_backends", open_tpu)
    monkeypatch.setattr(acoustic, "_SPARE_FRAMES", 100)
    paths = [write_audio(tmp_path / f"{n}.wav", seed=n) for n in range(files)]
    status, output, _ = w2v("transcribe", oracle.folder, *paths)
    assert (status, output) == (0, "".join(f"{x}\t{oracle.text(x)}\n" for x in paths))
    assert opened == ["tpu"] * (files > 1) and ("did not start" in caplog.text) == busy


_ON_XLA = """
import json, sys
import torch_xla
from w2v_plugin import Recognizer
from w2v_plugin.backends.xla import Xla

model, device, *paths = sys.argv[1:]
places, to_host = set(), Xla.to_host
def watched(backend, tensors):
    places.add(torch_xla._XLAC._get_xla_sharding_spec(tensors[0]) or str(tensors[0].device))
    return to_host(backend, tensors)
Xla.to_host = watched
recognizer = Recognizer.load(model, device=device)
texts = [x.text for x in recognizer.transcribe(paths)]
counters = recognizer.acoustic.replicas.backend.counters()
print(json.dumps({"texts": texts, "places": list(places), **counters}))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "place"), [("tpu", "{devices=[4,1]"), ("xla:2", "xla:2")])
def test_xla_splits_the_rows_over_its_devices_unless_one_is_named(
    oracle, tmp_path, xla, name, place
):
    lengths = [*(11 + n / 7 for n in range(20)), 1, 25, 0.3]
    paths = [write_audio(tmp_path / f"{n}.wav", x, n) for n, x in enumerate(lengths)]
    command = [sys.executable, "-c", _ON_XLA, oracle.folder, name, *paths]
    env = environment(CPU_NUM_DEVICES=4, PJRT_DEVICE="CPU")
    result = json.loads(subprocess.check_output(command, env=env, cwd=ROOT))
    assert result["texts"] == [oracle.text(path) for path in paths]
    assert [x[: len(place)] for x in result["places"]] == [place]
    assert result["compilations"] <= 2 and not result["fallbacks"]
