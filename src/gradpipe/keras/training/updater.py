"""Applying processed gradients: to tables on the host, and to weights by the wrapped optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from numpy import ndarray

from gradpipe.keras.training.sparse_adam import touched_rows
from gradpipe.keras_base import quirks
from gradpipe.keras_base.common import Tensor, Variable, is_embedding, outside, path_of
from gradpipe.keras_base.training.formulas import betas, formula_maker, row_state
from gradpipe.keras_base.training.row_stepper import BaseRowStepper, RowSteppers
from gradpipe.keras_base.training.sparse_adam import BaseSparseAdam
from gradpipe.keras_base.training.stock_settings import (
    check_lazy,
    check_settings_for,
    clips_of,
    members_of,
    slots_of,
    without_clips,
)
from gradpipe.keras_base.training.table_trainer import TableTrainer
from gradpipe.optim.formulas import Formula
from gradpipe.optim.plan import Transaction, run_update
from gradpipe.pipeline.backend import Parameter
from gradpipe.pipeline.entries import Entry, apply_factors
from gradpipe.pipeline.gradients import Gradients
from gradpipe.pipeline.host import tables as host_tables
from gradpipe.pipeline.host.backend import HostBackend, dense_entries
from gradpipe.pipeline.host.jobs import Job
from gradpipe.pipeline.standalone import process_without_state


class _RowStepper(BaseRowStepper):
    def _step_block(self, tensors: list[Tensor], grads: Tensor, scalars: Tensor) -> Any:
        variables = [self._scratch, *self._slot_variables]
        for variable, value in zip(variables, tensors, strict=True):
            variable.assign(value)
        for variable, scalar in zip(self._scalar_variables, scalars, strict=True):
            variable.assign(np.array(scalar, variable.dtype))
        self._clone.apply([ops.convert_to_tensor(grads)], [self._scratch])
        after = np.array([variable.numpy() for variable in self._scalar_variables], np.float64)
        return [variable.numpy() for variable in variables], after

    def step(self, rate: float, job: Job) -> ndarray:
        self._clone.learning_rate = rate
        return job.step(self._step_block, job.scalars)


class Settings(NamedTuple):
    """What may change in an optimizer between the runs of one graph."""

    iterations: Tensor
    rate: Tensor
    betas: list[Tensor]


class _Member:
    """One optimizer, with the parameters that it trains."""

    def __init__(
        self, optimizer: keras.optimizers.Optimizer, weights: Mapping[Parameter, Variable]
    ) -> None:
        self.optimizer = optimizer
        self.weights = weights
        self.steppers = RowSteppers(optimizer, _RowStepper, weights.__getitem__)
        self.tables = TableTrainer(optimizer, [p for p in weights if p.store], self.steppers)

    def settings(self) -> Settings:
        """Read them, but for plain numbers, which a graph would round."""
        optimizer = self.optimizer
        changing = [None if isinstance(beta, float | int) else beta for beta in betas(optimizer)]
        rate = ops.cast(optimizer.learning_rate, "float32")
        return Settings(quirks.call_counter(optimizer).value, rate, changing)

    def prepare(
        self, grads: Gradients, settings: Settings, stock: HostBackend, write_back: str | None
    ) -> tuple[list[Transaction], list[Entry]]:
        """Get the tables' updates ready, and pick the dense gradients. Both are clipped."""
        optimizer = self.optimizer
        runs = [part.runs([p in self.weights for p in part.parameters]) for part in grads.parts]
        grads = grads.with_parts([run for of_part in runs for is_its, run in of_part if is_its], [])
        for clip in clips_of(optimizer):
            grads = process_without_state(clip, grads, list(self.weights), stock, 0)
        parts = host_tables.table_parts(grads.parts, stock)
        self.tables.owner.follow(int(settings.iterations))
        self.tables.owner.claim([store for part in parts for store in part.group.stores])
        rate = float(settings.rate)
        pairs = zip(settings.betas, ("beta_1", "beta_2"), strict=False)
        numbers = [
            getattr(optimizer, name) if beta is None else float(beta) for beta, name in pairs
        ]
        methods: dict[tuple[object, ...], Any] = {}

        def method_for(table: Parameter) -> Formula | host_tables.OnRows | None:
            if table.table.options.rule is not None:
                return None
            key = quirks.weight_decay_of(optimizer, self.weights[table]), table.shape
            if key not in methods:
                make_formula = formula_maker(optimizer, key[0])
                methods[key] = (
                    make_formula(rate, *numbers) if make_formula else self._on_rows(table, rate)
                )
            return methods[key]

        transactions = list(host_tables.prepare(parts, method_for, stock, write_back))
        return transactions, dense_entries(grads.parts, stock)

    def _on_rows(self, table: Parameter, rate: float) -> host_tables.OnRows:
        self.tables.check_on_rows(table)
        stepper = self.steppers.stepper(table)
        state = row_state(self.optimizer, stepper.slots, stepper.scalars)
        return host_tables.OnRows(state, lambda job: outside(partial(stepper.step, rate, job)))

    def with_slots(self, parameter: Parameter) -> list[Variable]:
        index = list(self.weights).index(parameter)
        return [parameter.native, *slots_of(self.optimizer, list(self.weights.values()), index)]


