"""What stock code may not do with a table's gradient: make it dense, or differentiate it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..pipeline.backend import Tensor
from .graph import callback
from .placeholder import NotAMatrix

MADE_DENSE = (
    "was made dense, which loses its ids. Pass it on as tf.IndexedSlices, keep the table out of "
    "penalties, and change or accumulate gradients with processors."
)


def dense_shape(dim: int) -> Tensor:
    """The shape for a table's ``IndexedSlices``. It marks them, since stock code passes it on."""
    shape = tf.constant((0, dim))
    shape.gradpipe_of_table = True
    return shape


def _is_of_table(slices: tf.IndexedSlices) -> bool:
    shape = slices.dense_shape
    if getattr(shape, "gradpipe_of_table", False):
        return True
    # The result of a tf.function has lost the mark. Only a table has ids but no rows.
    if not tf.executing_eagerly() or not tf.is_tensor(shape) or not tf.is_tensor(slices.indices):
        return False
    return slices.indices.dtype == tf.int64 and all(slices.indices.shape) and int(shape[0]) == 0


def _refuse_dense(slices: tf.IndexedSlices, *args: object, **kwargs: object) -> Any:
    if _is_of_table(slices):
        raise NotAMatrix(f"The gradient of a table {MADE_DENSE}")
    return NotImplemented


# TensorFlow's own conversion has priority 100, and takes all other slices.
tf.register_tensor_conversion_function(tf.IndexedSlices, _refuse_dense, priority=99)


def without_derivative(rows: Tensor, upstream: Tensor, name: str) -> Tensor:
    """Return ``rows``, which a callback made from ``upstream``, so that a derivative raises.

    TensorFlow would take it for zero. It also builds derivatives that nobody asks for, and runs
    them on zeros, so only other values are refused.
    """

    def refuse(second: np.ndarray) -> Sequence[np.ndarray]:
        if second.any():
            raise RuntimeError(
                f"The gradient of the table of {name} has no derivative. Penalise the gradient of "
                "the layer's output instead."
            )
        return [np.zeros((), np.float32)]

    @tf.custom_gradient
    def guarded(rows: Tensor, upstream: Tensor) -> tuple[Tensor, object]:
        def derivative(second: Tensor) -> tuple[None, Tensor]:
            (zero,) = callback(refuse, [tf.convert_to_tensor(second)], [tf.float32], ordered=False)
            return None, tf.fill(tf.shape(upstream), tf.reshape(zero, []))

        return rows, derivative

    return guarded(rows, upstream)
