"""Choosing the rows that leave."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from . import memory
from .ids import NO_IDS
from .index import Index
from .kernels import policy as kernels

_ANY_PRIORITY = 2**62
_BATCH = 2**14


class Queue:
    """Rows by priority, lowest first. It is built when first needed, and is never saved."""

    def __init__(self) -> None:
        self._heap: ndarray | None = None
        self._size = 0

    def reserve(self, index: Index, scores: ndarray, clock: int, extra: int) -> None:
        """Build the queue, with room for ``extra`` more rows. No scores: order by last use."""
        if self._heap is None or self._size > 2 * index.count + 1024:  # Mostly removed rows.
            heap = memory.zeros((index.count + 2 * extra + 1, 2), np.int64)
            self._size = kernels.build_queue(index.entries, scores, clock, heap)
            self._heap = heap
        self._heap = memory.grown(self._heap, self._size + extra)

    def add(self, ids: ndarray, priority: int) -> None:
        if self._heap is not None:
            self._heap = memory.grown(self._heap, self._size + len(ids))
            kernels.enqueue(self._heap, self._size, ids, priority)
            self._size += len(ids)

    def evict(
        self, index: Index, scores: ndarray, clock: int, most: int, ceiling: int = _ANY_PRIORITY
    ) -> tuple[ndarray, int]:
        """Remove up to ``most`` rows of priority up to ``ceiling``: their ids and last priority."""
        self.reserve(index, scores, clock, 0)
        evicted, highest = [NO_IDS], 0
        while most > 0:
            ids = np.empty(min(most, _BATCH), np.int64)
            slots = np.empty(len(ids), np.int32)
            self._size, count, last = kernels.evict(
                self._heap,
                self._size,
                index.entries,
                index.salt,
                scores,
                clock,
                ceiling,
                ids,
                slots,
            )
            index.release(slots[:count])
            evicted.append(ids[:count])
            highest = max(highest, last)
            most = most - count if count == len(ids) else 0
        return np.concatenate(evicted), highest

    @property
    def bytes(self) -> int:
        return 16 * self._size


class Eviction:
    """``max_rows`` and ``ttl``.

    LRU orders rows by their last update. LFU uses dynamic ageing: a row scores one for each update
    that it is in, and a new row starts from the *floor*, the score of the last row evicted. So
    eviction raises the bar, and popularity that is not renewed is overtaken.
    """

    MAX_CREDIT = 1000  # With max_rows, how far a score can rise above the floor.

    def __init__(self, policy: str, max_rows: int | None, ttl: int | None) -> None:
        self.max_rows, self.ttl = max_rows, ttl
        self.lfu = policy == "lfu"
        self.scores = np.zeros(int(self.lfu), np.int64)
        self.floor = 0
        self._by_use = Queue()
        self._by_policy = Queue() if self.lfu else self._by_use

    def reserve(self, index: Index, clock: int, extra: int) -> None:
        """Allocate what adding ``extra`` rows and then evicting will need."""
        if self.lfu:
            self.scores = memory.grown(self.scores, index.extent + extra)
        if self.ttl is not None:
            self._by_use.reserve(index, NO_IDS, clock, extra)
        if self.max_rows is not None and index.count + extra > self.max_rows:
            self._by_policy.reserve(index, self.scores, clock, extra)

    def touched(self, slots: ndarray) -> None:
        """Rows that were there have been in an update. Slot -1 is passed over."""
        if self.lfu:
            slots = slots[slots >= 0]
            scores = self.scores[slots]
            rising = self.max_rows is None or scores < self.floor + self.MAX_CREDIT
            self.scores[slots] = scores + rising

    def added(self, ids: ndarray, slots: ndarray, clock: int) -> None:
        self._by_use.add(ids, clock)
        if self.lfu:
            self.scores[slots] = self.floor + 1
            self._by_policy.add(ids, self.floor + 1)

    def loaded(self, slots: ndarray, extent: int, scores: ndarray, floor: int | None) -> None:
        """Saved rows, before any queue is built. Their scores were above ``floor``, or ours."""
        if self.lfu:
            self.scores = memory.grown(self.scores, extent)
            raised = 0 if floor is None else self.floor - floor
            self.scores[slots] = scores + raised if len(scores) else self.floor + 1

    def enforce(self, index: Index, clock: int) -> ndarray:
        """Evict what has expired, and then what is over the limit. Returns the ids."""
        evicted = NO_IDS
        if self.ttl is not None:
            evicted, _ = self._by_use.evict(index, NO_IDS, clock, index.count, clock - self.ttl)
        if self.max_rows is not None and index.count > self.max_rows:
            evicted = np.concatenate([evicted, self.restrict(index, clock, self.max_rows)])
        return evicted

    def restrict(self, index: Index, clock: int, rows: int) -> ndarray:
        evicted, last = self._by_policy.evict(index, self.scores, clock, index.count - rows)
        if self.lfu:
            self.floor = max(self.floor, last)
        return evicted

    @property
    def bytes(self) -> int:
        return self.scores.nbytes + self._by_use.bytes + self._by_policy.bytes * self.lfu
