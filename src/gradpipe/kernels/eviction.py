"""The queues that say which rows leave.

An entry is int64 (priority, hash of the id). The hash breaks ties, and can be turned back into the
id. Entries that arrive in order wait in a sorted *line*, and the others in a four-way min-heap.
Touching a row leaves its entry behind its true priority, which only rises; the entry is corrected
when its turn comes.
"""

from __future__ import annotations

import ctypes
import functools

from numpy import ndarray

from gradpipe.kernels.runtime.jit import inline, kernel, native, view
from gradpipe.kernels.runtime.machine import address, call, int64s, pairs, prefetch, record_view

from .head import Head, head_at, layout_of
from .index import AHEAD, erase, find, mix, prefetch_bucket, unmix
from .rows import last_used, marks_address

MAX_CREDIT = 1000  # With max_rows, how far a score can rise above the floor.
_ANY = 2**62
_CROWDED = 64


class _Fields:
    line: int
    line_capacity: int
    first: int  # The line is from here to `last`.
    last: int
    heap: int
    heap_capacity: int
    heap_size: int


class Queue(ctypes.Structure, _Fields):
    _fields_ = layout_of(_Fields)


_queue_at = record_view(layout_of(_Fields))


@inline
def _entries(queue: Queue) -> tuple[ndarray, ndarray]:
    return pairs(queue.line, queue.line_capacity), pairs(queue.heap, queue.heap_capacity)


@view
def scores_of(head: Head) -> ndarray:
    return int64s(head.scores, head.extent)


@inline
def _before(priority: int, tie: int, other: int, other_tie: int) -> bool:
    return (priority < other) | ((priority == other) & (tie < other_tie))


@inline
def _sink(heap: ndarray, size: int, at: int, priority: int, tie: int) -> None:
    while 4 * at + 1 < size:
        least = 4 * at + 1
        for line in range(5):
            prefetch(address(heap) + 16 * (4 * least + 1) + 64 * line)
        for child in range(least + 1, min(least + 4, size)):
            earlier = _before(heap[child, 0], heap[child, 1], heap[least, 0], heap[least, 1])
            least += (child - least) * earlier
        if not _before(heap[least, 0], heap[least, 1], priority, tie):
            break
        heap[at, 0] = heap[least, 0]
        heap[at, 1] = heap[least, 1]
        at = least
    heap[at, 0] = priority
    heap[at, 1] = tie


