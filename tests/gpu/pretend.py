"""A CPU dressed as a GPU, so that the CUDA back end's own logic runs. It shows nothing of CUDA."""

import functools
import inspect
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


@functools.cache
def hasten_interpreter():
    """It sets itself up again in each helper, and works out overflow checks that it never makes."""
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    splat = interpreter_builder.create_splat

    def splat_truths(kind, scalar):
        """It gives a comparison its operands' type, and Triton 3.9 refuses a mask of integers."""
        result = splat(kind, scalar)
        result.data = result.data.astype(bool) if scalar.data.dtype == bool else result.data
        return result

    interpreter_builder.create_splat = splat_truths
    call = InterpretedFunction.__call__

    def call_directly(function, *arguments, **options):
        if function.fn.__module__.startswith("w2v_plugin"):
            return function.rewrite()(*arguments, **options)
        return call(function, *arguments, **options)

    InterpretedFunction.__call__ = call_directly


class Graph(TorchDispatchMode):
    """Keeps CUDA's contract: recording has no effect and may read no value, and a replay runs no
    Python of the function, on the memory that was recorded, with the generator's present state."""

    def capture_begin(self, pool, capture_error_mode):
        self.calls, self.undo, self.random = [], [], torch.get_rng_state()
        self.pool = lambda: pool
        self.__enter__()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if torch.Tag.data_dependent_output in operator.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*arguments, **(options or {}))
        arguments, options = tree_map_only(torch.Tensor, lambda x: x, (arguments, options or {}))
        for spec, value in zip(operator._schema.arguments, arguments, strict=False):
            if spec.alias_info and spec.alias_info.is_write:
                self.undo += [(x.detach(), x.clone()) for x in tree_leaves(value)]
        results = operator(*arguments, **options)
        call = operator, arguments, options, results
        self.calls.append(tree_map_only(torch.Tensor, torch.Tensor.detach, call))
        return results

    def capture_end(self):
        self.__exit__(None, None, None)
        for tensor, old in reversed(self.undo):
            tensor.data.copy_(old)
        torch.set_rng_state(self.random)

    @torch.no_grad()
    def replay(self):
        print("replayed", flush=True)
        for operator, arguments, options, results in self.calls:
            fresh = operator(*arguments, **options)
            for old, new in zip(tree_leaves(results), tree_leaves(fresh), strict=True):
                if torch.is_tensor(old):
                    old.data.copy_(new)


def _event(**options):
    inspect.signature(torch.cuda.Event.__new__).bind(None, **options)
    return mock.Mock(spec=["record"])


def _driver(capability, graph):
    """`torch.cuda`, whose functions check their arguments against the real ones'."""
    names = "device stream synchronize empty_cache manual_seed reset_peak_memory_stats"
    names += " default_stream current_stream graph_pool_handle"
    cuda = {name: mock.create_autospec(getattr(torch.cuda, name)) for name in names.split()}
    cuda["device"] = cuda["Stream"] = lambda device: mock.MagicMock()
    return SimpleNamespace(
        **cuda,
        Event=_event,
        CUDAGraph=graph,
        default_generators={None: mock.create_autospec(torch.Generator, instance=True)},
        get_rng_state=lambda device: torch.get_rng_state(),
        set_rng_state=lambda state, device: torch.set_rng_state(state),
        get_device_name=lambda device: "pretended",
        get_device_capability=lambda device: capability,
        get_device_properties=lambda device: SimpleNamespace(total_memory=16e9),
        mem_get_info=lambda device: (15 * 10**9, 16 * 10**9),
        memory_reserved=lambda device: 10**8,
        max_memory_reserved=lambda device: 10**8,
        is_bf16_supported=lambda including_emulation: True,
    )


class _Torch:
    def __init__(self, cuda):
        self.cuda, self._C = cuda, mock.Mock(spec=["_cuda_endAllocateToPool", "_cuda_releasePool"])

    def __getattr__(self, name):
        return getattr(torch, name)


def pretend_gpu(device="cpu", capability=(7, 5), graph=Graph, patch=setattr):
    """From now on the CUDA back end drives `device`."""
    from w2v_plugin import backends
    from w2v_plugin.backends import cuda

    patch(cuda, "torch", _Torch(_driver(capability, graph)))
    patch(torch.Tensor, "pin_memory", torch.Tensor.clone)
    patch(torch.Tensor, "record_stream", lambda tensor, stream: None)
    patch(cuda.Cuda, "open", classmethod(lambda cls, *_, **__: cls(torch.device(device))))
    patch(backends, "_class_of", lambda kind: cuda.Cuda)


def quick_gpu(graph=Graph):
    """For whole runs. torch's loss stands in for the interpreter, and nothing is compiled."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    from w2v_plugin.backends import cuda
    from w2v_plugin.ctc import packed, triton_loss

    def losses(scores, targets, blank, normalize):
        log_probs = scores.float().log_softmax(-1)
        return packed._LossWithGradient.apply(log_probs, blank, False, *targets)

    pretend_gpu(graph=graph)
    triton_loss.triton_losses = losses
    cuda.sdpa_kernel = lambda _: sdpa_kernel(SDPBackend.MATH)
    torch.compile = lambda function, **_: functools.wraps(function)(lambda *x: function(*x))
