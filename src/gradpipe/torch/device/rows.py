"""One table's records on a device."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gradpipe.engine.options import Options
from gradpipe.engine.storage.devices import DeviceRows, MissedSteps
from gradpipe.engine.storage.rows import RowStorage, blocks, state_columns
from gradpipe.kernels import rows as kernels
from gradpipe.kernels.runtime import memory
from gradpipe.optim.slots import Slot, Slots

from . import arithmetic, transfer
from .pool import ROWS, STATE, Access, Columns, Layout, Page, pool_for


def _give_back(pages: list[Page]) -> None:
    while pages:
        pages.pop().give_back()


class PagedRows(DeviceRows):
    """Pages of a pool. What is read or set by hand crosses in blocks; a step goes by addresses."""

    def __init__(self, options: Options, slots: Slots, device: torch.device) -> None:
        super().__init__(options, slots)
        self.device = device
        self.pool = pool_for(Layout(device, self.dim, self.half, self.width - self.dim))
        self._pages: list[Page] = []
        self._first_addresses = np.empty(0, np.int64)
        weakref.finalize(self, _give_back, self._pages)

    @property
    def device_capacity(self) -> int:
        return len(self._pages) << self.pool.shift

    def reserve_on_device(self, count: int) -> None:
        page_size = 1 << self.pool.shift
        needed = (count + page_size - 1) // page_size
        present = len(self._pages)
        if needed > present:
            first_addresses = memory.grown(self._first_addresses, needed, present)
            pages = self.pool.take(needed - present)
            first_addresses[present:needed] = [page.first_address for page in pages]
            self._first_addresses = first_addresses
            self._pages += pages

    def addresses(self, positions: ndarray) -> ndarray:
        """Return where in the pool these records are. Position -1 is absent."""
        addresses = np.empty(len(positions), np.int64)
        positions = memory.plain(positions, np.int32)
        kernels.locate(self._first_addresses, self.pool.shift, positions, addresses)
        return addresses

    def _access(self, positions: ndarray) -> Access:
        return Access(self.pool, self.addresses(positions))

    def _in_blocks(self, positions: ndarray) -> Iterator[tuple[ndarray, Access]]:
        """Go through the positions that are not -1. Each block comes with their numbers."""
        numbers = np.flatnonzero(positions >= 0)
        for block in blocks(len(numbers), self.block):
            yield numbers[block], self._access(positions[numbers[block]])

    def _columns(self, slot: str | None) -> Columns:
        return ROWS if slot is None else Columns("state", state_columns(self.slots, self.dim)[slot])

    def _get(self, access: Access, columns: Columns) -> Tensor:
        return access.read(columns, torch.empty(0, device=self.device))

    def _set(self, access: Access, columns: Columns, values: Tensor) -> None:
        if self.half and columns is ROWS:
            values = values.bfloat16()
        access.write(columns, access.arranged(values))

    def read(self, positions: ndarray, out: ndarray, slot: str | None = None) -> ndarray:
        try:
            for numbers, access in self._in_blocks(positions):
                out[numbers] = transfer.receive(self._get(access, self._columns(slot))).numpy()
        except torch.OutOfMemoryError as error:  # A save under way gives up on a MemoryError.
            raise MemoryError(f"{self.device} is out of memory") from error
        return out

    def write(self, positions: ndarray, values: ndarray, slot: str | None = None) -> None:
        for numbers, access in self._in_blocks(positions):
            self._set(access, self._columns(slot), transfer.placed(values[numbers], self.device))

    def reset_slot(self, positions: ndarray, slot: Slot) -> None:
        for numbers, access in self._in_blocks(positions):
            shape = len(numbers), slot.size(self.dim)
            fresh = torch.full(shape, slot.initial, dtype=torch.float32, device=self.device)
            self._set(access, self._columns(slot.name), fresh)

    def copy_columns(self, target: RowStorage, positions: ndarray, slot: str | None) -> None:
        if isinstance(target, PagedRows) and target.device == self.device:
            values = self._get(self._access(positions), self._columns(slot))
            target._set(target._access(positions), target._columns(slot), values)
        else:
            super().copy_columns(target, positions, slot)

    def catch_up_on_device(self, positions: ndarray, missed: MissedSteps, keys: ndarray) -> None:
        access = self._access(positions)
        sent = transfer.send(self.device, missed.coefficients, missed.choices, keys)
        coefficients, choices, rounding_keys = sent
        rows = self._get(access, ROWS)
        state = self._get(access, STATE)
        arithmetic.catch_up(missed.form, rows, state, coefficients.index_select(0, choices))
        self._set(access, ROWS, arithmetic.rounded(rows, rounding_keys) if self.half else rows)
        self._set(access, STATE, state)
