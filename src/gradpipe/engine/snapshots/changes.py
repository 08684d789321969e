"""What has changed in a table since each of its consumers last looked."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.engine.admission import Moment
from gradpipe.ids.keys import NO_IDS
from gradpipe.kernels.head import Head
from gradpipe.kernels.runtime import memory

_MAX_CURSORS = 8
_SHORTEST_LOG = 4096


class Cursor(NamedTuple):
    """A moment in a table's life: its revision, how many rows had left, `Sightings.now`, and how
    many ids had been logged."""

    revision: int
    removals: int
    counted: Moment = (0, 0)
    logged: int = 0


class Changes:
    """Rows carry the revision of their last change. This keeps what they cannot: removals.

    So that few changes are found without looking at every row, kernels also log each id when it
    first changes after the latest cursor. The log has room for half of the rows.

    A cursor is named after the save that it stands for. One that is not there asks for all rows.
    """

    def __init__(self, head: Head) -> None:
        self.cursors: dict[str, Cursor] = {}
        self._moving: dict[Cursor, ndarray] = {}
        self._removed: list[ndarray] = []  # The latest, as far back as any cursor.
        self._kept = self._total = 0
        self._head, self._log, self._before_log = head, NO_IDS, 0

    def removed(self, keys: ndarray, rows_left: int) -> None:
        if self.cursors:
            self._removed.append(keys)
            self._kept, self._total = self._kept + len(keys), self._total + len(keys)
            if self._kept > (most := 2 * rows_left + 4096):  # A full save is then the cheaper one.
                self._keep([n for n, c in self.cursors.items() if self._total - c.removals <= most])

    def removed_since(self, cursor: Cursor) -> ndarray:
        count = self._total - cursor.removals
        return np.concatenate(self._removed)[-count:] if count else NO_IDS

    def edited(self, handles: ndarray) -> None:
        """Log rows that were set by hand."""
        if self._head.log:
            room = self._log[self._head.logged :][: len(handles)]
            room[:] = handles[: len(room)]
            self._head.logged += len(handles)

    def logged_since(self, cursor: Cursor) -> ndarray | None:
        """The handles that have changed, some of them twice, if the log has them all."""
        start, stop = cursor.logged - self._before_log, self._head.logged
        return self._log[start:stop] if start >= 0 and stop <= len(self._log) else None

    def mark(self, name: str, counted: Moment, replacing: str | None, moving: ndarray) -> None:
        """``moving`` has the handles of rows that will change with no update of their own."""
        head = self._head
        size = max(head.count // 2, _SHORTEST_LOG)
        if head.logged > len(self._log) // 2 or size > 2 * len(self._log):
            self._use_log(memory.zeros((size,), np.int64, small_start=True))
        head.logged_after = head.revision
        self.cursors[name] = Cursor(
            head.revision, self._total, counted, self._before_log + head.logged
        )
        self._moving[self.cursors[name]] = moving
        self._keep([known for known in self.cursors if known != replacing][-_MAX_CURSORS:])

    def moving_at(self, cursor: Cursor) -> ndarray:
        return self._moving[cursor]

    def _use_log(self, log: ndarray) -> None:
        head, self._log = self._head, log
        self._before_log += head.logged
        head.log, head.log_size, head.logged = log.ctypes.data if len(log) else 0, len(log), 0

    def drop(self, name: str) -> None:
        self._keep([known for known in self.cursors if known != name])

    def forget(self) -> None:
        self._keep([])

    def _keep(self, names: list[str]) -> None:
        self.cursors = {name: self.cursors[name] for name in names}
        self._moving = {cursor: self._moving[cursor] for cursor in self.cursors.values()}
        oldest = min(self.cursors.values(), default=Cursor(0, self._total))
        self._removed = [self.removed_since(oldest).copy()] if oldest.removals < self._total else []
        self._kept = self._total - oldest.removals
        if not names:
            self._use_log(NO_IDS)
