"""`fairseq-hydra-train` on tensors without values. It prints an update's contacts with the host.

`watch` sets that up.
"""

import contextlib
import traceback

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

UPDATES = 3
_pinned = []


def contact(what):
    ours = [frame for frame in traceback.extract_stack() if "w2v_plugin" in frame.filename]
    print(f"contact: {what}\n  at {ours[-1].filename}:{ours[-1].lineno}", flush=True)


class Watcher(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        if operator.namespace == "w2v_plugin":  # its fake would hide what it does
            print(f"entered {operator.name()}", flush=True)
            with self:
                body = torch._library.custom_ops.OPDEFS[operator.name()]._init_fn
                return body(*arguments, **options)
        tensors = [x for x in tree_leaves((arguments, options)) if torch.is_tensor(x)]
        target = options.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        if any(x.is_meta for x in tensors):
            indexes = operator is torch.ops.aten.index.Tensor
            masks = any(x.dtype == torch.bool for x in tensors[1:])
            shaped = torch.Tag.dynamic_output_shape in operator.tags and (masks or not indexes)
            if shaped or torch.Tag.data_dependent_output in operator.tags or target.type == "cpu":
                contact(f"read by {operator}")
            if operator is torch.ops.aten.lift_fresh.default:
                contact("pageable copy of a literal")
        if target.type == "meta" or any(x.is_meta for x in tensors):
            for x in tensors:
                pinned = options.get("non_blocking") and any(x is y for y in _pinned)
                if x.is_cpu and (x.dim() or "copy" in str(operator)) and not pinned:
                    contact(f"pageable copy by {operator}")
        if "_fused_adam" in str(operator):  # it has no meta kernel for a rate on the device
            return None
        return operator(*arguments, **options)


def _pretend_meta_is_a_gpu():
    from tests.gpu.pretend import pretend_gpu
    from w2v_plugin.backends import flex
    from w2v_plugin.backends.cuda import Cuda
    from w2v_plugin.backends.kernel_checks import Choice
    from w2v_plugin.ctc import triton_check, triton_loss
    from w2v_plugin.train import tuning

    def launch(kernel, grid, *arguments, **options):
        if not all(x.is_meta for x in arguments if torch.is_tensor(x)):
            contact(f"a host tensor for {kernel.__name__}")

    def attend(query, key, value, blocks, bias):
        """flex itself refuses meta tensors."""
        print("entered flex", flush=True)
        assert all(x.is_meta for x in tree_leaves(blocks))
        return query + key + value

    pretend_gpu("meta", capability=(9, 0))
    torch.Tensor.pin_memory = lambda x: _pinned.append(x.clone()) or _pinned[-1]
    # These come before the first update, and compare values.
    triton_check.check = tuning.check = lambda tuned, *_, **__: Choice(True, tuned)
    Cuda.reports_full_memory = False
    triton_loss._launch, flex.compiled = launch, lambda: attend


def watch(spoil=None):
    from w2v_plugin.run.loop import Run

    _pretend_meta_is_a_gpu()
    torch.autocast = lambda *_, **__: contextlib.nullcontext()  # meta has none
    torch.is_autocast_enabled = lambda *_: False
    if spoil:
        spoil()

    def update(run, batches, usual=Run.update):
        with Watcher():
            usual(run, batches)
        if run.state.num_updates == UPDATES:
            print("all updates made", flush=True)
            raise SystemExit

    Run.update = update
