"""Plain matrices as the kernels' tables: stock embeddings, and rows fetched from elsewhere."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from gradpipe.ids.keys import NO_IDS
from gradpipe.kernels import update as kernels
from gradpipe.kernels.head import Head
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.kernels.widths import Widths, widths_of
from gradpipe.optim import slots as slot_module
from gradpipe.optim.formulas import Formula

from .local_tables import gather_rows
from .local_update import shrinkage
from .plan import Plan
from .records import Fetched


class Matrix:
    """C-contiguous float32 rows, of which kernels see the first ``dim`` columns as a table."""

    def __init__(self, rows: ndarray, dim: int) -> None:
        self._rows = rows
        self._chunk = ctypes.c_int64(rows.ctypes.data)
        head = self._head = Head()
        head.dim = dim
        head.chunks = ctypes.addressof(self._chunk)
        head.shift = 62  # All rows are in the one chunk.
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


def gather_from_matrices(
    rows: Sequence[ndarray], widths: Widths, plan: Plan, threads: Threads
) -> ndarray:
    """Sum a batch's bags from one matrix for each field, in which the plan has its positions."""
    matrices = [Matrix(field_rows, field_rows.shape[1]) for field_rows in rows]
    cells = np.array([matrix.cell for matrix in matrices])
    sums = gather_rows(cells, widths, plan.batch, plan.positions, plan.epochs, threads)
    assert sums is not None
    return sums
