"""Bringing records up to date by a `history`. A record's moments follow its row."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.jit import inline, kernel, native
from gradpipe.kernels.runtime.machine import address, float32s, int32s, int64s, prefetch

from . import history as h
from .head import head_at
from .history import Span
from .rows import (
    AT_REST,
    CATCHING_UP,
    STAMP,
    floats_of_row,
    load_row,
    marks_address,
    marks_of,
    moment_of,
    prefetch_floats,
    record_of,
    rounding_key,
    rows_ahead,
    update_row,
)
from .rules import settings_at
from .runtime import vector as v

COEFFICIENTS = 10
# `native` compiles a function with other values for these.
WIDTH = 0
HALF = False


@inline
def _moment(moments: int, dim: int, number: int, j: int) -> v.Vector:
    return v.load(moments + 4 * (number * dim + j), dim - j)


@inline
def _peak(moments: int, dim: int, j: int) -> v.Vector:
    """Return AMSGrad's largest second moment, which is unset after a switch from plain Adam."""
    return v.maximum(_moment(moments, dim, 2, j), _moment(moments, dim, 1, j))


class Curve(NamedTuple):
    """The coefficients of the function ``(a + b * x) / (c + d * x + e * x * x)``."""

    a: float
    b: float
    c: float
    d: float
    e: float


@inline
def curve_of(span: Span) -> Curve:
    """Approximate a span's ``steps`` by two terms with its four reaches (Gauss's quadrature)."""
    per_step = 1.0 / span.reach_0 if span.reach_0 else 0.0
    eps = max(span.reach_0 / span.reach_1 if span.reach_1 else 1.0, h.LEAST_EPS)
    second = span.reach_2 * per_step * eps * eps
    third = span.reach_3 * per_step * eps * eps * eps
    total, product = 2.0, 1.0  # Of the terms' 1 / e, in units of their mean.
    if second - 1.0 > 1e-6 and third > second * second:
        per_spread = 1.0 / (second - 1.0)
        total = (third - second) * per_spread
        product = (third - second * second) * per_spread
    return Curve(span.reach_0 * eps, span.reach_0 * product, eps * eps, total * eps, product)


@inline
def weights_after(
    span: Span, curve: Curve, form: int, record: int, dim: int, j: int, half: bool
) -> v.Vector:
    """Return a row's values from column ``j`` on, as they are after the updates of a span."""
    weights = load_row(record, dim, j, half) * span.keep
    if form == h.SHRINK:
        return weights
    moments = record + 4 * floats_of_row(dim, half)
    mean = _moment(moments, dim, 0, j)
    if form == h.MOMENTUM:
        return weights + mean * span.push
    square = _moment(moments, dim, 1, j) if form == h.ADAM else _peak(moments, dim, j)
    x = v.sqrt(square)
    return weights - mean * ((curve.a + x * curve.b) / (curve.c + x * curve.d + square * curve.e))


@inline
def _apply(span: Span, form: int, record: int, dim: int, half: bool, key: int) -> None:
    curve = curve_of(span)
    moments = record + 4 * floats_of_row(dim, half)
    for j in range(0, dim, v.LANES):
        at = moments + 4 * j
        weights = weights_after(span, curve, form, record, dim, j, half)
        if form == h.AMSGRAD:
            v.store(at + 8 * dim, dim - j, _peak(moments, dim, j))
        if form >= h.ADAM:
            v.store(at + 4 * dim, dim - j, _moment(moments, dim, 1, j) * span.square)
            v.store(at, dim - j, _moment(moments, dim, 0, j) * span.fade)
        elif form == h.MOMENTUM:
            pulled = load_row(record, dim, j, half) * span.pull
            v.store(at, dim - j, _moment(moments, dim, 0, j) * span.fade + pulled)
        update_row(record, dim, j, half, weights, key)


def _catch_up(
    table: int, ids_at: int, positions_at: int, count: int, new_at: int, settings: int
) -> int:
    """Bring the records at these positions up to date, before the rule runs on them.

    Those that are flagged at ``new_at`` are new, and still hold their first values.
    """
    head = head_at(table)
    positions = int32s(positions_at, count)
    new = int64s(new_at, count)
    history = head.history
    dim = WIDTH or head.dim
    counts_steps = settings_at(settings).counts_steps
    form = h.form_of(history)
    stamp = np.uint32(h.now_of(history) + 1)
    needed = floats_of_row(dim, HALF) + dim * form
    moment = moment_of(head, CATCHING_UP)
    lead = rows_ahead(needed, 96)
    for i in range(-lead, count):
        if i + lead < count and positions[i + lead] >= 0:
            prefetch_floats(record_of(head, positions[i + lead]), needed)
            prefetch(marks_address(head, positions[i + lead]) + 4 * STAMP)
        if i < 0 or positions[i] < 0:
            continue
        marks = marks_of(head, positions[i])
        is_new = new_at != 0 and new[i] != 0
        age = h.age_of(history, marks[STAMP])
        marks[STAMP] = stamp
        if is_new or age:
            span = h.from_origin(history) if is_new else h.over(history, age)
            key = rounding_key(moment, int64s(ids_at, count)[i]) if HALF else 0
            _apply(span, form, record_of(head, positions[i]), dim, HALF, key)
        if counts_steps:  # A dense row has had them all.
            float32s(head.row_state + head.row_state_stride * positions[i], 1)[0] = head.steps
    return 0


def _pass_time(table: int, settings: int) -> int:
    """Add the update that has just been made to the table's history."""
    head = head_at(table)
    h.record(head.history, settings_at(settings), np.float64(head.steps))
    return 0


@functools.cache
def functions(width: int, half: bool) -> tuple[int, int]:
    """Compile the functions for a head's ``catch_up`` and ``pass_time``. Return their addresses."""
    return native(_catch_up, WIDTH=width, HALF=half), _time_passer()


@functools.cache
def _time_passer() -> int:
    return native(_pass_time)


@kernel
def rows_in_table(table: int, positions: ndarray) -> None:
    """Bring a table's records up to date, but leave their stamps.

    The ids are not at hand, so all rows are rounded by one key.
    """
    head = head_at(table)
    history = head.history
    key = moment_of(head, AT_REST)
    for position in positions:
        age = h.age_of(history, marks_of(head, position)[STAMP])
        if age:
            record = record_of(head, position)
            _apply(h.over(history, age), h.form_of(history), record, head.dim, head.half, key)


@kernel
def copied_rows(history: ndarray, stamps: ndarray, records: ndarray, dim: int) -> None:
    """Bring up to date the records that were copied into a float32 matrix."""
    at = address(history)
    for i, stamp in enumerate(stamps):
        age = h.age_of(at, stamp)
        if age:
            _apply(h.over(at, age), h.form_of(at), address(records[i]), dim, False, 0)


@kernel
def coefficients(history: ndarray, stamps: ndarray, result: ndarray) -> None:
    """Fill `COEFFICIENTS` columns: each span's linear terms, and its `Curve`. -1 is the origin."""
    at = address(history)
    for i, stamp in enumerate(stamps):
        span = h.from_origin(at) if stamp < 0 else h.over(at, h.age_of(at, stamp))
        curve = curve_of(span)
        linear = span.keep, span.push, span.pull, span.fade, span.square
        for j in range(5):
            result[i, j] = linear[j]
            result[i, 5 + j] = curve[j]
