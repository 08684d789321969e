"""Eviction queues and the admission sketch.

A queue is a four-way min-heap, int64 ``[capacity, 2]``, of (priority, hash of the id). The hash
breaks ties and can be turned back into the id. Touching a row leaves its entry behind its true
priority, which only rises; the entry is corrected when it reaches the top.
"""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from .index import SLOT, erase, find, last_used, mix, prefetch_entry, unmix
from .jit import inline, kernel
from .vector import prefetch

PROBES = 4  # Counters for each id, all in one cache line.
BLOCK = 64


@inline
def _before(priority: int, tie: int, other: int, other_tie: int) -> bool:
    return (priority < other) | ((priority == other) & (tie < other_tie))


@inline
def _sink(heap: ndarray, size: int, at: int, priority: int, tie: int) -> None:
    while 4 * at + 1 < size:
        least = 4 * at + 1
        for line in range(5):
            prefetch(np.int64(heap.ctypes.data) + 16 * (4 * least + 1) + 64 * line)
        for child in range(least + 1, min(least + 4, size)):
            earlier = _before(heap[child, 0], heap[child, 1], heap[least, 0], heap[least, 1])
            least += (child - least) * earlier
        if not _before(heap[least, 0], heap[least, 1], priority, tie):
            break
        heap[at, 0], heap[at, 1] = heap[least, 0], heap[least, 1]
        at = least
    heap[at, 0], heap[at, 1] = priority, tie


@inline
def _priority(word: int, scores: ndarray, clock: int) -> int:
    return scores[(word & SLOT) - 1] if len(scores) else last_used(word, clock)


@kernel
def build_queue(index: ndarray, scores: ndarray, clock: int, heap: ndarray) -> int:
    """Queue every row by its score or, with no scores, by its last use. Returns the size."""
    size = 0
    for i in range(len(index)):
        if index[i, 1] != 0:
            heap[size, 0], heap[size, 1] = _priority(index[i, 1], scores, clock), mix(index[i, 0])
            size += 1
    for at in range((size - 2) // 4, -1, -1):
        _sink(heap, size, at, heap[at, 0], heap[at, 1])
    return size


@kernel
def enqueue(heap: ndarray, size: int, ids: ndarray, priority: int) -> None:
    """Add new rows to a queue that has room for them."""
    for i in range(len(ids)):
        at, tie = size + i, mix(ids[i])
        while at > 0 and _before(priority, tie, heap[(at - 1) // 4, 0], heap[(at - 1) // 4, 1]):
            heap[at, 0], heap[at, 1] = heap[(at - 1) // 4, 0], heap[(at - 1) // 4, 1]
            at = (at - 1) // 4
        heap[at, 0], heap[at, 1] = priority, tie


@kernel
def evict(
    heap: ndarray,
    size: int,
    index: ndarray,
    salt: int,
    scores: ndarray,
    clock: int,
    ceiling: int,
    ids: ndarray,
    slots: ndarray,
) -> tuple[int, int, int]:
    """Remove up to ``len(ids)`` rows from the index, lowest first, none above ``ceiling``.

    Returns the queue's size, the rows removed, and the priority of the last one.
    """
    count = last = 0
    while size > 0 and count < len(ids) and heap[0, 0] <= ceiling:
        for near in range(1, min(5, size)):
            prefetch_entry(index, salt, unmix(heap[near, 1]))
        queued, tie = heap[0, 0], heap[0, 1]
        at = find(index, salt, unmix(tie))
        word = index[at, 1]
        priority = _priority(word, scores, clock) if word != 0 else -1
        if priority > queued:
            _sink(heap, size, 0, priority, tie)
            continue
        if priority == queued:
            ids[count], slots[count], last = index[at, 0], (word & SLOT) - 1, priority
            count += 1
            erase(index, salt, at)
        size -= 1
        _sink(heap, size, 0, heap[size, 0], heap[size, 1])
    return size, count, last


@inline
def _counter(key: int, probe: int, counters: int) -> int:
    """Each probe has a quarter of the id's block to itself."""
    block = (((key >> 32) & 0x7FFFFFFF) * (counters // BLOCK)) >> 31
    return block * BLOCK + probe * (BLOCK // PROBES) + ((key >> (4 * probe)) & 15)


@kernel
def count_sightings(current: ndarray, previous: ndarray, ids: ndarray, counts: ndarray) -> None:
    """Add one sighting of each id, and then estimate its total: never too low, in any order."""
    for i in range(len(ids)):
        if i + 16 < len(ids):
            ahead = _counter(mix(ids[i + 16] + 1), 0, len(current))
            prefetch(np.int64(current.ctypes.data) + ahead)
            prefetch(np.int64(previous.ctypes.data) + ahead)
        for probe in range(PROBES):
            at = _counter(mix(ids[i] + 1), probe, len(current))
            current[at] = min(current[at] + 1, 255)
    for i in range(len(ids)):
        counts[i] = 255
        for probe in range(PROBES):
            at = _counter(mix(ids[i] + 1), probe, len(current))
            counts[i] = min(counts[i], np.int64(current[at]) + np.int64(previous[at]))
