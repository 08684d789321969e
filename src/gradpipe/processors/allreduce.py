"""Data-parallel training."""

from __future__ import annotations

from dataclasses import dataclass

from gradpipe.common import checks
from gradpipe.common.config import register
from gradpipe.pipeline.context import Context
from gradpipe.pipeline.gradients import Gradients
from gradpipe.pipeline.processor import GradientProcessor


@register
@dataclass(frozen=True)
class AllReduce(GradientProcessor):
    """Combine the workers' gradients, which makes any optimizer data-parallel.

    On one process it does nothing. List it after `Accumulate` to reduce once for each window.

    Args:
        op: ``"mean"`` (weighted by each worker's ``weight``) or ``"sum"``, of the gradients as
            given. None is the mean of the workers' own mean losses: it also undoes Keras's
            division of the loss by the number of replicas.
        compression: ``"fp16"`` or ``"bf16"`` halves the bytes sent.

    Example:
        The same program runs alone and under ``torchrun``:

        >>> processors = [gp.AllReduce(compression="bf16"), gp.GlobalNormClip(1.0)]
        >>> gp.process(processors, {"w": [3.0, 4.0]})
        {'w': array([0.6, 0.8])}
    """

    op: str | None = None
    compression: str | None = None
    role = "reduce"

    def __post_init__(self) -> None:
        checks.choice("AllReduce's op", self.op, (None, "mean", "sum"))
        checks.choice("AllReduce's compression", self.compression, (None, "fp16", "bf16"))

    def process(self, grads: Gradients, context: Context) -> Gradients:
        return context.all_reduce(grads, self.op, self.compression)

    def on_continue(self, grads: Gradients, context: Context) -> Gradients:
        """Reduce now if a subclass's ``process`` has not called this class's."""
        return grads if context.reduced else context.all_reduce(grads, self.op, self.compression)

    def sums_replicas(self) -> bool:
        return self.op == "sum"
