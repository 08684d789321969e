"""Changing a table by hand. Callers hold its lock, and hold signals back."""

from __future__ import annotations

import ctypes
import zlib

import numpy as np
from numpy import ndarray

from gradpipe.kernels import eviction
from gradpipe.kernels.runtime import memory

from .contents import Contents


def _edited(table: Contents, *arrays: ndarray) -> None:
    table.head.revision += 1
    for array in arrays:
        table.edits = zlib.crc32(np.ascontiguousarray(array).data, table.edits)


def _write(table: Contents, handles: ndarray, positions: ndarray, rows: ndarray) -> None:
    table.rows.write(positions, rows)
    _edited(table, handles, rows)
    table.changes.edited(handles)
    table.rows.changed[positions[positions >= 0]] = table.head.revision % 2**32


def upsert(table: Contents, keys: ndarray, kind: str | None, rows: ndarray) -> None:
    """Set the rows of distinct keys, if they belong here."""
    head, mine = table.head, table.owns(keys)
    keys, rows = keys[mine], rows[mine]
    table.reserve(len(keys))
    scratch = memory.empty((2 * len(keys),), np.int64)
    handles = table.space.handles(keys, remember=True)
    table.space.kind = table.space.kind or kind
    table.preserve(known := table.index.find(handles))
    new = known < 0
    table.settle(known[~new])
    positions = table.index.add(handles)
    table.stamp(positions)
    table.rows.reset_state(positions[new])
    if head.by_use or head.by_score:
        eviction.enqueue(ctypes.addressof(head), handles[new], scratch)
    head.budget = -1
    if table.eviction.lfu:
        table.eviction.scores[positions[new]] = head.floor + 1
    _write(table, handles, positions, rows)
    table.rows.used[positions] = head.clock % 2**32


def rewrite(table: Contents, handles: ndarray, rows: ndarray) -> None:
    """Set rows that exist, without counting that as a use."""
    table.preserve(positions := table.index.find(handles))
    _write(table, handles, positions, rows)


def remove(table: Contents, keys: ndarray) -> int:
    table.note_departures()
    table.index.remove(table.space.handles(keys))
    return _left(table)


def restrict(table: Contents, rows: int) -> int:
    if table.head.count <= rows:
        return 0
    table.reserve(0, limited=True)
    eviction.restrict(ctypes.addressof(table.head), rows)
    return _left(table)


def _left(table: Contents) -> int:
    handles = table.note_departures()
    _edited(table, handles)
    return len(handles)
