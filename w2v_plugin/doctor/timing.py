"""The processes of a `speed.Trial`, and what they time with. Each prints its result as JSON.

`prepare SIZES DEVICE FOLDER` writes the inputs and measures the device, and
`train SIZES SECONDS ARGUMENT...` is `fairseq-hydra-train`, timed. SIZES is an architecture as JSON.
Only those two import fairseq, as the benchmarks time other libraries with the rest.
"""

from __future__ import annotations

import json
import string
import sys
import time
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor

from w2v_plugin.backends import Backend, open_backend
from w2v_plugin.backends.base import type_name
from w2v_plugin.doctor.speed import Timing, first_and_steady
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.host import this_host

_RECIPE_TOKENS, _RECIPE_MEMORY = 3_200_000, 15e9
_LEAST_TOKENS = 560_000  # two of the longest clips
_INPUTS, _OUTPUTS = 768, 3072  # of the base model's largest product
_TRIES = 3  # the best counts: a busy moment must not lower the ceiling

RATE = 16000
LONGEST = 17.4  # seconds of a made-up clip
_LETTERS = [*string.ascii_lowercase, "'", "|"]
_LETTERS_A_SECOND = 14.5
# A peer pays once for each new shape, which a long run does not notice. So lengths are few.
_FILES = 16
_COPIES = 1250  # 70 hours, so that an epoch outlasts a measurement


