"""What a lookup has found out about a batch, before any row is read."""

from __future__ import annotations

from collections.abc import Sequence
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
        requests: A batch of its distinct ids, if kernels cannot read the tables directly.
        handles: The batch's ids with handles for its strings, if they can.
        absent: Which of the ids have no row, once the ``requests`` are read.
    """

    batch: Batch
    positions: ndarray
    epochs: ndarray
    requests: Batch | None = None
    handles: ndarray | None = None
    absent: ndarray | None = None

    @classmethod
    def of_requests(cls, batch: Batch, threads: Threads) -> Plan:
        """List each field's distinct keys, for tables that kernels cannot read directly."""
        distinct = batch.distinct_ids(threads)
        epochs = np.full(batch.fields, STALE)
        return cls(batch, distinct.places, epochs, batch.of_distinct(distinct))

    @property
    def ids(self) -> ndarray:
        """The ids that kernels read."""
        return self.batch.ids if self.handles is None else self.handles

    def bags_with_absent_ids(self) -> ndarray:
        """After the rows are read, say which of ``[fields, bags]`` have an id without a row."""
        absent = self.positions < 0 if self.absent is None else self.absent
        return self._bags_with(absent, self.batch.offsets)

    def unmatched(self, fields: Sequence[int]) -> ndarray:
        """After the rows are read, say which of ``[fields, bags]`` read a default row.

        Those are of missing values and of ids without a row, in the given ``fields``.
        """
        batch = self.batch
        unmatched = self.bags_with_absent_ids()
        if batch.present is not None and batch.given_offsets is not None:
            unmatched = unmatched | self._bags_with(~batch.present, batch.given_offsets)
        if len(fields) < batch.fields:
            unmatched = unmatched & np.isin(np.arange(batch.fields), fields)[:, None]
        return unmatched

    def _bags_with(self, flags: ndarray, offsets: ndarray) -> ndarray:
        """Turn a flag for each id into one for each bag, which is set if any of its ids' is."""
        shape = self.batch.fields, self.batch.bags
        if not len(offsets):
            return flags.reshape(shape)
        of_bags = np.zeros(len(offsets) - 1, bool)
        of_bags[np.searchsorted(offsets, np.flatnonzero(flags), side="right") - 1] = True
        return of_bags.reshape(shape)
