"""The wrapper's steps. The processors and the tables' update are one call of Python."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import keras
import numpy as np
from keras import ops
from numpy import ndarray

from gradpipe.common import checks
from gradpipe.common.saved import Json
from gradpipe.common.signals import held
from gradpipe.keras.anchor import SHAPE
from gradpipe.keras.backends.adapter import Spec, several_devices
from gradpipe.keras.backends.current import BACKEND
from gradpipe.keras.training.updater import Settings, Updater
from gradpipe.keras_base import quirks
from gradpipe.keras_base.anchor import store_behind
from gradpipe.keras_base.common import Tensor, Variable, is_embedding
from gradpipe.keras_base.training.core import IMPLICIT, BaseCore
from gradpipe.keras_base.training.stock_settings import members_of, refuse_own_stages
from gradpipe.pipeline.backend import Backend, Parameter, sum_type
from gradpipe.pipeline.entries import Part, TableGradients
from gradpipe.pipeline.gradients import ALONE, Gradients
from gradpipe.pipeline.host import tables as host_tables
from gradpipe.pipeline.host.backend import HostBackend, dense_entry
from gradpipe.pipeline.memory import DictMemory
from gradpipe.pipeline.processor import GradientProcessor
from gradpipe.pipeline.reduction import MicroBatch
from gradpipe.pipeline.runner import Run

_REMEDY = "Call its layer with training=True, or freeze it with trainable = False."
StepWeights = Callable[[dict[Parameter, ndarray]], None]


class _Inputs(NamedTuple):
    """The tensors of a step. ``weights`` are the dense ones, by their parameters' indices."""

    grads: list[Tensor]
    weights: dict[int, Tensor]
    settings: list[Settings]
    weight: Tensor


