"""One function for each update rule, on one row. `gradpipe.optim.formulas` fills `Settings`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from gradpipe.kernels.runtime.jit import inline, native
from gradpipe.kernels.runtime.machine import float32s, float64s, int32s, int64s, prefetch

from .head import head_at
from .rows import (
    STEPPING,
    floats_of_row,
    load_row,
    moment_of,
    prefetch_floats,
    record_at,
    rounding_key,
    rows_ahead,
    update_row,
)
from .runtime import vector as v


class Settings(NamedTuple):
    rate: float
    rate_decay: float = 0.0
    sign: float = 1.0
    l2: float = 0.0  # `l2 * row` is added to the gradient.
    shrink: float = 1.0  # The row is multiplied by it before the step.
    counts_steps: float = 0.0  # If not 0, each row keeps its own step count.
    eps: float = 0.0  # Added to the root, after any bias correction.
    raw_eps: float = 0.0  # Added to the root before it.
    eps_inside: float = 0.0  # Added under the root.
    beta1: float = 0.0
    beta2: float = 0.0
    momentum: float = 0.0  # buffer = momentum * buffer + grad_share * g
    grad_share: float = 0.0
    buffer_step: float = 0.0  # row += buffer_step * buffer + grad_step * g
    grad_step: float = 0.0
    l1_penalty: float = 0.0
    l2_penalty: float = 0.0
    smoothing: float = 0.0


SETTINGS = len(Settings._fields)


@inline
def settings_at(address: int) -> Settings:
    return Settings(*to_fixed_tuple(float64s(address, SETTINGS), SETTINGS))


class Row(NamedTuple):
    """The addresses of a row, its gradient and its states, and what this step does to them."""

    weights: int
    grad: int
    state_1: int
    state_2: int
    state_3: int
    own: int  # The state that is one number.
    dim: int
    scale: float
    rate: float
    eps: float
    half: bool  # Whether the weights are bfloat16, and then the key by which they are rounded.
    key: int


Rule = Callable[[Row, Settings], None]


@inline
def at_step(s: Settings, step: float) -> tuple[float, float]:
    """The rate and ``eps`` with decay and bias correction, which betas of 0 leave out."""
    root = math.sqrt(1.0 - s.beta2**step)
    rate = s.rate / (1.0 + (step - 1.0) * s.rate_decay) * root / (1.0 - s.beta1**step)
    return rate, s.raw_eps + s.eps * root


@inline
def _get(row: Row, start: int, j: int) -> v.Vector:
    return v.load(start + 4 * j, row.dim - j)


@inline
def _set(row: Row, start: int, j: int, value: v.Vector) -> v.Vector:
    v.store(start + 4 * j, row.dim - j, value)
    return value


@inline
def _set_weights(row: Row, j: int, value: v.Vector) -> None:
    update_row(row.weights, row.dim, j, row.half, value, row.key)


@inline
def _weights_and_gradient(row: Row, s: Settings, j: int) -> tuple[v.Vector, v.Vector]:
    w, g = load_row(row.weights, row.dim, j, row.half), _get(row, row.grad, j) * row.scale
    return w * s.shrink, g + w * s.l2 if s.l2 != 0 else g


@inline
def _count_step(row: Row) -> float:
    float32s(row.own, 1)[0] += 1
    return np.float64(float32s(row.own, 1)[0])


@inline
def sgd(row: Row, s: Settings) -> None:
    for j in range(0, row.dim, v.LANES):
        w, g = _weights_and_gradient(row, s, j)
        _set_weights(row, j, w - g * row.rate)


@inline
def momentum(row: Row, s: Settings) -> None:
    share = 1.0 if s.counts_steps and _count_step(row) == 1 else s.grad_share
    for j in range(0, row.dim, v.LANES):
        w, g = _weights_and_gradient(row, s, j)
        buffer = _set(row, row.state_1, j, _get(row, row.state_1, j) * s.momentum + g * share)
        _set_weights(row, j, w + (buffer * s.buffer_step + g * s.grad_step))


@inline
def adagrad(row: Row, s: Settings) -> None:
    for j in range(0, row.dim, v.LANES):
        w, g = _weights_and_gradient(row, s, j)
        sums = _set(row, row.state_1, j, _get(row, row.state_1, j) + g * g)
        _set_weights(row, j, w - g * row.rate / (v.sqrt(sums + s.eps_inside) + row.eps))


@inline
def rowwise_adagrad(row: Row, s: Settings) -> None:
    lanes, sums = v.splat(0.0), float32s(row.own, 1)
    for j in range(0, row.dim, v.LANES):
        _, g = _weights_and_gradient(row, s, j)
        lanes = lanes + g * g
    sums[0] += v.total(lanes) / np.float32(row.dim)
    rate = np.float32(row.rate) / (np.sqrt(sums[0]) + np.float32(row.eps))
    for j in range(0, row.dim, v.LANES):
        w, g = _weights_and_gradient(row, s, j)
        _set_weights(row, j, w - g * rate)


@inline
def _adam(row: Row, s: Settings, keeps_peak: bool) -> None:
    rate, eps = at_step(s, _count_step(row)) if s.counts_steps else (row.rate, row.eps)
    for j in range(0, row.dim, v.LANES):
        w, g = _weights_and_gradient(row, s, j)
        mean, square = _get(row, row.state_1, j), _get(row, row.state_2, j)
        mean = _set(row, row.state_1, j, mean + (g - mean) * (1 - s.beta1))
        square = _set(row, row.state_2, j, square + (g * g - square) * (1 - s.beta2))
        if keeps_peak:
            square = _set(row, row.state_3, j, v.maximum(_get(row, row.state_3, j), square))
        _set_weights(row, j, w - mean * rate / (v.sqrt(square) + eps))


@inline
def adam(row: Row, s: Settings) -> None:
    _adam(row, s, False)


@inline
def amsgrad(row: Row, s: Settings) -> None:
    _adam(row, s, True)


@inline
def ftrl(row: Row, s: Settings) -> None:
    for j in range(0, row.dim, v.LANES):
        w, g = _weights_and_gradient(row, s, j)
        old = _get(row, row.state_1, j)
        root = v.sqrt(_set(row, row.state_1, j, old + g * g))
        change = g - (root - v.sqrt(old)) / row.rate * w
        linear = _set(row, row.state_2, j, _get(row, row.state_2, j) + change)
        excess = v.maximum(v.splat(0.0), v.copysign(linear, v.splat(1.0)) - s.l1_penalty)
        curvature = v.maximum(v.splat(1e-30), (root + s.smoothing) / row.rate + s.l2_penalty)
        _set_weights(row, j, 0.0 - v.copysign(excess, linear) / curvature)


RULE, STATES, WIDTH, HALF = sgd, 0, 0, False  # `native` sets them.


def _step_rows(
    table: int, ids_at: int, positions_at: int, count: int, grads: int, settings: int, scale_at: int
) -> int:
    """Apply `RULE` to the records at the positions, passing over -1."""
    head, positions = head_at(table), int32s(positions_at, count)
    s, ids, moment = settings_at(settings), int64s(ids_at, count), moment_of(head, STEPPING)
    scale, (rate, eps) = float64s(scale_at, 1)[0] * s.sign, at_step(s, head.steps + 1.0)
    chunks, shift, stride, dim = head.chunks, head.shift, head.stride, WIDTH or head.dim
    offsets = 0, head.state_1, head.state_2, head.state_3
    own, own_stride, lead = (
        head.row_state,
        head.row_state_stride,
        rows_ahead(floats_of_row(dim, HALF) + dim * STATES, 64),
    )
    for i in range(-lead, count):
        if i + lead < count and positions[np.uint64(i + lead)] >= 0:
            ahead = record_at(chunks, shift, stride, positions[np.uint64(i + lead)])
            if HALF:  # One run is faster, and only a float32 matrix has its states apart.
                prefetch_floats(ahead, floats_of_row(dim, True) + dim * STATES)
            for part in range(0 if HALF else 1 + STATES):
                prefetch_floats(ahead + offsets[part], dim)
            prefetch(own + own_stride * positions[np.uint64(i + lead)] - 4)  # And its marks.
        position = positions[np.uint64(i)] if i >= 0 else -1
        if position >= 0:
            at = record_at(chunks, shift, stride, position)
            one, two, three = at + offsets[1], at + offsets[2], at + offsets[3]
            grad, number = grads + 4 * dim * i, own + own_stride * position
            key = rounding_key(moment, ids[np.uint64(i)]) if HALF else 0
            RULE(Row(at, grad, one, two, three, number, dim, scale, rate, eps, HALF, key), s)
    return 0


@functools.cache
def stepper(rule: Rule, states: int, width: int, half: bool) -> int:
    """The function that applies a rule which has that many per-element states."""
    return native(_step_rows, RULE=rule, STATES=states, WIDTH=width, HALF=half)
