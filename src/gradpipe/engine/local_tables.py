"""Any number of tables in this process, served by one kernel call for each phase."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from gradpipe.common.signals import held
from gradpipe.engine.storage.devices import Device
from gradpipe.ids.batch import Batch
from gradpipe.ids.keys import NO_IDS
from gradpipe.kernels import lookup
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.kernels.widths import Widths, widths_of
from gradpipe.optim.formulas import Formula
from gradpipe.optim.gradients import Floats, RowGradients
from gradpipe.optim.history import check_closed_form
from gradpipe.optim.plan import Transaction

from .contents import Contents
from .device_update import DeviceUpdate, gather_on_device
from .field_tables import FieldTables
from .local_update import LocalUpdate, Method, UpdateRequest
from .plan import Plan


def gather_rows(
    cells: ndarray,
    widths: Widths,
    batch: Batch,
    positions: ndarray,
    epochs: ndarray,
    threads: Threads,
) -> ndarray | None:
    """Return the bags' sums, or None if a table has changed since ``positions`` were found."""
    sums = memory.empty((batch.bags, widths.total))
    floats_read = len(batch.ids) * widths.widest
    done = lookup.gather(
        threads.team(sums.size + floats_read),
        cells,
        epochs,
        widths.gatherers(floats_read),
        widths.columns,
        batch.ids,
        batch.offsets,
        batch.factors,
        positions,
        sums,
        batch.training,
    )
    return sums if done else None


class LocalTables:
    """The tables of a layer's fields, as `LocalTable.group` gives them. Fields may share one.

    Attributes:
        has_initializer_function: Whether the first values of any table need Python.
    """

    def __init__(self, tables: Sequence[Contents]) -> None:
        self._fields = FieldTables(tables)
        dims = tuple(table.dim for table in tables)
        self._widths = widths_of(dims, tuple(table.options.half for table in tables))
        self._last_method: Method | None = None
        self.has_initializer_function = bool(self._fields.with_initializer_function)

    def devices(self) -> list[Device]:
        """Return the device of each table that is on one now."""
        return self._fields.devices()

    def unchanged_since(self, plan: Plan) -> list[bool]:
        """Say for each field whether the positions of a plan still hold."""
        tables_and_epochs = zip(self._fields.tables, plan.epochs.tolist(), strict=True)
        return [table.head.epoch == epoch for table, epoch in tables_and_epochs]

    def are_at_one_step(self) -> bool:
        """Say whether all tables have the same state and step count, so one formula serves all."""
        heads = [table.head for table in self._fields.tables]
        return len({(head.steps, head.state_token) for head in heads}) == 1

    # Reading

    def find(self, batch: Batch, threads: Threads) -> tuple[ndarray, ndarray]:
        """Return each id's position or -1, and the epoch of each table at which that holds."""
        positions = memory.empty(batch.ids.shape, np.int32)
        epochs = np.empty_like(self._fields.cells)
        self._fields.locks.run(self._find, batch, positions, epochs, threads)
        return positions, epochs

    def _find(self, batch: Batch, positions: ndarray, epochs: ndarray, threads: Threads) -> None:
        team = threads.team(len(positions) * lookup.PROBE_WORK)
        cells = self._fields.cells
        lookup.plan(team, cells, batch.ids, batch.offsets, batch.bags, positions, epochs)

    def gather(
        self, batch: Batch, positions: ndarray, epochs: ndarray, threads: Threads
    ) -> ndarray:
        """Return the bags' sums. If a table has changed, ``positions`` are brought up to date."""
        if not self._fields.on_disk:
            return self._fields.locks.run(self._gather, batch, positions, epochs, threads)
        with held:  # A handler that reads or saves would put away the records that are in use.
            return self._fields.locks.run(self._gather, batch, positions, epochs, threads)

    def _gather(
        self, batch: Batch, positions: ndarray, epochs: ndarray, threads: Threads
    ) -> ndarray:
        fields = self._fields
        if fields.movable and fields.devices():
            raise RuntimeError(
                "A table was moved to a device during a lookup. Move it between steps."
            )
        if batch.training:
            for table in fields.tables:
                if table.seed is None:
                    table.ensure_seed()
        while True:
            for table, numbers in fields.on_disk.items():
                if epochs[numbers[0]] == table.head.epoch:
                    needed = np.concatenate([positions[batch.span(number)] for number in numbers])
                    table.rows.hold(needed, False, threads)
            sums = gather_rows(fields.cells, self._widths, batch, positions, epochs, threads)
            if sums is not None:
                return sums
            self._find(batch, positions, epochs, threads)

    def rows_on_device(self, plan: Plan) -> Floats:
        """Return a row for each id, from tables of one layout on a device. Hold their locks."""
        batch = plan.batch
        tables = self._fields.tables
        positions = np.split(plan.positions, batch.bounds()[1:-1])
        first_rows = None
        if batch.training and (plan.positions < 0).any():
            by_field = []
            for number, table in enumerate(tables):
                rows = table.first_rows(batch.keys(number, positions[number] < 0))
                by_field.append(rows * batch.learns(number))  # A frozen field's are zeros.
            first_rows = np.concatenate(by_field)
        return gather_on_device(tables, positions, first_rows).rows

    # Updating

    def prepare(
        self,
        gradients: RowGradients,
        formulas: Sequence[Formula],
        scales: ndarray,
        threads: Threads,
        max_norms: ndarray | None,
    ) -> Transaction:
        """Get ready to update distinct tables. ``formulas`` has one for all, or one for each.

        Tables on a device must all have one `LocalTable.update_group`.
        """
        method = self._method_for(formulas, len(gradients.values))
        return self.prepare_request(UpdateRequest(gradients, method, threads, scales, max_norms))

    def prepare_request(self, request: UpdateRequest) -> Transaction:
        on_host = self._fields.tables[0].device is None
        update = (LocalUpdate if on_host else DeviceUpdate)(self._fields, request)
        return Transaction(update.commit)

    def _method_for(self, formulas: Sequence[Formula], floats: int) -> Method:
        """Put formulas in the kernels' terms. Mostly the last step's result serves again."""
        steppers = self._steppers_for(formulas, floats)
        last = self._last_method
        if last is not None and last.formulas == formulas and last.steppers is steppers:
            return last
        for number in self._fields.catching_up:
            check_closed_form(formulas[number % len(formulas)])
            if len(formulas) == 1:
                break
        self._last_method = Method.of_formulas(formulas, steppers)
        return self._last_method

    def _steppers_for(self, formulas: Sequence[Formula], floats: int) -> ndarray:
        """Return the address of the compiled loop for each table. Those on a device have none."""
        if self._fields.movable and self._fields.devices():
            return NO_IDS
        by_formula = [self._widths.steppers(f.rule, f.states, floats) for f in formulas]
        return by_formula[0] if len(formulas) == 1 else np.diagonal(by_formula).copy()
