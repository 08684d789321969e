"""The optimizer wrapper on JAX and PyTorch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import keras
from keras import ops

from gradpipe.keras.backends.current import BACKEND
from gradpipe.keras.training.core import OptimizerCore
from gradpipe.keras_base.common import Tensor, Variable
from gradpipe.keras_base.training.optimizer import ONE, BaseOptimizer
from gradpipe.pipeline.health import Health
from gradpipe.pipeline.ledger import Step
from gradpipe.pipeline.reduction import check_towers


@keras.saving.register_keras_serializable("gradpipe")
class Optimizer(BaseOptimizer):
    """As `gradpipe.tensorflow.Optimizer`. Its processors see NumPy arrays."""

    core_class = OptimizerCore

    @property
    def dynamic_scale(self) -> Any:
        """The loss scale, or None if the loss is not scaled."""
        return self._core.loss_scale_now() if self._scales() else None

    @property
    def updates(self) -> int:
        """How many updates have been applied."""
        BACKEND.finish()
        return super().updates

    @property
    def last_step(self) -> Step:
        """What the last `apply` or `flush` did. Read it outside compiled functions."""
        if BACKEND.is_traced(ops.zeros(())):
            raise RuntimeError(
                "last_step was read while tracing. Read it after the function returns."
            )
        BACKEND.finish()
        return self._core.pipeline.ledger.last_step

    def health(self) -> Health:
        """Each parameter's gradient size, clips and skips, with what looks wrong."""
        BACKEND.finish()
        return super().health()

    def stateless_apply(
        self,
        optimizer_variables: Sequence[Tensor],
        grads: Sequence[Tensor],
        trainable_variables: Sequence[Tensor],
        *,
        weight: Tensor = ONE,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Do as `apply` does, and return the next weights and state. Tables change in place."""
        if not self.built:
            raise ValueError("The optimizer is not built. Call optimizer.build(variables) first.")
        weights = [parameter.native for parameter in self._core.parameters]
        values = [*trainable_variables, *optimizer_variables]
        with keras.StatelessScope(
            list(zip([*weights, *self.variables], values, strict=True))
        ) as scope:
            self.apply(grads, weights, weight=weight)
        current = scope.get_current_value
        return list(map(current, weights)), list(map(current, self.variables))


def average_gradients(
    towers: Iterable[Iterable[tuple[Tensor, Variable]]],
) -> list[tuple[Tensor, Variable]]:
    """As `gradpipe.tensorflow.average_gradients`."""
    lists = [list(tower) for tower in towers]
    check_towers(lists)
    means = []
    for pairs in zip(*lists, strict=True):
        grads = [grad for grad, _ in pairs if grad is not None]
        means.append((sum(grads) / len(lists) if grads else None, pairs[0][1]))
    return means
