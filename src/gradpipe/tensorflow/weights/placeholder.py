"""What stands for a table where TensorFlow expects a matrix, and refuses to be taken for one.

A table's rows belong to ids, not to the positions 0, 1, 2 and so on. So the variable and the entry
of ``get_weights()`` that stand for it have the shape ``(0, dim)``, and raise if they are read.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from gradpipe.common.saved import Arrays
from gradpipe.saving.schema import Schema
from gradpipe.tensorflow import quirks

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"
OPERATORS = (
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
    *("__getitem__", "__neg__", "__pos__", "__abs__", "__round__"),
    *("__lt__", "__le__", "__gt__", "__ge__"),
)
_READS = "value", "read_value", "numpy", "eval", "sparse_read", "gather_nd", "__array__"
_WRITES = (
    *("assign", "assign_add", "assign_sub", "load", "batch_scatter_update"),
    *(name for name in dir(tf.Variable) if name.startswith("scatter_")),
)
_READABLE = contextvars.ContextVar("readable", default=False)


class NotAMatrix(RuntimeError):
    """Something that stands for a table was used as if it held the rows."""

    __init__ = Exception.__init__  # Or AutoGraph would raise another type in its place.


class Refused(RuntimeError, ValueError):
    """A step cannot be made with a value that it was given."""

    __init__ = Exception.__init__  # As above.


def cannot_read(name: str) -> NotAMatrix:
    return NotAMatrix(
        f"{name} is the placeholder for a table, and has none of its rows. For the matrix with its "
        "gradient, as in a tied output layer or a penalty, use layer.all_rows(), and leave this "
        "weight out of any sum. For some rows, call the layer on ids."
    )


def cannot_write(name: str) -> NotAMatrix:
    return NotAMatrix(
        f"{name} is the placeholder for a table, so that value cannot reach its rows. To set "
        "rows, call layer.table.upsert(ids, rows). To choose first values, pass initializer=."
    )


def cannot_save_later() -> RuntimeError:
    return RuntimeError(
        "An asynchronous tf.train.Checkpoint would read a table, or its optimizer, after training "
        "has gone on. Turn enable_async off, or use Checkpoints.save(step, wait=False)."
    )


def refuse(kind: type, methods: Iterable[str], error: Callable[[Any], Exception]) -> None:
    """Make each of these methods of a class raise ``error(self)``."""

    def method(self: object, *args: object, **kwargs: object) -> NoReturn:
        raise error(self)

    for name in methods:
        setattr(kind, name, method)


@contextlib.contextmanager
def readable() -> Iterator[None]:
    """Let a lookup or the wrapped optimizer read placeholders, as the empty matrices they are."""
    token = _READABLE.set(True)
    try:
        yield
    finally:
        _READABLE.reset(token)


def is_readable() -> bool:
    return _READABLE.get()


def guard(variable: tf.Variable) -> None:
    """Make a placeholder's TensorFlow variable refuse reads and writes.

    Graph mode and Keras 2 hand this variable to the user. Checkpoints go through its handle, so
    they still work. A strategy's variable keeps its class, which the strategy relies on.
    """
    if not hasattr(variable, "distribute_strategy"):
        quirks.give_class(variable, _guarded(type(variable)))  # type: ignore[arg-type]


@functools.cache
def _guarded(stock: type) -> type:
    def read_if_allowed(name: str) -> Callable[..., Any]:
        def read(variable: tf.Variable, *args: object, **kwargs: object) -> Any:
            if not is_readable():
                raise cannot_read(variable.name)
            return getattr(stock, name)(variable, *args, **kwargs)

        return read

    def describe(variable: tf.Variable) -> str:
        return f"<{variable.name}, which stands for a table>"

    methods = {name: read_if_allowed(name) for name in _READS}
    kind = type("TableVariable", (stock,), {**methods, "__repr__": describe})
    refuse(kind, _WRITES, lambda variable: cannot_write(variable.name))
    refuse(kind, ["_copy_trackable_to_cpu"], lambda variable: cannot_save_later())
    return kind


class TableCopy:
    """A table's entry among ``get_weights()``: a copy of it, which ``set_weights`` takes back.

    It is no NumPy array, since NumPy would drop the table from one without a word.

    Attributes:
        arrays: The table's snapshot.
        records: For each layer that had the table, its name and that part of its schema.
    """

    ndim = 2
    dtype = np.dtype(np.float32)

    def __init__(
        self, dim: int, arrays: Arrays, records: Iterable[tuple[str, Schema]] = ()
    ) -> None:
        self.shape = 0, dim
        self.arrays = arrays
        self.records = list(records)

    def copy(self, order: str = "C") -> TableCopy:
        """Nothing can change a copy, so it serves as its own."""
        return self

    def __repr__(self) -> str:
        return f"<a copy of a table of width {self.shape[1]}, for set_weights>"

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise _not_an_array(self)
        raise AttributeError(name)


def _not_an_array(copy: TableCopy) -> NotAMatrix:
    return NotAMatrix(
        "This weight is a copy of a table, whose rows belong to ids, so it is no array. Give it to "
        "set_weights() as it is. For a file, use save_weights(). For ids and rows as arrays, use "
        "layer.all_rows(), and layer.table.upsert(ids, rows) to set them."
    )


refuse(TableCopy, OPERATORS, _not_an_array)
refuse(TableCopy, ("__eq__", "__ne__", "__len__", "__setitem__"), _not_an_array)
refuse(TableCopy, ("__array__", "__tf_tensor__"), _not_an_array)
