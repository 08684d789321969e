"""Bringing a table that serves lookups from one save's rows to a later save's."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Json, reading
from gradpipe.engine.contents import Contents
from gradpipe.engine.storage.rows import blocks
from gradpipe.optim.history import History

from . import checking, loading
from .checking import SavedRows
from .chunks import ROWS, Chunk, SavedParts

_SLICE = 4096  # The rows that change while lookups wait.


class _Slice(NamedTuple):
    """A few keys with their new rows, or with None if they have been removed."""

    keys: ndarray
    rows: SavedRows | None
    saved_floor: int

    def select(self, chosen: ndarray) -> _Slice:
        rows = None if self.rows is None else self.rows.select(chosen)
        return _Slice(self.keys[chosen], rows, self.saved_floor)


class StagedChanges(NamedTuple):
    """Changes that have been read and checked.

    Attributes:
        decay: The factor by which the trainer's weight decay has shrunk all other rows.
    """

    share: loading.Share
    history: History | None
    decay: float
    slices: list[_Slice]


def stage(table: Contents, saved: SavedParts, since: str) -> StagedChanges | None:
    """Read what leads from the save ``since``, whose rows the table has. None if nothing does."""
    with reading(saved.source):
        share = loading.share_of(table, saved.parts, with_state=False)
        changes = [part.read_changes(since) for part in share.parts]
    if None in changes:
        return None
    history = loading.read_history(share.parts[0], saved.source)
    decay = _decay_since_last_save(table, history)
    if decay is None:
        return None
    slices: list[_Slice] = []
    for part, chunks in zip(share.parts, changes, strict=True):
        slices += _checked_slices(chunks or (), part.header, history)
    if history is not None:
        slices = _newest_of_each_id(slices)
    return StagedChanges(share, history, decay, slices)


def _decay_since_last_save(table: Contents, history: History | None) -> float | None:
    """Return the factor of the rows that were not sent, or None if it cannot be told."""
    if history is None:
        return 1.0
    return None if table.reference is None else history.shrink_since(table.reference)


def _checked_slices(
    chunks: Iterable[Chunk], header: Json, history: History | None
) -> Iterator[_Slice]:
    for chunk in chunks:
        rows = None
        with reading(chunk.source):
            if chunk.content == ROWS:
                rows = checking.checked_rows(chunk.arrays, header, None, history).caught_up(history)
                keys = rows.keys
            else:
                keys = checking.checked_keys(chunk.arrays, header["kind"])
        for block in blocks(len(keys), _SLICE):
            if rows is None:
                yield _Slice(keys[block], None, header["floor"])
            else:
                copy = rows.select(block).without_state()
                yield _Slice(copy.keys, copy, header["floor"])


def _newest_of_each_id(slices: list[_Slice]) -> list[_Slice]:
    """Drop the records that a later slice replaces, so that a lookup never sees an outdated one.

    An earlier record that has been brought up to date is a row that the trainer never had.
    """
    if not slices:
        return []
    keys = np.concatenate([piece.keys for piece in slices])
    _, distances_from_end = np.unique(keys[::-1], return_index=True)
    is_newest = np.zeros(len(keys), bool)
    is_newest[len(keys) - 1 - distances_from_end] = True
    ends = np.cumsum([len(piece.keys) for piece in slices])
    masks = np.split(is_newest, ends[:-1])
    return [piece.select(mask) for piece, mask in zip(slices, masks, strict=True)]


def apply(table: Contents, staged: StagedChanges) -> None:
    """Change the table slice by slice. Lookups of other threads go on in between."""
    with table.lock:
        table.before_changing_all()
        table.head.revision += 1
        loading.take_header(table, staged.share)
        loading.take_history(table, staged.history, with_state=False)
    if staged.decay != 1:
        _decay_other_rows(table, staged)
    for piece in staged.slices:
        with table.lock:
            if piece.rows is None:
                loading.drop_rows(table, piece.keys)
            else:
                loading.put_rows(table, piece.rows, piece.saved_floor)
        _let_lookups_in()


def _decay_other_rows(table: Contents, staged: StagedChanges) -> None:
    """Apply the trainer's weight decay to the rows that it has not sent."""
    is_unsent = np.ones(table.head.extent, bool)
    for piece in staged.slices:
        with table.lock:
            positions = table.positions_of(piece.keys)
        is_unsent[positions[positions >= 0]] = False
    for block in blocks(len(is_unsent), _SLICE):
        positions = (block.start + np.flatnonzero(is_unsent[block])).astype(np.int32)
        with table.lock:
            rows = table.rows.read_rows(positions) * np.float64(staged.decay)
            table.rows.write(positions, table.rounded_as_in_update(positions, rows))
        _let_lookups_in()


def _let_lookups_in() -> None:
    time.sleep(1e-5)  # A lock does not go to the thread that has waited longest.
