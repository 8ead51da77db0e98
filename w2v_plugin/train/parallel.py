"""The ways to share a step between devices. The model knows nothing of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.errors import InputError
from w2v_plugin.train.settings import Settings


class RankFailed(InputError):
    """Another rank has told this one of its error."""


class _Failure(NamedTuple):
    message: str


class OneDevice:
    """The interface, and all that a single CPU or GPU needs."""

    averaged_over = 1  # by how much the gradients have been divided when they reach the optimizer

    def __init__(self, network: CtcNetwork, settings: Settings) -> None:
        self.network, self.settings = network.to(settings.backend.device), settings
        self.wrapped: nn.Module = network

    def rewrap(self) -> None:
        """Called whenever the set of trained weights has changed, and at the start."""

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

    def exchanging(self) -> contextlib.AbstractContextManager[Any]:
        """Around any work in which the devices wait for each other.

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

    def whole_weights(self) -> dict[str, Tensor]:
        """On the host. All ranks call it; rank 0 gets the result."""
        weights = dict(self.network.named_parameters())
        parts = [self.own_part(weight) for weight in weights.values()]
        return dict(zip(weights, self.collect(parts, list(weights.values())), strict=False))

    def collect(self, parts: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        """The reverse of `place`, for many tensors. All ranks call it; rank 0 gets the result."""
        return self.settings.backend.to_host(parts) if self.settings.rank == 0 else []


class Ranks(OneDevice):
    """A process for each device."""

    def __init__(self, network: CtcNetwork, settings: Settings) -> None:
        super().__init__(network, settings)
        self.averaged_over = settings.devices
        self._hosts = dist.new_group(backend="gloo")
        self._exchanging = self._alone = False

    def totals(self, loss: Tensor, squared_norm: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.stack([loss, squared_norm])
        dist.all_reduce(both)
        return both[0], both[1] if self.settings.sharded else both[1] / self.settings.devices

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

    def accumulating(self, more_to_come: bool) -> contextlib.AbstractContextManager[Any]:
        wrapped: Any = self.wrapped
        return wrapped.no_sync() if more_to_come else contextlib.nullcontext()


class TorchDdp(Ranks):
    def rewrap(self) -> None:
        """DDP waits for the weights that were trained when it was built, so it is built again."""
        if isinstance(self.wrapped, nn.parallel.DistributedDataParallel):
            self.wrapped._remove_autograd_hooks()
        # Without `device_ids` DDP leaves the batch alone, and works on a CPU too.
        self.wrapped = nn.parallel.DistributedDataParallel(
            self.network,
            bucket_cap_mb=self.settings.bucket_cap_mb,
            gradient_as_bucket_view=self.settings.gradient_as_bucket_view,
            broadcast_buffers=False,
        )


class OwnSums(Ranks):
    """Data parallelism for an update that may be recorded. `BucketedGradients` does its sums.

    No graph holds a collective, so one rank can drop its graphs without the others.
    """

    def __init__(self, network: CtcNetwork, settings: Settings) -> None:
        super().__init__(network, settings)
        self.averaged_over = 1
        for weight in network.parameters():
            dist.broadcast(weight.detach(), 0)

    def accumulating(self, more_to_come: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def totals(self, loss: Tensor, squared_norm: Tensor) -> tuple[Tensor, Tensor]:
        return loss, squared_norm


class Fsdp(Ranks):
    """torch's FSDP2. A frozen extractor stays whole: it is small, and the cache calls it freely."""

    def __init__(self, network: CtcNetwork, settings: Settings) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        super().__init__(network, settings)
        mesh = init_device_mesh(settings.backend.device.type, (settings.devices,))
        reshard = settings.reshard_after_forward
        for layer in network.layers:
            fully_shard(layer, mesh=mesh, reshard_after_forward=reshard)
        frozen = {p for p in network.w2v_model.extractor_weights() if not p.requires_grad}
        fully_shard(network, mesh=mesh, reshard_after_forward=True, ignored_params=frozen)

    def accumulating(self, more_to_come: bool) -> contextlib.AbstractContextManager[Any]:
        """Every batch is reduced: holding whole gradients meanwhile would undo the saving."""
        return contextlib.nullcontext()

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


class Spmd(OneDevice):
    """All devices from one process: rows are split, and the compiler adds the collectives."""

    def __init__(self, network: CtcNetwork, settings: Settings) -> None:
        super().__init__(network, settings)
        for weight in network.parameters():
            self._shard(weight, weight)
        if settings.sharded:
            # Otherwise the compiler may split the activations as it does the weights.
            for layer in network.layers:
                layer.register_forward_hook(lambda _, __, x: settings.backend.keep_rows_split(x))

    def _shard(self, tensor: Tensor, weight: Tensor) -> Tensor:
        """Along the weight's first axis that divides evenly, if sharding is on and there is one."""
        settings, axes = self.settings, enumerate(weight.shape, tensor.dim() - weight.dim())
        even = (axis for axis, size in axes if size % settings.devices == 0)
        return settings.backend.place(tensor, next(even, None) if settings.sharded else None)

    def finish_gradients(self) -> None:
        for weight in self.network.parameters():
            if self.settings.sharded and weight.grad is not None:
                self._shard(weight.grad, weight)

    def place(self, whole: Tensor, weight: Tensor) -> Tensor:
        """Also takes a stack of tensors of the weight's shape."""
        return self._shard(whole.to(self.settings.backend.device), weight)


def parallelize(
    network: CtcNetwork, settings: Settings, **strategies: type[OneDevice]
) -> OneDevice:
    """Moves the network to its devices. `strategies` adds to those that this module has."""
    if settings.backend.drives_all_devices:
        return Spmd(network, settings)
    if settings.devices == 1:
        return OneDevice(network, settings)
    if settings.may_record:
        return OwnSums(network, settings)
    known: dict[str, type[OneDevice]] = {
        "pytorch_ddp": TorchDdp,
        "fully_sharded": Fsdp,
        **strategies,
    }
    return known[settings.strategy](network, settings)
