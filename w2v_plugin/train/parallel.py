"""Shares a step between devices: by DDP, our own sums, FSDP or SPMD. The model is not told."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from w2v_plugin.errors import InputError
from w2v_plugin.nn.layers import Layer
from w2v_plugin.train.objective import Objective
from w2v_plugin.train.settings import StepSettings


class RankFailed(InputError):
    """Another rank has told this one of its error."""


class _Failure(NamedTuple):
    message: str


class Parallelism:
    """The interface, and all that a single CPU or GPU needs."""

    averaged_over = 1  # by how much the gradients have been divided when they reach the optimizer

    def __init__(self, objective: Objective, settings: StepSettings) -> None:
        self.objective, self.network, self.settings = objective, objective.network, settings
        for module in objective.modules:
            module.to(settings.backend.device)
        self.wrapped: nn.Module = objective.modules[0]  # the model, as a training step calls it

    def rewrap(self) -> None:
        """Called whenever the set of trained weights has changed, and at the start."""

    def accumulating(self, more_to_come: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def finish_gradients(self) -> None:
        """Called once an update's last backward pass has run."""

    def totals(self, sums: Tensor, squared_norm: Tensor) -> tuple[Tensor, Tensor]:
        """Turns this process's loss and sample size, and its gradient norm, into the update's."""
        return sums, squared_norm

    def gather(self, item: Any) -> list[Any]:
        """Returns each process's item. This never waits for an accelerator."""
        return [item]

    def exchanging(self) -> contextlib.AbstractContextManager[Any]:
        """Marks work in which the devices wait for each other.

        Enter it straight after a `gather`, at which a rank that has failed meanwhile is heard.
        """
        return contextlib.nullcontext()

    def share_failure(self, error: Exception) -> bool:
        """Tells the other processes. False if it cannot: this one is then on its own."""
        return True

    def own_part(self, tensor: Tensor) -> Tensor:
        """The memory of a weight or gradient that this process's optimizer works on."""
        return tensor

    def place(self, whole: Tensor, weight: Tensor) -> Tensor:
        """A host tensor of the weight's shape, laid out as `own_part(weight)` is."""
        return whole.to(self.settings.backend.device, copy=True)

    def whole_state(self, module: nn.Module) -> dict[str, Tensor]:
        """Returns a module's state dict on the host. All ranks call it; rank 0 gets the result."""
        if not (state := module.state_dict(keep_vars=True)):
            return {}
        parts = [self.own_part(tensor) for tensor in state.values()]
        return dict(zip(state, self.collect(parts, list(state.values())), strict=False))

    def collect(self, parts: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        """The reverse of `place`, for many tensors. All ranks call it; rank 0 gets the result."""
        return self.settings.backend.to_host(parts) if self.settings.rank == 0 else []


class ProcessPerDevice(Parallelism):
    """What all ways with a process for each device share: exchanges on the host, and failures."""

    def __init__(self, objective: Objective, settings: StepSettings) -> None:
        super().__init__(objective, settings)
        self.averaged_over = settings.devices
        self._hosts = dist.new_group(backend="gloo")
        self._exchanging = self._alone = False

    def totals(self, sums: Tensor, squared_norm: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.cat([sums, squared_norm[None]])
        dist.all_reduce(both)
        return both[:-1], both[-1] if self.settings.sharded else both[-1] / self.settings.devices

    def gather(self, item: Any) -> list[Any]:
        if self._alone:
            return [item]
        items: list[Any] = [None] * self.settings.devices
        dist.all_gather_object(items, item, group=self._hosts)
        for rank, theirs in enumerate(items):
            if isinstance(theirs, _Failure):
                raise RankFailed(f"rank {rank} failed: {theirs.message}")
        return items

    @contextlib.contextmanager
    def exchanging(self) -> Iterator[None]:
        self._exchanging = True
        yield
        self._exchanging = False

    def share_failure(self, error: Exception) -> bool:
        """The others get it at their next `gather`, which they reach unless they wait for us."""
        self._alone = self._exchanging
        if not (self._alone or isinstance(error, RankFailed)):
            try:
                self.gather(_Failure(str(error) if isinstance(error, InputError) else repr(error)))
            except RankFailed:
                pass
            except RuntimeError:  # one of them is gone
                self._alone = True
        return not self._alone


class _DdpModel(nn.parallel.DistributedDataParallel):
    """Passes on the model's attributes, so that a criterion can take it for the model."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)


class TorchDdp(ProcessPerDevice):
    def accumulating(self, more_to_come: bool) -> contextlib.AbstractContextManager[Any]:
        wrapped: Any = self.wrapped
        return wrapped.no_sync() if more_to_come else contextlib.nullcontext()

    def rewrap(self) -> None:
        """DDP waits for the weights that were trained when it was built, so it is built again."""
        if isinstance(self.wrapped, _DdpModel):
            self.wrapped._remove_autograd_hooks()
        # Without `device_ids` DDP leaves the batch alone, and works on a CPU too.
        self.wrapped = _DdpModel(
            self.objective.model,
            bucket_cap_mb=self.settings.bucket_cap_mb,
            gradient_as_bucket_view=self.settings.gradient_as_bucket_view,
            broadcast_buffers=False,
        )


class OwnSums(ProcessPerDevice):
    """Data parallelism in which `BucketedGradients` does the sums.

    No graph holds a collective, so one rank can drop its graphs without the others.
    """

    def __init__(self, objective: Objective, settings: StepSettings) -> None:
        super().__init__(objective, settings)
        self.averaged_over = 1
        for weight in objective.named_weights().values():
            dist.broadcast(weight.detach(), 0)

    def totals(self, sums: Tensor, squared_norm: Tensor) -> tuple[Tensor, Tensor]:
        return sums, squared_norm


class Fsdp(ProcessPerDevice):
    """torch's FSDP2. It reduces every batch, as whole gradients would undo the saving.

    A frozen extractor stays whole: it is small, and the cache calls it freely.
    """

    def __init__(self, objective: Objective, settings: StepSettings) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        super().__init__(objective, settings)
        mesh = init_device_mesh(settings.backend.device.type, (settings.devices,))
        network, reshard = self.network, settings.reshard_after_forward
        for layer in network.layers:
            fully_shard(layer, mesh=mesh, reshard_after_forward=reshard)
        frozen = {p for p in network.w2v_model.extractor_weights() if not p.requires_grad}
        for module in objective.modules:
            if any(True for _ in module.parameters()):
                fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=frozen)

    def own_part(self, tensor: Tensor) -> Tensor:
        return tensor._local_tensor.detach() if hasattr(tensor, "_local_tensor") else tensor

    def place(self, whole: Tensor, weight: Tensor) -> Tensor:
        if hasattr(weight, "device_mesh"):
            size = -(-len(whole) // self.settings.devices)
            whole = whole[self.settings.rank * size :][:size]
        return super().place(whole, weight)

    def collect(self, parts: Sequence[Tensor], weights: Sequence[Any]) -> list[Tensor]:
        from torch.distributed.tensor import DTensor

        wholes = []
        for part, weight in zip(parts, weights, strict=True):
            if isinstance(weight, DTensor):
                layout: dict[str, Any] = {"shape": weight.shape, "stride": weight.stride()}
                part = DTensor.from_local(part, weight.device_mesh, weight.placements, **layout)
                part = part.full_tensor()
            if self.settings.rank == 0:
                wholes.append(part.detach().cpu())
        return wholes


class Spmd(Parallelism):
    """All devices from one process: rows are split, and the compiler adds the collectives."""

    def __init__(self, objective: Objective, settings: StepSettings) -> None:
        super().__init__(objective, settings)
        for weight in objective.named_weights().values():
            self._shard(weight, weight)
        for buffer in objective.buffers():
            settings.backend.place(buffer)
        if settings.sharded:
            # Otherwise the compiler may split the activations as it does the weights.
            for layer in self.network.layers:
                assert isinstance(layer, Layer)
                layer.constrain = settings.backend.keep_rows_split

    def _shard(self, tensor: Tensor, weight: Tensor) -> Tensor:
        """Splits along the weight's first axis that divides evenly, if sharding is on."""
        settings, axes = self.settings, enumerate(weight.shape, tensor.dim() - weight.dim())
        even = (axis for axis, size in axes if size % settings.devices == 0)
        return settings.backend.place(tensor, next(even, None) if settings.sharded else None)

    def finish_gradients(self) -> None:
        for weight in self.objective.named_weights().values() if self.settings.sharded else ():
            if weight.grad is not None:
                self._shard(weight.grad, weight)

    def place(self, whole: Tensor, weight: Tensor) -> Tensor:
        """Also takes a stack of tensors of the weight's shape."""
        return self._shard(whole.to(self.settings.backend.device), weight)


def parallelize(objective: Objective, settings: StepSettings) -> Parallelism:
    """Moves the model and the criterion to their devices."""
    if settings.backend.drives_all_devices:
        return Spmd(objective, settings)
    if settings.devices == 1:
        return Parallelism(objective, settings)
    kind = Fsdp if settings.sharded else OwnSums if settings.sums_gradients else TorchDdp
    return kind(objective, settings)
