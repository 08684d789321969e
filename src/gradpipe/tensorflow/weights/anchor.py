"""The weight that stands for a table, on TensorFlow."""

from __future__ import annotations

import random
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from gradpipe.common.saved import Arrays
from gradpipe.keras_base.anchor import BaseAnchor, link_of
from gradpipe.keras_base.placeholder import TableCopy, cannot_write, is_readable, readable
from gradpipe.tables.base_table import BaseTable
from gradpipe.tensorflow.graph import Tensor, in_session_graph
from gradpipe.tensorflow.saving.graph_saving import SavedTable
from gradpipe.tensorflow.saving.keras_files import TableLink

from . import placeholder

_anchors: weakref.WeakValueDictionary[int, Anchor] = weakref.WeakValueDictionary()


def draw_seed() -> int:
    """Draw from Python's generator, as Keras does. Under a strategy, the first worker's counts."""
    seed = random.getrandbits(62)
    if tf.distribute.has_strategy() and not in_session_graph():
        with tf.init_scope():
            seed = int(tf.Variable(seed, dtype=tf.int64, trainable=False).numpy())
    return seed


class Anchor(BaseAnchor):
    """Its gradient is ``IndexedSlices`` of the table's ids and their rows' gradients.

    It has no rows, so that the zeros which TensorFlow makes up for a branch that does not use it
    name no id.
    """

    link: TableLink

    def __init__(self, table: BaseTable) -> None:
        self.link = TableLink(table)
        self.store = table.store
        super().__init__("zeros", (0, table.dim), "float32", autocast=False, name="embeddings")
        self.value.gradpipe_link = self.link
        placeholder.guard(self.value)
        self.graph = tf.compat.v1.get_default_graph() if in_session_graph() else None
        self.saved_table = None if self.graph is None else SavedTable(self.value, self.link)
        _anchors[id(table)] = self

    @classmethod
    def of(cls, table: BaseTable) -> Anchor:
        existing = _anchors.get(id(table))
        graph = tf.compat.v1.get_default_graph() if in_session_graph() else None
        return existing if existing is not None and existing.graph is graph else cls(table)

    def _is_traced(self, value: Tensor) -> bool:
        return tf.inside_function() or tf.is_symbolic_tensor(value)

    def watched(self) -> Tensor:
        """Return an empty tensor, through which a lookup's gradient reaches this weight."""
        if link_of(self.value) is None:  # Keras's stateless_call has replaced the value.
            raise cannot_write(self.path)
        with readable():
            return tf.convert_to_tensor(self.value)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Tensor:
        if is_readable():
            return super().__tf_tensor__(dtype, name)
        return tf.convert_to_tensor(self._read(), dtype, name=name)


def _stamp(row: np.ndarray, arrays: Arrays | None) -> TableCopy | np.ndarray:
    """Open a table's entry in a ``get_weights()`` that release 0.1.0 pickled."""
    return row if arrays is None else TableCopy(row.shape[1], arrays)
