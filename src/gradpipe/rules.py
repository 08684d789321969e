"""Fused update rules that a table can have for itself, whatever optimizer trains the rest.

    DynamicEmbedding(64, rule=gp.rules.RowwiseAdagrad(0.05))

``lr`` is a number, or a function of how many updates the table has had (0 for the first).
The formulas are the same in both frameworks; SGD, Adagrad and Adam follow PyTorch's.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields

from . import _checks
from ._config import register
from .update import formulas
from .update.formulas import Formula
from .update.slots import Slots

__all__ = ["SGD", "Adagrad", "Adam", "Ftrl", "RowwiseAdagrad"]


@dataclass(frozen=True)
class Rule:
    """What all rules have: a rate."""

    lr: float | Callable[[int], float]

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type == "float" or (field.name == "lr" and not callable(value)):
                _checks.number(f"{type(self).__name__}'s {field.name}", value, 0)

    def _at(self, lr: float) -> Formula:
        raise NotImplementedError


@register
@dataclass(frozen=True)
class SGD(Rule):
    """Gradient descent, with optional momentum. ``weight_decay`` is added to the gradient."""

    _: KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    def _at(self, lr: float) -> Formula:
        return formulas.sgd(
            lr, momentum=self.momentum, nesterov=self.nesterov, l2=self.weight_decay
        )


@dataclass(frozen=True)
class _Adaptive(Rule):
    _: KW_ONLY
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    weight_decay: float = 0.0


@register
@dataclass(frozen=True)
class Adagrad(_Adaptive):
    """``row -= lr * g / (sqrt(sum of g * g) + eps)``. ``weight_decay`` is added to the gradient."""

    def _at(self, lr: float) -> Formula:
        initial = self.initial_accumulator_value
        return formulas.adagrad(lr, initial=initial, eps=self.eps, l2=self.weight_decay)


@register
@dataclass(frozen=True)
class RowwiseAdagrad(_Adaptive):
    """Adagrad with one sum for each row, of the mean of ``g * g``: half of Adagrad's memory."""

    def _at(self, lr: float) -> Formula:
        initial = self.initial_accumulator_value
        return formulas.rowwise_adagrad(lr, initial=initial, eps=self.eps, l2=self.weight_decay)


@register
@dataclass(frozen=True)
class Adam(Rule):
    """Adam, lazy unless the table has ``catch_up``. ``weight_decay`` is decoupled, as in AdamW."""

    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    bias_correction: str = "global"

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.adam("Adam", self.betas, self.bias_correction)

    def _at(self, lr: float) -> Formula:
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
    """FTRL-Proximal (McMahan et al., 2013), as Keras's ``Ftrl``. ``l1`` makes rows sparse."""

    _: KW_ONLY
    l1: float = 0.0
    l2: float = 0.0
    beta: float = 0.0
    initial_accumulator_value: float = 0.1

    def _at(self, lr: float) -> Formula:
        initial = self.initial_accumulator_value
        return formulas.ftrl(lr, initial=initial, l1=self.l1, l2=self.l2, beta=self.beta)


def formula_of(rule: Rule, updates: Callable[[], int]) -> Formula:
    """The rule's present formula. ``updates`` gives the table's step count, if that is needed."""
    name, lr = f"{type(rule).__name__}'s lr", rule.lr
    if callable(lr):
        count = updates()
        name, lr = f"{name} at update {count}", float(lr(count))
    _checks.number(name, lr, 0, above=isinstance(rule, Ftrl))  # FTRL divides by its rate.
    return rule._at(lr)


def any_formula_of(rule: Rule) -> Formula:
    """For what does not depend on the rate."""
    return rule._at(1.0)


def slots_of(rule: Rule) -> Slots:
    return any_formula_of(rule).slots
