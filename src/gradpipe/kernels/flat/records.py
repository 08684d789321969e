"""Copying rows, or whole records, out of many tables at once, and records back."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.kernels.head import Head, head_address, head_at, head_in
from gradpipe.kernels.rows import (
    AHEAD,
    STEPPING,
    copy_floats,
    first_values,
    load_row,
    moment_of,
    prefetch_floats,
    record_of,
    rounding_key,
    row_key,
    update_row,
)
from gradpipe.kernels.runtime import vector as v
from gradpipe.kernels.runtime.jit import inline, kernel, view
from gradpipe.kernels.runtime.machine import address, call, float32s
from gradpipe.kernels.runtime.parallel import spread

from .layout import ids_of_task, stretch_from, task_count

ROWS, GRADIENTS, FIRST_STATE = range(3)  # A block's planes.


class _Read(NamedTuple):
    cells: ndarray
    gatherers: ndarray
    starts: ndarray
    dims: ndarray
    ids: ndarray
    positions: ndarray
    out: ndarray
    training: bool


@spread
def _read_rows(job: _Read, number: int) -> None:
    start, end = ids_of_task(job.starts, number)
    while start < end:
        field, stop, first = stretch_from(job.starts, job.dims, start, end)
        table = head_address(job.cells[field])
        ids = address(job.ids) + 8 * start, address(job.positions) + 4 * start
        out = address(job.out) + 4 * first, 4 * job.dims[field]
        arguments = table, *ids, 0, 0, stop - start, *out, job.training, False
        call(head_at(table).gather_caught_up or job.gatherers[field], arguments)
        start = stop


@kernel
def read_rows(
    team: ndarray,
    cells: ndarray,
    gatherers: ndarray,
    starts: ndarray,
    dims: ndarray,
    ids: ndarray,
    positions: ndarray,
    out: ndarray,
    training: bool,
) -> None:
    """Write each id's row to ``out``, as `gradpipe.kernels.lookup.gather` would read it."""
    job = _Read(cells, gatherers, starts, dims, ids, positions, out, training)
    _read_rows(team, job, task_count(starts), 2 * len(out))


class Block(NamedTuple):
    """Copies of the records of one width, with their gradients. The tables have the same slots.

    Attributes:
        places: For each id of that width, where it is in the block.
        planes: ``[planes, ids, width]``: the rows, the gradients, and each per-element state.
        numbers: ``[states, ids]``: the states that are one number for each row.
    """

    places: ndarray
    planes: ndarray
    numbers: ndarray


@view
def _numbers_of(head: Head, position: int) -> ndarray:
    return float32s(head.row_state + head.row_state_stride * position, head.row_floats)


@kernel
def place(cells: ndarray, starts: ndarray, positions: ndarray, block: Block) -> int:
    """Set the block's places, and return how many of its rows have been stepped before.

    Those come first. They are the ones whose last number is not 0.
    """
    started = 0
    first_new = block.planes.shape[1]
    for field in range(len(cells)):
        head = head_in(cells[field])
        if head.dim != block.planes.shape[2]:
            continue
        for i in range(starts[0, field], starts[0, field + 1]):
            if head.row_floats and positions[i] >= 0 and _numbers_of(head, positions[i])[-1]:
                block.places[i] = started
                started += 1
            else:
                first_new -= 1
                block.places[i] = first_new
    return started


class _Copy(NamedTuple):
    cells: ndarray
    starts: ndarray
    dims: ndarray
    ids: ndarray
    positions: ndarray
    gradients: ndarray
    scales: ndarray
    places: ndarray
    planes: ndarray
    numbers: ndarray


@inline
def _address_in(job: _Copy, plane: int, place: int) -> int:
    _, count, dim = job.planes.shape
    return address(job.planes) + 4 * dim * (plane * count + place)


