"""Collectives over ``tf.distribute``.

Under a strategy a step runs once in each process, in the cross-replica context, on the gradients
of all its replicas. Only there can a collective stand inside a branch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from numpy import ndarray

from gradpipe.pipeline.backend import Tensor, Workers
from gradpipe.pipeline.reduction import COMPRESSED, buckets
from gradpipe.tables.stores.sharded import ShardedStore
from gradpipe.tensorflow.graph import callback
from gradpipe.tensorflow.training.backend import widened
from gradpipe.tensorflow.training.memory import as_tensor

T = TypeVar("T")


class _Box:
    """Keeps a replica's values from being taken apart and regrouped by ``merge_call``."""

    def __init__(self, content: Any) -> None:
        self.content = content


def once_per_process(function: Callable[[list[Any]], T], own: Any) -> T:
    """Call ``function`` with the list of what each of this process's replicas passed."""
    context = tf.distribute.get_replica_context()
    if not tf.distribute.has_strategy() or isinstance(context, Reduced):
        return function([own])
    if context is None:
        raise RuntimeError(
            "Gradients were applied outside a replica. Make the call inside strategy.run()."
        )

    def merged(strategy: tf.distribute.Strategy, boxes: Any) -> _Box:
        return _Box(function([box.content for box in strategy.experimental_local_results(boxes)]))

    return context.merge_call(merged, args=(_Box(own),)).content


def local_replicas(strategy: tf.distribute.Strategy) -> list[int]:
    """The numbers of this process's replicas."""
    numbers: list[int] = []
    strategy.experimental_distribute_values_from_function(
        lambda context: numbers.append(context.replica_id_in_sync_group) or 0  # type: ignore[func-returns-value]
    )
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
        """``value`` from this process's first replica, and nothing from its others."""
        return self.strategy.experimental_distribute_values_from_function(
            lambda c: value if c.replica_id_in_sync_group == self.replicas[0] else nothing(value)
        )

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
        self, values: list[Tensor], factors: list[Tensor], compression: str | None
    ) -> list[Tensor]:
        values = [widened(value) for value in values]
        results = []
        for members in buckets(
            [v.dtype for v in values], [v.shape.num_elements() * v.dtype.size for v in values]
        ):
            dtype = values[members[0]].dtype
            parts = [tf.reshape(values[i] * as_tensor(factors[i], dtype), [-1]) for i in members]
            bucket = tf.cast(tf.concat(parts, 0), COMPRESSED.get(compression or "", dtype))
            sums = tf.split(tf.cast(self.total(bucket), dtype), [part.shape[0] for part in parts])
            results += [tf.reshape(s, values[i].shape) for s, i in zip(sums, members, strict=True)]
        return results

    def gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Each worker sends a spare row too: TensorFlow crashes on a gather of nothing at all."""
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
        def send(*arrays: ndarray) -> list[ndarray]:
            arrived = ShardedStore.to_owners(stores, arrays[: len(ids)], arrays[len(ids) :])
            return [array for pair in arrived for array in pair]

        shapes = [(store.dim, own.dtype.size) for store, own in zip(stores, rows, strict=True)]
        data = [
            tf.reshape(tf.bitcast(own, tf.uint8), [-1, dim * size])
            for own, (dim, size) in zip(rows, shapes, strict=True)
        ]
        results = callback(send, [*ids, *data], [tf.int64, tf.uint8] * len(ids))
        return [
            (tf.reshape(handles, [-1]), tf.bitcast(tf.reshape(got, [-1, *shape]), own.dtype))
            for handles, got, shape, own in zip(
                results[::2], results[1::2], shapes, rows, strict=True
            )
        ]
