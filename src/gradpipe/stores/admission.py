"""Counting how often ids without a row have been seen."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from ..kernels import memory
from ..kernels import policy as kernels

GENERATION_UPDATES = 10_000
COUNTERS_PER_SIGHTING = 16


class Sketch:
    """A count-min sketch in two generations, of which the older is dropped in turn.

    A generation ends after ``size`` sightings or `GENERATION_UPDATES` updates. So a sighting is
    remembered for one to two generations, and the counters never fill up.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        blocks = -(-size * COUNTERS_PER_SIGHTING // kernels.BLOCK)
        self.current = memory.zeros((blocks * kernels.BLOCK,), np.uint8)
        self.previous = memory.zeros((blocks * kernels.BLOCK,), np.uint8)
        self.sightings = 0
        self.updates = 0

    def count(self, ids: ndarray) -> ndarray:
        """Record one update's distinct ids, and return how many updates each has been in."""
        counts = np.empty(len(ids), np.int64)
        kernels.count_sightings(self.current, self.previous, ids, counts)
        self.sightings += len(ids)
        self.updates += 1
        if self.sightings >= self.size or self.updates >= GENERATION_UPDATES:
            self.current, self.previous = self.previous, self.current
            self.current[:] = 0
            self.sightings = self.updates = 0
        return counts

    def absorb(self, counters: ndarray, sightings: int, updates: int) -> None:
        """Add a saved sketch of the same size: ``counters`` is uint8 ``[2, n]``, current first."""
        for own, other in zip((self.current, self.previous), counters, strict=True):
            own += np.minimum(other, 255 - own)
        self.sightings += sightings
        self.updates = max(self.updates, updates)
