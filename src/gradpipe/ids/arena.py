"""The memory behind a table's strings: see `gradpipe.kernels.arena`."""

from __future__ import annotations

import ctypes
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy import ndarray

from gradpipe.kernels import arena as kernels
from gradpipe.kernels.lookup import PROBE_WORK
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.threads import Threads

from .keys import NO_IDS, NO_POSITIONS
from .strings import MAX_BYTES, FieldStrings, Strings

HANDLE_BITS = -1
FORGOTTEN = 2  # The age, in generations, at which a string without a row may go.
_MAX_LOAD = 0.8
_LOAD_AFTER_GROWTH = 0.56
_MAX_CAPACITY = 2**34
_IDLE_STRINGS = 2**14
_ENTRY_BYTES = 32  # The most that an entry takes besides its text.
_MOST_AT_ONCE = 256  # New strings that one `make_room` plans for, besides its general growth.


class RowIndex(Protocol):
    """What tells an arena which of its strings have rows. Kernels find it at ``address``."""

    address: int

    def outdate_plans(self) -> None: ...


class _Survey(NamedTuple):
    """For each string in an arena: its handle, its age in generations, and its entry's bytes."""

    handles: ndarray
    ages: ndarray
    sizes: ndarray


class Arena:
    """A table's strings. One stays while it has a row in ``index``, or a gradient may refer to it.

    The entries lie one after another in a buffer. Two hash tables, whose cells are called *slots*,
    find them by text and by handle.
    """

    def __init__(self, index: RowIndex | None) -> None:
        self._index = index
        self.has_gradient = False  # Whether the table has been given one since its last update.
        self._record = kernels.Record()
        self.address = ctypes.addressof(self._record)
        self._record.salt = secrets.randbits(63)
        self._record.handle_bits = HANDLE_BITS
        self._record.end = kernels.FIRST_ENTRY
        self._bytes_touched = kernels.FIRST_ENTRY  # Of the buffer, before it was last compacted.
        self._use(np.zeros(256, np.uint8), np.zeros((2, 8), np.uint32))

    def _use(self, buffer: ndarray, slots: ndarray) -> None:
        record = self._record
        self._buffer = buffer
        self._slots = slots
        record.data = buffer.ctypes.data
        record.capacity = len(buffer)
        last_word = len(buffer) // 4 - 1
        record.offset_bits = 2 ** last_word.bit_length() - 1
        record.by_text = slots[0].ctypes.data
        record.by_handle = slots[1].ctypes.data
        record.slots = slots.shape[1]
        record.limit = int(_MAX_LOAD * slots.shape[1])

    @property
    def bytes(self) -> int:
        return max(self._bytes_touched, self._record.end) + self._slots.nbytes

    @property
    def has_collisions(self) -> bool:
        """Whether any string's handle is not its hash."""
        return self._record.collisions > 0

    def _survey(self) -> _Survey:
        count = self._record.count
        survey = _Survey(np.empty(count, np.int64), *np.empty((2, count), np.int32))
        kernels.survey(self.address, 0 if self._index is None else self._index.address, *survey)
        return survey

    def make_room(self, strings: int, length: int) -> None:
        """Drop the forgotten strings, and grow for some of so many new ones.

        The first of those, which has ``length`` bytes, is sure to fit.
        """
        if length > MAX_BYTES:
            raise ValueError(f"An id has {length:,} bytes; the most is 2**30. Pass a hash of it.")
        survey = self._survey()
        is_kept = survey.ages < FORGOTTEN
        count = int(is_kept.sum())
        extra = min(strings, _MOST_AT_ONCE)
        kept_bytes = int(survey.sizes.sum(where=is_kept, dtype=np.int64))
        try:
            buffer = self._buffer_for(kept_bytes + length + _ENTRY_BYTES * (extra + 1))
            slots = memory.zeros((2, self._slot_count_for(count, extra)), np.uint32)
        except MemoryError as error:
            raise MemoryError(
                f"A table of {count:,} strings cannot take more: {error}. It is unchanged. Set "
                "max_rows, or shard the table."
            ) from error
        empty = kernels.Record()
        kernels.rebuild(ctypes.addressof(empty), 0, is_kept[:0])  # It is compiled before it counts.
        old_buffer = self._buffer
        stays = buffer is old_buffer
        self._bytes_touched = max(self._bytes_touched, self._record.end) if stays else 0
        self._use(buffer, slots)
        kernels.rebuild(self.address, old_buffer.ctypes.data, is_kept)
        if self._index is not None:
            self._index.outdate_plans()  # Their handles may be of strings that have gone.

    def _buffer_for(self, needed: int) -> ndarray:
        """Return the present buffer if it is neither too tight nor too loose, or else a new one."""
        if needed > _MAX_CAPACITY:
            raise MemoryError("one table holds at most 16 GiB of them")
        if 1.4 * needed <= len(self._buffer) <= 8 * needed:
            return self._buffer
        return memory.zeros((min(2 * needed, _MAX_CAPACITY),), np.uint8, small_start=True)

    def _slot_count_for(self, strings: int, extra: int) -> int:
        """Size the hash tables. They shrink only by half or more."""
        count = int(max(strings / _LOAD_AFTER_GROWTH, (strings + extra + 1) / _MAX_LOAD)) + 2
        present = self._record.slots
        return present if present / 2 < count < present else count

    def locate(self, handles: ndarray, age: int = -1) -> Strings:
        """Return the handles' strings, which hold until the arena changes. ``age`` sets theirs."""
        found = Strings.empty(len(handles), self._buffer)
        handles = memory.plain(handles, np.int64)
        if not kernels.locate(self.address, handles, found.starts, found.lengths, age):
            raise RuntimeError(
                "A gradient refers to strings that this table no longer knows: it is more than "
                "an update old, or its model was not loaded with its optimizer. Compute it again."
            )
        return found

    def waiting(self) -> ndarray:
        """Return the handles without rows that a gradient held for the next update may refer to."""
        survey = self._survey()
        return survey.handles[survey.ages == 0]

    def tick(self) -> None:
        """Note that an update has passed, which makes all strings without rows one older."""
        self._record.generation += 1
        self._record.stamped = 0
        self.has_gradient = False

    def forget_unused(self) -> None:
        """Let strings age in a table that gets no updates. No gradient may be held for it."""
        if self._record.stamped > _IDLE_STRINGS:
            self.tick()


