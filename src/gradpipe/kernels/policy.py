"""Eviction queues and the admission sketch.

A queue's entries are int64 (priority, hash of the id). The hash breaks ties, and can be turned
back into the id. Entries that arrive in order wait in a sorted *line*, and the others in a four-way
min-heap; ``marks`` holds the line's head and tail, and the heap's size. Touching a row leaves its
entry behind its true priority, which only rises; the entry is corrected when its turn comes.
"""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from .index import AHEAD, SLOT, erase, find, last_used, mix, prefetch_entry, unmix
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


@inline
def _push(heap: ndarray, at: int, priority: int, tie: int) -> None:
    while at > 0 and _before(priority, tie, heap[(at - 1) // 4, 0], heap[(at - 1) // 4, 1]):
        heap[at, 0], heap[at, 1] = heap[(at - 1) // 4, 0], heap[(at - 1) // 4, 1]
        at = (at - 1) // 4
    heap[at, 0], heap[at, 1] = priority, tie


@kernel
def hash_ids(ids: ndarray, ties: ndarray) -> None:
    for i in range(len(ids)):
        ties[i] = mix(ids[i])


@kernel
def read_priorities(
    index: ndarray, salt: int, scores: ndarray, clock: int, ties: ndarray, priorities: ndarray
) -> None:
    """Each row's score or, with no scores, its last use."""
    for i in range(len(ties)):
        if i + AHEAD < len(ties):
            prefetch_entry(index, salt, unmix(ties[i + AHEAD]))
        priorities[i] = _priority(index[find(index, salt, unmix(ties[i])), 1], scores, clock)


@kernel
def enqueue(line: ndarray, heap: ndarray, marks: ndarray, ties: ndarray, priority: int) -> None:
    """Add new rows, in the order of their hashes. Both the line and the heap have room."""
    head, tail, size = marks[0], marks[1], marks[2]
    for tie in ties:
        if head == tail or _before(line[tail - 1, 0], line[tail - 1, 1], priority, tie):
            line[tail, 0], line[tail, 1] = priority, tie
            tail += 1
        else:
            _push(heap, size, priority, tie)
            size += 1
    marks[1], marks[2] = tail, size


@kernel
def evict(
    line: ndarray,
    heap: ndarray,
    marks: ndarray,
    index: ndarray,
    salt: int,
    scores: ndarray,
    clock: int,
    ceiling: int,
    ids: ndarray,
    slots: ndarray,
) -> tuple[int, int]:
    """Remove up to ``len(ids)`` rows from the index, lowest first, none above ``ceiling``.

    The heap has room for all entries. Returns the rows removed, and the last one's priority.
    """
    head, tail, size = marks[0], marks[1], marks[2]
    count = last = 0
    for ahead in range(head, min(head + AHEAD, tail)):
        prefetch_entry(index, salt, unmix(line[ahead, 1]))
    while count < len(ids) and (head < tail or size > 0):
        lined = size == 0 or (
            head < tail and _before(line[head, 0], line[head, 1], heap[0, 0], heap[0, 1])
        )
        queued, tie = (line[head, 0], line[head, 1]) if lined else (heap[0, 0], heap[0, 1])
        if queued > ceiling:
            break
        if lined:
            prefetch_entry(index, salt, unmix(line[min(head + AHEAD, tail - 1), 1]))
            head += 1
        else:
            prefetch_entry(index, salt, unmix(tie))
            size -= 1
            _sink(heap, size, 0, heap[size, 0], heap[size, 1])
        at = find(index, salt, unmix(tie))
        word = index[at, 1]
        priority = _priority(word, scores, clock) if word != 0 else -1
        if priority > queued:
            _push(heap, size, priority, tie)
            size += 1
        elif priority == queued:
            ids[count], slots[count], last = index[at, 0], (word & SLOT) - 1, priority
            count += 1
            erase(index, salt, at)
    marks[0], marks[2] = head, size
    return count, last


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
