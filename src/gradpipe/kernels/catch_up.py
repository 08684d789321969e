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
    SETTLING,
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
WIDTH, HALF = 0, False  # `native` sets them.


@inline
def _moment(moments: int, dim: int, number: int, j: int) -> v.Vector:
    return v.load(moments + 4 * (number * dim + j), dim - j)


@inline
def _peak(moments: int, dim: int, j: int) -> v.Vector:
    """After a switch from plain Adam, no peak has been kept yet."""
    return v.maximum(_moment(moments, dim, 2, j), _moment(moments, dim, 1, j))


class Curve(NamedTuple):
    """``(a + b * x) / (c + d * x + e * x * x)``"""

    a: float
    b: float
    c: float
    d: float
    e: float


@inline
def curve_of(span: Span) -> Curve:
    """A span's ``steps``, as two terms that have its four reaches (Gauss's quadrature)."""
    per_step = 1.0 / span.reach_0 if span.reach_0 else 0.0
    eps = max(span.reach_0 / span.reach_1 if span.reach_1 else 1.0, h.LEAST_EPS)
    second, third = span.reach_2 * per_step * eps * eps, span.reach_3 * per_step * eps * eps * eps
    total, product = 2.0, 1.0  # Of the terms' 1 / e, in units of their mean.
    if second - 1.0 > 1e-6 and third > second * second:
        per_spread = 1.0 / (second - 1.0)
        total, product = (third - second) * per_spread, (third - second * second) * per_spread
    return Curve(span.reach_0 * eps, span.reach_0 * product, eps * eps, total * eps, product)


@inline
def weights_after(
    span: Span, curve: Curve, form: int, record: int, dim: int, j: int, half: bool
) -> v.Vector:
    """The row's floats from ``j`` on."""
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
    curve, moments = curve_of(span), record + 4 * floats_of_row(dim, half)
    for j in range(0, dim, v.LANES):
        at, weights = moments + 4 * j, weights_after(span, curve, form, record, dim, j, half)
        if form == h.AMSGRAD:
            v.store(at + 8 * dim, dim - j, _peak(moments, dim, j))
        if form >= h.ADAM:
            v.store(at + 4 * dim, dim - j, _moment(moments, dim, 1, j) * span.square)
            v.store(at, dim - j, _moment(moments, dim, 0, j) * span.fade)
        elif form == h.MOMENTUM:
            pulled = load_row(record, dim, j, half) * span.pull
            v.store(at, dim - j, _moment(moments, dim, 0, j) * span.fade + pulled)
        update_row(record, dim, j, half, weights, key)


def _settle(
    table: int, ids_at: int, positions_at: int, count: int, new_at: int, settings: int
) -> int:
    """Before the rule runs on these positions. Those flagged at ``new_at`` have first values."""
    head, positions, new = head_at(table), int32s(positions_at, count), int64s(new_at, count)
    history, dim, counts_steps = head.history, WIDTH or head.dim, settings_at(settings).counts_steps
    form, stamp = h.form_of(history), np.uint32(h.now_of(history) + 1)
    needed, moment = floats_of_row(dim, HALF) + dim * form, moment_of(head, SETTLING)
    lead = rows_ahead(needed, 96)
    for i in range(-lead, count):
        if i + lead < count and positions[i + lead] >= 0:
            prefetch_floats(record_of(head, positions[i + lead]), needed)
            prefetch(marks_address(head, positions[i + lead]) + 4 * STAMP)
        if i < 0 or positions[i] < 0:
            continue
        marks, is_new = marks_of(head, positions[i]), new_at != 0 and new[i] != 0
        age, marks[STAMP] = h.age_of(history, marks[STAMP]), stamp
        if is_new or age:
            span = h.from_origin(history) if is_new else h.over(history, age)
            key = rounding_key(moment, int64s(ids_at, count)[i]) if HALF else 0
            _apply(span, form, record_of(head, positions[i]), dim, HALF, key)
        if counts_steps:  # A dense row has had them all.
            float32s(head.row_state + head.row_state_stride * positions[i], 1)[0] = head.steps
    return 0


def _pass_time(table: int, settings: int) -> int:
    """After an update."""
    head = head_at(table)
    h.record(head.history, settings_at(settings), np.float64(head.steps))
    return 0


@functools.cache
def functions(width: int, half: bool) -> tuple[int, int]:
    """A head's ``settle`` and ``pass_time``."""
    return native(_settle, WIDTH=width, HALF=half), _time_passer()


@functools.cache
def _time_passer() -> int:
    return native(_pass_time)


@kernel
def settle_rows(table: int, positions: ndarray) -> None:
    """Bring a table's records up to date, but not their stamps. With no ids at hand, all are
    rounded by one key."""
    head = head_at(table)
    history, key = head.history, moment_of(head, AT_REST)
    for position in positions:
        age = h.age_of(history, marks_of(head, position)[STAMP])
        if age:
            record = record_of(head, position)
            _apply(h.over(history, age), h.form_of(history), record, head.dim, head.half, key)


@kernel
def settle_copies(history: ndarray, stamps: ndarray, records: ndarray, dim: int) -> None:
    """Likewise the rows of a float32 matrix."""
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
            result[i, j], result[i, 5 + j] = linear[j], curve[j]
