"""Fused update rules that a table can have for itself, whatever optimizer trains the rest.

    DynamicEmbedding(64, rule=gp.rules.RowwiseAdagrad(0.05))

``lr`` is a number, or a function of how many updates the table has had (0 for the first).
The formulas are the same in every framework; SGD, Adagrad and Adam follow PyTorch's.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields

from gradpipe.common import checks
from gradpipe.common.config import register
from gradpipe.optim import formulas
from gradpipe.optim.formulas import Formula
from gradpipe.optim.slots import Slots

__all__ = ["SGD", "Adagrad", "Adam", "Ftrl", "RowwiseAdagrad"]


@dataclass(frozen=True)
class Rule:
    """The base of the rules. It holds the rate, and checks that no setting is negative."""

    lr: float | Callable[[int], float]

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            is_fixed_rate = field.name == "lr" and not callable(value)
            if is_fixed_rate or field.type == "float":
                checks.number(f"{type(self).__name__}'s {field.name}", value, 0)

    def _formula(self, lr: float) -> Formula:
        """Describe this rule to the kernels, with ``lr`` as its present rate."""
        raise NotImplementedError


@register
@dataclass(frozen=True)
class SGD(Rule):
    """Gradient descent: ``b = momentum * b + g``, and then ``row -= lr * b``.

    Args:
        lr: The rate, or a function that gives it from the table's number of updates.
        momentum: With 0, a row has no state.
        nesterov: Whether to step by ``g + momentum * b`` instead.
        weight_decay: This times the row is added to ``g``.

    Example:
        >>> table = gp.Table(1, initializer=0.0, rule=gp.rules.SGD(0.5, momentum=0.5))
        >>> for _ in range(2):  # Steps of 0.5 and 0.75.
        ...     table.apply_gradients([7], [[1.0]])
        >>> table.lookup(7)
        array([-1.25], dtype=float32)
    """

    _: KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    def _formula(self, lr: float) -> Formula:
        return formulas.sgd(
            lr, momentum=self.momentum, nesterov=self.nesterov, l2=self.weight_decay
        )


@dataclass(frozen=True)
class _Adaptive(Rule):
    """The settings that `Adagrad` and `RowwiseAdagrad` share."""

    _: KW_ONLY
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    weight_decay: float = 0.0


@register
@dataclass(frozen=True)
class Adagrad(_Adaptive):
    """Steps that shrink with use: ``s += g * g``, and then ``row -= lr * g / (sqrt(s) + eps)``.

    Args:
        lr: The rate, or a function that gives it from the table's number of updates.
        initial_accumulator_value: A new row's ``s``.
        eps: It keeps the divisor above zero.
        weight_decay: This times the row is added to ``g``.

    Example:
        >>> table = gp.Table(2, initializer=0.0, rule=gp.rules.Adagrad(0.5))
        >>> table.apply_gradients([7], [[1.0, 7.0]])
        >>> table.lookup(7)
        array([-0.5, -0.5], dtype=float32)
    """

    def _formula(self, lr: float) -> Formula:
        initial = self.initial_accumulator_value
        return formulas.adagrad(lr, initial=initial, eps=self.eps, l2=self.weight_decay)


@register
@dataclass(frozen=True)
class RowwiseAdagrad(_Adaptive):
    """`Adagrad` with one sum for each row, ``s += mean(g * g)``, and so about half its memory.

    Its arguments are those of `Adagrad`.

    Example:
        >>> table = gp.Table(2, initializer=0.0, rule=gp.rules.RowwiseAdagrad(0.5))
        >>> table.apply_gradients([7], [[1.0, 7.0]])  # s is 25.
        >>> table.lookup(7).round(3)
        array([-0.1, -0.7], dtype=float32)
    """

    def _formula(self, lr: float) -> Formula:
        initial = self.initial_accumulator_value
        return formulas.rowwise_adagrad(lr, initial=initial, eps=self.eps, l2=self.weight_decay)


@register
@dataclass(frozen=True)
class Adam(Rule):
    """Adam (Kingma and Ba, 2015), which is lazy unless the table has ``catch_up``.

    With ``m`` and ``v`` the moving averages of ``g`` and ``g * g``, at step ``t``::

        row -= lr * (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)

    Args:
        lr: The rate, or a function that gives it from the table's number of updates.
        betas: The share of ``m`` and of ``v`` that each step keeps.
        eps: It keeps the divisor above zero.
        weight_decay: The row is first multiplied by ``1 - lr * weight_decay``, as in AdamW.
        amsgrad: Whether to divide by the largest ``v`` so far.
        bias_correction: With ``"global"``, ``t`` counts the table's updates, and with
            ``"per_row"`` the row's own.

    Example:
        >>> table = gp.Table(2, initializer=0.0, rule=gp.rules.Adam(0.1))
        >>> table.apply_gradients([7], [[0.5, -80.0]])  # A first step has the size of the rate.
        >>> table.lookup(7).round(3)
        array([-0.1,  0.1], dtype=float32)
    """

    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    bias_correction: str = "global"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.adam("Adam", self.betas, self.bias_correction)

    def _formula(self, lr: float) -> Formula:
        return formulas.adam(
            lr,
            *self.betas,
            eps=self.eps,
            amsgrad=self.amsgrad,
            per_row=self.bias_correction == "per_row",
            decay=self.weight_decay,
        )


@register
@dataclass(frozen=True)
class Ftrl(Rule):
    """FTRL-Proximal (McMahan et al., 2013), as Keras's ``Ftrl``, which can keep values at zero.

    With ``n`` the sum of ``g * g``, and ``before`` its value before this step::

        z += g - (sqrt(n) - sqrt(before)) / lr * row
        row = (clip(z, -l1, l1) - z) / ((beta + sqrt(n)) / lr + 2 * l2)

    Args:
        lr: The rate, or a function that gives it from the table's number of updates.
        l1: The L1 penalty. A value is exactly zero while ``|z|`` is below it.
        l2: The L2 penalty.
        beta: It makes a row's first steps smaller.
        initial_accumulator_value: A new row's ``n``.

    Example:
        >>> rule = gp.rules.Ftrl(1.0, l1=1.0, initial_accumulator_value=9.0)
        >>> table = gp.Table(2, initializer=0.0, rule=rule)
        >>> table.apply_gradients([7], [[0.5, -4.0]])
        >>> table.lookup(7).round(3)
        array([0. , 0.6], dtype=float32)
    """

    _: KW_ONLY
    l1: float = 0.0
    l2: float = 0.0
    beta: float = 0.0
    initial_accumulator_value: float = 0.1

    def _formula(self, lr: float) -> Formula:
        initial = self.initial_accumulator_value
        return formulas.ftrl(lr, initial=initial, l1=self.l1, l2=self.l2, beta=self.beta)


def formula_of(rule: Rule, updates: Callable[[], int]) -> Formula:
    """Return the rule's formula for the next update.

    ``updates`` gives the table's step count. It is called only if the rate has a schedule.
    """
    label = f"{type(rule).__name__}'s lr"
    lr = rule.lr
    if callable(lr):
        count = updates()
        label += f" at update {count}"
        lr = float(lr(count))
    checks.number(label, lr, 0, above=isinstance(rule, Ftrl))  # FTRL divides by its rate.
    return rule._formula(lr)


def any_formula_of(rule: Rule) -> Formula:
    """Return the rule's formula at a made-up rate, for questions that no rate affects."""
    return rule._formula(1.0)


def slots_of(rule: Rule) -> Slots:
    return any_formula_of(rule).slots
