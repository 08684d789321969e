"""The wrapper's state, apart from the Keras object so that Keras does not track it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from gradpipe.common.callers import warn
from gradpipe.common.saved import Json
from gradpipe.keras_base.anchor import store_behind
from gradpipe.keras_base.common import Tensor, Variable, path_of
from gradpipe.keras_base.training.loss_scale import LossScale
from gradpipe.keras_base.training.optimizer_state import SavedOptimizer, kind_of, moved, table_keys
from gradpipe.pipeline.backend import Parameter, Workers
from gradpipe.pipeline.gradients import ALONE
from gradpipe.pipeline.numpy_backend import NUMPY
from gradpipe.pipeline.pipeline import Pipeline
from gradpipe.pipeline.processor import GradientProcessor
from gradpipe.pipeline.stages import check_processors
from gradpipe.processors.allreduce import AllReduce

IMPLICIT = AllReduce()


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


def _layer_names(
    layer: keras.Layer, prefix: str, names: dict[int, tuple[Variable, str]]
) -> dict[int, tuple[Variable, str]]:
    """Add each weight's chain of layer names, by its id."""
    for child in layer._flatten_layers(include_self=False, recursive=False):
        _layer_names(child, f"{prefix}{child.name}/", names)
    for variable in layer.weights:
        names.setdefault(id(variable), (variable, prefix + variable.name))
    return names


class BaseCore:
    """Knows the parameters and the processors. A back end adds the step and the ``updater``."""

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        processors: Iterable[GradientProcessor],
        model: keras.Model,
        memory: Any,
        updater: Any,
    ) -> None:
        self.optimizer = optimizer
        self.model = model
        self.memory = memory
        self.pipeline = Pipeline(processors, memory)
        self.updater = updater
        self.loss_scale = LossScale(memory)
        self.parameters: list[Parameter] = []
        self.saved_names: Sequence[str] = ()  # From a config, which cannot hold the model.
        self._all_names: list[str] = []
        self._by_variable: dict[int, Parameter] = {}
        self._loaded: SavedOptimizer | None = None  # Until the wrapped optimizer is built.
        self.set_processors(self.pipeline.processors)

    def _identity(self, variable: Variable) -> int:
        return id(variable)

    def _describe(self, variables: Sequence[Variable], names: Sequence[str]) -> list[Parameter]:
        raise NotImplementedError

    def _load_memory(self, values: Json) -> None:
        raise NotImplementedError

    def _workers(self) -> Workers:
        return ALONE

    def _processors_changed(self) -> None:
        self._note_frozen_tables()

    def raise_kept(self) -> None:
        """Raise an error that a compiled step has had to keep for later."""

    def _parameters_of(
        self, grads: Sequence[Tensor], variables: Sequence[Variable]
    ) -> list[Parameter]:
        if len(grads) != len(variables):
            raise ValueError(
                f"There are {len(grads)} gradients for {len(variables)} variables. "
                "Pass one for each, with None for a missing one."
            )
        for variable in variables:
            if self._identity(variable) not in self._by_variable:
                raise ValueError(
                    f"The optimizer was not built for {path_of(variable)}. Call "
                    "optimizer.build(variables) with all that it will train, or make a new one."
                )
        return [self._by_variable[self._identity(variable)] for variable in variables]

    def set_processors(self, processors: Iterable[GradientProcessor]) -> None:
        watched = WatchedList(check_processors(processors))
        watched.changed = self._processors_changed
        self.pipeline.processors = watched
        self._processors_changed()

    def _note_frozen_tables(self) -> None:
        """Let the next lookups know of a `Freeze` already, since they come before the next step."""
        names = self._names_in_model()
        for variable in self.model.trainable_variables if names else ():
            store = store_behind(variable)
            if store is not None and self._identity(variable) in names:
                store.note_processors(self.pipeline, names[self._identity(variable)])

    def _names_in_model(self) -> dict[int, str]:
        found = {} if self.model is None else _layer_names(self.model, "", {})
        return {self._identity(variable): name for variable, name in found.values()}

    def names(self, variables: Sequence[Variable]) -> list[str]:
        if self.model is None and len(self.saved_names) == len(variables):
            return list(self.saved_names)
        in_model = self._names_in_model()
        return [
            in_model.get(self._identity(variable)) or path_of(variable) for variable in variables
        ]

    def build(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            is_table = store_behind(variable) is not None
            if not is_table and getattr(variable, "overwrite_with_gradient", False):
                raise ValueError(
                    f"{path_of(variable)} is overwritten by its gradient, as in float8 training, "
                    "which processors would corrupt. Train such a model with a stock optimizer."
                )
        parameters = self._describe(variables, self.names(variables))
        self._by_variable = {self._identity(p.native): p for p in parameters}
        in_model = self._names_in_model()
        untrained = [name for key, name in in_model.items() if key not in self._by_variable]
        self._all_names = [parameter.name for parameter in parameters] + untrained
        self.pipeline.bind(parameters, self._all_names, IMPLICIT)
        self.updater.build(parameters)
        if self._loaded is not None:
            self._finish_load(self._loaded, parameters)
        self.parameters = parameters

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
        self._load_memory(self.pipeline.load_host_state(processors))

    def _finish_load(self, saved: SavedOptimizer, parameters: Sequence[Parameter]) -> None:
        """Check and apply what was loaded before the optimizer knew its variables."""
        processors = {}
        if self._takes(saved):
            processors = moved(self.pipeline.state(NUMPY, ALONE), saved.moves(parameters))
            self.pipeline.check_saved(processors, ALONE, NUMPY)
            self._load_inner(saved, parameters)
        self._loaded = None
        self._load_memory(self.pipeline.load_host_state(processors))

    def _takes(self, saved: SavedOptimizer) -> bool:
        misfit = saved.misfit(self.optimizer)
        if misfit is not None and not saved.optional:
            raise ValueError(misfit)
        if misfit is not None:
            warn(f"The optimizer's state was not loaded. {misfit}")
        return misfit is None

    def _load_inner(self, saved: SavedOptimizer, parameters: Sequence[Parameter]) -> None:
        saved.assign(self.optimizer, self.updater.weights)
        self.updater.resume(saved.steps_by_key(parameters))
