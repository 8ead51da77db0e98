"""Runs an exported graph through ONNX Runtime, in the place of `Replicas`.

The graph takes one clip. Cores that share a short clip wait for each other at every operator, so
short clips run side by side in lanes, where there are enough of them. A long clip gets all cores,
which also keeps a single matrix of its attention in memory.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from w2v_plugin.backends import Backend
from w2v_plugin.backends.kernel_checks import first_line
from w2v_plugin.batching.packing import Shape
from w2v_plugin.checkpoints.onnx_folder import WAY_OUT, OnnxModel, graph_input, read_folder
from w2v_plugin.decode.batch_plans import Plan
from w2v_plugin.decode.readout import Outputs, Readout
from w2v_plugin.decode.windows import WINDOW, Emissions
from w2v_plugin.errors import InputError, how_to_install
from w2v_plugin.host import this_host, torch_name

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL = 4  # the only level that ONNX Runtime may log, as it raises its errors too
_MOST_LANES = 8
_LANE_MEMORY = 1e9  # bytes, for the activations of a window
_BUSY = 0.75  # the share of the time in which lanes must have work


def load_onnx(
    path: Path, device: str, bf16: bool | None, blank: object, language: str | None
) -> OnnxModel:
    """Opens a graph, or refuses the options of `Recognizer.load` that cannot apply to it."""
    for option, value in {"--bf16": bf16 or None, "--blank": blank, "--language": language}.items():
        if value is not None:
            what = "precision" if option == "--bf16" else option[2:]
            raise InputError(
                f"{path}: an ONNX graph's {what} is fixed when it is exported. Leave {option} out."
            )
    kind, _, number = torch_name(device).partition(":")
    if kind not in ("auto", "cpu", "cuda"):
        raise InputError(
            f"{path}: an ONNX export runs on a CPU or a CUDA GPU, and not on {device}. Leave "
            "--device out, or give the checkpoint that it was exported from."
        )
    if not path.is_file():
        raise InputError(f"{path} is missing. {WAY_OUT}")
    gpu = int(number or 0) if kind == "cuda" else None
    return read_folder(OnnxGraph(path, torch.get_num_threads(), gpu))


def _onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it reads this as it loads
    try:
        import onnxruntime
    except ImportError as error:
        raise InputError(
            f"an ONNX export needs onnxruntime to run ({error}). {how_to_install('onnx')}"
        ) from None
    return onnxruntime


class OnnxGraph:
    """A session of ONNX Runtime. A run uses its caller's thread, and shares the other `threads`."""

    def __init__(self, path: Path, threads: int, gpu: int | None = None) -> None:
        self.path, self.threads, self.gpu = path.absolute(), threads, gpu
        self._opened = _state_of(path)
        self._session = session = _open_session(path, threads, gpu)
        self.metadata: dict[str, str] = session.get_modelmeta().custom_metadata_map
        inputs = {x.name: x.shape for x in session.get_inputs()}
        if [*inputs] not in (["audio"], ["features"]):
            raise InputError(
                f"{path}: `w2v export` did not write this graph, as it takes {', '.join(inputs)} "
                "and not audio or features. Give the model that it was made from."
            )
        (self._input,) = inputs
        self.feature_dim: int | None = inputs["features"][-1] if "features" in inputs else None

    @property
    def size(self) -> int:
        """The bytes of its files."""
        return sum(size for size, _ in self._opened)

    def is_unchanged(self) -> bool:
        """Returns whether its files are still those that it was loaded from."""
        return _state_of(self.path) == self._opened

    def logits(self, values: np.ndarray, options: Any = None) -> np.ndarray:
        """Maps one clip's samples or features to (frames, symbols)."""
        try:
            feed = {self._input: values[None]}
            return self._session.run(["logits"], feed, options or _run_options())[0][0]
        except Exception as error:  # its errors have no narrower class in common
            raise InputError(
                f"{self.path}: ONNX Runtime cannot run it ({first_line(error)}). If memory is "
                "short, lower OMP_NUM_THREADS. Otherwise export the model again."
            ) from None


def _state_of(path: Path) -> list[tuple[int, int]]:
    files = path, path.with_name(f"{path.name}.data")
    return [(x.st_size, x.st_mtime_ns) for x in map(os.stat, filter(os.path.isfile, files))]


