"""Gradient accumulation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from gradpipe.common import checks
from gradpipe.common.config import register
from gradpipe.pipeline.context import Context
from gradpipe.pipeline.gradients import Gradients
from gradpipe.pipeline.processor import GradientProcessor


@register
@dataclass(frozen=True)
class Accumulate(GradientProcessor):
    """Hold gradients back for ``steps`` calls, then pass on ``sum(w * g) / sum(w)``.

    So several small batches give the update of one large batch. ``w`` is each call's ``weight``,
    such as its number of examples. Sparse gradients stay sparse, and half-precision ones are summed
    in float32. Processors listed after this one run once for each window of calls.

    Args:
        steps: The calls in a window. ``optimizer.flush()`` ends one early.
        reduction: ``"mean"``, or ``"sum"`` for ``sum(g)``.

    Example:
        >>> processors, state = [gp.Accumulate(2)], {}
        >>> gp.process(processors, {"w": [1.0]}, weight=3, state=state)
        {}
        >>> gp.process(processors, {"w": [5.0]}, weight=1, state=state)
        {'w': array([2.])}
    """

    steps: int
    reduction: str = "mean"
    role = "window"

    def __post_init__(self) -> None:
        checks.integer("Accumulate's steps", self.steps)
        checks.choice("Accumulate's reduction", self.reduction, ("mean", "sum"))

    def initial_state(self) -> Mapping[str, float]:
        return {"count": 0, "weight": 0.0}

    def process(self, grads: Gradients, context: Context) -> Gradients:
        state = context.state
        context.add_to_window(grads, context.weight if self.reduction == "mean" else 1.0)
        count = state["count"] + 1
        state["count"] = count
        state["weight"] += context.weight
        if not context.flushing:
            context.hold_if(count < self.steps, "accumulating")
        return grads

    def on_continue(self, grads: Gradients, context: Context) -> Gradients:
        """End the window: empty it, and pass on its sum or its weighted mean."""
        total_weight = context.state["weight"]
        context.weight = total_weight
        context.state["count"] = 0
        context.state["weight"] = 0.0
        sums = context.take_window(grads)
        if self.reduction == "sum":
            return sums
        divisor = context.ops.where(total_weight > 0, total_weight, 1.0)
        return sums.scaled(1 / divisor)
