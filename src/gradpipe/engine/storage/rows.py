"""Row storage: where records live and in what type. Nothing else in a store knows their layout."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Iterator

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
from gradpipe.optim.slots import Slots

_CHUNK_FLOATS = 2**21  # Of the rows alone; their state makes a chunk larger.


class Rows(ABC):
    """A table's records by position. Their marks (`used`, `changed`, `stamps`) are always in this
    process's memory, along with the floats that a subclass wants ``beside`` them.

    Attributes:
        device: Where the records are, if that is out of the kernels' reach.
        copied_at: The table's epoch and revision, if it holds a copy of the records of then.
    """

    device: object = None
    copied_at: tuple[int, int] | None = None

    def __init__(self, options: Options, slots: Slots, beside: int = 0) -> None:
        self.dim, self.half, self.slots = options.dim, options.half, slots
        self.width = self.dim + slot_module.width(slots, self.dim)
        self.per_element = [slot.name for slot in slots if slot.per_element]
        self.per_row = [slot.name for slot in slots if not slot.per_element]
        self.record_bytes = 4 * (self.width - self.dim // 2 * self.half)
        self._marks = 2 + options.catch_up
        self._small = np.empty((0, self._marks + beside), np.float32)
        self._shift = max((_CHUNK_FLOATS // self.dim).bit_length() - 1, 0)
        self.block = 1 << self._shift  # The records that are copied at a time.

    @property
    @abstractmethod
    def capacity(self) -> int: ...

    @abstractmethod
    def reserve(self, count: int, in_use: int) -> None:
        """Make room for ``count`` records, keeping the first ``in_use``. Call `describe` next."""

    def describe(self, head: Head) -> None:
        """Tell the kernels where the records are."""
        head.half, head.unreachable = self.half, self.device is not None
        head.marks, head.row_state_stride = self._small.ctypes.data, 4 * self._small.shape[1]

    @abstractmethod
    def read(self, positions: ndarray, out: ndarray, slot: str | None = None) -> ndarray:
        """Copy rows, or one slot, to float32 columns. Position -1 is passed over."""

    @abstractmethod
    def write(self, positions: ndarray, values: ndarray, slot: str | None = None) -> None:
        """The reverse of `read`. bfloat16 rows take the nearest values."""

    @abstractmethod
    def settle(self, head: Head, history: History, positions: ndarray) -> None:
        """Bring records from their `stamps` up to date. The caller then sets those."""

    def hold(self, positions: ndarray, writing: bool, threads: Threads) -> None:  # noqa: B027
        """Let kernels reach these records, until the next call of any method."""

    def rename(self, names: dict[str, str]) -> None:
        """Give per-element slots other names."""
        self.slots = tuple(s._replace(name=names.get(s.name, s.name)) for s in self.slots)
        self.per_element = [slot.name for slot in self.slots if slot.per_element]

    @property
    def used(self) -> ndarray:
        """By position, the low 32 bits of the last update that touched each row."""
        return self._small.view(np.uint32)[:, kernels.USED]

    @property
    def changed(self) -> ndarray:
        """Likewise of the table's revision when each row last changed."""
        return self._small.view(np.uint32)[:, kernels.CHANGED]

    @property
    def stamps(self) -> ndarray:
        """Likewise, with ``catch_up``, of the step of its history that each record is at."""
        assert self._marks > kernels.STAMP
        return self._small.view(np.uint32)[:, kernels.STAMP]

    def bytes_for(self, count: int) -> int:
        return (self.record_bytes + 4 * self._marks) * count

    def memory_for(self, count: int) -> int:
        """The share of `bytes_for` that is in this process's memory."""
        return 4 * self._small.shape[1] * count

    def reset_state(self, positions: ndarray) -> None:
        for slot in self.slots:
            self._fill(positions, slot)

    def _fill(self, positions: ndarray, slot: slot_module.Slot) -> None:
        fresh = slot_module.fresh_state((slot,), self.dim)
        self.write(positions, np.broadcast_to(fresh, (len(positions), len(fresh))), slot.name)

    def copy_to(
        self, other: Rows, in_use: int, *, for_good: bool = False, with_state: bool = True
    ) -> None:
        """Copy records to a storage with room for them. ``for_good`` frees what has been copied.

        ``with_state``, the slots that both have are kept, and the others start fresh.
        """
        other._small[:in_use, : self._marks] = self._small[:in_use, : self._marks]
        held = slot_module.shapes(self.slots) if with_state else []
        for start in range(0, in_use, self.block):
            positions = np.arange(start, min(start + self.block, in_use), dtype=np.int32)
            self._copy_column(other, positions, None)
            for slot in other.slots:
                if (slot.name, slot.per_element) in held:
                    self._copy_column(other, positions, slot.name)
                else:
                    other._fill(positions, slot)
            if for_good:
                self._drop_block()

    def _copy_column(self, other: Rows, positions: ndarray, slot: str | None) -> None:
        values = memory.empty((len(positions), 1 if slot in self.per_row else self.dim))
        other.write(positions, self.read(positions, values, slot), slot)

    def _drop_block(self) -> None:  # noqa: B027
        """The first that it still has is not needed again."""


