"""Tables' records, for an optimizer without a kernel to step in whatever framework it has."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Json
from gradpipe.engine.records import Fetched
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.optim.gradients import RowGradients
from gradpipe.optim.plan import Transaction
from gradpipe.optim.slots import Slot, Slots
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tables.stores.protocol import Store

_BLOCK_FLOATS = 2**16

# From a block's rows and slots, its gradient and the scalars, to the next rows and scalars.
StepBlock = Callable[[list[ndarray], ndarray, Any], tuple[list[Any], Any]]


class RowState(NamedTuple):
    """What a table keeps for such an optimizer.

    Attributes:
        kind: The name of its class, under which the table keeps its scalars.
        first_values: Those of its slots, by name. With None, a slot starts as a copy of the row.
        first_scalars: Those of its other state, with the step count first.
        scalars_after: Gives the scalars after the count, for a table that has only that count.
    """

    kind: str
    first_values: dict[str, float | None]
    first_scalars: Sequence[float]
    scalars_after: Callable[[int], Sequence[float]] | None = None

    @property
    def marks_started_rows(self) -> bool:
        return None in self.first_values.values()

    @property
    def slots(self) -> Slots:
        slots = tuple(Slot(name, first or 0.0) for name, first in self.first_values.items())
        if self.marks_started_rows:
            slots += (Slot(f"{self.kind}_started", per_element=False),)
        return slots

    def fetch(self, store: Store, ids: ndarray) -> tuple[Fetched, ndarray]:
        """Return a table's records, and the optimizer's scalars for them."""
        store.inherit(self.slots, self.kind)
        fetched = store.fetch(np.array(ids), self.slots)
        others = fetched.scalars.get(self.kind)
        if others is None and self.scalars_after is not None:
            others = self.scalars_after(fetched.steps)
        elif others is None:
            others = self.first_scalars[1:]
        return fetched, np.array([fetched.steps, *others], np.float64)

    def saved(self, scalars: ndarray) -> Json:
        """Give the scalars as a table keeps them. It counts the steps itself."""
        return {self.kind: scalars[1:].tolist()}


class Job(NamedTuple):
    """Copies of records for which one set of scalars holds. They are changed in place.

    Attributes:
        columns: The rows, and then each slot that has a number for each of their elements.
        marks: 0 for the rows that the optimizer has not started, if it keeps track of that.
        write: Takes the scalars to keep, and the way to write back to a server.
    """

    state: RowState
    columns: list[ndarray]
    grads: ndarray
    marks: ndarray
    scalars: ndarray
    write: Callable[[Json, str | None], Transaction]

    def finish(self, scalars: ndarray, write_back: str | None) -> Transaction:
        self.marks[...] = 1
        return self.write(self.state.saved(scalars), write_back)

    def step(self, step_block: StepBlock, scalars: Any) -> Any:
        """Step the records in blocks of one size, so that a compiler sees one shape."""
        rows = self.columns[0]
        for column, first in zip(self.columns[1:], self.state.first_values.values(), strict=True):
            if first is None:
                column[self.marks == 0] = rows[self.marks == 0]
        size = block_rows(rows.shape[1:])
        for start in range(0, max(len(rows), 1), size):
            pieces = [matrix[start : start + size] for matrix in (self.grads, *self.columns)]
            grads, *blocks = (_filled_up(piece, size) for piece in pieces)
            stepped, after = step_block(blocks, grads, scalars)
            for piece, block in zip(pieces[1:], stepped, strict=True):
                piece[...] = np.asarray(block)[: len(piece)]
        return after


def _filled_up(rows: ndarray, size: int) -> ndarray:
    return rows if len(rows) == size else np.pad(rows, [(0, size - len(rows)), (0, 0)])


def block_rows(row_shape: Sequence[int]) -> int:
    return max(_BLOCK_FLOATS // math.prod(row_shape), 2)


def jobs_for(
    group: StoreGroup, gradients: RowGradients, state: RowState, threads: Threads
) -> list[Job]:
    """Fetch tables of one width. Mostly all are at one step, and make one job."""
    update = group.fetch_blocks(gradients, np.ones(1), state.slots, state.kind, threads)
    if update is None:
        return [
            _job_of_one(store, gradients.field(n), state) for n, store in enumerate(group.stores)
        ]
    (block,) = update.blocks
    columns = [block.rows, *block.state[: len(state.first_values)]]
    marks = block.state[-1] if state.marks_started_rows else np.ones(len(block.rows))
    scalars = np.array([update.steps, *update.scalars[state.kind]], np.float64)
    return [
        Job(state, columns, block.grads, marks, scalars, lambda kept, _: update.transaction(kept))
    ]


def _job_of_one(store: Store, gradients: RowGradients, state: RowState) -> Job:
    fetched, scalars = state.fetch(store, gradients.ids)
    records = fetched.records.copy()
    *columns, rest = np.split(records, store.dim * np.arange(1, len(state.first_values) + 2), 1)
    marks = rest[:, 0] if state.marks_started_rows else np.ones(len(records))
    write = partial(store.prepare_write, fetched, records)
    return Job(state, columns, gradients.rows, marks, scalars, write)


def couples_rows(
    step: StepBlock,
    shape: tuple[int, ...],
    first_values: Iterable[float | None],
    first_scalars: Any,
    random: np.random.Generator,
) -> bool:
    """Take a few steps twice, with all rows but the first different, and compare that one."""
    data = random.normal(size=(4, *shape)).astype(np.float32)
    first_values = list(first_values)
    results = []
    for _ in range(2):
        rows, *grads = data
        state = [rows if first is None else np.full_like(rows, first) for first in first_values]
        columns = [rows, *state]
        scalars = first_scalars
        for grad in grads:
            columns, scalars = step(columns, grad, scalars)
        results.append(np.array(columns[0][0], np.float64))
        data[:, 1:] = data[:, 1:] ** 3 * -7
    return not np.allclose(results[0], results[1], rtol=1e-6, atol=1e-8)
