"""Reading and writing Keras's and TensorFlow's variables, whole or by rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from gradpipe.tensorflow.graph import Tensor, Variable, in_session_graph, in_xla


def raw(variable: Variable) -> Any:
    """Return the TensorFlow variable behind a Keras one."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def copies(variable: Variable) -> Sequence[Any]:
    """Return a variable's copy on each of this process's replicas."""
    return tf.distribute.get_strategy().experimental_local_results(raw(variable))


def assign_to_copies(variable: Variable, value: Tensor) -> None:
    for copy in copies(variable):
        copy.assign(tf.cast(value, copy.dtype))


def _share_reads(variable: Variable) -> None:
    """Keep TensorFlow from copying the whole variable for each dense read after a sparse access.

    Keras's ``Embedding`` reads it densely, so a step would cost as much as the matrix.
    """
    if not in_xla():
        tf.raw_ops.DisableCopyOnRead(resource=variable.handle)


def get_rows(variable: Variable, ids: Tensor) -> Tensor:
    """Gather rows by a dense read. A sparse one could overtake the model's, which would copy."""
    variable = copies(variable)[0]
    if in_session_graph():
        return tf.gather(variable, ids)
    _share_reads(variable)
    rows = tf.gather(tf.convert_to_tensor(variable), ids)
    with tf.control_dependencies([rows]):  # A later write would copy while the read is in use.
        _share_reads(variable)
    return rows


def set_rows(variable: Variable, ids: Tensor, rows: Tensor) -> None:
    """Write rows in place."""
    variable.scatter_update(tf.IndexedSlices(rows, ids))
    _share_reads(variable)
