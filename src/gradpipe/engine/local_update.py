"""One update of tables in this process."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Json
from gradpipe.common.signals import held
from gradpipe.engine.owners.inheritance import inherit, is_ambiguous
from gradpipe.engine.storage.rows import Rows
from gradpipe.ids.keys import NO_IDS
from gradpipe.kernels import update as kernels
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.machine import address_of
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.optim.gradients import Floats, RowGradients
from gradpipe.optim.slots import token_of

from .contents import WATCHED, Contents
from .local_tables import LocalTables, Method

_ONE = np.ones(1)


NormLimits = Callable[[ndarray], ndarray]  # From ids' handles to their rows' greatest L2 norms.


def shrinkage(rows: ndarray, max_norms: ndarray) -> ndarray:
    """Give a column of the factors that scale each row to its limit, which may be infinite."""
    norms = np.linalg.norm(rows.astype(np.float64), axis=1)
    return (1 / np.fmax(norms / max_norms, 1)).astype(np.float32)[:, None]


def _limit_rows(table: Contents, positions: ndarray, max_norms: ndarray) -> None:
    table.settle(positions)
    rows = table.rows.read(positions, np.empty((len(positions), table.dim), np.float32))
    table.rows.write(positions, rows * shrinkage(rows, max_norms))


class LocalUpdate:
    """Making one does all that can fail, and changes nothing. `commit` makes the change.

    It applies ``scales`` times the gradients, one scale for all tables or one for each. Or it
    writes the records and scalars that an optimizer has computed for one table. With
    ``max_norms``, each id's row is first scaled down to the norm that is given for it.
    """

    def __init__(
        self,
        local: LocalTables,
        gradients: RowGradients,
        method: Method,
        threads: Threads,
        scales: ndarray = _ONE,
        written: tuple[Floats, Json] | None = None,
        max_norms: ndarray | None = None,
    ) -> None:
        self._max_norms = max_norms
        self._local, self._gradients, self._method = local, gradients, method
        self._slots, self._scales, self._written = method.slots, scales, written
        self._threads, self._places = threads, local.movable and local.places()
        team = threads.team(3 * len(gradients.values) + 24 * len(gradients.ids))
        found = gradients.epochs, gradients.starts, gradients.ids, gradients.positions
        self._where = team, local.cells, *found, method.tokens
        self._notes = np.empty((3, len(local.tables) + 1), np.int64)
        self._storages: dict[int, Rows | None] = {}
        self._first_rows: dict[int, ndarray] = {}
        self._unready: set[int] = set()
        local.locks.run(self._prepare)

    def _prepare(self) -> None:
        tables, notes = self._local.tables, self._notes
        if self._local.movable and self._has_moved():
            raise RuntimeError(
                "A table was moved to another device during a step. Move it between steps."
            )
        absent, ready = kernels.prepare(*self._where, notes)
        for number in () if ready else np.flatnonzero(notes[kernels.READY, :-1] == 0).tolist():
            table, slots = tables[number], self._slots[number % len(self._slots)]
            self._unready.add(number)
            with held:
                table.ensure_seed()
                if self._written is None and table.head.state_token != token_of(slots):
                    inherit(table, slots, None, self._method.rate(number))
                table.reserve_for_update(int(notes[kernels.ABSENT, number]))
            if table.head.state_token != token_of(slots) and number not in self._storages:
                self._storages[number] = table.storage_for(slots)
        size = kernels.SCRATCH * len(self._gradients.ids)
        self._scratch = memory.empty((size,), np.int64) if absent else NO_IDS
        if not ready:
            self._run(0)  # No stage: this compiles the kernel while a failure is harmless.
        self._of_strings, gradients = self._local.of_strings(), self._gradients
        for number in self._of_strings:
            if notes[kernels.ABSENT, number]:  # It raises if a string has been forgotten.
                span = slice(*gradients.starts[0, number : number + 2])
                tables[number].space.arena.locate(
                    gradients.ids[span][gradients.positions[span] < 0]
                )
        self._first_rows = {}
        for number in self._local.needing_python(self._of_strings):
            self._first_rows[number] = self._first_rows_of(number)
        if self._local.on_disk:
            self._hold()

    def _has_moved(self) -> bool:
        return self._places != self._local.places()

    def _first_rows_of(self, number: int) -> ndarray:
        """Of a table's absent ids."""
        if number in self._first_rows:
            return self._first_rows[number]
        table, gradients = self._local.tables[number], self._gradients
        span = slice(*gradients.starts[0, number : number + 2])
        handles = gradients.ids[span][gradients.positions[span] < 0]
        if number in self._local.needing_python(self._of_strings):
            return table.first_rows(table.space.keys(handles))
        return table.first_rows(handles)  # A string's handle is its hash.

    def _hold(self) -> None:
        """Bring the records that will be written from the disk. Only the first time costs any."""
        for table, (number,) in self._local.on_disk.items():
            own, absent = self._gradients.field(number), int(self._notes[kernels.ABSENT, number])
            if (
                own.epochs[0] == table.head.epoch
                and table.head.count + absent <= table.rows.capacity
            ):
                table.rows.hold(
                    np.append(own.positions, table.index.upcoming(absent)), True, self._threads
                )

    def _run(self, stages: int) -> bool:
        rule = self._method.steppers, self._method.settings, self._scales
        grads = address_of(self._gradients.values) if len(self._method.steppers) else 0
        return kernels.commit(*self._where, grads, *rule, self._notes, self._scratch, stages)

    def commit(self) -> None:
        with held:
            for table in self._local.tables if WATCHED else ():
                for watcher in WATCHED.get(table, ()):
                    watcher.pace()
            self._local.locks.run(self._commit)

    def _commit(self) -> None:
        tables = self._local.tables
        while True:
            while self._storages and not self._has_moved():
                number, storage = self._storages.popitem()
                tables[number].use_slots(self._slots[number % len(self._slots)], storage)
            for number, table in enumerate(tables) if WATCHED else ():
                span = slice(*self._gradients.starts[0, number : number + 2])
                table.preserve(self._gradients.positions[span])
            if self._local.on_disk:
                self._hold()
            if self._make_change():
                break
            self._prepare()  # Another thread, or a hook, has changed a table meanwhile.
        for number in self._unready:
            self._leave_foreign_state(tables[number])
        if self._written:
            tables[0].scalars = self._written[1] or tables[0].scalars
            if is_ambiguous(self._slots[0]):
                tables[0].head.state_token = 0  # So the next update looks again.
        for number in self._local.late:
            tables[number].sweep()
        for number in self._of_strings:
            tables[number].note_departures()
            tables[number].space.tick()

    def _leave_foreign_state(self, table: Contents) -> None:
        """Keep an update by an optimizer without state from counting as one of the owner's."""
        if not table.state_is_foreign:
            return
        if self._written:  # Its scalars are about to replace the owner's.
            table.owner, table.head.steps = table.claimant, 1
        else:
            table.head.steps -= 1
            table.head.state_token = 0  # So the next update comes here too.

    def _make_change(self) -> bool:
        """False, with nothing changed, if it must be prepared again."""
        if not (self._first_rows or self._written) and self._max_norms is None:
            return self._run(kernels.WHOLE)
        tables, gradients = self._local.tables, self._gradients
        new = gradients.positions < 0
        first_rows = list(map(self._first_rows_of, range(len(tables))))
        if not self._run(kernels.ADMIT):
            return False
        for number, (table, rows) in enumerate(zip(tables, first_rows, strict=True)):
            span = slice(*gradients.starts[0, number : number + 2])
            positions = gradients.positions[span]
            if self._max_norms is not None:
                limits, kept = self._max_norms[span], table.history.kept if table.history else 1
                rows = rows * shrinkage(rows * kept, limits[new[span]])
                limited = ~new[span] & np.isfinite(limits)
                _limit_rows(table, positions[limited], limits[limited])
            table.rows.write(positions[new[span]], rows)
        self._run(kernels.STEP)
        if self._written:
            (table,), records = tables, self._written[0]
            rows = table.as_updated(gradients.ids, records[:, : table.dim])
            table.rows.write(gradients.positions, rows)
            table.write_state(gradients.positions, self._slots[0], records[:, table.dim :])
        self._run(kernels.FINISH)
        return True
