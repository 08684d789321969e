"""Stepping gathered rows by a clone of a Keras optimizer, inside a graph."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from gradpipe.keras_base.training.row_stepper import BaseRowStepper
from gradpipe.pipeline.host.jobs import RowState, block_rows
from gradpipe.tensorflow.graph import Tensor

from .tables import RowOptimizer


class RowStepper(BaseRowStepper):
    def for_table(self, state: RowState, rate: Tensor) -> RowOptimizer:
        """Describe the clone's step at this rate."""

        def step(columns: list[Tensor], grads: Tensor, scalars: Tensor, is_new: Tensor) -> Any:
            for number, first_value in enumerate(self.slots.values(), 1):
                if first_value is None:
                    columns[number] = tf.where(is_new, columns[0], columns[number])
            return self.step(columns, grads, scalars, rate)

        return RowOptimizer(state, step)

    def _trace(self) -> None:
        rows = tf.TensorSpec([None, *self._shape], self._dtype)
        signature = [
            [rows] * (1 + len(self._slot_variables)),
            rows,
            tf.TensorSpec([len(self.scalars)], tf.float64),
            tf.TensorSpec([], tf.float32),
        ]
        self.step = tf.function(self._step, autograph=False).get_concrete_function(*signature)

    def _step_block(
        self, tensors: list[Tensor], grads: Tensor, scalars: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        variables = [self._scratch, *self._slot_variables]
        for variable, value in zip(variables, tensors, strict=True):
            variable.assign(value)
        for number, variable in enumerate(self._scalar_variables):
            variable.assign(tf.cast(scalars[number], variable.dtype))
        self._clone.apply([grads], [self._scratch])
        after = [tf.cast(variable.value, tf.float64) for variable in self._scalar_variables]
        return [variable.value.read_value() for variable in variables], tf.stack(after)

    def _step(
        self, tensors: list[Tensor], grads: Tensor, scalars: Tensor, rate: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """Return the rows and each slot after one step, and the scalars after it."""
        self._clone.learning_rate = rate
        return in_blocks(partial(self._step_block, scalars=scalars), tensors, grads, scalars)


def in_blocks(
    step: Callable[[list[Tensor], Tensor], tuple[list[Tensor], Tensor]],
    tensors: list[Tensor],
    grads: Tensor,
    scalars: Tensor,
) -> tuple[list[Tensor], Tensor]:
    """Pass any number of rows through a ``step`` that takes exactly `block_rows`, at least once."""
    shape = grads.shape.as_list()[1:]
    count = tf.shape(grads)[0]
    size = block_rows(shape)
    spare_row = tf.zeros([1, *shape], grads.dtype)  # It fills up the last block.
    grads = tf.concat([grads, spare_row], 0)
    tensors = [tf.concat([tensor, spare_row], 0) for tensor in tensors]

    def has_more(start: Tensor, *_: Tensor) -> Tensor:
        return start < tf.maximum(count, 1)

    def next_block(start: Tensor, wholes: list[Tensor], _: Tensor) -> tuple[Any, ...]:
        rows = tf.minimum(start + tf.range(size), count)
        blocks, after = step([tf.gather(whole, rows) for whole in wholes], tf.gather(grads, rows))
        wholes = [
            tf.tensor_scatter_nd_update(whole, rows[:, None], block)
            for whole, block in zip(wholes, blocks, strict=True)
        ]
        with tf.control_dependencies(wholes):
            return start + size, wholes, after

    start = 0, tensors, scalars
    _, results, after = tf.while_loop(has_more, next_block, start, parallel_iterations=1)
    return [result[:count] for result in results], after
