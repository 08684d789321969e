"""What may not be done with a table's gradient.

It cannot be made dense or differentiated, nor applied if it lacks ids that should have learned.
"""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradpipe.keras_base.placeholder import NotAMatrix
from gradpipe.pipeline.backend import Backend
from gradpipe.tables.stores.group import cannot_teach
from gradpipe.tensorflow.graph import Tensor, callback

MADE_DENSE = (
    "was made dense, which loses its ids. Pass it on as tf.IndexedSlices, keep the table out of "
    "penalties, and change or accumulate gradients with processors."
)
_UNTAUGHT = secrets.randbits(63)  # Drawn in each process, so that no id is reserved.
_REMEDY = (
    "Call its layer with training=True, or freeze it with trainable = False. For batch "
    "normalisation in inference mode, freeze those layers instead of passing training=False."
)


def dense_shape(dim: int) -> Tensor:
    """Make the shape of a table's slices. It marks them, since stock code passes it on."""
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


def marked_untaught(slices: tf.IndexedSlices, untaught: Tensor) -> tf.IndexedSlices:
    """Mark the gradient of a lookup outside training, if ids without a row were left out of it.

    Taking such a gradient is fine, and applying it is not. The mark is one more id, with a row of
    zeros, since nothing else survives the sums and the functions that lie in between.
    """
    if tf.executing_eagerly() and not untaught:
        return slices
    count = tf.cast(untaught, tf.int32)
    ids = tf.concat([slices.indices, tf.fill([count], tf.constant(_UNTAUGHT, tf.int64))], 0)
    rows = tf.concat([slices.values, tf.zeros([count, slices.values.shape[1]])], 0)
    return tf.IndexedSlices(rows, ids, slices.dense_shape)


def refuse_untaught(names: Sequence[str], ids: Sequence[Tensor], ops: Backend) -> None:
    """Fail the step if any of these tables' gradients has the mark of `marked_untaught`."""
    is_mark = [tf.equal(tf.cast(table_ids, tf.int64), _UNTAUGHT) for table_ids in ids]
    marked: Tensor = tf.stack([tf.reduce_any(flags) for flags in is_mark])
    messages = [str(cannot_teach(name, _REMEDY)) for name in names]
    ops.check(tf.reduce_any(marked), RuntimeError, messages, tf.argmax(marked))
