"""What processors, windows and collectives do to the gradients of tables."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.kernels.norms import squares
from gradpipe.kernels.runtime import vector as v
from gradpipe.kernels.runtime.jit import inline, kernel
from gradpipe.kernels.runtime.machine import address, float32s, int64s
from gradpipe.kernels.runtime.parallel import spread

from .layout import ids_of_task, stretch_from, task_count

# The columns of `stack`'s pieces: two addresses, and then the numbers of ids and of floats.
IDS_AT, VALUES_AT, ID_COUNT, FLOAT_COUNT = range(4)
_TINY = 1e-30  # A smaller factor would lose its digits in float32.


@inline
def _multiply(source: int, target: int, count: int, factor: float) -> None:
    if factor == 0 or abs(factor) > _TINY:
        for j in range(0, count, v.LANES):
            v.store(target + 4 * j, count - j, v.load(source + 4 * j, count - j) * factor)
    else:
        for j, value in enumerate(float32s(source, count)):
            float32s(target, count)[j] = value * factor


class _Stack(NamedTuple):
    pieces: ndarray
    factors: ndarray
    starts: ndarray
    ids: ndarray
    values: ndarray


@spread
def _stack_pieces(job: _Stack, number: int) -> None:
    piece = job.pieces[number]
    ids = job.ids[job.starts[0, number] :]
    for i, key in enumerate(int64s(piece[IDS_AT], piece[ID_COUNT])):
        ids[i] = key
    target = address(job.values) + 4 * job.starts[1, number]
    _multiply(piece[VALUES_AT], target, piece[FLOAT_COUNT], job.factors[number])


@kernel
def stack(
    team: ndarray, pieces: ndarray, factors: ndarray, starts: ndarray, ids: ndarray, values: ndarray
) -> None:
    """Copy each piece's ids, and its values times its factor, to where it ``starts``."""
    _stack_pieces(team, _Stack(pieces, factors, starts, ids, values), len(pieces), len(values))


class _Clamp(NamedTuple):
    starts: ndarray
    dims: ndarray
    values: ndarray
    limit: np.float32
    exceeded: ndarray


@spread
def _clamp_rows(job: _Clamp, number: int) -> None:
    start, end = ids_of_task(job.starts, number)
    limit = job.limit
    while start < end:
        field, stop, first = stretch_from(job.starts, job.dims, start, end)
        values = job.values[first : first + (stop - start) * job.dims[field]]
        beyond = 0
        for j in range(np.uint64(len(values))):
            value = values[j]
            beyond |= abs(value) > limit
            value = limit if value > limit else value
            values[j] = -limit if value < -limit else value
        if beyond:
            job.exceeded[field] = True
        start = stop


@kernel
def clamp(
    team: ndarray, starts: ndarray, dims: ndarray, values: ndarray, limit: float, exceeded: ndarray
) -> None:
    """Limit magnitudes in place, and flag the fields that had a greater one. NaN stays NaN."""
    job = _Clamp(starts, dims, values, np.float32(limit), exceeded)
    _clamp_rows(team, job, task_count(starts), len(values) // 2)


class _Rows(NamedTuple):
    starts: ndarray
    dims: ndarray
    values: ndarray
    numbers: ndarray  # One for each row.
    out: int


@spread
def _measure_rows(job: _Rows, number: int) -> None:
    start, end = ids_of_task(job.starts, number)
    while start < end:
        field, stop, first = stretch_from(job.starts, job.dims, start, end)
        dim = job.dims[field]
        for i in range(stop - start):
            row = address(job.values) + 4 * (first + i * dim)
            job.numbers[start + i] = math.sqrt(squares(row, dim))
        start = stop


@kernel
def row_norms(team: ndarray, starts: ndarray, dims: ndarray, values: ndarray, out: ndarray) -> None:
    """Write each row's L2 norm to float64 ``out``."""
    _measure_rows(team, _Rows(starts, dims, values, out, 0), task_count(starts), len(values))


@spread
def _scale_rows(job: _Rows, number: int) -> None:
    start, end = ids_of_task(job.starts, number)
    while start < end:
        field, stop, first = stretch_from(job.starts, job.dims, start, end)
        dim = job.dims[field]
        for i in range(stop - start):
            offset = 4 * (first + i * dim)
            _multiply(address(job.values) + offset, job.out + offset, dim, job.numbers[start + i])
        start = stop


@kernel
def scale_rows(
    team: ndarray, starts: ndarray, dims: ndarray, values: ndarray, factors: ndarray, out: ndarray
) -> None:
    """Write each row times its float64 factor to ``out``."""
    job = _Rows(starts, dims, values, factors, address(out))
    _scale_rows(team, job, task_count(starts), len(values))
