"""Any number of tables in this process, served by one kernel call for each phase."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from gradpipe.common.signals import held
from gradpipe.engine.storage.devices import Device
from gradpipe.ids import arena
from gradpipe.ids.batch import Batch
from gradpipe.ids.keys import NO_IDS
from gradpipe.kernels import lookup
from gradpipe.kernels.flat import records as flat_records
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.kernels.widths import Widths, widths_of
from gradpipe.optim.formulas import Formula
from gradpipe.optim.gradients import Floats, RowGradients
from gradpipe.optim.history import check_closed_form
from gradpipe.optim.plan import Transaction
from gradpipe.optim.slots import Slots

from .block_update import BlockUpdate, can_update_in_blocks
from .contents import Contents
from .device_update import DeviceUpdate, gather_on_device
from .field_tables import FieldTables
from .local_update import LocalUpdate, Method, UpdateRequest
from .locks import Locks
from .plan import Plan
from .records import Found


def find_rows(cells: ndarray, batch: Batch, handles: ndarray | None, threads: Threads) -> Plan:
    """Find each id's position or -1, and the epoch of each table at which that holds."""
    ids = batch.ids if handles is None else handles
    positions = memory.empty(ids.shape, np.int32)
    epochs = np.empty(len(cells), np.int64)
    team = threads.team(len(ids) * lookup.PROBE_WORK)
    lookup.plan(team, cells, ids, batch.offsets, batch.bags, positions, epochs)
    return Plan(batch, positions, epochs, None, handles)


def gather_rows(cells: ndarray, widths: Widths, plan: Plan, threads: Threads) -> ndarray | None:
    """Return the bags' sums, or None if a table has changed since the plan was made."""
    batch = plan.batch
    sums = memory.empty((batch.bags, widths.total))
    floats_read = len(batch.ids) * widths.widest
    done = lookup.gather(
        threads.team(sums.size + floats_read),
        cells,
        plan.epochs,
        widths.gatherers(floats_read),
        widths.columns,
        plan.ids,
        batch.offsets,
        batch.factors,
        plan.positions,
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

    @property
    def locks(self) -> Locks:
        return self._fields.locks

    def devices(self) -> list[Device]:
        """Return the device of each table that is on one now."""
        return self._fields.devices()

    def unchanged_since(self, plan: Plan) -> ndarray:
        """Say for each field whether the positions of a plan still hold."""
        return plan.epochs == [table.head.epoch for table in self._fields.tables]

    def are_at_one_step(self) -> bool:
        """Say whether all tables have the same state and step count, so one formula serves all."""
        heads = [table.head for table in self._fields.tables]
        return len({(head.steps, head.state_token) for head in heads}) == 1

    # Reading

    def plan(self, batch: Batch, threads: Threads, *, any_handles: bool = False) -> Plan | None:
        """Find a batch's rows.

        Kernels take first values from handles. So unless ``any_handles`` will do, this gives None
        if some string's handle is not its hash.
        """
        return self._fields.locks.read(self._plan, batch, threads, any_handles)

    def _plan(self, batch: Batch, threads: Threads, any_handles: bool) -> Plan | None:
        handles = None
        if batch.strings:
            handles, are_hashes = arena.resolve(batch.with_arenas(self._fields.spaces), threads)
            if not (are_hashes or any_handles):
                return None
        return find_rows(self._fields.cells, batch, handles, threads)

    def gather(self, plan: Plan, threads: Threads) -> ndarray:
        """Return the bags' sums. If a table has changed, the plan is brought up to date."""
        fields = self._fields
        if plan.batch.training:
            self._ensure_seeds()
        if not fields.on_disk:
            return fields.locks.read(self._gather, plan, threads)
        with held:  # A handler that reads or saves would put away the records that are in use.
            return fields.locks.run(self._gather, plan, threads)

    def _ensure_seeds(self) -> None:
        for table in self._fields.tables:
            if table.seed is None:
                with table.lock:
                    table.ensure_seed()

    def _gather(self, plan: Plan, threads: Threads) -> ndarray:
        fields = self._fields
        if fields.movable and fields.devices():
            raise RuntimeError(
                "A table was moved to a device during a lookup. Move it between steps."
            )
        while True:
            for table, numbers in fields.on_disk.items():
                if plan.epochs[numbers[0]] == table.head.epoch:
                    needed = [plan.positions[plan.batch.span(number)] for number in numbers]
                    table.rows.hold(np.concatenate(needed), False, threads)
            sums = gather_rows(fields.cells, self._widths, plan, threads)
            if sums is not None:
                return sums
            found = find_rows(fields.cells, plan.batch, plan.handles, threads)
            plan.positions = found.positions
            plan.epochs = found.epochs

    def read_rows(self, batch: Batch, threads: Threads) -> Found | None:
        """Return a row for each id, all in one vector, or None if kernels cannot do that alone."""
        if self._fields.on_disk or self.has_initializer_function:
            return None
        if batch.training:
            self._ensure_seeds()
        with held:  # The kernel that reads does not look whether a handler has moved the rows.
            return self._fields.locks.read(self._read_rows, batch, threads)

    def _read_rows(self, batch: Batch, threads: Threads) -> Found | None:
        fields = self._fields
        if fields.devices() or fields.have_collisions():
            return None
        plan = self._plan(batch, threads, False)
        if plan is None:
            return None
        widths = self._widths
        starts = widths.starts(np.diff(batch.bounds()))
        rows = memory.empty((starts.item(1, -1),))
        flat_records.read_rows(
            threads.team(2 * len(rows)),
            fields.cells,
            widths.gatherers(len(rows)),
            starts,
            widths.dim_array,
            plan.ids,
            plan.positions,
            rows,
            batch.training,
        )
        return Found(rows, plan.positions >= 0)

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

    def fetch_blocks(
        self,
        gradients: RowGradients,
        scales: ndarray,
        slots: Slots,
        optimizer_class: str,
        threads: Threads,
    ) -> BlockUpdate | None:
        """Begin an update by an optimizer without a kernel, unless each table needs its own."""
        if gradients.on_device or not can_update_in_blocks(self._fields, slots, optimizer_class):
            return None
        return BlockUpdate(self._fields, gradients, scales, slots, threads)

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
