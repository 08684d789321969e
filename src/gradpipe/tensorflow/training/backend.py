"""The pipeline's operations in TensorFlow: eager, traced, under XLA and in a ``Session``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from gradpipe.optim.gradients import merge
from gradpipe.pipeline.backend import Parameter, Tensor, WithoutDevices, one_or_many
from gradpipe.pipeline.entries import wide
from gradpipe.tensorflow.graph import THREADS, Effects, Variable, callback, in_session_graph, in_xla
from gradpipe.tensorflow.weights import table_gradient

from .memory import as_tensor

TINY = 1e-30  # TensorFlow flushes denormal float32 to zero, so smaller factors need float64.


def widened(value: Tensor) -> Tensor:
    return tf.cast(value, wide(value.dtype.name))


class Distinct(NamedTuple):
    """What is known of the ids of ``IndexedSlices`` that need no second merge."""

    rows: Tensor
    norm: Tensor = None  # Of those rows.
    origin: object = None  # See `Entry`.


def distinct_slices(ids: Tensor, known: Distinct, shape: Sequence[int]) -> tf.IndexedSlices:
    ids.gradpipe_distinct = known
    of_table = shape[0] == 0
    dense_shape = table_gradient.dense_shape(shape[1]) if of_table else tf.constant(shape)
    return tf.IndexedSlices(known.rows, ids, dense_shape)


def known_distinct(slices: tf.IndexedSlices) -> Distinct | None:
    """What `distinct_slices` noted, without the norm if the rows have been replaced since."""
    known = getattr(slices.indices, "gradpipe_distinct", None)
    return known if known is None or known.rows is slices.values else known._replace(norm=None)


def merge_natively(ids: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Under XLA, merge only once: its Unique takes the padding of an earlier result for ids."""
    distinct, inverse = tf.unique(tf.cast(ids, tf.int64))
    return distinct, tf.math.unsorted_segment_sum(widened(rows), inverse, tf.size(distinct))


