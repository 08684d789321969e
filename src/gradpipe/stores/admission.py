"""``min_count``: counting how often ids without a row have been seen."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from ..kernels import admission as kernels
from ..kernels import memory
from ..kernels.head import Head

COUNTERS_PER_SIGHTING = 16


class Sketch:
    """A count-min sketch in two generations, of which the older is dropped in turn.

    A generation ends after ``size`` sightings or `GENERATION_UPDATES` updates. So a sighting is
    remembered for one to two generations, and the counters never fill up.
    """

    def __init__(self, head: Head, min_count: int, size: int) -> None:
        self._head = head
        head.keep_admitted, head.min_count, head.sketch_size = kernels.admitter(), min_count, size
        head.sketch_bytes = -(-size * COUNTERS_PER_SIGHTING // kernels.BLOCK) * kernels.BLOCK
        self._counters = memory.zeros((2, head.sketch_bytes), np.uint8)
        head.sketch_current, head.sketch_previous = (half.ctypes.data for half in self._counters)

    @property
    def counters(self) -> ndarray:
        """uint8 ``[2, n]``, the current generation first."""
        return self._counters[
            :: 1 if self._head.sketch_current < self._head.sketch_previous else -1
        ]

    def absorb(self, counters: ndarray, sightings: int, updates: int) -> None:
        """Take in one shard's saved sketch of the same size.

        Each id is counted on one shard alone. A sum would count again the copies that every shard
        gets when their number changes.
        """
        for own, other in zip(self.counters, counters, strict=True):
            np.maximum(own, other, out=own)
        self._head.sightings += sightings
        self._head.sketch_updates = max(self._head.sketch_updates, updates)
