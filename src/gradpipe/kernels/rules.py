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
    row_state: int  # The state that is one number.
    dim: int
    scale: float
    rate: float
    eps: float
    half: bool  # Whether the weights are bfloat16, and then the key by which they are rounded.
    key: int


RowRule = Callable[[Row, Settings], None]


@inline
def at_step(settings: Settings, step: float) -> tuple[float, float]:
    """Return the rate and ``eps`` with decay and bias correction, which betas of 0 leave out."""
    root = math.sqrt(1.0 - settings.beta2**step)
    decayed_rate = settings.rate / (1.0 + (step - 1.0) * settings.rate_decay)
    rate = decayed_rate * root / (1.0 - settings.beta1**step)
    return rate, settings.raw_eps + settings.eps * root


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
def _weights_and_gradient(row: Row, settings: Settings, j: int) -> tuple[v.Vector, v.Vector]:
    w = load_row(row.weights, row.dim, j, row.half)
    g = _get(row, row.grad, j) * row.scale
    return w * settings.shrink, g + w * settings.l2 if settings.l2 != 0 else g


@inline
def _count_step(row: Row) -> float:
    float32s(row.row_state, 1)[0] += 1
    return np.float64(float32s(row.row_state, 1)[0])


@inline
def sgd(row: Row, settings: Settings) -> None:
    for j in range(0, row.dim, v.LANES):
        w, g = _weights_and_gradient(row, settings, j)
        _set_weights(row, j, w - g * row.rate)


@inline
def momentum(row: Row, settings: Settings) -> None:
    share = 1.0 if settings.counts_steps and _count_step(row) == 1 else settings.grad_share
    for j in range(0, row.dim, v.LANES):
        w, g = _weights_and_gradient(row, settings, j)
        buffer = _get(row, row.state_1, j) * settings.momentum + g * share
        _set(row, row.state_1, j, buffer)
        _set_weights(row, j, w + (buffer * settings.buffer_step + g * settings.grad_step))


@inline
def adagrad(row: Row, settings: Settings) -> None:
    for j in range(0, row.dim, v.LANES):
        w, g = _weights_and_gradient(row, settings, j)
        sums = _set(row, row.state_1, j, _get(row, row.state_1, j) + g * g)
        _set_weights(row, j, w - g * row.rate / (v.sqrt(sums + settings.eps_inside) + row.eps))


@inline
def rowwise_adagrad(row: Row, settings: Settings) -> None:
    lanes = v.splat(0.0)
    sums = float32s(row.row_state, 1)
    for j in range(0, row.dim, v.LANES):
        _, g = _weights_and_gradient(row, settings, j)
        lanes = lanes + g * g
    sums[0] += v.total(lanes) / np.float32(row.dim)
    rate = np.float32(row.rate) / (np.sqrt(sums[0]) + np.float32(row.eps))
    for j in range(0, row.dim, v.LANES):
        w, g = _weights_and_gradient(row, settings, j)
        _set_weights(row, j, w - g * rate)


@inline
def _adam(row: Row, settings: Settings, keeps_peak: bool) -> None:
    if settings.counts_steps:
        rate, eps = at_step(settings, _count_step(row))
    else:
        rate, eps = row.rate, row.eps
    for j in range(0, row.dim, v.LANES):
        w, g = _weights_and_gradient(row, settings, j)
        mean = _get(row, row.state_1, j)
        square = _get(row, row.state_2, j)
        mean = _set(row, row.state_1, j, mean + (g - mean) * (1 - settings.beta1))
        square = _set(row, row.state_2, j, square + (g * g - square) * (1 - settings.beta2))
        if keeps_peak:
            square = _set(row, row.state_3, j, v.maximum(_get(row, row.state_3, j), square))
        _set_weights(row, j, w - mean * rate / (v.sqrt(square) + eps))


@inline
def adam(row: Row, settings: Settings) -> None:
    _adam(row, settings, False)


@inline
def amsgrad(row: Row, settings: Settings) -> None:
    _adam(row, settings, True)


@inline
def ftrl(row: Row, settings: Settings) -> None:
    for j in range(0, row.dim, v.LANES):
        w, g = _weights_and_gradient(row, settings, j)
        old = _get(row, row.state_1, j)
        root = v.sqrt(_set(row, row.state_1, j, old + g * g))
        change = g - (root - v.sqrt(old)) / row.rate * w
        linear = _set(row, row.state_2, j, _get(row, row.state_2, j) + change)
        excess = v.maximum(v.splat(0.0), v.copysign(linear, v.splat(1.0)) - settings.l1_penalty)
        curvature = (root + settings.smoothing) / row.rate + settings.l2_penalty
        curvature = v.maximum(v.splat(1e-30), curvature)
        _set_weights(row, j, 0.0 - v.copysign(excess, linear) / curvature)


# `native` compiles a function with other values for these.
RULE = sgd
STATES = 0
WIDTH = 0
HALF = False


def _step_rows(
    table: int,
    ids_at: int,
    positions_at: int,
    count: int,
    grads: int,
    settings_address: int,
    scale_at: int,
) -> int:
    """Apply `RULE` to the records at the positions, passing over -1."""
    head = head_at(table)
    positions = int32s(positions_at, count)
    settings = settings_at(settings_address)
    ids = int64s(ids_at, count)
    moment = moment_of(head, STEPPING)
    scale = float64s(scale_at, 1)[0] * settings.sign
    rate, eps = at_step(settings, head.steps + 1.0)
    chunks = head.chunks
    shift = head.shift
    stride = head.stride
    dim = WIDTH or head.dim
    offsets = 0, head.state_1, head.state_2, head.state_3
    row_state = head.row_state
    row_state_stride = head.row_state_stride
    lead = rows_ahead(floats_of_row(dim, HALF) + dim * STATES, 64)
    for i in range(-lead, count):
        if i + lead < count and positions[np.uint64(i + lead)] >= 0:
            ahead = record_at(chunks, shift, stride, positions[np.uint64(i + lead)])
            if HALF:  # One run is faster, and only a float32 matrix has its states apart.
                prefetch_floats(ahead, floats_of_row(dim, True) + dim * STATES)
            for part in range(0 if HALF else 1 + STATES):
                prefetch_floats(ahead + offsets[part], dim)
            coming_state = row_state + row_state_stride * positions[np.uint64(i + lead)]
            prefetch(coming_state - 4)  # The row's marks lie before it.
        position = positions[np.uint64(i)] if i >= 0 else -1
        if position >= 0:
            at = record_at(chunks, shift, stride, position)
            one = at + offsets[1]
            two = at + offsets[2]
            three = at + offsets[3]
            grad = grads + 4 * dim * i
            number = row_state + row_state_stride * position
            key = rounding_key(moment, ids[np.uint64(i)]) if HALF else 0
            RULE(Row(at, grad, one, two, three, number, dim, scale, rate, eps, HALF, key), settings)
    return 0


@functools.cache
def stepper(rule: RowRule, states: int, width: int, half: bool) -> int:
    """Compile the function that applies a rule with that many per-element states."""
    return native(_step_rows, RULE=rule, STATES=states, WIDTH=width, HALF=half)
