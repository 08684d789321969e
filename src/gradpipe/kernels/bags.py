"""Shaping a batch's bags: taking ids out, giving each its share, and putting default rows in."""

from __future__ import annotations

import math

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.jit import kernel

from .lookup import first_id

COMBINERS = "sum", "mean", "sqrtn"
_SUM, _MEAN, _SQRTN = range(3)


@kernel
def compact(ids: ndarray, kept: ndarray, offsets: ndarray, new_offsets: ndarray) -> int:
    """Move the ``kept`` ids to the front, set where each bag now starts, and count them."""
    count = np.uint64(0)
    for bag in range(len(new_offsets) - 1):
        new_offsets[bag] = count
        for i in range(np.uint64(first_id(offsets, bag)), np.uint64(first_id(offsets, bag + 1))):
            ids[count] = ids[i]
            count += np.uint64(kept[i])
    new_offsets[-1] = count
    return int(count)


@kernel
def weigh(offsets: ndarray, bags: int, combiners: ndarray, factors: ndarray) -> None:
    """Divide each id's weight in ``factors`` by its bag's divisor. One of 0 gives zeros."""
    for field, combiner in enumerate(combiners):
        for bag in range(field * bags, (field + (combiner != _SUM)) * bags):
            weights = factors[first_id(offsets, bag) : first_id(offsets, bag + 1)]
            total = 0.0
            for weight in weights:
                total += weight if combiner == _MEAN else weight * weight
            divisor = total if combiner == _MEAN else math.sqrt(total)
            share = np.float32(1 / divisor if divisor != 0 else 0)
            for i in range(len(weights)):
                weights[i] *= share


@kernel
def put_defaults(
    sums: ndarray, columns: ndarray, fields: ndarray, unmatched: ndarray, defaults: ndarray
) -> None:
    """Put default rows in ``[bags, columns[-1]]`` sums, where ``[fields, bags]`` are ``unmatched``.

    ``defaults`` has the rows of the chosen ``fields``, one after another.
    """
    first = 0
    for field in fields:
        dim = columns[field + 1] - columns[field]
        for bag in range(len(sums)):
            for j in range(dim if unmatched[field, bag] else 0):
                sums[bag, columns[field] + j] = defaults[first + j]
        first += dim


@kernel
def take_defaults(
    grads: ndarray, columns: ndarray, fields: ndarray, unmatched: ndarray, totals: ndarray
) -> None:
    """Move the gradients of what `put_defaults` has replaced to the default rows' ``totals``."""
    first = 0
    for field in fields:
        dim = columns[field + 1] - columns[field]
        for bag in range(len(grads)):
            for j in range(dim if unmatched[field, bag] else 0):
                totals[first + j] += grads[bag, columns[field] + j]
                grads[bag, columns[field] + j] = 0
        first += dim
