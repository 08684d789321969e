"""``max_rows`` and ``ttl``: the memory behind the kernels that choose which rows leave."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import numpy as np
from numpy import ndarray

from gradpipe.engine.options import Options
from gradpipe.ids.keys import NO_IDS
from gradpipe.kernels import eviction as kernels
from gradpipe.kernels.head import Head
from gradpipe.kernels.runtime import memory

from .index import MAX_ROWS, Index

_BY_USE, _BY_SCORE = "by_use", "by_score"  # The fields of a head that hold the queues' addresses.

PrioritiesAt = Callable[[ndarray], ndarray]  # From rows' positions to their priorities.


class _Queue:
    """Rows by priority, lowest first. It is built when first needed, and is never saved.

    An entry is a priority and an id's hash, which breaks ties. Entries that come in order stand in
    the *line*, and the others in a heap.
    """

    def __init__(self, index: Index, priorities_at: PrioritiesAt) -> None:
        hashes, positions = index.members()
        kernels.hash_ids(hashes, hashes)  # The handles are replaced, to spare memory.
        by_hash = np.argsort(hashes)
        priorities = priorities_at(positions[by_hash])
        by_priority = np.argsort(priorities, kind="stable")
        self._line = np.stack([priorities[by_priority], hashes[by_hash[by_priority]]], axis=1)
        self._heap = np.empty((0, 2), np.int64)
        self._record = kernels.Queue()
        self._record.last = len(self._line)
        self.address = ctypes.addressof(self._record)
        self.reserve(0)

    def __len__(self) -> int:
        return self._record.last - self._record.first + self._record.heap_size

    def reserve(self, extra: int) -> None:
        """Make room for ``extra`` more entries in the line, and for every entry in the heap."""
        record = self._record
        if record.last + extra > len(self._line):
            self._move_line_to_front(extra)
        record.line = self._line.ctypes.data
        record.line_capacity = len(self._line)
        self._heap = memory.grown(self._heap, len(self) + extra, record.heap_size)
        record.heap = self._heap.ctypes.data
        record.heap_capacity = len(self._heap)

    def _move_line_to_front(self, extra: int) -> None:
        """Close the gap that served entries have left, in a larger array if that is not enough."""
        record = self._record
        waiting = self._line[record.first : record.last]
        if len(waiting) + extra > len(self._line):
            self._line = memory.zeros((len(waiting) + extra, 2), np.int64)
        self._line.reshape(-1)[: waiting.size] = waiting.reshape(-1)  # Vectors need no spare copy.
        record.first = 0
        record.last = len(waiting)

    @property
    def bytes(self) -> int:
        return self._line.nbytes + 16 * self._record.heap_size


class Eviction:
    """The order in which a table's rows leave.

    LRU orders rows by their last update. LFU uses dynamic ageing: a row scores one for each update
    that it is in, and a new row starts from the *floor*, the score of the last row evicted. So
    eviction raises the bar, and popularity that is not renewed is overtaken.
    """

    def __init__(self, head: Head, index: Index, options: Options) -> None:
        self._head = head
        self._index = index
        head.max_rows = options.max_rows or 0
        head.ttl = options.ttl or 0
        self.lfu = options.eviction == "lfu"
        self.scores = NO_IDS
        self._queues: dict[str, _Queue] = {}
        self._queue_for_limit = _BY_SCORE if self.lfu else _BY_USE

    def reserve_scores(self, rows: int) -> None:
        if self.lfu:
            self.scores = memory.grown(self.scores, max(rows, 1), self._head.extent)
            self._head.scores = self.scores.ctypes.data

    def reserve_queues(self, limit_binds: bool, additions: int, last_used: PrioritiesAt) -> None:
        """Build the queues that ``ttl`` needs, and a limit if one binds, with room to add rows."""
        head = self._head
        for name, queue in list(self._queues.items()):
            if len(queue) > 2 * head.count + 1024:  # Most of its rows have left some other way.
                setattr(head, name, 0)
                del self._queues[name]
        if head.ttl:
            self._ensure_queue(_BY_USE, last_used)
        if limit_binds:
            self._ensure_queue(self._queue_for_limit, self.scores.take if self.lfu else last_used)
        for queue in self._queues.values():
            queue.reserve(additions)

    def _ensure_queue(self, name: str, priorities_at: PrioritiesAt) -> None:
        if name not in self._queues:
            self._head.enqueue, self._head.evict = kernels.queue_functions()
            self._queues[name] = _Queue(self._index, priorities_at)
            setattr(self._head, name, self._queues[name].address)

    @property
    def capacity(self) -> int:
        """The rows that there may be before more must be reserved."""
        capacity = len(self.scores) if self.lfu else MAX_ROWS
        if self._head.max_rows and self._queue_for_limit not in self._queues:
            return min(capacity, self._head.max_rows)
        return capacity

    @property
    def bytes(self) -> int:
        return self.scores.nbytes + sum(queue.bytes for queue in self._queues.values())
