"""The pipeline's state, in variables that are made when a step first needs them."""

from __future__ import annotations

import re

import numpy as np
import tensorflow as tf

from gradpipe.keras_base.common import outside
from gradpipe.pipeline.ledger import TRANSIENT
from gradpipe.tensorflow.graph import Effects, Tensor, in_session_graph
from gradpipe.tensorflow.saving.saveables import OlderKey, SavedState, take_over


def as_tensor(value: Tensor, dtype: Tensor) -> Tensor:
    """Cast as ``tf.cast`` does, but without rounding a Python float to float32 first."""
    if tf.is_tensor(value):
        return tf.cast(value, dtype)
    return tf.constant(np.asarray(value).astype(tf.as_dtype(dtype).as_numpy_dtype))


def _grows(initial: Tensor) -> bool:
    return initial.shape[:1] == (0,)


def _first(initial: Tensor) -> Tensor:
    """Return a variable's first value. Zeros may be large, so they are no constant in a graph."""
    return initial if initial.any() else tf.zeros(initial.shape, initial.dtype)


class VariableMemory:
    """A `Memory` with one copy of each variable in a process, whatever the strategy."""

    def __init__(self) -> None:
        self.effects = Effects()
        self.keeps_piles = not in_session_graph()  # A Saver needs the variables that it once saved.
        self.older_keys: dict[str, OlderKey] = {}  # Where another library's checkpoints have these.
        self._piles: set[str] = set()
        self.variables: dict[str, Tensor] = {}
        self._initial: dict[str, Tensor] = {}
        self._restored: dict[str, Tensor] = {}  # Loaded, and not yet needed by a step.

    def __contains__(self, key: str) -> bool:
        return key in self.variables or key in self._restored

    def _stored(self, key: str, value: Tensor) -> Tensor:
        """Return what a variable holds for this value. One that grows is wrapped in a scalar.

        The graph optimizer assumes that a variable keeps its shape, even if that is unknown.
        """
        initial = self._initial[key]
        tensor = as_tensor(value, initial.dtype)
        if key in self._piles:
            sizes = {"element_shape": [-1, *initial.shape[1:]], "max_num_elements": -1}
            empty = tf.raw_ops.EmptyTensorList(**sizes, element_dtype=initial.dtype)
            return tf.raw_ops.TensorListPushBack(input_handle=empty, tensor=tensor)
        return tf.raw_ops.OptionalFromValue(components=[tensor]) if _grows(initial) else tensor

    def _fitting(self, key: str, value: Tensor) -> Tensor:
        """Store a loaded value, or the first one if it is None or has another shape."""
        initial = self._initial[key]
        first_fixed = 1 if _grows(initial) else 0
        fits = value is not None and value.shape[first_fixed:] == initial.shape[first_fixed:]
        return self._stored(key, value if fits else _first(initial))

    def variable(self, key: str, initial: Tensor) -> Tensor:
        if key not in self.variables:
            self._initial[key] = initial
            name = "gradpipe/" + re.sub(r"[^\w./]", "_", key, flags=re.ASCII)

            def create() -> Tensor:
                start = self._fitting(key, self._restored.pop(key, None))
                return tf.Variable(start, trainable=False, name=name)

            if in_session_graph():
                with tf.init_scope(), tf.compat.v1.get_default_graph().name_scope(None):
                    self.variables[key] = variable = create()
                take_over(variable, SavedState(variable, self.older_keys.get(key)))
            else:
                self.variables[key] = outside(create)
        return self.variables[key]

    def _value(self, key: str) -> Tensor:
        value = self.variables[key].read_value()
        initial = self._initial[key]
        if not _grows(initial):
            return value
        if key in self._piles:
            shape = [-1, *initial.shape[1:]]
            sizes = {"element_shape": shape, "leading_dims": tf.zeros(0, tf.int64)}
            joined = tf.raw_ops.TensorListConcatV2(
                input_handle=value, **sizes, element_dtype=initial.dtype
            )
            return tf.ensure_shape(joined.tensor, [None, *shape[1:]])
        spec = {"output_types": [initial.dtype], "output_shapes": [[None, *initial.shape[1:]]]}
        return tf.raw_ops.OptionalGetValue(optional=value, **spec)[0]

    def read(self, key: str, initial: Tensor) -> Tensor:
        self.variable(key, initial)
        return self.effects.add(lambda: self._value(key))

    def buffer(self, key: str, shape: tuple[int, ...], dtype: str) -> Tensor:
        return self.read(key, np.broadcast_to(np.zeros((), dtype), shape))

    def pile(self, key: str, shape: tuple[int, ...], dtype: str) -> list[Tensor]:
        self._piles.add(key)
        return [self.buffer(key, shape, dtype)]

    def push(self, key: str, value: Tensor) -> None:
        self._piles.add(key)
        variable = self.variable(key, np.zeros((0, *value.shape[1:]), value.dtype.name))
        pile = self.effects.add(variable.read_value)
        longer = tf.raw_ops.TensorListPushBack(input_handle=pile, tensor=value)
        self.effects.add(lambda: variable.assign(longer, read_value=False))

    def write(self, key: str, value: Tensor) -> None:
        stored = self._stored(key, value)
        self.effects.add(lambda: self.variables[key].assign(stored, read_value=False))

    def clear(self, key: str) -> None:
        if self._restored.pop(key, None) is None:
            self.write(key, _first(self._initial[key]))

    def peek(self, key: str, default: Tensor) -> Tensor:
        if key not in self.variables or in_session_graph():
            return self._restored.get(key, default)
        with tf.init_scope():
            return self._value(key).numpy()

    def save(self) -> dict[str, Tensor]:
        keys = [key for key in (*self.variables, *self._restored) if not key.startswith(TRANSIENT)]
        values = {key: np.asarray(self.peek(key, None)) for key in keys}
        return {key: [value] if key in self._piles else value for key, value in values.items()}

    def load(self, values: dict[str, Tensor]) -> None:
        """Set the variables in place, since graphs hold them. Others start afresh."""
        for key, variable in self.variables.items():
            if not key.startswith(TRANSIENT):
                variable.assign(self._fitting(key, values.get(key)))
        self._restored = {key: value for key, value in values.items() if key not in self.variables}
