"""Processors that look for missing and non-finite gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .. import _checks
from .._config import register
from .backend import Tensor
from .gradients import Gradients
from .processor import Context, Gate, GradientProcessor

NON_FINITE = "non-finite"


class FiniteCheck(GradientProcessor):
    """Marks the processors that belong before any clip."""


def non_finite(grads: Gradients) -> tuple[Tensor, Callable[[], Tensor]]:
    """Whether any gradient has a NaN or an infinity, and a way to get the parameter's index.

    The last such parameter is named: the backward pass spreads a fault towards the first.
    """
    ops, norms = grads._ops, grads._each_norm()

    def blame() -> Tensor:
        indices = ops.stack([entry.parameter.index for entry in grads._entries])
        finite = ops.isfinite(ops.stack(norms))
        faulty = ops.concat([ops.stack([-1]), ops.where(finite, -1.0, indices)])
        return ops.take(faulty, ops.argmax(faulty))

    return ~ops.isfinite(ops.hypot(norms)), blame


@register
@dataclass(frozen=True)
class FilterNoneGrad(GradientProcessor):
    """Drop missing gradients, with one warning that names them if ``verbose``."""

    verbose: bool = True

    def process(self, grads: Gradients, context: Context) -> Gradients:
        if self.verbose and grads.missing:
            context._run.pipeline.warn_once(
                f"No gradient for {', '.join(grads.missing)}: they are not trained in such steps."
            )
        return Gradients(grads._entries, grads._absent, grads._ops, grads._workers, False)


@register
@dataclass(frozen=True)
class RequireGradients(GradientProcessor):
    """Raise if a trainable parameter has no gradient."""

    def process(self, grads: Gradients, context: Context) -> Gradients:
        message = (
            "No gradient for {}. Usual causes: the loss does not depend on it; the way to the "
            "loss is detached, or passes through NumPy or an operation without a gradient; or it "
            "was used outside the tape or under no_grad. Freeze it if that is intended."
        )
        missing = grads.missing
        if missing and context._ops.traced:
            raise ValueError(message.format(", ".join(missing)))
        first = context._ops.stack([grads._absent[0].index if missing else -1])[0]
        context._gates.append(Gate(bool(missing), message, lambda: first, ValueError))
        return grads


@register
@dataclass(frozen=True)
class CheckGradient(FiniteCheck):
    """Raise on a NaN or an infinity, naming the parameter, before anything changes."""

    def process(self, grads: Gradients, context: Context) -> Gradients:
        faulty, blame = non_finite(grads)
        message = (
            "The gradient of {} has a NaN or an infinity, so nothing was updated. Check the "
            "batch and the learning rate, or use SkipNonFinite() to pass over such steps."
        )
        context._gates.append(Gate(faulty, message, blame, FloatingPointError))
        return grads


@register
@dataclass(frozen=True)
class SkipNonFinite(FiniteCheck):
    """Skip the whole update, on all workers, if any gradient has a NaN or an infinity.

    After ``max_consecutive`` skips in a row, the next such step raises.
    """

    max_consecutive: int = 100

    def __post_init__(self) -> None:
        _checks.integer("SkipNonFinite's max_consecutive", self.max_consecutive, 0)

    def initial_state(self) -> Mapping[str, Any]:
        return {"consecutive": 0}

    def process(self, grads: Gradients, context: Context) -> Gradients:
        faulty, blame = non_finite(grads)
        message = (
            f"Gradients were not finite in more than {self.max_consecutive} steps in a row, this "
            "time in {}. Training has probably diverged: lower the rate, or check the data."
        )
        hopeless = faulty
        if context._ops.known(faulty) is not False:
            hopeless = faulty & (context.state["consecutive"] >= self.max_consecutive)
        context._gates.append(Gate(faulty, NON_FINITE, blame))
        context._gates.append(Gate(hopeless, message, blame, FloatingPointError))
        return grads

    def _resume(self, grads: Gradients, context: Context) -> Gradients:
        context.state["consecutive"] = 0
        return grads

    def _stopped(self, context: Context) -> None:
        context.state["consecutive"] += 1
