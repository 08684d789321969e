"""L2 norms, with one result on any number of threads."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.jit import inline, kernel
from gradpipe.kernels.runtime.machine import float32s
from gradpipe.kernels.runtime.parallel import piece_of, spread

from .runtime import vector as v

TASK_FLOATS = 2**17
_RUN = 2048  # Floats summed in float32 lanes before they move to a float64 total.


@inline
def squares(start: int, count: int) -> float:
    """Return the sum of the squares of floats. It is finite exactly if every one of them is."""
    result = 0.0
    for run in range(0, count, _RUN):
        even = odd = v.splat(0.0)
        for j in range(run, min(run + _RUN, count), v.LANES):
            value = v.load(start + 4 * j, count - j)
            even, odd = odd, even + value * value
        result += v.total(even + odd)
    if not 1e-24 < result < math.inf:  # float32 squares may have overflowed or underflowed.
        result = 0.0
        for number in float32s(start, count):
            result += np.float64(number) * np.float64(number)
    return result


class _Norms(NamedTuple):
    vectors: ndarray
    firsts: ndarray
    parts: ndarray


@spread
def _square_pieces(job: _Norms, number: int) -> None:
    vector, piece = piece_of(job.firsts, number)
    start = piece * TASK_FLOATS
    count = min(job.vectors[vector, 1] - start, TASK_FLOATS)
    job.parts[number] = squares(job.vectors[vector, 0] + 4 * start, count)


@kernel
def norms(team: ndarray, vectors: ndarray, firsts: ndarray, parts: ndarray, out: ndarray) -> None:
    """Write the L2 norm of each float32 vector to ``out``.

    ``vectors`` has each one's address and length, and ``firsts`` the number of its first task.
    """
    work = 0
    for vector in range(len(out)):
        work += vectors[vector, 1]
    _square_pieces(team, _Norms(vectors, firsts, parts), len(parts), work // 4)
    for vector in range(len(out)):
        total = 0.0
        for part in range(firsts[vector], firsts[vector + 1]):
            total += parts[part]
        out[vector] = math.sqrt(total)
