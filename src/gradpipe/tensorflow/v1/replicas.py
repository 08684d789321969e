"""Averaging across ``tf.distribute`` replicas, with Analytics Zoo's interface."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from gradpipe.keras_base.training.stock_settings import clips_of
from gradpipe.pipeline.reduction import MicroBatch, Reduction, across_replicas
from gradpipe.processors.checks import RequireGradients
from gradpipe.tensorflow.distributed.workers import Reduced, StrategyWorkers, once_per_process
from gradpipe.tensorflow.graph import GraphOptimizer, Tensor, Variable
from gradpipe.tensorflow.training.backend import TensorFlowBackend
from gradpipe.tensorflow.training.pairs import Pair, describe, process_pairs, to_gradients, to_pairs
from gradpipe.tensorflow.training.variables import raw

from .optimizers import Proxy


def _mean(replicas: list[list[Pair]]) -> list[Pair]:
    """Average the pairs of this process's replicas, and then those of all workers."""
    strategy = tf.distribute.get_strategy()
    if strategy.num_replicas_in_sync == 1:
        return replicas[0]
    ops = TensorFlowBackend()
    workers = StrategyWorkers(strategy)
    # The trainable collection may list each replica's copy, with a gradient on that replica only.
    # So gradients are matched by the distributed variable that the copy belongs to.
    container_of = strategy.extended.value_container
    containers = [container_of(variable) for _, variable in replicas[0]]
    variables = {id(container): container for container in containers}
    parameters = describe(list(variables.values()))

    weighted_grads = []
    for pairs in replicas:
        by_variable = {id(container_of(var)): grad for grad, var in pairs if grad is not None}
        grads = [by_variable.get(identity) for identity in variables]
        weighted_grads.append(MicroBatch(to_gradients(grads, parameters, ops, workers), 1.0))
    local_mean, weight = across_replicas(weighted_grads, False, parameters, ops)
    mean, _ = Reduction(ops, workers, None, "mean").across_workers(local_mean, weight, parameters)
    return to_pairs(mean)


def _zeros_like(grad: Tensor) -> Any:
    if isinstance(grad, tf.IndexedSlices):
        return tf.IndexedSlices(grad.values[:0], grad.indices[:0], grad.dense_shape)
    return tf.zeros_like(grad)


class _Averaged(Reduced):
    """The replica context in which an optimizer applies gradients that are averaged already.

    A graph-mode optimizer sums over the replicas in its ``merge_call``. So the first replica is
    given the mean, and the others zeros.
    """

    def _on_first_replica(self, grad: Tensor) -> Any:
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: _zeros_like(grad) if context.replica_id_in_sync_group else grad
        )

    def merge_call(self, merge_fn: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(merge_fn, "__name__", "") == "_distributed_apply":
            pairs, *other_args = args
            pairs = [(self._on_first_replica(grad), var) for grad, var in pairs if grad is not None]
            args = (pairs, *other_args)
        return super().merge_call(merge_fn, args, kwargs)


class ZooOptimizer(Proxy):
    """Averages gradients across replicas before an optimizer sees them. Sparse ones stay sparse.

    Args:
        optimizer: The graph-mode optimizer to wrap.
        name: This one's name.

    Example:
        >>> optimizer = v1.ZooOptimizer(tf.compat.v1.train.GradientDescentOptimizer(1.0))
        >>> w = tf.Variable(0.0)
        >>> _ = optimizer.minimize(lambda: 5 * w, var_list=[w])  # Alone, or in strategy.run.
        >>> float(w)
        -5.0
    """

    def __init__(self, optimizer: GraphOptimizer, name: str | None = None) -> None:
        super().__init__(optimizer, name)

    def compute_gradients(self, *args: object, **kwargs: object) -> list[Pair]:
        return once_per_process(_mean, super().compute_gradients(*args, **kwargs))

    def apply_gradients(
        self, grads_and_vars: Iterable[Pair], global_step: Variable = None, name: str | None = None
    ) -> Any:
        def apply(replicas: list[list[Pair]]) -> Any:
            if not tf.distribute.has_strategy():
                return Proxy.apply_gradients(self, replicas[0], global_step, name)
            pairs = _mean(replicas)
            with _Averaged(tf.distribute.get_strategy(), 0):
                return Proxy.apply_gradients(self, pairs, global_step, name)

        return once_per_process(apply, list(grads_and_vars))


def get_gradients_for_keras(
    optimizer: GraphOptimizer, loss: Tensor, params: Sequence[Variable]
) -> list[Any]:
    """A loss's gradients, averaged across replicas, and then clipped as an optimizer asks.

    Args:
        optimizer: Its ``clipnorm``, ``global_clipnorm`` and ``clipvalue`` are read.
        loss: A tensor of a graph.
        params: The variables. One without a gradient raises.

    Example:
        >>> optimizer = keras.optimizers.SGD(clipvalue=2.0)
        >>> with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        ...     w = tf.Variable(0.0)
        ...     print(session.run(v1.get_gradients_for_keras(optimizer, 5 * w, [w])[0]))
        2.0
    """
    variables = [raw(variable) for variable in tf.nest.flatten(params)]
    grads = tf.gradients(loss, variables)
    pairs = once_per_process(_mean, list(zip(grads, variables, strict=True)))
    if any(grad is None for grad, _ in pairs):
        process_pairs(pairs, [RequireGradients()])  # It raises, with the variables' names.
    return [grad for grad, _ in process_pairs(pairs, clips_of(optimizer))]
