"""What has changed in a table since each of its saves."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.engine.members.admission import Moment
from gradpipe.ids.keys import NO_IDS
from gradpipe.kernels.head import Head
from gradpipe.kernels.runtime import memory

_MAX_CURSORS = 8
_SHORTEST_LOG = 4096


class Cursor(NamedTuple):
    """A moment in a table's life, from which an incremental save goes on.

    Attributes:
        removals: How many removals `Changes` had noted.
        erasures: How many calls of ``remove`` it had noted.
        counted: How far the counts of sightings had come.
        logged: How many ids the kernels had logged.
        moving: The handles of the rows that momentum could still move without an update of theirs.
    """

    revision: int
    removals: int
    erasures: int
    counted: Moment
    logged: int
    moving: ndarray


class Changes:
    """A table's cursors, and the removals since the oldest of them.

    Each row carries the revision of its last change. So that few changes are found without looking
    at every row, kernels also log each id when it first changes after the latest cursor. The log
    has room for half of the rows.

    A cursor is named after the save that it stands for. Without one, a save writes all rows.
    """

    def __init__(self, head: Head) -> None:
        self.cursors: dict[str, Cursor] = {}
        self.erasures = 0
        self._head = head
        self._removals = 0
        self._removed_keys: list[ndarray] = []  # The latest, as far back as any cursor.
        self._removed_key_count = 0
        self._log = NO_IDS
        self._logged_in_earlier_logs = 0

    def note_removed(self, keys: ndarray) -> None:
        """Note keys that have lost their rows, and drop the cursors that too many have passed."""
        self._removed_keys.append(keys)
        self._removed_key_count += len(keys)
        self._removals += len(keys)
        most = 2 * self._head.count + 4096  # Beyond that, a full save is the cheaper one.
        if self._removed_key_count > most:
            earliest = self._removals - most
            self._keep([name for name, at in self.cursors.items() if at.removals >= earliest])

    def removed_since(self, cursor: Cursor) -> ndarray:
        return self._last_removed(self._removals - cursor.removals)

    def _last_removed(self, count: int) -> ndarray:
        return np.concatenate(self._removed_keys)[-count:] if count else NO_IDS

    def note_edited(self, handles: ndarray) -> None:
        """Log rows that were set by hand. The count goes on when the log is full."""
        if self._head.log:
            room = self._log[self._head.logged :][: len(handles)]
            room[:] = handles[: len(room)]
            self._head.logged += len(handles)

    def logged_since(self, cursor: Cursor) -> ndarray | None:
        """Return the handles that have changed, some of them twice, if the log has them all."""
        start = cursor.logged - self._logged_in_earlier_logs
        stop = self._head.logged
        return self._log[start:stop] if start >= 0 and stop <= len(self._log) else None

    def add_cursor(self, name: str, counted: Moment, moving: ndarray) -> None:
        head = self._head
        log_size = max(head.count // 2, _SHORTEST_LOG)
        if head.logged > len(self._log) // 2 or log_size > 2 * len(self._log):
            self._start_log(memory.zeros((log_size,), np.int64, small_start=True))
        head.logged_after = head.revision
        logged = self._logged_in_earlier_logs + head.logged
        self.cursors[name] = Cursor(
            head.revision, self._removals, self.erasures, counted, logged, moving
        )
        self._keep(list(self.cursors)[-_MAX_CURSORS:])

    def _start_log(self, log: ndarray) -> None:
        head = self._head
        self._log = log
        self._logged_in_earlier_logs += head.logged
        head.log = log.ctypes.data if len(log) else 0
        head.log_size = len(log)
        head.logged = 0

    def drop_cursor(self, name: str) -> None:
        self._keep([other for other in self.cursors if other != name])

    def drop_all_cursors(self) -> None:
        self._keep([])

    def _keep(self, names: list[str]) -> None:
        """Drop all cursors but these, with the removals that only the others needed."""
        self.cursors = {name: self.cursors[name] for name in names}
        earliest = min((at.removals for at in self.cursors.values()), default=self._removals)
        count = self._removals - earliest
        self._removed_keys = [self._last_removed(count).copy()] if count else []
        self._removed_key_count = count
        if not names:
            self._start_log(NO_IDS)
