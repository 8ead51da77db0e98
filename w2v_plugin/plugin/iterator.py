"""Our epochs as fairseq's epoch iterator."""

from __future__ import annotations

from typing import Any

from fairseq.data.iterators import CountingIterator

from w2v_plugin.batching.epochs import Epochs


class EpochIterator(Epochs):
    @property
    def next_epoch_idx(self) -> int:
        return self.epoch + self.end_of_epoch()

    def next_epoch_itr(self, **_: Any) -> CountingIterator:
        batches = self.next_epoch()
        return CountingIterator(batches, start=self.position, total=len(self.steps))
