"""Pretended GPUs for recognition. They show our own logic, and nothing of CUDA."""

import torch

from tests.gpu.pretend import pretend_gpu
from w2v_plugin.backends.cuda import Cuda
from w2v_plugin.backends.kernels import Kernels


def pretend_gpus(monkeypatch, count, half=torch.bfloat16):
    """GPU n is the device `cpu:n`. Returns a list that gets each batch's GPU, type and shape."""
    pretend_gpu(patch=monkeypatch.setattr)
    launches = []

    def open_gpu(cls, name, for_training):
        return cls(torch.device("cpu", torch.device(name).index or 0))

    def upload_rows(backend, audio):
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        rows = audio.features if audio.samples is None else audio.samples
        launches.append((backend.device.index, dtype or torch.float32, rows.shape))
        return audio

    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setattr(Cuda, "open", classmethod(open_gpu))
    monkeypatch.setattr(Cuda, "present", staticmethod(lambda: count))
    monkeypatch.setattr(Cuda, "native_types", lambda _: [half])
    monkeypatch.setattr(Cuda, "upload_rows", upload_rows)
    monkeypatch.setattr(Cuda.kernels, "attend", Kernels().attend)
    return launches