def merge_on_host(
    pairs: Sequence[tuple[Tensor, Tensor]], ordered: bool = False
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For each ids and rows: distinct ids, their summed rows, and the norm of those."""

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        merged = [
            merge(*pair, THREADS, ordered) for pair in zip(arrays[::2], arrays[1::2], strict=True)
        ]
        return [x for own in merged for x in (own.ids, own.rows, own.norms[0])]

    inputs = [x for ids, rows in pairs for x in (ids, widened(rows))]
    results = callback(run, inputs, [tf.int64, tf.float32, tf.float64] * len(pairs), ordered=False)
    shapes = [shape for _, rows in pairs for shape in ([None], [None, rows.shape[1]], [])]
    for result, shape in zip(results, shapes, strict=True):
        result.set_shape(shape)
    return list(zip(results[::3], results[1::3], results[2::3], strict=True))


def _matched(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    dtype = next((x.dtype for x in (a, b) if tf.is_tensor(x)), tf.float64)
    return as_tensor(a, dtype), as_tensor(b, dtype)


class TensorFlowBackend(WithoutDevices):
    """For one step, since it keeps that step's effects."""

    def __init__(self) -> None:
        self.traced = not tf.executing_eagerly()
        self.fixed_shapes = in_xla()
        self.effects = Effects()

    def known(self, predicate: Tensor) -> bool | None:
        return None if self.traced and tf.is_tensor(predicate) else bool(predicate)

    def branch(self, predicate: Tensor, yes: Callable[[], None], no: Callable[[], None]) -> None:
        known = self.known(predicate)
        if known is None:
            self.effects.branch(predicate, yes, no)
        else:
            (yes if known else no)()

    def host(self, function: Callable[..., Any], inputs: Sequence[Tensor], *dtypes: str) -> Any:
        def run(*arrays: np.ndarray) -> list[Any]:
            result = function(*arrays)
            return [result] if dtypes else []

        tensors = [widened(tf.convert_to_tensor(x)) for x in inputs]
        results = self.effects.add(lambda: callback(run, tensors, dtypes))
        return [tf.reshape(result, [-1]) for result in results[: len(dtypes)]]

    def check(
        self, failed: Tensor, error: type[Exception], messages: list[str], which: Tensor
    ) -> None:
        if not self.traced:
            if failed:
                raise error(messages[int(which)])
            return
        message = tf.gather(messages, which)
        self.effects.add(lambda: tf.raw_ops.Assert(condition=~failed, data=[message]), barrier=True)

    # Lists

    def norms(self, values: Sequence[Tensor]) -> Tensor:
        def measure(convert: Callable[[Tensor], Tensor]) -> Tensor:
            return tf.sqrt(2 * self.stack([tf.nn.l2_loss(convert(value)) for value in values]))

        quick = measure(widened)
        overflowed = tf.reduce_any(tf.math.is_inf(quick))
        return tf.cond(overflowed, lambda: measure(lambda v: tf.cast(v, tf.float64)), lambda: quick)

    def peaks(self, values: Sequence[Tensor]) -> Tensor:
        return self.stack([tf.maximum(tf.reduce_max(v), -tf.reduce_min(v)) for v in values])

    @one_or_many
    def scale(
        self, values: Sequence[Tensor], factors: Tensor, *, overwrite: bool = False
    ) -> list[Tensor]:
        each = factors if isinstance(factors, list | tuple) else [factors] * len(values)
        pairs = [(widened(value), factor) for value, factor in zip(values, each, strict=True)]

        def plain() -> list[Tensor]:
            return [value * as_tensor(factor, value.dtype) for value, factor in pairs]

        def exact() -> list[Tensor]:
            return [
                tf.cast(tf.cast(v, tf.float64) * as_tensor(f, tf.float64), v.dtype)
                for v, f in pairs
            ]

        if not any(map(tf.is_tensor, each)):
            return plain()
        distinct = list({id(factor): factor for factor in each}.values())
        return _cond_list(tf.reduce_min(tf.abs(self.stack(distinct))) < TINY, exact, plain)

    @one_or_many
    def clamp(
        self, values: Sequence[Tensor], low: float, high: float, *, overwrite: bool = False
    ) -> list[Tensor]:
        return [tf.where(tf.math.is_nan(v), v, tf.clip_by_value(v, low, high)) for v in values]

    def add_scaled(
        self, totals: Sequence[Tensor], values: Sequence[Tensor], factors: Sequence[Tensor]
    ) -> list[Tensor]:
        results = []
        for total, value, factor in zip(totals, map(widened, values), factors, strict=True):
            if tf.is_tensor(factor) or factor != 1:
                value = value * as_tensor(factor, value.dtype)
            results.append(value if total is None else total + value)
        return results

    def discard(
        self, predicate: Tensor, values: Sequence[Tensor], sparse: Sequence[bool]
    ) -> list[Tensor]:
        def nothing() -> list[Tensor]:
            return [v[:0] if s else tf.zeros_like(v) for v, s in zip(values, sparse, strict=True)]

        return (
            nothing()
            if self.known(predicate)
            else _cond_list(predicate, nothing, lambda: list(values))
        )

    # Sparse gradients and parameters

    def merge(
        self, ids: Tensor, rows: Tensor, table: bool, ordered: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        return (
            merge_on_host([(ids, rows)], ordered)[0]
            if table
            else (*merge_natively(ids, rows), None)
        )

    def from_host(self, array: np.ndarray) -> Tensor:
        return tf.convert_to_tensor(array)

    def densify(self, ids: Tensor, rows: Tensor, count: int) -> Tensor:
        return tf.math.unsorted_segment_sum(rows, ids, count)

    def zeros(self, parameter: Parameter, sparse: bool) -> tuple[Tensor, Tensor]:
        if sparse:
            return tf.zeros([0], tf.int64), tf.zeros(
                [0, *parameter.shape[1:]], wide(parameter.dtype)
            )
        return None, tf.zeros(parameter.shape, parameter.dtype)

    def weights(self, parameter: Parameter, ids: Tensor, owned: bool) -> Tensor:
        store = parameter.store
        if store is not None:
            (rows,) = self.host(
                lambda handles: store.weights(handles, THREADS, owned=owned), [ids], "float32"
            )
            return tf.reshape(rows, [-1, store.dim])
        return parameter.native if ids is None else get_rows(parameter.native, ids)

    def adopt(self, value: Tensor, like: Tensor) -> Tensor:
        return as_tensor(value, like.dtype)

    # Single values

    def length(self, x: Tensor) -> Tensor:
        return tf.shape(x, tf.int64)[0]

    def cast(self, x: Tensor, dtype: str) -> Any:
        return tf.cast(x, dtype) if tf.is_tensor(x) else np.asarray(x, dtype)[()]

    def sum(self, x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
        return tf.reduce_sum(x, axes, keepdims=axes is not None)

    def mean(self, x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
        return tf.reduce_mean(x, axes, keepdims=axes is not None)

    def any(self, x: Tensor) -> Tensor:
        return tf.reduce_any(x)

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return tf.where(condition, *_matched(a, b))

    def minimum(self, a: Tensor, b: Tensor) -> Tensor:
        return tf.minimum(*_matched(a, b))

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        return tf.maximum(*_matched(a, b))

    def sqrt(self, x: Tensor) -> Tensor:
        return tf.sqrt(x)

    def isfinite(self, x: Tensor) -> Tensor:
        return tf.math.is_finite(x)

    def stack(self, scalars: Sequence[Tensor]) -> Tensor:
        if not any(map(tf.is_tensor, scalars)):
            return tf.constant(np.array(scalars, np.float64))
        return tf.stack([as_tensor(scalar, tf.float64) for scalar in scalars])

    def hypot(self, scalars: Sequence[Tensor]) -> Tensor:
        return tf.sqrt(tf.reduce_sum(tf.square(self.stack(scalars))))

    def concat(self, tensors: Sequence[Tensor]) -> Tensor:
        return tf.concat(list(tensors), 0)

    def sort(self, x: Tensor) -> Tensor:
        return tf.sort(x)

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        return tf.gather(x, positions)

    def argmax(self, x: Tensor) -> Tensor:
        return tf.argmax(x)

    def nonzero(self, x: Tensor) -> Tensor:
        return tf.where(x)[:, 0]


def _cond_list(
    predicate: Tensor, yes: Callable[[], list[Any]], no: Callable[[], list[Any]]
) -> list[Any]:
    """``tf.cond`` for lists of any length. It would unpack a list of one, so two are added."""
    spare = [tf.constant(0)] * 2
    return tf.cond(predicate, lambda: spare + yes(), lambda: spare + no())[2:]


def _share_reads(variable: Variable) -> None:
    """After a sparse access, TensorFlow copies the whole variable for each dense read, which is how
    Keras's ``Embedding`` reads it. Switch that off, or a step would cost as much as the table."""
    if not in_xla():
        tf.raw_ops.DisableCopyOnRead(resource=variable.handle)


def get_rows(variable: Variable, ids: Tensor) -> Tensor:
    """Rows, by a dense read: a sparse one could overtake the model's, which would then copy."""
    variable = copies(variable)[0]
    if in_session_graph():
        return tf.gather(variable, ids)
    _share_reads(variable)
    rows = tf.gather(tf.convert_to_tensor(variable), ids)
    with tf.control_dependencies([rows]):  # A later write would copy while the read is in use.
        _share_reads(variable)
    return rows


def set_rows(variable: Variable, ids: Tensor, rows: Tensor) -> None:
    """Write rows in place."""
    variable.scatter_update(tf.IndexedSlices(rows, ids))
    _share_reads(variable)


def copies(variable: Variable) -> Sequence[Any]:
    """Under a strategy, one for each of this process's replicas."""
    return tf.distribute.get_strategy().experimental_local_results(raw(variable))


def raw(variable: Variable) -> Any:
    """The TensorFlow variable behind a Keras one."""
    return variable.value if isinstance(variable, keras.Variable) else variable
