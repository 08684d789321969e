"""Where rows and their optimizer state are kept."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray

from ..kernels import memory
from ..kernels import rows as kernels
from ..update import formulas as fused
from ..update.formulas import Slot

_CHUNK_FLOATS = 2**21  # Of the rows alone; their state makes a chunk larger.


class Records:
    """Records in chunks that never move, so that growing copies nothing."""

    def __init__(self, dim: int, slots: tuple[Slot, ...] = ()) -> None:
        self.dim = dim
        self.slots = slots
        self.width = dim + fused.width(slots, dim)
        self._shift = max((_CHUNK_FLOATS // dim).bit_length() - 1, 0)
        self._chunks: list[ndarray] = []
        self.addresses = np.empty(0, np.int64)
        self.layout = np.array([self._shift, 4 * self.width, dim], np.int64)
        self.capacity = 0

    def reserve(self, count: int) -> None:
        """Make room for ``count`` records, or raise and stay as it was."""
        if count <= self.capacity:
            return
        memory.require(4 * self.width * (count - self.capacity))
        shape = (1 << self._shift, self.width)
        self._chunks += [
            memory.zeros(shape, np.float32, small_start=number == 0)
            for number in range(len(self._chunks), -(-count >> self._shift))
        ]
        self.addresses = np.array([chunk.ctypes.data for chunk in self._chunks], np.int64)
        self.capacity = len(self._chunks) << self._shift

    @property
    def tagged(self) -> tuple[Any, ndarray, ndarray]:
        """The first arguments of the kernels that are compiled for each width."""
        return kernels.width_tag(self.dim), self.addresses, self.layout

    def read(self, slots: ndarray, column: int, out: ndarray) -> ndarray:
        kernels.copy(self.addresses, self.layout, slots, column, out, False)
        return out

    def write(self, slots: ndarray, column: int, values: ndarray) -> None:
        matrix = np.require(values, np.float32, ["C", "A"])
        kernels.copy(self.addresses, self.layout, slots, column, matrix, True)

    def with_slots(self, slots: tuple[Slot, ...], count: int) -> Records:
        """Move the first ``count`` records to a new layout, freeing each chunk as it is copied."""
        moved = Records(self.dim, slots)
        memory.require(4 * count * (moved.width - self.width))
        while moved.capacity < self.capacity:
            moved.reserve(moved.capacity + 1)
        for number, target in enumerate(moved._chunks):
            rows = max(count - (number << self._shift), 0)
            rearrange(self._chunks.pop(0)[:rows], self.slots, target[:rows], slots, self.dim)
        return moved


def rearrange(
    source: ndarray, old: tuple[Slot, ...], target: ndarray, new: tuple[Slot, ...], dim: int
) -> None:
    """Copy records. Slots that both layouts have are kept, and the others start fresh."""
    target[:, :dim] = source[:, :dim]
    known = {(slot.name, slot.wide) for slot in old}
    before, after = fused.columns(old, dim), fused.columns(new, dim)
    for slot in new:
        kept = (slot.name, slot.wide) in known
        target[:, after[slot.name]] = source[:, before[slot.name]] if kept else slot.first


def addressed(matrix: ndarray, dim: int) -> tuple[Any, ndarray, ndarray]:
    """`Records.tagged` for a C-contiguous float32 matrix, which the caller keeps alive."""
    chunks = np.array([matrix.ctypes.data], np.int64)
    return kernels.width_tag(dim), chunks, np.array([62, 4 * matrix.shape[1], dim], np.int64)
