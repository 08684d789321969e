"""Optimizer formulas, as settings of the one update kernel.

Front ends describe their optimizers with these functions. ``l2`` adds ``l2 * row`` to the gradient;
``decay`` shrinks the row by ``lr * decay`` before the step.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ..kernels import update as k


class Slot(NamedTuple):
    """Optimizer state beside each row: one number, or one for each element if ``wide``."""

    name: str
    first: float = 0.0
    wide: bool = True
    additive: bool = False  # A running sum, so asynchronous workers may add their changes.


ROW_STEPS = Slot("steps", wide=False)
_MOMENTS = Slot("m"), Slot("v"), Slot("v_max")


class Formula(NamedTuple):
    """A kernel formula, its state, and its settings as a function of the step count (from 1)."""

    code: int
    slots: tuple[Slot, ...]
    settings: Callable[[int], tuple[float, ...]]
    sign: float = 1.0


def width(slots: tuple[Slot, ...], dim: int) -> int:
    """The floats of state in a record."""
    return sum(dim if slot.wide else 1 for slot in slots)


def columns(slots: tuple[Slot, ...], dim: int) -> dict[str, slice]:
    """Where each slot is in a record."""
    starts = [dim + width(slots[:i], dim) for i in range(len(slots) + 1)]
    return {slot.name: slice(starts[i], starts[i + 1]) for i, slot in enumerate(slots)}


@functools.lru_cache(256)
def fresh_state(slots: tuple[Slot, ...], dim: int) -> ndarray:
    """A new row's state, as float32 ``[1, width]``."""
    return np.array([[s.first for s in slots for _ in range(dim if s.wide else 1)]], np.float32)


@functools.lru_cache(256)
def places(slots: tuple[Slot, ...], dim: int) -> ndarray:
    """The slots' byte offsets in a record, as the update kernel takes them."""
    result = np.zeros(4, np.int64)
    for i, (slot, where) in enumerate(zip(slots, columns(slots, dim).values(), strict=True)):
        result[i if slot.wide else 3] = 4 * where.start
    return result


def sgd(
    lr: float,
    *,
    momentum: float = 0.0,
    dampening: float = 0.0,
    nesterov: bool = False,
    rate_inside: bool = False,
    l2: float = 0.0,
    decay: float = 0.0,
) -> Formula:
    """``buffer = a * buffer + b * g``, then ``row += c * buffer + d * g``.

    PyTorch's buffer sums gradients. Keras's sums steps (``rate_inside``), so it has another name.
    """
    common = lr, l2, 1 - lr * decay
    if momentum == 0:
        return Formula(k.SGD, (), lambda step: (*common, 0, 0, 0, 0))
    slots: tuple[Slot, ...] = (Slot("velocity" if rate_inside else "momentum"),)
    if dampening:  # A row's first gradient is not dampened, so rows count their steps.
        slots += (ROW_STEPS,)
    b, c = (-lr, 1.0) if rate_inside else (1 - dampening, -lr)
    rest = (c * momentum, -lr) if nesterov else (c, 0.0)
    return Formula(k.MOMENTUM, slots, lambda step: (*common, momentum, b, *rest))


def adagrad(
    lr: float,
    *,
    initial: float,
    eps_inside: float = 0.0,
    eps: float = 0.0,
    lr_decay: float = 0.0,
    l2: float = 0.0,
    decay: float = 0.0,
) -> Formula:
    """``row -= lr * g / (sqrt(sum + eps_inside) + eps)``."""

    def settings(step: int) -> tuple[float, ...]:
        return lr / (1 + (step - 1) * lr_decay), l2, 1 - lr * decay, eps_inside, eps, 0, 0

    return Formula(k.ADAGRAD, (Slot("accumulator", initial, additive=True),), settings)


def adam(
    lr: float,
    beta1: float,
    beta2: float,
    *,
    eps: float = 0.0,
    raw_eps: float = 0.0,
    amsgrad: bool = False,
    per_row: bool = False,
    l2: float = 0.0,
    decay: float = 0.0,
) -> Formula:
    """PyTorch adds ``eps`` to the corrected ``sqrt(v)``; Keras adds ``raw_eps`` to the raw one."""
    rest = l2, 1 - lr * decay, 1 - beta1, 1 - beta2

    def settings(step: int) -> tuple[float, ...]:
        if per_row:
            return lr, *rest, raw_eps, eps
        root = math.sqrt(1 - beta2**step)
        return lr * root / (1 - beta1**step), *rest, raw_eps + eps * root, 0

    slots = _MOMENTS[: 3 if amsgrad else 2] + (ROW_STEPS,) * per_row
    return Formula(k.AMSGRAD if amsgrad else k.ADAM, slots, settings)


def rowwise_adagrad(lr: float, *, initial: float, eps: float, l2: float) -> Formula:
    """``sum += mean(g * g)``, then ``row -= lr * g / (sqrt(sum) + eps)``."""
    slot = Slot("row_accumulator", initial, wide=False, additive=True)
    return Formula(k.ROWWISE_ADAGRAD, (slot,), lambda step: (lr, l2, 1, eps, 0, 0, 0))


def ftrl(lr: float, *, initial: float, l1: float, l2: float, beta: float) -> Formula:
    """FTRL-Proximal with a square-root rate, and Keras's meaning of ``l2``."""
    slots = Slot("accumulator", initial, additive=True), Slot("linear", additive=True)
    return Formula(k.FTRL, slots, lambda step: (lr, 0, 1, l1, 2 * l2, beta, 0))
