"""The wrapper's steps on TensorFlow: eager, traced, and under a strategy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from gradpipe.common import checks
from gradpipe.common.saved import Json
from gradpipe.keras_base.training.core import IMPLICIT, BaseCore
from gradpipe.keras_base.training.stock_settings import members_of, refuse_own_stages
from gradpipe.pipeline.backend import Parameter, Workers
from gradpipe.pipeline.gradients import ALONE
from gradpipe.pipeline.processor import GradientProcessor
from gradpipe.pipeline.reduction import MicroBatch
from gradpipe.pipeline.runner import Run
from gradpipe.tensorflow.distributed.workers import StrategyWorkers, once_per_process
from gradpipe.tensorflow.graph import Effects, Tensor, Variable, whole_step

from .backend import TensorFlowBackend
from .memory import VariableMemory
from .pairs import describe, to_gradients
from .updater import Updater
from .variables import raw

_VERSION = "last/processors"
_STALE = (
    "optimizer.processors changed after this function was traced, so it holds the old list. "
    "Make a new tf.function. For fit, pass model= to the optimizer, or compile again."
)


class _ReplicaCall(NamedTuple):
    """What one replica has passed to ``apply``."""

    grads: Sequence[Tensor]
    parameters: list[Parameter]
    weight: Tensor


def checked_weight(weight: Tensor) -> Any:
    if not tf.is_tensor(weight) or tf.executing_eagerly():
        weight = np.asarray(weight)[()] if hasattr(weight, "shape") else weight
        checks.number("weight", weight, 0)
        return float(weight)
    weight = tf.reshape(tf.cast(weight, tf.float64), [])
    message = "weight is negative or not finite. Pass a count of examples or tokens."
    valid = tf.raw_ops.Assert(condition=(weight >= 0) & tf.math.is_finite(weight), data=[message])
    with tf.control_dependencies([valid]):
        return tf.identity(weight)


class OptimizerCore(BaseCore):
    """Runs the processors and then the `Updater`, once in each process."""

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        processors: Iterable[GradientProcessor],
        model: keras.Model,
        lazy: bool,
    ) -> None:
        self.strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
        self._versions: list[list[GradientProcessor]] = []
        super().__init__(optimizer, processors, model, VariableMemory(), Updater(optimizer, lazy))
        self._check_inner()

    def _identity(self, variable: Variable) -> int:
        return id(raw(variable))

    def _describe(self, variables: Sequence[Variable], names: Sequence[str]) -> list[Parameter]:
        return describe(variables, names)

    def _load_memory(self, values: Json) -> None:
        with tf.init_scope():
            self.memory.load(values)

    # The list of processors

    def _version(self) -> int:
        """Number the present list of processors. An equal list has the same number."""
        processors = list(self.pipeline.processors)
        if processors not in self._versions:
            self._versions.append(processors)
        return self._versions.index(processors)

    def _processors_changed(self) -> None:
        self._note_frozen_tables()
        if _VERSION in self.memory:
            self.memory.variables[_VERSION].assign(self._version())
        if getattr(self.model, "train_function", None) is not None:
            self.model.make_train_function(force=True)

    def _refuse_stale(self, ops: TensorFlowBackend) -> None:
        """Make a graph fail if it runs when the list of processors is no longer the traced one."""
        if not ops.traced:
            return
        traced_version = self._version()
        stale = tf.not_equal(self.memory.read(_VERSION, np.int64(traced_version)), traced_version)
        if ops.fixed_shapes:
            self.pipeline.ledger.keep_error(stale, RuntimeError, _STALE, -1, ops)
        else:
            ops.check(stale, RuntimeError, [_STALE], 0)

    # Stepping

    def _workers(self) -> Workers:
        return ALONE if self.strategy is None else StrategyWorkers(self.strategy)

    def _check_inner(self) -> None:
        replicated = self.strategy is not None and self.strategy.num_replicas_in_sync > 1
        if self.pipeline.processors or replicated:
            for member in members_of(self.optimizer):
                refuse_own_stages(member, "several replicas" if replicated else "processors")

    def _start(self) -> tuple[Run, TensorFlowBackend]:
        if self.strategy is None and tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise RuntimeError(
                "The optimizer was created outside the strategy that runs it. "
                "Create it, and the model, under strategy.scope()."
            )
        self._check_inner()
        self.pipeline.bind(self.parameters, self._all_names, IMPLICIT)
        ops = TensorFlowBackend()
        self.memory.effects = ops.effects
        self._refuse_stale(ops)
        apply = partial(self.updater.apply, ops=ops)
        return Run(self.pipeline, ops, self._workers(), apply), ops

    def step(
        self, grads: Sequence[Tensor], variables: Sequence[Variable], weight: Tensor, relative: bool
    ) -> None:
        """Take a step. A ``relative`` weight is a batch's size, and is divided by the first."""
        parameters = self._parameters_of(grads, variables)
        call = _ReplicaCall(grads, parameters, checked_weight(weight))
        once_per_process(partial(self._step, relative), call)

    def _step(self, relative: bool, calls: list[_ReplicaCall]) -> None:
        run, ops = self._start()
        with whole_step():
            grads = [to_gradients(call.grads, call.parameters, ops, run.workers) for call in calls]
            with tf.control_dependencies(ops.effects.pending):  # Those are the gradients' checks.
                weights = [call.weight for call in calls]
                if relative:
                    weights = self._shares_of_first_batch(weights, ops)
                batches = [MicroBatch(*pair) for pair in zip(grads, weights, strict=True)]
                if self.loss_scale.used:
                    self._step_with_loss_scale(run, batches)
                else:
                    run.step(batches)

    def _shares_of_first_batch(self, sizes: list[Tensor], ops: TensorFlowBackend) -> list[Tensor]:
        first_size: Tensor = self.memory.read("batch_size", np.float64(0))
        first_size = tf.where(first_size > 0, first_size, ops.stack(sizes[:1])[0])
        self.memory.write("batch_size", first_size)
        return [size / tf.maximum(first_size, 1) for size in sizes]

    def _step_with_loss_scale(self, run: Run, scaled: list[MicroBatch]) -> None:
        factor = 1 / tf.cast(self.loss_scale.read(), tf.float64)
        batches = [MicroBatch(grads.scaled(factor), weight) for grads, weight in scaled]
        overflows: list[Tensor] = [~run.ops.isfinite(grads.global_norm()) for grads, _ in batches]
        overflow: Tensor = tf.reduce_any(overflows)
        self.loss_scale.update(run.workers.highest(tf.cast(overflow, tf.float64)) > 0, run.ops)
        run.step(batches, overflow)

    def flush(self) -> None:
        if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
            once_per_process(lambda replicas: self._flush(), None)
        else:
            with self.strategy.scope() if self.strategy else contextlib.nullcontext():
                self._flush()

    def _flush(self) -> None:
        if not self.parameters and self.model is not None and self.model.built:
            self.build(self.model.trainable_variables)
        if not self.parameters:
            return
        run, _ = self._start()
        with whole_step():
            run.flush(len(getattr(run.workers, "replicas", [0])))

    def raise_kept(self) -> None:
        if tf.executing_eagerly():
            self.memory.effects = Effects()
            self.pipeline.ledger.raise_kept(self.parameters)
