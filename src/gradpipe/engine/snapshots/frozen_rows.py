"""Rows as they were at one moment, read out bit by bit while the table goes on changing."""

from __future__ import annotations

import collections
import threading

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Arrays
from gradpipe.engine.contents import Contents
from gradpipe.engine.members.index import Members
from gradpipe.engine.storage.rows import blocks

from .arrays import row_arrays

_BACKLOG = 4  # Blocks that may wait in memory before an update waits for their reader.
_LONGEST_WAIT = 10.0  # Seconds. The reader may need a lock that the waiting thread holds.


class FrozenRows:
    """Some rows as they are now. One that is about to change, and is still unread, is set aside.

    Making one copies no row, and needs the table's lock. `take` gives ``block`` rows at a time.

    Attributes:
        backlog: The number of rows that are set aside.
    """

    def __init__(self, table: Contents, members: Members, block: int) -> None:
        self._table = table
        self._block = block
        self._members = _sorted_by_position(members, table.head.extent)
        self._is_unread = np.ones(len(members.handles), bool)
        self._next = 0  # All members before this one have been read.
        self._set_aside: collections.deque[Arrays] = collections.deque()
        self._failure: MemoryError | None = None
        self._progress = threading.Condition()
        self.backlog = 0
        if len(members.handles):
            table.watch(self)

    def _read(self, numbers: ndarray) -> Arrays:
        arrays = row_arrays(self._table, self._members.select(numbers))
        self._is_unread[numbers] = False
        return arrays

    # The table calls these.

    def preserve(self, positions: ndarray | None) -> None:
        """Set aside these distinct rows, or all, unless they have been read. The lock is held."""
        numbers = self._unread_among(positions)
        try:
            for block in blocks(len(numbers), self._block):
                self._set_aside.append(self._read(numbers[block]))
                self.backlog += len(numbers[block])
        except MemoryError as error:  # It costs the save, and not the update.
            self._failure = error
            self.close()

    def _unread_among(self, positions: ndarray | None) -> ndarray:
        """Return the numbers of the members that are still unread, at these positions or at any."""
        if positions is None:
            return np.flatnonzero(self._is_unread)
        wanted = np.sort(positions)
        frozen = self._members.positions
        nearest = frozen.searchsorted(wanted).clip(max=len(frozen) - 1)
        return nearest[(frozen[nearest] == wanted) & self._is_unread[nearest]]

    def pace(self) -> None:
        """Let a reader that is far behind catch up. An update calls this before it takes locks."""
        with self._progress:
            self._progress.wait_for(lambda: self.backlog <= _BACKLOG * self._block, _LONGEST_WAIT)

    # The reader calls these.

    def take(self) -> Arrays | None:
        """Return the arrays of up to a block of rows, or None after the last."""
        with self._table.lock:
            if self._failure is not None:
                raise self._failure
            parts = self._take_set_aside()
            if not self._set_aside:
                parts += self._read_next(self._block - sum(len(part["ids"]) for part in parts))
                if self._next >= len(self._is_unread):
                    self.close()
        self._wake_updates()
        if len(parts) < 2:
            return parts[0] if parts else None
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _take_set_aside(self) -> list[Arrays]:
        """Take as many of the rows that were set aside as fit in a block."""
        parts = []
        count = 0
        while self._set_aside and count + len(self._set_aside[0]["ids"]) <= self._block:
            parts.append(self._set_aside.popleft())
            count += len(parts[-1]["ids"])
        self.backlog -= count
        return parts

    def _read_next(self, wanted: int) -> list[Arrays]:
        """Read up to so many unread rows from the table."""
        parts = []
        while wanted and self._next < len(self._is_unread):
            stop = self._next + self._block
            numbers = self._next + np.flatnonzero(self._is_unread[self._next : stop])[:wanted]
            if len(numbers):
                parts.append(self._read(numbers))
            wanted -= len(numbers)
            self._next = stop if wanted else int(numbers[-1]) + 1
        return parts

    def close(self) -> None:
        with self._table.lock:
            self._table.unwatch(self)
            self._set_aside.clear()
            self.backlog = 0
            self._next = len(self._is_unread)
        self._wake_updates()

    def _wake_updates(self) -> None:
        with self._progress:
            self._progress.notify_all()


def _sorted_by_position(members: Members, extent: int) -> Members:
    """Put members in the order in which their rows are read fastest."""
    if len(members.positions) < extent // 16:
        return members.select(np.argsort(members.positions))
    # So many are put in their places sooner than sorted.
    handles = np.empty(extent, np.int64)
    handles[members.positions] = members.handles
    is_member = np.zeros(extent, bool)
    is_member[members.positions] = True
    return Members(handles[is_member], np.flatnonzero(is_member).astype(np.int32))
