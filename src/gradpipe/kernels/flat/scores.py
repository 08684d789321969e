"""The dot products of a few queries with many of a table's rows, which are read only once."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.kernels.head import head_address, head_at
from gradpipe.kernels.runtime import vector as v
from gradpipe.kernels.runtime.jit import inline, kernel
from gradpipe.kernels.runtime.machine import address, call, stack_words
from gradpipe.kernels.runtime.parallel import spread

WIDEST = 4096  # The floats that are gathered at once, so that they stay in the nearest cache.
_TASK_ROWS = 4096
_gathered = stack_words(WIDEST // 2)


class _Job(NamedTuple):
    table: int
    gatherer: int
    ids: ndarray
    positions: ndarray
    queries: ndarray
    max_norm: float
    scores: ndarray


@inline
def _dot(one: int, other: int, dim: int) -> float:
    sums = v.splat(0.0)
    for j in range(0, dim, v.LANES):
        sums = sums + v.load(one + 4 * j, dim - j) * v.load(other + 4 * j, dim - j)
    return v.total(sums)


@spread
def _score_rows(job: _Job, number: int) -> None:
    dim = job.queries.shape[1]
    rows = _gathered()
    stop = min((number + 1) * _TASK_ROWS, len(job.ids))
    for first in range(number * _TASK_ROWS, stop, WIDEST // dim):
        count = min(WIDEST // dim, stop - first)
        ids = address(job.ids) + 8 * first
        positions = address(job.positions) + 4 * first
        call(job.gatherer, (job.table, ids, positions, 0, 0, count, rows, 4 * dim, 0, 0))
        for query in range(len(job.queries)):
            query_at = address(job.queries) + 4 * dim * query
            for i in range(count):
                job.scores[query, np.uint64(first + i)] = _dot(query_at, rows + 4 * dim * i, dim)
        for i in range(count if job.max_norm else 0):
            norm = np.sqrt(_dot(rows + 4 * dim * i, rows + 4 * dim * i, dim))
            for query in range(len(job.queries)):
                job.scores[query, first + i] *= job.max_norm / max(norm, job.max_norm)


@kernel
def score(
    team: ndarray,
    cell: int,
    epoch: int,
    gatherer: int,
    ids: ndarray,
    positions: ndarray,
    queries: ndarray,
    max_norm: float,
    scores: ndarray,
) -> bool:
    """Fill ``[queries, ids]`` scores, or return False if the positions are of another epoch.

    Unless ``max_norm`` is 0, rows count as scaled down to it.
    """
    table = head_address(cell)
    head = head_at(table)
    if head.epoch != epoch:
        return False
    job = _Job(table, head.gather_caught_up or gatherer, ids, positions, queries, max_norm, scores)
    _score_rows(team, job, -(-len(ids) // _TASK_ROWS), len(ids) * queries.size)
    return True
