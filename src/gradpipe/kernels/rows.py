"""Finding, creating and copying records: a row, and the optimizer's state for it."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.jit import CHECKED, inline, kernel, view
from gradpipe.kernels.runtime.machine import address, float32s, int64s, prefetch, uint32s

from .head import Head, head_at
from .index import mix
from .runtime import vector as v

CONSTANT, UNIFORM, NORMAL, TRUNCATED = range(4)
USED, CHANGED, STAMP = 0, 1, 2  # A row's marks. Only a table that catches up has the last.
STEPPING, CATCHING_UP, AT_REST = 1, 2, 3  # Occasions for rounding a row.
AHEAD = 12
_MANY = 2**31


@inline
def record_at(chunks: int, shift: int, stride: int, position: int) -> int:
    if CHECKED and position < 0:
        raise IndexError("negative position")
    chunk = int64s(chunks, _MANY)[np.uint64(position >> shift)]
    return chunk + (position & ((1 << shift) - 1)) * stride


@inline
def record_of(head: Head, position: int) -> int:
    if CHECKED and position >= head.extent:
        raise IndexError("position out of bounds")
    return record_at(head.chunks, head.shift, head.stride, position)


@inline
def marks_address(head: Head, position: int) -> int:
    return head.marks + head.row_state_stride * position


@view
def marks_of(head: Head, position: int) -> ndarray:
    return uint32s(marks_address(head, position), 3 if head.history else 2)


@inline
def last_used(head: Head, position: int) -> np.int64:
    """Return the last update that touched a row, which must be under 2**32 updates ago."""
    return head.clock - ((head.clock - np.int64(marks_of(head, position)[USED])) & 0xFFFFFFFF)


@inline
def prefetch_floats(start: int, count: int) -> None:
    for j in range(0, count, v.LANES):
        prefetch(start + 4 * j)
    if count % v.LANES or start & 63:
        prefetch(start + 4 * count - 1)


@inline
def rows_ahead(floats: int, lines: int) -> int:
    """Return how many rows ahead to prefetch, to have that many cache lines on their way."""
    return max(lines // ((floats + v.LANES - 1) // v.LANES), 4)


@inline
def copy_floats(source: int, target: int, count: int) -> None:
    for j in range(0, count, v.LANES):
        v.store(target + 4 * j, count - j, v.load(source + 4 * j, count - j))


@inline
def floats_of_row(dim: int, half: bool) -> int:
    """Return the room that a row takes, in units of four bytes."""
    return (dim + 1) // 2 if half else dim


@inline
def load_row(record: int, dim: int, j: int, half: bool) -> v.Vector:
    """Return a row's values from column ``j`` on."""
    return v.load_half(record + 2 * j, dim - j) if half else v.load(record + 4 * j, dim - j)


@inline
def set_row(record: int, dim: int, j: int, half: bool, value: v.Vector) -> None:
    if half:
        v.store_half(record + 2 * j, dim - j, v.nearest(value))
    else:
        v.store(record + 4 * j, dim - j, value)


@inline
def update_row(record: int, dim: int, j: int, half: bool, value: v.Vector, key: int) -> None:
    """Store a row's new values. bfloat16 is rounded at random, so that small steps add up."""
    if half:
        v.store_half(record + 2 * j, dim - j, v.at_random(value, key, j))
    else:
        v.store(record + 4 * j, dim - j, value)


@inline
def moment_of(head: Head, occasion: int) -> int:
    """Return the seed that all roundings of one update start from."""
    return row_key(head.seed, mix(4 * head.clock + occasion))


@inline
def rounding_key(moment: int, key: int) -> np.int64:
    """Return the key that rounds one id's row. One product will do, since the seed is mixed."""
    return np.int64(np.uint64(moment ^ key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32))


