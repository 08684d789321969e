"""Choosing the rows that leave."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from ..ids.keys import NO_IDS
from ..kernels import memory
from ..kernels import policy as kernels
from .index import Index

_ANY_PRIORITY = 2**62
_BATCH = 2**16  # Of expired rows, whose number is not known in advance.


def _sorted_hashes(ids: ndarray) -> ndarray:
    ties = np.empty(len(ids), np.int64)
    kernels.hash_ids(ids, ties)
    ties.sort()
    return ties


class Queue:
    """Rows by priority, lowest first. It is built when first needed, and is never saved."""

    def __init__(self) -> None:
        self._built = False
        self._line = self._heap = np.empty((0, 2), np.int64)
        self._marks = np.zeros(3, np.int64)

    def is_stale(self, rows: int) -> bool:
        """Whether most entries are of rows that have left some other way."""
        if not self._built:
            return False
        head, tail, size = self._marks.tolist()
        return tail - head + size > 2 * rows + 1024

    def reserve(self, index: Index, scores: ndarray, clock: int, extra: int) -> None:
        """Build the queue, with room for ``extra`` more rows. No scores: order by last use."""
        if not self._built:
            ties, priorities = _sorted_hashes(index.ids()), np.empty(index.count, np.int64)
            kernels.read_priorities(index.entries, index.salt, scores, clock, ties, priorities)
            order = np.argsort(priorities, kind="stable")
            self._line = np.stack([priorities[order], ties[order]], axis=1)
            self._marks[:], self._built = (0, index.count, 0), True
        self._make_room(extra)

    def _make_room(self, extra: int) -> None:
        head, tail, size = self._marks.tolist()
        if tail + extra > len(self._line):
            needed = 3 * (tail - head + extra) // 2
            line = self._line if needed <= len(self._line) else memory.zeros((needed, 2), np.int64)
            line.reshape(-1)[: 2 * (tail - head)] = self._line.reshape(-1)[2 * head : 2 * tail]
            self._line, self._marks[:2] = line, (0, tail - head)
        if tail - head + size + extra > len(self._heap):
            heap = memory.zeros((2 * (tail - head + size + extra), 2), np.int64)
            heap[:size], self._heap = self._heap[:size], heap

    def add(self, ids: ndarray, priority: int) -> None:
        if self._built:
            self._make_room(len(ids))
            kernels.enqueue(self._line, self._heap, self._marks, _sorted_hashes(ids), priority)

    def evict(
        self, index: Index, scores: ndarray, clock: int, most: int, ceiling: int = _ANY_PRIORITY
    ) -> tuple[ndarray, int]:
        """Remove up to ``most`` rows of priority up to ``ceiling``: their ids and last priority."""
        if not self._built:
            self.reserve(index, scores, clock, 0)
        ids, slots = np.empty(most, np.int64), np.empty(most, np.int32)
        queue, table = (self._line, self._heap, self._marks), (index.entries, index.salt, scores)
        count, last = kernels.evict(*queue, *table, clock, ceiling, ids, slots)
        index.release(slots[:count])
        return ids[:count].copy() if count < most else ids, last

    @property
    def bytes(self) -> int:
        return self._line.nbytes + 16 * int(self._marks[2])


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
        self._new_queues()

    def _new_queues(self) -> None:
        self._by_use = Queue()
        self._by_policy = Queue() if self.lfu else self._by_use

    def reserve(self, index: Index, clock: int, extra: int) -> None:
        """Allocate what adding ``extra`` rows and then evicting will need."""
        if self._by_use.is_stale(index.count) or (
            self.lfu and self._by_policy.is_stale(index.count)
        ):
            self._new_queues()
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
        while self.ttl is not None and len(evicted) % _BATCH == 0:
            expired, _ = self._by_use.evict(index, NO_IDS, clock, _BATCH, clock - self.ttl)
            if not len(expired):
                break
            evicted = np.concatenate([evicted, expired])
        if self.max_rows is not None and index.count > self.max_rows:
            excess = self.restrict(index, clock, self.max_rows)
            evicted = np.concatenate([evicted, excess]) if len(evicted) else excess
        return evicted

    def restrict(self, index: Index, clock: int, rows: int) -> ndarray:
        evicted, last = self._by_policy.evict(index, self.scores, clock, index.count - rows)
        if self.lfu:
            self.floor = max(self.floor, last)
        return evicted

    @property
    def bytes(self) -> int:
        return self.scores.nbytes + self._by_use.bytes + self._by_policy.bytes * self.lfu
