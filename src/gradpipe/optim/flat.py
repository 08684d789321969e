"""Arithmetic on the gradients of many fields at once, on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.ids.batch import MAX_IDS, NO_FACTORS
from gradpipe.ids.keys import NO_POSITIONS
from gradpipe.kernels import merge as merge_kernels
from gradpipe.kernels.flat import gradients as kernels
from gradpipe.kernels.head import STALE
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.machine import address_of
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.kernels.widths import widths_of

from .gradients import RowGradients, merge_source


class Addend(NamedTuple):
    """Gradients, with the field of a result that each of their fields goes to, or -1 for none.

    ``factors`` has one for all fields, or one for each.
    """

    rows: RowGradients
    targets: ndarray
    factors: float | ndarray = 1.0


def stack(addends: Sequence[Addend], dims: tuple[int, ...], threads: Threads) -> RowGradients:
    """Copy the addends, times their factors, into fields of these widths. Ids may repeat there."""
    targets = np.concatenate([np.empty(0, np.int64), *(addend.targets for addend in addends)])
    pieces = np.empty((len(targets), 4), np.int64)
    factors = np.empty(len(targets))
    first = 0
    for rows, _, addend_factors in addends:
        span = slice(first, first + len(rows.dims))
        pieces[span, kernels.IDS_AT] = address_of(rows.ids) + 8 * rows.starts[0, :-1]
        pieces[span, kernels.VALUES_AT] = address_of(rows.values) + 4 * rows.starts[1, :-1]
        pieces[span, kernels.ID_COUNT :] = (rows.starts[:, 1:] - rows.starts[:, :-1]).T
        factors[span] = addend_factors
        first = span.stop
    order = np.argsort(targets, kind="stable")[np.count_nonzero(targets < 0) :]
    pieces = pieces[order]
    piece_starts = np.zeros((2, len(order) + 1), np.int64)
    np.cumsum(pieces[:, kernels.ID_COUNT :].T, axis=1, out=piece_starts[:, 1:])
    id_count, float_count = piece_starts[:, -1].tolist()
    if id_count > MAX_IDS:
        raise ValueError(f"The tables' gradients have {id_count:,} rows; the most is 2**30 - 1.")
    ids = memory.empty((id_count,), np.int64)
    values = memory.empty((float_count,))
    kernels.stack(threads.team(float_count), pieces, factors[order], piece_starts, ids, values)
    starts = piece_starts.take(np.searchsorted(targets[order], np.arange(len(dims) + 1)), axis=1)
    positions = memory.empty((id_count,), np.int32)
    unknown = np.full(len(dims), np.nan)
    return RowGradients(dims, ids, values, starts, unknown, positions, np.full(len(dims), STALE))


def total(
    addends: Sequence[Addend], dims: tuple[int, ...], threads: Threads, ordered: bool = False
) -> RowGradients:
    """Sum the addends by id. For ``ordered``, see `merge_batch`."""
    stacked = stack(addends, dims, threads)
    widths = widths_of(dims)
    source = merge_kernels.Source(
        ids=stacked.ids,
        offsets=stacked.starts[0],
        factors=NO_FACTORS,
        positions=NO_POSITIONS,
        bags=1,
        columns=widths.columns,
        grads=address_of(stacked.values),
        skip_absent=False,
        row_starts=stacked.starts[1],
    )
    return merge_source(source, widths, widths.fields, stacked.epochs, threads, ordered)


def scaled(rows: RowGradients, factors: float | ndarray, threads: Threads) -> RowGradients:
    """Give new values, times one factor or one for each field."""
    copy = stack([Addend(rows, np.arange(len(rows.dims)), factors)], rows.dims, threads)
    return rows.with_values(copy.values)


def clamp(rows: RowGradients, limit: float, threads: Threads) -> ndarray:
    """Limit the magnitudes in place, and say which fields had a greater one."""
    exceeded = np.zeros(len(rows.dims), bool)
    dims = widths_of(rows.dims).dim_array
    team = threads.team(len(rows.values) // 2)
    kernels.clamp(team, rows.starts, dims, rows.values, float(limit), exceeded)
    rows.norms[exceeded] = np.nan
    return exceeded


def row_norms(rows: RowGradients, values: ndarray, threads: Threads) -> ndarray:
    """Give the L2 norm of each row of ``values``, which lie as these gradients' own do."""
    norms = np.empty(len(rows.ids))
    dims = widths_of(rows.dims).dim_array
    kernels.row_norms(threads.team(len(values)), rows.starts, dims, values, norms)
    return norms


def scaled_rows(rows: RowGradients, factors: ndarray, threads: Threads) -> RowGradients:
    """Give new values, times a factor for each row."""
    if factors.shape != rows.ids.shape:
        raise ValueError(f"There are {factors.shape} factors for {len(rows.ids)} rows.")
    values = memory.empty(rows.values.shape)
    dims = widths_of(rows.dims).dim_array
    factors = memory.plain(factors, np.float64)
    kernels.scale_rows(threads.team(len(values)), rows.starts, dims, rows.values, factors, values)
    return rows.with_values(values)
