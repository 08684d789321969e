"""Which slot each id has."""

from __future__ import annotations

import secrets

import numpy as np
from numpy import ndarray

from ..kernels import index as kernels
from ..kernels import memory

MAX_ROWS = kernels.SLOT - 1
_MAX_LOAD = 0.65
_LOAD_AFTER_GROWTH = 0.4


class Index:
    """A map from int64 handles to slots. Freed slots are used again before new ones."""

    def __init__(self) -> None:
        self.entries = memory.zeros((64, 2), np.int64)
        # Each index has its own order, or ids listed by one would pile up in another.
        self.salt = secrets.randbits(63)
        self.count = 0
        self.extent = 0  # Slots below this are in use or in `_free`.
        self._free = np.empty(0, np.int32)

    def reserve(self, extra: int) -> None:
        """Make room for ``extra`` more ids, or raise and stay as it was."""
        needed = self.count + extra
        if needed > MAX_ROWS:
            raise MemoryError(f"one table holds at most {MAX_ROWS:,} rows")
        if needed > _MAX_LOAD * len(self.entries):
            capacity = min(int(needed / _LOAD_AFTER_GROWTH), 2**32 - 1)
            larger = memory.zeros((capacity, 2), np.int64)
            kernels.rehash(self.entries, larger, self.salt)
            self.entries = larger

    def probe(self, ids: ndarray, slots: ndarray, start: int, stop: int, stamp: int = -1) -> int:
        return kernels.probe(self.entries, self.salt, ids, slots, start, stop, stamp)

    def find(self, ids: ndarray, stamp: int = -1) -> ndarray:
        """Each id's slot, or -1."""
        slots = np.empty(len(ids), np.int32)
        self.probe(ids, slots, 0, len(ids), stamp)
        return slots

    def add(self, ids: ndarray, used: ndarray) -> ndarray:
        """Give slots to distinct, absent ids, for which room has been reserved."""
        free = self.extent - self.count
        reused = min(free, len(ids))
        slots = np.arange(self.extent - reused, self.extent - reused + len(ids), dtype=np.int32)
        if reused:
            slots[:reused] = self._free[free - reused : free]
        kernels.insert(self.entries, self.salt, ids, slots, used)
        self.extent += len(ids) - reused
        self.count += len(ids)
        return slots

    def remove(self, ids: ndarray) -> ndarray:
        """Remove ids, and return those that were present."""
        slots = np.empty(len(ids), np.int32)
        kernels.delete(self.entries, self.salt, ids, slots)
        self.release(slots[slots >= 0])
        return ids[slots >= 0]

    def release(self, slots: ndarray) -> None:
        """Take back the slots of entries that a kernel has erased."""
        free = self.extent - self.count
        self._free = memory.grown(self._free, free + len(slots))
        self._free[free : free + len(slots)] = slots
        self.count -= len(slots)

    def ids(self, *, changed_only: bool = False) -> ndarray:
        """All ids, or those whose rows changed since `mark_saved`, in no particular order."""
        ids = np.empty(self.count, np.int64)
        bits = kernels.DIRTY if changed_only else kernels.SLOT
        return ids[: kernels.list_ids(self.entries, bits, ids)]

    def last_used(self, ids: ndarray, clock: int) -> ndarray:
        used = np.empty(len(ids), np.int64)
        kernels.read_used(self.entries, self.salt, ids, clock, used)
        return used

    def mark_saved(self) -> None:
        self.entries[:, 1] &= ~kernels.DIRTY

    @property
    def bytes(self) -> int:
        return self.entries.nbytes + self._free.nbytes


def owners(hashes: ndarray, shards: int) -> ndarray:
    """The shard that owns each id."""
    result = np.empty(len(hashes), np.int64)
    kernels.owners(hashes, shards, result)
    return result
