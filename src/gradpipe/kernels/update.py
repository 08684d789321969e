"""The fused row rules. `gradpipe.table.fused` says what each setting is for each optimizer."""

from __future__ import annotations

import math

import numpy as np
from numpy import ndarray

from . import vector as v
from .jit import kernel
from .rows import cell_at, prefetch_floats, record_at, rows_ahead, width_of

SGD, MOMENTUM, ADAGRAD, ADAM, AMSGRAD, ROWWISE_ADAGRAD, FTRL = range(7)


@kernel
def update(
    tag: tuple[bool, ...],
    chunks: ndarray,
    layout: ndarray,
    places: ndarray,
    slots: ndarray,
    grads: ndarray,
    formula: int,
    settings: ndarray,
    scale: float,
    start: int,
    stop: int,
) -> None:
    """Update the records at ``slots[start:stop]`` with ``scale * grads``. Slot -1 is passed over.

    ``places`` holds the byte offsets from a row of up to three states as wide as the row, then of
    one single number (a step count, or row-wise Adagrad's sum); 0 stands for none.
    ``settings`` is float64 ``[rate, l2, shrink, a, b, c, d]``.
    """
    shift, stride, dim = layout[0], layout[1], width_of(tag, layout[2])
    one, two, three, single = places[0], places[1], places[2], places[3]
    factor = np.float32(scale)
    rate, l2, shrink = np.float32(settings[0]), np.float32(settings[1]), np.float32(settings[2])
    a, b = np.float32(settings[3]), np.float32(settings[4])
    c, d = np.float32(settings[5]), np.float32(settings[6])
    lead = rows_ahead(dim * (1 + (one != 0) + (two != 0) + (three != 0)))
    for i in range(start - lead, stop):
        if i + lead < stop and slots[i + lead] >= 0:
            ahead = record_at(chunks, shift, stride, slots[i + lead])
            prefetch_floats(ahead, dim)
            for place in (one, two, three):
                if place != 0:
                    prefetch_floats(ahead + place, dim)
            v.prefetch(ahead + single)
            prefetch_floats(cell_at(grads, i + lead, 0, dim), dim)
        if i < start or slots[i] < 0:
            continue
        row = record_at(chunks, shift, stride, slots[i])
        grad = cell_at(grads, i, 0, dim)

        if single != 0:
            held = v.total(v.load(row + single, 1))
            if formula == ROWWISE_ADAGRAD:
                lanes = v.splat(0.0)
                for j in range(0, dim, v.LANES):
                    g = v.load(grad + 4 * j, dim - j) * factor + v.load(row + 4 * j, dim - j) * l2
                    lanes = lanes + g * g
                held += v.total(lanes) / np.float32(dim)
                rate = np.float32(settings[0] / (math.sqrt(held) + settings[3]))
            else:
                held += np.float32(1.0)
                if formula == MOMENTUM:
                    b = np.float32(1.0 if held == 1 else settings[4])
                else:
                    root = math.sqrt(1.0 - (1.0 - settings[4]) ** np.float64(held))
                    rate = np.float32(
                        settings[0] * root / (1.0 - (1.0 - settings[3]) ** np.float64(held))
                    )
                    c = np.float32(settings[5] + settings[6] * root)
            v.store(row + single, 1, v.splat(held))

        for j in range(0, dim, v.LANES):
            at, left = row + 4 * j, dim - j
            w = v.load(at, left)
            g = v.load(grad + 4 * j, left) * factor
            if l2 != 0:
                g = g + w * l2
            w = w * shrink
            if formula == ADAGRAD:
                sums = v.load(at + one, left) + g * g
                v.store(at + one, left, sums)
                w = w - g * rate / (v.sqrt(sums + a) + b)
            elif formula == ADAM or formula == AMSGRAD:  # noqa: SIM109
                mean, square = v.load(at + one, left), v.load(at + two, left)
                mean = mean + (g - mean) * a
                square = square + (g * g - square) * b
                v.store(at + one, left, mean)
                v.store(at + two, left, square)
                if formula == AMSGRAD:
                    square = v.maximum(v.load(at + three, left), square)
                    v.store(at + three, left, square)
                w = w - mean * rate / (v.sqrt(square) + c)
            elif formula == MOMENTUM:
                buffer = v.load(at + one, left) * a + g * b
                v.store(at + one, left, buffer)
                w = w + (buffer * c + g * d)
            elif formula == FTRL:
                old = v.load(at + one, left)
                sums = old + g * g
                root_sums = v.sqrt(sums)
                linear = v.load(at + two, left) + (g - (root_sums - v.sqrt(old)) / rate * w)
                v.store(at + one, left, sums)
                v.store(at + two, left, linear)
                excess = v.maximum(v.splat(0.0), v.copysign(linear, v.splat(1.0)) - a)
                curvature = v.maximum(v.splat(1e-30), (root_sums + c) / rate + b)
                w = 0.0 - v.copysign(excess, linear) / curvature
            else:
                w = w - g * rate
            v.store(at, left, w)
