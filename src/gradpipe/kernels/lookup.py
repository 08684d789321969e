"""The two phases of a lookup: finding the ids' positions, and gathering their rows.

A batch's fields follow one another in ``ids``. With ``offsets``, bag ``b`` of field ``f`` is
``ids[offsets[f * bags + b]:offsets[f * bags + b + 1]]``; without, each id is a bag. ``factors``
weighs the ids, if it is not empty. ``cells`` has each field's table.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.jit import inline, kernel, native
from gradpipe.kernels.runtime.machine import (
    address,
    atomic_add,
    call,
    float32s,
    int32s,
    int64s,
    load32,
    prefetch,
)
from gradpipe.kernels.runtime.parallel import spread

from .catch_up import curve_of, weights_after
from .head import HITS, MISSES, head_address, head_at, head_in
from .history import age_of, form_of, from_origin, over
from .index import probe
from .rows import (
    STAMP,
    first_values,
    floats_of_row,
    load_row,
    prefetch_floats,
    record_at,
    row_key,
    rows_ahead,
)
from .runtime import vector as v

PROBE_WORK = 24  # Finding an id costs as much as moving this many floats.
_TASK_IDS = 1024
_STREAM_BYTES = 12 << 20  # An output this large would only push the hot rows out of the cache.
# `native` compiles a function with other values for these.
WIDTH = 0
HALF = False
CATCHES_UP = False


@inline
def first_id(offsets: ndarray, bag: int) -> int:
    """Return where a bag starts in ``ids``. Bags are numbered through all fields."""
    return offsets[bag] if len(offsets) else bag


@inline
def _pieces(ids: ndarray, fields: int, bags: int) -> int:
    """Return the number of tasks that each field is cut into."""
    return max(min(len(ids) // (fields * _TASK_IDS), bags), 1)


class _Probe(NamedTuple):
    cells: ndarray
    ids: ndarray
    offsets: ndarray
    positions: ndarray
    bags: int
    pieces: int


@spread
def _probe_pieces(job: _Probe, number: int) -> None:
    field, piece = divmod(number, job.pieces)
    start = first_id(job.offsets, field * job.bags + job.bags * piece // job.pieces)
    stop = first_id(job.offsets, field * job.bags + job.bags * (piece + 1) // job.pieces)
    table = head_address(job.cells[field])
    absent = probe(head_at(table), job.ids[start:stop], job.positions[start:stop])
    atomic_add(table + HITS, stop - start - absent)
    atomic_add(table + MISSES, absent)


@kernel
def plan(
    team: ndarray,
    cells: ndarray,
    ids: ndarray,
    offsets: ndarray,
    bags: int,
    positions: ndarray,
    epochs: ndarray,
) -> None:
    """Set each id's position, or -1, and each table's epoch."""
    for field in range(len(cells)):
        epochs[field] = head_in(cells[field]).epoch
    job = _Probe(cells, ids, offsets, positions, bags, _pieces(ids, len(cells), bags))
    _probe_pieces(team, job, len(cells) * job.pieces, len(ids) * PROBE_WORK)


class _Gather(NamedTuple):
    cells: ndarray
    gatherers: ndarray
    columns: ndarray
    ids: ndarray
    offsets: ndarray
    factors: ndarray
    positions: ndarray
    out: ndarray
    pieces: int
    training: bool


@spread
def _gather_pieces(job: _Gather, number: int) -> None:
    field, piece = divmod(number, job.pieces)
    bags = len(job.out)
    start, stop = bags * piece // job.pieces, bags * (piece + 1) // job.pieces
    table = head_address(job.cells[field])
    bag = field * bags + start
    first = first_id(job.offsets, bag)
    arguments = (
        table,
        address(job.ids) + 8 * first,
        address(job.positions) + 4 * first,
        address(job.factors) + 4 * first if len(job.factors) else 0,
        address(job.offsets) + 8 * bag if len(job.offsets) else 0,
        stop - start,
        address(job.out) + 4 * (start * job.out.shape[1] + job.columns[field]),
        4 * job.out.shape[1],
        job.training,
        4 * job.out.size >= _STREAM_BYTES,
    )
    call(head_at(table).gather_caught_up or job.gatherers[field], arguments)


@kernel
def gather(
    team: ndarray,
    cells: ndarray,
    epochs: ndarray,
    gatherers: ndarray,
    columns: ndarray,
    ids: ndarray,
    offsets: ndarray,
    factors: ndarray,
    positions: ndarray,
    out: ndarray,
    training: bool,
) -> bool:
    """Write each bag's sum to float32 ``out[bag]``, from its field's column on.

    Position -1 reads as the id's first value in ``training``, and otherwise as zeros. Returns
    False, having done nothing, if a table has changed since the plan.
    """
    for field in range(len(cells)):
        if epochs[field] != head_in(cells[field]).epoch:
            return False
    pieces = _pieces(ids, len(cells), len(out))
    job = _Gather(
        cells, gatherers, columns, ids, offsets, factors, positions, out, pieces, training
    )
    work = out.size + len(ids) * out.shape[1] // len(cells)
    _gather_pieces(team, job, len(cells) * pieces, work)
    return True


@inline
def _put(target: int, left: int, value: v.Vector, add: bool) -> None:
    v.store(target, left, value + v.load(target, left) if add else value)


@inline
def _deliver(target: int, left: int, value: v.Vector, add: bool, streaming: bool) -> None:
    if streaming:
        v.stream(target, value)
    else:
        _put(target, left, value, add)


@inline
def _put_absent(table: int, key: int, factor: float, target: int, add: bool, train: bool) -> None:
    head = head_at(table)
    a = np.float32(head.first_a)
    b = np.float32(head.first_b)
    dim = head.dim
    hashed = row_key(head.seed, key)
    kept = from_origin(head.history).keep if head.history else 1.0
    for j in range(0, dim, v.LANES):
        value = first_values(head.first_kind, a, b, hashed, j) if train else v.splat(0.0)
        value = v.nearest(value) if head.half else value
        _put(target + 4 * j, dim - j, value * kept * factor, add)


def _gather_rows(
    table: int,
    ids_at: int,
    positions_at: int,
    factors_at: int,
    offsets_at: int,
    bags: int,
    out: int,
    out_stride: int,
    training: int,
    large: int,
) -> int:
    head = head_at(table)
    offsets = int64s(offsets_at, bags + 1)
    chunks = head.chunks
    shift = head.shift
    stride = head.stride
    dim = WIDTH or head.dim
    count = np.uint64(offsets[bags] - offsets[0] if offsets_at else bags)
    ids = int64s(ids_at, count)
    positions = int32s(positions_at, count)
    factors = float32s(factors_at, count)
    history = head.history
    marks = head.marks
    marks_stride = head.row_state_stride
    form = form_of(history) if CATCHES_UP else 0
    needed = floats_of_row(dim, HALF) + dim * form
    ahead = np.uint64(rows_ahead(needed, 160))
    one = np.uint64(1)
    streaming = large and not offsets_at and (out | out_stride | 4 * dim) % 64 == 0
    for position in positions[:ahead]:
        if position >= 0:
            prefetch_floats(record_at(chunks, shift, stride, position), needed)
    i = np.uint64(0)
    for bag in range(bags):
        target = out + bag * out_stride
        start = i
        stop = np.uint64(offsets[bag + 1] - offsets[0]) if offsets_at else i + one
        if not streaming and out_stride > 4 * dim:  # The processor does not foresee long strides.
            prefetch_floats(target + 16 * out_stride, dim)
        if start == stop:
            for j in range(0, dim, v.LANES):
                v.store(target + 4 * j, dim - j, v.splat(0.0))
        while i < stop:
            if i + ahead < count and positions[i + ahead] >= 0:
                prefetch_floats(record_at(chunks, shift, stride, positions[i + ahead]), needed)
                if CATCHES_UP:
                    prefetch(marks + marks_stride * positions[i + ahead] + 4 * STAMP)
            factor = factors[i] if factors_at else np.float32(1.0)
            if positions[i] < 0:
                _put_absent(table, ids[i], factor, target, i > start, training != 0)
                i += one
                continue
            source = record_at(chunks, shift, stride, positions[i])
            add = i > start
            stamp = load32(marks + marks_stride * positions[i] + 4 * STAMP) if CATCHES_UP else 0
            if CATCHES_UP and age_of(history, stamp):
                span = over(history, age_of(history, stamp))
                curve = curve_of(span)
                for j in range(0, dim, v.LANES):
                    value = weights_after(span, curve, form, source, dim, j, HALF) * factor
                    _deliver(target + 4 * j, dim - j, value, add, streaming)
            else:
                for j in range(0, dim, v.LANES):
                    value = load_row(source, dim, j, HALF) * factor
                    _deliver(target + 4 * j, dim - j, value, add, streaming)
            i += one
    if streaming:
        v.fence()
    return 0


@functools.cache
def gatherer(width: int, half: bool, catches_up: bool = False) -> int:
    """Compile the function that gathers rows of one width, or of any if that is 0."""
    return native(_gather_rows, WIDTH=width, HALF=half, CATCHES_UP=catches_up)
