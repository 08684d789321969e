"""Merging repeated ids, summing their gradients, and norms."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from . import vector as v
from .jit import inline, kernel
from .rows import add_to, cell_at, prefetch_floats, rows_ahead, width_of

AHEAD = 32
_NORM_RUN = 2048  # Floats summed in float32 lanes before they move to a float64 total.


@kernel
def group(
    ids: ndarray, salt: int, scratch: ndarray, distinct: ndarray, inverse: ndarray, starts: ndarray
) -> np.int64:
    """List the distinct ids in order of first appearance, and count them.

    ``inverse[i]`` is where ``ids[i]`` is in that list, and ``starts[u + 1]`` is how many positions
    belong to the ids before ``u``. ``scratch``'s size is a power of two above ``len(ids)``.
    """
    size, mask = np.uint64(len(ids)), np.uint64(len(scratch) - 1)
    for at in range(len(scratch)):
        scratch[at] = -1
    for i in range(size):
        x = np.uint64(ids[i] ^ salt) * np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
        inverse[i] = (x >> np.uint64(32)) & mask
    # Each id's first position. A new id finds its own, so it takes the same branch as a repeat.
    for i in range(size):
        if i + np.uint64(AHEAD) < size:
            v.prefetch(np.int64(scratch.ctypes.data) + 4 * inverse[i + np.uint64(AHEAD)])
        place = np.uint64(inverse[i])
        while True:
            held = np.int64(scratch[place])
            first = np.uint64(held + ((held >> 63) & np.int64(i + np.uint64(1))))
            if ids[first] == ids[i]:
                break
            place = (place + np.uint64(1)) & mask
        scratch[place] = inverse[i] = first
    count = np.uint64(0)
    for i in range(size):
        first = np.uint64(inverse[i])
        distinct[count], inverse[i], starts[count + np.uint64(1)] = ids[i], count, 0
        inverse[i] = u = inverse[first]
        starts[np.uint64(u + 1)] += 1
        count += np.uint64(first == i)
    before = 0
    starts[0] = 0
    for k in range(1, np.int64(count) + 1):
        before, starts[k] = before + starts[k], before
    return np.int64(count)


@kernel
def sort_positions(
    inverse: ndarray,
    starts: ndarray,
    offsets: ndarray,
    factors: ndarray,
    sources: ndarray,
    sorted_factors: ndarray,
) -> None:
    """After `group`, list each distinct id's bags in ``sources[starts[u]:starts[u + 1]]``."""
    bags = len(offsets) > 0
    for bag in range(len(offsets) - 1 if bags else len(inverse)):
        begin, finish = (offsets[bag], offsets[bag + 1]) if bags else (bag, bag + 1)
        for i in range(begin, finish):
            u = np.uint64(inverse[i] + 1)
            at = np.uint64(starts[u])
            starts[u] += 1
            sources[at] = bag
            if len(factors):
                sorted_factors[at] = factors[i]


@inline
def _squares(address: int, count: int) -> float:
    result = 0.0
    for run in range(0, count, _NORM_RUN):
        lanes = v.splat(0.0)
        for j in range(run, min(run + _NORM_RUN, count), v.LANES):
            value = v.load(address + 4 * j, count - j)
            lanes = lanes + value * value
        result += v.total(lanes)
    return result


@kernel
def sum_rows(
    tag: tuple[bool, ...],
    grads: ndarray,
    column: int,
    starts: ndarray,
    sources: ndarray,
    factors: ndarray,
    out: ndarray,
    start: int,
    stop: int,
) -> float:
    """Sum each distinct id's rows of ``grads`` into ``out``, in the order of their positions.

    Returns the sum of the squares of ``out[start:stop]``, which may have overflowed.
    """
    dim = width_of(tag, out.shape[1])
    ahead = np.uint64(max(rows_ahead(dim), AHEAD))
    end = np.uint64(starts[stop])
    result = 0.0
    lanes = v.splat(0.0)
    for u in range(start, stop):
        target = cell_at(out, u, 0, dim)
        begin = np.uint64(starts[np.uint64(u)])
        for i in range(begin, np.uint64(starts[np.uint64(u + 1)])):
            if i + ahead < end:
                prefetch_floats(cell_at(grads, sources[i + ahead], column, dim), dim)
            source = cell_at(grads, sources[i], column, dim)
            factor = factors[i] if len(factors) else np.float32(1.0)
            for j in range(0, dim, v.LANES):
                add_to(target, j, dim, v.load(source + 4 * j, dim - j) * factor, i > begin)
        for j in range(0, dim, v.LANES):
            value = v.load(target + 4 * j, dim - j)
            lanes = lanes + value * value
        if u % 16 == 15:
            result += v.total(lanes)
            lanes = v.splat(0.0)
    return result + v.total(lanes)


@kernel
def squares(values: ndarray) -> float:
    """The sum of the squares of a contiguous float32 vector, which may have overflowed."""
    return _squares(np.int64(values.ctypes.data), len(values))


@kernel
def exact_squares(values: ndarray) -> float:
    """The same in float64, where no float32 overflows or underflows."""
    result = 0.0
    for i in range(len(values)):
        result += np.float64(values[i]) * np.float64(values[i])
    return result
