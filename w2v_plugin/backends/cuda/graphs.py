"""Records a function's kernels once for each shape, and from then on launches them as one.

Python needs longer to launch a base model's update than a large GPU needs to run it.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from w2v_plugin.backends.base import Graphs, Program, shapes_of, tensors_of
from w2v_plugin.backends.tuning import errors_of_each, excess, first_line, warn_of_fallback

_FOLD = 4093  # sums that stand for a tensor in the check; a prime, so that they cut across rows
_TOLERANCE = 0.05  # some backward kernels add in an order that varies, in half precision
_AHEAD = 4  # replays that may be queued: each keeps a batch on the device


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]

    def run(self, arguments: Any) -> list[Tensor]:
        for own, given in zip(self.inputs, tensors_of(arguments), strict=True):
            own.copy_(given)
        self.graph.replay()
        # The next replay overwrites them, and so may another shape's graph.
        return [output.clone() for output in self.outputs]


def _folded(tensor: Tensor) -> Tensor:
    """Shrinks a tensor to a few sums, in which every element counts.

    An overflow in fp16 is no fault, so what is not finite counts as zero.
    """
    flat = tensor.detach().flatten().float().nan_to_num(0, 0, 0)
    return F.pad(flat, (0, -len(flat) % _FOLD)).view(-1, _FOLD).sum(0)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be recorded. cuBLAS keeps a workspace for each, so one serves."""
    return torch.cuda.Stream(device)


class CudaGraphs(Graphs):
    """A shape's first call runs the function and its graph from the same state, and compares."""

    _all: ClassVar[weakref.WeakSet[CudaGraphs]] = weakref.WeakSet()

    def __init__(self, function: Program, state: Sequence[Tensor], device: torch.device) -> None:
        self._function, self._state, self._device = function, list(state), device
        self._graphs: dict[tuple[Any, ...], _Graph] = {}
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
        if len(self._queued) > _AHEAD:
            self._queued.popleft().synchronize()
        return results

    def release(self) -> None:
        while self._queued:  # their memory must not be handed out while they run
            self._queued.pop().synchronize()
        self._graphs.clear()

    def mark(self, number: int, final: Tensor) -> None:
        """An external event becomes a node of the graph, for which other streams can wait."""
        if number not in self._marks:
            self._marks[number] = torch.cuda.Event(external=True), final
        self._marks[number][0].record()

    @contextlib.contextmanager
    def after(self, number: int) -> Iterator[None]:
        _side_stream(self._device).wait_event(self._marks[number][0])
        with torch.cuda.stream(_side_stream(self._device)):
            yield

    def _marks_hold(self) -> bool:
        """Whether work that waits for a mark of the last call finds its tensor finished."""
        early = []
        for number, (_, final) in self._marks.items():
            with self.after(number):
                early.append(_folded(final))
        torch.cuda.synchronize(self._device)
        return all(map(torch.equal, early, (_folded(final) for _, final in self._marks.values())))

    def _check(self, shapes: tuple[Any, ...], arguments: Any) -> list[Tensor] | None:
        """The call's results, or None with the state as it was."""
        self.release()  # or a plain call would need as much memory again beside the graphs
        before = [x.detach().to("cpu", copy=True) for x in self._state]
        random = torch.cuda.get_rng_state(self._device)

        def restore() -> None:
            torch.cuda.set_rng_state(random, self._device)
            for tensor, old in zip(self._state, before, strict=True):
                tensor.detach().copy_(old)

        def effects(results: list[Tensor]) -> list[Tensor]:
            changes = (x - y.to(x.device) for x, y in zip(self._state, before, strict=True))
            return [*map(_folded, results), *map(_folded, changes)]

        for _ in range(2):  # the first call compiles and tunes, which may draw random numbers
            with self._aside():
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
        """Recording runs no kernel. The graphs share memory, as only one runs at a time."""
        inputs = tree_map_only(Tensor, torch.zeros_like, arguments)
        other = next((known.graph.pool() for known in self._graphs.values()), None)
        graph, pool = torch.cuda.CUDAGraph(), other or torch.cuda.graph_pool_handle()
        generator = torch.cuda.default_generators[self._device.index]
        untouched = generator.clone_state()
        try:
            with self._aside():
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
            self._graphs[shapes] = _Graph(graph, tensors_of(inputs), outputs)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(_side_stream(self._device)):
            yield
        torch.cuda.synchronize(self._device)

    def _give_up(self, fault: str) -> None:
        self.fault = f"the CUDA graph {fault}"
        self.release()
        warn_of_fallback(self.fault, "without it")
