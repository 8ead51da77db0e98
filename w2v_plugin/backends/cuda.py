"""NVIDIA GPUs: the kernels, the back end, and CUDA graphs.

The host never waits for the GPU within a step. Even so, Python needs longer to launch a base
model's update than a large GPU needs to run it, so `CudaGraphs` records the kernels once for each
shape, and from then on launches them as one. Dimension letters are those of `nn.layout`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from w2v_plugin.backends.base import Backend, Graphs, Parts, Program, Tree, shapes_of, tensors_of
from w2v_plugin.backends.kernel_checks import (
    errors_of_each,
    excess,
    first_line,
    wanted_kernels,
    warn_of_fallback,
)
from w2v_plugin.backends.kernels import Kernels
from w2v_plugin.errors import InputError

# Before Ampere, Triton's products do not use the tensor cores, and there is no TF32.
_TURING, _AMPERE = (7, 5), (8, 0)
_SUMS = 4093  # that stand for a tensor in the check; a prime, so that they cut across rows
_TOLERANCE = 0.05  # some backward kernels add in an order that varies, in half precision
_MOST_QUEUED = 4  # replays: each keeps a batch on the device


class CudaKernels(Kernels):
    """The operations for which a GPU must not use torch's default."""

    compiles_flex = True
    # An estimate: with a mask there is no flash kernel, and each head reads T x T values.
    dense_attention_price = 4.0

    def filter(self, samples: Tensor, weight: Tensor, stride: int) -> Tensor:
        """Filters exactly under TF32 too, where three products of parts give one of fp32."""
        if not self.rounds_fp32_products:
            return super().filter(samples, weight, stride)
        windows = samples.unfold(1, weight.shape[1], stride)
        high, high_weight = _leading_bits(windows), _leading_bits(weight)
        parts = torch.cat([high, windows - high, windows], -1)
        return parts @ torch.cat([high_weight, high_weight, weight - high_weight], -1).t()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float) -> Tensor:
        """Attends without cuDNN, which from the H100 on is torch's choice for a masked attention.

        It is reported to give NaN gradients where a row's scores are all far below zero, as in
        this model's last layers (pytorch issue 196678).
        """
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return super().attend(query, key, value, mask, p)


def _leading_bits(x: Tensor) -> Tensor:
    """Returns the part of an fp32 number that TF32 holds. The compiler would drop two casts."""
    return (x.detach().view(torch.int32) & -(2**13)).view(torch.float32)


