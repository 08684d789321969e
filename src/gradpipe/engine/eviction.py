"""``max_rows`` and ``ttl``: the memory behind the kernels that choose which rows leave."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import numpy as np
from numpy import ndarray

from gradpipe.ids.keys import NO_IDS
from gradpipe.kernels import eviction as kernels
from gradpipe.kernels.head import Head
from gradpipe.kernels.runtime import memory

from .index import MAX_ROWS, Index
from .options import Options


class _Queue:
    """Rows by priority, lowest first. It is built when first needed, and is never saved."""

    def __init__(self, index: Index, priorities_at: Callable[[ndarray], ndarray]) -> None:
        handles, positions = index.items()
        kernels.hash_ids(handles, ties := handles)
        order = np.argsort(ties)
        priorities = priorities_at(positions[order])
        by_priority = np.argsort(priorities, kind="stable")
        self._line = np.stack([priorities[by_priority], ties[order[by_priority]]], axis=1)
        self._heap = np.empty((0, 2), np.int64)
        self._record = kernels.Queue()
        self._record.last = len(self._line)
        self.address = ctypes.addressof(self._record)
        self.reserve(0)

    def __len__(self) -> int:
        return self._record.last - self._record.first + self._record.heap_size

    def reserve(self, extra: int) -> None:
        """Room for ``extra`` more entries in the line, and for every entry in the heap."""
        record = self._record
        if record.last + extra > len(self._line):
            count = record.last - record.first
            line = self._line
            line = (
                line if count + extra <= len(line) else memory.zeros((count + extra, 2), np.int64)
            )
            line.reshape(-1)[: 2 * count] = self._line[record.first : record.last].reshape(-1)
            self._line, record.first, record.last = line, 0, count
        record.line, record.line_capacity = self._line.ctypes.data, len(self._line)
        self._heap = memory.grown(self._heap, len(self) + extra, record.heap_size)
        record.heap, record.heap_capacity = self._heap.ctypes.data, len(self._heap)

    @property
    def bytes(self) -> int:
        return self._line.nbytes + 16 * self._record.heap_size


class Eviction:
    """LRU orders rows by their last update. LFU uses dynamic ageing: a row scores one for each
    update that it is in, and a new row starts from the *floor*, the score of the last row evicted.
    So eviction raises the bar, and popularity that is not renewed is overtaken.
    """

    def __init__(self, head: Head, index: Index, options: Options) -> None:
        self._head, self._index = head, index
        head.max_rows, head.ttl = options.max_rows or 0, options.ttl or 0
        self.lfu = options.eviction == "lfu"
        self.scores = NO_IDS
        self._queues: dict[str, _Queue] = {}  # By the head's name for them.
        self._for_limit = "by_score" if self.lfu else "by_use"

    def reserve_scores(self, rows: int) -> None:
        if self.lfu:
            self.scores = memory.grown(self.scores, max(rows, 1), self._head.extent)
            self._head.scores = self.scores.ctypes.data

    def reserve_queues(
        self, limited: bool, additions: int, last_used: Callable[[ndarray], ndarray]
    ) -> None:
        """Build the queues that ``ttl`` needs, and a limit if one binds, with room to add rows."""
        head = self._head
        for name, queue in list(self._queues.items()):
            if len(queue) > 2 * head.count + 1024:  # Most of its rows have left some other way.
                setattr(head, name, 0)
                del self._queues[name]
        for name in ["by_use"] * bool(head.ttl) + [self._for_limit] * limited:
            if name not in self._queues:
                head.enqueue, head.evict = kernels.queue_functions()
                priorities = last_used if name == "by_use" else self.scores.__getitem__
                self._queues[name] = _Queue(self._index, priorities)
                setattr(head, name, self._queues[name].address)
        for queue in self._queues.values():
            queue.reserve(additions)

    @property
    def capacity(self) -> int:
        """The rows that there may be before more must be reserved."""
        unqueued = self._for_limit not in self._queues and self._head.max_rows
        return min(unqueued or MAX_ROWS, len(self.scores) if self.lfu else MAX_ROWS)

    @property
    def bytes(self) -> int:
        return self.scores.nbytes + sum(queue.bytes for queue in self._queues.values())
