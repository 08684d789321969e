"""Collectives over ``tf.distribute``.

Under a strategy a step runs once in each process, in the cross-replica context, on the gradients
of all its replicas. Only there can a collective stand inside a branch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from numpy import ndarray

from gradpipe.pipeline.backend import Workers
from gradpipe.pipeline.reduction import COMPRESSED, buckets
from gradpipe.tables.stores.sharded import ShardedStore
from gradpipe.tensorflow.graph import Tensor, callback
from gradpipe.tensorflow.training.backend import widened
from gradpipe.tensorflow.training.memory import as_tensor

T = TypeVar("T")


class _Box:
    """Keeps a replica's values from being taken apart and regrouped by ``merge_call``."""

    def __init__(self, content: Any) -> None:
        self.content = content


def once_per_process(function: Callable[[list[Any]], T], value: Any) -> T:
    """Call ``function`` with the list of the values that this process's replicas passed."""
    context = tf.distribute.get_replica_context()
    if not tf.distribute.has_strategy() or isinstance(context, Reduced):
        return function([value])
    if context is None:
        raise RuntimeError(
            "Gradients were applied outside a replica. Make the call inside strategy.run()."
        )

    def merged(strategy: tf.distribute.Strategy, boxes: Any) -> _Box:
        return _Box(function([box.content for box in strategy.experimental_local_results(boxes)]))

    return context.merge_call(merged, args=(_Box(value),)).content


def local_replicas(strategy: tf.distribute.Strategy) -> list[int]:
    """Return the numbers of this process's replicas."""
    numbers: list[int] = []

    def note(context: Any) -> int:
        numbers.append(context.replica_id_in_sync_group)
        return 0

    strategy.experimental_distribute_values_from_function(note)
    return numbers


class Reduced(tf.distribute.ReplicaContext):
    """A replica context for gradients that have already been combined."""

    def all_reduce(self, reduce_op: Any, value: Tensor, options: Any = None) -> Any:
        return value


class _ReducedReplica(Reduced):
    def __init__(self, real: Any) -> None:
        super().__init__(real.strategy, real.replica_id_in_sync_group)
        self._real = real

    def merge_call(self, merge_fn: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._real:
            return self._real.merge_call(merge_fn, args, kwargs)


def on_each_replica(apply: Callable[[], None]) -> None:
    """From `once_per_process`, let a Keras optimizer update without summing the replicas again."""

    def reduced() -> None:
        with _ReducedReplica(tf.distribute.get_replica_context()):
            apply()

    if tf.distribute.has_strategy():
        tf.distribute.get_strategy().extended.call_for_each_replica(reduced)
    else:
        apply()


class StrategyWorkers(Workers):
    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.replicas = local_replicas(strategy)
        self.loss_divisor = strategy.num_replicas_in_sync
        self.size = self.loss_divisor // len(self.replicas)
        self.rank = self.replicas[0] // len(self.replicas)

    def _spread(self, value: Tensor, nothing: Callable[[Tensor], Tensor]) -> Any:
        """Put ``value`` on this process's first replica, and ``nothing(value)`` on its others."""

        def value_for(context: Any) -> Tensor:
            is_first = context.replica_id_in_sync_group == self.replicas[0]
            return value if is_first else nothing(value)

        return self.strategy.experimental_distribute_values_from_function(value_for)

    def _gather(self, value: Tensor) -> Tensor:
        if value.dtype == tf.bfloat16:
            return tf.bitcast(self._gather(tf.bitcast(value, tf.float16)), tf.bfloat16)
        gathered = self.strategy.gather(self._spread(value, lambda v: v[:0]), 0)
        gathered.set_shape([None, *value.shape[1:]])
        return gathered

    def agree(self, row: ndarray) -> ndarray:
        if self.size == 1:
            return row[None]
        with tf.init_scope():
            return self._gather(tf.constant(row[None])).numpy()

    def total(self, statistics: Tensor) -> Tensor:
        if self.size == 1:
            return statistics
        result = self.strategy.reduce("SUM", self._spread(statistics, tf.zeros_like), None)
        result.set_shape(statistics.shape)
        return result

    def highest(self, statistic: Tensor) -> Tensor:
        if self.size == 1:
            return statistic
        return tf.reduce_max(self.total(tf.scatter_nd([[self.rank]], [statistic], [self.size])))

    def sum(
        self, values: Sequence[Tensor], factors: Sequence[Tensor], compression: str | None
    ) -> list[Tensor]:
        values = [widened(value) for value in values]
        sizes = [value.shape.num_elements() * value.dtype.size for value in values]
        results = []
        for members in buckets([value.dtype for value in values], sizes):
            dtype = values[members[0]].dtype
            parts = [tf.reshape(values[n] * as_tensor(factors[n], dtype), [-1]) for n in members]
            bucket = tf.cast(tf.concat(parts, 0), COMPRESSED[compression] if compression else dtype)
            sums = tf.split(tf.cast(self.total(bucket), dtype), [part.shape[0] for part in parts])
            for number, total in zip(members, sums, strict=True):
                results.append(tf.reshape(total, values[number].shape))
        return results

    def gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Gather with a spare row from each worker, since TensorFlow crashes on none at all."""
        lengths = self._gather(tf.stack([tf.shape(t, tf.int64)[0] for t in tensors])[None])
        results = []
        for number, tensor in enumerate(tensors):
            spare = tf.zeros([1, *tensor.shape[1:]], tensor.dtype)
            gathered = self._gather(tf.concat([tensor, spare], 0))
            senders = tf.repeat(tf.range(self.size, dtype=tf.int64), lengths[:, number])
            results.append(tf.gather(gathered, senders + tf.range(tf.size(senders, tf.int64))))
        return results

    def to_owners(
        self, stores: Sequence[Any], ids: Sequence[Tensor], rows: Sequence[Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        count = len(stores)

        def send(*arrays: ndarray) -> list[ndarray]:
            arrived = ShardedStore.to_owners(stores, arrays[:count], arrays[count:])
            return [array for pair in arrived for array in pair]

        as_bytes = []
        for store, matrix in zip(stores, rows, strict=True):
            row_bytes = store.dim * matrix.dtype.size
            as_bytes.append(tf.reshape(tf.bitcast(matrix, tf.uint8), [-1, row_bytes]))
        outputs = callback(send, [*ids, *as_bytes], [tf.int64, tf.uint8] * count)
        results = []
        for number, (store, matrix) in enumerate(zip(stores, rows, strict=True)):
            handles, data = outputs[2 * number : 2 * number + 2]
            data = tf.reshape(data, [-1, store.dim, matrix.dtype.size])
            results.append((tf.reshape(handles, [-1]), tf.bitcast(data, matrix.dtype)))
        return results
