"""The weight that stands for a table among a model's variables.

What stock code may do with it is decided here. Whatever else would use its values raises.
"""

from __future__ import annotations

from typing import Any, Self

import keras
import numpy as np

from gradpipe.keras_base import quirks
from gradpipe.keras_base.common import Tensor, Variable
from gradpipe.keras_base.placeholder import (
    OPERATORS,
    Refused,
    TableCopy,
    cannot_read,
    cannot_write,
    is_readable,
    refuse,
)
from gradpipe.keras_base.saving.links import BaseLink
from gradpipe.tables.base_table import BaseTable
from gradpipe.tables.stores.protocol import Store

_SHOWN_ROWS = 4096


def _refused_setting(name: str, remedy: str) -> property:
    def assign(anchor: BaseAnchor, value: object) -> None:
        if value is not None:
            raise Refused(f"A {name} would not reach the rows of the table {anchor.path}. {remedy}")

    return property(lambda anchor: None, assign)


class BaseAnchor(keras.Variable):
    link: BaseLink
    store: Store

    @classmethod
    def of(cls, table: BaseTable) -> Self:
        """Return a table's weight, which all layers that share the table share."""
        raise NotImplementedError

    def _is_traced(self, value: Tensor) -> bool:
        raise NotImplementedError

    @property
    def overwrite_with_gradient(self) -> bool:
        """Every Keras optimizer asks this before it changes anything."""
        if not is_readable():
            raise Refused(
                f"{self.path} is a table, which a stock optimizer cannot train. Wrap the "
                "optimizer: gradpipe.keras.Optimizer(optimizer), or set trainable = False."
            )
        return False

    regularizer = _refused_setting("regularizer", "Use weight_decay or an activity_regularizer.")
    constraint = _refused_setting("constraint", "Give the layer a max_norm.")

    def __repr__(self) -> str:
        return f"<{self.path}, which stands for a table. Its rows are in layer.table>"

    def numpy(self) -> TableCopy:
        """Return a copy of the table, which `assign` takes back. ``get_weights`` calls this."""
        copy = self.link.copy()
        copy.shape = tuple(self.shape)
        return copy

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

    def assign(self, value: Tensor) -> Any:
        """Take what `numpy` gave, another table's weight, or a matrix for the ids 0, 1, 2..."""
        self.link.check_live()
        source = link_of(value)
        if source is self.link:
            return value
        if self._is_traced(value):  # It would happen once, at most.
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


refuse(BaseAnchor, OPERATORS, lambda anchor: cannot_read(anchor.path))
refuse(BaseAnchor, ("__eq__", "__ne__"), lambda anchor: cannot_read(anchor.path))
refuse(BaseAnchor, ("assign_add", "assign_sub"), lambda anchor: cannot_write(anchor.path))


def _is_stamp(matrix: np.ndarray) -> bool:
    """Say whether this is the one row of a tiny number that NumPy's files kept of such an entry."""
    first = matrix.flat[0]
    return len(matrix) == 1 and 0 < first < 2.0**-36 and bool((matrix == first).all())


def link_of(variable: Variable) -> Any:
    """Give the link of a table's weight, or None for any other."""
    if isinstance(variable, keras.Variable):
        return variable.link if isinstance(variable, BaseAnchor) else None
    return getattr(variable, "gradpipe_link", None)


def store_behind(variable: Variable) -> Store | None:
    link = link_of(variable)
    return None if link is None else link.table.store
