"""What has changed in a table since each of its consumers last looked."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ..ids.keys import NO_IDS
from .admission import Moment

_MAX_CURSORS = 8


class Cursor(NamedTuple):
    """A moment in a table's life: its revision, how many rows had left, and `Sightings.now`."""

    revision: int
    removals: int
    counted: Moment = (0, 0)


class Changes:
    """Rows carry the revision of their last change. This keeps what they cannot: removals.

    A cursor is named after the save that it stands for. One that is not there asks for all rows.
    """

    def __init__(self) -> None:
        self.cursors: dict[str, Cursor] = {}
        self._removed: list[ndarray] = []  # The latest, as far back as any cursor.
        self._kept = self._total = 0

    def removed(self, keys: ndarray, rows_left: int) -> None:
        if self.cursors:
            self._removed.append(keys)
            self._kept, self._total = self._kept + len(keys), self._total + len(keys)
            if self._kept > (most := 2 * rows_left + 4096):  # A full save is then the cheaper one.
                self._keep([n for n, c in self.cursors.items() if self._total - c.removals <= most])

    def removed_since(self, cursor: Cursor) -> ndarray:
        count = self._total - cursor.removals
        return np.concatenate(self._removed)[-count:] if count else NO_IDS

    def mark(self, name: str, revision: int, counted: Moment, replacing: str | None) -> None:
        self.cursors[name] = Cursor(revision, self._total, counted)
        self._keep([known for known in self.cursors if known != replacing][-_MAX_CURSORS:])

    def forget(self) -> None:
        self._keep([])

    def _keep(self, names: list[str]) -> None:
        self.cursors = {name: self.cursors[name] for name in names}
        oldest = min(self.cursors.values(), default=Cursor(0, self._total))
        self._removed = [self.removed_since(oldest).copy()] if oldest.removals < self._total else []
        self._kept = self._total - oldest.removals
