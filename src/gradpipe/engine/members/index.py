"""Which position each id's record has."""

import ctypes
import secrets
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.ids.keys import NO_IDS, NO_POSITIONS
from gradpipe.kernels import index as kernels
from gradpipe.kernels import sampling
from gradpipe.kernels.head import Head
from gradpipe.kernels.runtime import memory

MAX_ROWS = 2**31 - 2
_MAX_LOAD = 0.65
_LOAD_AFTER_GROWTH = 0.4
_FEWEST_BUCKETS = 16
_BUCKETS_AT_ONCE = 32768


class Members(NamedTuple):
    """Some of a table's ids, and the positions of their records."""

    handles: ndarray
    positions: ndarray

    def select(self, chosen: ndarray | slice) -> "Members":
        return Members(self.handles[chosen], self.positions[chosen])


NO_MEMBERS = Members(NO_IDS, NO_POSITIONS)


class Index:
    """A map from int64 handles to positions. Its counts are in the table's head.

    Attributes:
        address: The number by which kernels find the index.
    """

    def __init__(self, head: Head) -> None:
        self._head = head
        self.address = ctypes.addressof(head)
        # Each index has its own order, or ids listed by one would pile up in another.
        head.salt = secrets.randbits(63)
        head.epoch = secrets.randbits(61) + 1
        self._buckets = memory.zeros((_FEWEST_BUCKETS, kernels.BUCKET_BYTES), np.uint8)
        head.buckets = self._buckets.ctypes.data
        head.bucket_count = len(self._buckets)
        self._free = NO_POSITIONS
        self._departures = NO_IDS

    @property
    def _free_count(self) -> int:
        return self._head.extent - self._head.count

    @property
    def _room_in_buckets(self) -> int:
        return int(_MAX_LOAD * kernels.PLACES * len(self._buckets))

    @property
    def capacity(self) -> int:
        return min(self._room_in_buckets, len(self._free), MAX_ROWS)

    @property
    def bytes(self) -> int:
        return self._buckets.nbytes + 4 * self._free_count

    def reserve(self, rows: int, additions: int) -> None:
        """Make room to hold ``rows`` ids, and for all to leave after that many ``additions``."""
        head = self._head
        if rows > MAX_ROWS:
            raise MemoryError(f"one table holds at most {MAX_ROWS:,} rows")
        if rows > self._room_in_buckets:
            self._rehash(rows, head.salt)
        self._free = memory.grown(self._free, rows, self._free_count)
        head.free = self._free.ctypes.data
        leaving = head.departed + head.count + additions
        self._departures = memory.grown(self._departures, leaving, head.departed)
        head.departures = self._departures.ctypes.data

    def _rehash(self, rows: int, salt: int) -> None:
        count = max(int(rows / _LOAD_AFTER_GROWTH / kernels.PLACES), _FEWEST_BUCKETS)
        buckets = memory.zeros((count, kernels.BUCKET_BYTES), np.uint8)
        kernels.rehash(self.address, buckets.ctypes.data, count, salt)
        self._buckets = buckets

    def outdate_plans(self) -> None:
        """Make every lookup that is under way search for its ids again."""
        self._head.epoch += 1

    def sample(self, count: int, seed: int) -> ndarray:
        """Draw handles uniformly from an index that is not empty.

        The draws depend only on the ids, ``seed`` and the table's seed. For that, the first call
        gives the index an order that follows the table's seed.
        """
        head = self._head
        is_sparse = len(self._buckets) > max(4 * head.count, _FEWEST_BUCKETS)
        if head.salt != head.seed or is_sparse:
            head.budget = -1  # So the next update looks again for room.
            self._rehash(head.count, head.seed)
        drawn = np.empty(count, np.int64)
        sampling.sample(self.address, seed, np.empty(sampling.RANKS, np.int64), drawn)
        return drawn

    def find(self, handles: ndarray) -> ndarray:
        """Return each id's position, or -1 if it has none."""
        positions = np.empty(len(handles), np.int32)
        kernels.find_all(self.address, memory.plain(handles, np.int64), positions)
        return positions

    def members_among(self, handles: ndarray) -> Members:
        """Return those of the ids that have a position."""
        positions = self.find(handles)
        return Members(handles, positions).select(positions >= 0)

    def members(self) -> Members:
        """Return all ids, in no particular order."""
        return self._members_of_buckets(0, len(self._buckets))

    def members_in_turn(self) -> Iterator[Members]:
        """Give all ids, some at a time. The index may change in between.

        An id that is there throughout is given at least once, since only a rehash moves it.
        """
        buckets = self._buckets
        start = 0
        while start < len(buckets):
            stop = min(start + _BUCKETS_AT_ONCE, len(buckets))
            yield self._members_of_buckets(start, stop)
            start = stop if buckets is self._buckets else 0
            buckets = self._buckets

    def _members_of_buckets(self, start: int, stop: int) -> Members:
        most = min(self._head.count, kernels.PLACES * (stop - start))
        handles = np.empty(most, np.int64)
        positions = np.empty(most, np.int32)
        count = kernels.list_buckets(self.address, start, stop, handles, positions)
        return Members(handles[:count], positions[:count])

    def occupied(self) -> ndarray:
        """Return a flag for each position, which says whether it has a row."""
        flags = np.ones(self._head.extent, bool)
        flags[self._free[: self._free_count]] = False
        return flags

    def add(self, handles: ndarray) -> ndarray:
        """Return each id's position. Room must have been reserved for those that have none yet."""
        positions = np.empty(len(handles), np.int32)
        kernels.insert_all(self.address, memory.plain(handles, np.int64), positions)
        return positions

    def remove(self, handles: ndarray) -> None:
        kernels.erase_all(self.address, memory.plain(handles, np.int64))

    def upcoming(self, count: int) -> ndarray:
        """Return the positions that the next ``count`` ids will get."""
        extent = self._head.extent
        never_used = np.arange(extent, extent + count - self._free_count, dtype=np.int32)
        return np.append(self._freed_last(count), never_used)

    def departed_members(self) -> Members:
        """Return the ids of `take_departures` and where they were, if none was added since."""
        count = self._head.departed
        return Members(self._departures[:count], self._freed_last(count))

    def _freed_last(self, count: int) -> ndarray:
        return self._free[max(self._free_count - count, 0) : self._free_count]

    def take_departures(self) -> ndarray:
        """Return the ids that have been removed or evicted since the last call."""
        departures = self._departures[: self._head.departed].copy()
        self._head.departed = 0
        return departures
