"""Runs batches through a network on one or more devices, in the precision that suits it.

`Replicas` spreads the batches over the devices. `Precision` starts in fp32, and changes to half
precision if one batch gives nearly the same output in both.
"""

from __future__ import annotations

import copy
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from w2v_plugin.backends import Backend
from w2v_plugin.backends.base import type_name
from w2v_plugin.backends.kernel_checks import first_line
from w2v_plugin.batching.batch import collate_audio
from w2v_plugin.batching.packing import Shape
from w2v_plugin.decode.batch_plans import Plan, plan_batches
from w2v_plugin.decode.readout import Outputs, Readout
from w2v_plugin.decode.windows import Emissions
from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.nn.layout import PackedAudio

logger = logging.getLogger(__name__)

BATCHES_PER_DEVICE = 4  # waiting, for one more device to be used
# The check runs one batch twice. It waits for this many times that batch's frames, and for at
# least the frames that repay a second set of kernels or, on XLA, a compilation. Frames measure
# work here, whatever their length.
_CHECK_RATIO = 4
_HOST_CHECK_FRAMES, _DEVICE_CHECK_FRAMES, _COMPILED_CHECK_FRAMES = 4000, 16_000, 1_800_000

# Of `disagreement`. On clear speech in bf16, wav2vec2-base-960h has about 0.6%, and about 2% if its
# keys are not centred.
_TOLERANCE = 0.015
_LEAST_SYMBOLS = 100  # that a batch must hold for the check to mean anything
_OVERFLOWS = 3  # batches, and a quarter of all, after which half precision no longer pays


