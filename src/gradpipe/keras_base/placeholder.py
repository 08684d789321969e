"""What stands for a table where Keras expects a matrix, and refuses to be taken for one.

A table's rows belong to ids, not to the positions 0, 1, 2 and so on. So the variable and the entry
of ``get_weights()`` that stand for it have none of its rows, and raise if they are read.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from gradpipe.common.saved import Arrays
from gradpipe.saving.schema import Schema

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"
OPERATORS = (
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
    *("__getitem__", "__neg__", "__pos__", "__abs__", "__round__"),
    *("__lt__", "__le__", "__gt__", "__ge__"),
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
        self.dim = dim
        self.shape: tuple[int, ...] = 0, dim
        self.arrays = arrays
        self.records = list(records)

    def copy(self, order: str = "C") -> TableCopy:
        """Nothing can change a copy, so it serves as its own."""
        return self

    def __repr__(self) -> str:
        return f"<a copy of a table of width {self.dim}, for set_weights>"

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