def _run_options() -> Any:
    options = _onnxruntime().RunOptions()
    options.log_severity_level = _FATAL
    return options


def _open_session(path: Path, threads: int, gpu: int | None) -> Any:
    runtime = _onnxruntime()
    no_gpu = InputError(
        f"{path}: this onnxruntime cannot use the GPU. Install an onnxruntime-gpu that suits your "
        "CUDA in its place, or leave --device out to use the CPU."
    )
    providers: list[Any] = [_CPU]
    if gpu is not None:
        if _CUDA not in runtime.get_available_providers():
            raise no_gpu
        # By default it would time every convolution again for each length of clip.
        cuda = {"device_id": gpu, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
        providers.insert(0, (_CUDA, cuda))
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _FATAL, threads
    options.enable_mem_pattern = False  # it would keep a plan for each length of clip
    # Threads that spin take cores from those that read and search.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        session = runtime.InferenceSession(path, options, providers)
    except Exception as error:  # its errors have no narrower class in common
        weights = path.with_name(f"{path.name}.data")
        if weights.name in str(error) and not weights.is_file():
            raise InputError(
                f"{path} has its weights in {weights.name}, which is missing. {WAY_OUT}"
            ) from None
        raise InputError(
            f"{path}: ONNX Runtime {runtime.__version__} cannot load it ({first_line(error)}). "
            f"{WAY_OUT}"
        ) from None
    if gpu is not None and _CUDA not in session.get_providers():  # it falls back to the CPU
        raise no_gpu
    session.disable_fallback()
    return session


class OnnxRunner:
    """Has the methods of `Replicas`, for batches of one clip."""

    device_count = 1

    def __init__(self, model: OnnxModel, outputs: Outputs, host: Backend) -> None:
        self.backend, self._readout = host, Readout(outputs, host.device)
        self._architecture = model.architecture
        self._graph = graph = model.graph
        room = (this_host().memory - 2 * graph.size) // _LANE_MEMORY  # beside a second session
        lanes = min(graph.threads, _MOST_LANES, int(room))
        self._lanes = max(lanes, 1) if graph.gpu is None else 1

    @cached_property
    def _graph_of_lanes(self) -> OnnxGraph:
        """A second session, whose threads and the lanes' add up to those of the first."""
        first = self._graph
        if not first.is_unchanged():
            return first
        return OnnxGraph(first.path, first.threads - self._lanes + 1)

    def plan(self, frames: np.ndarray) -> Iterable[Plan]:
        """Puts the longest first, so that the lanes end together."""
        order = np.argsort(-frames, kind="stable").tolist()
        return [(Shape(1, int(frames[clip]), 1, 1), [[clip]]) for clip in order]

    def collate(self, rows: list[list[np.ndarray]], shape: Shape) -> np.ndarray:
        return rows[0][0]

    def run(self, batches: Sequence[np.ndarray], log_probs: bool) -> Iterator[list[Emissions]]:
        """Yields each clip's output in order."""
        sizes = self._architecture
        for is_short, group in groupby(
            batches, lambda clip: sizes.frames(len(clip)) <= WINDOW // sizes.steps
        ):
            clips = list(group)
            lengths = list(map(len, clips))
            lanes = self._lanes
            if not is_short or sum(lengths) < _BUSY * lanes * max(lengths):
                lanes = 1
            for logits in self._logits(clips, lanes):
                read = self._readout(torch.from_numpy(logits))[: 3 if log_probs else 2]
                yield [self._readout.emissions(*(x.numpy() for x in read))]

    def _logits(self, clips: list[np.ndarray], lanes: int) -> Iterator[np.ndarray]:
        """Maps as `map_ahead` does, but breaks off the clips under way at Ctrl-C."""
        graph, options = self._graph_of_lanes if lanes > 1 else self._graph, _run_options()

        def logits(clip: np.ndarray) -> np.ndarray:
            return graph.logits(graph_input(graph, self._architecture, clip), options)

        with ThreadPoolExecutor(lanes) as threads:
            waiting = (threads.submit(logits, clip) for clip in clips)
            try:
                running = deque(islice(waiting, 2 * lanes))
                while running:
                    yield running.popleft().result()
                    running.extend(islice(waiting, 1))
            finally:
                options.terminate = True