def prepare(sizes: Wav2VecArchitecture, device: str, folder: str) -> dict[str, object]:
    """Writes a random model and a corpus, and returns the device's figures and settings."""
    from w2v_plugin.plugin.stock import write_pretrained

    backend = open_backend(device)
    dtype, _ = backend.choose_precision(torch.bfloat16)
    # A CPU gains nothing from a large batch, and a small GPU cannot hold the recipes'.
    fitting = int(_RECIPE_TOKENS * (backend.memory() or 0) / _RECIPE_MEMORY)
    max_tokens = max(_LEAST_TOKENS, min(_RECIPE_TOKENS, fitting))
    rates = matmul_rates(backend, dtype, max_tokens // sizes.hop)
    torch.manual_seed(0)
    write_pretrained(Path(folder, "model.pt"), sizes, CtcNetwork(sizes, 1).state_dict())
    write_corpus(Path(folder, "data"))
    return {
        "device": backend.describe(),
        "precision": type_name(dtype),
        "max_tokens": max_tokens,
        "memory": backend.memory() or this_host().memory,
        "matmul": max(rates.values()),
    }


def train(sizes: Wav2VecArchitecture, seconds: float) -> None:
    """Runs `fairseq-hydra-train` until `seconds` of it are timed, prints the `Timing` and exits."""
    from w2v_plugin.plugin.stock import WatchedUpdate, train_watched

    clock: Stopwatch | None = None

    def watch(update: WatchedUpdate) -> None:
        nonlocal clock
        clock = clock or Stopwatch(update.backend, sizes, seconds, update.finish)
        if timing := clock.count(update.clips, update.shape):
            print(f"\nresult: {json.dumps(timing._asdict())}", flush=True)
            sys.exit(0)

    train_watched(watch)


class Stopwatch:
    """Times a training loop from inside its process, for `seconds` after a warm-up.

    `finish` must return once the device has made every update so far.
    """

    def __init__(
        self,
        backend: Backend,
        sizes: Wav2VecArchitecture,
        seconds: float,
        finish: Callable[[], object],
    ) -> None:
        self._finish = finish
        self.backend, self._sizes, self._seconds = backend, sizes, seconds
        # An accelerator's allocator and its compiler take longer to settle.
        self._warm_up = 1 if backend.is_host else 2 if backend.compiles_shapes else 10
        self._updates, self._started = 0, 0.0
        self._clips: list[int] = []
        self._shapes: set[Hashable] = set()

    def count(self, clips: list[int], shape: Hashable) -> Timing | None:
        """Counts an update, given its clips' samples. Returns the result once the time is up.

        An accelerator chooses kernels for each new shape, so that begins the measurement anew.
        """
        self._updates += 1
        if shape not in self._shapes and not self.backend.is_host:
            self._shapes.add(shape)
            self._warm_up = max(self._warm_up, self._updates)
        if self._updates <= self._warm_up:
            self._finish()
            if self._updates == 1:  # so that trials of kernels are charged to nobody
                self.backend.forget_peak()
            self._started, self._clips = time.perf_counter(), []
            return None
        self._clips += clips
        timed = self._updates - self._warm_up
        if timed.bit_count() == 1:  # now and then, or the host could queue minutes of work
            self._finish()
        if time.perf_counter() - self._started < self._seconds:
            return None
        self._finish()
        return Timing(
            timed,
            time.perf_counter() - self._started,
            sum(self._clips) / RATE,
            training_flops(self._sizes, self._clips, cached=False),
            self.backend.peak_memory(),
        )


def forward_flops(model: Wav2VecArchitecture, samples: int) -> tuple[int, int]:
    """Counts the operations in one unpadded clip's products: the extractor's and the encoder's."""
    extractor, length, inputs = 0, samples, 1
    for channels, taps, stride in model.conv_layers:
        length = (length - taps) // stride + 1
        extractor += length * channels * inputs * taps
        inputs = channels
    layer = model.dim * (4 * model.dim + 2 * model.ffn_dim + 2 * length)
    positional = model.dim**2 // model.pos_groups * model.pos_kernel
    frame = model.layers * layer + positional + model.project * inputs * model.dim
    return 2 * extractor, 2 * length * frame


def training_flops(model: Wav2VecArchitecture, lengths: Iterable[int], cached: bool) -> int:
    """Counts the operations of training on clips of these lengths, in samples.

    A backward pass costs two forward ones. The extractor has none, and a cache skips it.
    """
    counts = (forward_flops(model, samples) for samples in lengths)
    return sum(3 * encoder + (0 if cached else extractor) for extractor, encoder in counts)


def matmul_rates(backend: Backend, dtype: torch.dtype, rows: int) -> dict[str, float]:
    """Measures each kernel's operations a second in the base model's largest product."""
    x = torch.randn(rows, _INPUTS).to(backend.device, dtype)
    weight = torch.randn(_OUTPUTS, _INPUTS).to(backend.device, dtype)
    kernels = {"F.linear": lambda: F.linear(x, weight)}
    if backend.is_host and torch.backends.mkldnn.is_available():
        onednn = torch.ops.mkldnn._linear_pointwise
        if dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported():
            kernels["oneDNN"] = lambda: onednn(x, weight, None, "none", [], "")
    # A GPU does one product in less time than it takes to launch it and wait for it.
    repeats = 1 if backend.is_host or backend.compiles_shapes else 20

    def rate(kernel: Callable[[], Tensor]) -> float:
        def call() -> Tensor:
            for _ in range(repeats):
                product = kernel()  # XLA computes only what is still referred to
            backend.wait()
            return product

        seconds = min(first_and_steady(call, 0.4)[1] for _ in range(_TRIES))
        return 2 * rows * _INPUTS * _OUTPUTS * repeats / seconds

    return {name: rate(kernel) for name, kernel in kernels.items()}


def clip_lengths(count: int) -> np.ndarray:
    """Draws lengths in samples like train-clean-100's: mostly 12 to 17 s, and 12.7 s on average."""
    random = np.random.default_rng(0)
    full, short = random.normal(14.6, 1.2, count), random.uniform(2, 13.6, count)
    seconds = np.where(random.random(count) < 0.72, full, short).clip(max=LONGEST)
    return (RATE * seconds).astype(int)


def write_corpus(folder: Path) -> None:
    """Writes FLAC files of noise with random letters. Speed does not depend on what is said."""
    folder.mkdir()
    random, rows, labels = np.random.default_rng(0), "", ""
    sizes = np.sort(clip_lengths(1000 * _FILES)).reshape(_FILES, -1).mean(1).astype(int)
    for number, size in enumerate(sizes):
        soundfile.write(folder / f"{number}.flac", random.normal(0, 0.05, size), RATE)
        rows += f"{number}.flac\t{size}\n"
        labels += " ".join(random.choice(_LETTERS, int(_LETTERS_A_SECOND * size / RATE))) + "\n"
    (folder / "train.tsv").write_text(f"{folder}\n{rows * _COPIES}", encoding="utf-8")
    (folder / "train.ltr").write_text(labels * _COPIES)
    (folder / "dict.ltr.txt").write_text("".join(f"{letter} 1\n" for letter in _LETTERS))


if __name__ == "__main__":
    mode, architecture = sys.argv.pop(1), Wav2VecArchitecture.from_dict(json.loads(sys.argv.pop(1)))
    if mode == "prepare":
        print(f"\nresult: {json.dumps(prepare(architecture, *sys.argv[1:]))}", flush=True)
    else:
        train(architecture, float(sys.argv.pop(1)))
