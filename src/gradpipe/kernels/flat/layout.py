"""Finding a task's rows."""

from __future__ import annotations

from typing import NamedTuple

from numpy import ndarray

from gradpipe.kernels.runtime.jit import inline
from gradpipe.kernels.runtime.parallel import piece_of

TASK_IDS = 1024


class Stretch(NamedTuple):
    """The ids up to ``stop``, which are of one field. ``first_float`` is the first one's."""

    field: int
    stop: int
    first_float: int


@inline
def task_count(starts: ndarray) -> int:
    return (starts[0, -1] + TASK_IDS - 1) // TASK_IDS


@inline
def ids_of_task(starts: ndarray, number: int) -> tuple[int, int]:
    return number * TASK_IDS, min((number + 1) * TASK_IDS, starts[0, -1])


@inline
def stretch_from(starts: ndarray, dims: ndarray, start: int, stop: int) -> Stretch:
    """Give those of the ids from ``start`` to ``stop`` that are of the first one's field."""
    field, skipped = piece_of(starts[0], start)
    return Stretch(field, min(stop, starts[0, field + 1]), starts[1, field] + skipped * dims[field])
