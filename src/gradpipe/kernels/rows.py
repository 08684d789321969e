"""Finding, filling and copying rows.

A row and its optimizer state form a *record*. Records are stored in chunks: ``chunks`` holds each
chunk's address, and ``layout`` is int64 ``[shift, stride, dim]``: a chunk has ``2**shift`` records
of ``stride`` bytes. ``first`` is float32 ``[kind, a, b]``, the distribution of first values.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy import ndarray

from . import vector as v
from .index import mix
from .jit import CHECKED, inline, kernel

CONSTANT, UNIFORM, NORMAL = 0, 1, 2
AHEAD = 12
STREAM_BYTES = 16 << 20  # An output this large would only push the hot rows out of the cache.


@functools.cache
def width_tag(dim: int) -> tuple[bool, ...]:
    """An argument whose type tells the compiler a common width, so that it unrolls the loops."""
    return (True,) * (dim // 8 if dim in (8, 16, 32, 64, 128) else 0)


@inline
def width_of(tag: tuple[bool, ...], dim: int) -> int:
    if CHECKED and len(tag) and 8 * len(tag) != dim:
        raise IndexError("wrong width")
    return 8 * len(tag) if len(tag) else dim


@inline
def record_at(chunks: ndarray, shift: int, stride: int, slot: int) -> int:
    if CHECKED and slot < 0:
        raise IndexError("negative slot")
    return chunks[np.uint64(slot >> shift)] + (slot & ((1 << shift) - 1)) * stride


@inline
def cell_at(matrix: ndarray, row: int, column: int, width: int) -> np.int64:
    """The address of ``matrix[row, column:column + width]``."""
    if CHECKED and not (0 <= row < matrix.shape[0] and 0 <= column <= matrix.shape[1] - width):
        raise IndexError("cell out of bounds")
    return np.int64(matrix.ctypes.data) + 4 * (row * matrix.shape[1] + column)


@inline
def prefetch_floats(address: int, count: int) -> None:
    for j in range(0, count, v.LANES):
        v.prefetch(address + 4 * j)
    if address & 63:
        v.prefetch(address + 4 * count - 1)


@inline
def rows_ahead(floats: int) -> int:
    """How early to prefetch rows of this width: memory is busy with about 96 lines on their way."""
    return max(96 // ((floats + v.LANES - 1) // v.LANES), AHEAD)


@inline
def add_to(row: int, column: int, dim: int, value: Any, started: bool) -> None:
    """Add to a sum in memory, or start it."""
    if started:
        value = value + v.load(row + 4 * column, dim - column)
    v.store(row + 4 * column, dim - column, value)


@inline
def first_values(kind: float, a: float, b: float, key: int, column: int) -> Any:
    """16 first values of the row whose `row_key` is ``key``: ``a + b * noise``.

    Saved tables rely on these staying the same. The normal quantile is the rational approximation
    26.2.23 of Abramowitz and Stegun, good to 5e-4.
    """
    if kind == CONSTANT:
        return v.splat(a)
    noise = v.uniform(key, column)
    if kind == NORMAL:
        tail = v.copysign(noise, v.splat(1.0)) * 0.5
        m = v.mantissa(tail)
        s = (m - 1.0) / (m + 1.0)
        q = s * s
        log = v.exponent(tail) * 0.6931472 + s * (2.0 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7))))
        t = v.sqrt(log * -2.0)
        above = 2.515517 + t * (0.802853 + t * 0.010328)
        below = 1.0 + t * (1.432788 + t * (0.189269 + t * 0.001308))
        noise = v.copysign(t - above / below, noise)
    return a + noise * b


@inline
def row_key(seed: int, key: int) -> int:
    return mix(mix(seed + 0x1F83D9ABFB41BD6B) ^ key)


@kernel
def pool(
    tag: tuple[bool, ...],
    chunks: ndarray,
    layout: ndarray,
    slots: ndarray,
    ids: ndarray,
    first: ndarray,
    seed: int,
    offsets: ndarray,
    factors: ndarray,
    out: ndarray,
    column: int,
    start: int,
    stop: int,
) -> None:
    """Write the sum of each bag's rows to ``out[start:stop, column:column + dim]``.

    Bag ``b`` is positions ``offsets[b]`` to ``offsets[b + 1]``; with no offsets, position ``b``.
    ``factors`` weighs the positions, if it is not empty. Slot -1 reads as the id's first value.
    """
    shift, stride, dim = layout[0], layout[1], width_of(tag, layout[2])
    kind, a, b = first[0], first[1], first[2]
    bags, ahead = len(offsets) > 0, np.uint64(3 * rows_ahead(2 * dim))
    end = np.uint64(offsets[stop] if bags else stop)
    aligned = (cell_at(out, 0, column, dim) if len(out) else 0) % 64 == dim % v.LANES == 0
    streaming = aligned and not bags and 4 * out.size >= STREAM_BYTES
    for bag in range(start, stop):
        target = cell_at(out, bag, column, dim)
        begin, finish = np.uint64(bag), np.uint64(bag + 1)
        if bags:
            begin, finish = np.uint64(offsets[begin]), np.uint64(offsets[finish])
        if begin == finish:
            for j in range(0, dim, v.LANES):
                v.store(target + 4 * j, dim - j, v.splat(0.0))
        for i in range(begin, finish):
            if i + ahead < end and slots[i + ahead] >= 0:
                prefetch_floats(record_at(chunks, shift, stride, slots[i + ahead]), dim)
            factor = factors[i] if len(factors) else np.float32(1.0)
            if slots[i] < 0:
                key = row_key(seed, ids[i])
                for j in range(0, dim, v.LANES):
                    add_to(target, j, dim, first_values(kind, a, b, key, j) * factor, i > begin)
                continue
            source = record_at(chunks, shift, stride, slots[i])
            for j in range(0, dim, v.LANES):
                value = v.load(source + 4 * j, dim - j) * factor
                if streaming:
                    v.stream(target + 4 * j, value)
                else:
                    add_to(target, j, dim, value, i > begin)
    if streaming:
        v.fence()


@kernel
def create(
    chunks: ndarray,
    layout: ndarray,
    slots: ndarray,
    ids: ndarray,
    first: ndarray,
    seed: int,
    state: ndarray,
    start: int,
    stop: int,
) -> None:
    """Give new records their first value, and ``state`` (float32 ``[1, width]``) after it."""
    shift, stride, dim = layout[0], layout[1], layout[2]
    width = state.shape[1]
    fresh = cell_at(state, 0, 0, width)
    for i in range(start, stop):
        if i + AHEAD < stop:
            prefetch_floats(record_at(chunks, shift, stride, slots[i + AHEAD]), dim + width)
        record = record_at(chunks, shift, stride, slots[i])
        key = row_key(seed, ids[i])
        for j in range(0, dim, v.LANES):
            v.store(record + 4 * j, dim - j, first_values(first[0], first[1], first[2], key, j))
        for j in range(0, width, v.LANES):
            v.store(record + 4 * (dim + j), width - j, v.load(fresh + 4 * j, width - j))


@kernel
def copy(
    chunks: ndarray, layout: ndarray, slots: ndarray, column: int, matrix: ndarray, write: bool
) -> None:
    """Copy records' floats from ``column`` on to ``matrix``, or back with ``write``.

    Slot -1 is passed over.
    """
    shift, stride = layout[0], layout[1]
    width = matrix.shape[1]
    if CHECKED and 4 * (column + width) > stride:
        raise IndexError("columns out of bounds")
    for i in range(len(slots)):
        if i + AHEAD < len(slots) and slots[i + AHEAD] >= 0:
            prefetch_floats(record_at(chunks, shift, stride, slots[i + AHEAD]) + 4 * column, width)
        if slots[i] >= 0:
            record = record_at(chunks, shift, stride, slots[i]) + 4 * column
            row = cell_at(matrix, i, 0, width)
            source, target = (row, record) if write else (record, row)
            for j in range(0, width, v.LANES):
                v.store(target + 4 * j, width - j, v.load(source + 4 * j, width - j))
