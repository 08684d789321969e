"""The sketch that counts how often ids without a row have been seen."""

from __future__ import annotations

import functools

import numpy as np

from .head import head_at
from .index import mix
from .jit import inline, native
from .machine import int64s, prefetch, uint8s

GENERATION_UPDATES = 10_000
PROBES = 4  # Counters for each id, all in one cache line.
BLOCK = 64
_AHEAD = 16


@inline
def _counter(key: int, probe: int, counters: int) -> int:
    """Each probe has a quarter of the id's block to itself."""
    hashed = mix(key + 1)
    block = (((hashed >> 32) & 0x7FFFFFFF) * (counters // BLOCK)) >> 31
    return block * BLOCK + probe * (BLOCK // PROBES) + ((hashed >> (4 * probe)) & 15)


def _keep_admitted(table: int, ids_at: int, id_count: int, places_at: int, sighted: int) -> int:
    """Count one update's sighting of ``ids[places]``, and move those that reach min_count first.

    Returns how many do. All are counted before any is estimated, so that order does not matter.
    """
    head, ids, places = head_at(table), int64s(ids_at, id_count), int64s(places_at, sighted)
    size, kept = head.sketch_bytes, 0
    current, previous = uint8s(head.sketch_current, size), uint8s(head.sketch_previous, size)
    for i in range(len(places)):
        ahead = _counter(ids[places[min(i + _AHEAD, len(places) - 1)]], 0, size)
        prefetch(head.sketch_current + ahead)
        prefetch(head.sketch_previous + ahead)
        for probe in range(PROBES):
            at = _counter(ids[places[i]], probe, size)
            current[at] = min(current[at] + 1, 255)
    for place in places:
        count = np.int64(255)
        for probe in range(PROBES):
            at = _counter(ids[place], probe, size)
            count = min(count, np.int64(current[at]) + np.int64(previous[at]))
        places[kept] = place
        kept += int(count >= head.min_count)
    head.sightings += len(places)
    head.sketch_updates += 1
    if head.sightings >= head.sketch_size or head.sketch_updates >= GENERATION_UPDATES:
        previous[:] = 0
        head.sketch_current, head.sketch_previous = head.sketch_previous, head.sketch_current
        head.sightings = head.sketch_updates = 0
    return kept


@functools.cache
def admitter() -> int:
    """What a head's ``keep_admitted`` holds."""
    return native(_keep_admitted)