class Updater:
    """Updates by the wrapped optimizer, or by each member of a ``MultiOptimizer``.

    Attributes:
        weights: Those that it is built for. A table's has no rows, as on TensorFlow.
        write_back: If it is set, it overrides how a `RedisTable` takes the updates.
    """

    def __init__(self, optimizer: keras.optimizers.Optimizer, lazy: bool) -> None:
        self.optimizer = optimizer
        self.lazy = lazy
        self.write_back: str | None = None
        self.weights: list[Variable] = []
        self.members: list[_Member] = []

    def build(self, parameters: Sequence[Parameter]) -> None:
        outside(partial(self._build, parameters))

    def _build(self, parameters: Sequence[Parameter]) -> None:
        self.weights = [p.native if p.store is None else _without_rows(p) for p in parameters]
        shares: dict[int, dict[Parameter, Variable]] = {}  # By the id of the member.
        for parameter, weight in zip(parameters, self.weights, strict=True):
            member = quirks.member_for(self.optimizer, weight)
            shares.setdefault(id(member), {})[parameter] = weight
            if parameter.store is not None:
                check_settings_for(parameter, member)
                quirks.exclude_alike(member, parameter.native, weight)
        if not self.optimizer.built:
            self.optimizer.build(self.weights)
        members = [member for member in members_of(self.optimizer) if id(member) in shares]
        self.members = [_Member(member, shares[id(member)]) for member in members]

    def table_steps(self) -> dict[str, int]:
        return {key: n for member in self.members for key, n in member.tables.steps().items()}

    def resume(self, steps: Mapping[str, int]) -> None:
        for member in self.members:
            member.tables.resume(steps)

    def settings(self) -> list[Settings]:
        """Check the optimizers, and read what an update needs of each."""
        for member in self.members:
            member.tables.check_settings()
        return [member.settings() for member in self.members]

    def apply(
        self,
        settings: Sequence[Settings],
        stock: HostBackend,
        step_weights: Callable[[dict[Parameter, ndarray]], None],
        grads: Gradients,
    ) -> None:
        transactions = []
        entries = []
        for member, its_settings in zip(self.members, settings, strict=True):
            prepared, dense = member.prepare(grads, its_settings, stock, self.write_back)
            transactions += prepared
            entries += dense
        apply_factors(entries, stock)
        values: Any = {entry.parameter: entry.value for entry in entries}
        run_update(transactions, partial(step_weights, values))
        for member in self.members:
            member.tables.owner.count_step()

    def step_weights(
        self,
        grads: Mapping[Parameter, Tensor],
        present: Mapping[Parameter, Tensor] | None = None,
        applied: Tensor = None,
    ) -> None:
        """Let the optimizers step. In a graph, flags say afterwards what is to be put back."""
        grads = {p: ops.cast(ops.convert_to_tensor(grad), p.dtype) for p, grad in grads.items()}
        conditions = {}  # By each variable's id, with the variable.
        for variable in self.optimizer.variables if present is not None else ():
            conditions[id(variable)] = variable, applied
        for member in self.members:
            for parameter in grads.keys() & member.weights.keys():
                condition = None if present is None else present[parameter]
                if self._is_lazy(member, parameter):
                    touched = touched_rows(grads[parameter])
                    condition = touched if condition is None else touched & condition
                for variable in () if condition is None else member.with_slots(parameter):
                    conditions[id(variable)] = variable, condition
        before = [ops.copy(ops.stop_gradient(v.value)) for v, _ in conditions.values()]
        for member in self.members:
            given = [parameter for parameter in member.weights if parameter in grads]
            if not given:
                quirks.call_counter(member.optimizer).assign_add(1)
                continue
            with without_clips(member.optimizer):
                member.optimizer.apply([grads[p] for p in given], [p.native for p in given])
        if self.optimizer not in members_of(self.optimizer):
            quirks.call_counter(self.optimizer).assign_add(1)
        for (variable, condition), old in zip(conditions.values(), before, strict=True):
            variable.assign(ops.where(condition, variable.value, old))

    def _is_lazy(self, member: _Member, parameter: Parameter) -> bool:
        is_matrix_of_rows = is_embedding(parameter.native) and len(parameter.shape) == 2
        if not (self.lazy and is_matrix_of_rows) or isinstance(member.optimizer, BaseSparseAdam):
            return False
        check_lazy(member.optimizer, parameter, member.steppers.refusal)
        return True


def _without_rows(table: Parameter) -> keras.Variable:
    """Make a variable with a table's path, so that the optimizer's state is as on any back end."""
    *scopes, name = path_of(table.native).split("/")
    with contextlib.ExitStack() as stack:
        for scope in scopes:
            stack.enter_context(keras.name_scope(scope))
        return keras.Variable("zeros", table.shape, "float32", name=name)