@inline
def _prefetch_record(head: Head, positions: ndarray, i: int, stop: int) -> None:
    if i + AHEAD < stop and positions[i + AHEAD] >= 0:
        prefetch_floats(record_of(head, positions[i + AHEAD]), head.stride // 4)


@inline
def _fetch_record(job: _Copy, head: Head, i: int) -> None:
    """Copy one id's record to the block. One that is absent has first values and fresh state."""
    dim = head.dim
    place = job.places[i]
    position = job.positions[i]
    row = _address_in(job, ROWS, place)
    if position >= 0:
        record = record_of(head, position)
        for j in range(0, dim, v.LANES):
            v.store(row + 4 * j, dim - j, load_row(record, dim, j, head.half))
        state = record + head.state_1
        numbers = address(_numbers_of(head, position))
    else:
        key = row_key(head.seed, job.ids[i])
        a = np.float32(head.first_a)
        b = np.float32(head.first_b)
        for j in range(0, dim, v.LANES):
            value = first_values(head.first_kind, a, b, key, j)
            v.store(row + 4 * j, dim - j, v.nearest(value) if head.half else value)
        state = head.fresh_state
        numbers = state + 4 * head.element_floats
    for k in range(len(job.planes) - FIRST_STATE):
        copy_floats(state + 4 * dim * k, _address_in(job, FIRST_STATE + k, place), dim)
    for k, number in enumerate(float32s(numbers, len(job.numbers))):
        job.numbers[k, place] = number


@spread
def _fetch_records(job: _Copy, number: int) -> None:
    start, end = ids_of_task(job.starts, number)
    dim = job.planes.shape[2]
    while start < end:
        field, stop, first = stretch_from(job.starts, job.dims, start, end)
        head = head_in(job.cells[field])
        scale = np.float32(job.scales[field % len(job.scales)])
        for i in range(start, stop if head.dim == dim else start):
            _prefetch_record(head, job.positions, i, stop)
            _fetch_record(job, head, i)
            source = address(job.gradients) + 4 * (first + (i - start) * dim)
            target = _address_in(job, GRADIENTS, job.places[i])
            for j in range(0, dim, v.LANES):
                v.store(target + 4 * j, dim - j, v.load(source + 4 * j, dim - j) * scale)
        start = stop


@inline
def _write_record(job: _Copy, head: Head, i: int, moment: int) -> None:
    dim = head.dim
    place = job.places[i]
    record = record_of(head, job.positions[i])
    row = _address_in(job, ROWS, place)
    key = rounding_key(moment, job.ids[i])
    for j in range(0, dim, v.LANES):
        update_row(record, dim, j, head.half, v.load(row + 4 * j, dim - j), key)
    state = record + head.state_1
    for k in range(len(job.planes) - FIRST_STATE):
        copy_floats(_address_in(job, FIRST_STATE + k, place), state + 4 * dim * k, dim)
    numbers = _numbers_of(head, job.positions[i])
    for k in range(len(job.numbers)):
        numbers[k] = job.numbers[k, place]


@spread
def _write_records(job: _Copy, number: int) -> None:
    start, end = ids_of_task(job.starts, number)
    while start < end:
        field, stop, _ = stretch_from(job.starts, job.dims, start, end)
        head = head_in(job.cells[field])
        moment = moment_of(head, STEPPING)
        for i in range(start, stop if head.dim == job.planes.shape[2] else start):
            _prefetch_record(head, job.positions, i, stop)
            if job.positions[i] >= 0:
                _write_record(job, head, i, moment)
        start = stop


@kernel
def copy(
    team: ndarray,
    cells: ndarray,
    starts: ndarray,
    dims: ndarray,
    ids: ndarray,
    positions: ndarray,
    gradients: ndarray,
    scales: ndarray,
    block: Block,
    write: bool,
) -> None:
    """Fill a block from the tables, with ``scales`` times the gradients; or ``write`` it back.

    Both are one kernel, so that a commit has nothing left to compile.
    """
    places, planes, numbers = block
    job = _Copy(cells, starts, dims, ids, positions, gradients, scales, places, planes, numbers)
    if write:
        _write_records(team, job, task_count(starts), 2 * planes.size)
    else:
        _fetch_records(team, job, task_count(starts), 2 * planes.size)