class Cuda(Backend):
    kernels = CudaKernels()
    records_graphs = reports_full_memory = runs_from_any_thread = holds_features = True
    compile_gain = 0.3  # an estimate: Python launches a step more slowly than a large GPU runs it
    frame_multiple = 16  # or SDPA pads its mask again in every layer

    @classmethod
    def open(cls, name: str, for_training: bool) -> Backend:
        if not torch.cuda.is_available():
            raise InputError("torch sees no GPU here. Check the driver, or use the CPU.")
        index = torch.device(name).index  # each thread has a current GPU of its own
        if index is not None and index >= cls.present():
            raise InputError(f"There is no GPU {index}: torch sees {cls.present()}, from 0 on.")
        return cls(torch.device("cuda", torch.cuda.current_device() if index is None else index))

    @classmethod
    def open_all(cls, name: str) -> list[Backend]:
        """Opens every visible GPU, unless the name, the program or its launcher has chosen one."""
        first = cls.open(name, for_training=False)
        if ":" in name or first.device.index or "LOCAL_RANK" in os.environ:
            return [first]
        return [first, *(cls.open(f"cuda:{n}", False) for n in range(1, cls.present()))]

    @staticmethod
    def present() -> int:
        """Returns the number of GPUs. Asking starts nothing, so ranks can still be spawned."""
        return torch.cuda.device_count()

    @staticmethod
    def select(index: int) -> None:
        """Sets the GPU that `open` and NCCL will take."""
        torch.cuda.set_device(index)

    def describe(self) -> str:
        return f"GPU ({torch.cuda.get_device_name(self.device)})"

    def memory(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    def peak_memory(self) -> int:
        """Returns the most that torch's allocator took from the driver, graphs' memory included."""
        return torch.cuda.max_memory_reserved(self.device)

    def usable_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)

    def forget_peak(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)

    def native_types(self) -> list[torch.dtype]:
        with torch.cuda.device(self.device):
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return [torch.bfloat16, torch.float16] if has_bf16 else [torch.float16]

    def exact_fp32(self) -> contextlib.AbstractContextManager[None]:
        return _WITHOUT_TF32

    def _lacks_for_triton(self, products: bool) -> str | None:
        least = _AMPERE if products else _TURING
        if wanted_kernels() == "triton" or torch.cuda.get_device_capability(self.device) >= least:
            return None
        return "this GPU's compute capability is below {}.{}".format(*least)

    def tune(self, dtype: torch.dtype) -> list[str]:
        """Has cuDNN try its algorithms, which pays with so few shapes, and allows TF32 in fp32.

        In half precision the only fp32 product is the one that must stay exact.
        """
        if wanted_kernels() == "plain":
            torch.backends.cudnn.allow_tf32 = False  # on by default
            return []
        torch.backends.cudnn.benchmark = True
        lines = ["convolutions: cuDNN's fastest for each shape"]
        if dtype == torch.float32 and torch.cuda.get_device_capability(self.device) >= _AMPERE:
            torch.set_float32_matmul_precision("high")
            self.kernels.rounds_fp32_products = True
            lines.append("products: TF32")
        return lines

    def upload(self, tensor: Tensor) -> Tensor:
        """Copies through pinned memory, as a copy from pageable memory may wait for the queue."""
        with torch.cuda.device(self.device):
            return tensor.pin_memory().to(self.device, non_blocking=True)

    def upload_rows(self, tensors: Tree) -> Tree:
        """Copies on a stream of its own, beside the step. Only the calling thread waits."""
        stream, user = _upload_stream(self.device), torch.cuda.default_stream(self.device)

        def send(tensor: Tensor) -> Tensor:
            sent = tensor if tensor.device == self.device else self.upload(tensor)
            sent.record_stream(user)  # or its memory could be reused while the step reads it
            return sent

        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            tensors = tree_map_only(Tensor, send, tensors)
            stream.synchronize()
        return tensors

    def host_buffer(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        with torch.cuda.device(self.device):
            return super().host_buffer(size, dtype).pin_memory()

    def assemble(self, size: Sequence[int], dtype: torch.dtype, parts: Parts) -> Tensor:
        """Assembles on the device, on the upload stream. The parts must be pinned, or written."""
        stream = _upload_stream(self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            whole = torch.zeros(size, dtype=dtype, device=self.device)
            for index, part in parts:
                whole[index].copy_(part, non_blocking=True)
            whole.record_stream(torch.cuda.default_stream(self.device))
            stream.synchronize()
        return whole

    def start_download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Queues the copies now, so that they do not wait for what is queued later."""
        with torch.cuda.device(self.device):
            pinned = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            done = torch.cuda.current_stream().record_event()

        def finish() -> list[Tensor]:
            done.synchronize()
            # Pinned memory is scarce, so the results leave it.
            return [torch.empty(x.shape, dtype=x.dtype).copy_(x) for x in pinned]

        return finish

    def seed(self, number: int) -> Tensor | None:
        """Seeds the GPU's generator too, whose seed a graph reads at each replay."""
        torch.cuda.manual_seed(number)
        return super().seed(number)

    def record(self, function: Program, state: Sequence[Tensor]) -> Graphs:
        return CudaGraphs(function, state, self.device)

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)


@functools.cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _WithoutTf32:
    """Turns TF32 off while any thread is inside, and then restores the process's settings.

    cuDNN's is on by default, and a program that calls us may have turned cuBLAS's on.
    """

    def __init__(self) -> None:
        self._lock, self._inside = threading.Lock(), 0
        self._changed: list[Any] = []

    def __enter__(self) -> None:
        with self._lock:
            self._inside += 1
            for setting in (torch.backends.cudnn.conv, torch.backends.cuda.matmul):  # type: ignore[attr-defined]
                if setting.fp32_precision == "tf32":
                    setting.fp32_precision = "ieee"
                    self._changed.append(setting)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            while self._changed and not self._inside:
                self._changed.pop().fp32_precision = "tf32"


_WITHOUT_TF32 = _WithoutTf32()


class CudaGraphs(Graphs):
    """A function as one CUDA graph for each shape of its arguments.

    A shape's first call runs the function and its graph from the same state, and compares them.
    """

    _all: ClassVar[weakref.WeakSet[CudaGraphs]] = weakref.WeakSet()

    def __init__(self, function: Program, state: Sequence[Tensor], device: torch.device) -> None:
        self._function, self._state, self._device = function, list(state), device
        self._graphs: dict[tuple[Any, ...], _RecordedGraph] = {}
        self._checked: set[tuple[Any, ...]] = set()
        self._queued: deque[torch.cuda.Event] = deque()
        self._marks: dict[int, tuple[torch.cuda.Event, Tensor]] = {}
        self._all.add(self)

    def __call__(self, *arguments: Any) -> list[Tensor]:
        shapes = shapes_of(arguments)
        if not self.fault and shapes not in self._checked:
            if (results := self._check(shapes, arguments)) is not None:
                return results
        elif not self.fault and shapes not in self._graphs:
            self._record(shapes, arguments)
        if self.fault:
            return self._function(*arguments)
        results = self._graphs[shapes].run(arguments)
        self._queued.append(torch.cuda.current_stream(self._device).record_event())
        if len(self._queued) > _MOST_QUEUED:
            self._queued.popleft().synchronize()
        return results

    def release(self) -> None:
        while self._queued:  # their memory must not be handed out while they run
            self._queued.pop().synchronize()
        self._graphs.clear()

    def mark(self, number: int, final: Tensor) -> None:
        """Records an external event: a node of the graph, for which other streams can wait."""
        if number not in self._marks:
            self._marks[number] = torch.cuda.Event(external=True), final
        self._marks[number][0].record()

    @contextlib.contextmanager
    def after(self, number: int) -> Iterator[None]:
        _side_stream(self._device).wait_event(self._marks[number][0])
        with torch.cuda.stream(_side_stream(self._device)):
            yield

    def _marks_hold(self) -> bool:
        """Returns whether work that waits for a mark of the last call finds its tensor finished."""
        early = []
        for number, (_, final) in self._marks.items():
            with self.after(number):
                early.append(_checksums(final))
        torch.cuda.synchronize(self._device)
        return all(
            map(torch.equal, early, (_checksums(final) for _, final in self._marks.values()))
        )

    def _check(self, shapes: tuple[Any, ...], arguments: Any) -> list[Tensor] | None:
        """Records and checks a graph. Returns its results, or None with the state as it was."""
        self.release()  # or a plain call would need as much memory again beside the graphs
        before = [x.detach().to("cpu", copy=True) for x in self._state]
        random = torch.cuda.get_rng_state(self._device)

        def restore() -> None:
            torch.cuda.set_rng_state(random, self._device)
            for tensor, old in zip(self._state, before, strict=True):
                tensor.detach().copy_(old)

        def effects(results: list[Tensor]) -> list[Tensor]:
            changes = (x - y.to(x.device) for x, y in zip(self._state, before, strict=True))
            return [*map(_checksums, results), *map(_checksums, changes)]

        for _ in range(2):  # the first call compiles and tunes, which may draw random numbers
            with self._on_side_stream():
                expected = effects(self._function(*arguments))
            restore()
        self._record(shapes, arguments)
        if not self.fault:
            results = self._graphs[shapes].run(arguments)
            fault = None if self._marks_hold() else "signals a gradient before it is finished"
            error = float(errors_of_each(effects(results), expected).max())
            if not (fault := excess(error, _TOLERANCE) or fault):
                self._checked.add(shapes)
                return results
            self._give_up(fault)
        restore()
        return None

    def _record(self, shapes: tuple[Any, ...], arguments: Any) -> None:
        """Records a graph, which runs no kernel. Graphs share memory, as one runs at a time."""
        inputs = tree_map_only(Tensor, torch.zeros_like, arguments)
        other = next((known.graph.pool() for known in self._graphs.values()), None)
        graph, pool = torch.cuda.CUDAGraph(), other or torch.cuda.graph_pool_handle()
        generator = torch.cuda.default_generators[self._device.index]
        untouched = generator.clone_state()
        try:
            with self._on_side_stream():
                torch.cuda.empty_cache()
                # The loader's threads go on pinning and uploading meanwhile.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    outputs = self._function(*inputs)
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            # A recording that CUDA rejects leaves the generator and the allocator expecting more.
            generator.graphsafe_set_state(untouched)
            for graphs in self._all:  # theirs would go on with the generator's old state
                graphs.release()
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, pool)
                torch._C._cuda_releasePool(self._device.index, pool)
            self._give_up(f"could not be recorded ({first_line(error.__context__ or error)})")
        else:
            self._graphs[shapes] = _RecordedGraph(graph, tensors_of(inputs), outputs)

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(_side_stream(self._device)):
            yield
        torch.cuda.synchronize(self._device)

    def _give_up(self, fault: str) -> None:
        self.fault = f"the CUDA graph {fault}"
        self.release()
        warn_of_fallback(self.fault, "without it")


class _RecordedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]

    def run(self, arguments: Any) -> list[Tensor]:
        for own, given in zip(self.inputs, tensors_of(arguments), strict=True):
            own.copy_(given)
        self.graph.replay()
        # The next replay overwrites them, and so may another shape's graph.
        return [output.clone() for output in self.outputs]


def _checksums(tensor: Tensor) -> Tensor:
    """Shrinks a tensor to a few sums, in which every element counts.

    An overflow in fp16 is no fault, so what is not finite counts as zero.
    """
    flat = tensor.detach().flatten().float().nan_to_num(0, 0, 0)
    return F.pad(flat, (0, -len(flat) % _SUMS)).view(-1, _SUMS).sum(0)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns the stream to record on, as the default one cannot be recorded.

    One serves all graphs, as cuBLAS keeps a workspace for each stream.
    """
    return torch.cuda.Stream(device)
