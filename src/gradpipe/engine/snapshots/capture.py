"""Rows as they were at one moment, read out bit by bit while the table goes on changing."""

from __future__ import annotations

import collections
import threading

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Arrays
from gradpipe.engine.contents import Contents

from . import snapshot

_BACKLOG = 4  # Blocks that may wait in memory before an update waits for their reader.
_LONGEST_WAIT = 10.0  # Seconds. The reader may need a lock that the waiting thread holds.


class Capture:
    """A row that is about to change, and has not been read yet, is set aside first.

    Making one copies no row. The table's lock is held for that.

    Args:
        rows: Their handles and positions.
        block: How many rows `take` gives at a time.
        paced: Whether another thread reads it, for which updates can wait.
    """

    def __init__(
        self, table: Contents, rows: tuple[ndarray, ndarray], block: int, paced: bool
    ) -> None:
        self._table, self._block, self._paced, (handles, positions) = table, block, paced, rows
        self._handles, self._positions = _in_order(handles, positions, table.head.extent)
        self._unread, self._next = np.ones(len(handles), bool), 0
        self._aside: collections.deque[Arrays] = collections.deque()
        self._failure: MemoryError | None = None
        self._progress = threading.Condition()
        self.backlog = 0  # The rows that are set aside.
        if len(handles):
            table.watch(self)

    def _read(self, places: ndarray) -> Arrays:
        arrays = snapshot.row_arrays(self._table, self._handles[places], self._positions[places])
        self._unread[places] = False
        return arrays

    def preserve(self, positions: ndarray | None) -> None:
        """These distinct rows, or all, are about to change. The table's lock is held."""
        if positions is None:
            places = np.flatnonzero(self._unread)
        else:
            wanted = np.sort(positions)
            places = self._positions.searchsorted(wanted).clip(max=len(self._positions) - 1)
            places = places[(self._positions[places] == wanted) & self._unread[places]]
        try:
            for at in range(0, len(places), self._block):
                self._aside.append(self._read(own := places[at : at + self._block]))
                self.backlog += len(own)
        except MemoryError as error:  # It costs the save, and not the update.
            self._failure = error
            self.close()

    def pace(self) -> None:
        """Before an update, with no lock held: let a reader that is far behind catch up."""
        with self._progress:
            self._progress.wait_for(
                lambda: not self._paced or self.backlog <= _BACKLOG * self._block, _LONGEST_WAIT
            )

    def take(self) -> Arrays | None:
        """Some of the rows, as `snapshot.row_arrays` gives them. None after the last."""
        parts, count = [], 0
        with self._table.lock:
            if self._failure is not None:
                raise self._failure
            while self._aside and count + len(self._aside[0]["ids"]) <= self._block:
                parts.append(self._aside.popleft())
                count += len(parts[-1]["ids"])
            self.backlog -= count
            while not self._aside and count < self._block and self._next < len(self._unread):
                span = slice(self._next, self._next + self._block)
                places = (self._next + np.flatnonzero(self._unread[span]))[: self._block - count]
                if len(places):
                    parts.append(self._read(places))
                count += len(places)
                self._next = int(places[-1]) + 1 if count == self._block else span.stop
            if self._next >= len(self._unread) and not self._aside:
                self.close()
        with self._progress:
            self._progress.notify_all()
        if len(parts) < 2:
            return parts[0] if parts else None
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def close(self) -> None:
        with self._table.lock:
            self._table.unwatch(self)
            self._aside.clear()
            self.backlog, self._next = 0, len(self._unread)
        with self._progress:
            self._progress.notify_all()


def _in_order(handles: ndarray, positions: ndarray, extent: int) -> tuple[ndarray, ndarray]:
    """By position, in which rows are read fastest. Many are placed sooner than sorted."""
    if len(positions) < extent // 16:
        order = np.argsort(positions)
        return handles[order], positions[order]
    placed, taken = np.empty(extent, np.int64), np.zeros(extent, bool)
    placed[positions], taken[positions] = handles, True
    return placed[taken], np.flatnonzero(taken).astype(np.int32)
