"""The pipeline's operations in TensorFlow: eager, traced, under XLA and in a ``Session``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradpipe.optim.gradients import merge
from gradpipe.pipeline.backend import (
    MergedRows,
    Parameter,
    WithoutDevices,
    one_factor_each,
    one_or_many,
    sum_type,
)
from gradpipe.tensorflow.graph import THREADS, Effects, Tensor, callback, in_xla

from .memory import as_tensor
from .variables import get_rows

TINY = 1e-30  # TensorFlow flushes denormal float32 to zero, so smaller factors need float64.


def widened(value: Tensor) -> Tensor:
    return tf.cast(value, sum_type(value.dtype.name))


def merge_natively(ids: Tensor, rows: Tensor) -> Any:
    """Sum the rows that have the same id, and return them as `MergedRows`.

    Under XLA, merge only once: its Unique takes the padding of an earlier result for ids.
    """
    distinct, inverse = tf.unique(tf.cast(ids, tf.int64))
    sums: Tensor = tf.math.unsorted_segment_sum(widened(rows), inverse, tf.size(distinct))
    return MergedRows(distinct, sums)


def merge_on_host(
    pairs: Sequence[tuple[Tensor, Tensor]], ordered: bool = False
) -> list[MergedRows]:
    """Merge each pair of ids and rows by the kernels, all in one callback."""

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        results = []
        for ids, rows in zip(arrays[::2], arrays[1::2], strict=True):
            merged = merge(ids, rows, THREADS, ordered)
            results += [merged.ids, merged.rows, merged.norms[0]]
        return results

    inputs = []
    for ids, rows in pairs:
        inputs += [ids, widened(rows)]
    outputs = callback(run, inputs, [tf.int64, tf.float32, tf.float64] * len(pairs), ordered=False)
    results = []
    for number, (_, unmerged) in enumerate(pairs):
        ids, rows, norm = outputs[3 * number : 3 * number + 3]
        ids.set_shape([None])
        rows.set_shape([None, unmerged.shape[1]])
        norm.set_shape([])
        results.append(MergedRows(ids, rows, norm))
    return results


def _of_one_type(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Convert two operands to the type of the first that is a tensor, or else to float64."""
    dtype = next((x.dtype for x in (a, b) if tf.is_tensor(x)), tf.float64)
    return as_tensor(a, dtype), as_tensor(b, dtype)


class TensorFlowBackend(WithoutDevices):
    """Each step makes its own, since this keeps the order of that step's effects."""

    keeps_tables_whole = False
    threads = THREADS

    def __init__(self) -> None:
        self.traced = not tf.executing_eagerly()
        self.fixed_shapes = in_xla()
        self.effects = Effects()

    def known(self, predicate: Tensor) -> bool | None:
        return None if self.traced and tf.is_tensor(predicate) else bool(predicate)

    def branch(self, predicate: Tensor, yes: Callable[[], None], no: Callable[[], None]) -> None:
        holds = self.known(predicate)
        if holds is None:
            self.effects.branch(predicate, yes, no)
        elif holds:
            yes()
        else:
            no()

    def host(self, function: Callable[..., Any], inputs: Sequence[Tensor], *dtypes: str) -> Any:
        """Call a function on NumPy arrays from the graph. With a dtype, it returns one vector."""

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
        each = one_factor_each(factors, len(values))
        pairs = [(widened(value), factor) for value, factor in zip(values, each, strict=True)]

        def plain() -> list[Tensor]:
            return [value * as_tensor(factor, value.dtype) for value, factor in pairs]

        def exact() -> list[Tensor]:
            products = []
            for value, factor in pairs:
                product = tf.cast(value, tf.float64) * as_tensor(factor, tf.float64)
                products.append(tf.cast(product, value.dtype))
            return products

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
            pairs = zip(values, sparse, strict=True)
            return [value[:0] if is_sparse else tf.zeros_like(value) for value, is_sparse in pairs]

        if self.known(predicate):
            return nothing()
        return _cond_list(predicate, nothing, lambda: list(values))

    # Sparse gradients and parameters

    def merge(self, ids: Tensor, rows: Tensor, table: bool, ordered: bool = False) -> MergedRows:
        return merge_on_host([(ids, rows)], ordered)[0] if table else merge_natively(ids, rows)

    def to_host(self, value: Tensor) -> np.ndarray:
        return np.asarray(value)

    def from_host(self, array: np.ndarray) -> Tensor:
        return tf.convert_to_tensor(array)

    def densify(self, ids: Tensor, rows: Tensor, count: int) -> Tensor:
        return tf.math.unsorted_segment_sum(rows, ids, count)

    def zeros(self, parameter: Parameter, sparse: bool) -> tuple[Tensor, Tensor]:
        if sparse:
            no_rows = tf.zeros([0, *parameter.shape[1:]], sum_type(parameter.dtype))
            return tf.zeros([0], tf.int64), no_rows
        return None, tf.zeros(parameter.shape, parameter.dtype)

    def weights(self, parameter: Parameter, ids: Tensor, owned: bool) -> Tensor:
        store = parameter.store
        if store is not None:
            (rows,) = self.host(
                lambda handles: store.weights(handles, THREADS, owned=owned), [ids], "float32"
            )
            return tf.reshape(rows, [-1, store.dim])
        return parameter.native if ids is None else get_rows(parameter.native, ids)

    def adopt(self, value: Tensor, model: Tensor) -> Tensor:
        return as_tensor(value, model.dtype)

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
        return tf.where(condition, *_of_one_type(a, b))

    def minimum(self, a: Tensor, b: Tensor) -> Tensor:
        return tf.minimum(*_of_one_type(a, b))

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        return tf.maximum(*_of_one_type(a, b))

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
    """Call ``tf.cond`` for lists of any length. It would unpack a list of one, so two are added."""
    spare = [tf.constant(0)] * 2
    return tf.cond(predicate, lambda: spare + yes(), lambda: spare + no())[2:]
