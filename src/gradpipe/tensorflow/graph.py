"""Getting effects to happen in order, and stepping outside a graph or a strategy."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import keras
import numpy as np
import tensorflow as tf

from gradpipe.common import tracing
from gradpipe.common.signals import held
from gradpipe.common.thread_count import thread_count
from gradpipe.keras_base.common import outside
from gradpipe.kernels.runtime.threads import Threads

T = TypeVar("T")
Tensor: TypeAlias = Any  # Wherever TensorFlow takes one, it takes a number or a variable too.
Variable: TypeAlias = keras.Variable | tf.Variable
GraphOptimizer: TypeAlias = tf.compat.v1.train.Optimizer  # Or anything with its two methods.

THREADS = Threads(lambda: thread_count(tf.config.threading.get_intra_op_parallelism_threads()))

tracing.checks.append(tf.inside_function)

CALLBACK = "gradpipe_callback"  # In the names of the operations that `callback` makes.

plain_python = tf.autograph.experimental.do_not_convert


def in_session_graph() -> bool:
    """Say whether this is graph mode, with a ``Session``, rather than a ``tf.function``."""
    return not tf.compat.v1.executing_eagerly_outside_functions()


def in_xla() -> bool:
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def whole_step() -> contextlib.AbstractContextManager[None]:
    """Hold signals back in an eager step. A graph runs to its end before Python looks for any."""
    return held if tf.executing_eagerly() else contextlib.nullcontext()


def callback(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    dtypes: Sequence[Any],
    ordered: bool = True,
    name: str = CALLBACK,
) -> list[Any]:
    """Call a NumPy function that returns a list. It must neither keep nor change its inputs.

    One that is not ``ordered`` waits only for its inputs, and can be part of a gradient.
    """

    def run(*arrays: np.ndarray) -> Any:
        results = function(*arrays)
        return results if dtypes else True

    if tf.executing_eagerly():  # A direct call copies no input, and lets errors keep their type.
        results = function(*[_as_array(value) for value in inputs]) or ()
        return [tf.convert_to_tensor(*pair) for pair in zip(results, dtypes, strict=True)]
    with tf.device("CPU:0"):
        if in_session_graph() or not ordered:
            return tf.numpy_function(run, list(inputs), list(dtypes) or [tf.bool], name=name)
        with tf.control_dependencies([_turn().read_value()]):
            results = tf.numpy_function(run, list(inputs), list(dtypes) or [tf.bool])
        with tf.control_dependencies(results[:1]):
            _turn().assign(True, read_value=False)
    return results


def _as_array(value: Tensor) -> np.ndarray:
    tensor = tf.convert_to_tensor(value)
    return tensor.numpy() if tensor.dtype == tf.string else np.asarray(tensor)


@functools.cache
def _turn() -> Any:
    """Return a variable that callbacks use, so that they run in program order.

    A ``tf.function`` orders a branch or a loop only by the variables in it, so a lookup could
    otherwise overtake an update that is inside one.
    """
    return outside(lambda: tf.Variable(True, trainable=False, name="gradpipe/turn"))


class Effects:
    """The effects of one step so far.

    A ``tf.function`` orders the uses of each variable by itself, but not an assertion after
    writes. A ``Session`` orders nothing, so there each effect waits for the one before.
    """

    def __init__(self) -> None:
        self.pending: list[Any] = []
        self._eager = tf.executing_eagerly()
        self._chained = not self._eager and in_session_graph()

    def add(self, make: Callable[[], T], *, barrier: bool = False) -> T:
        """Create an effect. A ``barrier`` comes after all earlier ones in any mode."""
        if self._eager:
            return make()
        ordered = barrier or self._chained
        with tf.control_dependencies(self.pending if ordered else []):
            result = make()
        made = [x for x in tf.nest.flatten(result) if x is not None]
        self.pending = made if ordered and made else self.pending + made
        return result

    def done(self) -> Any:
        """Return a tensor that stands for all effects so far."""
        with tf.control_dependencies(self.pending):
            return tf.identity(tf.constant(True))

    def branch(self, predicate: Tensor, yes: Callable[[], None], no: Callable[[], None]) -> None:
        outer = self.pending

        def side(function: Callable[[], None]) -> Any:
            self.pending = []
            function()
            return self.done()

        with tf.control_dependencies(outer):
            self.pending = [tf.cond(predicate, lambda: side(yes), lambda: side(no))]