@inline
def _push(heap: ndarray, at: int, priority: int, tie: int) -> None:
    while at > 0 and _before(priority, tie, heap[(at - 1) // 4, 0], heap[(at - 1) // 4, 1]):
        parent = (at - 1) // 4
        heap[at, 0] = heap[parent, 0]
        heap[at, 1] = heap[parent, 1]
        at = parent
    heap[at, 0] = priority
    heap[at, 1] = tie


@inline
def _sort_hashes(ids: ndarray, ties: ndarray, counts: ndarray) -> None:
    """Put the ids' hashes into ``ties``, in rising order if that is cheap.

    Hashes are spread evenly, so a bucket for each almost sorts them. The order is only a help: ids
    that crowd one bucket are left unsorted, and take the slower way through the heap.
    """
    size = len(ids)
    crowded = False
    counts[:] = 0
    for key in ids:
        counts[(((mix(key) >> 32) + 2**31) * size) >> 32] += 1
    total = 0
    for bucket in range(size):
        crowded |= counts[bucket] > _CROWDED
        in_bucket = counts[bucket]
        counts[bucket] = total
        total += in_bucket
    for key in ids:
        bucket = (((mix(key) >> 32) + 2**31) * size) >> 32
        ties[counts[bucket]] = mix(key)
        counts[bucket] += 1
    for i in range(1, 0 if crowded else size):
        tie = ties[i]
        at = i
        while at > 0 and ties[at - 1] > tie:
            ties[at] = ties[at - 1]
            at -= 1
        ties[at] = tie


@inline
def _enqueue(queue: Queue, ties: ndarray, priority: int) -> None:
    line, heap = _entries(queue)
    first = queue.first
    last = queue.last
    size = queue.heap_size
    for tie in ties:
        if first == last or _before(line[last - 1, 0], line[last - 1, 1], priority, tie):
            line[last, 0] = priority
            line[last, 1] = tie
            last += 1
        else:
            _push(heap, size, priority, tie)
            size += 1
    queue.last = last
    queue.heap_size = size


def _enqueue_new(table: int, ids_at: int, count: int, clock: int, scratch: int) -> int:
    head = head_at(table)
    ties = int64s(scratch, count)
    _sort_hashes(int64s(ids_at, count), ties, int64s(scratch + 8 * count, count))
    if head.by_use:
        _enqueue(_queue_at(head.by_use), ties, clock)
    if head.by_score:
        _enqueue(_queue_at(head.by_score), ties, head.floor + 1)
    return 0


@inline
def enqueue_new(table: int, ids: ndarray, clock: int, scratch: ndarray) -> None:
    """Put new rows in the queues that have been built. ``scratch`` is twice as long as ``ids``."""
    head = head_at(table)
    head.budget -= len(ids)
    if head.by_use or head.by_score:
        call(head.enqueue, (table, address(ids), len(ids), clock, address(scratch)))


def _evict(table: int, by_score: int, most: int, ceiling: int) -> int:
    """Remove up to ``most`` rows, lowest first, none above ``ceiling``."""
    head = head_at(table)
    queue = _queue_at(head.by_score if by_score else head.by_use)
    line, heap = _entries(queue)
    first = queue.first
    last = queue.last
    size = queue.heap_size
    count = 0
    while count < most and (first < last or size > 0):
        lined = size == 0 or (
            first < last and _before(line[first, 0], line[first, 1], heap[0, 0], heap[0, 1])
        )
        queued, tie = (line[first, 0], line[first, 1]) if lined else (heap[0, 0], heap[0, 1])
        if queued > ceiling:
            break
        if lined:
            prefetch_bucket(head, unmix(line[min(first + AHEAD, last - 1), 1]))
            soon = find(head, unmix(line[min(first + AHEAD // 2, last - 1), 1]))
            prefetch(head.scores + 8 * soon if by_score else marks_address(head, soon))
            first += 1
        else:
            prefetch_bucket(head, unmix(tie))
            size -= 1
            _sink(heap, size, 0, heap[size, 0], heap[size, 1])
        position = find(head, unmix(tie))
        if position < 0:
            continue
        priority = scores_of(head)[position] if by_score else last_used(head, position)
        if priority > queued:
            _push(heap, size, priority, tie)
            size += 1
        elif priority == queued:
            erase(head, unmix(tie))
            head.floor = max(head.floor, priority if by_score else 0)
            count += 1
    queue.first = first
    queue.heap_size = size
    head.evictions += count
    return 0


@functools.cache
def queue_functions() -> tuple[int, int]:
    """Compile the functions for a head's ``enqueue`` and ``evict``. Return their addresses."""
    return native(_enqueue_new), native(_evict)


@inline
def enforce_limits(table: int, ttl: int, max_rows: int) -> None:
    """Evict what has expired, and then what is over the limit."""
    head = head_at(table)
    if ttl:
        call(head.evict, (table, False, _ANY, head.clock - ttl))
    if head.count > max_rows:
        call(head.evict, (table, head.scores != 0, head.count - max_rows, _ANY))


@kernel
def restrict(table: int, rows: int) -> None:
    enforce_limits(table, 0, rows)


@kernel
def enqueue(table: int, ids: ndarray, scratch: ndarray) -> None:
    """Put rows that were added outside an update into the eviction queues."""
    enqueue_new(table, ids, head_at(table).clock, scratch)


@kernel
def hash_ids(ids: ndarray, ties: ndarray) -> None:
    for i in range(len(ids)):
        ties[i] = mix(ids[i])
