"""Traces a function once for each shape, and from then on runs its compiled graph directly.

Tracing an update takes the host about a second, however fast the device is. The calls here are the
private ones of torch-xla's own Dynamo bridge, which is why its version is pinned.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch_xla
from torch import Tensor
from torch_xla.debug import metrics

from w2v_plugin.backends.base import NotBuilt, Program, shapes_of, tensors_of

logger = logging.getLogger(__name__)

_C = torch_xla._XLAC


def fallbacks() -> int:
    """Returns how often an operation has run on the host."""
    on_host = (name for name in metrics.counter_names() if name.startswith("aten::"))
    return sum(map(metrics.counter_value, on_host))


def traced(function: Program) -> Program:
    """Returns `function` as a program that is traced anew at each call."""

    def trace(*arguments: Any) -> list[Tensor]:
        results = function(*arguments)
        torch_xla.sync()
        return results

    return trace


class _CompiledGraph(NamedTuple):
    key: bytes
    constants: list[Tensor]
    inputs: list[int]  # places among the state, the arguments and the constants, in that order
    edited: list[Tensor]  # the state that the first outputs replace


class Replay:
    """A function as `Backend.capture` returns it. Edited state is written into its own buffers."""

    def __init__(self, function: Program, state: Sequence[Tensor]) -> None:
        self._function, self._state = function, list(state)
        self._graphs: dict[tuple[Any, ...], _CompiledGraph | None] = {}

    def __call__(self, *arguments: Any) -> list[Tensor]:
        shapes, known = shapes_of(arguments), self._state + tensors_of(arguments)
        if shapes not in self._graphs:
            self._graphs[shapes], results = self._record(arguments, known)
            return results
        if (graph := self._graphs[shapes]) is None:
            return traced(self._function)(*arguments)
        known += graph.constants
        return _run(graph, [known[place] for place in graph.inputs])

    def _record(
        self, arguments: Any, known: list[Tensor]
    ) -> tuple[_CompiledGraph | None, list[Tensor]]:
        """Traces, compiles and runs the function. There is no graph if it cannot be replayed."""
        torch_xla.sync(wait=True)
        torch_xla.core.xla_model.wait_device_ops()
        places = {buffer: place for place, buffer in enumerate(_C._get_tensors_handle(known))}
        before = fallbacks()
        results = self._function(*arguments)
        pending = _C._check_tensor_need_materialization(self._state)
        changed = [place for place, is_new in enumerate(pending) if is_new]
        # XLA pairs donors and outputs of one size in order, and copies where the pairs are wrong.
        # The donors' order follows from the outputs', so the first sort can change it.
        for _ in range(2):
            _, values = _C._get_tensors_xla_device_data_node(
                [self._state[n] for n in changed] + results
            )
            order = {places.get(x): n for n, x in enumerate(_C._get_tensors_handle(values))}
            changed.sort(key=lambda n: order.get(n, len(order)))
        edited = [self._state[n] for n in changed]
        outputs = [*edited, *results]
        ids, values = _C._get_tensors_xla_device_data_node(outputs)
        if fallbacks() != before or _C._get_seed_info_id() in ids:
            logger.warning(
                "the step ran an operation on the host, or used XLA's own generator. A replay "
                "would repeat that result, so the step is traced anew each time, which is slow."
            )
            torch_xla.sync()
            return None, results

        constants: list[Tensor] = []
        inputs, donors = [], []
        for value, buffer in zip(values, _C._get_tensors_handle(values), strict=True):
            place = places.get(buffer, len(known) + len(constants))
            inputs.append(place)
            if place >= len(known):
                constants.append(value)
            elif place < len(pending) and pending[place]:
                donors.append(value)
        try:
            graph = _CompiledGraph(_compile(outputs, donors), constants, inputs, edited)
        except RuntimeError as error:  # such as a program that is too large: undo the trace's edits
            for place, value in zip(inputs, values, strict=True):
                if place < len(pending) and pending[place]:
                    _C._set_buffer_donation(value, False)
                    _C._replace_xla_tensor(self._state[place], value)
            raise NotBuilt(str(error)) from error
        finally:
            # Or the next `sync` would compute the trace's leftovers, from buffers that are donated.
            _C._clear_pending_irs(str(torch_xla.device()))
        return graph, _run(graph, values)


def _compile(outputs: list[Tensor], donors: list[Tensor]) -> bytes:
    """Compiles the graph, and returns its key. Without donors, the state would be held twice."""
    aliasing = _C._xla_get_enable_alias_with_buffer_donor_config()
    _C._xla_set_enable_alias_with_buffer_donor_config(True)
    for tensor in donors:
        _C._set_buffer_donation(tensor, True)
    try:
        _C._xla_warm_up_cache(outputs, [])
        return _C._get_graph_hash(outputs)
    finally:
        _C._xla_set_enable_alias_with_buffer_donor_config(aliasing)


def _run(graph: _CompiledGraph, inputs: list[Tensor]) -> list[Tensor]:
    outputs = _C._run_cached_graph(graph.key, inputs)
    for tensor, new in zip(graph.edited, outputs, strict=False):
        _C._replace_xla_tensor(tensor, new)
    return outputs[len(graph.edited) :]
