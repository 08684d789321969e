"""The wrapper's steps and state, apart from the Keras object so that Keras does not track them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from gradpipe.common import checks
from gradpipe.common.callers import warn
from gradpipe.common.saved import Json
from gradpipe.pipeline.backend import Parameter, Workers
from gradpipe.pipeline.gradients import ALONE
from gradpipe.pipeline.numpy_backend import NUMPY
from gradpipe.pipeline.pipeline import Pipeline
from gradpipe.pipeline.processor import GradientProcessor
from gradpipe.pipeline.reduction import MicroBatch
from gradpipe.pipeline.runner import Run
from gradpipe.pipeline.stages import check_processors
from gradpipe.processors.allreduce import AllReduce
from gradpipe.tensorflow.distributed.workers import StrategyWorkers, once_per_process
from gradpipe.tensorflow.graph import Effects, Tensor, Variable, whole_step
from gradpipe.tensorflow.weights.anchor import store_behind

from .backend import TensorFlowBackend
from .loss_scale import LossScale
from .memory import VariableMemory
from .optimizer_state import SavedOptimizer, kind_of, moved, table_keys
from .pairs import describe, to_gradients
from .stock_settings import members_of, refuse_own_stages
from .updater import Updater
from .variables import path_of, raw

_IMPLICIT = AllReduce()
_VERSION = "last/processors"
_STALE = (
    "optimizer.processors changed after this function was traced, so it holds the old list. "
    "Make a new tf.function. For fit, pass model= to the optimizer, or compile again."
)


def _notifying(name: str) -> Callable[..., Any]:
    def method(self: WatchedList, *args: Any, **kwargs: Any) -> Any:
        result = getattr(list, name)(self, *args, **kwargs)
        self.changed()
        return result

    return method


class WatchedList(list[GradientProcessor]):
    """A list that says when it changes."""

    changed: Callable[[], None] = staticmethod(lambda: None)
    append = _notifying("append")
    extend = _notifying("extend")
    insert = _notifying("insert")
    remove = _notifying("remove")
    pop = _notifying("pop")
    clear = _notifying("clear")
    sort = _notifying("sort")
    reverse = _notifying("reverse")
    __setitem__ = _notifying("__setitem__")
    __delitem__ = _notifying("__delitem__")
    __iadd__ = _notifying("__iadd__")
    __imul__ = _notifying("__imul__")


class _ReplicaCall(NamedTuple):
    """What one replica has passed to ``apply``."""

    grads: Sequence[Tensor]
    parameters: list[Parameter]
    weight: Tensor


def _layer_names(layer: keras.Layer, prefix: str, names: dict[int, str]) -> dict[int, str]:
    """Add each weight's chain of layer names, by the id of its TensorFlow variable."""
    for child in layer._flatten_layers(include_self=False, recursive=False):
        _layer_names(child, f"{prefix}{child.name}/", names)
    for variable in layer.weights:
        names.setdefault(id(raw(variable)), prefix + variable.name)
    return names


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


