"""The hash index: open addressing with linear probing, and no tombstones.

``index`` is int64 ``[capacity, 2]``: an id, and a word that is 0 in an empty entry, so that no id
is reserved. The word holds the row's slot plus one (bits 0-30), whether the row changed since the
last save (bit 31), and the low 32 bits of the last update that touched it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray

from .jit import inline, kernel
from .vector import prefetch

SLOT = 2**31 - 1
DIRTY = 2**31
AHEAD = 24


@inline
def mix(value: int) -> np.int64:
    """A one-to-one scramble of 64 bits (the SplitMix64 finaliser)."""
    x = np.uint64(value)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(x ^ (x >> np.uint64(31)))


@inline
def unmix(value: int) -> np.int64:
    """The inverse of `mix`."""
    x = np.uint64(value)
    x = (x ^ (x >> np.uint64(31)) ^ (x >> np.uint64(62))) * np.uint64(0x319642B2D24D8EC3)
    x = (x ^ (x >> np.uint64(27)) ^ (x >> np.uint64(54))) * np.uint64(0x96DE1B173F119089)
    return np.int64(x ^ (x >> np.uint64(30)) ^ (x >> np.uint64(60)))


@inline
def home(key: int, salt: int, capacity: int) -> np.int64:
    """Where the search for ``key`` starts. It rises with the hash, so rehashing streams."""
    return np.int64(((np.uint64(mix(key ^ salt)) >> np.uint64(32)) * np.uint64(capacity)) >> 32)


@inline
def _prefetch_run(index: ndarray, at: Any) -> None:
    """An entry and the next few, since a search often runs on into the next cache line."""
    address = np.int64(index.ctypes.data) + 16 * np.int64(at)
    prefetch(address)
    prefetch(address + 48)


@inline
def prefetch_entry(index: ndarray, salt: int, key: int) -> None:
    _prefetch_run(index, home(key, salt, len(index)))


@inline
def find(index: ndarray, salt: int, key: int) -> np.uint64:
    """The entry that holds ``key``, or the empty one that it would take."""
    return _search(index, np.uint64(home(key, salt, len(index))), key)


@inline
def _search(index: ndarray, at: np.uint64, key: int) -> np.uint64:
    while index[at, 0] != key and index[at, 1] != 0:
        at += np.uint64(1)
        if at == np.uint64(len(index)):
            at = np.uint64(0)
    return at


@inline
def last_used(word: int, clock: int) -> int:
    """The last update that touched a row; right as long as that is under 2**32 updates ago."""
    return clock - ((clock - (word >> 32)) & 0xFFFFFFFF)


@inline
def erase(index: ndarray, salt: int, entry: int) -> None:
    """Empty an entry, and move back those that were pushed past it."""
    capacity = len(index)
    hole = at = np.int64(entry)
    while True:
        at = at + 1 if at + 1 < capacity else np.int64(0)
        if index[at, 1] == 0:
            break
        start = home(index[at, 0], salt, capacity)
        if (start <= hole or start > at) if hole < at else (at < start <= hole):
            index[hole, 0], index[hole, 1] = index[at, 0], index[at, 1]
            hole = at
    index[hole, 0], index[hole, 1] = 0, 0


@kernel
def probe(
    index: ndarray, salt: int, ids: ndarray, slots: ndarray, start: int, stop: int, stamp: int
) -> int:
    """Set ``slots[start:stop]``, to -1 for an absent id, and count those.

    A ``stamp`` that is not negative marks the rows as changed and used in that update.
    """
    first, last = np.uint64(start), np.uint64(stop)
    for i in range(first, last):  # A pass of its own, which is vectorised.
        slots[i] = home(ids[i], salt, len(index))
    absent, ahead = 0, np.uint64(4 * AHEAD)
    for i in range(first, min(first + ahead, last)):
        _prefetch_run(index, np.uint32(slots[i]))
    for i in range(first, last):
        if i + ahead < last:
            _prefetch_run(index, np.uint32(slots[i + ahead]))
        at = _search(index, np.uint64(np.uint32(slots[i])), ids[i])
        word = index[at, 1]
        slots[i] = (word & SLOT) - 1
        absent += word == 0
        if stamp >= 0 and word != 0:
            index[at, 1] = (word & SLOT) | DIRTY | (stamp << 32)
    return absent


@kernel
def insert(index: ndarray, salt: int, ids: ndarray, slots: ndarray, used: ndarray) -> None:
    """Point each id at its slot. ``used`` has one update for each id, or one for all."""
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            prefetch_entry(index, salt, ids[i + AHEAD])
        at = find(index, salt, ids[i])
        index[at, 0] = ids[i]
        index[at, 1] = (slots[i] + 1) | DIRTY | (used[min(i, len(used) - 1)] << 32)


@kernel
def delete(index: ndarray, salt: int, ids: ndarray, slots: ndarray) -> None:
    """Remove ids, and set ``slots`` to where they were, or to -1."""
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            prefetch_entry(index, salt, ids[i + AHEAD])
        at = find(index, salt, ids[i])
        slots[i] = (index[at, 1] & SLOT) - 1
        if slots[i] >= 0:
            erase(index, salt, at)


@kernel
def rehash(old: ndarray, new: ndarray, salt: int) -> None:
    """Copy every entry into an empty, larger index."""
    for i in range(len(old)):
        if old[i, 1] != 0:
            at = find(new, salt, old[i, 0])
            new[at, 0], new[at, 1] = old[i, 0], old[i, 1]


@kernel
def list_ids(index: ndarray, bits: int, ids: ndarray) -> int:
    """Write the ids whose word has any of ``bits``, and count them."""
    count = 0
    for i in range(len(index)):
        if index[i, 1] & bits:
            ids[count] = index[i, 0]
            count += 1
    return count


@kernel
def read_used(index: ndarray, salt: int, ids: ndarray, clock: int, used: ndarray) -> None:
    """The last update that touched each of ``ids``, which are all present."""
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            prefetch_entry(index, salt, ids[i + AHEAD])
        used[i] = last_used(index[find(index, salt, ids[i]), 1], clock)


@kernel
def owners(ids: ndarray, shards: int, result: ndarray) -> None:
    """The shard that each id belongs to. Checkpoints rely on this staying the same."""
    for i in range(len(ids)):
        result[i] = home(ids[i], 0x5851F42D4C957F2D, shards)