class StringBatch(NamedTuple):
    """A batch as `gradpipe.kernels.arena.resolve` takes it. A field of integers has no arena."""

    arenas: Sequence[Arena | None]
    strings: FieldStrings
    ids: ndarray
    offsets: ndarray
    bags: int

    @classmethod
    def of_keys(cls, arena: Arena, keys: ndarray) -> StringBatch:
        strings = FieldStrings(Strings.from_bytes(keys), np.array([[0, len(keys)]]), [0])
        return cls([arena], strings, np.arange(len(keys)), NO_IDS, len(keys))

    def for_kernels(self) -> tuple[ndarray, ...]:
        addresses = np.array([arena.address if arena else 0 for arena in self.arenas])
        strings = self.strings
        return addresses, strings.spans, strings.all.starts, strings.all.lengths, self.ids


class Resolved(NamedTuple):
    """A batch's ids with handles for its strings, and whether each is its string's hash."""

    handles: ndarray
    are_hashes: bool


def resolve(batch: StringBatch, threads: Threads) -> Resolved:
    count = len(batch.strings.all.starts)
    team = threads.team(2 * PROBE_WORK * count)
    scratch = memory.empty((count + len(batch.arenas) + 2,), np.int64)
    handles = memory.empty(batch.ids.shape, np.int64)
    arguments: Any = *batch.for_kernels(), batch.offsets, batch.bags, scratch, handles
    return Resolved(handles, kernels.resolve(team, *arguments))


def remember(
    batch: StringBatch,
    resolved: Resolved,
    threads: Threads,
    found: tuple[ndarray, ndarray] | None = None,
    training: bool = True,
) -> None:
    """Keep the strings that get a gradient until an update has passed, and set their handles.

    ``found`` has the positions that a lookup found, and for each field whether those still hold.
    """
    fields = len(batch.arenas)
    positions, current = found or (NO_POSITIONS, np.zeros(fields, bool))
    bounds = np.arange(fields + 1) * batch.bags
    bounds = batch.offsets[bounds] if len(batch.offsets) else bounds
    left = np.array([bounds[:-1], bounds[1:]])
    arenas = list(filter(None, batch.arenas))
    share_an_arena = len(set(arenas)) < len(arenas)
    team = threads.team(0 if share_an_arena else PROBE_WORK * len(batch.ids))
    arguments: Any = *batch.for_kernels(), left, positions, current, *resolved, training
    while not kernels.remember(team, *arguments):
        for field, (stopped, stop) in enumerate(left.T.tolist()):
            arena = batch.arenas[field]
            if arena is not None and stopped < stop:
                length = batch.strings[field].lengths.item(batch.ids[stopped])
                arena.make_room(stop - stopped, length)
