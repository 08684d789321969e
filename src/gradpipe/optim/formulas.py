"""Optimizers as settings of the update kernels.

Front ends describe their optimizers with these functions. ``l2`` adds ``l2 * row`` to the gradient;
``decay`` shrinks the row by ``lr * decay`` before the step.
"""

from __future__ import annotations

from typing import NamedTuple

from gradpipe.kernels import rules
from gradpipe.kernels.rules import Rule, Settings

from .slots import Slot, Slots

_ROW_STEPS = Slot("steps", per_element=False)
_MOMENTS = Slot("m"), Slot("v"), Slot("v_max")


class Formula(NamedTuple):
    """A kernel, the state that it keeps (per-element slots first), and its settings."""

    rule: Rule
    slots: Slots
    settings: Settings

    @property
    def states(self) -> int:
        """The number of per-element slots."""
        return len(self.slots) - (bool(self.slots) and not self.slots[-1].per_element)

    def maximizing(self) -> Formula:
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
    """PyTorch's buffer sums gradients. Keras's sums steps (``rate_inside``), under another name."""
    if momentum == 0:
        return Formula(rules.sgd, (), Settings(lr, l2=l2, shrink=1 - lr * decay))
    share, step = (-lr, 1.0) if rate_inside else (1 - dampening, -lr)
    settings = Settings(
        lr,
        l2=l2,
        shrink=1 - lr * decay,
        counts_steps=bool(dampening),  # A row's first gradient is not dampened.
        momentum=momentum,
        grad_share=share,
        buffer_step=step * momentum if nesterov else step,
        grad_step=-lr if nesterov else 0.0,
    )
    slots = (Slot("velocity" if rate_inside else "momentum"),) + (_ROW_STEPS,) * bool(dampening)
    return Formula(rules.momentum, slots, settings)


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
    settings = Settings(lr, lr_decay, l2=l2, shrink=1 - lr * decay, eps=eps, eps_inside=eps_inside)
    return Formula(rules.adagrad, (Slot("accumulator", initial, additive=True),), settings)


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
    slots = _MOMENTS[: 3 if amsgrad else 2] + (_ROW_STEPS,) * per_row
    return Formula(rules.amsgrad if amsgrad else rules.adam, slots, settings)


def rowwise_adagrad(lr: float, *, initial: float, eps: float, l2: float) -> Formula:
    """``sum += mean(g * g)``, then ``row -= lr * g / (sqrt(sum) + eps)``."""
    slot = Slot("row_accumulator", initial, per_element=False, additive=True)
    return Formula(rules.rowwise_adagrad, (slot,), Settings(lr, l2=l2, eps=eps))


def ftrl(lr: float, *, initial: float, l1: float, l2: float, beta: float) -> Formula:
    """FTRL-Proximal with a square-root rate, and Keras's meaning of ``l2``."""
    slots = Slot("accumulator", initial, additive=True), Slot("linear", additive=True)
    return Formula(
        rules.ftrl, slots, Settings(lr, l1_penalty=l1, l2_penalty=2 * l2, smoothing=beta)
    )
