"""Which position each id's record has."""

from __future__ import annotations

import ctypes
import secrets

import numpy as np
from numpy import ndarray

from gradpipe.ids.keys import NO_IDS
from gradpipe.kernels import index as kernels
from gradpipe.kernels import sampling
from gradpipe.kernels.head import Head
from gradpipe.kernels.runtime import memory

MAX_ROWS = 2**31 - 2
_MAX_LOAD = 0.65
_LOAD_AFTER_GROWTH = 0.4


class Index:
    """A map from int64 handles to positions. Its counts are in the table's head."""

    def __init__(self, head: Head) -> None:
        self._head, self._table = head, ctypes.addressof(head)
        # Each index has its own order, or ids listed by one would pile up in another.
        head.salt, head.epoch = secrets.randbits(63), secrets.randbits(61) + 1
        self._buckets = memory.zeros((16, kernels.BUCKET_BYTES), np.uint8)
        head.buckets, head.bucket_count = self._buckets.ctypes.data, len(self._buckets)
        self._free = np.empty(0, np.int32)
        self._departures = NO_IDS

    @property
    def capacity(self) -> int:
        return min(int(_MAX_LOAD * kernels.PLACES * len(self._buckets)), len(self._free), MAX_ROWS)

    def reserve(self, rows: int, additions: int) -> None:
        """Make room to hold ``rows`` ids, and for all to leave after that many ``additions``."""
        head = self._head
        if rows > MAX_ROWS:
            raise MemoryError(f"one table holds at most {MAX_ROWS:,} rows")
        if rows > _MAX_LOAD * kernels.PLACES * len(self._buckets):
            self._rehash(rows, head.salt)
        self._free = memory.grown(self._free, rows, head.extent - head.count)
        head.free = self._free.ctypes.data
        leaving = head.departed + head.count + additions
        self._departures = memory.grown(self._departures, leaving, head.departed)
        head.departures = self._departures.ctypes.data

    def _rehash(self, rows: int, salt: int) -> None:
        count = max(int(rows / _LOAD_AFTER_GROWTH / kernels.PLACES), 16)
        buckets = memory.zeros((count, kernels.BUCKET_BYTES), np.uint8)
        kernels.rehash(self._table, buckets.ctypes.data, count, salt)
        self._buckets = buckets

    def sample(self, count: int, seed: int) -> ndarray:
        """Uniform draws from an index that has ids. They depend only on those and the two seeds.

        For that, the first call gives the index an order that follows the table's seed.
        """
        head, drawn = self._head, np.empty(count, np.int64)
        if head.salt != head.seed or len(self._buckets) > max(4 * head.count, 16):
            head.budget = -1  # So the next update looks again for room.
            self._rehash(head.count, head.seed)
        sampling.sample(self._table, seed, np.empty(sampling.RANKS, np.int64), drawn)
        return drawn

    def find(self, handles: ndarray) -> ndarray:
        """Each id's position, or -1."""
        positions = np.empty(len(handles), np.int32)
        kernels.find_all(self._table, memory.plain(handles, np.int64), positions)
        return positions

    def add(self, handles: ndarray) -> ndarray:
        """Each id's position. Room has been reserved for those that have none yet."""
        positions = np.empty(len(handles), np.int32)
        kernels.insert_all(self._table, memory.plain(handles, np.int64), positions)
        return positions

    def remove(self, handles: ndarray) -> None:
        kernels.erase_all(self._table, memory.plain(handles, np.int64))

    def upcoming(self, count: int) -> ndarray:
        """The positions that the next ``count`` ids will get."""
        free, extent = self._head.extent - self._head.count, self._head.extent
        unused = np.arange(extent, extent + count - free, dtype=np.int32)
        return np.append(self._free[max(free - count, 0) : free], unused)

    def last_freed(self) -> ndarray:
        """The positions of the ids that `take_departures` would give, if none was added since."""
        free = self._head.extent - self._head.count
        return self._free[max(free - self._head.departed, 0) : free]

    def take_departures(self) -> ndarray:
        """The ids that have been removed or evicted since the last call."""
        count, self._head.departed = self._head.departed, 0
        return self._departures[:count].copy()

    def items(self) -> tuple[ndarray, ndarray]:
        """All ids and their positions, in no particular order."""
        count = self._head.count
        handles, positions = np.empty(count, np.int64), np.empty(count, np.int32)
        kernels.list_all(self._table, handles, positions)
        return handles, positions

    @property
    def bytes(self) -> int:
        return self._buckets.nbytes + 4 * (self._head.extent - self._head.count)


def owners(hashes: ndarray, shards: int) -> ndarray:
    """The shard that owns each id."""
    result = np.empty(len(hashes), np.int64)
    kernels.owners(hashes, shards, result)
    return result