class OptimizerCore:
    """Runs the processors and then the `Updater`, once in each process."""

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        processors: Iterable[GradientProcessor],
        model: keras.Model,
        lazy: bool,
    ) -> None:
        self.optimizer = optimizer
        self.model = model
        self.strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
        self.memory = VariableMemory()
        self.pipeline = Pipeline(processors, self.memory)
        self.updater = Updater(optimizer, lazy)
        self.loss_scale = LossScale(self.memory)
        self.parameters: list[Parameter] = []
        self.saved_names: Sequence[str] = ()  # From a config, which cannot hold the model.
        self._all_names: list[str] = []
        self._by_variable: dict[int, Parameter] = {}
        self._versions: list[list[GradientProcessor]] = []
        self._loaded: SavedOptimizer | None = None  # Until the wrapped optimizer is built.
        self.set_processors(self.pipeline.processors)
        self._check_inner()

    # The list of processors

    def set_processors(self, processors: Iterable[GradientProcessor]) -> None:
        watched = WatchedList(check_processors(processors))
        watched.changed = self._processors_changed
        self.pipeline.processors = watched
        self._processors_changed()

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

    def _note_frozen_tables(self) -> None:
        """Let the next lookups know of a `Freeze` already, since they come before the next step."""
        names = self._names_in_model()
        for variable in self.model.trainable_variables if names else ():
            store = store_behind(variable)
            if store is not None and id(raw(variable)) in names:
                store.note_processors(self.pipeline, names[id(raw(variable))])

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

    # Building

    def _names_in_model(self) -> dict[int, str]:
        return {} if self.model is None else _layer_names(self.model, "", {})

    def names(self, variables: Sequence[Variable]) -> list[str]:
        if self.model is None and len(self.saved_names) == len(variables):
            return list(self.saved_names)
        in_model = self._names_in_model()
        return [in_model.get(id(raw(variable))) or path_of(variable) for variable in variables]

    def build(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            is_table = store_behind(variable) is not None
            if not is_table and getattr(variable, "overwrite_with_gradient", False):
                raise ValueError(
                    f"{path_of(variable)} is overwritten by its gradient, as in float8 training, "
                    "which processors would corrupt. Train such a model with a stock optimizer."
                )
        parameters = describe(variables, self.names(variables))
        self._by_variable = {id(raw(p.native)): p for p in parameters}
        in_model = self._names_in_model()
        untrained = [name for key, name in in_model.items() if key not in self._by_variable]
        self._all_names = [parameter.name for parameter in parameters] + untrained
        self.pipeline.bind(parameters, self._all_names, _IMPLICIT)
        self.updater.build(parameters)
        if self._loaded is not None:
            self._finish_load(self._loaded, parameters)
        self.parameters = parameters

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
        self.pipeline.bind(self.parameters, self._all_names, _IMPLICIT)
        ops = TensorFlowBackend()
        self.memory.effects = ops.effects
        self._refuse_stale(ops)
        apply = partial(self.updater.apply, ops=ops)
        return Run(self.pipeline, ops, self._workers(), apply), ops

    def step(
        self, grads: Sequence[Tensor], variables: Sequence[Variable], weight: Tensor, relative: bool
    ) -> None:
        """Take a step. A ``relative`` weight is a batch's size, and is divided by the first."""
        if len(grads) != len(variables):
            raise ValueError(
                f"There are {len(grads)} gradients for {len(variables)} variables. "
                "Pass one for each, with None for a missing one."
            )
        for variable in variables:
            if id(raw(variable)) not in self._by_variable:
                raise ValueError(
                    f"The optimizer was not built for {path_of(variable)}. Call "
                    "optimizer.build(variables) with all that it will train, or make a new one."
                )
        parameters = [self._by_variable[id(raw(variable))] for variable in variables]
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
        self.loss_scale.update(run.workers.highest(tf.cast(overflow, tf.float64)) > 0)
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

    # Saving

    def save(self) -> Json:
        processors = self.pipeline.state(NUMPY, self._workers())
        if self._loaded is not None:
            return self._loaded._replace(processors=processors).arrays()
        values = [variable.numpy() for variable in self.optimizer.variables]
        tables = table_keys(self.parameters)
        steps = self.updater.table_steps()
        by_name = {name: steps[key] for name, key in tables.items()}
        return SavedOptimizer(processors, values, tables, by_name, kind_of(self.optimizer)).arrays()

    def load(self, state: Json, *, optional: bool = False) -> None:
        """Load a state. With ``optional``, another optimizer's is left out, as Keras leaves it."""
        saved = SavedOptimizer.from_arrays(state, optional)
        if self.parameters and not self._takes(saved):
            return
        processors = moved(saved.processors, saved.moves(self.parameters))
        self.pipeline.check_saved(processors, self._workers(), NUMPY)
        if self.parameters:
            self._load_inner(saved, self.parameters)
        else:
            self._loaded = saved._replace(processors={})
        self.memory.load(self.pipeline.load_host_state(processors))

    def _finish_load(self, saved: SavedOptimizer, parameters: Sequence[Parameter]) -> None:
        """Check and apply what was loaded before the optimizer knew its variables."""
        processors = {}
        if self._takes(saved):
            processors = moved(self.pipeline.state(NUMPY, ALONE), saved.moves(parameters))
            self.pipeline.check_saved(processors, ALONE, NUMPY)
            self._load_inner(saved, parameters)
        self._loaded = None
        with tf.init_scope():
            self.memory.load(self.pipeline.load_host_state(processors))

    def _takes(self, saved: SavedOptimizer) -> bool:
        misfit = saved.misfit(self.optimizer)
        if misfit is not None and not saved.optional:
            raise ValueError(misfit)
        if misfit is not None:
            warn(f"The optimizer's state was not loaded. {misfit}")
        return misfit is None

    def _load_inner(self, saved: SavedOptimizer, parameters: Sequence[Parameter]) -> None:
        saved.assign(self.optimizer, [parameter.native for parameter in parameters])
        self.updater.resume(saved.steps_by_key(parameters))
