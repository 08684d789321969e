"""Changing a table by hand, and not by an update."""

from __future__ import annotations

import ctypes
import zlib

import numpy as np
from numpy import ndarray

from gradpipe.kernels import eviction
from gradpipe.kernels.runtime import memory

from .contents import Contents


def _count_edit(table: Contents, *arrays: ndarray) -> None:
    """Start a new revision, and add what was changed to the checksum of the edits."""
    table.head.revision += 1
    for array in arrays:
        table.edits = zlib.crc32(np.ascontiguousarray(array).data, table.edits)


def _write(table: Contents, handles: ndarray, positions: ndarray, rows: ndarray) -> None:
    table.rows.write(positions, rows)
    _count_edit(table, handles, rows)
    table.changes.note_edited(handles)
    table.rows.changed[positions[positions >= 0]] = table.head.revision % 2**32


def upsert(table: Contents, keys: ndarray, kind: str | None, rows: ndarray) -> None:
    """Set the rows of distinct keys, if they belong to this shard."""
    head = table.head
    owned = table.owned(keys)
    keys = keys[owned]
    rows = rows[owned]
    kind = table.space.kind_with(keys, kind)
    table.reserve(len(keys))
    scratch = memory.empty((2 * len(keys),), np.int64)
    handles = table.space.handles(keys, remember=True)
    table.space.kind = kind
    table.space.note(keys)
    positions_before = table.index.find(handles)
    is_new = positions_before < 0
    table.preserve(handles)
    table.catch_up(positions_before[~is_new])
    positions = table.index.add(handles)
    table.stamp(positions)
    table.rows.reset_state(positions[is_new])
    if head.by_use or head.by_score:
        eviction.enqueue(ctypes.addressof(head), handles[is_new], scratch)
    table.recheck_room()
    if table.eviction.lfu:
        table.eviction.scores[positions[is_new]] = head.floor + 1
    _write(table, handles, positions, rows)
    table.rows.used[positions] = head.clock % 2**32


def touch(
    table: Contents, keys: ndarray, kind: str | None, rows: ndarray, counts: ndarray | int
) -> None:
    """Set rows as an update would: they are the last used, and their scores rise by ``counts``."""
    is_new = table.positions_of(keys) < 0
    upsert(table, keys, kind, rows)
    positions = table.positions_of(keys)
    table.head.clock += 1
    table.rows.used[positions] = table.head.clock % 2**32
    if table.eviction.lfu:
        table.eviction.scores[positions] += np.maximum(counts - is_new, 0)


def overwrite(table: Contents, handles: ndarray, rows: ndarray) -> None:
    """Set rows that exist, without counting that as a use."""
    positions = table.index.find(handles)
    table.preserve(handles)
    _write(table, handles, positions, rows)


def remove(table: Contents, keys: ndarray) -> int:
    """Remove these keys' rows and all trace of them, and return how many rows there were."""
    handles = table.space.handles(keys[table.owned(keys)])
    table.note_departures()
    table.index.remove(handles)
    removed = _finish_removal(table)
    table.space.erase(removed)
    if table.sightings is not None:
        table.sightings.erase(handles)
    if len(handles):  # Earlier saves may have an id that has no row now.
        table.changes.erasures += 1
    return len(removed)


def restrict(table: Contents, rows: int) -> int:
    """Evict until at most so many rows remain, and return how many left."""
    if table.head.count <= rows:
        return 0
    table.reserve(0, for_restrict=True)
    eviction.restrict(ctypes.addressof(table.head), rows)
    return len(_finish_removal(table))


def _finish_removal(table: Contents) -> ndarray:
    """Record the removal that a kernel has just made, and return its handles."""
    handles = table.note_departures()
    _count_edit(table, handles)
    return handles
