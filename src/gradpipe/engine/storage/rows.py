"""Row storage: where records live and in what type. Nothing else in a table knows their layout."""

from __future__ import annotations

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.engine.options import Options
from gradpipe.kernels import catch_up
from gradpipe.kernels import rows as kernels
from gradpipe.kernels.head import Head
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.optim import slots as slot_module
from gradpipe.optim.history import History
from gradpipe.optim.slots import Slot, Slots

_CHUNK_FLOATS = 2**21  # Of the rows alone; their state makes a chunk larger.


def blocks(count: int, size: int) -> Iterator[slice]:
    """Divide ``count`` items into stretches of at most ``size``."""
    for start in range(0, count, size):
        yield slice(start, min(start + size, count))


def state_columns(slots: Slots, dim: int) -> dict[str, slice]:
    """Return where each slot is in a matrix that holds the state without the rows."""
    in_records = slot_module.columns(slots, dim)
    return {name: slice(span.start - dim, span.stop - dim) for name, span in in_records.items()}


class RowStorage(ABC):
    """A table's records by position.

    Each record also has *marks* (`used`, `changed`, `stamps`). Those are always in this process's
    memory, in the first columns of a *side table*. A subclass may ask for ``side_floats`` more.

    Attributes:
        width: The floats in a record: the row, and then its state.
        block: The number of records that are copied at a time.
        copied_at: The table's epoch and revision, if this holds a copy of the records of then.
    """

    copied_at: tuple[int, int] | None = None

    def __init__(self, options: Options, slots: Slots, side_floats: int = 0) -> None:
        self.dim = options.dim
        self.half = options.half
        self.slots = slots
        self.width = self.dim + slot_module.width(slots, self.dim)
        self.per_element = [slot.name for slot in slots if slot.per_element]
        self.per_row = [slot.name for slot in slots if not slot.per_element]
        floats_spared = self.dim // 2 if self.half else 0
        self.record_bytes = 4 * (self.width - floats_spared)
        self._mark_count = 3 if options.catch_up else 2
        self._side_table = np.empty((0, self._mark_count + side_floats), np.float32)
        self._shift = max((_CHUNK_FLOATS // self.dim).bit_length() - 1, 0)
        self.block = 1 << self._shift

    @property
    @abstractmethod
    def capacity(self) -> int: ...

    @abstractmethod
    def reserve(self, count: int, in_use: int) -> None:
        """Make room for ``count`` records, keeping the first ``in_use``. Call `describe` next."""

    def describe(self, head: Head) -> None:
        """Tell the kernels where the records are."""
        head.half = self.half
        head.unreachable = not isinstance(self, KernelRows)
        head.marks = self._side_table.ctypes.data
        head.row_state_stride = 4 * self._side_table.shape[1]

    @abstractmethod
    def read(self, positions: ndarray, out: ndarray, slot: str | None = None) -> ndarray:
        """Copy rows, or one slot, to float32 columns. Position -1 is passed over."""

    @abstractmethod
    def write(self, positions: ndarray, values: ndarray, slot: str | None = None) -> None:
        """Set rows, or one slot. Position -1 is passed over, and bfloat16 rows are rounded."""

    @abstractmethod
    def catch_up(self, head: Head, history: History, positions: ndarray) -> None:
        """Bring records from their `stamps` up to date. The caller then sets those."""

    def hold(self, positions: ndarray, writing: bool, threads: Threads) -> None:  # noqa: B027
        """Let kernels reach these records, until the next call of any method."""

    def read_rows(self, positions: ndarray) -> ndarray:
        """Return a float32 copy of rows that exist, as they are stored."""
        return self.read(positions, np.empty((len(positions), self.dim), np.float32))

    def rename(self, names: dict[str, str]) -> None:
        """Give per-element slots other names."""
        self.slots = tuple(s._replace(name=names.get(s.name, s.name)) for s in self.slots)
        self.per_element = [slot.name for slot in self.slots if slot.per_element]

    @property
    def used(self) -> ndarray:
        """By position, the low 32 bits of the last update that touched each row."""
        return self._side_table.view(np.uint32)[:, kernels.USED]

    @property
    def changed(self) -> ndarray:
        """By position, the low 32 bits of the table's revision when each row last changed."""
        return self._side_table.view(np.uint32)[:, kernels.CHANGED]

    @property
    def stamps(self) -> ndarray:
        """By position, the low 32 bits of the step of the history that each record is at."""
        assert self._mark_count > kernels.STAMP
        return self._side_table.view(np.uint32)[:, kernels.STAMP]

    def bytes_for(self, count: int) -> int:
        return (self.record_bytes + 4 * self._mark_count) * count

    def memory_for(self, count: int) -> int:
        """Return the bytes that so many records take in this process's memory."""
        return 4 * self._side_table.shape[1] * count

    def reset_state(self, positions: ndarray) -> None:
        for slot in self.slots:
            self.reset_slot(positions, slot)

    def reset_slot(self, positions: ndarray, slot: Slot) -> None:
        fresh = slot_module.fresh_state((slot,), self.dim)
        self.write(positions, np.broadcast_to(fresh, (len(positions), len(fresh))), slot.name)

    def copy_to(
        self, target: RowStorage, in_use: int, *, for_good: bool = False, with_state: bool = True
    ) -> None:
        """Copy records to a storage with room for them. ``for_good`` frees what has been copied.

        ``with_state``, the slots that both have are kept. All others start fresh.
        """
        marks = self._side_table[:in_use, : self._mark_count]
        target._side_table[:in_use, : self._mark_count] = marks
        kept_slots = slot_module.shapes(self.slots) if with_state else []
        for block in blocks(in_use, self.block):
            positions = np.arange(block.start, block.stop, dtype=np.int32)
            self.copy_columns(target, positions, None)
            for slot in target.slots:
                if (slot.name, slot.per_element) in kept_slots:
                    self.copy_columns(target, positions, slot.name)
                else:
                    target.reset_slot(positions, slot)
            if for_good:
                self._free_first_block()

    def copy_columns(self, target: RowStorage, positions: ndarray, slot: str | None) -> None:
        """Copy rows, or one slot, to the same positions of another storage."""
        values = memory.empty((len(positions), 1 if slot in self.per_row else self.dim))
        target.write(positions, self.read(positions, values, slot), slot)

    def _free_first_block(self) -> None:  # noqa: B027
        """Free the first block of records that is still here, if this kind of storage can."""


class Addressing(NamedTuple):
    """How kernels find record ``p``: at ``chunks[p >> shift] + p % 2**shift * stride``."""

    chunks: int
    shift: int
    stride: int


class KernelRows(RowStorage):
    """Records that kernels address: a row, and then its per-element state.

    State that is one number for a row lies in the side table, or it would push every row off its
    cache line.
    """

    def __init__(self, options: Options, slots: Slots) -> None:
        super().__init__(options, slots, sum(not slot.per_element for slot in slots))
        self._stride = self.record_bytes - 4 * len(self.per_row)
        self._state_offset = self._stride - 4 * self.dim * len(self.per_element)

    @abstractmethod
    def _addressing(self) -> Addressing: ...

    def _reachable_in_turn(self, positions: ndarray, writing: bool) -> Iterator[slice]:
        """Yield stretches of the positions. Kernels can reach each until the next is asked for."""
        yield slice(None)

    def describe(self, head: Head) -> None:
        super().describe(head)
        head.chunks, head.shift, head.stride = self._addressing()
        slot_bytes = 4 * self.dim
        head.state_1 = self._state_offset
        head.state_2 = self._state_offset + slot_bytes
        head.state_3 = self._state_offset + 2 * slot_bytes
        head.element_floats = self.dim * len(self.per_element)
        head.row_floats = len(self.per_row)
        per_element_first = tuple(sorted(self.slots, key=lambda slot: not slot.per_element))
        self._fresh_state = slot_module.fresh_state(per_element_first, self.dim)
        head.fresh_state = self._fresh_state.ctypes.data
        head.row_state = head.marks + 4 * self._mark_count

    def read(self, positions: ndarray, out: ndarray, slot: str | None = None) -> ndarray:
        if slot in self.per_row:
            found = positions >= 0
            out[found, 0] = self._side_table[positions[found], self._side_column(slot)]
        else:
            self._copy(positions, out, slot, write=False)
        return out

    def write(self, positions: ndarray, values: ndarray, slot: str | None = None) -> None:
        if slot in self.per_row:
            found = positions >= 0
            self._side_table[positions[found], self._side_column(slot)] = values[found, 0]
            return
        if values.dtype != np.float32 or values.strides[1] != 4:
            values = np.ascontiguousarray(values, np.float32)
        self._copy(positions, values, slot, write=True)

    def _copy(self, positions: ndarray, matrix: ndarray, slot: str | None, write: bool) -> None:
        """Copy rows or a per-element slot to a float32 matrix, or with ``write`` from it."""
        assert matrix.shape == (len(positions), self.dim)
        column = 0
        if slot is not None:
            column = self._state_offset // 4 + self.dim * self.per_element.index(slot)
        for span in self._reachable_in_turn(positions, write):
            kernels.copy(
                np.array(self._addressing()),
                positions[span],
                column,
                matrix[span].ctypes.data,
                matrix.strides[0],
                self.dim,
                self.half and slot is None,
                write,
            )

    def _side_column(self, slot: str) -> int:
        return self._mark_count + self.per_row.index(slot)

    def catch_up(self, head: Head, history: History, positions: ndarray) -> None:
        for span in self._reachable_in_turn(positions, True):
            catch_up.rows_in_table(ctypes.addressof(head), positions[span])


class HostRows(KernelRows):
    """Records in this process's memory, in chunks that never move, so growing copies no row."""

    def __init__(self, options: Options, slots: Slots) -> None:
        super().__init__(options, slots)
        self._chunks: list[ndarray] = []
        self._addresses = np.empty(0, np.int64)

    @property
    def capacity(self) -> int:
        return min(len(self._chunks) * self.block, len(self._side_table))

    def reserve(self, count: int, in_use: int) -> None:
        chunks = list(self._chunks)
        while len(chunks) < math.ceil(count / self.block):
            chunk = memory.zeros((self.block, self._stride), np.uint8, small_start=not chunks)
            chunks.append(chunk)
        side_table = memory.grown(self._side_table, count, in_use)
        if len(chunks) > len(self._chunks):
            self._addresses = np.array([chunk.ctypes.data for chunk in chunks], np.int64)
        self._chunks = chunks
        self._side_table = side_table

    def _addressing(self) -> Addressing:
        return Addressing(self._addresses.ctypes.data, self._shift, self._stride)

    def memory_for(self, count: int) -> int:
        return self.bytes_for(count)

    def _free_first_block(self) -> None:
        del self._chunks[0]
