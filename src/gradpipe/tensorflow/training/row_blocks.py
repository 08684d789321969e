"""Updating many tables of one width by an optimizer without a kernel, with two callbacks in all.

The first fetches their `Job`s, the graph steps each, and the second writes them back.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy import ndarray

from gradpipe.keras_base.training.owners import StateOwner
from gradpipe.optim.gradients import RowGradients
from gradpipe.optim.plan import Transaction
from gradpipe.pipeline.entries import Entry, apply_factors
from gradpipe.pipeline.host.jobs import Job, RowState, jobs_for
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tensorflow.graph import THREADS, Tensor, callback

from .backend import TensorFlowBackend
from .tables import RowOptimizer, Turn, Update


class _Callbacks:
    """Their graph holds this, so it holds no tensor."""

    def __init__(self, group: StoreGroup, state: RowState, owner: StateOwner) -> None:
        self._group = group
        self._state = state
        self._owner = owner
        self._serials = itertools.count()
        self._fetched: dict[int, list[Job]] = {}  # Only the last, or a failed step's would stay.

    def fetch(
        self, ids: ndarray, grads: ndarray, counts: ndarray, iterations: ndarray
    ) -> list[ndarray]:
        """Return a serial number, where each job starts, and all that the optimizer needs."""
        self._owner.follow(int(iterations))
        self._owner.claim(self._group.stores)
        gradients = RowGradients.joined(self._group.widths.dims, counts, ids, grads)
        jobs = jobs_for(self._group, gradients, self._state, THREADS)
        serial = next(self._serials)
        self._fetched = {serial: jobs}
        starts = np.cumsum([0, *(len(job.grads) for job in jobs)])
        scalars = np.array([job.scalars for job in jobs])
        is_new = np.concatenate([job.marks == 0 for job in jobs])
        by_job = [[job.grads, *job.columns] for job in jobs]
        matrices = [np.concatenate(pieces) for pieces in zip(*by_job, strict=True)]
        return [np.array(serial), starts, scalars, is_new, *matrices]

    def prepare(
        self, write_back: str | None, serial: ndarray, scalars: ndarray, *columns: ndarray
    ) -> Iterator[Transaction]:
        jobs = self._fetched.pop(int(serial), None)
        if jobs is None:
            raise RuntimeError("Two threads are stepping one optimizer. Let them take turns.")
        start = 0
        for job, its_scalars in zip(jobs, scalars, strict=True):
            stop = start + len(job.grads)
            for target, column in zip(job.columns, columns, strict=True):
                target[...] = column[start:stop]
            yield job.finish(its_scalars, write_back)
            start = stop


def by_optimizer(
    entries: Sequence[Entry], turn: Turn, ops: TensorFlowBackend, optimizer: RowOptimizer
) -> Update:
    """Describe the update of tables that surely have a gradient."""
    group = StoreGroup([entry.parameter.table for entry in entries])
    callbacks = _Callbacks(group, optimizer.state, turn.owner)
    apply_factors(entries, ops)
    ids = [entry.sparse_ids for entry in entries]
    counts = tf.stack([ops.length(table_ids) for table_ids in ids])
    inputs = [ops.concat(ids), ops.concat([entry.value for entry in entries]), counts]
    dtypes = [tf.int64, tf.int64, tf.float64, tf.bool] + [tf.float32] * (
        2 + len(optimizer.state.first_values)
    )
    fetched = ops.effects.add(lambda: callback(callbacks.fetch, [*inputs, turn.iterations], dtypes))
    serial, starts, scalars, is_new, grads, *columns = fetched
    starts.set_shape([None])
    is_new.set_shape([None])
    scalars.set_shape([None, len(optimizer.state.first_scalars)])
    for matrix in (grads, *columns):
        matrix.set_shape([None, group.stores[0].dim])

    def step_job(number: Tensor, columns: list[Tensor], all_scalars: Tensor) -> tuple[Any, ...]:
        start = starts[number]
        stop = starts[number + 1]
        stepped, after = optimizer.step(
            [column[start:stop] for column in columns],
            grads[start:stop],
            scalars[number],
            is_new[start:stop, None],
        )
        columns = [
            tf.concat([column[:start], rows, column[stop:]], 0)
            for column, rows in zip(columns, stepped, strict=True)
        ]
        with tf.control_dependencies(stepped):
            return (
                number + 1,
                columns,
                tf.tensor_scatter_nd_update(all_scalars, [[number]], [after]),
            )

    def has_more(number: Tensor, *_: Tensor) -> Tensor:
        return number < tf.shape(scalars)[0]

    _, columns, after = tf.while_loop(
        has_more, step_job, (0, columns, scalars), parallel_iterations=1
    )
    return Update(group.stores, True, [serial, after, *columns], callbacks.prepare)