class Replicas:
    """A network on the first of `backends`, and a copy on each other one once it has work.

    One thread queues the work of all, as torch's choice of attention kernel is process-wide.
    """

    def __init__(
        self,
        network: CtcNetwork,
        architecture: BaseArchitecture,
        normalize: bool,
        outputs: Outputs,
        bf16: bool | None,
        backends: Sequence[Backend],
    ) -> None:
        self.moved_to = partial(Replicas, network, architecture, normalize, outputs, bf16)
        self._architecture, self._normalize = architecture, normalize
        self.backend, *self._unused = backends
        self.precision = Precision(self.backend, bf16, outputs.blank)
        self._replicas = [_Replica(self.backend, network.to(self.backend.device), outputs)]
        self.backend.kernels.fix_weights(network.parameters())
        self._frames = 0  # that it has been given
        self.backend.finish_step()

    @property
    def network(self) -> CtcNetwork:
        return self._replicas[0].network

    @property
    def device_count(self) -> int:
        """The devices that it may come to use."""
        return self.backend.device_count() * (len(self._replicas) + len(self._unused))

    def plan(self, frames: np.ndarray) -> Iterable[Plan]:
        """Arranges clips of these lengths into the batches that suit the device."""
        return plan_batches(frames, self._architecture, self.backend)

    def collate(self, rows: list[list[np.ndarray]], shape: Shape) -> PackedAudio:
        return collate_audio(rows, shape, self._architecture, self._normalize)

    def run(self, batches: Sequence[PackedAudio], log_probs: bool) -> Iterator[list[Emissions]]:
        """Yields, for each batch in order, the output of each of its clips, row by row."""
        self._frames += sum(int(audio.lengths.sum()) for audio in batches)
        waiting = deque(batches)
        while waiting and self._check_is_due(waiting[0]):
            yield self._run_and_check(waiting.popleft(), log_probs)
        running: deque[Callable[[], list[Emissions]]] = deque()
        for number, audio in enumerate(waiting):
            replicas = self._replicas_for(len(batches))
            running.append(self._start(replicas[number % len(replicas)], audio, log_probs))
            if len(running) > len(replicas):  # a device gets its next batch before it is waited for
                yield running.popleft()()
        while running:
            yield running.popleft()()

    def _check_is_due(self, audio: PackedAudio) -> bool:
        least = _HOST_CHECK_FRAMES if self.backend.is_host else _DEVICE_CHECK_FRAMES
        least = _COMPILED_CHECK_FRAMES if self.backend.compiles_shapes else least
        enough = self._frames >= max(least, _CHECK_RATIO * int(audio.lengths.sum()))
        return enough and self.precision.candidate is not None

    def _run_and_check(self, audio: PackedAudio, log_probs: bool) -> list[Emissions]:
        """Returns the batch's outputs in fp32, with which half precision is compared."""
        first, half = self._replicas[0], self.precision.candidate
        clips = first.launch(audio, torch.float32, True)()
        if half is not None and self.precision.can_check(exact := _all_log_probs(clips)):
            found = first.launch(audio, half, True)()
            self.precision.check(_all_log_probs(found), exact)
        return clips if log_probs else [clip._replace(log_probs=None) for clip in clips]

    def _start(
        self, replica: _Replica, audio: PackedAudio, log_probs: bool
    ) -> Callable[[], list[Emissions]]:
        """Queues a batch. The result waits for it, and runs it again in fp32 if it overflowed."""
        dtype = self.precision.dtype
        if replica.backend.choose_precision(dtype)[0] != dtype:  # an older GPU than the first
            dtype = torch.float32
        download = self._launch(replica, audio, dtype, log_probs)

        def finish() -> list[Emissions]:
            clips = download()
            if dtype != torch.float32:
                if overflowed := not _is_finite(clips):
                    clips = self._launch(replica, audio, torch.float32, log_probs)()
                self.precision.count(overflowed and _is_finite(clips))
            return clips

        return finish

    def _launch(
        self, replica: _Replica, audio: PackedAudio, dtype: torch.dtype, log_probs: bool
    ) -> Callable[[], list[Emissions]]:
        """Starts a batch. A device that fails is given up, and the first takes its batch."""
        first = self._replicas[0]
        if replica in self._replicas[1:]:
            try:
                return replica.launch(audio, dtype, log_probs)
            except RuntimeError as error:  # cuBLAS and cuDNN have their own words for a full card
                self._replicas.remove(replica)
                logger.warning(f"{replica.backend.device} stays idle ({first_line(error)}).")
        return first.launch(audio, dtype, log_probs)

    def _replicas_for(self, batches: int) -> list[_Replica]:
        wanted = max(1, batches // BATCHES_PER_DEVICE)
        while self._unused and len(self._replicas) < wanted:
            backend = self._unused.pop(0)
            try:
                network = _copy_to(self.network, backend.device)
                self._replicas.append(_Replica(backend, network, self._replicas[0].outputs))
            except RuntimeError as error:  # another program has filled or locked it
                logger.warning(f"{backend.device} stays idle ({first_line(error)}).")
        return self._replicas[:wanted]


class _Replica:
    def __init__(self, backend: Backend, network: CtcNetwork, outputs: Outputs) -> None:
        self.backend, self.network, self.outputs = backend, network, outputs
        self._readout = Readout(outputs, backend.device)

    @torch.no_grad()
    def launch(
        self, audio: PackedAudio, dtype: torch.dtype, log_probs: bool
    ) -> Callable[[], list[Emissions]]:
        """Starts one batch. The result waits for it, and gives only what the search reads."""
        with self.backend.exact_fp32(), self.backend.autocast(dtype):
            logits = self.network(self.backend.upload_rows(audio)).float()
        outputs = self._readout(logits)
        del logits  # XLA would make an output of every tensor that is still alive
        self.backend.finish_step()  # with all three outputs, so that the check needs no other graph
        download = self.backend.start_download(outputs if log_probs else outputs[:2])
        return lambda: list(self._clips(audio, download()))

    def _clips(self, audio: PackedAudio, results: list[Tensor]) -> Iterator[Emissions]:
        """Yields each clip's part of a batch's outputs, row by row."""
        arrays = [result.numpy() for result in results]
        starts, lengths = audio.starts.tolist(), audio.lengths.tolist()
        for row, slot in audio.lengths.nonzero().tolist():
            at = row, slice(starts[row][slot], starts[row][slot] + lengths[row][slot])
            yield self._readout.emissions(*(array[at] for array in arrays))


def _all_log_probs(clips: list[Emissions]) -> np.ndarray:
    return np.concatenate([clip.log_probs for clip in clips if clip.log_probs is not None])


def _is_finite(clips: list[Emissions]) -> bool:
    return all(np.isfinite(clip.scores).all() for clip in clips)


def _copy_to(network: CtcNetwork, device: torch.device) -> CtcNetwork:
    """Returns a copy on `device`, made without a second copy on the network's own."""
    moved = {
        id(weight): torch.nn.Parameter(weight.to(device), requires_grad=False)
        for weight in network.parameters()
    }
    return copy.deepcopy(network, moved).to(device)


class Precision:
    """Chooses the type for the next batch. `bf16` is as in `Recognizer.load`.

    Left to choose, it starts in fp32, with the device's half type as a candidate for `check`.
    """

    def __init__(self, backend: Backend, bf16: bool | None, blank: int) -> None:
        self.dtype, remark = backend.choose_precision(torch.bfloat16 if bf16 else torch.float32)
        if remark:
            logger.warning(remark)
        self._chooses, self._blank = bf16 is None, blank
        self.candidate = next(iter(backend.native_types()), None) if self._chooses else None
        self._batches = self._overflows = 0

    def can_check(self, exact: np.ndarray) -> bool:
        """Returns whether a batch with these fp32 log-probabilities holds enough speech."""
        return _expected_symbols(exact, self._blank) >= _LEAST_SYMBOLS

    def check(self, found: np.ndarray, exact: np.ndarray) -> None:
        """Adopts or drops the candidate, from one batch's log-probabilities in it and in fp32."""
        assert self.candidate is not None
        error, name = disagreement(found, exact, self._blank), type_name(self.candidate)
        if error <= _TOLERANCE:
            self.dtype = self.candidate
            logger.info(f"Computing in {name}, which is within {error:.1%} of fp32.")
        else:
            how = f"differs from it by {error:.1%}" if np.isfinite(error) else "overflows"
            logger.info(f"Computing in fp32, as {name} {how} with this model.")
        self.candidate = None

    def count(self, overflowed: bool) -> None:
        """Notes a batch in half precision, and returns to fp32 if too many had to run twice."""
        self._batches += 1
        self._overflows += overflowed
        often = self._overflows >= max(_OVERFLOWS, self._batches / 4)
        if often and self._chooses and self.dtype != torch.float32:
            logger.info(f"Computing in fp32 from here on, as {type_name(self.dtype)} overflows.")
            self.dtype = torch.float32


def _expected_symbols(log_probs: np.ndarray, blank: int) -> float:
    """Returns the expected number of the (frames, symbols) frames that are not blank."""
    return float((1 - np.exp(log_probs[:, blank])).sum())


def disagreement(found: np.ndarray, exact: np.ndarray, blank: int) -> float:
    """Returns the probability that moved between two outputs, for each spoken symbol.

    It is the total variation summed over the frames. Dividing by the frames instead would let
    pauses hide a fault.
    """
    frames = zip(found, exact, strict=True)  # one at a time, as the alphabet may be large
    moved = sum(float(np.abs(np.exp(x) - np.exp(y)).sum()) for x, y in frames) / 2
    return moved / _expected_symbols(exact, blank) if np.isfinite(moved) else np.inf
