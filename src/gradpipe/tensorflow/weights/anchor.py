"""The weight that stands for a table among a model's variables.

What stock code may do with it is decided here. Whatever else would use its values raises.
"""

from __future__ import annotations

import random
import weakref
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradpipe.common.saved import Arrays
from gradpipe.tables.base_table import BaseTable
from gradpipe.tables.stores.protocol import Store
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.graph import Tensor, Variable, in_session_graph
from gradpipe.tensorflow.saving.graph_saving import SavedTable
from gradpipe.tensorflow.saving.keras_files import TableLink

from . import placeholder
from .placeholder import Refused, TableCopy, cannot_read, cannot_write, is_readable, readable

_SHOWN_ROWS = 4096
_anchors: weakref.WeakValueDictionary[int, Anchor] = weakref.WeakValueDictionary()


def draw_seed() -> int:
    """Draw from Python's generator, as Keras does. Under a strategy, the first worker's counts."""
    seed = random.getrandbits(62)
    if tf.distribute.has_strategy() and not in_session_graph():
        with tf.init_scope():
            seed = int(tf.Variable(seed, dtype=tf.int64, trainable=False).numpy())
    return seed


def _refused_setting(name: str, remedy: str) -> property:
    def assign(anchor: Anchor, value: object) -> None:
        if value is not None:
            raise Refused(f"A {name} would not reach the rows of the table {anchor.path}. {remedy}")

    return property(lambda anchor: None, assign)


class Anchor(keras.Variable):
    """Its gradient is ``IndexedSlices`` of the table's ids and their rows' gradients.

    It has no rows, so that the zeros which TensorFlow makes up for a branch that does not use it
    name no id.
    """

    def __init__(self, table: BaseTable) -> None:
        self.link = TableLink(table)
        self.store = table.store
        super().__init__("zeros", (0, table.dim), "float32", autocast=False, name="embeddings")
        self.value.gradpipe_link = self.link
        placeholder.guard(self.value)
        self.graph = tf.compat.v1.get_default_graph() if in_session_graph() else None
        self.saveable = None if self.graph is None else SavedTable(self.value, self.link)
        _anchors[id(table)] = self

    @classmethod
    def of(cls, table: BaseTable) -> Anchor:
        """Return a table's weight, which all layers that share the table share."""
        existing = _anchors.get(id(table))
        graph = tf.compat.v1.get_default_graph() if in_session_graph() else None
        return existing if existing is not None and existing.graph is graph else cls(table)

    @property
    def overwrite_with_gradient(self) -> bool:
        """Every Keras optimizer asks this before it changes anything."""
        if not is_readable():
            raise Refused(
                f"{self.path} is a table, which a stock optimizer cannot train. Wrap the "
                "optimizer: gradpipe.tensorflow.Optimizer(optimizer), or set trainable = False."
            )
        return False

    regularizer = _refused_setting("regularizer", "Use weight_decay or an activity_regularizer.")
    constraint = _refused_setting("constraint", "Give the layer a max_norm.")

    def __repr__(self) -> str:
        return f"<{self.path}, which stands for a table. Its rows are in layer.table>"

    def watched(self) -> Tensor:
        """Return an empty tensor, through which a lookup's gradient reaches this weight."""
        if link_of(self.value) is None:  # Keras's stateless_call has replaced the value.
            raise cannot_write(self.path)
        with readable():
            return tf.convert_to_tensor(self.value)

    def numpy(self) -> TableCopy:
        """Return a copy of the table, which `assign` takes back. ``get_weights`` calls this."""
        return self.link.copy()

    def _read(self) -> np.ndarray:
        """Refuse code that takes this for the matrix.

        The ``TensorBoard`` callback cannot be told to leave a weight out, so it is shown some rows.
        """
        if quirks.tensorboard_is_reading():
            keys = np.sort(self.store.keys()[:_SHOWN_ROWS])
            if not len(keys):  # An image needs a row, and every id reads as this one.
                return np.zeros((1, self.store.dim), np.float32)
            return self.store.get(keys)[0].rows[:, : self.store.dim]
        if quirks.h5_format_is_reading():
            raise Refused(
                f"The legacy .h5 format cannot hold the table {self.path}. Save to a file whose "
                "name ends in .keras or .weights.h5."
            )
        raise cannot_read(self.path)

    def __array__(self, dtype: Any = None, *, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._read(), dtype)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Tensor:
        if is_readable():
            return super().__tf_tensor__(dtype, name)
        return tf.convert_to_tensor(self._read(), dtype, name=name)

    def assign(self, value: Tensor) -> Any:
        """Take what `numpy` gave, another table's weight, or a matrix for the ids 0, 1, 2..."""
        self.link.check_live()
        source = link_of(value)
        if source is self.link:
            return value
        if tf.inside_function() or tf.is_symbolic_tensor(value):  # It would happen once, at most.
            raise cannot_write(self.path)
        if source is not None:
            self.store.restore(source.copy().arrays)
        elif isinstance(value, TableCopy):
            self.link.restore(value)
        else:
            matrix = np.asarray(value)
            enough = matrix.ndim == 2 and len(matrix) >= max(self.store.count(), 1)
            if not enough or _is_stamp(matrix):
                raise cannot_write(self.path)
            self.link.table.upsert(np.arange(len(matrix)), matrix)
        return value


placeholder.refuse(Anchor, placeholder.OPERATORS, lambda anchor: cannot_read(anchor.path))
placeholder.refuse(Anchor, ("__eq__", "__ne__"), lambda anchor: cannot_read(anchor.path))
placeholder.refuse(Anchor, ("assign_add", "assign_sub"), lambda anchor: cannot_write(anchor.path))


def _stamp(row: np.ndarray, arrays: Arrays | None) -> TableCopy | np.ndarray:
    """Open a table's entry in a ``get_weights()`` that release 0.1.0 pickled."""
    return row if arrays is None else TableCopy(row.shape[1], arrays)


def _is_stamp(matrix: np.ndarray) -> bool:
    """Say whether this is the one row of a tiny number that NumPy's files kept of such an entry."""
    first = matrix.flat[0]
    return len(matrix) == 1 and 0 < first < 2.0**-36 and bool((matrix == first).all())


def link_of(variable: Variable) -> TableLink | None:
    if isinstance(variable, keras.Variable):
        return variable.link if isinstance(variable, Anchor) else None
    return getattr(variable, "gradpipe_link", None)


def store_behind(variable: Variable) -> Store | None:
    link = link_of(variable)
    return None if link is None else link.table.store
