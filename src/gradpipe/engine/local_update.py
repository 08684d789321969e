"""One update of tables in this process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Json
from gradpipe.common.signals import held
from gradpipe.engine.owners.inheritance import inherit, is_ambiguous
from gradpipe.engine.storage.rows import RowStorage
from gradpipe.ids.keys import NO_IDS
from gradpipe.kernels import update as kernels
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.machine import address_of
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.optim.formulas import Formula
from gradpipe.optim.gradients import Floats, RowGradients
from gradpipe.optim.slots import Slots, token_of

from .contents import WATCHED, Contents
from .field_tables import FieldTables

NormLimits = Callable[[ndarray], ndarray]  # From ids' handles to their rows' greatest L2 norms.


def shrinkage(rows: ndarray, max_norms: ndarray) -> ndarray:
    """Give a column of the factors that scale each row to its limit, which may be infinite."""
    norms = np.linalg.norm(rows.astype(np.float64), axis=1)
    return (1 / np.fmax(norms / max_norms, 1)).astype(np.float32)[:, None]


class Method(NamedTuple):
    """How tables are updated, in the kernels' terms: one way for all, or one for each.

    Attributes:
        tokens: The numbers that stand for the ``slots``.
        steppers: The address of each table's compiled loop. With none, Python writes the records.
    """

    slots: list[Slots]
    tokens: ndarray
    steppers: ndarray
    settings: ndarray
    formulas: Sequence[Formula]

    @classmethod
    def of_formulas(cls, formulas: Sequence[Formula], steppers: ndarray) -> Method:
        slots = [formula.slots for formula in formulas]
        tokens = np.array([token_of(formula.slots) for formula in formulas])
        settings = np.array([formula.settings for formula in formulas], np.float64)
        return cls(slots, tokens, steppers, settings, formulas)

    @classmethod
    def without_kernel(cls, slots: Slots) -> Method:
        return cls([slots], np.array([token_of(slots)]), NO_IDS, np.empty((0, 0)), ())

    def slots_of(self, field: int) -> Slots:
        return self.slots[field % len(self.slots)]

    def rate_of(self, field: int) -> float:
        return float(self.formulas[field % len(self.formulas)].settings.rate)


class Computed(NamedTuple):
    """The new records and scalars that an optimizer without a kernel has made for one table.

    A `BlockUpdate` keeps its records itself.
    """

    records: Floats
    scalars: Json


class UpdateRequest(NamedTuple):
    """An update that applies ``scales`` times the gradients, or else writes what was ``computed``.

    Attributes:
        scales: One for all tables, or one for each.
        max_norms: For each id, the norm that its row is first scaled down to.
    """

    gradients: RowGradients
    method: Method
    threads: Threads
    scales: ndarray = np.ones(1)
    max_norms: ndarray | None = None
    computed: Computed | None = None


class LocalUpdate:
    """Making one does all that can fail, and changes nothing. `commit` makes the change."""

    def __init__(self, fields: FieldTables, request: UpdateRequest) -> None:
        gradients = request.gradients
        self._fields = fields
        self._tables = fields.tables
        self._request = request
        self._gradients = gradients
        self._method = request.method
        self._devices = fields.devices() if fields.movable else []
        self._kernel_arguments = (
            request.threads.team(3 * len(gradients.values) + 24 * len(gradients.ids)),
            fields.cells,
            gradients.epochs,
            gradients.starts,
            gradients.ids,
            gradients.positions,
            request.method.tokens,
        )
        self._notes = np.empty((3, len(fields.tables) + 1), np.int64)  # What `prepare` finds.
        # The fields that kernels could not update as they were, and for those that get other
        # slots, the room for their records, if they need any.
        self._fields_made_ready: set[int] = set()
        self._new_storages: dict[int, RowStorage | None] = {}
        fields.locks.run(self._prepare)

    def _absent_count(self, field: int) -> int:
        return int(self._notes[kernels.ABSENT, field])

    def _absent_handles(self, field: int) -> ndarray:
        span = self._gradients.span(field)
        return self._gradients.ids[span][self._gradients.positions[span] < 0]

    def _has_moved(self) -> bool:
        return self._devices != self._fields.devices()

    def _run(self, stages: int) -> bool:
        """Run stages of the update's kernel. False means that a table has changed meanwhile."""
        method = self._method
        return kernels.commit(
            *self._kernel_arguments,
            address_of(self._gradients.values) if len(method.steppers) else 0,
            method.steppers,
            method.settings,
            self._request.scales,
            self._notes,
            self._scratch,
            stages,
        )

    # Preparing

    def _prepare(self) -> None:
        if self._fields.movable and self._has_moved():
            raise RuntimeError(
                "A table was moved to another device during a step. Move it between steps."
            )
        for field in self._fields.catching_up:
            self._tables[field].sweep(as_change=True)
        any_absent, all_ready = kernels.prepare(*self._kernel_arguments, self._notes)
        self._scratch = NO_IDS
        if any_absent:
            self._scratch = memory.empty((kernels.SCRATCH * len(self._gradients.ids),), np.int64)
        if not all_ready:
            with held:
                for field in np.flatnonzero(self._notes[kernels.READY, :-1] == 0).tolist():
                    self._make_ready(field)
            self._run(0)  # No stage: this compiles the kernel while a failure is harmless.
        self._string_fields = self._fields.of_strings()
        self._prepare_first_rows()
        if self._fields.on_disk:
            self._bring_from_disk()

    def _make_ready(self, field: int) -> None:
        """Give a table a seed, room for its new ids, and room for the optimizer's state."""
        table = self._tables[field]
        slots = self._method.slots_of(field)
        self._fields_made_ready.add(field)
        table.ensure_seed()
        if self._request.computed is None and table.head.state_token != token_of(slots):
            inherit(table, slots, None, self._method.rate_of(field))
        table.reserve_for_update(self._absent_count(field))
        if table.head.state_token != token_of(slots) and field not in self._new_storages:
            self._new_storages[field] = table.storage_for(slots)

    def _prepare_first_rows(self) -> None:
        """Make the first values that no kernel can, and raise if a string has been forgotten.

        Those are a function's, and those of strings whose handles are not their hashes.
        """
        needing_python = set(self._fields.with_initializer_function)
        for field in self._string_fields:
            arena = self._tables[field].space.arena
            if self._absent_count(field):
                arena.locate(self._absent_handles(field))
            if arena.has_collisions:
                needing_python.add(field)
        self._first_rows: dict[int, ndarray] = {}
        for field in sorted(needing_python):
            table = self._tables[field]
            keys = table.space.keys(self._absent_handles(field))
            self._first_rows[field] = table.first_rows(keys)

    def _first_rows_of(self, field: int) -> ndarray:
        """Return the first values of a field's ids without a row."""
        if field in self._first_rows:
            return self._first_rows[field]
        return self._tables[field].first_rows(self._absent_handles(field))  # Those are the hashes.

    def _bring_from_disk(self) -> None:
        """Bring the records that will be written into memory. Only the first time costs any."""
        for table, (field,) in self._fields.on_disk.items():
            absent = self._absent_count(field)
            positions_hold = self._gradients.epochs[field] == table.head.epoch
            if positions_hold and table.head.count + absent <= table.rows.capacity:
                present = self._gradients.positions[self._gradients.span(field)]
                with held:
                    needed = np.append(present, table.index.upcoming(absent))
                    table.rows.hold(needed, True, self._request.threads)

    # Committing

    def commit(self) -> None:
        """Make the change. `run_update` calls this, and holds signals back meanwhile."""
        if WATCHED:
            for table in self._tables:
                for watcher in WATCHED.get(table, ()):
                    watcher.pace()
        self._fields.locks.run(self._commit)

    def _commit(self) -> None:
        self._before_change()
        while not self._make_change():
            self._prepare()  # Another thread, or a hook, has changed a table meanwhile.
            self._before_change()
        self._after_change()

    def _before_change(self) -> None:
        """Move records to their new slots, and let saves set aside the rows that will change."""
        while self._new_storages and not self._has_moved():
            field, storage = self._new_storages.popitem()
            self._tables[field].use_slots(self._method.slots_of(field), storage)
        self._preserve()
        if self._fields.on_disk:
            self._bring_from_disk()

    def _preserve(self) -> None:
        if WATCHED:
            for field, table in enumerate(self._tables):
                table.preserve(self._gradients.ids[self._gradients.span(field)])

    def _make_change(self) -> bool:
        """Admit, step and evict. Returns False, with nothing changed, if it must prepare again."""
        computed = self._request.computed
        if not self._first_rows and computed is None and self._request.max_norms is None:
            return self._run(kernels.WHOLE)
        was_absent = self._gradients.positions < 0
        first_rows = [self._first_rows_of(field) for field in range(len(self._tables))]
        if not self._run(kernels.ADMIT):
            return False
        for field, rows in enumerate(first_rows):
            self._start_rows(field, rows, was_absent[self._gradients.span(field)])
        self._run(kernels.STEP)
        if computed is not None:
            self._write_records(computed.records)
        self._run(kernels.FINISH)
        return True

    def _start_rows(self, field: int, first_rows: ndarray, was_absent: ndarray) -> None:
        """Write a field's new rows, and scale all its rows down to their limits if it has any."""
        table = self._tables[field]
        positions = self._gradients.positions[self._gradients.span(field)]
        if self._request.max_norms is not None:
            limits = self._request.max_norms[self._gradients.span(field)]
            kept = table.history.kept if table.history else 1
            first_rows = first_rows * shrinkage(first_rows * kept, limits[was_absent])
            is_limited = ~was_absent & np.isfinite(limits)
            _limit_rows(table, positions[is_limited], limits[is_limited])
        table.rows.write(positions[was_absent], first_rows)

    def _write_records(self, records: ndarray) -> None:
        (table,) = self._tables
        positions = self._gradients.positions
        rows = table.rounded_as_in_update(self._gradients.ids, records[:, : table.dim])
        table.rows.write(positions, rows)
        table.write_state(positions, self._method.slots_of(0), records[:, table.dim :])

    def _after_change(self) -> None:
        tables = self._tables
        computed = self._request.computed
        for field in self._fields_made_ready:
            if tables[field].state_is_foreign:
                self._leave_foreign_state(tables[field])
        if computed is not None:
            could_pass_for_fused = is_ambiguous(self._method.slots_of(0))
            for table in tables:
                table.scalars = computed.scalars or table.scalars
                if could_pass_for_fused:
                    table.recheck_state()
        for field in self._string_fields:
            tables[field].note_departures()
            tables[field].space.tick()

    def _leave_foreign_state(self, table: Contents) -> None:
        """Keep an update by an optimizer without state from counting as one of the owner's."""
        if self._request.computed is not None:  # Its scalars are about to replace the owner's.
            table.owner = table.claimant
            table.head.steps = 1
        else:
            table.head.steps -= 1
            table.recheck_state()  # So the next update comes here too.


def _limit_rows(table: Contents, positions: ndarray, max_norms: ndarray) -> None:
    table.catch_up(positions)
    rows = table.rows.read_rows(positions)
    table.rows.write(positions, rows * shrinkage(rows, max_norms))
