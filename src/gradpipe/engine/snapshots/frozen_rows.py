"""Rows as they were at one moment, read out bit by bit while the table goes on changing."""

from __future__ import annotations

import collections
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Arrays
from gradpipe.engine.contents import Contents
from gradpipe.engine.members.index import Members
from gradpipe.engine.options import OnDisk

from .arrays import row_arrays

_BACKLOG = 4  # Blocks that may wait in memory before an update waits for their reader.
_LONGEST_WAIT = 10.0  # Seconds. The reader may need a lock that the waiting thread holds.


class FrozenRows:
    """Some rows as they are now. One that is about to change, and is still unread, is set aside.

    Making one copies no row, and needs the table's lock. The ``chosen`` rows are given with their
    ids, or if they are many as a flag for each position. The reader then lists their ids itself.
    Each row has a *number*, in the order of the positions.

    Attributes:
        backlog: The number of rows that are set aside.
    """

    def __init__(self, table: Contents, chosen: Members | ndarray, chunk_bytes: int) -> None:
        self._table = table
        self._chunk_bytes = chunk_bytes
        self._row_bytes = 4 * table.rows.width + 16
        self._block = max(chunk_bytes // self._row_bytes, 1)
        self._positions: ndarray | None = None  # With None, a row's number is its position.
        self._unlisted: Iterator[Members] = iter(())
        if isinstance(chosen, Members):
            self._handles, self._positions = chosen.select(np.argsort(chosen.positions))
            self._is_unread = np.ones(len(self._handles), bool)
        else:
            self._handles = np.empty(len(chosen), np.int64)
            self._is_unread = chosen
        self._next = 0  # All rows before this number have been read.
        self._set_aside: collections.deque[Arrays] = collections.deque()
        self._failure: MemoryError | OSError | None = None
        self._progress = threading.Condition()
        self.backlog = 0
        if self._is_unread.any():
            if self._positions is None:
                self._unlisted = table.index.members_in_turn()
            table.watch(self)

    def _list_more(self) -> bool:
        """Learn the ids at some more positions, and say whether any were left."""
        members = next(self._unlisted, None)
        if members is not None:
            members = members.select(members.positions < len(self._handles))
            self._handles[members.positions] = members.handles
        return members is not None

    def _count_that_fit(self, numbers: ndarray, room: int) -> int:
        """Say how many of these rows, from the first on, take at most so many bytes."""
        numbers = numbers[: max(room, 0) // self._row_bytes]
        if not self._table.space.has_strings:
            return len(numbers)
        sizes = self._row_bytes + self._table.space.lengths(self._handles[numbers])
        return int(np.cumsum(sizes).searchsorted(room, "right"))

    def _read(self, numbers: ndarray) -> Arrays:
        positions = numbers if self._positions is None else self._positions[numbers]
        members = Members(self._handles[numbers], positions.astype(np.int32))
        arrays = row_arrays(self._table, members)
        self._is_unread[numbers] = False
        return arrays

    def _read_in_chunks(self, numbers: ndarray) -> Iterator[Arrays]:
        while len(numbers):
            count = max(self._count_that_fit(numbers, self._chunk_bytes), 1)
            yield self._read(numbers[:count])
            numbers = numbers[count:]

    # The table calls these.

    def preserve(self, members: Members | None) -> None:
        """Set aside these distinct rows, or all, unless they have been read. The lock is held."""
        storage = self._table.options.storage
        try:
            numbers = self._all_unread() if members is None else self._unread_among(members)
            chunks: Iterable[Arrays] = self._read_in_chunks(numbers)
            if isinstance(storage, OnDisk) and len(numbers) > _BACKLOG * self._block:
                chunks = _in_a_file(chunks, Path(storage.folder))
            self._set_aside.extend(chunks)
            self.backlog += len(numbers)
        except (MemoryError, OSError) as error:  # It costs the save, and not the update.
            self._failure = error
            self.close()

    def _all_unread(self) -> ndarray:
        while self._list_more():
            pass
        return np.flatnonzero(self._is_unread)

    def _unread_among(self, members: Members) -> ndarray:
        """Return the numbers of those that are frozen and still unread, and note their ids."""
        members = members.select(np.argsort(members.positions))
        if self._positions is None:
            numbers = members.positions.clip(max=len(self._is_unread) - 1)
            is_frozen = numbers == members.positions
        else:
            numbers = self._positions.searchsorted(members.positions)
            numbers = numbers.clip(max=len(self._positions) - 1)
            is_frozen = self._positions[numbers] == members.positions
        is_wanted = is_frozen & self._is_unread[numbers]
        self._handles[numbers[is_wanted]] = members.handles[is_wanted]
        return numbers[is_wanted]

    def pace(self) -> None:
        """Let a reader that is far behind catch up. An update calls this before it takes locks."""
        with self._progress:
            self._progress.wait_for(lambda: self.backlog <= _BACKLOG * self._block, _LONGEST_WAIT)

    # The reader calls these.

    def take(self) -> Arrays | None:
        """Return the arrays of a chunk of rows, or None after the last."""
        while self._list_more_with_lock():
            time.sleep(1e-5)  # A lock does not go to the thread that has waited longest.
        with self._table.lock:
            self._table.note_departures()  # Their ids may be missing from what has been listed.
            if self._failure is not None:
                raise self._failure
            parts = self._take_set_aside()
            if not self._set_aside:
                self._add_next(parts)
                if self._next >= len(self._is_unread):
                    self.close()
        self._wake_updates()
        if len(parts) < 2:
            return parts[0] if parts else None
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _list_more_with_lock(self) -> bool:
        with self._table.lock:
            return self._list_more()

    def _size(self, part: Arrays) -> int:
        return self._row_bytes * len(part["ids"]) + len(part["text"])

    def _take_set_aside(self) -> list[Arrays]:
        """Take as many of the rows that were set aside as fit in a chunk."""
        parts: list[Arrays] = []
        room = self._chunk_bytes
        while self._set_aside and (not parts or self._size(self._set_aside[0]) <= room):
            parts.append(self._set_aside.popleft())
            room -= self._size(parts[-1])
            self.backlog -= len(parts[-1]["ids"])
        return parts

    def _add_next(self, parts: list[Arrays]) -> None:
        """Fill up a chunk with unread rows from the table."""
        room = self._chunk_bytes - sum(self._size(part) for part in parts)
        while self._next < len(self._is_unread):
            stop = self._next + self._block
            numbers = self._next + np.flatnonzero(self._is_unread[self._next : stop])
            count = max(self._count_that_fit(numbers, room), 0 if parts else 1)
            if count and len(numbers):
                parts.append(self._read(numbers[:count]))
                room -= self._size(parts[-1])
            if count < len(numbers):
                self._next = int(numbers[count])
                return
            self._next = stop

    def close(self) -> None:
        with self._table.lock:
            self._table.unwatch(self)
            self._set_aside.clear()
            self._unlisted = iter(())
            self.backlog = 0
            self._next = len(self._is_unread)
        self._wake_updates()

    def _wake_updates(self) -> None:
        with self._progress:
            self._progress.notify_all()


def _in_a_file(chunks: Iterable[Arrays], folder: Path) -> list[Arrays]:
    """Move chunks to a file without a name, and return views of it."""
    with tempfile.TemporaryFile(dir=folder, prefix="gradpipe-") as file:
        layouts = []
        for arrays in chunks:
            layout = {}
            for name, array in arrays.items():
                layout[name] = array.shape, array.dtype, file.tell()
                file.write(array.tobytes())
            layouts.append(layout)
        file.flush()
        data = np.memmap(file, np.uint8, "r")
    return [
        {name: np.ndarray(shape, dtype, data, at) for name, (shape, dtype, at) in layout.items()}
        for layout in layouts
    ]