@inline
def first_values(kind: int, a: float, b: float, key: int, column: int) -> v.Vector:
    """16 first values of the row whose `row_key` is ``key``: ``a + b * noise``.

    Saved tables rely on these staying the same. The normal quantile is the rational approximation
    26.2.23 of Abramowitz and Stegun, good to 5e-4.
    """
    if kind == CONSTANT:
        return v.splat(a)
    noise = v.uniform(key, column)
    if kind >= NORMAL:
        tail = v.copysign(noise, v.splat(1.0)) * 0.5
        if kind == TRUNCATED:  # A little over the share beyond two deviations, for the error.
            tail = 0.0228 + tail * 0.9544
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


@inline
def write_first_row(head: Head, key: int, target: int) -> None:
    kind = head.first_kind
    a = np.float32(head.first_a)
    b = np.float32(head.first_b)
    dim = head.dim
    hashed = row_key(head.seed, key)
    for j in range(0, dim, v.LANES):
        set_row(target, dim, j, head.half, first_values(kind, a, b, hashed, j))


@inline
def write_fresh_state(head: Head, position: int) -> None:
    copy_floats(head.fresh_state, record_of(head, position) + head.state_1, head.element_floats)
    row_state = float32s(head.row_state + head.row_state_stride * position, head.row_floats)
    for j, value in enumerate(float32s(head.fresh_state + 4 * head.element_floats, len(row_state))):
        row_state[j] = value


@kernel
def first_rows(table: int, hashes: ndarray, rows: ndarray) -> None:
    """Fill float32 ``[len(hashes), dim]``."""
    for i in range(len(hashes)):
        write_first_row(head_at(table), hashes[i], address(rows[i]))


@kernel
def rounding_keys(table: int, handles: ndarray, keys: ndarray) -> None:
    """Fill int32 ``keys`` with those by which the coming update rounds these ids' rows."""
    moment = moment_of(head_at(table), STEPPING)
    for i in range(len(handles)):
        keys[i] = rounding_key(moment, handles[i])


@kernel
def round_rows(rows: ndarray, keys: ndarray) -> None:
    """Round float32 rows to bfloat16's values: at random by ``keys``, or without to the nearest."""
    dim = rows.shape[1]
    for i in range(len(rows)):
        for j in range(0, dim, v.LANES):
            at = address(rows[i]) + 4 * j
            value = v.load(at, dim - j)
            v.store(at, dim - j, v.at_random(value, keys[i], j) if len(keys) else v.nearest(value))


@kernel
def locate(firsts: ndarray, shift: int, positions: ndarray, places: ndarray) -> None:
    """Number records as their pages' ``firsts`` do. Position -1 stays -1."""
    for i, position in enumerate(positions):
        places[i] = record_at(address(firsts), shift, 1, position) if position >= 0 else -1


@kernel
def copy(
    layout: ndarray,
    positions: ndarray,
    column: int,
    matrix: int,
    step: int,
    width: int,
    half: bool,
    write: bool,
) -> None:
    """Copy ``width`` values of records, from ``column`` on, to float32, or back with ``write``.

    ``layout`` has the ``chunks``, ``shift`` and ``stride`` of a head. The matrix's rows are
    ``step`` bytes apart. Position -1 is passed over.
    """
    chunks = layout[0]
    shift = layout[1]
    stride = layout[2]
    floats = floats_of_row(width, half)
    if CHECKED and 4 * (column + floats) > stride:
        raise IndexError("columns out of bounds")
    for i in range(len(positions)):
        if i + AHEAD < len(positions) and positions[i + AHEAD] >= 0:
            prefetch_floats(
                record_at(chunks, shift, stride, positions[i + AHEAD]) + 4 * column, floats
            )
        if positions[i] >= 0:
            record = record_at(chunks, shift, stride, positions[i]) + 4 * column
            row = matrix + step * i
            for j in range(0, width, v.LANES):
                if write:
                    set_row(record, width, j, half, v.load(row + 4 * j, width - j))
                else:
                    v.store(row + 4 * j, width - j, load_row(record, width, j, half))