class KernelRows(Rows):
    """Records that kernels address: a row, and then its per-element state.

    What is one number for a row lies beside its marks, or it would push every row off its cache
    line.
    """

    def __init__(self, options: Options, slots: Slots) -> None:
        super().__init__(options, slots, sum(not slot.per_element for slot in slots))
        self._stride = self.record_bytes - 4 * len(self.per_row)
        self._first_state = self._stride - 4 * self.dim * len(self.per_element)

    @abstractmethod
    def _layout(self) -> ndarray:
        """A head's ``chunks``, ``shift`` and ``stride``."""

    def _held(self, positions: ndarray, writing: bool) -> Iterator[slice]:
        """Stretches of the positions, which kernels can reach in turn."""
        yield slice(None)

    def describe(self, head: Head) -> None:
        super().describe(head)
        head.chunks, head.shift, head.stride = self._layout().tolist()
        offsets = (self._first_state + 4 * self.dim * number for number in range(3))
        head.state_1, head.state_2, head.state_3 = offsets
        head.element_floats, head.row_floats = self.dim * len(self.per_element), len(self.per_row)
        in_order = tuple(sorted(self.slots, key=lambda slot: not slot.per_element))
        self._fresh = slot_module.fresh_state(in_order, self.dim)
        head.fresh_state = self._fresh.ctypes.data
        head.row_state = head.marks + 4 * self._marks

    def read(self, positions: ndarray, out: ndarray, slot: str | None = None) -> ndarray:
        if slot in self.per_row:
            found = positions >= 0
            out[found, 0] = self._small[positions[found], self._small_column(slot)]
        else:
            self._copy(positions, out, slot, write=False)
        return out

    def write(self, positions: ndarray, values: ndarray, slot: str | None = None) -> None:
        if slot in self.per_row:
            found = positions >= 0
            self._small[positions[found], self._small_column(slot)] = values[found, 0]
        else:
            plain = values.dtype == np.float32 and values.strides[1] == 4
            values = values if plain else np.ascontiguousarray(values, np.float32)
            self._copy(positions, values, slot, write=True)

    def _copy(self, positions: ndarray, matrix: ndarray, slot: str | None, write: bool) -> None:
        assert matrix.shape == (len(positions), self.dim)
        column, half = 0, self.half and slot is None
        if slot is not None:
            column = self._first_state // 4 + self.dim * self.per_element.index(slot)
        for span in self._held(positions, write):
            place = column, matrix[span].ctypes.data, matrix.strides[0], self.dim
            kernels.copy(self._layout(), positions[span], *place, half, write)

    def _small_column(self, slot: str) -> int:
        return self._marks + self.per_row.index(slot)

    def settle(self, head: Head, history: History, positions: ndarray) -> None:
        for span in self._held(positions, True):
            catch_up.settle_rows(ctypes.addressof(head), positions[span])


class HostRows(KernelRows):
    """In this process's memory, in chunks that never move, so that growing copies no row."""

    def __init__(self, options: Options, slots: Slots) -> None:
        super().__init__(options, slots)
        self._chunks: list[ndarray] = []
        self._addresses = np.empty(0, np.int64)

    @property
    def capacity(self) -> int:
        return min(len(self._chunks) << self._shift, len(self._small))

    def reserve(self, count: int, in_use: int) -> None:
        shape, first = (self.block, self._stride), len(self._chunks)
        chunks = self._chunks + [
            memory.zeros(shape, np.uint8, small_start=number == 0)
            for number in range(first, -(-count >> self._shift))
        ]
        small = memory.grown(self._small, count, in_use)
        if len(chunks) > first:
            self._addresses = np.array([chunk.ctypes.data for chunk in chunks], np.int64)
        self._chunks, self._small = chunks, small

    def _layout(self) -> ndarray:
        return np.array([self._addresses.ctypes.data, self._shift, self._stride])

    def memory_for(self, count: int) -> int:
        return self.bytes_for(count)

    def _drop_block(self) -> None:
        del self._chunks[0]
