"""Adam for dense gradients and lazy Adam for sparse ones."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from gradpipe.keras_base.common import is_embedding, path_of
from gradpipe.keras_base.training.sparse_adam import BaseSparseAdam, present_value
from gradpipe.keras_base.training.stock_settings import clips_of, refuse_constraint
from gradpipe.processors.selection import ScaleGradient
from gradpipe.tensorflow.graph import Tensor, Variable, plain_python, whole_step

from .backend import merge_natively
from .memory import as_tensor
from .pairs import process_pairs
from .slices import known_distinct
from .variables import get_rows, raw, set_rows


@keras.saving.register_keras_serializable("gradpipe")
class SparseAdam(BaseSparseAdam):
    """``keras.optimizers.Adam``, but a sparse gradient changes only its own rows.

    Repeated ids are summed before clipping. Only those rows decay, and only their moments move.
    It takes Adam's arguments and uses native operations only. Tables need the `Optimizer` wrapper.

    ``learning_rate``, ``beta_1`` and ``beta_2`` may each be a tensor, a variable, or a function of
    no arguments.

    Args:
        bias_correction: ``"global"`` corrects by the optimizer's step count. ``"per_row"`` uses
            each row's own, so that a row's first step has the same size whenever it comes.

    Example:
        >>> layer = keras.layers.Embedding(3, 1, "zeros")
        >>> model = keras.Sequential([keras.Input((), dtype="int32"), layer])
        >>> model.compile(gk.SparseAdam(0.1), "mse")
        >>> _ = model.fit(np.array([1, 1]), np.ones(2), verbose=0)
        >>> layer.get_weights()[0].ravel().round(3)
        array([0. , 0.1, 0. ], dtype=float32)
    """

    @plain_python
    def apply(
        self, grads: Sequence[Tensor], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        if trainable_variables is None:
            variables = list(self._trainable_variables)
        else:
            variables = list(trainable_variables)
        if len(variables) == len(grads):  # Otherwise Keras raises its own error.
            grads = self._unscaled_and_clipped(list(zip(grads, variables, strict=True)))
        with whole_step():
            super().apply(grads, trainable_variables)

    def _unscaled_and_clipped(self, pairs: list[tuple[Tensor, Variable]]) -> list[Tensor]:
        for grad, variable in pairs:
            is_regularized = getattr(variable, "regularizer", None) is not None
            if isinstance(grad, tf.IndexedSlices):
                refuse_constraint(variable)
            elif grad is not None and is_embedding(variable) and is_regularized:
                warn_dense(path_of(variable))
        processors = clips_of(self)
        if self._scale:
            processors.insert(0, ScaleGradient((".*", 1 / self._scale), False))
        if processors:
            pairs = process_pairs(pairs, processors)
        return [grad for grad, _ in pairs]

    def update_step(self, gradient: Tensor, variable: Variable, learning_rate: Tensor) -> None:
        index = self._get_variable_index(variable)
        variable = raw(variable)
        dtype = variable.dtype
        ids = None
        if isinstance(gradient, tf.IndexedSlices):
            if known_distinct(gradient):
                ids = gradient.indices
                gradient = gradient.values
            else:
                ids, gradient, _ = merge_natively(gradient.indices, gradient.values)
        gradient = tf.cast(gradient, dtype)
        rate = tf.cast(learning_rate, dtype)

        def change_slot(slots: Sequence[Variable], function: Callable[[Tensor], Tensor]) -> Tensor:
            return _change(self._copy_beside(variable, slots[index]), ids, function)

        step = tf.cast(self.iterations + 1, tf.float64)
        if self.bias_correction == "per_row":
            steps = change_slot(self._row_steps, lambda count: count + 1)
            shape = [-1] + [1] * (len(variable.shape) - 1) if len(variable.shape) else []
            step = tf.reshape(tf.cast(steps, tf.float64), shape)
        beta_1 = as_tensor(present_value(self.beta_1), tf.float64)
        beta_2 = as_tensor(present_value(self.beta_2), tf.float64)
        size = rate * tf.cast(tf.sqrt(1 - beta_2**step) / (1 - beta_1**step), dtype)
        mean_share = tf.cast(1 - beta_1, dtype)
        square_share = tf.cast(1 - beta_2, dtype)
        mean = change_slot(self._momentums, lambda m: m + (gradient - m) * mean_share)
        square = change_slot(self._velocities, lambda v: v + (gradient**2 - v) * square_share)
        if self.amsgrad:
            square = change_slot(self._velocity_hats, lambda peak: tf.maximum(peak, square))
        decays = self.weight_decay is not None and self._use_weight_decay(variable)
        shrink = 1 - rate * self.weight_decay if decays else 1
        descent = mean * size / (tf.sqrt(square) + self.epsilon)
        _change(variable, ids, lambda rows: rows * shrink - descent)

    def _copy_beside(self, variable: tf.Variable, slot: Variable) -> Any:
        """Return the copy of a slot that is on a variable's device. A strategy makes several."""
        copies = self._distribution_strategy.experimental_local_results(raw(slot))
        return next((copy for copy in copies if copy.device == variable.device), copies[0])


def _change(target: Variable, ids: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function to a variable's rows at ``ids``, or with None to all, and return those."""
    if ids is None:
        value = function(tf.convert_to_tensor(target))
        target.assign(value)
        return value
    rows = function(get_rows(target, ids))
    set_rows(target, ids, rows)
    return rows


def warn_dense(name: str) -> None:
    warnings.warn(
        f"The gradient of {name} is dense, so every row is updated. A regulariser or a tied layer "
        "uses the whole matrix: use weight_decay, or an activity regulariser.",
        stacklevel=2,
    )
