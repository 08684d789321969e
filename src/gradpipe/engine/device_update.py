"""Reading and updating tables on a device. Kernels admit, mark and evict; tensors do the rest."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from gradpipe.common.signals import held
from gradpipe.engine.storage import rounding
from gradpipe.engine.storage.devices import DeviceRecords, Gathering, MissedSteps, Selection
from gradpipe.engine.storage.rows import RowStorage
from gradpipe.kernels import update as kernels
from gradpipe.optim.history import ORIGIN_STAMP
from gradpipe.optim.slots import Slots

from .contents import Contents
from .local_update import LocalUpdate


def gather_on_device(
    tables: Sequence[Contents],
    positions: Sequence[ndarray],
    first_rows: ndarray | None,
    slots: Slots = (),
) -> DeviceRecords:
    """Copy records of tables of one layout, up to date. `Gathering` explains the arguments."""
    first_table = tables[0]
    assert first_table.device is not None
    request = Gathering(
        _selections([table.rows for table in tables], positions),
        first_rows,
        slots,
        first_table.state_is_foreign,
        _missed_steps(tables, positions) if first_table.history else None,
    )
    return first_table.device.gather(request)


def _selections(storages: Sequence[RowStorage], positions: Sequence[ndarray]) -> list[Selection]:
    return [Selection(*pair) for pair in zip(storages, positions, strict=True)]


def _missed_steps(tables: Sequence[Contents], positions: Sequence[ndarray]) -> MissedSteps:
    """Find what brings these records up to date. An absent row catches up from its first value."""
    all_coefficients = []
    all_choices = []
    start = 0
    for table, table_positions in zip(tables, positions, strict=True):
        history = table.history
        assert history is not None
        present = table_positions >= 0
        stamps = np.full(len(table_positions), ORIGIN_STAMP)
        stamps[present] = table.rows.stamps[table_positions[present]]
        coefficients, choices = history.coefficients(stamps)
        all_coefficients.append(coefficients)
        all_choices.append(choices + start)
        start += len(coefficients)
        form = history.form  # It is part of the layout, and so the same for all.
    return MissedSteps(form, np.concatenate(all_coefficients), np.concatenate(all_choices))


class DeviceUpdate(LocalUpdate):
    """An update of tables on a device, which have one layout, formula and step count.

    Preparing computes the new records, and takes all the memory that writing them needs.
    """

    def _by_field(self, array: ndarray) -> list[ndarray]:
        return np.split(array, self._gradients.starts[0, 1:-1])

    def _revisions(self) -> list[int]:
        return [table.head.revision for table in self._tables]

    def _prepare(self) -> None:
        super()._prepare()
        storages = [table.rows for table in self._tables]
        for field, storage in self._new_storages.items():
            with held:
                self._tables[field].get_ready_for(self._method.slots_of(0), storage)
            storages[field] = storage or storages[field]
        self._preserve()  # Reading rows takes memory on the device, and so must not wait.
        self._prepared_at = self._revisions()
        records = self._new_records(storages[0].slots)
        targets = _selections(storages, self._by_field(self._gradients.positions))
        self._write = records.prepare_write(targets, self._rounding_keys())

    def _new_records(self, stored_slots: Slots) -> DeviceRecords:
        """Gather the records and update the copies. Slots beyond the optimizer's are carried on."""
        request = self._request
        slots = self._method.slots_of(0)
        with_absent_ids = np.flatnonzero(self._notes[kernels.ABSENT, :-1]).tolist()
        first_rows = None
        if with_absent_ids:
            first_rows = np.concatenate([self._first_rows_of(field) for field in with_absent_ids])
        positions = self._by_field(self._gradients.positions)
        all_slots = slots + stored_slots[len(slots) :]
        records = gather_on_device(self._tables, positions, first_rows, all_slots)
        if request.computed is not None:
            records.assign(request.computed.records, slots)
            return records
        if request.max_norms is not None:
            records.limit_norms(request.max_norms)
        formula = self._method.formulas[0]
        steps = self._tables[0].steps_for(slots)
        if self._tables[0].history and formula.settings.counts_steps:
            records.fill_slot(len(slots) - 1, steps)  # A dense row would have had every step.
        records.step(formula, steps, self._gradients, request.scales)
        return records

    def _rounding_keys(self) -> ndarray | None:
        if not self._tables[0].options.half:
            return None
        tables_and_ids = zip(self._tables, self._by_field(self._gradients.ids), strict=True)
        return np.concatenate([rounding.keys_for(table.head, ids) for table, ids in tables_and_ids])

    def _make_change(self) -> bool:
        if self._revisions() != self._prepared_at:
            return False
        if not self._run(kernels.ADMIT | kernels.STEP | kernels.FINISH):
            return False
        positions = self._by_field(self._gradients.positions)
        self._write(_selections([table.rows for table in self._tables], positions))
        for table, written in zip(self._tables, positions, strict=True):
            table.stamp(written[written >= 0])
        return True
