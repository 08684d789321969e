"""What a save or a follower must be given of a table, since its cursor (see `changes`)."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from gradpipe.engine.contents import Contents
from gradpipe.ids.keys import NO_IDS
from gradpipe.kernels.history import SHRINK
from gradpipe.optim.history import History

from .changes import Cursor


def changed_since(table: Contents, cursor: Cursor) -> tuple[ndarray, ndarray]:
    """The handles and positions of the rows that have."""
    if (logged := table.changes.logged_since(cursor)) is not None:
        handles = np.sort(logged)
        handles = handles[np.diff(handles, prepend=handles[:1] - 1) != 0]
        positions = table.index.find(handles)
        chosen = positions >= 0
    else:
        (handles, positions), revision = table.index.items(), table.head.revision
        ages = np.uint32(revision % 2**32) - table.rows.changed[positions]
        chosen = ages < revision - cursor.revision
    return handles[chosen], positions[chosen]


def gone_since(table: Contents, cursor: Cursor) -> ndarray:
    """The keys that have lost their rows, and have none now."""
    keys = table.changes.removed_since(cursor)
    return keys[table.index.find(table.space.handles(keys)) < 0]


def mark(table: Contents, name: str, replacing: str | None = None) -> None:
    """Note the present moment for a consumer of changes."""
    table.note_departures()
    counted = (0, 0) if table.sightings is None else table.sightings.now
    table.changes.mark(name, counted, replacing, _not_at_rest(table))


def _not_at_rest(table: Contents) -> ndarray:
    """The handles of the rows that momentum may yet move."""
    if not table.history or table.history.form == SHRINK:
        return NO_IDS
    if latest := next(reversed(table.changes.cursors.values()), None):
        handles = np.union1d(changed_since(table, latest)[0], table.changes.moving_at(latest))
        positions = table.index.find(handles)
    else:
        handles, positions = table.index.items()
    stamps = table.stamps_of(positions[positions >= 0])
    return handles[positions >= 0][stamps >= table.history.at_rest_before()]


def with_moving_rows(
    table: Contents, history: History, since: Cursor, changed: tuple[ndarray, ndarray]
) -> tuple[ndarray, ndarray]:
    """A follower has no moments, so it must be sent the rows that those have moved."""
    handles = np.setdiff1d(table.changes.moving_at(since), changed[0], assume_unique=True)
    positions = table.index.find(handles)
    moved, block = positions >= 0, table.rows.block
    for at in () if history.moves_all else range(0, len(positions), block):
        own = positions[at : at + block]
        moments = np.zeros((len(own), table.dim), np.float32)
        moved[at : at + block] = table.rows.read(own, moments, table.rows.slots[0].name).any(1)
    return np.append(changed[0], handles[moved]), np.append(changed[1], positions[moved])
