"""Bringing a table that serves lookups from one save's rows to a later save's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Json, reading
from gradpipe.engine.contents import Contents
from gradpipe.ids.batch import has_repeats
from gradpipe.ids.keys import NO_IDS
from gradpipe.optim.history import History, Reference

from . import arrays, checking, loading
from .checking import SavedRows
from .chunks import ROWS, Chunk, SavedParts


class _Piece(NamedTuple):
    """Some keys with their new rows, or with None if they are to be removed."""

    keys: ndarray
    rows: SavedRows | None = None
    saved_floor: int = 0

    def select(self, chosen: ndarray | slice) -> _Piece:
        rows = None if self.rows is None else self.rows.select(chosen)
        return _Piece(self.keys[chosen], rows, self.saved_floor)


class Edit(NamedTuple):
    """What takes a table from one version to another. No key is in two of its pieces.

    Attributes:
        reference: The mark from which the trainer's weight decay is measured next time.
        history: The array of the table's own history, by which it applies that decay lazily.
    """

    header: Json
    reference: Reference | None
    history: ndarray | None
    pieces: list[_Piece]


class StagedChanges(NamedTuple):
    """Changes that have been read and checked, and what undoes them.

    Attributes:
        changed: The keys that get other rows, or None if weight decay has shrunk them all.
        removed: The keys that lose their rows.
    """

    forward: Edit
    backward: Edit
    changed: ndarray | None
    removed: ndarray


def stage(table: Contents, saved: SavedParts, since: str) -> StagedChanges | None:
    """Read what leads from the save ``since``, whose rows the table has. None if nothing does."""
    with reading(saved.source):
        share = loading.share_of(table, saved.parts, with_state=False)
        changes = [part.read_changes(since) for part in share.parts]
    if None in changes:
        return None
    history = loading.read_history(share.parts[0], saved.source)
    decay = _decay_since_last_save(table, history)
    if decay is None or (decay != 1 and table.history is None):
        return None
    pieces: list[_Piece] = []
    for part, chunks in zip(share.parts, changes, strict=True):
        pieces += _checked_pieces(table, chunks or (), part.header, history)
    pieces = _newest_of_each_id(pieces)
    changed = _joined_keys([piece for piece in pieces if piece.rows is not None])
    gone = _joined_keys([piece for piece in pieces if piece.rows is None])
    with table.lock:
        table.sweep(as_change=False)
        table.reserve(len(changed), queues=False)
        backward = _way_back(table, _joined_keys(pieces))
        removed = gone[table.positions_of(gone) >= 0]
    own_history = None if table.history is None else table.history.array_after_decay(decay)
    forward = Edit(share.header, history.reference() if history else None, own_history, pieces)
    return StagedChanges(forward, backward, changed if decay == 1 else None, removed)


def _decay_since_last_save(table: Contents, history: History | None) -> float | None:
    """Return the factor of the rows that were not sent, or None if it cannot be told."""
    if history is None:
        return 1.0
    return None if table.reference is None else history.shrink_since(table.reference)


def _checked_pieces(
    table: Contents, chunks: Iterable[Chunk], header: Json, history: History | None
) -> Iterator[_Piece]:
    """Check each chunk, and give the part of it that belongs to the table."""
    for chunk in chunks:
        with reading(chunk.source):
            if chunk.content == ROWS:
                rows = checking.checked_rows(chunk.arrays, header, None, history)
                rows = rows.caught_up(history).without_state()
                piece = _Piece(rows.keys, rows, header["floor"])
                with table.lock:
                    if has_repeats(table.space.handles(piece.keys)):
                        raise ValueError("it lists an id twice")
            else:
                piece = _Piece(checking.checked_keys(chunk.arrays, header["kind"]))
        yield piece.select(table.owned(piece.keys))


def _joined_keys(pieces: list[_Piece]) -> ndarray:
    return np.concatenate([piece.keys for piece in pieces]) if pieces else NO_IDS


def _newest_of_each_id(pieces: list[_Piece]) -> list[_Piece]:
    """Drop the records and removals that a later piece replaces."""
    if len(pieces) < 2:
        return pieces
    keys = _joined_keys(pieces)
    _, distances_from_end = np.unique(keys[::-1], return_index=True)
    is_newest = np.zeros(len(keys), bool)
    is_newest[len(keys) - 1 - distances_from_end] = True
    ends = np.cumsum([len(piece.keys) for piece in pieces])
    masks = np.split(is_newest, ends[:-1])
    return [piece.select(mask) for piece, mask in zip(pieces, masks, strict=True)]


def _way_back(table: Contents, keys: ndarray) -> Edit:
    """Note how the table is now, in all that an edit of these keys can change."""
    header = arrays.header_of(table)
    handles = table.space.handles(keys)
    members = table.index.members_among(handles)
    pieces = [_Piece(keys[table.index.find(handles) < 0])]
    if len(members.handles):
        saved = arrays.row_arrays(table, members)
        rows = checking.checked_rows(saved, header, None, table.history)
        pieces.append(_Piece(rows.keys, rows, header["floor"]))
    history = None if table.history is None else table.history.array.copy()
    return Edit(header, table.reference, history, pieces)


def apply(table: Contents, edit: Edit) -> None:
    """Make an edit. The caller holds the table's lock."""
    table.before_changing_all()
    table.head.revision += 1
    for piece in edit.pieces:
        if piece.rows is None:
            loading.drop_rows(table, piece.keys)
    loading.take_header(table, edit.header)
    table.reference = edit.reference
    if table.history is not None:
        table.history.array[:] = edit.history
    for piece in edit.pieces:
        if piece.rows is not None:
            loading.put_rows(table, piece.rows, piece.saved_floor)
