"""The hash index, from an id to its row's position.

A bucket is one cache line: five int64 ids, their five int32 positions, and an int32 whose low
five bits say which places are taken. Its other bits count the ids that found the bucket full and
went on to the next, so most searches read one line, and removing an id leaves no tombstone.
"""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.jit import CHECKED, inline, kernel, view
from gradpipe.kernels.runtime.machine import int32s, int64s, lowest_bit, matches, prefetch

from .head import Head, head_at

PLACES = 5
BUCKET_BYTES = 64
AHEAD = 24
_TAKEN = 2**PLACES - 1
_PASSED = 2**PLACES
_PROBE_AHEAD = 64


@inline
def mix(value: int) -> np.int64:
    """Scramble 64 bits one-to-one, with the SplitMix64 finaliser."""
    x = np.uint64(value)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(x ^ (x >> np.uint64(31)))


@inline
def unmix(value: int) -> np.int64:
    """Undo `mix`."""
    x = np.uint64(value)
    x = (x ^ (x >> np.uint64(31)) ^ (x >> np.uint64(62))) * np.uint64(0x319642B2D24D8EC3)
    x = (x ^ (x >> np.uint64(27)) ^ (x >> np.uint64(54))) * np.uint64(0x96DE1B173F119089)
    return np.int64(x ^ (x >> np.uint64(30)) ^ (x >> np.uint64(60)))


@inline
def home(key: int, salt: int, count: int) -> np.int64:
    """Pick one of ``count`` places for ``key``. It rises with the hash, so rehashing streams."""
    return np.int64(((np.uint64(mix(key ^ salt)) >> np.uint64(32)) * np.uint64(count)) >> 32)


@view
def _ids(bucket: int) -> ndarray:
    return int64s(bucket, PLACES)


@view
def _words(bucket: int) -> ndarray:
    """Return a bucket's positions, followed by its word of flags."""
    return int32s(bucket + 8 * PLACES, PLACES + 1)


@inline
def _home_bucket(head: Head, key: int) -> int:
    return head.buckets + BUCKET_BYTES * home(key, head.salt, head.bucket_count)


@inline
def _next(head: Head, bucket: int) -> int:
    last = head.buckets + BUCKET_BYTES * (head.bucket_count - 1)
    return head.buckets if bucket == last else bucket + BUCKET_BYTES


@inline
def prefetch_bucket(head: Head, key: int) -> None:
    prefetch(_home_bucket(head, key))


@inline
def _holding(bucket: int, key: int) -> int:
    """Return a word with a bit set for the place in the bucket that holds ``key``, or 0."""
    return matches(bucket, key) & _words(bucket)[PLACES] & _TAKEN


@inline
def _search(head: Head, bucket: int, key: int) -> np.int64:
    for _ in range(head.bucket_count):
        found = _holding(bucket, key)
        if found:
            return np.int64(_words(bucket)[np.uint64(lowest_bit(found))])
        if _words(bucket)[PLACES] < _PASSED:
            break
        bucket = _next(head, bucket)
    return np.int64(-1)


@inline
def find(head: Head, key: int) -> np.int64:
    """Return the id's position in the table, or -1 if it has no row."""
    return _search(head, _home_bucket(head, key), key)


@inline
def probe(head: Head, ids: ndarray, positions: ndarray) -> int:
    """Set each id's position, or -1, and count the absent ones."""
    buckets = head.buckets
    salt = head.salt
    bucket_count = head.bucket_count
    count = np.uint64(len(ids))
    ahead = np.uint64(_PROBE_AHEAD)
    absent = 0
    for i in range(min(ahead, count)):
        positions[i] = number = home(ids[i], salt, bucket_count)
        prefetch(buckets + BUCKET_BYTES * number)
    for i in range(count):
        if i + ahead < count:
            positions[i + ahead] = number = home(ids[i + ahead], salt, bucket_count)
            prefetch(buckets + BUCKET_BYTES * number)
        positions[i] = found = _search(head, buckets + BUCKET_BYTES * positions[i], ids[i])
        absent += found < 0
    return absent


