"""What a lookup has found out about a batch, before any row is read."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from gradpipe.ids.batch import Batch
from gradpipe.kernels.head import STALE
from gradpipe.kernels.runtime.threads import Threads


@dataclass(eq=False, slots=True)
class Plan:
    """Where a batch's rows are. Making one reads no row, and the update uses it again.

    Attributes:
        positions: For each id, its row's position or -1: in its table while that is at its field's
            ``epochs``, or else among the rows of ``requests``.
        requests: Each field's distinct keys, if kernels cannot read the tables directly.
        handles: The batch's ids with handles for its strings, if they can.
        present: Which of the ``requests`` have rows, once they are read.
    """

    batch: Batch
    positions: ndarray
    epochs: ndarray
    requests: list[ndarray] | None = None
    handles: ndarray | None = None
    present: list[ndarray] | None = None

    @classmethod
    def of_requests(cls, batch: Batch, threads: Threads) -> Plan:
        """List each field's distinct keys, for tables that kernels cannot read directly."""
        ids, starts, positions = batch.distinct_ids(threads)
        requests = np.split(ids, starts[1:-1])
        for number, start in enumerate(starts[:-1].tolist()):
            positions[batch.span(number)] -= start
            if number in batch.strings:
                requests[number] = batch.strings[number][requests[number]].keys()
        return cls(batch, positions, np.full(batch.fields, STALE), requests)

    def bags_of_absent_ids(self, number: int) -> ndarray:
        """After `StoreGroup.gather`, give the bag of each of a field's ids that has no row."""
        batch = self.batch
        span = batch.span(number)
        absent = self.positions[span] < 0
        if self.present is not None and batch.training:
            absent = ~self.present[number][self.positions[span]]
        if not len(batch.offsets):
            return np.flatnonzero(absent)
        ends = batch.offsets[number * batch.bags + 1 : (number + 1) * batch.bags + 1]
        return np.searchsorted(ends, span.start + np.flatnonzero(absent), side="right")
