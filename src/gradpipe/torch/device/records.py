"""Copies of the records of tables of one layout, on their device: read, stepped and written."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gradpipe.engine.storage.devices import DeviceRecords, Gathering, PreparedWrite, Selection
from gradpipe.engine.storage.rows import state_columns
from gradpipe.optim import slots as slot_module
from gradpipe.optim.formulas import Formula
from gradpipe.optim.gradients import Floats, RowGradients
from gradpipe.optim.slots import Slot, Slots

from . import arithmetic, transfer
from .pool import ROWS, STATE, Access, Pool
from .rows import PagedRows


def _pool_of(selections: Sequence[Selection]) -> Pool:
    return cast(PagedRows, selections[0].storage).pool


def _addresses(selections: Sequence[Selection]) -> ndarray:
    by_table = [cast(PagedRows, storage).addresses(positions) for storage, positions in selections]
    return np.concatenate(by_table)


def _fresh(slot: Slot, rows: Tensor) -> Tensor:
    """Make a slot's first values for these rows."""
    return rows.new_full((len(rows), slot.size(rows.shape[1])), slot.initial)


def _side_by_side(columns: Sequence[Tensor], rows: Tensor) -> Tensor:
    return torch.cat(list(columns), 1) if columns else rows.new_empty((len(rows), 0))


class GatheredRecords(DeviceRecords):
    def __init__(self, request: Gathering) -> None:
        storage = request.selections[0].storage
        pool = _pool_of(request.selections)
        access = pool.access(_addresses(request.selections))
        absent_count = len(access.addresses) - access.present
        if request.first_rows is None or not absent_count:
            absent = torch.zeros(absent_count, storage.dim, dtype=torch.float32, device=pool.device)
        else:
            absent = transfer.placed(request.first_rows, pool.device)
        self._rows = access.read(ROWS, absent)

        # The stored slots, with the first values that are wanted for them now.
        wanted = {(slot.name, slot.per_element): slot for slot in request.slots}
        stored = tuple(wanted.get((slot.name, slot.per_element), slot) for slot in storage.slots)
        missed = request.missed_steps
        if stored and (request.slots or (missed and missed.form)):
            fresh_state = _side_by_side([_fresh(slot, absent) for slot in stored], absent)
            state = access.read(STATE, fresh_state)
        else:
            state = _side_by_side([], self._rows)
        if missed is not None:
            coefficients, choices = transfer.send(pool.device, missed.coefficients, missed.choices)
            arithmetic.catch_up(
                missed.form, self._rows, state, coefficients.index_select(0, choices)
            )

        spans = state_columns(stored, storage.dim)
        kept = () if request.fresh_state else stored
        self._slots = [
            state[:, spans[slot.name]] if slot in kept else _fresh(slot, self._rows)
            for slot in request.slots
        ]
        self._whole_state = (
            state if kept and request.slots == kept else None
        )  # If they are its views.

    @property
    def rows(self) -> Tensor:
        return self._rows

    def as_matrix(self) -> Tensor:
        return torch.cat([self._rows, *self._slots], 1)

    @torch.no_grad()
    def assign(self, matrix: Floats, slots: Slots) -> None:
        dim = self._rows.shape[1]
        records = transfer.placed(matrix, self._rows.device)
        self._rows.copy_(records[:, :dim])
        for number, span in enumerate(slot_module.columns(slots, dim).values()):
            self._slots[number].copy_(records[:, span])

    def fill_slot(self, number: int, value: float) -> None:
        self._slots[number].fill_(value)

    def limit_norms(self, max_norms: ndarray) -> None:
        arithmetic.limit_in_place(self._rows, max_norms)

    @torch.no_grad()
    def step(self, formula: Formula, steps: int, gradients: RowGradients, scales: ndarray) -> None:
        device = self._rows.device
        grads = transfer.placed(gradients.rows, device)
        if (scales != scales[0]).any():
            scale_of_each_row = np.repeat(scales, np.diff(gradients.starts[0]))
            grads = grads * transfer.placed(scale_of_each_row[:, None], device)
        elif scales[0] != 1:
            grads = grads * float(scales[0])
        arithmetic.step(formula, steps, self._rows, self._slots[: len(formula.slots)], grads)

    def prepare_write(
        self, targets: Sequence[Selection], rounding_keys: ndarray | None
    ) -> PreparedWrite:
        rows = self._rows
        if rounding_keys is not None:
            rows = arithmetic.rounded(rows, *transfer.send(rows.device, rounding_keys))
        state = self._whole_state
        if state is None:
            state = _side_by_side(self._slots, self._rows)
        return _Write(targets, rows, state).run


class _Write:
    """Records that are ready to be stored, with all the device memory that this will take.

    The new ones get their addresses only when they are admitted.
    """

    def __init__(self, targets: Sequence[Selection], rows: Tensor, state: Tensor) -> None:
        self._pool = _pool_of(targets)
        self._access = self._pool.access(_addresses(targets))
        self._values = {ROWS: self._access.arranged(rows), STATE: self._access.arranged(state)}
        first_new = self._access.present
        self._new_values = {part: values[first_new:] for part, values in self._values.items()}
        self._spare = {part: torch.empty_like(values) for part, values in self._new_values.items()}
        self._room = torch.empty((2, len(rows) - first_new), dtype=torch.int64, device=rows.device)

    def run(self, admitted: Sequence[Selection]) -> None:
        for part, values in self._values.items():
            self._access.write(part, values)
        is_new = self._access.addresses < 0
        if is_new.any():
            access = Access(self._pool, _addresses(admitted)[is_new], self._room)
            for part, values in self._new_values.items():
                access.write(part, access.arranged(values, self._spare[part]))