@inline
def ids_near(head: Head, cell: int, cells: int, found: ndarray) -> int:
    """List the ids whose `home` among ``cells`` is ``cell``, as many as fit, and count them."""
    first = cell * head.bucket_count // cells
    count = 0
    bucket = head.buckets + BUCKET_BYTES * first
    last = (cell + 1) * head.bucket_count // cells
    for number in range(first, first + head.bucket_count):
        for place in range(PLACES):
            key = _ids(bucket)[place]
            taken = _words(bucket)[PLACES] >> place & 1
            if taken and count < len(found) and home(key, head.salt, cells) == cell:
                found[count] = key
                count += 1
        if number >= last and _words(bucket)[PLACES] < _PASSED:
            break
        bucket = _next(head, bucket)
    return count


@inline
def _place(head: Head, key: int, position: int) -> None:
    bucket = _home_bucket(head, key)
    while _words(bucket)[PLACES] & _TAKEN == _TAKEN:
        _words(bucket)[PLACES] += _PASSED
        bucket = _next(head, bucket)
    place = np.uint64(lowest_bit(~np.int64(_words(bucket)[PLACES])))
    _ids(bucket)[place] = key
    _words(bucket)[place] = position
    _words(bucket)[PLACES] |= 1 << place


@inline
def insert(head: Head, key: int) -> int | np.int64:
    """Give an absent id a position, for which there is room. Freed ones are used again first."""
    if CHECKED and head.count >= head.row_limit:
        raise IndexError("no room was reserved")
    free = head.extent - head.count
    position = np.int64(int32s(head.free, free)[free - 1]) if free else head.extent
    head.extent += free == 0
    head.count += 1
    head.epoch += 1
    _place(head, key, position)
    return position


@inline
def erase(head: Head, key: int) -> None:
    """Remove an id that is present, and note it among the departures."""
    bucket = _home_bucket(head, key)
    while not _holding(bucket, key):
        _words(bucket)[PLACES] -= _PASSED
        bucket = _next(head, bucket)
    place = np.uint64(lowest_bit(_holding(bucket, key)))
    free = head.extent - head.count
    _words(bucket)[PLACES] &= ~(1 << place)
    int32s(head.free, free + 1)[free] = _words(bucket)[place]
    head.count -= 1
    head.epoch += 1
    int64s(head.departures, head.departed + 1)[head.departed] = key
    head.departed += 1


@kernel
def find_all(table: int, ids: ndarray, positions: ndarray) -> int:
    return probe(head_at(table), ids, positions)


@kernel
def insert_all(table: int, ids: ndarray, positions: ndarray) -> int:
    """Set each id's position, inserting those that have none, and count those."""
    head = head_at(table)
    before = head.count
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            prefetch_bucket(head, ids[i + AHEAD])
        found = find(head, ids[i])
        positions[i] = insert(head, ids[i]) if found < 0 else found
    return head.count - before


@kernel
def erase_all(table: int, ids: ndarray) -> None:
    head = head_at(table)
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            prefetch_bucket(head, ids[i + AHEAD])
        if find(head, ids[i]) >= 0:
            erase(head, ids[i])


@kernel
def rehash(table: int, buckets: int, bucket_count: int, salt: int) -> None:
    """Move every id to other, empty buckets."""
    head = head_at(table)
    old = head.buckets
    old_count = head.bucket_count
    head.buckets = buckets
    head.bucket_count = bucket_count
    head.salt = salt
    for bucket in range(old, old + BUCKET_BYTES * old_count, BUCKET_BYTES):
        taken = np.int64(_words(bucket)[PLACES] & _TAKEN)
        while taken:
            place = lowest_bit(taken)
            _place(head, _ids(bucket)[place], _words(bucket)[place])
            taken &= taken - 1


@kernel
def list_buckets(table: int, start: int, stop: int, ids: ndarray, positions: ndarray) -> int:
    """List the ids in the buckets from ``start`` to ``stop``, and return how many there are."""
    head = head_at(table)
    count = 0
    for number in range(start, stop):
        bucket = head.buckets + BUCKET_BYTES * number
        taken = np.int64(_words(bucket)[PLACES] & _TAKEN)
        while taken:
            place = lowest_bit(taken)
            ids[count] = _ids(bucket)[place]
            positions[count] = _words(bucket)[place]
            count += 1
            taken &= taken - 1
    return count


@kernel
def owners(ids: ndarray, shards: int, result: ndarray) -> None:
    """Give each id the shard that it belongs to. Checkpoints rely on this staying the same."""
    for i in range(len(ids)):
        result[i] = home(ids[i], 0x5851F42D4C957F2D, shards)
