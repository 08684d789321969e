"""Plain matrices as the kernels' tables: stock embeddings, fetched rows, and static layers."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from gradpipe.engine.members.index import Index
from gradpipe.ids import arena
from gradpipe.ids.batch import Batch
from gradpipe.ids.keys import NO_IDS
from gradpipe.ids.space import IdSpace
from gradpipe.kernels import update as kernels
from gradpipe.kernels.head import Head
from gradpipe.kernels.runtime.machine import address_of
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.kernels.widths import Widths, widths_of
from gradpipe.optim import slots as slot_module
from gradpipe.optim.formulas import Formula

from .local_tables import find_rows, gather_rows
from .local_update import shrinkage
from .plan import Plan
from .records import Fetched

_ONE_CHUNK = 62  # The shift with which all rows are in the first.
_HEAD = np.dtype(Head._fields_)


class Matrix:
    """C-contiguous float32 rows, of which kernels see the first ``dim`` columns as a table."""

    def __init__(self, rows: ndarray, dim: int) -> None:
        self.dim = dim
        self._rows = rows
        self._chunk = ctypes.c_int64(rows.ctypes.data)
        head = self._head = Head()
        head.dim = dim
        head.chunks = ctypes.addressof(self._chunk)
        head.shift = _ONE_CHUNK
        head.stride = 4 * rows.shape[1]
        head.extent = len(rows)
        self._cell = ctypes.c_int64(ctypes.addressof(head))
        self.cell = ctypes.addressof(self._cell)

    def step(
        self,
        formula: Formula,
        states: Sequence[int],
        steps: int,
        positions: ndarray,
        grads: ndarray,
        scale: float,
        threads: Threads,
    ) -> None:
        """Update distinct rows, which have had ``steps`` steps, with ``scale * grads``.

        ``states`` has the byte offset from a row of each of the formula's slots.
        """
        head = self._head
        count = len(positions)
        if count and not 0 <= positions.min() <= positions.max() < head.extent:
            raise IndexError(
                f"A gradient has rows outside 0 to {head.extent - 1}. It belongs to another matrix."
            )
        head.steps = steps
        head.state_1, head.state_2, head.state_3 = [*states, 0, 0, 0][:3]
        # A slot that is one number for each row is always a formula's last.
        head.row_state = self._chunk.value + (states[-1] if states else 0)
        head.row_state_stride = head.stride
        grads = np.ascontiguousarray(grads, np.float32).reshape(count, head.dim)
        notes = np.zeros((3, 2), np.int64)
        notes[kernels.FIRST_TASK, 1] = count // kernels.TASK_IDS + 1
        no_epochs = no_tokens = np.zeros(1, int)
        kernels.commit(
            threads.team(grads.size * (2 + len(states))),
            np.array([self.cell]),
            no_epochs,
            np.array([[0, count], [0, grads.size]]),
            NO_IDS,
            positions.astype(np.int32),
            no_tokens,
            grads.ctypes.data,
            widths_of((head.dim,)).steppers(formula.rule, formula.states, grads.size),
            np.array([formula.settings], float),
            np.array([scale], float),
            notes,
            NO_IDS,
            kernels.STEP,
        )


def step_records(
    fetched: Fetched,
    formula: Formula,
    grads: ndarray,
    scale: float,
    max_norms: ndarray | None,
    threads: Threads,
) -> ndarray:
    """Return a copy of fetched records after one update, before which rows are limited in norm."""
    records = fetched.records.copy()
    dim = grads.shape[1]
    if max_norms is not None:
        records[:, :dim] *= shrinkage(records[:, :dim], max_norms)
    states = [4 * columns.start for columns in slot_module.columns(formula.slots, dim).values()]
    positions = np.arange(len(records))
    Matrix(records, dim).step(formula, states, fetched.steps, positions, grads, scale, threads)
    return records


def gather_requested(rows: ndarray, widths: Widths, plan: Plan, threads: Threads) -> ndarray:
    """Sum a batch's bags from the rows of its plan's ``requests``, which are one vector."""
    assert plan.requests is not None
    starts = widths.starts(np.diff(plan.requests.bounds()))
    strides = 4 * widths.dim_array
    # Positions count through all fields, so each field's chunk starts before its first row.
    chunks = address_of(rows) + 4 * starts[1, :-1] - strides * starts[0, :-1]
    heads = np.zeros(len(chunks), _HEAD)
    heads["dim"] = widths.dim_array
    heads["chunks"] = address_of(chunks) + 8 * widths.fields
    heads["shift"] = _ONE_CHUNK
    heads["stride"] = strides
    heads["extent"] = starts[0, -1]
    addresses = heads.ctypes.data + heads.itemsize * widths.fields
    sums = gather_rows(address_of(addresses) + 8 * widths.fields, widths, plan, threads)
    assert sums is not None
    return sums


class IndexedMatrix(Matrix):
    """Rows that do not change, which kernels find by their ``keys``.

    Attributes:
        space: It is yet to be told the kind of those.
    """

    def __init__(self, rows: ndarray, keys: ndarray, declared_kind: str | None) -> None:
        super().__init__(rows, rows.shape[1])
        self._head.extent = 0  # The index hands out positions in order, from here on.
        index = Index(self._head)
        index.reserve(len(keys), 0)
        self.space = IdSpace(index, declared_kind, is_whole=True)
        self.space.note(keys)
        index.add(self.space.handles(keys, remember=True))


class IndexedMatrices:
    """One for each field of a static layer. Any number of threads may read them."""

    def __init__(self, matrices: Sequence[IndexedMatrix]) -> None:
        self._matrices = matrices
        self._cells = np.array([matrix.cell for matrix in matrices])
        self.spaces = [matrix.space for matrix in matrices]
        self.widths = widths_of(tuple(matrix.dim for matrix in matrices))

    def read(self, batch: Batch, threads: Threads) -> tuple[ndarray, Plan]:
        """Return the bags' sums, with the plan that found their rows."""
        handles = None
        if batch.strings:
            handles = arena.resolve(batch.with_arenas(self.spaces), threads).handles
        plan = find_rows(self._cells, batch, handles, threads)
        sums = gather_rows(self._cells, self.widths, plan, threads)
        assert sums is not None
        return sums, plan
