"""Counting how often ids without a row have been seen: exactly in a tally, or in a sketch.

A tally is a hash table with linear probing. An entry has an int64 id and a uint32, which is 0 if
the entry is free. Its low byte is the count, and the rest says which update last raised that.
"""

from __future__ import annotations

import functools

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.jit import inline, kernel, native
from gradpipe.kernels.runtime.machine import (
    int64s,
    load32,
    load64,
    prefetch,
    store64,
    uint8s,
    uint32s,
)

from .head import Head, head_at
from .index import home, mix

GENERATION_UPDATES = 10_000
PROBES = 4  # A sketch's counters for each id, all in one cache line.
BLOCK = 64
ENTRY = np.dtype([("id", np.int64), ("word", np.uint32)])
_ENTRY_BYTES = ENTRY.itemsize
_AHEAD = 16


@inline
def _counter(key: int, probe: int, counters: int) -> int:
    """Return an id's counter for one probe. Each probe has a quarter of the id's block."""
    hashed = mix(key + 1)
    block = (((hashed >> 32) & 0x7FFFFFFF) * (counters // BLOCK)) >> 31
    return block * BLOCK + probe * (BLOCK // PROBES) + ((hashed >> (4 * probe)) & 15)


@inline
def _estimate(head: Head, key: int) -> np.int64:
    size = head.sketch_bytes
    count = np.int64(255)
    current = uint8s(head.sketch_current, size)
    previous = uint8s(head.sketch_previous, size)
    for probe in range(PROBES):
        at = _counter(key, probe, size)
        count = min(count, np.int64(current[at]) + np.int64(previous[at]))
    return count


@inline
def _home(tally: int, slots: int, salt: int, key: int) -> int:
    return tally + _ENTRY_BYTES * home(key, salt, slots)


@inline
def _entry(tally: int, slots: int, salt: int, key: int) -> int:
    """Return the address of the id's entry, or of the free entry where it belongs."""
    entry = _home(tally, slots, salt, key)
    while load32(entry + 8) and load64(entry) != key:
        entry += _ENTRY_BYTES
        entry = tally if entry == tally + _ENTRY_BYTES * slots else entry
    return entry


@inline
def _tally(head: Head, key: int) -> int:
    """Count a sighting, for which there is room, and return the count over both generations."""
    entry = _entry(head.tally, head.tally_slots, head.tally_salt, key)
    count = min((load32(entry + 8) & 255) + 1, 255)
    head.tally_room -= count == 1
    store64(entry, key)
    uint32s(entry + 8, 1)[0] = (head.sketch_updates + 1) << 8 | count
    if head.old_tally:
        count += load32(_entry(head.old_tally, head.old_slots, head.tally_salt, key) + 8) & 255
    return count


def _keep_admitted(table: int, ids_at: int, id_count: int, places_at: int, sighted: int) -> int:
    """Count one update's sighting of ``ids[places]``, and move those that reach min_count first.

    Returns how many do. All are in a sketch before any is estimated, so that order does not matter.
    """
    head = head_at(table)
    ids = int64s(ids_at, id_count)
    places = int64s(places_at, sighted)
    size = head.sketch_bytes
    kept = 0
    current = uint8s(head.sketch_current, size)
    previous = uint8s(head.sketch_previous, size)
    for place in places[: 0 if head.tally_salt else len(places)]:
        for probe in range(PROBES):
            at = _counter(ids[place], probe, size)
            current[at] = min(current[at] + 1, 255)
    for i in range(len(places)):
        ahead = ids[places[min(i + _AHEAD, len(places) - 1)]]
        key = ids[places[i]]
        prefetch(_home(head.tally, head.tally_slots, head.tally_salt, ahead))
        prefetch(_home(head.old_tally, head.old_slots, head.tally_salt, ahead))
        count = _tally(head, key) if head.tally_salt else 0
        count += _estimate(head, key) if size else 0
        places[kept] = places[i]
        kept += int(count >= head.min_count)
    head.sightings += len(places)
    head.sketch_updates += 1
    if head.sightings >= head.sketch_size or head.sketch_updates >= GENERATION_UPDATES:
        previous[:] = 0
        head.sketch_current, head.sketch_previous = head.sketch_previous, head.sketch_current
        head.old_tally = head.tally
        head.old_slots = head.tally_slots
        head.tally = head.tally_slots = head.tally_room = 0
        head.sightings = head.sketch_updates = 0
        head.generation += 1
    return kept


@functools.cache
def admitter() -> int:
    """Compile the function that a head's ``keep_admitted`` holds, and return its address."""
    return native(_keep_admitted)


@kernel
def erase(tally: int, slots: int, salt: int, ids: ndarray) -> None:
    """Set the ids' counts to 0. Their entries stay taken, since searches pass through them."""
    for key in ids:
        entry = _entry(tally, slots, salt, key)
        if load32(entry + 8):
            uint32s(entry + 8, 1)[0] = 1 << 8


@kernel
def enter(tally: int, slots: int, salt: int, ids: ndarray, words: ndarray) -> int:
    """Raise the ids' words to these, none of which is 0. Returns how many ids are new."""
    new = 0
    for i, key in enumerate(ids):
        prefetch(_home(tally, slots, salt, ids[min(i + _AHEAD, len(ids) - 1)]))
        entry = _entry(tally, slots, salt, key)
        new += load32(entry + 8) == 0
        store64(entry, key)
        uint32s(entry + 8, 1)[0] = max(load32(entry + 8), np.int64(words[i]))
    return new
