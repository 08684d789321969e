"""Finding, filling and copying rows.

A row and its optimizer state form a *record*. Records are stored in chunks: ``chunks`` holds each
chunk's address, and ``layout`` is int64 ``[shift, stride, dim]``: a chunk has ``2**shift`` records
of ``stride`` bytes. ``first`` is float32 ``[kind, a, b]``, the distribution of first values.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray

from . import vector as v
from .index import mix
from .jit import CHECKED, inline, kernel

CONSTANT, UNIFORM, NORMAL = 0, 1, 2
AHEAD = 12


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
    for line in range(address & -64, address + 4 * count, 64):
        v.prefetch(line)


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
    shift, stride, dim = layout[0], layout[1], layout[2]
    kind, a, b = first[0], first[1], first[2]
    bags = len(offsets) > 0
    end = offsets[stop] if bags else stop
    for bag in range(start, stop):
        target = cell_at(out, bag, column, dim)
        begin, finish = (offsets[bag], offsets[bag + 1]) if bags else (bag, bag + 1)
        if begin == finish:
            for j in range(0, dim, v.LANES):
                v.store(target + 4 * j, dim - j, v.splat(0.0))
        for i in range(begin, finish):
            if i + 2 * AHEAD < end and slots[i + 2 * AHEAD] >= 0:
                prefetch_floats(record_at(chunks, shift, stride, slots[i + 2 * AHEAD]), dim)
            factor = factors[i] if len(factors) else np.float32(1.0)
            present = slots[i] >= 0
            source = (
                record_at(chunks, shift, stride, slots[i]) if present else row_key(seed, ids[i])
            )
            for j in range(0, dim, v.LANES):
                if present:
                    value = v.load(source + 4 * j, dim - j) * factor
                else:
                    value = first_values(kind, a, b, source, j) * factor
                if i > begin:
                    value = value + v.load(target + 4 * j, dim - j)
                v.store(target + 4 * j, dim - j, value)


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
