"""A table as it is at one moment, as the chunks that a save must write."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Arrays
from gradpipe.engine.contents import Contents
from gradpipe.engine.members.admission import BEGINNING
from gradpipe.engine.members.index import NO_MEMBERS, Members

from . import arrays, differences
from .changes import Cursor
from .chunks import COUNTS, HISTORY, REMOVED, ROWS, SEEN
from .frozen_rows import FrozenRows


class Sizes(NamedTuple):
    """About how many bytes a save of all of a table takes, and a save of its changed rows."""

    whole: int
    changed: int


class CaptureRequest(NamedTuple):
    """What a save wants of a table.

    Attributes:
        base_cursor: That of the save to build on. If the table lacks it, all rows are written.
        new_cursor: The name under which the table notes this moment, for later saves.
        is_whole_due: Says whether to write all rows all the same. It is also told the present
            generation of the counts.
        for_followers: Whether the changes since the base are wanted even if all rows are written.
        with_waiting_strings: Whether a held gradient may refer to strings that have no row.
        purges: Whether ids that were given to ``remove`` must be in no chunk that the save needs.
    """

    base_cursor: str | None
    new_cursor: str | None
    is_whole_due: Callable[[Sizes, int], bool]
    chunk_bytes: int
    for_followers: bool
    with_waiting_strings: bool
    purges: bool


class CapturedChunk(NamedTuple):
    """Arrays to write.

    Attributes:
        for_loaders: Whether whoever loads the table whole needs it.
        for_followers: Whether whoever has the rows of the base needs it.
    """

    content: str
    arrays: Arrays
    for_loaders: bool = True
    for_followers: bool = False


class Capture:
    """Making one fixes the moment, and needs the table's lock. Any thread may then read it.

    Attributes:
        has_base: Whether the table still had the base's cursor.
        is_whole: Whether it has all rows, and so needs no chunk of the base.
        generation: That of the counts of sightings.
    """

    def __init__(self, table: Contents, request: CaptureRequest) -> None:
        if owner := table.living_owner():
            owner.put_state_back(table)
        table.note_departures()  # This drops the cursors that too many removals have passed.
        base = table.changes.cursors.get(request.base_cursor or "")
        if base is not None and base.erasures != table.changes.erasures:
            has_counts = table.sightings is not None  # No chunk can take a count back.
            base = None if request.purges or has_counts else base
        changed: Members | ndarray = NO_MEMBERS
        if base is not None:
            changed = differences.rows_to_write(table, base, request.for_followers)
        self.header = copy.deepcopy(arrays.header_of(table))
        self.generation = table.head.generation
        self.has_base = base is not None
        sizes = _sizes(table, changed)
        self.is_whole = base is None or request.is_whole_due(sizes, self.generation)
        self._small_chunks = list(self._all_but_rows(table, base, request))
        unchanged = differences.all_except(table, changed) if self.is_whole else NO_MEMBERS
        self._changed_rows = FrozenRows(table, changed, request.chunk_bytes)
        self._all_rows = [self._changed_rows]
        try:
            self._all_rows.append(FrozenRows(table, unchanged, request.chunk_bytes))
            if request.new_cursor is not None:
                differences.add_cursor(table, request.new_cursor)
        except BaseException:
            self.close()
            raise

    def _all_but_rows(
        self, table: Contents, base: Cursor | None, request: CaptureRequest
    ) -> Iterator[CapturedChunk]:
        """Copy the removals, the counts and the history."""
        if base is not None and (request.for_followers or not self.is_whole):
            gone = differences.gone_since(table, base)
            for block in _stretches(gone, request.chunk_bytes):
                removed = arrays.key_arrays(gone[block])
                yield CapturedChunk(REMOVED, removed, not self.is_whole, for_followers=True)
        counted = BEGINNING if base is None or self.is_whole else base.counted
        seen = arrays.seen_arrays(table, counted)
        if seen and len(seen["seen"]):
            yield CapturedChunk(SEEN, seen)
        counts = arrays.count_arrays(table, request.with_waiting_strings)
        if any(array.size for array in counts.values()):
            yield CapturedChunk(COUNTS, counts)
        if table.history:
            yield CapturedChunk(HISTORY, arrays.history_arrays(table))

    @property
    def backlog(self) -> int:
        """The number of rows that updates have had to set aside, and that wait to be read."""
        return sum(rows.backlog for rows in self._all_rows)

    def chunks(self) -> Iterator[CapturedChunk]:
        """Read all that is to be written. An id is in one chunk only, so any order will do."""
        unread = list(self._all_rows)
        while unread:
            most_urgent = max(unread, key=lambda rows: rows.backlog)
            taken = most_urgent.take()
            if taken is None:
                unread.remove(most_urgent)
            else:
                yield CapturedChunk(ROWS, taken, for_followers=most_urgent is self._changed_rows)
        while self._small_chunks:
            yield self._small_chunks.pop(0)

    def close(self) -> None:
        """Stop keeping the unread rows as they were."""
        for rows in self._all_rows:
            rows.close()


def _stretches(keys: ndarray, chunk_bytes: int) -> Iterator[slice]:
    """Divide keys into stretches of about so many bytes."""
    sizes = np.full(len(keys), 8)
    if keys.dtype == object:
        sizes += np.fromiter(map(len, keys), np.int64, len(keys))
    ends = np.cumsum(sizes)
    start = 0
    while start < len(keys):
        stop = int(ends.searchsorted(ends[start] + chunk_bytes))
        yield slice(start, stop)
        start = stop


def _sizes(table: Contents, changed: Members | ndarray) -> Sizes:
    row_bytes = table.rows.record_bytes + 16  # With its id and its last use.
    if table.eviction.lfu:
        row_bytes += 8
    if table.history:
        row_bytes += 8
    whole = row_bytes * table.head.count + table.space.bytes + 9 * table.head.sightings
    count = len(changed.handles) if isinstance(changed, Members) else np.count_nonzero(changed)
    return Sizes(whole, row_bytes * int(count))
