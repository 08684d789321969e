"""Calling tensorpack's ``func(grad, var)`` for a sparse gradient.

It gets the variable itself, to go by its name or identity. But the gradient is only the touched
rows, so a function that turns out to compute with the variable is called again, on those rows.
"""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from gradpipe.keras_base.placeholder import OPERATORS, NotAMatrix
from gradpipe.tensorflow.graph import Tensor, Variable
from gradpipe.tensorflow.training.variables import raw


class _TouchedRows:
    """Stands for a variable: it has the variable's names, but computes as some of its rows."""

    def __init__(self, variable: Variable, rows: Tensor) -> None:
        self._variable = variable
        self._rows = rows

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("value", "read_value"):
            return self.__tf_tensor__
        if name in ("name", "op", "path"):
            return getattr(self._variable, name)
        return getattr(self._rows, name)

    def __tf_tensor__(self, dtype: object = None, name: str | None = None) -> Tensor:
        return tf.convert_to_tensor(self._rows, dtype)


def _tensor_operator(name: str) -> Callable[..., Tensor]:
    """Make a method that applies the tensors' operator of this name to `_TouchedRows`."""

    def operator(rows: _TouchedRows, *operands: object) -> Tensor:
        return getattr(tf.convert_to_tensor(rows), name)(*operands)

    return operator


for _name in OPERATORS:  # Python does not ask `__getattr__` for these.
    setattr(_TouchedRows, _name, _tensor_operator(_name))


def _count_untaped_reads(variable: Variable) -> int:
    """Count the operations that read an old reference variable, whose reads no tape sees."""
    if hasattr(variable, "handle"):  # It is a resource variable.
        return 0
    return len(variable.value().consumers()) + len(variable.op.outputs[0].consumers())


def call_on_sparse(
    func: Callable[..., Tensor], grad: Tensor, variable: Variable, read_rows: Callable[[], Tensor]
) -> Tensor:
    """Return ``func(grad, variable)``, in which only the touched rows take part in arithmetic."""
    raw_variable = raw(variable)
    reads_before = _count_untaped_reads(raw_variable)
    failure = None
    with tf.GradientTape() as tape:
        try:
            result = func(grad, raw_variable)
        except (ValueError, tf.errors.InvalidArgumentError, NotAMatrix) as error:
            failure = error  # The whole variable has another shape than the gradient.
    was_read = (
        any(watched is raw_variable for watched in tape.watched_variables())
        or isinstance(failure, NotAMatrix)
        or _count_untaped_reads(raw_variable) > reads_before
    )
    if was_read:
        return func(grad, _TouchedRows(variable, read_rows()))
    if failure is not None:
        raise failure
    return result