class OptimizerCore(BaseCore):
    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        processors: Iterable[GradientProcessor],
        model: keras.Model,
        lazy: bool,
    ) -> None:
        super().__init__(optimizer, processors, model, DictMemory(), Updater(optimizer, lazy))
        self._check()

    def _check(self) -> None:
        if keras.distribution.distribution() is not None:
            raise several_devices()
        BACKEND.check_one_device()
        for member in members_of(self.optimizer) if self.pipeline.processors else ():
            refuse_own_stages(member, "processors")

    def _describe(self, variables: Sequence[Variable], names: Sequence[str]) -> list[Parameter]:
        parameters = []
        for index, (variable, name) in enumerate(zip(variables, names, strict=True)):
            store = store_behind(variable)
            shape = tuple(variable.shape) if store is None else (0, store.dim)
            forms = shape, variable.dtype, store, is_embedding(variable)
            parameters.append(Parameter(name, str(index), index, variable, *forms))
        return parameters

    def _load_memory(self, values: Json) -> None:
        self.memory.values = {key: np.array(value)[()] for key, value in values.items()}

    def save(self) -> Json:
        BACKEND.finish()
        return super().save()

    def loss_scale_now(self) -> Tensor:
        """Read the scale, after the step that has given the optimizer's count its value."""
        count = quirks.call_counter(self.optimizer).value
        if not BACKEND.is_traced(count):
            BACKEND.finish()
            return np.float32(self.loss_scale.read())
        return BACKEND.call(
            lambda _: np.float32(self.loss_scale.read()), Spec((), "float32"), count
        )

    # Stepping

    def step(
        self, grads: Sequence[Tensor], variables: Sequence[Variable], weight: Tensor, relative: bool
    ) -> None:
        """Take a step. A ``relative`` weight is a batch's size, and is divided by the first."""
        parameters = self._parameters_of(grads, variables)
        inputs = self._inputs(grads, weight)
        on_host = partial(self._step_on_host, parameters, relative)
        if BACKEND.is_traced(inputs):
            self._step_in_graph(on_host, inputs)
        else:
            BACKEND.finish()
            on_host(inputs, self.updater.step_weights)

    def _inputs(self, grads: Sequence[Tensor], weight: Tensor) -> _Inputs:
        self._check()
        weights = {p.index: p.native.value for p in self.parameters if p.store is None}
        return _Inputs(list(grads), weights, self.updater.settings(), weight)

    def _start(self, inputs: _Inputs, step_weights: StepWeights) -> Run:
        self.pipeline.bind(self.parameters, self._all_names, IMPLICIT)
        stock = HostBackend(lambda parameter: BACKEND.to_numpy(inputs.weights[parameter.index]))
        apply = partial(self.updater.apply, inputs.settings, stock, step_weights)
        return Run(self.pipeline, stock, ALONE, apply)

    def _step_on_host(
        self,
        parameters: list[Parameter],
        relative: bool,
        inputs: _Inputs,
        step_weights: StepWeights,
    ) -> None:
        weight: Tensor = BACKEND.to_numpy(inputs.weight)[()]
        checks.number("weight", weight, 0)
        with held:
            run = self._start(inputs, step_weights)
            grads = self._gradients(parameters, inputs.grads, run.ops)
            weight = float(weight)
            if relative:
                first_size = self.memory.read("batch_size", np.float64(0)) or np.float64(weight)
                self.memory.write("batch_size", first_size)
                weight /= max(first_size, 1)
            overflow = None
            if self.loss_scale.used:
                grads = grads.scaled(1 / np.float64(self.loss_scale.read()))
                overflow = ~run.ops.isfinite(grads.global_norm())
                self.loss_scale.update(overflow, run.ops)
            run.step([MicroBatch(grads, weight)], overflow)

    def _gradients(
        self, parameters: Sequence[Parameter], grads: Sequence[Tensor], stock: Backend
    ) -> Gradients:
        entries: list[Part] = []
        shares: dict[TableGradients, ndarray] = {}
        for parameter, grad in zip(parameters, grads, strict=True):
            if grad is not None and parameter.store is None:
                entries.append(dense_entry(parameter, BACKEND.to_numpy(grad)))
            elif grad is not None:
                for call, factor in parameter.native.slots.take(
                    BACKEND.to_numpy(grad), parameter.name
                ):
                    factors = shares.setdefault(call, np.zeros(len(call.group.stores)))
                    factors[list(call.group.fields_of[parameter.table])] = factor
        tables = {p.table: p for p in self.parameters if p.store is not None}
        listed = [host_tables.Share(*pair) for pair in shares.items()]
        parts = [*entries, *host_tables.sum_shares(listed, tables, _REMEDY, stock)]
        given = {parameter for part in parts for parameter in part.parameters}
        return Gradients(parts, [p for p in parameters if p not in given], stock)

    def _step_in_graph(
        self, on_host: Callable[[_Inputs, StepWeights], None], inputs: _Inputs
    ) -> None:
        """Get the processed gradients back, with flags for those that are to be applied."""
        dense = [parameter for parameter in self.parameters if parameter.store is None]
        grad_specs = [Spec(parameter.shape, sum_type(parameter.dtype)) for parameter in dense]

        def run(inputs: _Inputs) -> tuple[list[ndarray], ndarray, ndarray]:
            steps: list[dict[Parameter, ndarray]] = []
            on_host(inputs, steps.append)
            processed = steps[0] if steps else {}
            grads = []
            for parameter, spec in zip(dense, grad_specs, strict=True):
                grad = processed.get(parameter)
                grads.append(np.zeros(*spec) if grad is None else np.asarray(grad, spec.dtype))
            flags = np.array([bool(steps), *(parameter in processed for parameter in dense)])
            return grads, flags, np.full(SHAPE, np.nan, np.float32)

        specs = grad_specs, Spec((1 + len(dense),), "bool"), Spec(SHAPE, "float32")
        grads, flags, placeholder = BACKEND.call(run, specs, inputs)
        present = dict(zip(dense, flags[1:], strict=True))
        self.updater.step_weights(dict(zip(dense, grads, strict=True)), present, flags[0])
        for parameter in self.parameters:
            if parameter.store is not None:  # The next lookup waits for this value.
                parameter.native.assign(placeholder)

    def flush(self) -> None:
        if not self.parameters and self.model is not None and self.model.built:
            self.build(self.model.trainable_variables)
        inputs = self._inputs([], 0)
        if BACKEND.is_traced([inputs, ops.zeros(())]):
            raise RuntimeError("flush() was called in a compiled function. Call it outside.")
        if self.parameters:
            BACKEND.finish()
            with held:
                self._start(inputs, self.updater.step_weights).flush()
