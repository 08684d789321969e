"""Merging repeated ids and summing their gradients, with one result on any number of threads."""

from __future__ import annotations

import itertools
import math
import secrets
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ..kernels import memory
from ..kernels import merge as kernels
from ..kernels.rows import width_tag
from ..kernels.threads import Pool

NO_OFFSETS = np.empty(0, np.int64)
NO_FACTORS = np.empty(0, np.float32)

_SALT = secrets.randbits(63)
_BLOCK = 2**19  # Floats in a task. Partial sums are per task, so this cannot follow the threads.


class RowGradient(NamedTuple):
    """Distinct ids, their summed gradients, and the L2 norm of those."""

    ids: ndarray
    values: ndarray
    norm: float


class Grouping:
    """The distinct ids of a batch, in order of first appearance, and where each occurs."""

    def __init__(
        self,
        ids: ndarray,
        offsets: ndarray = NO_OFFSETS,
        factors: ndarray = NO_FACTORS,
        kernel: Callable[..., int] | None = None,
    ) -> None:
        """``offsets`` and ``factors`` say which bag each position is in, and with what weight.

        ``kernel`` may do the work along with its own: it fills the arrays, and counts the ids.
        """
        count = len(ids)
        if count >= 2**30:
            raise ValueError(f"A batch has {count:,} ids; the most is 2**30 - 1. Split it.")
        size = 1 << (3 * count // 2).bit_length()
        distinct = memory.empty((count,), np.int64)
        space = memory.empty((size + 3 * count + 1,), np.int32)
        self.inverse = space[size : size + count]
        self._sources = space[size + count : size + 2 * count]
        self._starts = space[size + 2 * count :]
        self._factors = np.empty_like(factors) if len(factors) else factors
        scratch, routes = space[:size], (self._sources, self._factors)
        if kernel is not None:
            found = kernel(distinct, scratch, self.inverse, self._starts, *routes)
        else:
            found = kernels.group(ids, _SALT, scratch, distinct, self.inverse, self._starts)
            kernels.sort_positions(self.inverse, self._starts, offsets, factors, *routes)
        self.ids = distinct[:found]

    def sum(self, grads: ndarray, column: int, dim: int, pool: Pool) -> RowGradient:
        """Sum ``grads[:, column:column + dim]``, float32 with a row for each bag, by id."""
        count = len(self.ids)
        values = memory.empty((count, dim))
        routes = self._starts, self._sources, self._factors
        task = partial(kernels.sum_rows, width_tag(dim), grads, column, *routes, values)
        work = len(self.inverse) * dim
        if work <= _BLOCK:
            squares = task(0, count)
        else:
            marks = np.arange(0, len(self.inverse), max(_BLOCK // dim, 1), dtype=np.int32)
            bounds = [*np.searchsorted(self._starts[:count], marks).tolist(), count]
            squares = sum(pool.run([partial(task, *s) for s in itertools.pairwise(bounds)], work))
        return RowGradient(self.ids, values, _root(squares, values))


def merge(ids: ndarray, values: ndarray, pool: Pool) -> RowGradient:
    """Sum the rows of ``values`` (``[len(ids), width]``) that have the same id."""
    if values.ndim != 2 or ids.shape != values.shape[:1]:
        raise ValueError(
            f"A sparse gradient has ids of shape {ids.shape} and values of shape {values.shape}. "
            "It needs one row for each id."
        )
    values = np.ascontiguousarray(values, np.float32)
    grouping = Grouping(np.ascontiguousarray(ids, np.int64))
    return grouping.sum(values, 0, values.shape[1], pool)


def _root(squares: float, values: ndarray) -> float:
    if not 1e-24 < squares < math.inf:  # float32 squares may have overflowed or underflowed.
        squares = kernels.exact_squares(values.reshape(-1))
    return math.sqrt(squares)


def norms(arrays: list[ndarray], pool: Pool) -> list[float]:
    """The L2 norm of each contiguous float32 vector. It is finite exactly if every element is."""
    size = 4 * _BLOCK
    parts = [(i, a[at : at + size]) for i, a in enumerate(arrays) for at in range(0, len(a), size)]
    tasks = [partial(kernels.squares, part) for _, part in parts]
    totals = [0.0] * len(arrays)
    for (i, _), squares in zip(parts, pool.run(tasks, sum(map(len, arrays)) // 2), strict=True):
        totals[i] += squares
    return [_root(squares, array) for squares, array in zip(totals, arrays, strict=True)]
