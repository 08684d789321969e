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
from gradpipe.kernels.widths import widths_of
from gradpipe.optim.formulas import Formula


class Matrix:
    """A head for C-contiguous float32 rows, whose first ``dim`` columns count."""

    def __init__(self, rows: ndarray, dim: int) -> None:
        self._rows, self._chunk = rows, ctypes.c_int64(rows.ctypes.data)
        self.head = head = Head()
        head.dim, head.chunks, head.shift = dim, ctypes.addressof(self._chunk), 62
        head.stride, head.extent = 4 * rows.shape[1], len(rows)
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
        head, count = self.head, len(positions)
        if count and not 0 <= positions.min() <= positions.max() < head.extent:
            raise IndexError(
                f"A gradient has rows outside 0 to {head.extent - 1}. It belongs to another matrix."
            )
        head.steps = steps
        head.state_1, head.state_2, head.state_3 = [*states, 0, 0, 0][:3]
        head.row_state, head.row_state_stride = self._chunk.value + [0, *states][-1], head.stride
        grads = np.ascontiguousarray(grads, np.float32).reshape(count, head.dim)
        notes = np.zeros((3, 2), np.int64)
        notes[kernels.FIRST_TASK, 1] = count // kernels.TASK_IDS + 1
        kernels.commit(
            threads.team(grads.size * (2 + len(states))),
            np.array([self.cell]),
            np.zeros(1, int),
            np.array([[0, count], [0, grads.size]]),
            NO_IDS,
            positions.astype(np.int32),
            np.zeros(1, int),
            grads.ctypes.data,
            widths_of((head.dim,)).steppers(formula.rule, formula.states, grads.size),
            np.array([formula.settings], float),
            np.array([scale], float),
            notes,
            NO_IDS,
            kernels.STEP,
        )
