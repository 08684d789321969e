"""Which rows a save must write, or a follower be sent, to get from a cursor to the present."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from gradpipe.engine.contents import Contents
from gradpipe.engine.members.admission import Moment
from gradpipe.engine.members.index import Members
from gradpipe.engine.storage.rows import blocks
from gradpipe.ids.keys import NO_IDS
from gradpipe.kernels.history import SHRINK

from .changes import Cursor


def add_cursor(table: Contents, name: str) -> None:
    """Note the present moment, so that a later save can write only what changes after it."""
    table.note_departures()
    counted = Moment(0, 0) if table.sightings is None else table.sightings.now
    table.changes.add_cursor(name, counted, _still_moving(table))


def _still_moving(table: Contents) -> ndarray:
    """Return the handles of the rows that momentum may yet move."""
    if not table.history or table.history.form == SHRINK:
        return NO_IDS
    if table.changes.cursors:
        latest = list(table.changes.cursors.values())[-1]
        handles = np.union1d(changed_since(table, latest).handles, latest.moving)
        candidates = table.index.members_among(handles)
    else:
        candidates = table.index.members()
    stamps = table.stamps_of(candidates.positions)
    return candidates.handles[stamps >= table.history.at_rest_before()]


def changed_since(table: Contents, cursor: Cursor) -> Members:
    """Find the rows that have been written since the cursor."""
    logged = table.changes.logged_since(cursor)
    if logged is not None:
        handles = np.sort(logged)
        is_first = np.diff(handles, prepend=handles[:1] - 1) != 0  # Faster than numpy.unique.
        return table.index.members_among(handles[is_first])
    members = table.index.members()
    return members.select(_has_changed(table, cursor)[members.positions])


def _has_changed(table: Contents, cursor: Cursor) -> ndarray:
    """Return a flag for each position. That of a free one means nothing."""
    revision = table.head.revision
    ages = np.uint32(revision % 2**32) - table.rows.changed[: table.head.extent]
    return ages < revision - cursor.revision


def rows_to_write(table: Contents, cursor: Cursor, for_followers: bool) -> Members | ndarray:
    """Find the rows that have changed. If they are many, a flag for each position is sooner had."""
    if table.history and for_followers:
        return _with_moved_rows(table, cursor, changed_since(table, cursor))
    logged = table.changes.logged_since(cursor)
    if logged is not None and len(logged) < table.head.extent // 32:
        return changed_since(table, cursor)
    return _has_changed(table, cursor) & table.index.occupied()


def gone_since(table: Contents, cursor: Cursor) -> ndarray:
    """Return the keys that have lost their rows since the cursor, and have none now."""
    keys = table.changes.removed_since(cursor)
    return keys[table.positions_of(keys) < 0]


def _with_moved_rows(table: Contents, cursor: Cursor, changed: Members) -> Members:
    """Add the rows that only momentum has moved. A follower has no moments, so it needs those."""
    assert table.history is not None
    handles = np.setdiff1d(cursor.moving, changed.handles, assume_unique=True)
    moved = table.index.members_among(handles)
    if not table.history.moves_all:
        moved = moved.select(_have_momentum(table, moved.positions))
    return Members(
        np.append(changed.handles, moved.handles), np.append(changed.positions, moved.positions)
    )


def _have_momentum(table: Contents, positions: ndarray) -> ndarray:
    result = np.empty(len(positions), bool)
    for block in blocks(len(positions), table.rows.block):
        moments = np.empty((len(positions[block]), table.dim), np.float32)
        table.rows.read(positions[block], moments, table.rows.slots[0].name)
        result[block] = moments.any(axis=1)
    return result


def all_except(table: Contents, excepted: Members | ndarray) -> ndarray:
    """Return a flag for each position, which says whether it has one of the other rows."""
    flags = table.index.occupied()
    flags[excepted.positions if isinstance(excepted, Members) else excepted] = False
    return flags
