"""Optimizers, described as settings of the update kernels.

Front ends translate their optimizers with these functions. There are two kinds of weight decay:
``l2`` adds ``l2 * row`` to the gradient, and ``decay`` multiplies the row by ``1 - lr * decay``
before the step.
"""

from __future__ import annotations

from typing import NamedTuple

from gradpipe.kernels import rules
from gradpipe.kernels.rules import RowRule, Settings

from .slots import Slot, Slots

_ROW_STEPS = Slot("steps", per_element=False)  # How many updates the row itself has had.


class Formula(NamedTuple):
    """An optimizer: its kernel, its state (per-element slots first), and settings."""

    rule: RowRule
    slots: Slots
    settings: Settings

    @property
    def states(self) -> int:
        """The number of per-element slots."""
        count = len(self.slots)
        if count and not self.slots[-1].per_element:  # Only the last can be one number.
            count -= 1
        return count

    def maximizing(self) -> Formula:
        """Return the same formula with the gradient's sign turned, so that it climbs."""
        return self._replace(settings=self.settings._replace(sign=-1.0))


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
    """Describe gradient descent, with or without momentum.

    PyTorch's buffer sums gradients. With ``rate_inside`` it sums steps, as Keras's does. The two
    cannot stand in for each other, so their slots have different names.
    """
    shrink = 1 - lr * decay
    if momentum == 0:
        return Formula(rules.sgd, (), Settings(lr, l2=l2, shrink=shrink))
    if rate_inside:
        slots = [Slot("velocity")]
        grad_share = -lr
        buffer_step = 1.0
    else:
        slots = [Slot("momentum")]
        grad_share = 1 - dampening
        buffer_step = -lr
    if dampening:  # A row's first gradient is not dampened, so each row counts its steps.
        slots.append(_ROW_STEPS)
    settings = Settings(
        lr,
        l2=l2,
        shrink=shrink,
        counts_steps=bool(dampening),
        momentum=momentum,
        grad_share=grad_share,
        buffer_step=buffer_step * momentum if nesterov else buffer_step,
        grad_step=-lr if nesterov else 0.0,
    )
    return Formula(rules.momentum, tuple(slots), settings)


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
    """Describe ``sum += g * g``, followed by ``row -= lr * g / (sqrt(sum + eps_inside) + eps)``."""
    slot = Slot("accumulator", initial, additive=True)
    settings = Settings(lr, lr_decay, l2=l2, shrink=1 - lr * decay, eps=eps, eps_inside=eps_inside)
    return Formula(rules.adagrad, (slot,), settings)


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
    """Describe Adam. With ``per_row``, its bias correction goes by each row's count of steps.

    PyTorch adds ``eps`` to ``sqrt(v)`` after the bias correction. Keras adds ``raw_eps`` before it.
    """
    settings = Settings(
        lr,
        l2=l2,
        shrink=1 - lr * decay,
        counts_steps=per_row,
        eps=eps,
        raw_eps=raw_eps,
        beta1=beta1,
        beta2=beta2,
    )
    slots = [Slot("m"), Slot("v")]
    if amsgrad:
        slots.append(Slot("v_max"))
    if per_row:
        slots.append(_ROW_STEPS)
    return Formula(rules.amsgrad if amsgrad else rules.adam, tuple(slots), settings)


def rowwise_adagrad(lr: float, *, initial: float, eps: float, l2: float) -> Formula:
    """Describe ``sum += mean(g * g)``, followed by ``row -= lr * g / (sqrt(sum) + eps)``."""
    slot = Slot("row_accumulator", initial, per_element=False, additive=True)
    return Formula(rules.rowwise_adagrad, (slot,), Settings(lr, l2=l2, eps=eps))


def ftrl(lr: float, *, initial: float, l1: float, l2: float, beta: float) -> Formula:
    """Describe FTRL-Proximal with a square-root rate, and Keras's meaning of ``l2``."""
    slots = Slot("accumulator", initial, additive=True), Slot("linear", additive=True)
    settings = Settings(lr, l1_penalty=l1, l2_penalty=2 * l2, smoothing=beta)
    return Formula(rules.ftrl, slots, settings)
