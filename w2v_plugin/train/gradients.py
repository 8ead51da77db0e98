"""Keeps the gradients between a backward pass and the update, in a layout that suits the step."""

from __future__ import annotations

import functools
from itertools import accumulate
from typing import Any

import torch.distributed as dist
from torch import Tensor

from w2v_plugin.backends.base import Graphs
from w2v_plugin.batching.shapes import round_up
from w2v_plugin.train.optimizer import Optimizer, Stacks

_ALIGN = 64  # elements; the fused optimizer reads aligned tensors in vectors


class Gradients:
    """Leaves them where autograd puts them. A subclass keeps them in `tensors`, as state."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.weights, self.parallel = optimizer.weights, optimizer.parallel
        self.tensors: list[Tensor] = []

    def expect(self, more_to_come: bool) -> None:
        """Called on the host before each batch, which the next two are not in a replay."""

    def before_backward(self) -> None:
        pass

    def after_backward(self) -> None:
        pass

    def add_up(self, sums: Tensor) -> None:
        """Called between an update's pieces, with the loss and sample size that they keep."""

    def close(self) -> None:
        """Called before another layout takes over."""

    def take(self) -> list[Any]:
        """Returns this process's part of each weight's gradient, or None."""
        self.parallel.finish_gradients()
        gradients = []
        for _, whole, part, _ in self.weights:
            gradients.append(None if whole.grad is None else self.parallel.own_part(whole.grad))
            whole.grad = None
            if part is not whole:
                # FSDP may have moved an uneven shard into padded memory since it was built.
                part.data = self.parallel.own_part(whole)
        return gradients

    def clear(self) -> None:
        for weight in self.weights:
            weight.whole.grad = None
        for tensor in self.tensors:
            tensor.zero_()


class StackedGradients(Gradients):
    """Keeps them in stacks, for a back end that pays for each tensor that an update returns."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._stacks = Stacks(optimizer.trained(), self.parallel)
        self.tensors = self._stacks.upload({})

    def after_backward(self) -> None:
        for kept, new in zip(self.tensors, self._stacks.stack(super().take()), strict=True):
            kept.add_(new)

    def take(self) -> list[Any]:
        kept = self._stacks.unstack([stack.clone() for stack in self.tensors])
        return [kept.get(place) for place in range(len(self.weights))]


class FlatGradients(Gradients):
    """Keeps them in one buffer that autograd adds to, as a graph needs a fixed address.

    They lie in the order in which the backward pass finishes them.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        turn = {weight: n for n, weight in enumerate(self.parallel.network.backward_order())}
        trained = dict(sorted(optimizer.trained().items(), key=lambda x: turn.get(x[1], -1)))
        sizes = (round_up(weight.numel(), _ALIGN) for weight in trained.values())
        *offsets, size = accumulate(sizes, initial=0)
        self._buffer = self.weights[0].part.new_zeros(size)
        self._views = {
            place: self._buffer.as_strided(weight.shape, weight.stride(), offset)
            for (place, weight), offset in zip(trained.items(), offsets, strict=True)
        }
        self.tensors = list(self._views.values())

    def before_backward(self) -> None:
        for place, view in self._views.items():
            self.weights[place].whole.grad = view

    def take(self) -> list[Any]:
        return [self._views.get(place) for place in range(len(self.weights))]

    def clear(self) -> None:
        for weight in self.weights:
            weight.whole.grad = None
        self._buffer.zero_()


class BucketedGradients(FlatGradients):
    """Sums them over the ranks, a stretch of the buffer at a time, during the backward pass.

    A bucket's sum starts when its last gradient is in. No Python runs in a replay, so a graph
    marks those moments instead, and the host queues each sum behind its mark. Every rank sums the
    buckets in one order, with or without graphs. A subclass's step may make several backward
    passes, so its sums all wait for its end.
    """

    graphs: Graphs | None = None  # of the backward pass, if that is recorded

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        least = self.parallel.settings.bucket_cap_mb * 2**20 // self._buffer.itemsize
        starts: list[int] = []
        self._members: list[int] = []  # weights of each bucket
        self._hooks = []
        for place, view in self._views.items():
            if not starts or view.storage_offset() - starts[-1] >= least:
                starts.append(int(view.storage_offset()))
                self._members.append(0)
            self._members[-1] += 1
            if not self.parallel.settings.subclassed:
                hook, weight = functools.partial(self._arrive, len(starts) - 1), self.weights[place]
                self._hooks.append(weight.whole.register_post_accumulate_grad_hook(hook))
        self._buckets = self._buffer.tensor_split(starts[1:])
        self._sums: list[dist.Work] = []
        self._is_last = False

    def expect(self, more_to_come: bool) -> None:
        self._is_last = not more_to_come

    def before_backward(self) -> None:
        super().before_backward()
        self._missing, self._finished = list(self._members), 0

    def _arrive(self, bucket: int, _: Tensor) -> None:
        self._missing[bucket] -= 1
        while self._finished < len(self._buckets) and not self._missing[self._finished]:
            self._finish_next()

    def after_backward(self) -> None:
        while self._finished < len(self._buckets):  # behind a weight that the batch did not use
            self._finish_next()

    def _finish_next(self) -> None:
        bucket = self._buckets[self._finished]
        if self.graphs:
            self.graphs.mark(self._finished, bucket)
        elif self._is_last:
            self._sums.append(dist.all_reduce(bucket, async_op=True))
        self._finished += 1

    def add_up(self, sums: Tensor) -> None:
        if self.graphs:
            for number, bucket in enumerate(self._buckets):
                with self.graphs.after(number):
                    self._sums.append(dist.all_reduce(bucket, async_op=True))
        dist.all_reduce(sums)
        while self._sums:
            self._sums.pop().wait()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
