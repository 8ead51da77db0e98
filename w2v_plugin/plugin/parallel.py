"""The ways to spread a step over devices. The model knows nothing of them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from fairseq.distributed import LegacyDistributedDataParallel
from torch import Tensor, nn

from w2v_plugin import devices
from w2v_plugin.ctc.packed import PackedTargets
from w2v_plugin.data.batches import Batch
from w2v_plugin.nn.layout import PackedAudio
from w2v_plugin.plugin.model import StaticWav2VecCtc
from w2v_plugin.plugin.setup import Setup


class OneDevice:
    """The interface, and all that a single CPU or GPU needs."""

    averaged_over = 1  # by how much the gradients have been divided when they reach the optimizer

    def __init__(self, model: StaticWav2VecCtc, setup: Setup, cfg: Any) -> None:
        self.model, self.setup, self.cfg = model.to(setup.device), setup, cfg
        self.wrapped: nn.Module = model

    def rewrap(self) -> None:
        """Called whenever the set of trained weights has changed, and at the start."""

    def upload(self, batch: Batch) -> Batch:
        """The network moves what it reads, and torch's CTC wants its lengths on the host."""
        return batch

    def accumulating(self, more_to_come: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def finish_gradients(self) -> None:
        """Called once an update's last backward pass has run."""

    def totals(self, loss: Tensor, squared_norm: Tensor) -> tuple[Tensor, Tensor]:
        """This process's loss and squared gradient norm, as those of the whole update."""
        return loss, squared_norm

    def gather(self, item: Any) -> list[Any]:
        """Each process's item. This never waits for an accelerator."""
        return [item]

    def own_part(self, tensor: Tensor) -> Tensor:
        """The memory of a weight or gradient that this process's optimizer works on."""
        return tensor

    def place(self, whole: Tensor, weight: Tensor) -> Tensor:
        """A host tensor of the weight's shape, laid out as `own_part(weight)` is."""
        return whole.to(self.setup.device, copy=True)

    def collect(self, parts: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        """The reverse of `place`, for many tensors. All ranks call it; rank 0 gets the result."""
        return devices.to_host(parts) if self.setup.rank == 0 else []


class _Ranks(OneDevice):
    def __init__(self, model: StaticWav2VecCtc, setup: Setup, cfg: Any) -> None:
        super().__init__(model, setup, cfg)
        self.averaged_over = setup.devices
        self._hosts = dist.new_group(backend="gloo")

    def totals(self, loss: Tensor, squared_norm: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.stack([loss, squared_norm])
        dist.all_reduce(both)
        return both[0], both[1] if self.setup.sharded else both[1] / self.setup.devices

    def gather(self, item: Any) -> list[Any]:
        items = [None] * self.setup.devices
        dist.all_gather_object(items, item, group=self._hosts)
        return items

    def accumulating(self, more_to_come: bool) -> contextlib.AbstractContextManager[Any]:
        wrapped: Any = self.wrapped
        return wrapped.no_sync() if more_to_come else contextlib.nullcontext()


class TorchDdp(_Ranks):
    def rewrap(self) -> None:
        """DDP waits for the weights that were trained when it was built, so it is built again."""
        if isinstance(self.wrapped, nn.parallel.DistributedDataParallel):
            self.wrapped._remove_autograd_hooks()
        options = self.cfg.distributed_training
        # Without `device_ids` DDP leaves the batch alone, and works on a CPU too.
        self.wrapped = nn.parallel.DistributedDataParallel(
            self.model,
            bucket_cap_mb=options.bucket_cap_mb,
            gradient_as_bucket_view=options.gradient_as_bucket_view,
            broadcast_buffers=False,
        )


class LegacyDdp(_Ranks):
    def __init__(self, model: StaticWav2VecCtc, setup: Setup, cfg: Any) -> None:
        super().__init__(model, setup, cfg)
        self.wrapped = LegacyDistributedDataParallel(model, dist.group.WORLD)

    def finish_gradients(self) -> None:
        wrapped: Any = self.wrapped
        wrapped.all_reduce_grads()


class Fsdp(_Ranks):
    """torch's FSDP2. A frozen extractor stays whole: it is small, and the cache calls it freely."""

    def __init__(self, model: StaticWav2VecCtc, setup: Setup, cfg: Any) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        super().__init__(model, setup, cfg)
        mesh = init_device_mesh(setup.device.type, (setup.devices,))
        reshard = not cfg.distributed_training.no_reshard_after_forward
        encoder = model.w2v_encoder.w2v_model
        for layer in encoder.encoder.layers:
            fully_shard(layer, mesh=mesh, reshard_after_forward=reshard)
        frozen = {p for p in encoder.feature_extractor.parameters() if not p.requires_grad}
        fully_shard(model, mesh=mesh, reshard_after_forward=True, ignored_params=frozen)

    def accumulating(self, more_to_come: bool) -> contextlib.AbstractContextManager[Any]:
        """Every batch is reduced: holding whole gradients meanwhile would undo the saving."""
        return contextlib.nullcontext()

    def own_part(self, tensor: Tensor) -> Tensor:
        return tensor._local_tensor.detach() if hasattr(tensor, "_local_tensor") else tensor

    def place(self, whole: Tensor, weight: Tensor) -> Tensor:
        if hasattr(weight, "device_mesh"):
            size = -(-len(whole) // self.setup.devices)
            whole = whole[self.setup.rank * size :][:size]
        return super().place(whole, weight)

    def collect(self, parts: Sequence[Tensor], weights: Sequence[Any]) -> list[Tensor]:
        from torch.distributed.tensor import DTensor

        wholes = []
        for part, weight in zip(parts, weights, strict=True):
            if isinstance(weight, DTensor):
                layout: dict[str, Any] = {"shape": weight.shape, "stride": weight.stride()}
                part = DTensor.from_local(part, weight.device_mesh, weight.placements, **layout)
                part = part.full_tensor()
            if self.setup.rank == 0:
                wholes.append(part.detach().cpu())
        return wholes


class Spmd(OneDevice):
    """All XLA devices from one process: rows are split, and the compiler adds the collectives."""

    def __init__(self, model: StaticWav2VecCtc, setup: Setup, cfg: Any) -> None:
        from torch_xla.distributed import spmd

        self._spmd, self.setup = spmd, setup
        self._mesh = spmd.Mesh(list(range(setup.devices)), (setup.devices,), ("data",))
        spmd.set_global_mesh(self._mesh)
        super().__init__(model, setup, cfg)
        for weight in model.parameters():
            self._shard(weight)
        if setup.sharded:
            # Otherwise the compiler may split the activations as it does the weights.
            for layer in model.w2v_encoder.w2v_model.encoder.layers:
                layer.register_forward_hook(self._split_rows)

    def _split_rows(self, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return self._spmd.mark_sharding_with_gradients(output, self._mesh, ("data", None, None))

    def _shard(self, tensor: Tensor) -> Tensor:
        """Along the first axis that divides evenly, if sharding is on and there is one.

        A whole tensor is marked too, or the first step would compile a graph of its own.
        """
        even = [axis for axis, size in enumerate(tensor.shape) if size % self.setup.devices == 0]
        split = even[:1] if self.setup.sharded else []
        axes = tuple("data" if axis in split else None for axis in range(tensor.dim()))
        self._spmd.mark_sharding(tensor, self._mesh, axes)
        return tensor

    def upload(self, batch: Batch) -> Batch:
        from torch_xla.core import xla_model

        def send(tensor: Tensor | None) -> Any:
            if tensor is None:
                return None
            rows = self._spmd.ShardingSpec(self._mesh, ("data", *[None] * (tensor.dim() - 1)))
            split = rows if self.setup.devices > 1 else None
            return xla_model.send_cpu_data_to_device(tensor, self.setup.device, split)[0]

        audio = PackedAudio(*map(send, batch.audio))
        targets = PackedTargets(*map(send, batch.targets))
        return replace(batch, audio=audio, targets=targets)

    def finish_gradients(self) -> None:
        for weight in self.model.parameters():
            if self.setup.sharded and weight.grad is not None:
                self._shard(weight.grad)

    def place(self, whole: Tensor, weight: Tensor) -> Tensor:
        return self._shard(whole.to(self.setup.device))

    def collect(self, parts: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        if self.setup.sharded:  # reading a sharded tensor compiles every time; this, once
            parts = [part.detach() * 1 for part in parts]
            for part in parts:
                devices.replicate(part)
            devices.finish_step(self.setup.device)
        return devices.to_host(parts)


def spread(model: StaticWav2VecCtc, setup: Setup, cfg: Any) -> OneDevice:
    if setup.on_xla:
        return Spmd(model, setup, cfg)
    if setup.devices == 1:
        return OneDevice(model, setup, cfg)
    kinds = {"pytorch_ddp": TorchDdp, "legacy_ddp": LegacyDdp, "fully_sharded": Fsdp}
    return kinds[setup.backend](model, setup, cfg)
