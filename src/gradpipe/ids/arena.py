"""The memory behind a table's strings: see `gradpipe.kernels.arena`."""

from __future__ import annotations

import ctypes
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.kernels import arena as kernels
from gradpipe.kernels.head import Head
from gradpipe.kernels.lookup import PROBE_WORK
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.machine import address_of
from gradpipe.kernels.runtime.threads import Threads

from .strings import MAX_BYTES, Strings

HANDLE_BITS = -1
FORGOTTEN = 2  # The age, in generations, at which a string without a row may go.
_MAX_LOAD, _LOAD_AFTER_GROWTH = 0.8, 0.56
_MAX_CAPACITY = 2**34
_IDLE_STRINGS = 2**14


class Arena:
    """A string stays while it has a row in ``head``'s table, or a gradient may refer to it."""

    def __init__(self, head: Head | None) -> None:
        self._head, self._record = head, kernels.Record()
        self.address = ctypes.addressof(self._record)
        self._record.salt, self._record.handle_bits = secrets.randbits(63), HANDLE_BITS
        self._record.end = self._touched = kernels.FIRST_ENTRY
        self._use(np.zeros(256, np.uint8), np.zeros((2, 8), np.uint32))

    def _use(self, data: ndarray, slots: ndarray) -> None:
        record, self._data, self._slots = self._record, data, slots
        record.data, record.capacity = data.ctypes.data, len(data)
        record.offset_bits = 2 ** (len(data) // 4 - 1).bit_length() - 1
        record.by_text, record.by_handle = (index.ctypes.data for index in slots)
        record.slots, record.limit = slots.shape[1], int(_MAX_LOAD * slots.shape[1])

    @property
    def bytes(self) -> int:
        return max(self._touched, self._record.end) + self._slots.nbytes

    @property
    def has_collisions(self) -> bool:
        return self._record.collisions > 0

    def _survey(self) -> tuple[ndarray, ndarray, ndarray]:
        count, table = self._record.count, 0 if self._head is None else ctypes.addressof(self._head)
        handles, (ages, sizes) = np.empty(count, np.int64), np.empty((2, count), np.int32)
        kernels.survey(self.address, table, handles, ages, sizes)
        return handles, ages, sizes

    def make_room(self, strings: int, length: int) -> None:
        """For some of so many ``strings``, of which the first has this length."""
        if length > MAX_BYTES:
            raise ValueError(f"An id has {length:,} bytes; the most is 2**30. Pass a hash of it.")
        _, ages, sizes = self._survey()
        kept = ages < FORGOTTEN
        count, extra = int(kept.sum()), min(strings, 256)
        needed = int(sizes.sum(where=kept, dtype=np.int64)) + length + 32 * (extra + 1)
        size = int(max(count / _LOAD_AFTER_GROWTH, (count + extra + 1) / _MAX_LOAD)) + 2
        if 0.5 * self._record.slots < size < self._record.slots:
            size = self._record.slots
        data = old = self._data
        try:
            if needed > _MAX_CAPACITY:
                raise MemoryError("one table holds at most 16 GiB of them")
            if not 1.4 * needed <= len(old) <= 8 * needed:
                data = memory.zeros((min(2 * needed, _MAX_CAPACITY),), np.uint8, small_start=True)
            slots = memory.zeros((2, size), np.uint32)
        except MemoryError as error:
            raise MemoryError(
                f"A table of {count:,} strings cannot take more: {error}. It is unchanged. Set "
                "max_rows, or shard the table."
            ) from error
        kernels.rebuild(ctypes.addressof(empty := kernels.Record()), 0, kept[:0])  # Compiles it.
        self._touched = max(self._touched, self._record.end) if data is old else empty.end
        self._use(data, slots)
        kernels.rebuild(self.address, old.ctypes.data, kept)
        if self._head is not None:
            self._head.epoch += 1  # A plan's handles may be of strings that have gone.

    def locate(self, handles: ndarray, age: int = -1) -> Strings:
        """The handles' strings, until the arena changes. With an ``age``, they are given that."""
        found, handles = Strings.empty(len(handles), self._data), memory.plain(handles, np.int64)
        if not kernels.locate(self.address, handles, found.starts, found.lengths, age):
            raise RuntimeError(
                "A gradient refers to strings that this table no longer knows: it is more than "
                "an update old, or its model was not loaded with its optimizer. Compute it again."
            )
        return found

    def waiting(self) -> ndarray:
        """The handles without rows that a gradient held for the next update may refer to."""
        handles, ages, _ = self._survey()
        return handles[ages == 0]

    def tick(self) -> None:
        """An update has passed."""
        self._record.generation += 1
        self._record.stamped = 0

    def forget_unused(self) -> None:
        """No gradient is held for this table. If it gets no updates, its strings still age."""
        if self._record.stamped > _IDLE_STRINGS:
            self.tick()


class Use(NamedTuple):
    """One field's strings: their arena, and where their numbers are among a batch's ids."""

    arena: Arena
    strings: Strings
    first: int
    last: int
    current: bool = False  # Whether the ids' positions still hold.


def _described(uses: Sequence[Use]) -> ndarray:
    rows, count = [], 0
    for arena, strings, *rest in uses:
        rows.append(
            (arena.address, *strings.addresses(), count, count := count + len(strings), *rest)
        )
    return np.array(rows, np.int64)


def resolve(uses: Sequence[Use], ids: ndarray, threads: Threads) -> bool:
    """Replace the strings' numbers by handles. Returns whether each is its string's hash."""
    fields = _described(uses)
    handles = memory.empty((fields.item(-1, kernels.LAST_STRING),), np.int64)
    team, firsts = threads.team(2 * PROBE_WORK * len(handles)), np.empty(len(uses) + 1, np.int64)
    collisions = np.zeros(1, np.int64)
    kernels.resolve(team, fields, firsts, handles, ids, address_of(collisions))
    return not collisions[0]


def remember(
    uses: Sequence[Use],
    numbers: ndarray,
    positions: ndarray,
    handles: ndarray,
    threads: Threads,
    *,
    hashed: bool = False,
    training: bool = True,
) -> None:
    """Keep the strings that get a gradient until an update has passed, and set their handles."""
    fields, apart = _described(uses), len({use.arena for use in uses}) == len(uses)
    team = threads.team(PROBE_WORK * len(numbers) * apart)
    while not kernels.remember(team, fields, numbers, positions, handles, hashed, training):
        for use, first in zip(uses, fields[:, kernels.FIRST_ID].tolist(), strict=True):
            if first < use.last:
                use.arena.make_room(use.last - first, use.strings.lengths.item(numbers[first]))
