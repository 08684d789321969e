"""Any number of tables in this process, served by one kernel call for each phase."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.common.signals import held
from gradpipe.ids.batch import Batch
from gradpipe.ids.keys import NO_IDS
from gradpipe.kernels import lookup
from gradpipe.kernels.rules import Settings
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.kernels.widths import Widths, widths_of
from gradpipe.optim.formulas import Formula
from gradpipe.optim.history import check_closed_form
from gradpipe.optim.slots import Slots, token_of

from .contents import Contents, Place
from .locks import Locks
from .options import OnDisk

_KIND = operator.attrgetter("space.kind")
_SEED = operator.attrgetter("seed")


def gather_rows(
    cells: ndarray,
    widths: Widths,
    batch: Batch,
    positions: ndarray,
    epochs: ndarray,
    threads: Threads,
) -> ndarray | None:
    """The bags' sums, or None if a table has changed since ``positions`` were found."""
    out = memory.empty((batch.bags, widths.total))
    done = lookup.gather(
        threads.team(out.size + len(batch.ids) * widths.widest),
        cells,
        epochs,
        widths.gatherers(len(batch.ids) * widths.widest),
        widths.columns,
        batch.ids,
        batch.offsets,
        batch.factors,
        positions,
        out,
        batch.training,
    )
    return out if done else None


class Method(NamedTuple):
    """How tables are updated, in the kernels' terms: one way for all, or one for each."""

    slots: list[Slots]
    tokens: ndarray
    steppers: ndarray = NO_IDS  # With none, the caller writes the records.
    settings: ndarray = np.empty((0, 0))
    formulas: Sequence[Formula] = ()

    def rate(self, table: int) -> float:
        return Settings(*self.settings[table % len(self.settings)]).rate

    @classmethod
    def keeping(cls, slots: list[Slots]) -> Method:
        return cls(slots, np.array(list(map(token_of, slots))))


class LocalTables:
    """What kernels need to serve these tables together."""

    def __init__(self, tables: Sequence[Contents]) -> None:
        self.tables = list(tables)
        self.cells = np.array([table.cell for table in tables])
        self.widths = widths_of(tuple(t.dim for t in tables), tuple(t.options.half for t in tables))
        self.locks = Locks(table.lock for table in tables)
        self._last: tuple[Sequence[Formula], Method] | None = None
        self._with_functions = {n for n, t in enumerate(tables) if callable(t.options.initializer)}
        self.with_functions = bool(self._with_functions)
        self.on_disk: dict[Contents, list[int]] = {}  # With their fields.
        for number, table in enumerate(tables):
            if isinstance(table.options.storage, OnDisk):
                self.on_disk.setdefault(table, []).append(number)
        self.movable = [table for table in tables if table.options.storage == "device"]
        self.late = [n for n, table in enumerate(tables) if table.options.catch_up]

    def places(self) -> list[Place]:
        """Those of the tables that are on a device now."""
        return [t.place for t in self.movable if t.rows.device is not None]

    def plan(self, batch: Batch, threads: Threads) -> tuple[ndarray, ndarray]:
        """Each id's position or -1, and the epoch of each table at which that holds."""
        positions, epochs = memory.empty(batch.ids.shape, np.int32), np.empty_like(self.cells)
        self.locks.run(self._plan, batch, positions, epochs, threads)
        return positions, epochs

    def _plan(self, batch: Batch, positions: ndarray, epochs: ndarray, threads: Threads) -> None:
        team = threads.team(len(positions) * lookup.PROBE_WORK)
        lookup.plan(team, self.cells, batch.ids, batch.offsets, batch.bags, positions, epochs)

    def gather(
        self, batch: Batch, positions: ndarray, epochs: ndarray, threads: Threads
    ) -> ndarray:
        """The bags' sums. If a table has changed since the plan, that is brought up to date."""
        if not self.on_disk:
            return self.locks.run(self._gather, batch, positions, epochs, threads)
        with held:  # A handler that reads or saves would put away the records that are held.
            return self.locks.run(self._gather, batch, positions, epochs, threads)

    def _gather(
        self, batch: Batch, positions: ndarray, epochs: ndarray, threads: Threads
    ) -> ndarray:
        if self.movable and self.places():
            raise RuntimeError(
                "A table was moved to a device during a lookup. Move it between steps."
            )
        if batch.training and None in map(_SEED, self.tables):
            for table in self.tables:
                table.ensure_seed()
        while True:
            for table, fields in self.on_disk.items():
                if epochs[fields[0]] == table.head.epoch:
                    own = np.concatenate([positions[batch.span(number)] for number in fields])
                    table.rows.hold(own, False, threads)
            out = gather_rows(self.cells, self.widths, batch, positions, epochs, threads)
            if out is not None:
                return out
            self._plan(batch, positions, epochs, threads)

    def method_for(self, formulas: Sequence[Formula], floats: int) -> Method:
        found = [NO_IDS]
        if not (self.movable and self.places()):
            found = [self.widths.steppers(f.rule, f.states, floats) for f in formulas]
        steppers, last = found[0] if len(found) == 1 else np.diagonal(found).copy(), self._last
        if last is None or last[0] != formulas or last[1].steppers is not steppers:
            for number in self.late[: 1 if len(formulas) == 1 else None]:
                check_closed_form(formulas[number % len(formulas)])
            settings = np.array([formula.settings for formula in formulas], np.float64)
            method = Method.keeping([formula.slots for formula in formulas])
            self._last = last = (
                formulas,
                method._replace(steppers=steppers, settings=settings, formulas=formulas),
            )
        return last[1]

    def of_strings(self) -> list[int]:
        if "string" not in map(_KIND, self.tables):
            return []
        return [number for number, kind in enumerate(map(_KIND, self.tables)) if kind == "string"]

    def needing_python(self, of_strings: list[int]) -> list[int]:
        """The tables whose first values no kernel can make: a function's, and those of strings
        whose handles are not their hashes."""
        numbers = {n for n in of_strings if self.tables[n].space.arena.has_collisions}
        return sorted(numbers | self._with_functions)
