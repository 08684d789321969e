"""Lazy Adam where an embedding's gradient is always dense."""

from __future__ import annotations

from collections.abc import Sequence

import keras
from keras import ops

from gradpipe.keras_base.common import Tensor, Variable, is_embedding
from gradpipe.keras_base.training.sparse_adam import BaseSparseAdam, present_value
from gradpipe.keras_base.training.stock_settings import refuse_constraint


def touched_rows(gradient: Tensor) -> Tensor:
    """Tell the rows of a batch from the others, by the only sign that a dense gradient has."""
    return ops.any(gradient != 0, axis=1, keepdims=True)


@keras.saving.register_keras_serializable("gradpipe")
class SparseAdam(BaseSparseAdam):
    """As `gradpipe.tensorflow.SparseAdam`. A row counts if its gradient is not zero."""

    _clip_gradients = keras.optimizers.Adam._clip_gradients

    def apply(
        self, grads: Sequence[Tensor], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        if self._scale:
            grads = [None if grad is None else grad / self._scale for grad in grads]
        super().apply(grads, trainable_variables)

    def update_step(self, gradient: Tensor, variable: Variable, learning_rate: Tensor) -> None:
        index = self._get_variable_index(variable)
        gradient = ops.cast(gradient, variable.dtype)
        rate = ops.cast(learning_rate, variable.dtype)
        touched = None
        if is_embedding(variable) and len(variable.shape) == 2:
            refuse_constraint(variable)
            touched = touched_rows(gradient)

        def change(target: Variable, value: Tensor) -> Tensor:
            if touched is not None:
                value = ops.where(
                    touched if len(target.shape) > 1 else touched[:, 0], value, target.value
                )
            target.assign(value)
            return value

        step = ops.cast(self.iterations + 1, "float32")
        if self.bias_correction == "per_row":
            steps = change(self._row_steps[index], self._row_steps[index] + 1)
            step = ops.reshape(
                ops.maximum(steps, 1), (*steps.shape, *[1] * (len(variable.shape) - 1))
            )
        beta_1 = present_value(self.beta_1)
        beta_2 = present_value(self.beta_2)
        size = rate * ops.sqrt(1 - ops.power(beta_2, step)) / (1 - ops.power(beta_1, step))
        means = self._momentums[index]
        squares = self._velocities[index]
        mean = change(means, means + (gradient - means.value) * (1 - beta_1))
        square = change(squares, squares + (gradient**2 - squares.value) * (1 - beta_2))
        if self.amsgrad:
            square = change(
                self._velocity_hats[index], ops.maximum(self._velocity_hats[index], square)
            )
        decays = self.weight_decay is not None and self._use_weight_decay(variable)
        shrink = 1 - rate * self.weight_decay if decays else 1
        change(variable, variable * shrink - mean * size / (ops.sqrt(square) + self.epsilon))
