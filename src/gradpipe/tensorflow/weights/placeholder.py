"""The TensorFlow variable of a table's placeholder, which refuses to be read or written."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gradpipe.keras_base.placeholder import cannot_read, cannot_write, is_readable, refuse
from gradpipe.tensorflow import quirks

_READS = "value", "read_value", "numpy", "eval", "sparse_read", "gather_nd", "__array__"
_WRITES = (
    *("assign", "assign_add", "assign_sub", "load", "batch_scatter_update"),
    *(name for name in dir(tf.Variable) if name.startswith("scatter_")),
)


def cannot_save_later() -> RuntimeError:
    return RuntimeError(
        "An asynchronous tf.train.Checkpoint would read a table, or its optimizer, after training "
        "has gone on. Turn enable_async off, or use Checkpoints.save(step, wait=False)."
    )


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
