"""What a table's updates would have done to a row with no gradient (`docs/catch_up.md`).

A `Span` is the effect of any run of updates, and spans compose. A *history* is a float64 matrix
that has the span from each step at which a row may have been written, its *stamp*, until now:
from each of the last `RECENT` steps, and from the last `ERAS` multiples of `ERA`.

So that an update need not extend them all, those from before the last multiple of `_FOLD` end
there, and one more span leads on.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple
from numpy import ndarray

from gradpipe.kernels.runtime.jit import inline, kernel
from gradpipe.kernels.runtime.machine import address, float64s

from .rules import Settings, at_step, settings_at

SHRINK, MOMENTUM, ADAM, AMSGRAD = range(4)  # Forms. Each reads that many of a row's states.
ERA = 1024
ERAS = 512
RECENT = 2048
_FOLD = 64
# A history's rows. The first holds `NOW` and `FORM`, and `ORIGIN` is the span from step 0.
_SINCE_FOLD = 1
ORIGIN = 2
FIRST_RECENT = 3
FIRST_ERA = FIRST_RECENT + RECENT
NOW = 0
FORM = 1
LEAST_EPS = 1e-18  # Its square is still a float32.
_NEGLIGIBLE = 1e-30  # Less would bring denormal numbers, which are slow.


class Span(NamedTuple):
    """For a weight ``w`` with moments ``m`` and ``v``::

        w, m, v = keep * w + push * m - m * steps(sqrt(v)), pull * w + fade * m, square * v

    ``steps(x)`` is Adam's: a sum over the updates of ``a / (x + e)``. ``reach_k`` is that of
    ``a / e**k``, and ``root`` the factor of ``1 / e`` in later updates. ``tail`` is the share of
    the row's motion that is still to come.
    """

    keep: float
    push: float
    pull: float
    fade: float
    tail: float
    square: float = 1.0
    root: float = 1.0
    reach_0: float = 0.0
    reach_1: float = 0.0
    reach_2: float = 0.0
    reach_3: float = 0.0


FIELDS = len(Span._fields)
SHAPE = FIRST_ERA + ERAS, FIELDS
NOTHING = Span(1.0, 0.0, 0.0, 1.0, 1.0)


@inline
def now_of(history: int) -> np.int64:
    return np.int64(float64s(history, 2)[NOW])


@inline
def form_of(history: int) -> np.int64:
    return np.int64(float64s(history, 2)[FORM])


@inline
def _get(history: int, entry: int) -> Span:
    return Span(*to_fixed_tuple(float64s(history + 8 * FIELDS * entry, FIELDS), FIELDS))


@inline
def _set(history: int, entry: int, span: Span) -> None:
    numbers = float64s(history + 8 * FIELDS * entry, FIELDS)
    for i in range(FIELDS):
        numbers[i] = 0.0 if abs(span[i]) < _NEGLIGIBLE else span[i]


@inline
def _then(x: Span, y: Span) -> Span:
    return Span(
        y.keep * x.keep + y.push * x.pull,
        y.keep * x.push + y.push * x.fade,
        y.pull * x.keep + y.fade * x.pull,
        y.pull * x.push + y.fade * x.fade,
        x.tail * y.tail,
        x.square * y.square,
        x.root * y.root,
        x.reach_0 * y.keep + x.tail * y.reach_0,
        x.reach_1 * y.keep + x.fade * y.reach_1,
        x.reach_2 * y.keep + x.fade * x.root * y.reach_2,
        x.reach_3 * y.keep + x.fade * x.root * x.root * y.reach_3,
    )


@inline
def _linear(keep: float, push: float, pull: float, fade: float, tail: float) -> Span:
    return Span(keep, push, pull, fade, tail, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0)


@inline
def _of_one_update(form: int, settings: Settings, step: float) -> Span:
    if form == SHRINK:
        return _linear(settings.shrink - settings.rate * settings.l2, 0.0, 0.0, 1.0, 0.0)
    if form == MOMENTUM:
        pull = settings.l2 * (1.0 if settings.counts_steps and step == 1 else settings.grad_share)
        keep = settings.shrink + settings.buffer_step * pull + settings.grad_step * settings.l2
        push = settings.buffer_step * settings.momentum
        middle = abs(keep + settings.momentum) / 2
        product = keep * settings.momentum - push * pull
        gap = middle * middle - product  # The tail follows the smaller eigenvalue.
        tail = abs(middle - math.sqrt(gap)) if gap > 0 else math.sqrt(product)
        return _linear(keep, push, pull, settings.momentum, tail)
    rate, eps = at_step(settings, step)
    root = 1.0 if form == AMSGRAD or settings.beta1 == 0 else math.sqrt(settings.beta2)
    a = rate * settings.beta1 / root
    u = root / max(eps, LEAST_EPS)
    reaches = a, a * u, a * u * u, a * u * u * u
    beta1 = settings.beta1
    return Span(settings.shrink, 0.0, 0.0, beta1, beta1 / root, settings.beta2, root, *reaches)


@inline
def _extend(history: int, first: int, stop: int, span: Span) -> None:
    for entry in range(first, stop):
        _set(history, entry, _then(_get(history, entry), span))


@inline
def record(history: int, settings: Settings, step: float) -> None:
    """Add an update, the optimizer's ``step``-th."""
    span = _of_one_update(form_of(history), settings, step)
    before = now_of(history)
    young = FIRST_RECENT + before % RECENT + 1
    _extend(history, _SINCE_FOLD, ORIGIN + 1, span)
    _extend(history, young - before % _FOLD, young, span)
    float64s(history, 2)[NOW] = now = before + 1
    if now % _FOLD == 0:
        span = _get(history, _SINCE_FOLD)
        _extend(history, FIRST_RECENT, young - before % _FOLD, span)
        _extend(history, young, FIRST_RECENT + min(now, RECENT), span)
        _extend(history, FIRST_ERA, FIRST_ERA + min(before // ERA + 1, ERAS), span)
        _set(history, _SINCE_FOLD, NOTHING)
    _set(history, FIRST_RECENT + now % RECENT, NOTHING)
    if now % ERA == 0:
        _set(history, FIRST_ERA + now // ERA % ERAS, NOTHING)


@inline
def age_of(history: int, stamp: int) -> np.int64:
    """Return the number of updates since a stamp, of which a row holds the low 32 bits."""
    return (now_of(history) - np.int64(stamp)) & 0xFFFFFFFF


@inline
def over(history: int, age: int) -> Span:
    """Return the span of the last ``age`` updates. No age makes it read outside the history."""
    now = now_of(history)
    stamp = np.uint64(now - age)
    recent = stamp % np.uint64(RECENT)
    era = stamp // np.uint64(ERA) % np.uint64(ERAS)
    entry = FIRST_RECENT + np.int64(recent) if age < RECENT else FIRST_ERA + np.int64(era)
    span = _get(history, entry)
    return span if age < now & (_FOLD - 1) else _then(span, _get(history, _SINCE_FOLD))


@inline
def from_origin(history: int) -> Span:
    return _get(history, ORIGIN)


@kernel
def record_update(history: ndarray, settings: ndarray) -> None:
    """Add an update that was made elsewhere. ``settings`` has the numbers of `Settings`."""
    record(address(history), settings_at(address(settings)), 1.0)


@kernel
def spans(history: ndarray, stamps: ndarray, result: ndarray) -> None:
    """Fill float64 ``[len(stamps), FIELDS]``."""
    for i, stamp in enumerate(stamps):
        span = over(address(history), age_of(address(history), stamp))
        _set(address(result), i, span)


@kernel
def expiring(now: int, stamps: ndarray, result: ndarray) -> None:
    """When an era begins at step ``now``, which stamps' spans will be dropped before the next."""
    for i in range(len(stamps)):
        age = (now - np.int64(stamps[i])) & 0xFFFFFFFF
        result[i] = (age > ERA) & ((stamps[i] % ERA != 0) | (age >= (ERAS - 1) * ERA))
