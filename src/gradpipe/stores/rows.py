"""Row storage: where records live. Nothing else in a store knows their layout."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from ..kernels import memory
from ..kernels import rows as kernels
from ..kernels.head import Head
from ..update import slots as slot_module
from ..update.slots import Slots

_CHUNK_FLOATS = 2**21  # Of the rows alone; their state makes a chunk larger.


class HostRows:
    """float32 records in this process's memory.

    A row and its per-element state lie together, in chunks that never move, so that growing copies
    no row. What is one number for a row lies apart, or it would push every row off its cache line:
    its marks (see `used`, `changed` and `stamps`), and then its other slots.
    """

    def __init__(self, dim: int, slots: Slots = (), stamped: bool = False) -> None:
        self.dim, self.slots, self._marks = dim, slots, 2 + stamped
        self.width = dim + slot_module.width(slots, dim)
        self._per_element = [slot.name for slot in slots if slot.per_element]
        self._per_row = [slot.name for slot in slots if not slot.per_element]
        self._stride = dim * (1 + len(self._per_element))
        self._shift = max((_CHUNK_FLOATS // dim).bit_length() - 1, 0)
        self._chunks: list[ndarray] = []
        self._addresses = np.empty(0, np.int64)
        self._small = np.empty((0, self._marks + len(self._per_row)), np.float32)

    @property
    def capacity(self) -> int:
        return min(len(self._chunks) << self._shift, len(self._small))

    def reserve(self, count: int, in_use: int) -> None:
        """Make room for ``count`` records, keeping the first ``in_use``. Call `describe` next."""
        shape, first = (1 << self._shift, self._stride), len(self._chunks)
        chunks = self._chunks + [
            memory.zeros(shape, np.float32, small_start=number == 0)
            for number in range(first, -(-count >> self._shift))
        ]
        small = memory.grown(self._small, count, in_use)
        if len(chunks) > first:
            self._addresses = np.array([chunk.ctypes.data for chunk in chunks], np.int64)
        self._chunks, self._small = chunks, small

    def rename(self, names: dict[str, str]) -> None:
        """Give per-element slots other names."""
        self.slots = tuple(s._replace(name=names.get(s.name, s.name)) for s in self.slots)
        self._per_element = [slot.name for slot in self.slots if slot.per_element]

    def describe(self, head: Head) -> None:
        """Tell the kernels where the records are."""
        head.chunks, head.shift, head.stride = self._layout().tolist()
        head.state_1, head.state_2, head.state_3 = 4 * self.dim, 8 * self.dim, 12 * self.dim
        head.element_floats, head.row_floats = self._stride - self.dim, len(self._per_row)
        in_order = tuple(sorted(self.slots, key=lambda slot: not slot.per_element))
        self._fresh = slot_module.fresh_state(in_order, self.dim)
        head.fresh_state = self._fresh.ctypes.data
        head.marks, head.row_state_stride = self._small.ctypes.data, 4 * self._small.shape[1]
        head.row_state = head.marks + 4 * self._marks

    def _layout(self) -> ndarray:
        return np.array([self._addresses.ctypes.data, self._shift, 4 * self._stride])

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
        """Likewise, if it is ``stamped``, of the step of its history that each record is at."""
        assert self._marks > kernels.STAMP
        return self._small.view(np.uint32)[:, kernels.STAMP]

    def read(self, positions: ndarray, out: ndarray, slot: str | None = None) -> ndarray:
        """Copy rows, or one slot, to float32 columns. Position -1 is passed over."""
        if slot in self._per_row:
            found = positions >= 0
            out[found, 0] = self._small[positions[found], self._small_column(slot)]
        else:
            self._copy(positions, out, slot, write=False)
        return out

    def write(self, positions: ndarray, values: ndarray, slot: str | None = None) -> None:
        """The reverse of `read`."""
        if slot in self._per_row:
            found = positions >= 0
            self._small[positions[found], self._small_column(slot)] = values[found, 0]
        else:
            plain = values.dtype == np.float32 and values.strides[1] == 4
            values = values if plain else np.ascontiguousarray(values, np.float32)
            self._copy(positions, values, slot, write=True)

    def _copy(self, positions: ndarray, matrix: ndarray, slot: str | None, write: bool) -> None:
        assert matrix.shape == (len(positions), self.dim)
        place = self._column(slot), matrix.ctypes.data, matrix.strides[0], self.dim
        kernels.copy(self._layout(), positions, *place, write)

    def _column(self, slot: str | None) -> int:
        return 0 if slot is None else self.dim * (1 + self._per_element.index(slot))

    def _small_column(self, slot: str) -> int:
        return self._marks + self._per_row.index(slot)

    def move_to(self, other: HostRows, in_use: int) -> None:
        """Move records to a storage with room for them, freeing each chunk as it is copied.

        Slots that both have are kept, and the others start fresh.
        """
        other._small[:in_use, : self._marks] = self._small[:in_use, : self._marks]
        initial = {slot.name: slot.initial for slot in other.slots}
        for column, name in enumerate(other._per_row, self._marks):
            kept = name in self._per_row
            held = self._small[:in_use, self._small_column(name)] if kept else None
            other._small[:in_use, column] = initial[name] if held is None else held
        for number, target in enumerate(other._chunks[: len(self._chunks)]):
            count = max(in_use - (number << self._shift), 0)
            source = self._chunks.pop(0)[:count]
            target[:count, : self.dim] = source[:, : self.dim]
            for name in other._per_element:
                kept = name in self._per_element
                held = source[:, self._column(name) :][:, : self.dim] if kept else None
                columns = target[:count, other._column(name) :][:, : self.dim]
                columns[:] = initial[name] if held is None else held

    def bytes_for(self, count: int) -> int:
        return 4 * (self.width + self._marks) * count
