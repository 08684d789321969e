"""Calling tensorpack's ``func(grad, var)`` for a sparse gradient.

It gets the variable itself, to go by its name or identity. But the gradient is only the touched
rows, so a function that turns out to compute with the variable is called again, on those rows.
"""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from gradpipe.pipeline.backend import Tensor
from gradpipe.tensorflow.graph import Variable
from gradpipe.tensorflow.training.backend import raw
from gradpipe.tensorflow.weights.placeholder import NotAMatrix


class _Rows:
    """Some of a variable's rows, with its names."""

    def __init__(self, variable: Variable, rows: Tensor) -> None:
        self._variable, self._rows = variable, rows

    def __getattr__(self, name: str) -> Tensor:
        if name in ("value", "read_value"):
            return self.__tf_tensor__
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._variable if name in ("name", "op", "path") else self._rows, name)

    def __tf_tensor__(self, dtype: object = None, name: str | None = None) -> Tensor:
        return tf.convert_to_tensor(self._rows, dtype)


def _operator(name: str) -> Callable[..., Tensor]:
    return lambda rows, *operands: getattr(tf.convert_to_tensor(rows), name)(*operands)


for _name in ("getitem", "neg", "abs", "lt", "le", "gt", "ge"):
    setattr(_Rows, f"__{_name}__", _operator(f"__{_name}__"))
for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    for _side in ("", "r"):
        setattr(_Rows, f"__{_side}{_name}__", _operator(f"__{_side}{_name}__"))


def _readers(variable: Variable) -> int:
    """How many operations read a reference variable, which no tape sees."""
    if hasattr(variable, "handle"):
        return 0
    return len(variable.value().consumers()) + len(variable.op.outputs[0].consumers())


def call_on_sparse(
    func: Callable[..., Tensor], grad: Tensor, variable: Variable, rows: Callable[[], Tensor]
) -> Tensor:
    own, failure = raw(variable), None
    before = _readers(own)
    with tf.GradientTape() as tape:
        try:
            result = func(grad, own)
        except (ValueError, tf.errors.InvalidArgumentError, NotAMatrix) as error:  # If it was read.
            failure = error
    watched = any(read is own for read in tape.watched_variables())
    if watched or isinstance(failure, NotAMatrix) or _readers(own) > before:
        return func(grad, _Rows(variable, rows()))
    if failure is not None:
        raise failure
    return result
